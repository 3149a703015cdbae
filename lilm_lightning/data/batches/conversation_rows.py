"""Pack conversations whole into rows, which follow from the tokens and the length alone."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from lilm_lightning.data.batches.bin_packing import assign_rows
from lilm_lightning.data.batches.selection import EvalText, Selection

IGNORE_INDEX = -100
#: One line for each conversation: where it starts and stops in its text, the place from which its
#: tokens may be targets, and how many of them are.
Spans = NDArray[np.int64]
START, STOP, NEW, TARGETS = range(4)
_BLOCK_TOKENS = 1 << 22
_SAMPLED_ANSWERS = 100
Rows = TypeVar("Rows")


@dataclass(frozen=True)
class Packing:
    """What became of a source's conversations."""

    seq_len: int
    rows: int
    conversations: int
    #: The positions in the rows that are no padding, and those of them that are scored.
    tokens: int
    scored_tokens: int
    #: The `seq_len` that would hold the longest whole.
    longest: int
    #: Of those longer than a row. Evaluation cuts none.
    cut_at_turn: int = 0
    cut_in_answer: int = 0
    too_long: int = 0
    unscored: int = 0
    #: Answers that are only the token that ends them, as a blank cell gives.
    empty_answers: int = 0
    #: Whether some conversations became several sequences. The counts are then of those.
    is_split: bool = False
    #: Whether the first answers all end their reasoning as soon as it is open.
    lacks_reasoning: bool = False
    #: What it counts: `conversation`, `pair` or `prompt`.
    unit: str = "conversation"

    @property
    def fill(self) -> float:
        return self.tokens / (self.rows * self.seq_len)

    def __str__(self) -> str:
        kept = self.conversations - self.too_long - self.unscored
        unit = "sequence" if self.is_split else self.unit
        if unit == "prompt":
            return f"{kept:,} prompt{'s' * (kept != 1)}, one to a row"
        why = ". One starts wherever the template rewrites earlier turns or their reasoning"
        return (
            f"{kept:,} {unit}{'s' * (kept != 1)} in {self.rows:,} "
            f"row{'s' * (self.rows != 1)} of {self.seq_len:,} tokens, {self.fill:.1%} full and "
            f"{self.scored_tokens / (self.rows * self.seq_len):.0%} scored{why * self.is_split}"
        )

    def in_steps_of(self, rows: float) -> str:
        """Describe it, and how many of its conversations a step of so many rows holds."""
        each = rows * (self.conversations - self.too_long - self.unscored) / self.rows
        count = f"{each:,.0f}" if each >= 10 else f"{each:.2g}"
        return f"{self}. A step holds about {count} of them."

    def losses(self) -> str:
        """Describe the conversations that were cut or left out, and the empty answers."""
        too_long, unscored = "as no answer starts within a row", "with nothing to score"
        if self.unit == "pair":
            too_long, unscored = "as both sides must fit one row", "as the sides' prompts differ"
        counts = {
            "cut after a turn": self.cut_at_turn,
            "cut inside the first answer": self.cut_in_answer,
            f"left out, {too_long}": self.too_long,
            f"left out, {unscored}": self.unscored,
            f"empty answer{'s' * (self.empty_answers != 1)}, scored as a stop": self.empty_answers,
        }
        said = "; ".join(f"{count:,} {what}" for what, count in counts.items() if count)
        if self.longest > self.seq_len:
            said += f". A seq_len of {self.longest:,} would hold them all"
        return said


@dataclass(frozen=True)
class ConversationRows:
    text: EvalText
    #: Row by row, and where each row's begin.
    spans: Spans
    edges: NDArray[np.int64]
    packing: Packing
    #: If not, all tokens from a span's NEW on are targets.
    obeys_mask: bool = True

    def __len__(self) -> int:
        return self.packing.rows

    def spans_of(self, row: int) -> list[list[int]]:
        spans: list[list[int]] = self.spans[self.edges[row] : self.edges[row + 1]].tolist()
        return spans

    def targets(self, row: int) -> int:
        return sum(span[TARGETS] for span in self.spans_of(row))

    def write(
        self, row: int, inputs: NDArray[Any], targets: NDArray[Any], documents: NDArray[Any] | None
    ) -> None:
        """Fill in a row. Its padding is a document of its own."""
        inputs[:], targets[:], at = self.text.tokenizer.eot_id, IGNORE_INDEX, 0
        for number, (start, stop, new, _) in enumerate(self.spans_of(row), 1):
            ids, end = self.text.read(start, stop), at + stop - start - 1
            inputs[at:end] = ids[:-1]
            wanted = ids[new - start :]
            if self.obeys_mask:
                wanted = np.where(self.text.loss_mask(new, stop), wanted, IGNORE_INDEX)
            targets[end - len(wanted) : end], at = wanted, end
            if documents is not None:
                documents[at:] = number


def training_rows(text: Selection, seq_len: int) -> ConversationRows:
    """Pack a source for training, which cuts a conversation that is longer than a row."""
    return packed_once(_packed, text, seq_len, None)


def evaluation_rows(text: EvalText, seq_len: int, stride: int | None) -> ConversationRows:
    """Pack a source for evaluation, which scores the same tokens at every length.

    Nothing is cut. The rest of a long conversation comes in windows that are `stride` apart, or
    else half a row.
    """
    return packed_once(_packed, text, seq_len, stride or -(-seq_len // 2))


def last_answers(text: EvalText) -> NDArray[np.int64]:
    """For each sequence: where it starts, and where its last run of targets starts and stops.

    A sequence without targets has an empty run at its end.
    """
    parts = [np.zeros((0, 3), np.int64)]
    for bounds in _blocks(text.bounds()):
        loss_mask = text.loss_mask(int(bounds[0]), int(bounds[-1]))
        edges = np.flatnonzero(np.diff(loss_mask, prepend=False, append=False))
        runs = np.r_[0, 0, edges].reshape(-1, 2) + bounds[0]
        last = runs[runs[:, 1].searchsorted(bounds[1:], "right") - 1]
        last = np.where(last[:, 1:] > bounds[:-1, None], last, bounds[1:, None])
        parts.append(np.column_stack([bounds[:-1] + 1, last]))
    return np.concatenate(parts)


def packed_once(make: Callable[..., Rows], text: EvalText, *arguments: int | None) -> Rows:
    """Make a text's rows, or give those that were made before."""
    if (key := (make, *arguments)) not in text.packings:
        text.packings[key] = make(text, *arguments)
    rows: Rows = text.packings[key]
    return rows


def _packed(text: EvalText, seq_len: int, stride: int | None) -> ConversationRows:
    counts, parts, longest = Counter[str](), [], 0
    for bounds in _blocks(text.bounds()):
        loss_mask = text.loss_mask(int(bounds[0]), int(bounds[-1])).copy()
        loss_mask[bounds[:-1] - bounds[0]] = False  # The separator of a row that has no labels.
        spans = _answered(loss_mask, bounds - bounds[0], counts)
        counts.update(empty_answers=_empty_answers(text, loss_mask, int(bounds[0])))
        longest = max(longest, int((spans[:, STOP] - spans[:, START] - 1).max(initial=0)))
        if stride:
            spans = _in_windows(spans, loss_mask, seq_len, stride)
        else:
            spans = _cut(spans, loss_mask, seq_len, counts)
        before = np.r_[0, loss_mask.cumsum()]
        targets = before[spans[:, STOP]] - before[spans[:, NEW]]
        parts.append(np.column_stack([spans + bounds[0], targets]))
    spans = np.concatenate(parts)
    lengths = spans[:, STOP] - spans[:, START] - 1
    rows = assign_rows(lengths, seq_len)
    edges = np.r_[0, np.bincount(rows).cumsum()]
    facts: dict[str, Any] = {
        "tokens": int(lengths.sum()),
        "scored_tokens": int(spans[:, TARGETS].sum()),
        "is_split": counts["conversations"] > (text.documents or 0),
        "lacks_reasoning": _lacks_reasoning(text, spans),
        **counts,
    }
    packing = Packing(seq_len, len(edges) - 1, longest=longest, **facts)
    return ConversationRows(text, spans[rows.argsort(kind="stable")], edges, packing)


def _blocks(bounds: NDArray[np.int64]) -> Iterator[NDArray[np.int64]]:
    first = 0
    while first < len(bounds) - 1:
        last = min(int(bounds.searchsorted(bounds[first] + _BLOCK_TOKENS)), len(bounds) - 1)
        yield bounds[first : last + 1]
        first = last


def _empty_answers(text: EvalText, loss_mask: NDArray[np.bool_], start: int) -> int:
    is_alone = loss_mask & ~np.r_[False, loss_mask[:-1]] & ~np.r_[loss_mask[1:], False]
    if not is_alone.any():
        return 0
    ids = text.read(start, start + len(loss_mask))[is_alone]
    return int(np.isin(ids, text.tokenizer.stop_ids).sum())


def _lacks_reasoning(text: EvalText, spans: Spans) -> bool:
    sample = spans[:_SAMPLED_ANSWERS, [NEW, STOP]].tolist()
    answers = (text.tokenizer.decode(text.read(*span)[text.loss_mask(*span)]) for span in sample)
    return all(re.match(r"\s*(<think>\s*)?</think>", answer) for answer in answers)


def _last_turn_end(loss_mask: NDArray[np.bool_], limits: NDArray[np.int64]) -> NDArray[np.int64]:
    """Find where the last run of targets ends that is complete by each limit, or else 0."""
    ends = np.r_[0, np.flatnonzero(loss_mask & ~np.r_[loss_mask[1:], False]) + 1]
    found: NDArray[np.int64] = ends[ends.searchsorted(limits, "right") - 1]
    return found


def _answered(
    loss_mask: NDArray[np.bool_], bounds: NDArray[np.int64], counts: Counter[str]
) -> Spans:
    """Return each conversation's span, up to its last target."""
    stops = _last_turn_end(loss_mask, bounds[1:])
    has_targets = stops > bounds[:-1]
    counts.update(conversations=len(stops), unscored=int((~has_targets).sum()))
    separators = bounds[:-1][has_targets]
    # The end-of-text that the cache puts first is no part of it, unless a target needs context.
    starts = separators + ~loss_mask[separators + 1]
    return np.column_stack([starts, stops[has_targets], starts + 1])


def _cut(spans: Spans, loss_mask: NDArray[np.bool_], seq_len: int, counts: Counter[str]) -> Spans:
    """Cut long conversations after the last answer that fits, or inside the first."""
    limits = np.minimum(spans[:, STOP], spans[:, START] + seq_len + 1)
    turn_ends, is_long = _last_turn_end(loss_mask, limits), limits < spans[:, STOP]
    has_turn, has_target = turn_ends > spans[:, START], loss_mask[limits - 1]
    counts.update(
        cut_at_turn=int((is_long & has_turn).sum()),
        cut_in_answer=int((~has_turn & has_target).sum()),
        too_long=int((~has_turn & ~has_target).sum()),
    )
    spans[:, STOP] = np.where(has_turn, turn_ends, limits)
    kept: Spans = spans[has_turn | has_target]
    return kept


def _in_windows(spans: Spans, loss_mask: NDArray[np.bool_], seq_len: int, stride: int) -> Spans:
    """Replace each long conversation with windows that score each of its targets once."""
    is_long, windows = spans[:, STOP] - spans[:, START] > seq_len + 1, []
    for start, end, new in spans[is_long].tolist():
        while new < end:
            new += int(loss_mask[new:end].argmax())
            stop = min(end, max(new + stride, start + seq_len + 1))
            windows.append((stop - seq_len - 1, stop, new))
            new = stop
    return np.concatenate([spans[~is_long], np.array(windows, np.int64).reshape(-1, 3)])
