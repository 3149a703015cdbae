"""Refusing the Trainer's keys, callbacks, loggers, plug-ins and strategies that cannot work here.

Each would do nothing, or the wrong thing. The tables of docs/lightning.md give each one's reason.
"""

import re
from collections.abc import Iterator
from typing import Any

from lightning.fabric.plugins.environments.xla import XLAEnvironment
from lightning.pytorch import accelerators, callbacks, loggers, plugins, profilers, strategies
from lightning.pytorch.cli import SaveConfigCallback
from lightning.pytorch.serve import ServableModuleValidator
from lightning.pytorch.utilities import rank_zero_warn

from lilm_lightning.config.settings import Settings, default
from lilm_lightning.config.yaml_file import local_path
from lilm_lightning.errors import UserError
from lilm_lightning.model import import_class

#: A class in the trainer's settings, and its arguments.
Part = tuple[type, dict[str, Any]]

STRATEGIES = ("auto", "ddp", "fsdp", "fsdp_hybrid")
ACCELERATORS = ("auto", "cpu", "cuda", "gpu", "mps")

#: The keys that must stay at their defaults, each with what takes its place, if anything does.
REFUSED_KEYS = {
    "accumulate_grad_batches": "data.batch_size and data.micro_batch_size",
    "val_check_interval": "validate_every",
    "check_val_every_n_epoch": "validate_every",
    "limit_train_batches": "trainer.max_steps",
    "overfit_batches": "a source's max_tokens",
    "min_epochs": "trainer.min_steps",
    "barebones": None,
    "enable_autolog_hparams": None,
    "limit_predict_batches": None,
    "model_registry": None,
    "reload_dataloaders_every_n_epochs": None,
    "sync_batchnorm": None,
    "use_distributed_sampler": None,
}
_REFUSED_CLASSES = (
    accelerators.XLAAccelerator,
    callbacks.BaseFinetuning,
    callbacks.BasePredictionWriter,
    callbacks.BatchSizeFinder,
    callbacks.GradientAccumulationScheduler,
    callbacks.LearningRateFinder,
    callbacks.ModelPruning,
    callbacks.OnExceptionCheckpoint,
    callbacks.SpikeDetection,
    callbacks.StochasticWeightAveraging,
    callbacks.ThroughputMonitor,
    loggers.MLFlowLogger,
    plugins.BitsandbytesPrecision,
    plugins.CheckpointIO,
    plugins.DeepSpeedPrecision,
    plugins.FSDPPrecision,
    plugins.TorchSyncBatchNorm,
    plugins.TransformerEnginePrecision,
    plugins.XLAPrecision,
    profilers.XLAProfiler,
    strategies.DeepSpeedStrategy,
    strategies.FSDPStrategy,
    strategies.ModelParallelStrategy,
    strategies.SingleDeviceStrategy,
    strategies.XLAStrategy,
    SaveConfigCallback,
    ServableModuleValidator,
    XLAEnvironment,
)
# A class that works, one of its arguments, and the only values with which it does.
_LIMITED_ARGUMENTS: list[tuple[type, str, tuple[Any, ...]]] = [
    (callbacks.ModelCheckpoint, "every_n_epochs", (0, 1)),
    (callbacks.ModelCheckpoint, "save_on_train_epoch_end", (False,)),
    (callbacks.ModelCheckpoint, "save_on_exception", (False,)),
    (callbacks.EarlyStopping, "check_on_train_epoch_end", (False,)),
    (callbacks.Timer, "interval", ("step",)),
    (callbacks.LearningRateMonitor, "logging_interval", ("step",)),
    (callbacks.EMAWeightAveraging, "update_starting_at_epoch", ()),
    (strategies.DDPStrategy, "start_method", ("popen",)),
]
_LOGGED = re.compile(
    r"val/(.+/|answer_)?(loss|tokens)|val/(.+/)?(perplexity|bits_per_byte)|(train|perf)/.+|step"
)


def check_trainer(settings: Settings, command: str, saved: dict[str, Any] | None = None) -> None:
    """Refuse what cannot work in this command. `saved` are its checkpoint's settings, if any."""
    if command == "prepare":
        return
    trainer, data = settings.trainer, settings.data
    parts = list(_parts_in(trainer))
    _check_keys(trainer, parts)
    for kind, arguments in parts:
        _check_part(kind, arguments)
    split = "test" if command == "test" else "val"
    sources = data[split] or (data["train"] if split == "val" and data["val_fraction"] else None)
    limit = trainer[f"limit_{split}_batches"]
    is_partial = limit and repr(limit) != "1.0"
    if is_partial and isinstance(sources, list) and len(sources) > 1:
        raise UserError(
            f"trainer.limit_{split}_batches would score only the first of several sources.\n"
            "Give each a max_tokens, or lower data.val_max_bytes."
        )
    if command in ("validate", "test"):
        if limit == 0:
            raise _refusal(f"`lightning {command}` with trainer.limit_{split}_batches 0")
        return
    if _shards(trainer, parts) and _has(parts, callbacks.WeightAveraging):
        raise _refusal("WeightAveraging under FSDP")
    _check_monitors(parts, validates=bool(sources) and limit != 0)
    _check_half_weights(trainer, saved or {})
    can_upload = trainer["logger"] is not False and trainer["enable_checkpointing"] is not False
    if settings.upload_checkpoints and command == "fit" and not can_upload:
        raise UserError(
            "upload_checkpoints needs MLflow and checkpoints.\n"
            "Set it to false, or leave trainer.logger and trainer.enable_checkpointing on."
        )


def is_refused(kind: type) -> bool:
    """Say whether a class is refused. Its subclasses are too, apart from lilm's own and theirs."""
    is_ours = any(base.__module__.startswith("lilm_lightning.") for base in kind.__mro__)
    return issubclass(kind, _REFUSED_CLASSES) and not is_ours


def _refusal(what: str, instead: str | None = None) -> UserError:
    advice = f"Use {instead}." if instead else "docs/lightning.md says why, and what to use."
    return UserError(f"{what} does not work with lilm.\nRemove it. {advice}")


def _parts_in(settings: Any) -> Iterator[Part]:
    if isinstance(settings, dict) and "class_path" in settings:
        arguments = settings.get("init_args", {}) | settings.get("dict_kwargs", {})
        yield import_class(settings["class_path"]), arguments
    if isinstance(settings, dict | list):
        for item in settings.values() if isinstance(settings, dict) else settings:
            yield from _parts_in(item)


def _has(parts: list[Part], base: type) -> bool:
    return any(issubclass(kind, base) for kind, _ in parts)


def _shards(trainer: dict[str, Any], parts: list[Part]) -> bool:
    by_name = trainer["strategy"] in ("fsdp", "fsdp_hybrid")
    return by_name or _has(parts, strategies.ModelParallelStrategy)


def _check_keys(trainer: dict[str, Any], parts: list[Part]) -> None:
    for key, instead in REFUSED_KEYS.items():
        if trainer[key] != default(f"trainer.{key}"):
            raise _refusal(f"trainer.{key}", instead)
    for key in ("max_steps", "max_epochs"):
        if trainer[key] == 0:
            raise UserError(f"trainer.{key} is 0.\nGive at least 1, or -1 for no such limit.")
    for key, known in (("strategy", STRATEGIES), ("accelerator", ACCELERATORS)):
        if isinstance(name := trainer[key], str) and name not in known:
            raise _refusal(f"trainer.{key} {name}", f"{', '.join(known)} or a class_path")
    if "transformer-engine" in str(trainer["precision"]):
        raise _refusal(f"trainer.precision {trainer['precision']}", "bf16-mixed")
    if trainer["max_time"] and _has(parts, callbacks.Timer):
        raise _refusal("trainer.max_time beside a Timer", "the Timer's duration")
    if trainer["inference_mode"] and _shards(trainer, parts):
        raise _refusal("trainer.inference_mode under FSDP")


def _check_part(kind: type, arguments: dict[str, Any]) -> None:
    if is_refused(kind):
        raise _refusal(kind.__name__)
    for base, name, allowed in _LIMITED_ARGUMENTS:
        if issubclass(kind, base) and arguments.get(name) not in (None, *allowed):
            raise _refusal(f"{kind.__name__}'s `{name}: {arguments[name]}`")
    if issubclass(kind, callbacks.ModelCheckpoint) and arguments.get("dirpath"):
        local_path(f"{kind.__name__}'s dirpath", str(arguments["dirpath"]))


def _check_monitors(parts: list[Part], *, validates: bool) -> None:
    """Refuse a callback that waits for a metric or a validation that never comes."""
    # What a user's own class logs is not known until it does.
    logs_more = any(not kind.__module__.startswith("lightning.") for kind, _ in parts)
    for kind, arguments in parts:
        if not issubclass(kind, callbacks.EarlyStopping | callbacks.ModelCheckpoint):
            continue
        monitor = arguments.get("monitor")
        if monitor and not (logs_more or _LOGGED.fullmatch(monitor)):
            raise _refusal(f"{kind.__name__}'s `monitor: {monitor}`", "val/loss or train/loss")
        has_own_trigger = any(map(arguments.get, ("every_n_train_steps", "train_time_interval")))
        if not validates and (not has_own_trigger or str(monitor).startswith("val/")):
            raise UserError(
                f"{kind.__name__} acts after a validation, and this run has none.\n"
                "Give data.val, or a data.val_fraction above 0."
            )


def _check_half_weights(trainer: dict[str, Any], saved: dict[str, Any]) -> None:
    """Refuse to train 16-bit weights, unless the run began so and only has to be finished."""
    if not _has_half_weights(trainer):
        return
    message = (
        "With 16-bit weights, most small updates are rounded away: the norms' gains never move.\n"
        "Use --trainer.precision bf16-mixed, or 16-mixed on an older GPU, and no HalfPrecision."
    )
    if not _has_half_weights(saved.get("trainer", {})):
        raise UserError(message)
    rank_zero_warn(f"{message} It goes on as the same run.")


def _has_half_weights(trainer: dict[str, Any]) -> bool:
    # By the text of the settings, as a checkpoint's classes must not be imported.
    return any("16-true" in str(trainer.get(key)) for key in ("precision", "plugins"))
