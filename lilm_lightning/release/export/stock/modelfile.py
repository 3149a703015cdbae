"""Ollama's Modelfile. Its template is in Go's language, and is worked out from the Jinja one."""

import json
import re
from itertools import pairwise
from typing import Any

from lilm_lightning.checkpoints.stock.gguf_vocabulary import NO_MERGES
from lilm_lightning.data import Tokenizer
from lilm_lightning.data.tokens.chat_template import ChatTemplate, TemplateFault

# What a template writes between the contents of two roles. "" is the start, or the end.
Separators = dict[tuple[str, str], str]

# Earlier releases run these in an engine of their own, with the splitter of the model's maker.
_ALL_IN_LLAMA_CPP = "0.30.0"
_FIXED_SPLITTERS = {"lfm2": "llama-bpe", "qwen3": "qwen2", "qwen35": "qwen2"}
_TURNS = ["user", "assistant", "user", "assistant", "user"]
_CONVERSATIONS = [
    [*opening, *_TURNS[:turns]] for opening in ([], ["system"]) for turns in (1, 3, 5)
]


def required_version(architecture: str, vocabulary: dict[str, Any]) -> str | None:
    """Give the first Ollama that splits text as the tokenizer does, or None if all do."""
    fixed = _FIXED_SPLITTERS.get(architecture)
    is_same = fixed in (None, vocabulary["pre"]) or vocabulary.get("merges") == NO_MERGES
    return None if is_same else _ALL_IN_LLAMA_CPP


def modelfile(
    file_name: str, tokenizer: Tokenizer, context: int, requires: str | None = None
) -> str | None:
    """Write a Modelfile, or give None if the template does more than join the messages."""
    template, stops = "{{ .Prompt }}", []
    if chat := tokenizer.chat:
        if not (separators := _separators(chat)):
            return None
        template = _go_template(separators)
        # A Modelfile has no escapes. Such a token still ends an answer, by its id in the GGUF.
        stops = [token for token in chat.stop_tokens if token.isprintable() and '"' not in token]
    lines = [
        f'FROM "./{file_name}"',
        *([f"REQUIRES {requires}"] if requires else []),
        f'TEMPLATE """{template}"""',
        *(f'PARAMETER stop "{token}"' for token in stops),
        f"PARAMETER num_ctx {context}",
        "# Ollama's default penalty would change the text even at temperature 0.",
        "PARAMETER repeat_penalty 1",
    ]
    return "\n".join(lines) + "\n"


def _separators(chat: ChatTemplate) -> Separators | None:
    separators: Separators = {}
    for roles in _CONVERSATIONS:
        messages = [{"role": r, "content": f"Message{i}Here"} for i, r in enumerate(roles)]
        try:
            written = chat.render(messages, add_generation_prompt=True)
        except TemplateFault:  # Some templates have no system role.
            continue
        parts = re.split(r"Message(\d)Here", written)
        if parts[1::2] != [str(i) for i in range(len(roles))]:
            return None
        for pair, text in zip(pairwise(["", *roles, ""]), parts[::2], strict=True):
            if separators.setdefault(pair, text) != text:
                return None
    return separators


def _go_template(separators: Separators) -> str:
    def after(last: str, role: str) -> str:
        condition = f'(eq $last "{last}")' + (f' (eq .Role "{role}")' if role else "")
        # As a Go string, in which nothing can end the action or the Modelfile's quotes.
        text = json.dumps(separators[last, role], ensure_ascii=False)[1:-1]
        text = re.sub(r"\\.", lambda found: r"\x22" if found[0] == r"\"" else found[0], text)
        return f'{{{{- if and {condition} }}}}{{{{ "{text}" }}}}{{{{ end }}}}'

    return "\n".join(
        [
            '{{- $last := "" }}',
            "{{- range .Messages }}",
            *(after(last, role) for last, role in separators if role),
            "{{- .Content }}{{ $last = .Role }}",
            "{{- end }}",
            after("user", ""),
        ]
    )
