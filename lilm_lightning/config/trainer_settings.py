"""Lightning's trainer.* settings: our defaults, and those that cannot apply here."""

import logging
import warnings
from typing import Any

from lightning.pytorch.accelerators import CUDAAccelerator, MPSAccelerator
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.plugins import CheckpointIO, Precision
from lightning.pytorch.strategies import DDPStrategy

from lilm_lightning.checkpoints.checkpoint_file import AtomicCheckpointIO
from lilm_lightning.errors import UserError
from lilm_lightning.training.callbacks.progress_bar import StepProgress
from lilm_lightning.training.hardware import default_precision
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

# Lightning's default, and what to do instead of changing it.
_REPLACED = {
    "accumulate_grad_batches": (1, "Set data.batch_size and data.micro_batch_size."),
    "val_check_interval": (None, "Set validate_every, in optimizer steps."),
    "check_val_every_n_epoch": (1, "Set validate_every, in optimizer steps."),
    "limit_train_batches": (None, "Set trainer.max_steps, or a source's max_tokens."),
    "overfit_batches": (0, "Give a source a small max_tokens."),
    "min_epochs": (None, "Set trainer.min_steps."),
    "reload_dataloaders_every_n_epochs": (0, "Remove it: each epoch has a new order already."),
    "use_distributed_sampler": (True, "Remove it: each rank takes its own share already."),
    "barebones": (False, "Set trainer.logger, enable_checkpointing and enable_progress_bar."),
}


def refuse_replaced(settings: dict[str, Any]) -> None:
    for key, (default, advice) in _REPLACED.items():
        if settings[key] != default:
            raise UserError(f"trainer.{key} does not apply to lilm's batches.\n{advice}")
    strategy = settings["strategy"]
    if isinstance(strategy, str) and strategy not in ("auto", "ddp", "fsdp", "fsdp_hybrid"):
        raise UserError(
            f"trainer.strategy is {strategy!r}.\nUse ddp, fsdp, fsdp_hybrid, or a class_path."
        )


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
    has_bar = any(isinstance(callback, ProgressBar) for callback in own_callbacks)
    if given["enable_progress_bar"] is not False and not has_bar:
        callbacks = [*callbacks, StepProgress()]
    settings["callbacks"] = callbacks + own_callbacks
    settings["logger"] = loggers + _listed(given["logger"])
    # Left on, Lightning would add a ModelCheckpoint that saves everything a second time.
    settings["enable_checkpointing"] = any(isinstance(c, Checkpoint) for c in own_callbacks)
    if not any(isinstance(plugin, CheckpointIO) for plugin in plugins):
        plugins.append(AtomicCheckpointIO())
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
    if steps := int(given["fast_dev_run"]):
        # Lightning's own version counts micro-batches.
        settings |= {"fast_dev_run": False, "max_steps": steps, "limit_val_batches": steps}
    return settings
