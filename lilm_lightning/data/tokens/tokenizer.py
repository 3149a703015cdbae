"""Turn text into token ids and back, as plain bytes or with any Hugging Face tokenizer."""

import json
import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

from lilm_lightning.data.token_cache import digest
from lilm_lightning.data.tokens.backend import Encoder, without_control_tokens
from lilm_lightning.data.tokens.backend import Ids as Ids
from lilm_lightning.data.tokens.chat_template import ChatTemplate
from lilm_lightning.errors import UserError

EOT_TOKEN = "<|endoftext|>"
#: The characters on either side of a place in a text that are taken to bear on its tokens.
CONTEXT_CHARS = 128
# Holds every byte that written language needs in UTF-8, in more characters than a vocabulary has.
# SmolLM2's lacks only others: some control characters, and planes that Unicode has not filled.
_EVERY_BYTE = "".join(
    map(chr, [*range(32, 127), *range(128, 0x801), *range(0x1000, 0x11000, 0x1000)])
)
# Case, accents, compatibility forms, invisible characters, and white space of every kind.
_EASILY_LOST = (
    "Aa É \ufb01\u00b2\uff21\uff0c\u2026 a  b , c.d\u00a0e\u200bf\tg\r\n\n\n    日本 12 \n"
)


def requested_size(setting: str) -> int | None:
    """Return the SIZE of `bpe:SIZE`, or None if the setting names some other tokenizer."""
    if setting != "bpe" and not setting.startswith("bpe:"):
        return None
    size = re.fullmatch(r"bpe: ?(\d+)", setting)
    if not size or int(size[1]) < ByteTokenizer.vocab_size:
        raise UserError(
            f"data.tokenizer: {setting!r} needs a size of at least 257, as in bpe:8192."
        )
    return int(size[1])


def _byte_spellings() -> dict[str, int]:
    """Map ByteLevel's characters to bytes. It spells unprintable ones from U+0100 on."""
    alphabet = set(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    stand_ins = map(chr, range(256, 512))
    return {chr(i) if chr(i) in alphabet else next(stand_ins): i for i in range(256)}


class Tokenizer(ABC):
    """Encodes text as it stands: no token is added, and no text becomes a control token."""

    vocab_size: int
    eot_id: int
    #: Whether it was learned from the experiment's own training text.
    trained = False
    #: Whether `token_bytes` is exact, so that ids alone tell the length of their text.
    byte_level = True
    #: The control tokens that were appended to its vocabulary for a chat template.
    added: tuple[str, ...] = ()
    #: What an imported model ends a text with, where that is not the token that starts one.
    end_tokens: tuple[str, ...] = ()
    #: The one of those that follows a document of plain text, if any does.
    closing_token: str | None = None
    #: The template of a model that has learned to chat. None for any other.
    chat: ChatTemplate | None = None
    #: The template that it was published with, which says nothing of what a model has learned.
    own_template: ChatTemplate | None = None

    @staticmethod
    def from_state(state: dict[str, Any]) -> "Tokenizer":
        """Rebuild a tokenizer from its `state()`."""
        tokenizer: Tokenizer
        added = state.get("added", ())
        if state["kind"] == "bytes":
            tokenizer = ByteTokenizer(added)
        elif state["kind"] == "huggingface":
            arguments = state["json"], state["eot_token"], state["trained"]
            tokenizer = HuggingFaceTokenizer(*arguments, added)
        else:
            raise UserError(f"Unknown kind of tokenizer {state['kind']!r}. Upgrade lilm-lightning.")
        tokenizer.end_tokens = tuple(state.get("end_tokens", ()))
        tokenizer.closing_token = state.get("closing_token")
        tokenizer.chat = ChatTemplate.from_state(state.get("chat"))
        tokenizer.own_template = ChatTemplate.from_state(state.get("own_template"))
        return tokenizer

    def state(self) -> dict[str, Any]:
        """Return everything that defines the tokenizer, in plain types."""
        extras = {
            "added": list(self.added),
            "end_tokens": list(self.end_tokens),
            "closing_token": self.closing_token,
            "chat": self.chat and self.chat.state(),
            "own_template": self.own_template and self.own_template.state(),
        }
        return self._base_state() | {key: value for key, value in extras.items() if value}

    @cached_property
    def fingerprint(self) -> str:
        """A hash of what each id means, which no template changes."""
        return digest(self._base_state() | ({"added": self.added} if self.added else {}))

    @cached_property
    def text_fingerprint(self) -> str:
        """A hash of how it stores plain text, in which no added token occurs."""
        is_wider = self.vocab_size - len(self.added) <= 1 << 16 < self.vocab_size
        return self.fingerprint if is_wider or not self.added else digest(self._base_state())

    def extends(self, other: "Tokenizer") -> bool:
        """Say whether it is `other`, but for any control tokens after that one's last id."""
        keeps_ids = self.added[: len(other.added)] == other.added
        return keeps_ids and self._base_state() == other._base_state()

    def extended(self, control_tokens: Iterable[str]) -> "Tokenizer":
        """Return it with the control tokens that it lacks at the end of its vocabulary."""
        new = [token for token in control_tokens if self.token_id(token) is None]
        return Tokenizer.from_state(self.state() | {"added": [*self.added, *new]}) if new else self

    def with_chat(self, chat: ChatTemplate | None) -> "Tokenizer":
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), chat=chat)
        return twin

    @property
    def stop_ids(self) -> tuple[int, ...]:
        """The tokens that end an answer, the usual one first, and then the end of text."""
        ids = map(self.token_id, [*(self.chat.stop_tokens if self.chat else ()), *self.end_tokens])
        return tuple(dict.fromkeys([*(i for i in ids if i is not None), self.eot_id]))

    def as_targets(self, ids: Ids) -> Ids:
        """Replace the token that starts a document with the model's own end token, if any."""
        closing = self.token_id(self.closing_token) if self.closing_token else None
        return ids if closing is None else np.where(ids == self.eot_id, closing, ids)

    @abstractmethod
    def token_id(self, spelling: str) -> int | None:
        """Return the id of a control token, if it has that token."""

    @abstractmethod
    def spelling(self, token_id: int) -> str:
        """Return how a control token is written."""

    @property
    @abstractmethod
    def added_vocabulary(self) -> dict[str, bool]:
        """The tokens that are matched whole, and whether each is a control token."""

    @abstractmethod
    def to_json(self) -> str:
        """Return its tokenizer.json, with the end-of-text token and the added ones."""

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
        """Encode each text as it follows its context, and not as the start of a document."""
        return self.encode_batch(texts)

    def first_boundary(self, before: str, after: str) -> int:
        """Find how far into `after` the two can be cut apart with no change in their tokens."""
        return 0

    def lost_bytes(self, text: str, ids: Ids) -> int:
        """Count the bytes, spaces aside, that the ids drop or give as the unknown token."""
        return 0

    @cached_property
    def covers_all_text(self) -> bool:
        try:
            return not self.lost_bytes(_EVERY_BYTE, self.encode_batch([_EVERY_BYTE])[0])
        except UserError:
            return False

    def round_trips(self, text: str, ids: Ids | None = None) -> bool:
        """Say whether the tokens of `text` decode to it again.

        A tokenizer that lowercases, say, gives many texts the same tokens. The model is not
        charged for choosing among them, so its bits per byte would be too low.
        """
        return self.is_lossless or self._decodes_to(text, ids)

    @cached_property
    def is_lossless(self) -> bool:
        """Whether any text round-trips, which saves decoding a whole corpus to find out."""
        return self.covers_all_text and self._decodes_to(_EASILY_LOST, None)

    def _decodes_to(self, text: str, ids: Ids | None) -> bool:
        decoded = self.decode(self.encode(text) if ids is None else ids.tolist())
        # Many put a space first. Qwen's composes accents, which leaves the same text to Unicode.
        before, after = (unicodedata.normalize("NFC", t.lstrip(" ")) for t in (text, decoded))
        return before == after

    @abstractmethod
    def decode(self, ids: Iterable[int]) -> str:
        """Return the text of `ids`, without control tokens."""

    @abstractmethod
    def token_texts(self) -> list[bytes]:
        """List each token's UTF-8, which may be part of a character. Control tokens have none."""

    @abstractmethod
    def _base_state(self) -> dict[str, Any]: ...

    @cached_property
    def token_bytes(self) -> NDArray[np.int64]:
        """The UTF-8 length of each token's text, and 0 for a control token."""
        lengths = np.array(self._token_lengths(), np.int64)
        lengths[self.eot_id] = lengths[self.vocab_size - len(self.added) :] = 0
        return lengths

    @abstractmethod
    def _token_lengths(self) -> list[int]: ...


class ByteTokenizer(Tokenizer):
    """One token for each byte of UTF-8, and one for end of text."""

    vocab_size = 257
    eot_id = 256

    def __init__(self, added: Sequence[str] = ()) -> None:
        self.added = tuple(added)
        self._control = [EOT_TOKEN, *added]
        self.vocab_size = self.eot_id + len(self._control)

    def token_id(self, spelling: str) -> int | None:
        return self.eot_id + self._control.index(spelling) if spelling in self._control else None

    def spelling(self, token_id: int) -> str:
        return self._control[token_id - self.eot_id]

    @property
    def added_vocabulary(self) -> dict[str, bool]:
        return dict.fromkeys(self._control, True)

    def to_json(self) -> str:
        byte_level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(_byte_spellings(), []))
        backend.pre_tokenizer, backend.decoder = byte_level, tokenizers.decoders.ByteLevel()
        backend.add_special_tokens(self._control)
        return str(backend.to_str())

    def encode_batch(self, texts: Sequence[str]) -> list[Ids]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def decode(self, ids: Iterable[int]) -> str:
        return bytes(int(i) for i in ids if i < self.eot_id).decode(errors="replace")

    def token_texts(self) -> list[bytes]:
        return [bytes([i]) for i in range(self.eot_id)] + [b""] * len(self._control)

    def _base_state(self) -> dict[str, Any]:
        return {"kind": "bytes"}

    def _token_lengths(self) -> list[int]:
        return [1] * self.vocab_size


class HuggingFaceTokenizer(Tokenizer):
    """The tokenizer of a `tokenizer.json`. `eot_token` is added to it if it is new."""

    def __init__(
        self, definition: str, eot_token: str, trained: bool = False, added: Sequence[str] = ()
    ) -> None:
        self.trained = trained
        self.added = tuple(added)
        self._definition = definition
        self._eot_token = eot_token
        self._full = tokenizers.Tokenizer.from_str(definition)
        self._full.no_padding()
        self._full.no_truncation()
        self._full.add_special_tokens([eot_token, *added])
        self._vocab: dict[str, int] = self._full.get_vocab()
        self.vocab_size = max(self._vocab.values()) + 1
        self.eot_id = self._vocab[eot_token]
        self._dropped: dict[str, bool] = {}
        self._encoder = Encoder(without_control_tokens(self._full))
        self.byte_level = (
            isinstance(self._full.decoder, tokenizers.decoders.ByteLevel)
            and self._full.normalizer is None
            and self.decode(self.encode("a")) == "a"
        )

    def encode_batch(self, texts: Sequence[str]) -> list[Ids]:
        return list(self._encoder.encode(texts))

    def token_id(self, spelling: str) -> int | None:
        return self._vocab.get(spelling)

    def spelling(self, token_id: int) -> str:
        return str(self._full.id_to_token(token_id))

    @property
    def added_vocabulary(self) -> dict[str, bool]:
        return {t.content: t.special for t in self._full.get_added_tokens_decoder().values()}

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
            encoding = self._encoder.backend.encode(text, add_special_tokens=False)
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

    def token_texts(self) -> list[bytes]:
        texts, added = [b""] * self.vocab_size, self.added_vocabulary
        spelt_in_bytes = isinstance(self._full.decoder, tokenizers.decoders.ByteLevel)
        byte_of = _byte_spellings() if spelt_in_bytes else {}
        for token, index in self._vocab.items():
            if token in added:
                texts[index] = b"" if added[token] else token.encode()
            elif byte_of.keys() >= set(token):
                texts[index] = bytes(map(byte_of.__getitem__, token))
            elif fallback := re.fullmatch("<0x([0-9A-F]{2})>", token):
                texts[index] = bytes.fromhex(fallback[1])
            else:
                texts[index] = token.replace("▁", " ").encode()
        return texts

    def _base_state(self) -> dict[str, Any]:
        return {
            "kind": "huggingface",
            "json": self._definition,
            "eot_token": self._eot_token,
            "trained": self.trained,
        }

    def to_json(self) -> str:
        return str(self._full.to_str())

    def _token_lengths(self) -> list[int]:
        lengths = [0] * self.vocab_size
        added = self._full.get_added_tokens_decoder()
        # A byte-level vocabulary spells each byte as one character.
        spelt_in_bytes = isinstance(self._full.decoder, tokenizers.decoders.ByteLevel)
        for token, index in self._vocab.items():
            if index in added and added[index].special and index != self.unknown_id:
                continue
            if spelt_in_bytes and index not in added:
                lengths[index] = len(token)
            else:
                lengths[index] = len(token.replace("▁", " ").encode())
        return lengths
