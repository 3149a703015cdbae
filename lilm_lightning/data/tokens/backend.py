"""Encode as the `tokenizers` library does, and so that no text becomes a control token."""

import json
from array import array
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

from lilm_lightning.data.tokens.fast_bpe import FastBPE
from lilm_lightning.errors import UserError

Ids = NDArray[np.integer[Any]]
#: Loading `fastokens` takes about as long as `tokenizers` needs for this much text.
FAST_AFTER_CHARS = 1 << 19


class Encoder:
    """Encodes with a tokenizer from `without_control_tokens`, or for much text with its twin."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self.backend = backend
        self._chars = 0

    @cached_property
    def _fast(self) -> FastBPE | None:
        return FastBPE.like(self.backend)

    def encode(self, texts: Sequence[str]) -> Sequence[Ids]:
        self._chars += sum(map(len, texts))
        if self._chars > FAST_AFTER_CHARS and self._fast:
            if encoded := self._fast.encode(texts):
                return encoded
            if len(texts) > 1:  # So that only the texts that need it are slow.
                return [ids for text in texts for ids in self.encode([text])]
        return _encode_with(self.backend, texts)


def _encode_with(backend: tokenizers.Tokenizer, texts: Sequence[str]) -> list[Ids]:
    try:
        encodings = backend.encode_batch_fast(texts, add_special_tokens=False)
    except Exception as error:
        if type(error) is not Exception:  # which is all that `tokenizers` itself raises
            raise
        raise UserError(
            f"The tokenizer cannot encode this text, and has no unknown token ({error}). "
            "Set data.tokenizer to one that covers the text."
        ) from None
    return [np.asarray(array("I", encoding.ids)) for encoding in encodings]


def without_control_tokens(tokenizer: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """Make a tokenizer deterministic, and have it spell out the text of a special token."""
    if isinstance(tokenizer.model, tokenizers.models.BPE):
        tokenizer.model.dropout = None
    else:
        # These models look whole strings up, and would find a special token in their vocabulary.
        spec = json.loads(tokenizer.to_str())
        model = spec["model"]
        hidden = {t["content"]: f"\0{t['id']}\0" for t in spec["added_tokens"] if t["special"]}
        hidden.pop(model.get("unk_token"), None)
        for token in spec["added_tokens"]:
            token["content"] = hidden.get(token["content"], token["content"])
        if model["type"] == "Unigram":
            model["vocab"] = [[hidden.get(text, text), score] for text, score in model["vocab"]]
        else:
            model["vocab"] = {hidden.get(text, text): i for text, i in model["vocab"].items()}
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(spec))
    tokenizer.encode_special_tokens = True
    return tokenizer
