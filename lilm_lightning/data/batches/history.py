"""Compute which window each training row is, and record what a model has read.

Nothing is shuffled in memory, and no position depends on those before it, so any rank finds any
step's batch at once. A `Cursor` orders one source's windows, and a `Mixture` interleaves the
sources. A `Segment` holds both for a stretch of steps, and a `History` lists the segments.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from itertools import accumulate
from typing import Any, cast

from xxhash import xxh3_64_intdigest

from lilm_lightning.data.batches.leaks import Sample
from lilm_lightning.data.batches.migrate import upgrade_split
from lilm_lightning.data.batches.selection import HeldOutText
from lilm_lightning.data.batches.timeline import Reads, Stage

_ROUNDS = 6


def shuffled(index: int, count: int, key: int) -> int:
    """Return item `index` of the permutation of range(count) that `key` picks.

    A Feistel network permutes a power of four, and is applied until it lands inside the range.
    """
    half = max(2, ((count - 1).bit_length() + 1) // 2)
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for turn in range(_ROUNDS):
            noise = xxh3_64_intdigest((right << 3 | turn).to_bytes(8, "little"), key)
            left, right = right, left ^ (noise & mask)
        index = left << half | right
        if index < count:
            return index


@dataclass(frozen=True)
class Cursor:
    """How far a source has been read, in passes that each visit every window once."""

    windows: int
    #: The source's place in the list where it was first read. It sets the order with the seed.
    place: int
    #: Each seed, after the number of windows that had been drawn when it took over.
    seeds: Sequence[Sequence[int]]
    drawn: int = 0

    def window(self, draw: int) -> int:
        epoch, index = divmod(draw, self.windows)
        for since, seed in reversed(self.seeds):
            if since <= draw:
                # A seed that took over in mid-pass shuffles only what was left of it.
                read = max(0, since - epoch * self.windows)
                key = xxh3_64_intdigest(f"{seed} {self.place} {epoch}".encode())
                index = read + shuffled(index - read, self.windows - read, key)
                if not read:
                    break
        return index

    def advanced(self, count: int) -> "Cursor":
        return replace(self, drawn=self.drawn + count)

    def seeded(self, seed: int) -> "Cursor":
        is_same = seed == self.seeds[-1][1]
        return self if is_same else replace(self, seeds=[*self.seeds, [self.drawn, seed]])


class Mixture:
    """An endless sequence of sources, each with the number of its earlier turns.

    The sources are halved again and again, and each pair of halves takes turns in exact
    proportion to its weights. A source is thus never further than log2(sources) sequences from
    its share.
    """

    def __init__(self, weights: Sequence[float]) -> None:
        self._count = len(weights)
        exact = [Fraction(str(weight)) for weight in weights]
        scale = math.lcm(*(weight.denominator for weight in exact))
        self._edges = [0, *accumulate(int(weight * scale) for weight in exact)]

    def __getitem__(self, position: int) -> tuple[int, int]:
        low, high = 0, self._count
        while high - low > 1:
            middle = (low + high) // 2
            before = self._first_half(position, low, high)
            if self._first_half(position + 1, low, high) > before:
                position, high = before, middle
            else:
                position, low = position - before, middle
        return low, position

    def draws(self, sequences: int) -> list[int]:
        """Count how many of the first `sequences` come from each source."""

        def share(count: int, low: int, high: int) -> list[int]:
            if high - low == 1:
                return [count]
            middle, first = (low + high) // 2, self._first_half(count, low, high)
            return share(first, low, middle) + share(count - first, middle, high)

        return share(sequences, 0, self._count)

    def _first_half(self, count: int, low: int, high: int) -> int:
        edges = self._edges
        part, whole = edges[(low + high) // 2] - edges[low], edges[high] - edges[low]
        return (2 * count * part + whole) // (2 * whole)


@dataclass(frozen=True)
class Segment:
    """A stretch of steps that read the same sources alike. It lasts until the next starts."""

    #: The steps before it. Those of a model that gave its weights to `init_from` are negative.
    start: int
    batch_size: int
    seq_len: int
    names: list[str]
    #: For each source, its corpus's fingerprint and which copy of it in the mixture this is.
    contents: list[str]
    weights: list[float]
    #: Where the sources stand at its start, and how far the mixture has come by then.
    cursors: list[Cursor]
    position: int = 0

    @cached_property
    def _mixture(self) -> Mixture:
        return Mixture(self.weights)

    @cached_property
    def _earlier_draws(self) -> list[int]:
        return self._mixture.draws(self.position)

    def reads(self, source: int) -> Reads:
        """Return what the rows of a source hold. Its content names that, unless it is tokens."""
        _, _, *named = self.contents[source].split("/")
        return cast(Reads, named[0]) if named else "tokens"

    def place(self, step: int, row: int) -> tuple[int, int]:
        """Return the source and the window of a row of a step, both counted from 0."""
        source, turn = self._mixture[self.position + (step - self.start) * self.batch_size + row]
        cursor = self.cursors[source]
        return source, cursor.window(cursor.drawn + turn - self._earlier_draws[source])

    def draws(self, steps: int) -> list[int]:
        """Count the windows that its first so many steps take from each source."""
        drawn = self._mixture.draws(self.position + steps * self.batch_size)
        return [now - then for now, then in zip(drawn, self._earlier_draws, strict=True)]

    def advanced(self, steps: int) -> "Segment":
        """Return the segment as it stands so many batches later."""
        cursors = list(map(Cursor.advanced, self.cursors, self.draws(steps)))
        return replace(self, cursors=cursors, position=self.position + steps * self.batch_size)


@dataclass(frozen=True)
class TrainValSplit:
    """How a corpus was split. It stays so for good, or its windows would shift."""

    #: The arguments of each side's Selection.
    train: dict[str, Any]
    val: dict[str, Any] | None
    #: Its hold-out is checked against the corpora of other numbers. In format 1 all have 0.
    number: int
    #: Of the training side.
    sample: Sample


@dataclass(frozen=True)
class History:
    """What a model has read, and what was held out. A checkpoint stores its fields."""

    step: int = 0
    segments: list[Segment] = field(default_factory=list)
    #: By the fingerprint of the corpus.
    divisions: dict[str, TrainValSplit] = field(default_factory=dict)
    #: Everything that was ever held out: a document's hash, and the offsets in it.
    held: list[list[int]] = field(default_factory=list)
    #: The `val_fraction` and `val_max_bytes` under which the first hold-out was chosen.
    hold_out_settings: dict[str, Any] | None = None
    #: The latest automatic hold-out.
    hold_out: list[HeldOutText] = field(default_factory=list)
    #: The conversations that the stages after the first have held out.
    later_hold_out: list[HeldOutText] = field(default_factory=list)
    #: For a hash of a source's setting, the fingerprint of the corpus that it gave.
    corpora: dict[str, str] = field(default_factory=dict)
    #: Each source's setting by its content, for `inspect` to find its text again.
    sources: dict[str, dict[str, Any]] = field(default_factory=dict)

    def state(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "History":
        parts: dict[str, Any] = {
            "segments": [
                Segment(**s | {"cursors": [Cursor(**cursor) for cursor in s["cursors"]]})
                for s in state["segments"]
            ],
            "divisions": {},
        }
        for corpus, stored in state["divisions"].items():
            split = upgrade_split(stored)
            split["sample"] = Sample(**split["sample"])
            parts["divisions"][corpus] = TrainValSplit(**split)
        for key in ("hold_out", "later_hold_out"):
            parts[key] = [HeldOutText(**text) for text in state.get(key, ())]
        return cls(**{**state, **parts})

    def without_text(self) -> "History":
        """Return it as an export has it: with no text, no name and no whole hash of a document."""
        segments = [replace(segment, names=segment.contents) for segment in self.segments]
        divisions = {k: replace(d, sample=d.sample.blurred()) for k, d in self.divisions.items()}
        return History(self.step, segments, divisions, hold_out_settings=self.hold_out_settings)

    def hold_out_of_format_2(self, name: str, number: int) -> HeldOutText | None:
        """Return a source's hold-out as format 2 checked it, unless a corpus has come since."""
        if not all(division.sample.missing_bits for division in self.divisions.values()):
            return None
        texts = (*self.hold_out, *self.later_hold_out)
        return next((text for text in texts if (text.name, text.division) == (name, number)), None)

    def for_new_run(self) -> "History":
        """Return it for a run that takes the weights, and counts its own steps from 0."""
        segments = [replace(s, start=s.start - self.step) for s in self.segments]
        return replace(self, step=0, segments=segments, corpora={})

    def segment(self, step: int) -> Segment:
        """Return the segment of a step, counted from 0."""
        return next(segment for segment in reversed(self.segments) if segment.start <= step)

    def spans(self, until: int) -> Iterator[tuple[Segment, int]]:
        """Yield the segments that have begun by step `until`, each with its number of steps."""
        stops = [*(segment.start for segment in self.segments[1:]), until]
        for segment, stop in zip(self.segments, stops, strict=False):
            if segment.start < until:
                yield segment, min(stop, until) - segment.start

    def epochs(self, since: float, until: int) -> Counter[str]:
        """Count the passes over each source, by its content, from one step to another."""
        epochs: Any = Counter()
        for segment, steps in self.spans(until):
            drawn = zip(segment.contents, segment.cursors, segment.draws(steps), strict=True)
            for content, cursor, count in drawn:
                epochs[content] += count / cursor.windows if segment.start >= since else 0
        return Counter(epochs)

    def then(
        self, stage: Stage, sources: Mapping[str, tuple[str, int]], seed: int, skip: int = 0
    ) -> "History":
        """Add a stage to come. `sources` has each name's content and its number of windows."""
        start = max(stage.start, self.step)
        ends = [segment.advanced(steps) for segment, steps in self.spans(start)]
        reached = {
            (content, end.seq_len): cursor
            for end in ends
            for content, cursor in zip(end.contents, end.cursors, strict=True)
        }
        cursors = [
            reached.get((content, stage.seq_len), Cursor(windows, place, [[0, seed]])).seeded(seed)
            for place, (content, windows) in enumerate(sources.values())
        ]
        weights = stage.weights([windows for _, windows in sources.values()])
        contents = [content for content, _ in sources.values()]
        segment = Segment(
            start, stage.batch_size, stage.seq_len, list(sources), contents, weights, cursors
        )
        if ends and (ends[-1].contents, ends[-1].weights) == (contents, weights):
            segment = replace(segment, position=ends[-1].position)
        segment = segment.advanced(skip)
        goes_on = start and ends and replace(ends[-1], start=start) == segment
        return self if goes_on else replace(self, segments=[*self.segments, segment])
