"""Which of Lightning's callbacks, loggers, plug-ins and strategies cannot work here, and why."""

import pkgutil
import re
from collections.abc import Iterator
from typing import Any

from lightning.fabric.plugins.environments.xla import XLAEnvironment
from lightning.pytorch import accelerators, callbacks, loggers, plugins, profilers, strategies
from lightning.pytorch.cli import SaveConfigCallback
from lightning.pytorch.serve import ServableModuleValidator
from lightning.pytorch.strategies.single_xla import SingleDeviceXLAStrategy
from lightning.pytorch.strategies.xla import XLAStrategy
from lightning.pytorch.utilities import LightningEnum
from yaml.representer import SafeRepresenter

from lilm_lightning.checkpoints.checkpoint_file import AtomicCheckpointIO
from lilm_lightning.config.limits import local_path
from lilm_lightning.errors import UserError
from lilm_lightning.training.strategies import FSDP2Strategy

# Timer's default interval is one of these, and settings that hold it could not be written down.
SafeRepresenter.add_multi_representer(LightningEnum, lambda to, it: to.represent_str(it.value))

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
        "judges single micro-batches, and cannot be resumed",
        "A run lists its loss spikes by itself when it ends.",
    ),
    callbacks.ThroughputMonitor: (
        "logs by micro-batches, which would corrupt the run's steps",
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

Part = tuple[str, type, dict[str, Any]]


def named_in(settings: Any, key: str = "") -> Iterator[Part]:
    """Each class in the trainer's settings, with the key that it is under and its arguments."""
    if isinstance(settings, list):
        for item in settings:
            yield from named_in(item, key)
    elif isinstance(settings, dict):
        if "class_path" in settings:
            arguments = settings.get("init_args", {}) | settings.get("dict_kwargs", {})
            yield key, pkgutil.resolve_name(settings["class_path"]), arguments
        for name, value in settings.items():
            yield from named_in(value, key or f"trainer.{name}")


def refusal(kind: type) -> tuple[str, str] | None:
    return next((REFUSED[base] for base in kind.__mro__ if base in REFUSED), None)


def refuse_unusable(parts: list[Part]) -> None:
    for key, kind, arguments in parts:
        if found := refusal(kind):
            raise UserError(f"{key}: {kind.__name__} {found[0]}.\nRemove it. {found[1]}")
        for base in kind.__mro__:
            for name, (allowed, reason, advice) in _ARGUMENTS.get(base, {}).items():
                if (value := arguments.get(name)) is not None and value not in allowed:
                    raise UserError(
                        f"{key}: {kind.__name__} with `{name}: {value}` {reason}.\n{advice}"
                    )
        if issubclass(kind, callbacks.ModelCheckpoint) and arguments.get("dirpath"):
            local_path(f"{key}: {kind.__name__}'s dirpath", str(arguments["dirpath"]))


def refuse_idle(parts: list[Part], *, validates: bool, shards: bool) -> None:
    """Callbacks that work, but not in this training run."""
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
