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

#: The characters on either side of a place in a text that are taken to bear on its tokens.
CONTEXT_CHARS = 128
# Holds every byte that written language needs in UTF-8, in more characters than a vocabulary has.
# SmolLM2's lacks only others: some control characters, and planes that Unicode has not filled.
_EVERY_BYTE = "".join(
    map(chr, [*range(32, 127), *range(128, 0x801), *range(0x1000, 0x11000, 0x1000)])
)


class Tokenizer(ABC):
    """Encodes text as it stands: no token is added, and no text becomes a control token."""

    vocab_size: int
    eot_id: int
    #: Whether it was learned from the experiment's own training text.
    trained = False
    #: Whether `token_bytes` is exact, so that ids alone tell the length of their text.
    byte_level = True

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

    def encode_continuations(self, texts: Sequence[str], contexts: Sequence[str]) -> list[Ids]:
        """The tokens that each text has after its context, and not as the start of a document."""
        return self.encode_batch(texts)

    def first_boundary(self, before: str, after: str) -> int:
        """How far into `after` the two can be cut apart without a change in their tokens."""
        return 0

    def lost_bytes(self, text: str, ids: Ids) -> int:
        """How much of a text its ids leave out, or give as the unknown token. Spaces aside."""
        return 0

    @cached_property
    def covers_all_text(self) -> bool:
        try:
            return not self.lost_bytes(_EVERY_BYTE, self.encode_batch([_EVERY_BYTE])[0])
        except UserError:
            return False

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
        self._dropped: dict[str, bool] = {}
        self._encoder = _without_control_tokens(self._full)
        self.byte_level = (
            isinstance(self._full.decoder, tokenizers.decoders.ByteLevel)
            and self._full.normalizer is None
            and self.decode(self.encode("a")) == "a"
        )

    def encode_batch(self, texts: Sequence[str]) -> list[Ids]:
        try:
            encodings = self._encoder.encode_batch_fast(texts, add_special_tokens=False)
        except Exception as error:
            if type(error) is not Exception:  # which is all that `tokenizers` itself raises
                raise
            raise UserError(
                f"The tokenizer cannot encode this text, and has no unknown token ({error}). "
                "Set data.tokenizer to one that covers the text."
            ) from None
        return [np.asarray(array("I", encoding.ids)) for encoding in encodings]

    def encode_continuations(self, texts: Sequence[str], contexts: Sequence[str]) -> list[Ids]:
        encoded = self.encode_batch([a + b for a, b in zip(contexts, texts, strict=True)])
        continued = [number for number, context in enumerate(contexts) if context]
        heads = self.encode_batch([contexts[number] for number in continued])
        for number, head in zip(continued, heads, strict=True):
            ids = encoded[number]
            is_apart = np.array_equal(ids[: len(head)], head)
            encoded[number] = (
                ids[len(head) :] if is_apart else self.encode_batch([texts[number]])[0]
            )
        return encoded

    def first_boundary(self, before: str, after: str) -> int:
        whole = self.encode(before + after[: 2 * CONTEXT_CHARS])
        for length in range(min(len(after), CONTEXT_CHARS) + 1):
            head = self.encode(before + after[:length])
            if whole[: len(head)] == head:
                return length
        return 0

    def lost_bytes(self, text: str, ids: Ids) -> int:
        dropped = filter(self._drops, set(text))
        lost = sum(text.count(character) * len(character.encode()) for character in dropped)
        if self.unknown_id is not None and self.unknown_id in ids:
            encoding = self._encoder.encode(text, add_special_tokens=False)
            # Corpora such as WikiText hold the unknown token's own spelling.
            spelling = self._full.id_to_token(self.unknown_id)
            pairs = zip(encoding.ids, encoding.offsets, strict=True)
            words = (text[a:b].strip() for a, b in {s for i, s in pairs if i == self.unknown_id})
            lost += sum(len(word.encode()) for word in words if word != spelling)
        return lost

    @cached_property
    def unknown_id(self) -> int | None:
        model = json.loads(self._definition)["model"]
        unknown: int | None = model.get("unk_id", self._vocab.get(model.get("unk_token")))
        return unknown

    def _drops(self, character: str) -> bool:
        if character not in self._dropped:
            try:
                ids = self.encode(character)
            except UserError:  # known only as part of a longer token
                return False
            kept = self._full.decode(ids, skip_special_tokens=False)
            # Half a character decodes as U+FFFD, and ▁ and Ġ are what a prepended space leaves.
            is_gone = not kept.strip(" ▁Ġ") or "\ufffd" in kept
            self._dropped[character] = is_gone and bool(character.strip().strip("▁Ġ\ufffd"))
        return self._dropped[character]

    def decode(self, ids: Iterable[int]) -> str:
        return str(self._full.decode([int(i) for i in ids]))

    def state(self) -> dict[str, Any]:
        return {
            "kind": "huggingface",
            "json": self._definition,
            "eot_token": self._eot_token,
            "trained": self.trained,
        }

    def to_json(self) -> str:
        """Its tokenizer.json, with the end-of-text token."""
        return str(self._full.to_str())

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
