"""Text to token ids and back: plain bytes, or any Hugging Face tokenizer."""

import json
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

from lilm_lightning.data.token_cache import digest
from lilm_lightning.errors import UserError

Ids = NDArray[np.integer[Any]]


class Tokenizer(ABC):
    """Encodes text as it stands: no token is added, and no text becomes a control token."""

    vocab_size: int
    eot_id: int
    #: Whether it was learned from the experiment's own training text.
    trained = False
    #: Whether `token_bytes` is exact, so that ids alone tell the length of their text.
    byte_level = True
    #: Whether it puts a space of its own before a text that already starts with one.
    adds_space = False

    @staticmethod
    def from_state(state: dict[str, Any]) -> "Tokenizer":
        """Rebuild a tokenizer from its `state()`."""
        if state["kind"] == "bytes":
            return ByteTokenizer()
        if state["kind"] == "huggingface":
            return HuggingFaceTokenizer(state["json"], state["eot_token"], state["trained"])
        raise UserError(f"Unknown kind of tokenizer {state['kind']!r}. Upgrade lilm-lightning.")

    @cached_property
    def fingerprint(self) -> str:
        return digest(self.state())

    @property
    def dtype(self) -> str:
        """The smallest type that holds every id."""
        return "<u2" if self.vocab_size <= 1 << 16 else "<u4"

    def __reduce__(self) -> tuple[Any, ...]:
        # The library's own pickle forgets that special tokens are to stay text.
        return Tokenizer.from_state, (self.state(),)

    def encode(self, text: str) -> list[int]:
        return list(self.encode_batch([text])[0].tolist())

    @abstractmethod
    def encode_batch(self, texts: Sequence[str]) -> list[Ids]: ...

    @abstractmethod
    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, without control tokens."""

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """Everything that defines the tokenizer, in plain types."""

    @cached_property
    def token_bytes(self) -> NDArray[np.int64]:
        """The UTF-8 length of each token's text, 0 for end of text."""
        lengths = np.array(self._token_lengths(), np.int64)
        lengths[self.eot_id] = 0
        return lengths

    @abstractmethod
    def _token_lengths(self) -> list[int]: ...


class ByteTokenizer(Tokenizer):
    """One token for each byte of UTF-8, and one for end of text."""

    vocab_size = 257
    eot_id = 256

    def encode_batch(self, texts: Sequence[str]) -> list[Ids]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def decode(self, ids: Iterable[int]) -> str:
        return bytes(int(i) for i in ids if i < self.eot_id).decode(errors="replace")

    def state(self) -> dict[str, Any]:
        return {"kind": "bytes"}

    def _token_lengths(self) -> list[int]:
        return [1] * self.vocab_size


class HuggingFaceTokenizer(Tokenizer):
    """The tokenizer of a `tokenizer.json`. `eot_token` is added to it if it is new."""

    def __init__(self, definition: str, eot_token: str, trained: bool = False) -> None:
        self.trained = trained
        self._definition = definition
        self._eot_token = eot_token
        self._full = tokenizers.Tokenizer.from_str(definition)
        self._full.no_padding()
        self._full.no_truncation()
        self._full.add_special_tokens([eot_token])
        self._vocab: dict[str, int] = self._full.get_vocab()
        self.vocab_size = max(self._vocab.values()) + 1
        self.eot_id = self._vocab[eot_token]
        self._encoder = _without_control_tokens(self._full)
        self.byte_level = (
            isinstance(self._full.decoder, tokenizers.decoders.ByteLevel)
            and self._full.normalizer is None
            and self.decode(self.encode("a")) == "a"
        )
        whole, first = self.encode("a b"), self.encode("a")
        self.adds_space = whole != first + self.encode(" b") and whole == first + self.encode("b")

    def encode_batch(self, texts: Sequence[str]) -> list[Ids]:
        encodings = self._encoder.encode_batch_fast(texts, add_special_tokens=False)
        return [np.asarray(array("I", encoding.ids)) for encoding in encodings]

    def decode(self, ids: Iterable[int]) -> str:
        return str(self._full.decode([int(i) for i in ids]))

    def state(self) -> dict[str, Any]:
        return {
            "kind": "huggingface",
            "json": self._definition,
            "eot_token": self._eot_token,
            "trained": self.trained,
        }

    def _token_lengths(self) -> list[int]:
        lengths = [0] * self.vocab_size
        added = self._full.get_added_tokens_decoder()
        # A byte-level vocabulary spells each byte as one character.
        spelt_in_bytes = isinstance(self._full.decoder, tokenizers.decoders.ByteLevel)
        for token, index in self._vocab.items():
            if spelt_in_bytes and index not in added:
                lengths[index] = len(token)
            else:
                lengths[index] = len(token.replace("▁", " ").encode())
        return lengths


def _without_control_tokens(tokenizer: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """A copy that is deterministic, and that spells out the text of a special token."""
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
