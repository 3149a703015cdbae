"""Whether tokens give their text back. Only then is a model's loss the length of a code for it.

A tokenizer that lowercases, or merges white space, gives many texts the same tokens. The model is
not charged for choosing among them, so its bits per byte would be too low.
"""

import unicodedata
from functools import lru_cache

from lilm_lightning.data.tokens.tokenizer import Ids, Tokenizer

# Case, accents, compatibility forms, invisible characters, and white space of every kind.
_EASILY_LOST = (
    "Aa É \ufb01\u00b2\uff21\uff0c\u2026 a  b , c.d\u00a0e\u200bf\tg\r\n\n\n    日本 12 \n"
)


def gives_back(tokenizer: Tokenizer, text: str, ids: Ids | None = None) -> bool:
    return gives_all_back(tokenizer) or _decodes_to(tokenizer, text, ids)


@lru_cache(maxsize=16)
def gives_all_back(tokenizer: Tokenizer) -> bool:
    """Saves decoding a whole corpus under the usual tokenizers."""
    return tokenizer.covers_all_text and _decodes_to(tokenizer, _EASILY_LOST, None)


def _decodes_to(tokenizer: Tokenizer, text: str, ids: Ids | None) -> bool:
    decoded = tokenizer.decode(tokenizer.encode(text) if ids is None else ids.tolist())
    return _plain(decoded) == _plain(text)


def _plain(text: str) -> str:
    """Many put a space first. Qwen's composes accents, which leaves the same text to Unicode."""
    return unicodedata.normalize("NFC", text.lstrip(" "))
