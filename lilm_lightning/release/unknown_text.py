"""How much of a text a tokenizer has no token for."""

import json
import unicodedata
from collections.abc import Callable

import tokenizers

from lilm_lightning.data import Tokenizer
from lilm_lightning.data.tokens.tokenizer import HuggingFaceTokenizer


def unknown_id(backend: tokenizers.Tokenizer) -> int | None:
    model = json.loads(backend.to_str())["model"]
    name = model.get("unk_token")
    found: int | None = backend.token_to_id(name) if name else model.get("unk_id")
    return found


def unknown_byte_counter(tokenizer: Tokenizer) -> Callable[[str, int], int]:
    """Counts, from a place in a text on, the bytes that become [UNK] or are dropped."""
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        return lambda text, start: 0
    backend = tokenizers.Tokenizer.from_str(tokenizer._encoder.to_str())
    backend.encode_special_tokens = True
    backend.post_processor = None  # It may trim the spaces off the offsets.
    unknown_token = unknown_id(backend)

    def count(text: str, start: int) -> int:
        encoding = backend.encode(text)
        covered: set[int] = set()
        unknown: set[int] = set()
        for token, span in zip(encoding.ids, encoding.offsets, strict=True):
            covered.update(range(*span))
            if token == unknown_token:
                unknown.update(range(*span))

        def is_dropped(place: int) -> bool:
            # The tokens imply a space between words, and an accent may have joined its letter.
            is_separator = text[place].isspace() and (place == 0 or place - 1 in covered)
            return not (place in covered or is_separator or unicodedata.combining(text[place]))

        lost = (place for place in range(start, len(text)) if place in unknown or is_dropped(place))
        return sum(len(text[place].encode()) for place in lost)

    return count
