"""Load batches: an endless stream for training, and one exact pass for evaluation."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, NotRequired, TypedDict, cast

import numpy as np
import torch
from numpy.typing import NDArray

from lilm_lightning.data.batches.conversation_rows import IGNORE_INDEX as IGNORE_INDEX
from lilm_lightning.data.batches.conversation_rows import (
    ConversationRows,
    evaluation_rows,
    training_rows,
)
from lilm_lightning.data.batches.history import History
from lilm_lightning.data.batches.pair_rows import pair_rows
from lilm_lightning.data.batches.prompt_rows import Prompt, PromptRows, prompt_rows
from lilm_lightning.data.batches.read_ahead import read_ahead
from lilm_lightning.data.batches.selection import EvalText, Selection
from lilm_lightning.data.batches.timeline import Reads, Timeline

# A scored text is cut into blocks, as neighbouring tokens are too alike to count as examples.
_MOST_BLOCKS, _FEWEST_BLOCKS, _BLOCK_SIZE = 64, 8, 512


@dataclass
class LossStats:
    """What a loss finds beside its value, for the diagnostics. None of it has a gradient."""

    wants_max_logit: bool = False
    #: In the shape of the targets, and 0 where they are not scored.
    token_losses: torch.Tensor | None = None
    max_logit: torch.Tensor | None = None


class Batch(TypedDict):
    inputs: torch.Tensor  # [rows, seq_len]
    targets: torch.Tensor  # [rows, seq_len], IGNORE_INDEX where nothing is scored
    #: Where documents are isolated: [rows, seq_len], in which each run of equal values is one.
    documents: NotRequired[torch.Tensor]
    #: With conversations: the places of the scored tokens in `targets.flatten()`.
    scored: NotRequired[torch.Tensor]
    #: With `scored`: how many of those places each row has.
    scored_counts: NotRequired[list[int]]
    #: For an objective that reads prompts: each row's. The rows themselves are then empty.
    prompts: NotRequired[list[Prompt]]
    #: With sampled answers: [rows, seq_len], each answer's weight at its targets.
    weights: NotRequired[torch.Tensor]
    #: In training: [rows], each row's place in `LilmDataModule.source_names("train")`.
    sources: NotRequired[torch.Tensor]
    #: In training: the scored tokens of the whole step, over all ranks and micro-batches.
    step_targets: NotRequired[int]
    #: In a micro-batch: where the loss leaves what it finds.
    stats: NotRequired[LossStats]
    #: In evaluation: the number of the batch's source.
    source: NotRequired[int]
    #: In evaluation: the UTF-8 length of the text of the targets, or -1 if it is unknown.
    text_bytes: NotRequired[int]
    #: In evaluation: [rows, seq_len], the block of its source that each target lies in.
    blocks: NotRequired[torch.Tensor]


def empty_batch(rows: int, seq_len: int, isolates: bool) -> Batch:
    # By NumPy, since torch would start a team of threads for each thread that reads ahead.
    arrays = np.zeros((2 + isolates, rows, seq_len), np.int64)
    inputs, targets, *rest = map(torch.from_numpy, arrays)
    batch: Batch = {"inputs": inputs, "targets": targets}
    if isolates:
        batch["documents"] = rest[0]
    return batch


def _pinned(batch: Batch) -> Batch:
    """Pin a batch. The training thread does it, since a new thread would use the first GPU."""
    pinned = {k: v.pin_memory() for k, v in batch.items() if isinstance(v, torch.Tensor)}
    return cast(Batch, {**batch, **pinned})


def _isolates(text: EvalText, setting: bool | None) -> bool:
    return text.is_packed if setting is None else setting


def _row(batch: Batch, row: int) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any] | None]:
    """Return a row's inputs, targets and documents, as arrays to write to."""
    documents = batch["documents"].numpy()[row] if "documents" in batch else None
    return batch["inputs"].numpy()[row], batch["targets"].numpy()[row], documents


def find_scored(batch: Batch) -> None:
    """List the scored places on the host, so that the loss need not wait for the device."""
    loss_mask = batch["targets"].numpy() != IGNORE_INDEX
    batch["scored"] = torch.from_numpy(np.flatnonzero(loss_mask))
    batch["scored_counts"] = loss_mask.sum(axis=1).tolist()


def rows_of(reads: Reads, text: Selection, seq_len: int) -> ConversationRows | PromptRows:
    """Return the rows that a source of conversations gives to an objective."""
    if reads == "prompts":
        return prompt_rows(text, seq_len)
    return pair_rows(text, seq_len) if reads == "pairs" else training_rows(text, seq_len)


def batch_of(
    reads: Reads, rows: Sequence[tuple[Selection, int]], seq_len: int, first_row: int = 0
) -> Batch:
    """Make a batch of these rows of pairs or prompts, each given by its text and its number."""
    if reads == "prompts":
        batch = empty_batch(len(rows), 0, isolates=False)
        batch["prompts"] = [
            Prompt(prompt_rows(text, seq_len), number, row)
            for row, (text, number) in enumerate(rows, first_row)
        ]
        return batch
    batch = empty_batch(len(rows), seq_len, isolates=True)
    for row, (text, number) in enumerate(rows):
        pair_rows(text, seq_len).write(number, *_row(batch, row))
    find_scored(batch)
    return batch


@dataclass
class TrainLoader:
    """Yields one rank's share of each step, from the step that `current_step` gives at first."""

    #: With the segments of the steps to come.
    history: History
    timeline: Timeline
    sources: Mapping[str, Selection]
    rank: int = 0
    world_size: int = 1
    pin: bool = False
    current_step: Callable[[], int] = int
    isolate_documents: bool | None = None

    def __iter__(self) -> Iterator[Batch]:
        for batch in read_ahead(self.batch, count(self.current_step())):
            yield _pinned(batch) if self.pin else batch

    def batch(self, step: int) -> Batch:
        """Return this rank's share of a step, counted from 0."""
        segment, names = self.history.segment(step), list(self.sources)
        length = segment.seq_len
        rows = sum(self.timeline.after(step).micro_batches(self.world_size))

        def windows(first: int, rows: int) -> Iterator[tuple[str, int]]:
            places = (segment.place(step, row) for row in range(first, first + rows))
            return ((segment.names[source], window) for source, window in places)

        if (reads := self.timeline.after(step).reads) != "tokens":
            own = [(self.sources[name], row) for name, row in windows(self.rank * rows, rows)]
            return batch_of(reads, own, length, self.rank * rows)
        texts = [self.sources[name] for name in segment.names]
        # For all batches of a stage alike, so that a compiled model sees one kind.
        isolates = any(_isolates(text, self.isolate_documents) for text in texts)
        batch = empty_batch(rows, length, isolates)
        numbers = np.empty(rows, np.int64)
        batch["sources"] = torch.from_numpy(numbers)
        for row, (name, window) in enumerate(windows(self.rank * rows, rows)):
            numbers[row] = names.index(name)
            self._write(self.sources[name], window, *_row(batch, row))
        if any(text.is_packed for text in texts):
            find_scored(batch)
        batch["step_targets"] = segment.batch_size * length
        if any(text.corpus.has_labels for text in texts):
            batch["step_targets"] = sum(
                _count_targets(self.sources[name], window, length)
                for name, window in windows(0, segment.batch_size)
            )
        return batch

    def _write(
        self,
        text: Selection,
        window: int,
        inputs: NDArray[Any],
        targets: NDArray[Any],
        documents: NDArray[Any] | None,
    ) -> None:
        if text.is_packed:
            training_rows(text, len(inputs)).write(window, inputs, targets, documents)
            return
        start, stop = window * len(inputs), (window + 1) * len(inputs) + 1
        ids = text.read(start, stop)
        inputs[:], targets[:] = ids[:-1], text.tokenizer.as_targets(ids[1:])
        if text.corpus.has_labels:
            targets[~text.loss_mask(start + 1, stop)] = IGNORE_INDEX
        if self.isolate_documents:
            (inputs == text.tokenizer.eot_id).cumsum(out=documents)


def _count_targets(text: Selection, window: int, length: int) -> int:
    if text.is_packed:
        return training_rows(text, length).targets(window)
    return int(text.loss_mask(window * length + 1, (window + 1) * length + 1).sum())


def block_starts(text: EvalText) -> NDArray[np.int64]:
    """Cut a text into equal blocks, or into equally many whole conversations each."""
    if text.is_packed:
        starts = text.bounds()[:-1]
        blocks = min(len(starts), _MOST_BLOCKS)
        return starts[np.arange(blocks) * len(starts) // blocks]
    # By its bytes, so that every tokenizer gives as many.
    blocks = min(max((text.text_bytes or len(text)) // _BLOCK_SIZE, _FEWEST_BLOCKS), _MOST_BLOCKS)
    return np.arange(blocks) * len(text) // blocks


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
        isolate_documents: bool | None = None,
    ) -> None:
        self.isolate_documents = isolate_documents
        #: Of the sources that hold conversations, by their numbers.
        self.packed = {
            number: evaluation_rows(source, seq_len, stride)
            for number, source in enumerate(sources)
            if source.is_packed
        }
        self.stride = stride or seq_len
        self._block_starts = [block_starts(source) for source in sources]
        self.sources, self.seq_len, self.pin = sources, seq_len, pin
        self.rank, self.world_size = rank, world_size
        # The first token is an end-of-text, which is context and no target.
        beyond_first = [max(0, len(source) - 1 - seq_len) for source in sources]
        windows = [1 + -(-targets // self.stride) for targets in beyond_first]
        for number, rows in self.packed.items():
            windows[number] = len(rows)
        self.rows = min(most_rows, -(-max(windows) // world_size))
        self._rounds = [-(-number // (self.rows * world_size)) for number in windows]

    def __len__(self) -> int:
        return sum(self._rounds)

    def __iter__(self) -> Iterator[Batch]:
        places = (
            (number, turn * self.world_size + self.rank)
            for number, rounds in enumerate(self._rounds)
            for turn in range(rounds)
        )
        for batch in read_ahead(lambda place: self._batch(*place), places):
            yield _pinned(batch) if self.pin else batch

    def _batch(self, number: int, position: int) -> Batch:
        source = self.sources[number]
        isolates = _isolates(source, self.isolate_documents)
        batch = empty_batch(self.rows, self.seq_len, isolates)
        batch["inputs"].numpy()[:] = source.tokenizer.eot_id
        batch["targets"].numpy()[:] = IGNORE_INDEX
        write = self._write_conversations if source.is_packed else self._write_windows
        places = np.zeros((self.rows, self.seq_len), np.int64)
        text_bytes = write(batch, places, number, position * self.rows)
        blocks = self._block_starts[number].searchsorted(places, "right") - 1
        batch["blocks"] = torch.from_numpy(blocks)
        batch["source"] = number
        batch["text_bytes"] = -1 if text_bytes is None else text_bytes
        return batch

    def _write_conversations(
        self, batch: Batch, places: NDArray[np.int64], number: int, first: int
    ) -> int | None:
        """Fill in conversations and their targets' places, and return the answers' bytes."""
        rows, tokenizer = self.packed[number], self.sources[number].tokenizer
        for row in range(first, min(first + self.rows, len(rows))):
            rows.write(row, *_row(batch, row - first))
            read = np.concatenate([np.arange(at + 1, stop) for at, stop, *_ in rows.spans_of(row)])
            places[row - first, : len(read)] = read
        find_scored(batch)
        answers = batch["targets"].numpy().ravel()[batch["scored"].numpy()]
        return int(tokenizer.token_bytes[answers].sum()) if tokenizer.byte_level else None

    def _write_windows(
        self, batch: Batch, places: NDArray[np.int64], number: int, first: int
    ) -> int | None:
        """Fill in windows of text and their targets' places, and return the targets' bytes."""
        source = self.sources[number]
        inputs, targets = batch["inputs"].numpy(), batch["targets"].numpy()

        def reach(windows: int) -> int:
            """Count the tokens that the first so many windows cover."""
            return (
                min((windows - 1) * self.stride + self.seq_len + 1, len(source)) if windows else 0
            )

        for row, window in enumerate(range(first, first + self.rows)):
            if reach(window) < len(source):
                start = window * self.stride
                ids = source.read(start, reach(window + 1))
                # What an earlier window has scored is only context here.
                new, end = self.seq_len - self.stride if window else 0, len(ids) - 1
                loss_mask = source.loss_mask(start, start + len(ids))
                wanted = np.where(loss_mask, source.tokenizer.as_targets(ids), IGNORE_INDEX)
                inputs[row, :end], targets[row, new:end] = ids[:-1], wanted[new + 1 :]
                places[row, :end] = np.arange(start + 1, start + len(ids))
        if "documents" in batch:
            (inputs == source.tokenizer.eot_id).cumsum(axis=1, out=batch["documents"].numpy())
        return source.bytes_between(reach(first), reach(first + self.rows))
