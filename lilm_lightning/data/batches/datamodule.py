"""The LightningDataModule: the `data` section of an experiment."""

import os

from lightning.pytorch import LightningDataModule

from lilm_lightning.data.batches.holdout import HoldOut
from lilm_lightning.data.batches.loaders import Batch, EvalLoader, TrainLoader, TrainWindows
from lilm_lightning.data.batches.order import WindowOrder
from lilm_lightning.data.batches.splits import (
    SourceSummary,
    Split,
    divided_splits,
    refuse_overlap,
    whole_split,
)
from lilm_lightning.data.read.source import Source, named_sources
from lilm_lightning.data.tokens.bpe import requested_size, train_bpe
from lilm_lightning.data.tokens.preparation import prepare_share, writing_cache
from lilm_lightning.data.tokens.published import load_pretrained
from lilm_lightning.data.tokens.tokenizer import ByteTokenizer, Tokenizer
from lilm_lightning.errors import UserError

_STAGE_SPLITS = {"fit": ("train", "val"), "validate": ("val",), "test": ("test",)}


class LilmDataModule(LightningDataModule):
    """Tokenizes corpora once, and serves batches that depend only on them, the seed and the step.

    Args:
        train: A file, folder, glob, URL, Hub data set or `python-stdlib`; or a list of such
            sources, each a string or a mapping with `path` and options.
        val: Validation sources. Without them, part of `train` is held out.
        test: Test sources.
        val_fraction: The part of `train` to hold out when there is no `val`. 0 holds out nothing.
        val_max_bytes: The most text to hold out, over all sources. `null` sets no limit.
        tokenizer: `bytes`, a Hub model, the path of a `tokenizer.json`, or `bpe:SIZE` to train
            a byte-level BPE on the training text.
        seq_len: Tokens per sequence.
        batch_size: Sequences per optimizer step, over all devices.
        micro_batch_size: The most sequences that one device takes at once. Gradient
            accumulation follows from it. By default a device takes its whole share.
        test_stride: Tokens from one test window to the next. Below `seq_len` the windows overlap,
            so each token, still scored once, has more context.
    """

    def __init__(
        self,
        train: str | Source | list[str | Source] | None = None,
        val: str | Source | list[str | Source] | None = None,
        test: str | Source | list[str | Source] | None = None,
        val_fraction: float = 0.01,
        val_max_bytes: int | None = 4_000_000,
        tokenizer: str = "bytes",
        seq_len: int = 2048,
        batch_size: int = 8,
        micro_batch_size: int | None = None,
        test_stride: int | None = None,
    ) -> None:
        super().__init__()
        counts = {"seq_len": seq_len, "batch_size": batch_size}
        limits = {"micro_batch_size": micro_batch_size, "val_max_bytes": val_max_bytes}
        for key, value in (counts | {k: v for k, v in limits.items() if v is not None}).items():
            if not isinstance(value, int) or value < 1:
                raise UserError(f"data.{key} must be a positive whole number, not {value!r}.")
        if not 0 <= val_fraction < 1:
            raise UserError(f"data.val_fraction must be from 0 to below 1, not {val_fraction}.")
        if test_stride is not None and not 1 <= test_stride <= seq_len:
            raise UserError(f"data.test_stride must be from 1 to {seq_len}, not {test_stride}.")
        self.seq_len = seq_len
        self.test_stride = test_stride
        self.batch_size = batch_size
        self.micro_batch_size = micro_batch_size
        settings = {"train": train, "val": val, "test": test}
        self._sources = {split: named_sources(value, split) for split, value in settings.items()}
        self._hold_out = None
        if self._sources["train"] and not self._sources["val"] and val_fraction:
            share = val_max_bytes and -(-val_max_bytes // len(self._sources["train"]))
            self._hold_out = HoldOut(val_fraction, share)
        self._tokenizer_name = os.fspath(tokenizer)
        self._bpe_size = requested_size(self._tokenizer_name)
        self._tokenizer: Tokenizer | None = None
        self._splits: dict[str, Split] = {}
        self._seed: int | None = None

    @property
    def tokenizer(self) -> Tokenizer:
        """Loaded, or trained, on first use."""
        if self._tokenizer is None:
            with writing_cache():
                if self._bpe_size:
                    sources = list(self._sources["train"].values())
                    self._tokenizer = train_bpe(self._bpe_size, sources, self._hold_out)
                elif self._tokenizer_name == "bytes":
                    self._tokenizer = ByteTokenizer()
                else:
                    self._tokenizer = load_pretrained(self._tokenizer_name)
        return self._tokenizer

    def use_tokenizer(self, tokenizer: Tokenizer) -> None:
        """Use this one, from a checkpoint for instance, whatever the `tokenizer` setting says."""
        if self._tokenizer is not None and self._tokenizer.fingerprint != tokenizer.fingerprint:
            self._splits.clear()
        self._tokenizer = tokenizer

    def has_split(self, split: str) -> bool:
        return bool(self.source_names(split))

    def source_names(self, split: str) -> list[str]:
        """Unique names that are safe in a metric's key, in the order of `Batch["source"]`."""
        return list(self._sources[self._origin(split)])

    def prepare(
        self, stage: str | None = None, *, part: tuple[int, int] | None = None
    ) -> list[SourceSummary]:
        """Tokenize what a stage needs (by default, everything), unless the cache has it.

        Any number of processes may call this at once. With `part=(index, count)` it does only
        that share of the work, counted from 0, and the summaries describe that share.
        """
        splits = [s for s in _STAGE_SPLITS.get(stage or "", self._sources) if self.has_split(s)]
        if stage in _STAGE_SPLITS:
            self._require(_STAGE_SPLITS[stage][0])
        elif not splits:
            self._require("train")
        if part is not None:
            return self._prepare_part(list(dict.fromkeys(map(self._origin, splits))), part)
        if "train" in splits:
            self._windows()
            for split in splits[1:]:
                if self._origin(split) != "train":
                    refuse_overlap(self._split("train"), split, self._split(split))
        return [
            SourceSummary(split, name, source.documents, len(source), source.text_bytes)
            for split in splits
            for name, source in self._split(split).items()
        ]

    def setup(self, stage: str) -> None:
        self._seed = _global_seed()
        self.prepare(stage)

    def fingerprints(self) -> dict[str, dict[str, str]]:
        """For each prepared split and source, a hash of its tokens."""
        return {
            split: {name: source.fingerprint for name, source in sources.items()}
            for split, sources in self._splits.items()
        }

    def text_fingerprints(self) -> dict[str, dict[str, str]]:
        """For each prepared evaluation split and source, a hash that no tokenizer changes."""
        return {
            split: {name: source.text_fingerprint for name, source in sources.items()}
            for split, sources in self._splits.items()
            if split != "train"
        }

    @property
    def windows_per_epoch(self) -> int:
        return sum(self._windows().order.windows)

    def epochs_per_source(self, steps: int) -> dict[str, float]:
        """How many times `steps` optimizer steps go through each training source."""
        order = self._windows().order
        epochs = zip(order.draws(steps * self.batch_size), order.windows, strict=True)
        names = self.source_names("train")
        return {name: drawn / size for name, (drawn, size) in zip(names, epochs, strict=True)}

    def accumulation(self, world_size: int) -> int:
        """The number of micro-batches that each device takes in an optimizer step."""
        return len(self._micro_batches(self._share(world_size)))

    def train_batch(self, step: int, rank: int = 0, world_size: int = 1) -> Batch:
        """A rank's whole share of the batch of a step, counted from 0."""
        share = self._share(world_size)
        return self._windows().batch(step * self.batch_size + rank * share, share)

    def train_dataloader(self) -> TrainLoader:
        rank, world_size, pin = self._placement()
        sizes = self._micro_batches(self._share(world_size))
        return TrainLoader(self._windows(), self.batch_size, sizes, rank, self._global_step, pin)

    def val_dataloader(self) -> EvalLoader | list[EvalLoader]:
        """Without a validation split, no loaders, which Lightning takes as no validation."""
        return self.eval_loader("val", *self._placement()) if self.has_split("val") else []

    def test_dataloader(self) -> EvalLoader:
        return self.eval_loader("test", *self._placement())

    def eval_loader(
        self, split: str, rank: int = 0, world_size: int = 1, pin: bool = False
    ) -> EvalLoader:
        """A rank's pass over "val" or "test", without a trainer."""
        rows = self._micro_batches(max(1, self.batch_size // world_size))[0]
        sources = list(self._split(split).values())
        stride = self.test_stride if split == "test" else None
        return EvalLoader(sources, self.seq_len, rows, rank, world_size, pin, stride)

    def _origin(self, split: str) -> str:
        return "train" if split == "val" and self._hold_out else split

    def _require(self, split: str) -> None:
        if not self.has_split(split):
            raise UserError(f"data.{split} is not set. Give it a file, folder, URL or data set.")

    def _split(self, split: str) -> Split:
        if split not in self._splits:
            self._require(split)
            sources = self._sources[self._origin(split)]
            with writing_cache():
                if self._hold_out and split != "test":
                    self._splits |= divided_splits(sources, self._hold_out, self.tokenizer)
                else:
                    self._splits[split] = whole_split(sources, split, self.tokenizer)
        return self._splits[split]

    def _prepare_part(self, splits: list[str], part: tuple[int, int]) -> list[SourceSummary]:
        if not 0 <= part[0] < part[1]:
            raise UserError(f"There is no part {part[0]} of {part[1]}: parts count from 0.")
        summaries = []
        for split in splits:
            for name, source in self._sources[split].items():
                with writing_cache():
                    shards = prepare_share(name, source, split, self.tokenizer, part)
                documents = sum(shard.documents for shard in shards)
                tokens = sum(shard.tokens for shard in shards)
                size = sum(shard.size for shard in shards if shard.kinds == ["text"])
                summaries.append(SourceSummary(split, name, documents, tokens, size or None))
        return summaries

    def _windows(self) -> TrainWindows:
        selections = list(self._split("train").values())
        windows = [(len(selection) - 1) // self.seq_len for selection in selections]
        weights = []
        sources = self._sources["train"].values()
        for source, selection, count in zip(sources, selections, windows, strict=True):
            if count < 1:
                raise UserError(
                    f"data.train: {source.shown} gives {len(selection)} training tokens, but one "
                    f"window needs {self.seq_len + 1}. Add text or lower data.seq_len."
                )
            weights.append(source.weight or count)
        seed = _global_seed() if self._seed is None else self._seed
        return TrainWindows(selections, WindowOrder(windows, weights, seed), self.seq_len)

    def _share(self, world_size: int) -> int:
        share, rest = divmod(self.batch_size, world_size)
        if rest:
            nearest = [str(rows * world_size) for rows in (share, share + 1) if rows]
            raise UserError(
                f"data.batch_size {self.batch_size} cannot be divided among {world_size} "
                f"devices. Use {' or '.join(nearest)}."
            )
        return share

    def _micro_batches(self, share: int) -> list[int]:
        count = -(-share // (self.micro_batch_size or share))
        return [share // count + (number < share % count) for number in range(count)]

    def _global_step(self) -> int:
        return self.trainer.global_step if self.trainer else 0

    def _placement(self) -> tuple[int, int, bool]:
        """The rank, the number of ranks, and whether to pin memory."""
        if (trainer := self.trainer) is None:
            return 0, 1, False
        return trainer.global_rank, trainer.world_size, trainer.strategy.root_device.type == "cuda"


def _global_seed() -> int:
    return int(os.environ.get("PL_GLOBAL_SEED", 0))
