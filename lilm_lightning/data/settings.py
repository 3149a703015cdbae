"""The `data` section of an experiment. Reading settings needs neither torch nor Lightning."""

from dataclasses import dataclass
from typing import Annotated, Any

from lilm_lightning.data.read.source import Source
from lilm_lightning.errors import UserError

Sources = str | Source | list[str | Source] | None


@dataclass(frozen=True)
class DataSettings:
    """The arguments of `LilmDataModule`.

    Args:
        train: A file, folder, glob, URL, Hub data set or `python-stdlib`, or a list of them.
        val: Validation sources. By default, part of `train`.
        test: Test sources.
        val_fraction: The part of `train` to hold out when there is no `val`. 0 holds out nothing.
        val_max_bytes: The most text to hold out, over all sources. `null` sets no limit.
        tokenizer: `bytes`, a Hub model, a `tokenizer.json`, or `bpe:SIZE` to train a BPE.
        seq_len: Tokens per sequence.
        batch_size: Sequences per optimizer step, over all devices.
        micro_batch_size: The most sequences on a device at once. By default, its whole share.
        test_stride: Tokens between test windows. Fewer than `seq_len` give more context.
        skip_batches: Batches to pass over after a checkpoint.
        isolate_documents: Keep each token from seeing other documents in its row. By default it
            is on for conversations, and off for plain text.
        chat_template: A Jinja file, a model's name or `chatml`. By default the tokenizer's own,
            or else ChatML.
        chat_template_kwargs: The template's arguments, such as `{enable_thinking: false}`.
    """

    # The marks say what a setting affects, and how large it may be. See config/settings.py.
    train: Annotated[Sources, "content", "piecewise", "stage"] = None
    val: Annotated[Sources, "content", "piecewise", "validate"] = None
    test: Annotated[Sources, "content", "piecewise", "test"] = None
    val_fraction: float = 0.01
    val_max_bytes: int | None = 4_000_000
    tokenizer: Annotated[str, "content"] = "bytes"
    seq_len: Annotated[int, "stage", "scoring", ("limit", 2**24)] = 2048
    batch_size: Annotated[int, "stage", "scoring", ("limit", 2**20)] = 8
    micro_batch_size: Annotated[int | None, "speed", "stage", "scoring"] = None
    test_stride: Annotated[int | None, "test"] = None
    skip_batches: Annotated[int, "content"] = 0
    isolate_documents: Annotated[bool | None, "piecewise"] = None
    chat_template: Annotated[str | None, "content"] = None
    chat_template_kwargs: Annotated[dict[str, Any] | None, "content"] = None

    def __post_init__(self) -> None:
        limits = [k for k in ("micro_batch_size", "val_max_bytes") if getattr(self, k) is not None]
        for key in ("seq_len", "batch_size", *limits):
            if not isinstance(value := getattr(self, key), int) or value < 1:
                raise UserError(f"data.{key} must be a positive whole number, not {value!r}.")
        fraction, stride = self.val_fraction, self.test_stride
        if not 0 <= fraction < 1:
            raise UserError(f"data.val_fraction must be from 0 to below 1, not {fraction}.")
        if stride is not None and not 1 <= stride <= self.seq_len:
            raise UserError(f"data.test_stride must be from 1 to {self.seq_len}, not {stride}.")
        if self.skip_batches < 0:
            raise UserError(f"data.skip_batches must be at least 0, not {self.skip_batches}.")
