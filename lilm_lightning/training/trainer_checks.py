"""Refusing the Trainer's keys, callbacks, loggers, plug-ins and strategies that cannot work here.

Each would do nothing, or the wrong thing. The checks read the settings and build nothing.
docs/lightning.md has the same tables for users.
"""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from lightning.fabric.plugins.environments.xla import XLAEnvironment
from lightning.pytorch import accelerators, callbacks, loggers, plugins, profilers, strategies
from lightning.pytorch.cli import SaveConfigCallback
from lightning.pytorch.serve import ServableModuleValidator
from lightning.pytorch.strategies.single_xla import SingleDeviceXLAStrategy
from lightning.pytorch.strategies.xla import XLAStrategy
from lightning.pytorch.utilities import rank_zero_warn

from lilm_lightning.checkpoints.checkpoint_file import AtomicCheckpointIO
from lilm_lightning.config import roles
from lilm_lightning.config.settings import Settings
from lilm_lightning.config.yaml_file import local_path
from lilm_lightning.errors import UserError
from lilm_lightning.model import import_class
from lilm_lightning.training.strategies import FSDP2Strategy

STRATEGIES = ("auto", "ddp", "fsdp", "fsdp_hybrid")
ACCELERATORS = ("auto", "cpu", "cuda", "gpu", "mps")

_BATCHES = "does not apply to lilm's batches"
_NO_EFFECT = "would have no effect"
#: The keys that must stay at their defaults, with the reason and the advice.
REPLACED = {
    "accumulate_grad_batches": (_BATCHES, "Set data.batch_size and data.micro_batch_size."),
    "val_check_interval": (_BATCHES, "Set validate_every, in optimizer steps."),
    "check_val_every_n_epoch": (_BATCHES, "Set validate_every, in optimizer steps."),
    "limit_train_batches": (_BATCHES, "Set trainer.max_steps, or a source's max_tokens."),
    "overfit_batches": (_BATCHES, "Give a source a small max_tokens."),
    "min_epochs": (_BATCHES, "Set trainer.min_steps."),
    "reload_dataloaders_every_n_epochs": (_BATCHES, "Each epoch has a new order already."),
    "use_distributed_sampler": (_BATCHES, "Each rank takes its own share already."),
    "barebones": (
        "would turn off the run's record",
        "Set trainer.logger, enable_checkpointing and enable_progress_bar.",
    ),
    "limit_predict_batches": (_NO_EFFECT, "Nothing runs Trainer.predict."),
    "sync_batchnorm": (_NO_EFFECT, "The model has no batch norm."),
    "enable_autolog_hparams": (_NO_EFFECT, "A run always records its settings."),
    "model_registry": (_NO_EFFECT, "Use `lightning export --register NAME`."),
}
_LEAST = {
    "fast_dev_run": 0,
    "min_steps": 0,
    "log_every_n_steps": 0,
    "num_sanity_val_steps": -1,
    "num_nodes": 1,
}

_ONE_EPOCH = "goes by epochs, and to Lightning a whole run is one epoch"
_USE_FSDP = "Use trainer.strategy fsdp, which shards with FSDP2."
_USE_MIXED = "Use trainer.precision bf16-mixed."
_MID_STEP = (
    "saves in the middle of a step, and hangs when only one rank has failed",
    "A stopped run saves by itself. For crashes, lower checkpoint_every.",
)
_NO_XLA = ("is for TPUs, which lilm does not run on", "Use a CPU or a GPU.")

# The reason and the advice. A subclass shares the fate of its nearest ancestor here.
REFUSED: dict[type, tuple[str, str] | None] = {
    callbacks.StochasticWeightAveraging: (
        _ONE_EPOCH,
        "Use the EMAWeightAveraging callback, or --average K when you test or export.",
    ),
    callbacks.GradientAccumulationScheduler: (
        _ONE_EPOCH,
        "Change data.batch_size from one of `stages` to the next.",
    ),
    callbacks.ModelPruning: (_ONE_EPOCH, "Prune the trained model with torch.nn.utils.prune."),
    callbacks.BaseFinetuning: (
        _ONE_EPOCH,
        "Start from the weights with model.init_from and a lower model.optimizer.lr.",
    ),
    callbacks.LearningRateFinder: (
        "needs a torch scheduler, and its trial steps would count as the run's",
        "Try several values of model.optimizer.lr in a study, with `lightning sweep`.",
    ),
    callbacks.BatchSizeFinder: (
        "would change the batch size, which is part of the experiment",
        "`lightning plan --gpu NAME` says which data.micro_batch_size fits.",
    ),
    callbacks.OnExceptionCheckpoint: _MID_STEP,
    callbacks.SpikeDetection: (
        "cannot be resumed, and stops the run",
        "A run lists its loss spikes by itself when it ends.",
    ),
    callbacks.ThroughputMonitor: (
        "logs by its own count of batches, which would corrupt the run's steps",
        "Read perf/tokens_per_second and perf/mfu, which every run logs.",
    ),
    callbacks.BasePredictionWriter: (
        "would never be called, as nothing runs Trainer.predict",
        "Use sample_prompts or `lightning generate`.",
    ),
    SaveConfigCallback: ("is not needed", "Every run writes config.yaml into its folder."),
    ServableModuleValidator: ("needs a ServableModule", "Use `lightning export --mlflow`."),
    loggers.MLFlowLogger: (
        "would log the run a second time, and make training wait for the server",
        "Every run goes to MLflow already. Set MLFLOW_TRACKING_URI and MLFLOW_EXPERIMENT_NAME.",
    ),
    plugins.CheckpointIO: (
        "could leave half a file under a checkpoint's name",
        "Checkpoints are written atomically and in the background already.",
    ),
    AtomicCheckpointIO: None,
    plugins.BitsandbytesPrecision: ("quantises weights, which then cannot train", _USE_MIXED),
    plugins.TransformerEnginePrecision: ("replaces layers that checkpoints name", _USE_MIXED),
    plugins.DeepSpeedPrecision: ("belongs to DeepSpeedStrategy", _USE_MIXED),
    plugins.FSDPPrecision: ("belongs to Lightning's FSDPStrategy", _USE_MIXED),
    plugins.TorchSyncBatchNorm: ("has no batch norm to act on", "RMSNorm needs no other rank."),
    strategies.FSDPStrategy: ("cannot clip by norm, and hides the weights' shapes", _USE_FSDP),
    strategies.DeepSpeedStrategy: ("takes over the optimizer and the checkpoints", _USE_FSDP),
    strategies.ModelParallelStrategy: ("would leave the model unsharded", _USE_FSDP),
    FSDP2Strategy: None,
    strategies.SingleDeviceStrategy: (
        "ignores trainer.accelerator and trainer.devices",
        "Set trainer.devices to 1, or to a list such as [2].",
    ),
    SingleDeviceXLAStrategy: _NO_XLA,
    XLAStrategy: _NO_XLA,
    accelerators.XLAAccelerator: _NO_XLA,
    plugins.XLAPrecision: _NO_XLA,
    XLAEnvironment: _NO_XLA,
    profilers.XLAProfiler: _NO_XLA,
}

# For a class that works: an argument, the values with which it does, the reason and the advice.
_AFTER_VALIDATIONS = "Left out, it acts after each validation."
_ARGUMENTS: dict[type, dict[str, tuple[tuple[Any, ...], str, str]]] = {
    callbacks.ModelCheckpoint: {
        "every_n_epochs": ((0, 1), _ONE_EPOCH, "Use every_n_train_steps, or keep_every."),
        "save_on_train_epoch_end": ((False,), _ONE_EPOCH, _AFTER_VALIDATIONS),
        "save_on_exception": ((False,), *_MID_STEP),
    },
    callbacks.EarlyStopping: {
        "check_on_train_epoch_end": ((False,), _ONE_EPOCH, _AFTER_VALIDATIONS)
    },
    callbacks.Timer: {"interval": (("step",), _ONE_EPOCH, "Use `step`.")},
    callbacks.LearningRateMonitor: {"logging_interval": (("step",), _ONE_EPOCH, "Use `step`.")},
    callbacks.EMAWeightAveraging: {
        "update_starting_at_epoch": ((), _ONE_EPOCH, "Use update_starting_at_step.")
    },
    strategies.DDPStrategy: {
        "start_method": (("popen",), "starts ranks that cannot report to the run", "Leave it out.")
    },
}

_LOGGED = re.compile(
    r"val/(.+/|answer_)?(loss|tokens)|val/(.+/)?(perplexity|bits_per_byte)|(train|perf)/.+|step"
)


class _Part(NamedTuple):
    """A class in the trainer's settings."""

    key: str
    kind: type
    arguments: dict[str, Any]


def check_trainer(settings: Settings, command: str, saved: dict[str, Any] | None = None) -> None:
    """Refuse what cannot work in this command. `saved` are its checkpoint's settings, if any."""
    if command == "prepare":
        return
    trainer, data = settings.trainer, settings.data
    parts = list(_parts_in(trainer))
    _check_keys(trainer, parts)
    for part in parts:
        _check_part(part, may_be_saved=bool(saved))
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
            raise UserError(
                f"trainer.limit_{split}_batches is 0, so nothing is scored.\nRemove it."
            )
        return
    _refuse_idle(parts, validates=bool(sources) and limit != 0, shards=_shards(trainer, parts))
    _refuse_half_weights(trainer, saved or {})
    can_upload = trainer["logger"] is not False and trainer["enable_checkpointing"] is not False
    if settings.upload_checkpoints and command == "fit" and not can_upload:
        raise UserError(
            "upload_checkpoints needs MLflow and checkpoints.\n"
            "Set it to false, or leave trainer.logger and trainer.enable_checkpointing on."
        )


def refusal(kind: type) -> tuple[str, str] | None:
    """Give the reason and the advice if this class is refused."""
    return next((REFUSED[base] for base in kind.__mro__ if base in REFUSED), None)


def _parts_in(settings: Any, key: str = "") -> Iterator[_Part]:
    if isinstance(settings, list):
        for item in settings:
            yield from _parts_in(item, key)
    elif isinstance(settings, dict):
        if "class_path" in settings:
            arguments = settings.get("init_args", {}) | settings.get("dict_kwargs", {})
            yield _Part(key, import_class(settings["class_path"]), arguments)
        for name, value in settings.items():
            yield from _parts_in(value, key or f"trainer.{name}")


def _check_keys(trainer: dict[str, Any], parts: list[_Part]) -> None:
    for key, (reason, advice) in REPLACED.items():
        if trainer[key] != roles.default(f"trainer.{key}"):
            raise UserError(f"trainer.{key} {reason}.\nRemove it. {advice}")
    for key, least in _LEAST.items():
        if trainer[key] is not None and trainer[key] < least:
            raise UserError(f"trainer.{key} is {trainer[key]}.\nGive at least {least}.")
    for key in ("max_steps", "max_epochs"):
        if trainer[key] == 0:
            raise UserError(f"trainer.{key} is 0.\nGive at least 1, or -1 for no such limit.")
    if math.isnan(float(trainer["gradient_clip_val"] or 0)):
        raise UserError("trainer.gradient_clip_val is not a number.\nGive one, or 0 for no limit.")
    for key, known in (("strategy", STRATEGIES), ("accelerator", ACCELERATORS)):
        if isinstance(name := trainer[key], str) and name not in known:
            raise UserError(f"trainer.{key} is {name!r}.\nUse {', '.join(known)} or a class_path.")
    if "transformer-engine" in str(trainer["precision"]):
        raise UserError(
            f"trainer.precision {trainer['precision']} replaces layers that checkpoints name.\n"
            "Use bf16-mixed."
        )
    if trainer["profiler"] == "xla":
        raise UserError("trainer.profiler xla is for TPUs.\nUse simple, advanced or pytorch.")
    if trainer["max_time"] and any(issubclass(kind, callbacks.Timer) for _, kind, _ in parts):
        raise UserError("trainer.max_time has no effect beside a Timer callback.\nDrop one.")
    if trainer["inference_mode"] and _shards(trainer, parts):
        raise UserError("trainer.inference_mode breaks FSDP's gathering of weights.\nRemove it.")


def _shards(trainer: dict[str, Any], parts: list[_Part]) -> bool:
    by_class = any(issubclass(kind, FSDP2Strategy) for _, kind, _ in parts)
    return by_class or trainer["strategy"] in ("fsdp", "fsdp_hybrid")


def _check_part(part: _Part, *, may_be_saved: bool) -> None:
    key, kind, arguments = part
    can_drop = may_be_saved and key in ("trainer.callbacks", "trainer.plugins", "trainer.logger")
    how_to_drop = f"\nTo drop a checkpoint's own, add --{key} null." if can_drop else ""
    if refused := refusal(kind):
        reason, advice = refused
        raise UserError(f"{key}: {kind.__name__} {reason}.\nRemove it. {advice}{how_to_drop}")
    for base in kind.__mro__:
        for name, (allowed, reason, advice) in _ARGUMENTS.get(base, {}).items():
            if (value := arguments.get(name)) is not None and value not in allowed:
                raise UserError(
                    f"{key}: {kind.__name__} with `{name}: {value}` {reason}.\n"
                    f"{advice}{how_to_drop}"
                )
    if issubclass(kind, callbacks.ModelCheckpoint) and arguments.get("dirpath"):
        local_path(f"{key}: {kind.__name__}'s dirpath", str(arguments["dirpath"]))


def _refuse_idle(parts: list[_Part], *, validates: bool, shards: bool) -> None:
    """Refuse callbacks that work, but not in this training run."""
    # What a user's own class logs is not known until it does.
    logs_more = any(
        issubclass(kind, callbacks.Callback) and not kind.__module__.startswith("lightning.")
        for _, kind, _ in parts
    )
    for key, kind, arguments in parts:
        name = f"{key}: {kind.__name__}"
        if issubclass(kind, callbacks.WeightAveraging) and shards:
            raise UserError(
                f"{name} cannot average sharded weights.\n"
                "Use trainer.strategy ddp, or --average K when you test or export."
            )
        if not issubclass(kind, callbacks.EarlyStopping | callbacks.ModelCheckpoint):
            continue
        monitor = arguments.get("monitor")
        if monitor and not (logs_more or _LOGGED.fullmatch(monitor)):
            raise UserError(
                f"{name} monitors {monitor}, which nothing logs.\n"
                "Use val/loss, val/perplexity, val/bits_per_byte or train/loss."
            )
        has_own_trigger = any(map(arguments.get, ("every_n_train_steps", "train_time_interval")))
        if not validates and (not has_own_trigger or str(monitor).startswith("val/")):
            raise UserError(
                f"{name} acts after a validation, and this run has none.\n"
                "Give data.val, or a data.val_fraction above 0."
            )


def _refuse_half_weights(trainer: dict[str, Any], saved: dict[str, Any]) -> None:
    if not (setting := _half_weights(trainer)):
        return
    cause = (
        f"With {setting}, the weights have 16 bits, and most small updates are rounded away: "
        "the norms' gains never move."
    )
    advice = "Use --trainer.precision bf16-mixed, or 16-mixed on an older GPU."
    # A run that began so can still be finished so.
    if not _half_weights(saved.get("trainer", {})):
        raise UserError(f"{cause}\n{advice}")
    rank_zero_warn(f"{cause} {advice} It goes on as the same run.")


def _half_weights(trainer: dict[str, Any]) -> str | None:
    """Name the setting that asks for 16-bit weights. A checkpoint's classes are not imported."""
    if "16-true" in str(trainer.get("precision")):
        return f"trainer.precision {trainer['precision']}"
    return "the HalfPrecision plug-in" if "16-true" in str(trainer.get("plugins")) else None
