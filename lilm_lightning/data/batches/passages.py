"""Hashes of the parts of a text, which depend on neither its white space nor its tokens."""

import re
from collections.abc import Iterator
from functools import cache
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest, xxh32_intdigest

from lilm_lightning.data.tokens.tokenizer import Ids, Tokenizer

Hashes = NDArray[np.uint64]

#: The bytes of a passage, white space aside.
RUN = 48
#: What templates write between their control tokens to open an answer.
_HEADER = re.compile(rb"(?i)(assistant|model|final|think|[<>/|:#])+")


def passages(ids: Ids, tokenizer: Tokenizer) -> tuple[Hashes, Hashes, Hashes]:
    """The hashes of every run of bytes, of lines of a half to two runs, and of shorter lines."""
    lines = b"".join(_with_line_ends(tokenizer)[ids].tolist())
    ends = np.flatnonzero(np.frombuffer(lines, np.uint8) == ord("\n"))
    text = lines.replace(b"\n", b"")
    edges = np.r_[0, ends - np.arange(len(ends)), len(text)]
    # A passage's hash is the sum over its pairs of neighbours, so one running sum gives them all.
    pairs = np.ndarray(max(len(text) - 1, 0), "<u2", text, strides=(1,))
    sums = np.zeros(len(pairs) + 1, np.uint64)
    _pair_hashes().take(pairs).cumsum(out=sums[1:])
    # A line that is little longer than a run has too few of them to count on one being sampled.
    is_short = (np.diff(edges) >= RUN // 4) & (np.diff(edges) < 2 * RUN)
    short = sums[edges[1:][is_short] - 1] - sums[edges[:-1][is_short]]
    is_long = np.diff(edges)[is_short] >= RUN // 2
    return sums[RUN - 1 :] - sums[: max(0, len(sums) - RUN + 1)], short[is_long], short[~is_long]


def exchanges(
    ids: Ids, scored: NDArray[np.bool_], tokenizer: Tokenizer
) -> Iterator[tuple[int, int]]:
    """The hash and the size of each answer of a conversation, taken with the turn before it."""
    texts = _with_turn_ends(tokenizer)[ids].tolist()
    edges = np.flatnonzero(np.diff(scored, prepend=False, append=False)).tolist()
    spans = [b"".join(texts[start:stop]).split() for start, stop in pairwise([0, *edges])]
    for prompt, answer in zip(spans[::2], spans[1::2], strict=True):
        question = next((part for part in prompt[::-1] if not _HEADER.fullmatch(part)), b"")
        exchange = b"".join([question, *answer])
        yield xxh32_intdigest(exchange), len(exchange)


@cache
def _pair_hashes() -> Hashes:
    return np.array([xxh3_64_intdigest(n.to_bytes(2, "little")) for n in range(1 << 16)], np.uint64)


@cache
def _with_line_ends(tokenizer: Tokenizer) -> NDArray[np.object_]:
    """Each token's text, with no white space but line feeds. A document ends in one too."""
    texts = [text.translate(None, b" \t\r\v\f") for text in tokenizer.token_texts()]
    texts[tokenizer.eot_id] = b"\n"
    return np.array(texts, object)


@cache
def _with_turn_ends(tokenizer: Tokenizer) -> NDArray[np.object_]:
    """Each token's text with no white space, and a line feed for a control token."""
    texts = [b"".join(text.split()) if text else b"\n" for text in tokenizer.token_texts()]
    return np.array(texts, object)
