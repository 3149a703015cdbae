"""Lightning's trainer.* settings: our defaults, and those that cannot apply here."""

import logging
import math
import warnings
from typing import Any

from lightning.fabric.plugins.environments.cluster_environment import ClusterEnvironment
from lightning.pytorch.accelerators import CUDAAccelerator, MPSAccelerator
from lightning.pytorch.callbacks import Checkpoint, ProgressBar, Timer
from lightning.pytorch.plugins import CheckpointIO, Precision
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import rank_zero_warn

from lilm_lightning.callbacks.progress_bar import StepProgress
from lilm_lightning.checkpoints.checkpoint_file import AtomicCheckpointIO
from lilm_lightning.config import lightning_parts, limits
from lilm_lightning.errors import UserError
from lilm_lightning.hardware import default_precision
from lilm_lightning.training import slurm_job
from lilm_lightning.training.strategies import FSDP2Strategy

DEFAULTS = {
    "default_root_dir": "runs",
    "gradient_clip_val": 1.0,
    "log_every_n_steps": 10,
    "num_sanity_val_steps": 0,
    "enable_model_summary": False,
    # Tensors made in inference mode break FSDP's gathering.
    "inference_mode": False,
}
STRATEGIES = ("auto", "ddp", "fsdp", "fsdp_hybrid")
ACCELERATORS = ("auto", "cpu", "cuda", "gpu", "mps")

_BATCHES = "does not apply to lilm's batches"
_NO_EFFECT = "would have no effect"
# Lightning's default, why no other value is taken, and what to do instead.
REPLACED = {
    "accumulate_grad_batches": (1, _BATCHES, "Set data.batch_size and data.micro_batch_size."),
    "val_check_interval": (None, _BATCHES, "Set validate_every, in optimizer steps."),
    "check_val_every_n_epoch": (1, _BATCHES, "Set validate_every, in optimizer steps."),
    "limit_train_batches": (None, _BATCHES, "Set trainer.max_steps, or a source's max_tokens."),
    "overfit_batches": (0, _BATCHES, "Give a source a small max_tokens."),
    "min_epochs": (None, _BATCHES, "Set trainer.min_steps."),
    "reload_dataloaders_every_n_epochs": (0, _BATCHES, "Each epoch has a new order already."),
    "use_distributed_sampler": (True, _BATCHES, "Each rank takes its own share already."),
    "barebones": (
        False,
        "would turn off the run's record",
        "Set trainer.logger, enable_checkpointing and enable_progress_bar.",
    ),
    "limit_predict_batches": (None, _NO_EFFECT, "Nothing runs Trainer.predict."),
    "sync_batchnorm": (False, _NO_EFFECT, "The model has no batch norm."),
    "enable_autolog_hparams": (True, _NO_EFFECT, "A run always records its settings."),
    "model_registry": (None, _NO_EFFECT, "Use `lightning export --register NAME`."),
}
_LEAST = {
    "fast_dev_run": 0,
    "min_steps": 0,
    "log_every_n_steps": 0,
    "num_sanity_val_steps": -1,
    "num_nodes": 1,
}


def check(settings: dict[str, Any], command: str, saved: dict[str, Any] | None = None) -> None:
    """Refuse what would do nothing, or the wrong thing. `saved` are a checkpoint's settings."""
    limits.refuse_beyond(settings)
    if command == "prepare":
        return
    trainer, data = settings["trainer"], settings["data"]
    parts = list(lightning_parts.named_in(trainer))
    _refuse_keys(trainer, parts)
    try:
        lightning_parts.refuse_unusable(parts)
    except UserError as error:
        key = str(error).partition(":")[0]
        if saved and key in ("trainer.callbacks", "trainer.plugins", "trainer.logger"):
            raise UserError(f"{error}\nTo drop a checkpoint's own, add --{key} null.") from None
        raise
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
    validates = bool(sources) and limit != 0
    lightning_parts.refuse_idle(parts, validates=validates, shards=_shards(trainer, parts))
    if half := _half_weights(trainer):
        cause = (
            f"With {half}, the weights have 16 bits, and most small updates are rounded away: "
            "the norms' gains never move."
        )
        advice = "Use --trainer.precision bf16-mixed, or 16-mixed on an older GPU."
        # A run that began so can still be finished so.
        if not (saved and _half_weights(saved.get("trainer", {}))):
            raise UserError(f"{cause}\n{advice}")
        rank_zero_warn(f"{cause} {advice} It goes on as the same run.")


def _refuse_keys(trainer: dict[str, Any], parts: list[lightning_parts.Part]) -> None:
    for key, (default, reason, advice) in REPLACED.items():
        if trainer[key] != default:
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
    if trainer["max_time"] and any(issubclass(kind, Timer) for _, kind, _ in parts):
        raise UserError("trainer.max_time has no effect beside a Timer callback.\nDrop one.")
    if trainer["inference_mode"] and _shards(trainer, parts):
        raise UserError("trainer.inference_mode breaks FSDP's gathering of weights.\nRemove it.")


def _shards(trainer: dict[str, Any], parts: list[lightning_parts.Part]) -> bool:
    by_class = any(issubclass(kind, FSDP2Strategy) for _, kind, _ in parts)
    return by_class or trainer["strategy"] in ("fsdp", "fsdp_hybrid")


def _half_weights(trainer: dict[str, Any]) -> str | None:
    """The setting that asks for them. Read as text, since a checkpoint's may name any class."""
    if "16-true" in str(trainer.get("precision")):
        return f"trainer.precision {trainer['precision']}"
    return "the HalfPrecision plug-in" if "16-true" in str(trainer.get("plugins")) else None


def silence_announcements() -> None:
    """Lightning prints its device list and its adverts unconditionally, at INFO level."""
    for name in (
        "lightning.pytorch.utilities.rank_zero",
        "lightning.pytorch.accelerators.cuda",
        "lightning.fabric.utilities.rank_zero",
        "lightning.fabric.utilities.distributed",
        "lightning.fabric.utilities.seed",
    ):
        logging.getLogger(name).setLevel(logging.WARNING)
    # Said on any machine that has Slurm installed, about a run that does not use it.
    warnings.filterwarnings("ignore", message="The `srun` command is available")
    # It is refused under FSDP, and the rest shard nothing.
    warnings.filterwarnings("ignore", message="You're using the WeightAveraging callback with a")


def device_type(accelerator: Any) -> str:
    if not isinstance(accelerator, str):
        return str(accelerator.name())
    if accelerator not in ("auto", "gpu"):
        return accelerator
    if CUDAAccelerator.is_available():
        return "cuda"
    return "mps" if MPSAccelerator.is_available() else "cpu"


def _listed(value: Any) -> list[Any]:
    if value is None or isinstance(value, bool):
        return []
    return list(value) if isinstance(value, list) else [value]


def completed(given: dict[str, Any], callbacks: list[Any], loggers: list[Any]) -> dict[str, Any]:
    """The Trainer's arguments: the user's, with our callbacks and logger beside their own."""
    settings = dict(given)
    own_callbacks, plugins = _listed(given["callbacks"]), _listed(given["plugins"])
    if given["fast_dev_run"]:  # It leaves no trace.
        own_callbacks = [c for c in own_callbacks if not isinstance(c, Checkpoint)]
    has_bar = any(isinstance(callback, ProgressBar) for callback in own_callbacks)
    if given["enable_progress_bar"] is not False and not has_bar:
        callbacks = [*callbacks, StepProgress()]
    settings["callbacks"] = callbacks + own_callbacks
    settings["logger"] = loggers + _listed(given["logger"])
    # Left on, Lightning would add a ModelCheckpoint that saves everything a second time.
    settings["enable_checkpointing"] = any(isinstance(c, Checkpoint) for c in own_callbacks)
    if not any(isinstance(plugin, CheckpointIO) for plugin in plugins):
        plugins.append(AtomicCheckpointIO())
    has_cluster = any(isinstance(plugin, ClusterEnvironment) for plugin in plugins)
    if not has_cluster and (cluster := slurm_job.cluster_environment()):
        plugins.append(cluster)
    settings["plugins"] = plugins

    device = device_type(given["accelerator"])
    if given["precision"] is None and not any(isinstance(p, Precision) for p in plugins):
        settings["precision"] = default_precision(device)
    if given["strategy"] == "ddp":
        settings["strategy"] = DDPStrategy(gradient_as_bucket_view=True)
    elif given["strategy"] in ("fsdp", "fsdp_hybrid"):
        settings["strategy"] = FSDP2Strategy(hybrid=given["strategy"] == "fsdp_hybrid")
    if isinstance(settings["strategy"], FSDP2Strategy) and given["precision"] == "16-mixed":
        raise UserError(
            "FSDP cannot scale float16 gradients.\n"
            "Use trainer.strategy ddp, or trainer.precision bf16-mixed or 32-true."
        )
    # Given min_steps, Lightning would also wait for the end of an epoch, which never comes.
    settings["min_epochs"] = 0
    if steps := int(given["fast_dev_run"]):
        # Lightning's own version counts micro-batches.
        settings |= {"fast_dev_run": False, "max_steps": steps, "limit_val_batches": steps}
        settings["limit_test_batches"] = steps
    return settings
