"""Batches: an endless stream for training, and one exact pass for evaluation."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import NotRequired, TypedDict

import numpy as np
import torch

from lilm_lightning.data.batches.history import History
from lilm_lightning.data.batches.selection import EvalText, Selection
from lilm_lightning.data.batches.timeline import Timeline

IGNORE_INDEX = -100


class Batch(TypedDict):
    inputs: torch.Tensor  # [rows, seq_len]
    targets: torch.Tensor  # [rows, seq_len], IGNORE_INDEX where nothing is scored
    #: In training: [rows], each row's place in `LilmDataModule.source_names("train")`.
    sources: NotRequired[torch.Tensor]
    #: In training: the scored tokens of the whole step, over all ranks and micro-batches.
    step_targets: NotRequired[int]
    #: In evaluation: the number of the batch's source.
    source: NotRequired[int]
    #: In evaluation: the UTF-8 length of the text of the targets, or -1 if it is unknown.
    text_bytes: NotRequired[int]


def _empty_batch(rows: int, seq_len: int, pin: bool) -> Batch:
    inputs, targets = torch.empty(2, rows, seq_len, dtype=torch.int64, device="cpu", pin_memory=pin)
    return {"inputs": inputs, "targets": targets}


@dataclass
class TrainLoader:
    """One rank's micro-batches, from the step that `current_step` gives at the first of them."""

    #: With the segments of the steps to come.
    history: History
    timeline: Timeline
    sources: Mapping[str, Selection]
    rank: int = 0
    world_size: int = 1
    pin: bool = False
    current_step: Callable[[], int] = int

    def __iter__(self) -> Iterator[Batch]:
        for step in count(self.current_step()):
            yield from self.batches(step, self.timeline.after(step).micro_batches(self.world_size))

    def batches(self, step: int, sizes: Sequence[int]) -> Iterator[Batch]:
        """This rank's share of a step, counted from 0, in batches of so many rows."""
        segment, names = self.history.segment(step), list(self.sources)
        length = segment.seq_len

        def windows(first: int, rows: int) -> Iterator[tuple[str, int]]:
            places = (segment.place(step, row) for row in range(first, first + rows))
            return ((segment.names[source], window * length) for source, window in places)

        step_targets = segment.batch_size * length
        if any(self.sources[name].corpus.has_labels for name in segment.names):
            step_targets = sum(
                int(self.sources[name].scored(start + 1, start + length + 1).sum())
                for name, start in windows(0, segment.batch_size)
            )
        first = self.rank * sum(sizes)
        for rows in sizes:
            batch = _empty_batch(rows, length, self.pin)
            batch["sources"] = torch.empty(
                rows, dtype=torch.int64, device="cpu", pin_memory=self.pin
            )
            batch["step_targets"] = step_targets
            inputs, targets = batch["inputs"].numpy(), batch["targets"].numpy()
            numbers = batch["sources"].numpy()
            for row, (name, start) in enumerate(windows(first, rows)):
                source, stop = self.sources[name], start + length + 1
                ids = source.read(start, stop)
                inputs[row], targets[row], numbers[row] = ids[:-1], ids[1:], names.index(name)
                if source.corpus.has_labels:
                    targets[row, ~source.scored(start + 1, stop)] = IGNORE_INDEX
            yield batch
            first += rows


class EvalLoader:
    """Scores each token once over all ranks, in batches of one shape that keep them in step."""

    def __init__(
        self,
        sources: Sequence[EvalText],
        seq_len: int,
        most_rows: int,
        rank: int = 0,
        world_size: int = 1,
        pin: bool = False,
        stride: int | None = None,
    ) -> None:
        self.stride = stride or seq_len
        self.sources, self.seq_len, self.pin = sources, seq_len, pin
        self.rank, self.world_size = rank, world_size
        # The first token is an end-of-text, which is context and no target.
        beyond_first = [max(0, len(source) - 1 - seq_len) for source in sources]
        windows = [1 + -(-targets // self.stride) for targets in beyond_first]
        self.rows = min(most_rows, -(-max(windows) // world_size))
        self._rounds = [-(-number // (self.rows * world_size)) for number in windows]

    def __len__(self) -> int:
        return sum(self._rounds)

    def __iter__(self) -> Iterator[Batch]:
        for number, rounds in enumerate(self._rounds):
            for turn in range(rounds):
                yield self._batch(number, turn * self.world_size + self.rank)

    def _batch(self, number: int, position: int) -> Batch:
        source = self.sources[number]
        batch = _empty_batch(self.rows, self.seq_len, self.pin)
        inputs, targets = batch["inputs"].numpy(), batch["targets"].numpy()
        inputs[:], targets[:] = source.tokenizer.eot_id, IGNORE_INDEX

        def reach(windows: int) -> int:
            """The tokens that the first so many windows cover."""
            return (
                min((windows - 1) * self.stride + self.seq_len + 1, len(source)) if windows else 0
            )

        first = position * self.rows
        for row, window in enumerate(range(first, first + self.rows)):
            if reach(window) < len(source):
                start = window * self.stride
                ids = source.read(start, reach(window + 1))
                # What an earlier window has scored is only context here.
                new, end = self.seq_len - self.stride if window else 0, len(ids) - 1
                wanted = np.where(source.scored(start, start + len(ids)), ids, IGNORE_INDEX)
                inputs[row, :end], targets[row, new:end] = ids[:-1], wanted[new + 1 :]
        text_bytes = source.bytes_between(reach(first), reach(first + self.rows))
        batch["source"] = number
        batch["text_bytes"] = -1 if text_bytes is None else text_bytes
        return batch
