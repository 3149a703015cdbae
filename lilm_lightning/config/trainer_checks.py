"""Refusing the Trainer's keys, callbacks, loggers, plug-ins and strategies that cannot work here.

Each would do nothing, or the wrong thing. A refusal names it and says what to use instead. The
tables of docs/lightning.md give the reasons.
"""

from typing import Any

from lightning.fabric.plugins.environments.xla import XLAEnvironment
from lightning.pytorch import accelerators, callbacks, loggers, plugins, profilers, strategies
from lightning.pytorch.cli import SaveConfigCallback
from lightning.pytorch.serve import ServableModuleValidator
from lightning.pytorch.strategies.xla import XLAStrategy
from lightning.pytorch.utilities import rank_zero_warn

from lilm_lightning.config.layers import class_specs
from lilm_lightning.config.metrics import (
    check_scorers,
    may_be_logged,
    require_direction,
    require_logged,
)
from lilm_lightning.config.settings import Settings, default
from lilm_lightning.config.trainer_settings import ACCELERATORS, REFUSED_KEYS, STRATEGIES
from lilm_lightning.config.yaml_file import local_path
from lilm_lightning.errors import UserError
from lilm_lightning.model import import_class

#: A class in the trainer's settings, and its arguments.
Part = tuple[type, dict[str, Any]]

_USE_AVERAGE = "--average K when you test or export"
_USE_FSDP = "Use trainer.strategy fsdp, which shards with FSDP2."
_USE_MIXED = "Use trainer.precision bf16-mixed."
_NO_TPU = "Use a CPU or a GPU."
_SAVES_ITSELF = "A stopped run saves by itself. For crashes, lower checkpoint_every."
_AFTER_VALIDATIONS = "It then acts after each validation."
_VALIDATE = "Give data.val or a data.val_fraction above 0, and no trainer.limit_val_batches 0."
_REFUSED_CLASSES: dict[type, str] = {
    callbacks.BaseFinetuning: "Use model.init_from with a lower model.optimizer.lr.",
    callbacks.BasePredictionWriter: "Use sample_prompts or `lightning generate`.",
    callbacks.BatchSizeFinder: "`lightning plan --gpu NAME` says which micro-batch size fits.",
    callbacks.GradientAccumulationScheduler: "Change data.batch_size in `stages`.",
    callbacks.LearningRateFinder: "Try several learning rates with `lightning sweep`.",
    callbacks.ModelPruning: "Prune the trained model with torch.nn.utils.prune.",
    callbacks.OnExceptionCheckpoint: _SAVES_ITSELF,
    callbacks.SpikeDetection: "A run lists its loss spikes by itself when it ends.",
    callbacks.StochasticWeightAveraging: f"Use EMAWeightAveraging, or {_USE_AVERAGE}.",
    callbacks.ThroughputMonitor: "Read perf/tokens_per_second and perf/mfu, which every run logs.",
    SaveConfigCallback: "Every run writes config.yaml into its folder.",
    ServableModuleValidator: "Use `lightning export --mlflow`.",
    loggers.MLFlowLogger: "Every run goes to MLflow already. Set MLFLOW_TRACKING_URI.",
    plugins.CheckpointIO: "Checkpoints are written atomically and in the background already.",
    plugins.BitsandbytesPrecision: _USE_MIXED,
    plugins.DeepSpeedPrecision: _USE_MIXED,
    plugins.FSDPPrecision: _USE_MIXED,
    plugins.TransformerEnginePrecision: _USE_MIXED,
    plugins.TorchSyncBatchNorm: "The model has no batch norm.",
    strategies.DeepSpeedStrategy: _USE_FSDP,
    strategies.FSDPStrategy: _USE_FSDP,
    strategies.ModelParallelStrategy: _USE_FSDP,
    strategies.SingleDeviceStrategy: "Set trainer.devices to 1, or to a list such as [2].",
    XLAStrategy: _NO_TPU,
    accelerators.XLAAccelerator: _NO_TPU,
    plugins.XLAPrecision: _NO_TPU,
    profilers.XLAProfiler: _NO_TPU,
    XLAEnvironment: _NO_TPU,
}
# A class that works, one of its arguments, the only values with which it does, and the advice.
_LIMITED_ARGUMENTS: list[tuple[type, str, tuple[Any, ...], str]] = [
    (callbacks.ModelCheckpoint, "every_n_epochs", (0, 1), "Use every_n_train_steps or keep_every."),
    (callbacks.ModelCheckpoint, "save_on_train_epoch_end", (False,), _AFTER_VALIDATIONS),
    (callbacks.ModelCheckpoint, "save_on_exception", (False,), _SAVES_ITSELF),
    (callbacks.EarlyStopping, "check_on_train_epoch_end", (False,), _AFTER_VALIDATIONS),
    (callbacks.Timer, "interval", ("step",), "Use `step`."),
    (callbacks.LearningRateMonitor, "logging_interval", ("step",), "Use `step`."),
    (callbacks.EMAWeightAveraging, "update_starting_at_epoch", (), "Use update_starting_at_step."),
    (strategies.DDPStrategy, "start_method", ("popen",), "Use `popen`."),
]


def check_trainer(settings: Settings, command: str, saved: dict[str, Any] | None = None) -> None:
    """Refuse what cannot work in this command. `saved` are its checkpoint's settings, if any."""
    if command == "prepare":
        return
    trainer, data = settings.trainer, settings.data
    parts: list[Part] = [
        (import_class(spec["class_path"]), spec.get("init_args", {}) | spec.get("dict_kwargs", {}))
        for spec in class_specs(trainer)
    ]
    _check_keys(trainer, parts)
    check_scorers(settings.evaluate.answers)
    for kind, arguments in parts:
        _check_part(kind, arguments)
    split = "test" if command == "test" else "val"
    sources = data[split] or (data["train"] if split == "val" and data["val_fraction"] else None)
    limit = trainer[f"limit_{split}_batches"]
    is_partial = limit and repr(limit) != "1.0"
    if is_partial and isinstance(sources, list) and len(sources) > 1:
        raise UserError(
            f"trainer.limit_{split}_batches would score only the first of several sources.\n"
            "Remove it, and give each a max_tokens. For a hold-out, lower data.val_max_bytes."
        )
    if command in ("validate", "test"):
        if limit == 0:
            raise _refusal(f"trainer.limit_{split}_batches 0", "Nothing would be scored.")
        return
    if _shards(trainer, parts) and _has(parts, callbacks.WeightAveraging):
        raise _refusal("WeightAveraging of sharded weights", f"Use ddp, or {_USE_AVERAGE}.")
    validates = bool(sources) and limit != 0
    _check_monitors(settings, parts, validates=validates)
    _check_scores(settings, validates=validates)
    _check_half_weights(trainer, saved or {})
    can_upload = trainer["logger"] is not False and trainer["enable_checkpointing"] is not False
    if settings.upload_checkpoints and command == "fit" and not can_upload:
        raise UserError(
            "upload_checkpoints needs MLflow and checkpoints.\n"
            "Set it to false, or leave trainer.logger and trainer.enable_checkpointing on."
        )


def advice_if_refused(kind: type) -> str | None:
    """Say what replaces a refused class. Its subclasses are refused too, apart from lilm's own."""
    if any(base.__module__.startswith("lilm_lightning.") for base in kind.__mro__):
        return None
    return next((_REFUSED_CLASSES[base] for base in kind.__mro__ if base in _REFUSED_CLASSES), None)


def _refusal(what: str, advice: str) -> UserError:
    return UserError(f"{what} does not work with lilm.\nRemove it. {advice}")


def _has(parts: list[Part], base: type) -> bool:
    return any(issubclass(kind, base) for kind, _ in parts)


def _shards(trainer: dict[str, Any], parts: list[Part]) -> bool:
    by_name = trainer["strategy"] in ("fsdp", "fsdp_hybrid")
    return by_name or _has(parts, strategies.ModelParallelStrategy)


def _check_keys(trainer: dict[str, Any], parts: list[Part]) -> None:
    for key, advice in REFUSED_KEYS.items():
        if trainer[key] != default(f"trainer.{key}"):
            raise _refusal(f"trainer.{key}", advice)
    for key in ("max_steps", "max_epochs"):
        if trainer[key] == 0:
            raise UserError(f"trainer.{key} is 0.\nGive at least 1, or -1 for no such limit.")
    for key, known in (("strategy", STRATEGIES), ("accelerator", ACCELERATORS)):
        if isinstance(name := trainer[key], str) and name not in known:
            raise _refusal(f"trainer.{key} {name}", f"Use {', '.join(known)} or a class_path.")
    if "transformer-engine" in str(trainer["precision"]):
        raise _refusal(f"trainer.precision {trainer['precision']}", _USE_MIXED)
    if trainer["max_time"] and _has(parts, callbacks.Timer):
        raise _refusal("trainer.max_time beside a Timer", "Give the Timer a duration.")
    if trainer["inference_mode"] and _shards(trainer, parts):
        raise _refusal("trainer.inference_mode under FSDP", "It breaks the gathering of weights.")


def _check_part(kind: type, arguments: dict[str, Any]) -> None:
    if advice := advice_if_refused(kind):
        raise _refusal(kind.__name__, advice)
    for base, name, allowed, advice in _LIMITED_ARGUMENTS:
        if issubclass(kind, base) and arguments.get(name) not in (None, *allowed):
            raise _refusal(f"{kind.__name__}'s `{name}: {arguments[name]}`", advice)
    if issubclass(kind, callbacks.ModelCheckpoint) and arguments.get("dirpath"):
        local_path(f"{kind.__name__}'s dirpath", str(arguments["dirpath"]))


def _check_scores(settings: Settings, *, validates: bool) -> None:
    evaluate = settings.evaluate
    asked = {"evaluate.answers": evaluate.answers, "evaluate.tasks": evaluate.tasks}
    for key, value in (asked | {"keep_best": settings.keep_best}).items():
        if value and not validates:
            raise UserError(f"{key} acts at a validation, and this run has none.\n{_VALIDATE}")
    if settings.keep_best:
        require_logged(settings, settings.keep_best, "keep_best")
        require_direction(settings, settings.keep_best, "keep_best")


def _check_monitors(settings: Settings, parts: list[Part], *, validates: bool) -> None:
    """Refuse a callback that waits for a metric or a validation that never comes."""
    for kind, arguments in parts:
        if not issubclass(kind, callbacks.EarlyStopping | callbacks.ModelCheckpoint):
            continue
        monitor = arguments.get("monitor")
        if monitor and not may_be_logged(settings, monitor):
            raise _refusal(f"{kind.__name__}'s `monitor: {monitor}`", "Use val/loss or train/loss.")
        has_own_trigger = any(map(arguments.get, ("every_n_train_steps", "train_time_interval")))
        if not validates and (not has_own_trigger or str(monitor).startswith("val/")):
            raise UserError(
                f"{kind.__name__} acts after a validation, and this run has none.\n{_VALIDATE}"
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
