"""Look up the settings of any step. A run without stages is a timeline of one stage."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self

from lilm_lightning.data.read.source import Source
from lilm_lightning.errors import UserError
from lilm_lightning.optim import Schedule, WarmupStableDecay

#: Windows of text and packed conversations, packed preference pairs, or one prompt to a row.
Reads = Literal["tokens", "pairs", "prompts"]


class Pool(NamedTuple):
    """Sources that share a weight by their sizes. Until those are known, each has an equal part."""

    places: tuple[int, ...]
    weight: float


@dataclass(frozen=True)
class Stage:
    """The settings of a stretch of steps."""

    #: Empty in a run without stages.
    name: str
    #: The steps that come before it.
    start: int
    #: Its last step. None in a run without stages, whose length the trainer decides.
    end: int | None
    train: dict[str, Source]
    seq_len: int
    batch_size: int
    micro_batch_size: int | None
    #: Fields of the model's config.
    model: Mapping[str, Any] = field(default_factory=dict)
    #: If it names a peak rate, that as a multiple of the first stage's.
    lr_ratio: float | None = None
    #: If a new schedule begins with it.
    schedule: Schedule | None = None
    #: Among the sources of `train`.
    pools: tuple[Pool, ...] = ()
    #: The Objective that this stage or an earlier one names. None leaves the module's own.
    objective: Any = None
    #: What its objective reads.
    reads: Reads = "tokens"

    def weights(self, sizes: Sequence[int]) -> list[float]:
        """Return its sources' weights, given their sizes. A size of 0 may leave a weight 0."""
        sources = zip(self.train.values(), sizes, strict=True)
        weights = [source.weight or size for source, size in sources]
        for places, weight in self.pools:
            size = sum(sizes[n] for n in places)
            for n in places:
                more = weight * (sizes[n] / (size or 1) - 1 / len(places))
                weights[n] = weights[n] + more if sizes[n] else 0
        return weights

    @property
    def tokens_per_step(self) -> int:
        return self.batch_size * self.seq_len

    def micro_batches(self, world_size: int) -> list[int]:
        """Return the rows of each micro-batch that one device takes in a step."""
        share, rest = divmod(self.batch_size, world_size)
        if rest:
            nearest = [str(rows * world_size) for rows in (share, share + 1) if rows]
            raise UserError(
                f"{self.key('data.batch_size')} {self.batch_size} cannot be divided among "
                f"{world_size} devices. Use {' or '.join(nearest)}."
            )
        return self.split_rows(share)

    def split_rows(self, rows: int) -> list[int]:
        """Divide rows among the fewest micro-batches that hold them, as evenly as they go."""
        count = -(-rows // (self.micro_batch_size or rows))
        return [rows // count + (number < rows % count) for number in range(count)]

    def rows_to_score(self, world_size: int) -> int:
        """Return the rows of an evaluation batch: as many as a device trains on at once."""
        return self.split_rows(max(1, self.batch_size // world_size))[0]

    def key(self, setting: str) -> str:
        """Return how a message names one of this stage's settings."""
        return f"stages.{self.name}.{setting}" if self.name else setting


@dataclass(frozen=True)
class Timeline:
    """The stages of a run, in order."""

    stages: Sequence[Stage]

    @classmethod
    def with_unique_names(cls, stages: Sequence[Stage]) -> Self:
        """Make a timeline in which a name stands for one source throughout the metrics."""
        known, renamed = dict[str, Source](), []
        for stage in stages:
            train = {}
            for name, source in stage.train.items():
                plain = replace(source, weight=None)
                while known.setdefault(name, plain) != plain or name in train:
                    name += f"-{stage.name}"
                train[name] = source
            renamed.append(replace(stage, train=train))
        return cls(renamed)

    @property
    def sources(self) -> dict[str, Source]:
        """The training sources of all stages, without their weights."""
        named = (entry for stage in self.stages for entry in stage.train.items())
        return {name: replace(source, weight=None) for name, source in named}

    @property
    def ends(self) -> list[int]:
        return [stage.end for stage in self.stages if stage.end is not None]

    def after(self, steps: int) -> Stage:
        """Return the stage of the step after so many. Past the end, the last one goes on."""
        return next((s for s in reversed(self.stages) if s.start <= steps), self.stages[0])

    def schedules(self, first: Schedule, total: int) -> Iterator[tuple[Schedule, int, int]]:
        """Yield each schedule, with the steps before it and its own number of steps."""
        begun = [(first, 0), *((s.schedule, s.start) for s in self.stages[1:] if s.schedule)]
        stops = [*(start for _, start in begun[1:]), total]
        for (schedule, start), stop in zip(begun, stops, strict=True):
            yield schedule, start, stop - start

    def lr_factor(self, step: int, first: Schedule, total: int) -> float:
        """Return the learning rate of a step, counted from 1, as a multiple of `lr`."""
        begun = [entry for entry in self.schedules(first, total) if entry[1] < max(step, 1)]
        schedule, start, length = begun[-1]
        named = [s for s in self.stages if s.start < step and s.lr_ratio is not None]
        peak = (named[-1].lr_ratio or 0.0) if named else 1.0
        if not start:
            return peak * schedule.factor(step, length)
        # A later schedule takes over at the rate where the one before has ended.
        before, schedule = self.lr_factor(start, first, total), copy.copy(schedule)
        names_rate = self.after(start).lr_ratio is not None
        if before and not names_rate and not schedule.warmup_steps:
            schedule.warmup_steps = 0
            peak = peak if named and named[-1].start > start else before
        if step - start <= (warmup := warmup_of(schedule, length)):
            return before + (peak - before) * (step - start) / warmup
        return peak * schedule.factor(step - start, length)

    def milestones(self, first: Schedule, total: int) -> list[int]:
        """List the steps to keep: the last of each stage, and the last before each decay."""
        steps = set(self.ends)
        for schedule, start, length in self.schedules(first, total):
            if isinstance(schedule, WarmupStableDecay):
                decay = round(schedule.decay_fraction * length)
                if decay and length - decay > warmup_of(schedule, length):
                    steps.add(start + length - decay)
        return sorted(steps)


def warmup_of(schedule: Schedule, length: int) -> int:
    return length // 20 if schedule.warmup_steps is None else schedule.warmup_steps
