"""The LightningDataModule."""

import math
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from lightning.pytorch import LightningDataModule

from lilm_lightning.data.batches.history import History
from lilm_lightning.data.batches.holdout import HoldOut
from lilm_lightning.data.batches.loaders import Batch, EvalLoader, TrainLoader, batch_of, rows_of
from lilm_lightning.data.batches.prepared import PreparedData, TokenizerChoice
from lilm_lightning.data.batches.selection import EvalText, Selection
from lilm_lightning.data.batches.timeline import Reads, Stage, Timeline
from lilm_lightning.data.read.source import Source, named_sources
from lilm_lightning.data.settings import DataSettings
from lilm_lightning.data.tokens.preparation import prepare_share
from lilm_lightning.data.tokens.tokenizer import Tokenizer
from lilm_lightning.errors import UserError

_SPLITS_OF_COMMAND = {"fit": ("train", "val"), "validate": ("val",), "test": ("test",)}


@dataclass(frozen=True)
class SourceSummary:
    """What one source gives to one split. `tokens` counts end-of-text tokens too."""

    split: str
    name: str
    documents: int | None
    tokens: int
    text_bytes: int | None


class LilmDataModule(LightningDataModule):
    """Tokenizes corpora once, and computes each step's batch from the seed and the history.

    Its arguments are the fields of `DataSettings`, in data/settings.py.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        given = DataSettings(*args, **kwargs)
        self.tokenizer_setting = os.fspath(given.tokenizer)
        self.seq_len = given.seq_len
        self.test_stride = given.test_stride
        self.batch_size = given.batch_size
        self.micro_batch_size = given.micro_batch_size
        self.skip_batches = given.skip_batches
        self.isolate_documents = given.isolate_documents
        settings = {"train": given.train, "val": given.val, "test": given.test}
        self._sources = {split: named_sources(value, split) for split, value in settings.items()}
        sizes = self.seq_len, self.batch_size, self.micro_batch_size
        only = Stage("", 0, None, self._sources["train"], *sizes)
        self.timeline = Timeline([only])
        self._hold_out = None
        val_fraction, val_max_bytes = given.val_fraction, given.val_max_bytes
        if only.train and not self._sources["val"] and val_fraction:
            share = val_max_bytes and -(-val_max_bytes // len(only.train))
            self._hold_out = HoldOut(val_fraction, share)
        self.holds_out = self._hold_out is not None
        self.hold_out_settings = {"val_fraction": val_fraction, "val_max_bytes": val_max_bytes}
        scored = {split: self._sources[split] for split in ("val", "test")}
        template = given.chat_template, given.chat_template_kwargs
        self.tokenizers = TokenizerChoice(
            given.tokenizer, *template, self.timeline, scored, self._hold_out
        )
        #: What the weights had read before this run. None for new ones.
        self.inherited: History | None = None
        self._prepared: PreparedData | None = None
        self._plan: History | None = None
        self.seed: int | None = None

    @property
    def tokenizer(self) -> Tokenizer:
        """The run's tokenizer, with a chat template if any source holds conversations."""
        return self.tokenizers.last

    def only_for(self, command: str) -> None:
        """Look for conversations only in what this command reads."""
        needed = _SPLITS_OF_COMMAND.get("fit" if command in ("plan", "inspect") else command, ())
        is_held_out = "val" in needed and self.holds_out
        self.tokenizers.look_only_in((*needed, "train") if is_held_out else needed)

    def use_tokenizer(self, tokenizer: Tokenizer) -> None:
        """Use this tokenizer, such as a checkpoint's, whatever the `tokenizer` setting says."""
        before = self._prepared and self.tokenizer
        self.tokenizers.use_first(tokenizer)
        if before and before.state() != self.tokenizer.state():
            self._prepared = self._plan = None

    def use_stages(self, stages: Sequence[Stage]) -> None:
        """Follow these stages. The first has this module's settings, which validation keeps."""
        first = self.timeline.stages[0].reads
        stages = [replace(s, reads=s.objective.reads if s.objective else first) for s in stages]
        self.timeline = Timeline.with_unique_names(stages)
        self._sources["train"] = self.timeline.sources
        self.tokenizers.use_timeline(self.timeline)
        self._prepared = self._plan = None

    def read_as(self, reads: Reads) -> None:
        """Make the rows that the module's objective reads, in the stages that name no other."""
        stages = [s if s.objective else replace(s, reads=reads) for s in self.timeline.stages]
        if reads != self.timeline.stages[0].reads:
            self.timeline = Timeline(stages)
            self._prepared = self._plan = None

    def resume_from(self, history: History | None) -> None:
        """Read on from where a model stands, and keep its hold-out."""
        self.inherited = history
        self._prepared = self._plan = None

    @property
    def prepared(self) -> PreparedData:
        if self._prepared is None:
            self.tokenizers.ask_servers()
            stages, history = self.timeline.stages, self.inherited or History()
            arguments = self._sources, stages, self._hold_out, self.tokenizer, history
            self._prepared = PreparedData(*arguments)
        return self._prepared

    @property
    def plan(self) -> History:
        """The history, with the segments of the steps to come."""
        if self._plan is None:
            self._require("train")
            seed = _global_seed() if self.seed is None else self.seed
            plan, skip = self.prepared.history, self.skip_batches
            for stage in self.timeline.stages:
                windows = self.prepared.windows(stage)
                if stage.start > plan.step or stage is self.timeline.after(plan.step):
                    plan, skip = plan.then(stage, windows, seed, skip), 0
            self._plan = plan
        return self._plan

    def history_at(self, step: int) -> History:
        """Return the history that a checkpoint of this step stores."""
        segments = [segment for segment, _ in self.plan.spans(step)]
        begun = {name for s in self.timeline.stages if s.start < max(step, 1) for name in s.train}
        history = self.prepared.record(begun)
        settings = history.hold_out_settings or (self.hold_out_settings if self.holds_out else None)
        return replace(history, step=step, segments=segments, hold_out_settings=settings)

    def notes(self) -> list[str]:
        """List what the user should know of the prepared data."""
        notes = [*self.prepared.notes, *self._packing_notes()]
        if self.inherited and self._plan:
            notes += self._resume_notes(self.inherited)
        return notes

    def _packing_notes(self) -> list[str]:
        """Say how full the rows of conversations are, what a step holds, and what did not fit."""
        prepared, notes = self.prepared, []
        for stage in self.timeline.stages if "train" in prepared.splits else ():
            if not (packings := prepared.packings(stage)):
                continue
            weights = stage.weights([windows for _, windows in prepared.windows(stage).values()])
            shares = dict(zip(stage.train, weights, strict=True))
            for name, packing in packings.items():
                rows = stage.batch_size * shares[name] / sum(weights)
                notes.append(f"{name}: {packing.in_steps_of(rows)}")
                if losses := packing.losses():
                    notes.append(f"warning: {name}: {losses}.")
                if packing.lacks_reasoning:
                    notes.append(
                        f"warning: {name}: the template expects reasoning, but the first answers "
                        "have none, so the model learns to write </think> at once. Many templates "
                        "turn it off with data.chat_template_kwargs: {enable_thinking: false}."
                    )
        return list(dict.fromkeys(notes))

    def _resume_notes(self, before: History) -> Iterator[str]:
        """Say where the model's history overrules this run's settings."""
        names = ", ".join(filter(self.prepared.was_split_before, self.prepared.train))
        if names and self.holds_out and before.hold_out_settings != self.hold_out_settings:
            yield (
                f"data.val_fraction and data.val_max_bytes cannot change the hold-out of {names}: "
                "the model has been trained on the rest."
            )
        now = self.plan.segment(before.step)
        lengths = {s.seq_len for s in before.segments if set(s.contents) & set(now.contents)}
        if lengths and now.seq_len not in lengths:
            yield f"data.seq_len {now.seq_len} cuts other windows, so a new pass starts."

    def has_split(self, split: str) -> bool:
        return bool(self._sources["train" if split == "val" and self._hold_out else split])

    def sources(self, split: str) -> dict[str, Source]:
        """Return the sources that the settings name: for "train", those of the first stage."""
        return self.timeline.stages[0].train if split == "train" else self._sources[split]

    def source_names(self, split: str) -> list[str]:
        """List names that are safe in a metric's key, in the order that batches number them."""
        return list(
            self._split(split) if split == "val" and self._hold_out else self._sources[split]
        )

    def prepare(
        self, stage: str | None = None, *, part: tuple[int, int] | None = None
    ) -> list[SourceSummary]:
        """Tokenize what `fit`, `validate` or `test` needs (by default, all), unless it is cached.

        Any number of processes may call this at once. With `part=(index, count)` it does only
        that share of the work, counted from 0, and the summaries describe that share.
        """
        wanted = _SPLITS_OF_COMMAND.get(stage or "", ())
        splits = list(filter(self.has_split, wanted or self._sources))
        if wanted or not splits:
            self._require((*wanted, "train")[0])
        if part is not None:
            return self._prepare_part(splits, part)
        if "train" in splits:
            self.plan  # noqa: B018 - refuses a source that is too short
        return [
            SourceSummary(split, name, text.documents, len(text), text.text_bytes)
            for split in splits
            for name, text in self.scored_texts(split, None, is_fitting="train" in splits).items()
        ]

    def scored_texts(
        self, split: str, step: int | None, *, is_fitting: bool
    ) -> dict[str, EvalText]:
        """Return all that "val" or "test" scores at a step, or with None at any, by source."""
        later = self._later_hold_out(step, is_fitting=is_fitting) if split == "val" else {}
        return self._split(split) | later

    def _later_hold_out(self, step: int | None, *, is_fitting: bool) -> dict[str, EvalText]:
        if not self.timeline.ends:
            return {} if is_fitting else self.prepared.carried_later_hold_out
        stages = (stage for stage in self.timeline.stages if step is None or stage.start < step)
        begun = {name for stage in stages for name in stage.train}
        return {name: text for name, text in self.prepared.later_hold_out.items() if name in begun}

    def setup(self, stage: str) -> None:
        if objective := self.trainer and getattr(self.trainer.lightning_module, "objective", None):
            self.read_as(objective.reads)
        if self.seed != _global_seed():
            self.seed, self._plan = _global_seed(), None
        self.prepare(stage)

    def fingerprints(self) -> dict[str, dict[str, str]]:
        """Return a hash of the tokens of each prepared split and source."""
        return {
            split: {name: source.fingerprint for name, source in sources.items()}
            for split, sources in self.prepared.splits.items()
        }

    def text_fingerprints(self) -> dict[str, dict[str, str]]:
        """Return a hash of each prepared evaluation text, which no tokenizer changes."""
        return {
            split: {name: source.text_fingerprint for name, source in sources.items()}
            for split, sources in self.prepared.splits.items()
            if split != "train"
        }

    def overlap(self, split: str, names: Collection[str]) -> float | None:
        """Return the share of these scored sources that the model is trained on, if it is known."""
        prepared, kinds = self.prepared, (split, "answers") if split == "val" else (split,)
        known = [
            (share, len(prepared.splits[kind][name]))
            for kind in kinds
            for name, share in prepared.overlaps.get(kind, {}).items()
            if name in names
        ]
        return fmean(*zip(*known, strict=True)) if known else None

    def steps_for_epochs(self, epochs: int) -> int:
        """Return the step by which the run has read its sources so many times."""
        step, segment = self.plan.step, self.plan.segments[-1]
        done = self.plan.epochs(0, step)
        sizes = zip(segment.contents, segment.cursors, strict=True)
        left = round(sum((epochs - done[content]) * cursor.windows for content, cursor in sizes))
        return step + math.ceil(left / segment.batch_size)

    def epochs_per_source(self, steps: int, since: int = 0) -> dict[str, float]:
        """Count the passes over each source in the steps after `since`, up to `steps`."""
        until, before = self.plan.epochs(0, steps), self.plan.epochs(0, since)
        return {
            name: until[content] - before[content]
            for stage in self.timeline.stages
            for name, (content, _) in self.prepared.windows(stage).items()
        }

    def require_divisible_batches(self, world_size: int) -> None:
        """Refuse a batch, of any stage, that so many devices cannot share evenly."""
        for stage in self.timeline.stages:
            stage.micro_batches(world_size)

    def train_batch(self, step: int, rank: int = 0, world_size: int = 1) -> Batch:
        """Return a rank's whole share of the batch of a step, counted from 0."""
        arguments = self.plan, self.timeline, self.prepared.train, rank, world_size
        return TrainLoader(*arguments, isolate_documents=self.isolate_documents).batch(step)

    def train_dataloader(self) -> TrainLoader:
        arguments = self.plan, self.timeline, self.prepared.train
        return TrainLoader(
            *arguments, *self._placement(), self._global_step, self.isolate_documents
        )

    def val_dataloader(self) -> EvalLoader | list[EvalLoader]:
        """Return the validation loader, or none, which Lightning takes as no validation."""
        return self.eval_loader("val", *self._placement()) if self.has_split("val") else []

    def test_dataloader(self) -> EvalLoader:
        return self.eval_loader("test", *self._placement())

    def eval_loader(
        self, split: str, rank: int = 0, world_size: int = 1, pin: bool = False
    ) -> EvalLoader:
        """Return a rank's pass over "val" or "test". It needs no trainer."""
        sources, first = list(self._split(split).values()), self.timeline.stages[0]
        placement = first.rows_to_score(world_size), rank, world_size, pin
        stride = self.test_stride if split == "test" else None
        return EvalLoader(sources, self.seq_len, *placement, stride, self.isolate_documents)

    def later_loaders(self, step: int, *, is_fitting: bool) -> dict[str, EvalLoader]:
        """Return a rank's passes over what later stages have held out by a step."""
        loaders, stage = {}, self.timeline.after(step - 1)
        length = stage.seq_len
        if not self.timeline.ends and self.inherited and self.inherited.segments:
            length = self.inherited.segments[-1].seq_len
        rank, world_size, pin = self._placement()
        rows = max(1, stage.rows_to_score(world_size) * stage.seq_len // length)
        for name, text in self._later_hold_out(step, is_fitting=is_fitting).items():
            arguments = length, rows, rank, world_size, pin, None, self.isolate_documents
            loaders[name] = EvalLoader([text], *arguments)
        return loaders

    def held_out_texts(self, stage: Stage) -> list[Selection]:
        """List the validation texts that have the pairs or the prompts that a stage reads."""
        texts = []
        for name, text in self.scored_texts("val", stage.start + 1, is_fitting=True).items():
            if isinstance(text, Selection) and (name in stage.train or not self.holds_out):
                has_prompts = text.is_packed and stage.reads == "prompts"
                if has_prompts or stage.reads == text.corpus.kind:
                    texts.append(text)
        return texts

    def held_out_batches(self, stage: Stage) -> Iterator[Batch]:
        """Yield a rank's share of `held_out_texts`, in the rows that the stage trains on."""
        rows = [
            (text, number)
            for text in self.held_out_texts(stage)
            for number in range(len(rows_of(stage.reads, text, stage.seq_len)))
        ]
        rank, world_size, _ = self._placement()
        own = rows[rank::world_size]
        if rows and stage.reads == "prompts":  # One on every rank. Decoding divides it.
            yield batch_of(stage.reads, own, stage.seq_len)
            return
        size = stage.rows_to_score(world_size)
        for first in range(0, len(own), size):
            yield batch_of(stage.reads, own[first : first + size], stage.seq_len)

    def _require(self, split: str) -> None:
        if not self.has_split(split):
            raise UserError(f"data.{split} is not set. Give it a file, folder, URL or data set.")

    def _split(self, split: str) -> dict[str, EvalText]:
        self._require(split)
        return self.prepared.split(split)

    def _prepare_part(self, splits: list[str], part: tuple[int, int]) -> list[SourceSummary]:
        if not 0 <= part[0] < part[1]:
            raise UserError(f"There is no part {part[0]} of {part[1]}: parts count from 0.")
        self.tokenizers.ask_servers()
        read = dict.fromkeys(split if self._sources[split] else "train" for split in splits)
        summaries = []
        for split in read:
            for name, source in self._sources[split].items():
                shards = prepare_share(name, source, split, self.tokenizer, part)
                documents = sum(shard.documents for shard in shards)
                tokens = sum(shard.tokens for shard in shards)
                size = sum(shard.size for shard in shards if shard.kinds == ["text"])
                summaries.append(SourceSummary(split, name, documents, tokens, size or None))
        return summaries

    def _global_step(self) -> int:
        return self.trainer.global_step if self.trainer else self.plan.step

    def _placement(self) -> tuple[int, int, bool]:
        """Return the rank, the number of ranks, and whether to pin memory."""
        if (trainer := self.trainer) is None:
            return 0, 1, False
        return trainer.global_rank, trainer.world_size, trainer.strategy.root_device.type == "cuda"


def _global_seed() -> int:
    return int(os.environ.get("PL_GLOBAL_SEED", 0))
