"""The tokenizer of an imported model, set up as that model expects its text."""

from pathlib import Path
from typing import Any

import tokenizers

from lilm_lightning.data import Tokenizer
from lilm_lightning.data.tokens.published import load_pretrained

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
_ENDS_OF_TURNS = ("<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<|end|>")
_ENDS_OF_TEXTS = ("<|endoftext|>", "<|end_of_text|>")


def model_tokenizer(
    folder: Path, tokenizer_config: dict[str, Any], model_configs: list[dict[str, Any]]
) -> Tokenizer:
    state = load_pretrained(str(folder)).state()
    backend = tokenizers.Tokenizer.from_str(state["json"])
    start = _start_token(backend, tokenizer_config, state["eot_token"])
    return Tokenizer.from_state(state | {"eot_token": start})


def has_same_tokens(one: Tokenizer, other: Tokenizer) -> bool:
    """Whether they come from one tokenizer.json, whichever token starts a text."""
    return one.state().get("json") == other.state().get("json")


def _start_token(backend: tokenizers.Tokenizer, config: dict[str, Any], eos: str) -> str:
    """What stood before each document in pretraining. Here that is the end-of-text token's job."""
    backend.no_padding()
    backend.no_truncation()
    if (encoding := backend.encode("", add_special_tokens=True)).ids:
        probe = backend.encode("a", add_special_tokens=True)
        if probe.special_tokens_mask[0]:
            return str(backend.id_to_token(encoding.ids[0]))
    if config.get("add_bos_token") and (bos := config.get("bos_token")):
        return str(bos["content"] if isinstance(bos, dict) else bos)
    # A chat model's eos_token ends a turn.
    known = [token for token in _ENDS_OF_TEXTS if backend.token_to_id(token) is not None]
    return known[0] if known and eos in _ENDS_OF_TURNS else eos
