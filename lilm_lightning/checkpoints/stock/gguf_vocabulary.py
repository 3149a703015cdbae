"""A tokenizer as llama.cpp reads one, if llama.cpp would split text as it does."""

import json
from itertools import pairwise
from typing import Any

from gguf import TokenType
from tokenizers.pre_tokenizers import ByteLevel

from lilm_lightning.checkpoints.stock.architecture import Inexact
from lilm_lightning.data import Tokenizer

Spec = dict[str, Any]

#: llama.cpp wants at least one merge. This one joins two tokens that do not exist.
NO_MERGES = ["no merges"]

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_OTHERS = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA_3, _QWEN = (_WORDS + digits + _OTHERS for digits in (r"\p{N}{1,3}", r"\p{N}"))
# llama.cpp has its ways of splitting built in. Their names, by the steps and by `ignore_merges`.
_SPLITTERS = {
    (("words", "bytes"), False): "gpt-2",
    (("digits", "words", "bytes"), False): "smollm",
    ((_LLAMA_3, "bytes"), True): "llama-bpe",
    ((_LLAMA_3, "bytes"), False): "smaug-bpe",
    ((_QWEN, "bytes"), False): "qwen2",
}
_NFC = {"type": "NFC"}
_PREFIX = {"type": "Prepend", "prepend": "▁"}
_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
_STOP_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")


def vocabulary(tokenizer: Tokenizer) -> dict[str, Any]:
    """Give the metadata that goes under `tokenizer.ggml`, or raise Inexact."""
    spec = json.loads(tokenizer.to_json())
    model = spec["model"]
    if model["type"] != "BPE":
        raise _refusal(f"it is {model['type']}, and only BPE is split the same there")
    if model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        raise _refusal("it marks the parts of words")

    entries = {index: (text, TokenType.NORMAL) for text, index in model["vocab"].items()}
    for token in spec["added_tokens"]:
        kind = TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED
        entries[token["id"]] = token["content"], kind
    if model["byte_fallback"]:
        entries |= {model["vocab"].get(text): (text, TokenType.BYTE) for text in _BYTE_TOKENS}
    rows = [entries.get(i, (f"[PAD{i}]", TokenType.UNUSED)) for i in range(tokenizer.vocab_size)]
    tokens = [text for text, _ in rows]
    splitting = _sentencepiece(spec, tokens) if model["byte_fallback"] else _byte_level(spec)
    for token in spec["added_tokens"]:
        is_normalised = token["normalized"] and spec["normalizer"]
        if token["lstrip"] or token["rstrip"] or token["single_word"] or is_normalised:
            raise _refusal(f"its token {token['content']!r} depends on the text around it")
    # The token that starts a document comes last, and is the one that an answer can do without.
    if len(set(tokenizer.stop_ids) - {tokenizer.eot_id}) > len(_STOP_KEYS):
        raise Inexact("gguf", "data.tokenizer", f"llama.cpp takes {len(_STOP_KEYS)} stop tokens")
    return {
        **splitting,
        "tokens": tokens,
        "token_type": [int(kind) for _, kind in rows],
        "bos_token_id": tokenizer.eot_id,
        **dict(zip(_STOP_KEYS, tokenizer.stop_ids, strict=False)),
        "eos_token_ids": list(tokenizer.stop_ids),  # Where Ollama looks for the others.
        # A document follows an end of text. A conversation is just what its template writes.
        "add_bos_token": tokenizer.chat is None,
        "add_eos_token": False,
    }


def is_like_qwen(tokenizer: Tokenizer) -> bool:
    """Whether it composes accents (NFC), and then splits words as Qwen's does."""
    return _is_like_qwen(json.loads(tokenizer.to_json()))


def normalizer_warning(tokenizer: Tokenizer) -> str | None:
    """Say for which text llama.cpp's tokens differ, if the tokenizer is Qwen's."""
    if is_like_qwen(tokenizer):
        return "text must be in Unicode's form NFC, as llama.cpp does not normalise it"
    return None


def _is_like_qwen(spec: Spec) -> bool:
    patterns = [step.get("pattern") for step in _steps(spec["pre_tokenizer"])]
    return _steps(spec["normalizer"]) == [_NFC] and patterns == [{"Regex": _QWEN}, None]


def _refusal(why: str) -> Inexact:
    why = f"llama.cpp would split text differently, as {why}"
    return Inexact("gguf", "data.tokenizer", why)


def _steps(part: Spec | None) -> list[Spec]:
    if part and part["type"] == "Sequence":
        inner = part["normalizers"] if "normalizers" in part else part["pretokenizers"]
        return [step for member in inner for step in _steps(member)]
    return [part] if part else []


def _splitting(step: Spec) -> tuple[str, ...]:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": True}:
            raise _refusal("it puts a space before the text")
        case {"type": "ByteLevel", "use_regex": has_words}:
            return ("words", "bytes") if has_words else ("bytes",)
        case {"type": "Digits", "individual_digits": True}:
            return ("digits",)
        case {"pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
            return (pattern,)
        case {"pattern": {"Regex": pattern}, "behavior": "Removed", "invert": True}:
            return (pattern,)  # The same, for a pattern that leaves nothing unmatched.
    raise _refusal(f"it has a {step['type']} pre-tokenizer that llama.cpp lacks")


def _byte_level(spec: Spec) -> dict[str, Any]:
    model = spec["model"]
    # llama.cpp runs Qwen's own models without their NFC too. Nearly all text is in that form.
    if (normalizers := _steps(spec["normalizer"])) and not _is_like_qwen(spec):
        raise _refusal(f"it has the normalizer {normalizers[0]['type']}")
    steps = tuple(name for step in _steps(spec["pre_tokenizer"]) for name in _splitting(step))
    if "bytes" not in steps:
        raise _refusal("it neither works on bytes nor falls back on them")
    if model["unk_token"] and not set(ByteLevel.alphabet()) <= model["vocab"].keys():
        raise _refusal("it turns some bytes into an unknown token")
    if not model["merges"] and steps == ("bytes",) and not model["ignore_merges"]:
        steps = ("words", "bytes")  # Where nothing merges, it is all one how the text is split.
    if not (splitter := _SPLITTERS.get((steps, model["ignore_merges"]))):
        raise _refusal("its words are not those of GPT-2, SmolLM, Llama 3 or Qwen")
    merges = [" ".join(pair) for pair in model["merges"]] or NO_MERGES
    return {"model": "gpt2", "pre": splitter, "merges": merges}


def _sentencepiece(spec: Spec, tokens: list[str]) -> dict[str, Any]:
    model, normalizers = spec["model"], _steps(spec["normalizer"])
    if normalizers not in ([_PREFIX, _SPACES], [_SPACES]):
        raise _refusal("its normalizer does not just write ▁ for each space and before the text")
    for step in _steps(spec["pre_tokenizer"]):
        if step.get("pattern") != {"String": " "} or step["invert"]:  # No space is left by then.
            raise _refusal(f"it has a {step['type']} pre-tokenizer that llama.cpp lacks")
    if model["ignore_merges"]:
        raise _refusal("it has ignore_merges")
    if not set(_BYTE_TOKENS) <= model["vocab"].keys():
        raise _refusal("it lacks a token for some byte")
    ranks = {(left, right): rank for rank, (left, right) in enumerate(model["merges"])}
    return {
        "model": "llama",
        "pre": "default",
        "scores": [-float(_last_merge(token, ranks)) for token in tokens],
        "add_space_prefix": _PREFIX in normalizers,
        "unknown_token_id": model["vocab"].get(model["unk_token"], 0),
    }


def _last_merge(token: str, ranks: dict[tuple[str, str], int]) -> int:
    """Give the rank of the merge that completes a token, and 0 if none does.

    llama.cpp joins any two neighbours that spell a token, in the order of those tokens' scores. In
    any text, two neighbours that spell it are the last two parts of the token merged on its own.
    """
    parts = list(token)
    while len(parts) > 2:
        found = [(ranks[pair], i) for i, pair in enumerate(pairwise(parts)) if pair in ranks]
        if not found:
            return 0
        place = min(found)[1]
        parts[place : place + 2] = [parts[place] + parts[place + 1]]
    if len(parts) < 2:
        return 0
    if (rank := ranks.get((parts[0], parts[1]))) is None:
        raise _refusal(f"no merge leads to its token {token!r}")
    return rank
