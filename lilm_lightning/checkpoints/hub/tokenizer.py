"""The tokenizer of an imported model, set up as that model expects its text."""

import json
import sys
from pathlib import Path
from typing import Any

import tokenizers

from lilm_lightning.data import Tokenizer
from lilm_lightning.data.tokens.chat_setup import for_chat
from lilm_lightning.data.tokens.published import load_pretrained
from lilm_lightning.errors import UserError

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
_TOKEN_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_ENDS_OF_TURNS = ("<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<|end|>")
_ENDS_OF_TEXTS = ("<|endoftext|>", "<|end_of_text|>")


def model_tokenizer(
    folder: Path, tokenizer_config: dict[str, Any], model_configs: list[dict[str, Any]]
) -> Tokenizer:
    """Load the tokenizer with the tokens that start and end the model's texts.

    `model_configs` are its generation_config.json and config.json.
    """
    state = load_pretrained(str(folder)).state()
    backend, eos = tokenizers.Tokenizer.from_str(state["json"]), state["eot_token"]
    if _add_listed_tokens(backend, tokenizer_config):
        state["json"] = backend.to_str()
    closing = state.get("closing_token") or _end_of_text(backend, eos)
    start = _start_token(backend, tokenizer_config) or closing
    ends = dict.fromkeys([eos, *_eos_tokens(backend, model_configs), closing])
    others = [token for token in ends if token != start and backend.token_to_id(token) is not None]
    state |= {"eot_token": start, "end_tokens": others}
    tokenizer = Tokenizer.from_state(
        state | {"closing_token": closing if closing in others else None}
    )
    if tokenizer.own_template:
        try:
            ids = backend.get_vocab()
            return for_chat(tokenizer, stop_ids=[ids[token] for token in others])
        except UserError as error:  # It still serves for plain text.
            print(f"warning: {error}", file=sys.stderr)
    return tokenizer


def _eos_tokens(backend: tokenizers.Tokenizer, model_configs: list[dict[str, Any]]) -> list[str]:
    """Give the control tokens among `eos_token_id`, which may hold another vocabulary's default."""
    stated = (config.get("eos_token_id") for config in model_configs)
    ids: Any = next((value for value in stated if value is not None), [])
    added = backend.get_added_tokens_decoder()
    ids = ids if isinstance(ids, list) else [ids]
    return [added[i].content for i in ids if isinstance(i, int) and i in added]


def has_tokens_of(saved: Tokenizer, given: Tokenizer) -> bool:
    """Whether `saved` splits text as `given` does, and has that one's ids and perhaps more.

    How their files were saved does not count, and nor does the token that starts a text.
    """
    if saved.extends(given):
        return True
    if any(saved.token_id(token) != given.token_id(token) for token in given.added_vocabulary):
        return False
    ours, theirs = (json.loads(tokenizer.to_json()) for tokenizer in (saved, given))
    return all(ours[part] == theirs[part] for part in ("normalizer", "pre_tokenizer", "model"))


def _add_listed_tokens(backend: tokenizers.Tokenizer, config: dict[str, Any]) -> bool:
    """Add the tokens that only tokenizer_config.json lists, and say whether there were any."""
    listed, size = config.get("added_tokens_decoder") or {}, backend.get_vocab_size()
    while entry := listed.get(str(index := backend.get_vocab_size())):
        options = {key: bool(entry[key]) for key in _TOKEN_OPTIONS if key in entry}
        backend.add_tokens([tokenizers.AddedToken(entry["content"], **options)])
        if backend.get_vocab_size() == index:
            break
    return bool(backend.get_vocab_size() > size)


def _start_token(backend: tokenizers.Tokenizer, config: dict[str, Any]) -> str | None:
    """Give the token that the tokenizer puts before each text, if there is one."""
    backend.no_padding()
    backend.no_truncation()
    added = backend.encode("").ids
    # A tokenizer that only closes a text begins its encoding with the text.
    if added and backend.encode("a").special_tokens_mask[0]:
        return str(backend.id_to_token(added[0]))
    if config.get("add_bos_token") and (bos := config.get("bos_token")):
        return str(bos["content"] if isinstance(bos, dict) else bos)
    return None


def _end_of_text(backend: tokenizers.Tokenizer, eos: str) -> str:
    """Give the token that ends a document. A chat model's `eos` ends only a turn."""
    known = [token for token in _ENDS_OF_TEXTS if backend.token_to_id(token) is not None]
    return known[0] if known and eos in _ENDS_OF_TURNS else eos
