"""Encode with `fastokens`, for the kinds of tokenizer where it gives the ids of `tokenizers`.

Those are byte-level BPEs that split text as GPT-2, SmolLM2, Llama 3 or Qwen do. A kind belongs here
only once tests/data/test_fast_bpe.py compares it, and the same goes for a release of `fastokens`.
"""

import json
import os
import re
from collections.abc import Sequence
from importlib import metadata
from itertools import pairwise
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

TESTED_VERSION = "0.3.5"
LLAMA_3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN = LLAMA_3.replace("{1,3}", "")
#: GPT-2's pattern after a split at every digit, in one step, which is three times as fast.
_SMOLLM = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+(?![^\s\p{N}])|\s+"
#: Where the libraries split differently: a long s, which may be a case of 's; the Mongolian vowel
#: separator, which was once a space; and the numerals that are new in Unicode 17.
DISPUTED = re.compile("[\u017f\u180e\U00011de0-\U00011de9\U00016ff4-\U00016ff6]")
#: Tried on each tokenizer, since another processor may take another path through the library.
_PROBE = (
    "It's 12345 o'clock,  I'LL\tgo!\r\n\n   def f(x_1):  2\u00a0\u00bd \u0663 na\u00efve e\u0301 "
    f"\u65e5\u672c\u8a9e\u3000\U0001f642 {'=' * 70}{' ' * 70}{'a' * 70}{'7' * 70}\n \n"
)


def _bytes(use_regex: bool) -> dict[str, Any]:
    return {"type": "ByteLevel", "add_prefix_space": False, "use_regex": use_regex}


def _split(pattern: str) -> list[dict[str, Any]]:
    isolate = {"behavior": "Isolated", "invert": False}
    return [{"type": "Split", "pattern": {"Regex": pattern}, **isolate}, _bytes(False)]


_SMOLLM_STEPS = [{"type": "Digits", "individual_digits": True}, _bytes(True)]
_TESTED_STEPS = [[_bytes(True)], [_bytes(False)], _SMOLLM_STEPS, _split(LLAMA_3), _split(QWEN)]


class FastBPE:
    #: The process that first used the library. Its threads do not survive a fork.
    _process: int | None = None

    def __init__(self, encoder: Any) -> None:
        self._encoder = encoder
        FastBPE._process = FastBPE._process or os.getpid()

    @classmethod
    def like(cls, backend: tokenizers.Tokenizer) -> "FastBPE | None":
        """Return the twin of a tokenizer that spells special tokens out, if it can have one."""
        if not (_is_installed() and (spec := _tested_spec(json.loads(backend.to_str())))):
            return None
        try:
            import fastokens

            twin = cls(fastokens.Tokenizer.from_json_str(json.dumps(spec)))
        except (ImportError, ValueError):
            return None
        found = twin.encode([_PROBE])
        expected = backend.encode(_PROBE, add_special_tokens=False).ids
        return twin if found and found[0].tolist() == expected else None

    def encode(self, texts: Sequence[str]) -> list[NDArray[np.uint32]] | None:
        """Return the ids of each text, or None if `tokenizers` must encode any of them."""
        if os.getpid() != self._process:
            return None
        for text in texts:
            if not text.isascii() and DISPUTED.search(text):
                return None
        try:
            flat, edges = self._encoder.encode_batch_flat(texts, split_special_tokens=True)
        except ValueError:  # Such as a byte that has no token, which `tokenizers` drops.
            return None
        ids = np.frombuffer(flat, "<u4")
        return [ids[start:stop] for start, stop in pairwise(memoryview(edges).cast("Q"))]


def _is_installed() -> bool:
    try:
        return metadata.version("fastokens") == TESTED_VERSION
    except metadata.PackageNotFoundError:
        return False


def _tested_spec(spec: dict[str, Any]) -> dict[str, Any] | None:
    """Return what to give `fastokens` of a tokenizer.json, or None for a kind that is untested."""
    model, splitter, added = spec["model"], spec["pre_tokenizer"] or {}, spec["added_tokens"]
    steps = [
        {key: value for key, value in step.items() if key != "trim_offsets"}
        for step in splitter.get("pretokenizers", [splitter])
    ]
    options = "dropout", "unk_token", "continuing_subword_prefix", "end_of_word_suffix"
    is_plain_bpe = model["type"] == "BPE" and not any(map(model.get, (*options, "byte_fallback")))
    if not (is_plain_bpe and steps in _TESTED_STEPS):
        return None
    if spec["normalizer"] not in (None, {"type": "NFC"}) or spec["truncation"] or spec["padding"]:
        return None
    # `tokenizers` looks for normalized tokens in a second pass, which `fastokens` does not copy.
    if any(token["normalized"] and not token["special"] for token in added):
        return None
    steps = _split(_SMOLLM) if steps == _SMOLLM_STEPS else steps
    return spec | {
        "added_tokens": [token for token in added if not token["normalized"]],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps} if steps[1:] else steps[0],
        "post_processor": None,
        "decoder": None,
    }
