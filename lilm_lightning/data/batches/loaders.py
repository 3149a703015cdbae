"""Batches: an endless stream for training, and one exact pass for evaluation."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import NotRequired, TypedDict

import torch

from lilm_lightning.data.batches.order import WindowOrder
from lilm_lightning.data.batches.selection import Selection

IGNORE_INDEX = -100


class Batch(TypedDict):
    inputs: torch.Tensor  # [rows, seq_len]
    targets: torch.Tensor  # [rows, seq_len], IGNORE_INDEX where nothing is scored
    #: In evaluation: the number of the batch's source.
    source: NotRequired[int]
    #: In evaluation: the UTF-8 length of the text of the targets, or -1 if it is unknown.
    text_bytes: NotRequired[int]


def _empty_batch(rows: int, seq_len: int, pin: bool) -> Batch:
    inputs, targets = torch.empty(2, rows, seq_len, dtype=torch.int64, device="cpu", pin_memory=pin)
    return {"inputs": inputs, "targets": targets}


@dataclass
class TrainWindows:
    """The endless sequence of training windows. Step n takes the n-th `batch_size` of them."""

    sources: Sequence[Selection]
    order: WindowOrder
    seq_len: int

    def batch(self, first: int, rows: int, pin: bool = False) -> Batch:
        batch = _empty_batch(rows, self.seq_len, pin)
        inputs, targets = batch["inputs"].numpy(), batch["targets"].numpy()
        for row in range(rows):
            source, window = self.order[first + row]
            start = window * self.seq_len
            ids = self.sources[source].read(start, start + self.seq_len + 1)
            inputs[row], targets[row] = ids[:-1], ids[1:]
        return batch


@dataclass
class TrainLoader:
    """One rank's micro-batches, from the step that `current_step` gives at the first of them."""

    windows: TrainWindows
    batch_size: int
    micro_batches: Sequence[int]
    rank: int
    current_step: Callable[[], int]
    pin: bool

    def __iter__(self) -> Iterator[Batch]:
        for step in count(self.current_step()):
            first = step * self.batch_size + self.rank * sum(self.micro_batches)
            for rows in self.micro_batches:
                yield self.windows.batch(first, rows, self.pin)
                first += rows


class EvalLoader:
    """Scores each token once over all ranks, in batches of one shape that keep them in step."""

    def __init__(
        self,
        sources: Sequence[Selection],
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
        inputs[:], targets[:] = source.corpus.tokenizer.eot_id, IGNORE_INDEX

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
                inputs[row, :end], targets[row, new:end] = ids[:-1], ids[new + 1 :]
        text_bytes = source.bytes_between(reach(first), reach(first + self.rows))
        batch["source"] = number
        batch["text_bytes"] = -1 if text_bytes is None else text_bytes
        return batch
