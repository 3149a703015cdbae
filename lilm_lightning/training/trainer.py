"""Building Lightning's Trainer from the `trainer` settings.

The user's callbacks, loggers and plug-ins stand beside ours. `config/trainer_checks.py` has
refused those that cannot work.
"""

import logging
import warnings
from collections.abc import Sequence
from typing import Any

from lightning.fabric.plugins.environments.cluster_environment import ClusterEnvironment
from lightning.pytorch import Trainer
from lightning.pytorch.accelerators import CUDAAccelerator, MPSAccelerator
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import CheckpointIO, Precision
from lightning.pytorch.strategies import DDPStrategy

from lilm_lightning.callbacks.progress_bar import StepProgress
from lilm_lightning.checkpoints.checkpoint_io import AtomicCheckpointIO
from lilm_lightning.config.layers import as_list
from lilm_lightning.config.parser import blame, instantiate
from lilm_lightning.config.settings import Settings
from lilm_lightning.errors import UserError
from lilm_lightning.hardware import default_precision
from lilm_lightning.training import slurm_job
from lilm_lightning.training.strategies import FSDP2Strategy


def build_trainer(settings: Settings, loggers: Sequence[Logger] = ()) -> Trainer:
    """Build the Trainer, with these loggers ahead of the user's."""
    arguments = instantiate(settings, "trainer")
    callbacks = as_list(arguments["callbacks"])
    if steps := int(arguments["fast_dev_run"]):
        # Lightning's own version would also turn off the user's loggers and EarlyStopping.
        arguments |= {"fast_dev_run": False, "max_steps": steps}
        arguments |= {"limit_val_batches": steps, "limit_test_batches": steps}
        callbacks = [each for each in callbacks if not isinstance(each, Checkpoint)]
    if arguments["enable_progress_bar"] is not False and not _has(callbacks, ProgressBar):
        callbacks = [StepProgress(), *callbacks]
    arguments |= {
        "callbacks": callbacks,
        "logger": [*loggers, *as_list(arguments["logger"])],
        # Left on, Lightning would add a ModelCheckpoint that saves everything a second time.
        "enable_checkpointing": _has(callbacks, Checkpoint),
        "plugins": _plugins(as_list(arguments["plugins"])),
        "strategy": _strategy(arguments["strategy"], arguments["precision"]),
        # Given min_steps, Lightning would also wait for the end of an epoch, which never comes.
        "min_epochs": 0,
    }
    if arguments["precision"] is None and not _has(arguments["plugins"], Precision):
        arguments["precision"] = default_precision(device_type(arguments["accelerator"]))
    if device_type(arguments["accelerator"]) == "cuda":
        slurm_job.require_visible_gpus()
    with blame("trainer"):
        return Trainer(**arguments)


def _has(parts: Sequence[Any], kind: type) -> bool:
    return any(isinstance(part, kind) for part in parts)


def _plugins(given: list[Any]) -> list[Any]:
    plugins = list(given)
    if not _has(given, CheckpointIO):
        plugins.append(AtomicCheckpointIO())
    if not _has(given, ClusterEnvironment) and (cluster := slurm_job.cluster_environment()):
        plugins.append(cluster)
    return plugins


def _strategy(strategy: Any, precision: Any) -> Any:
    if strategy == "ddp":
        return DDPStrategy(gradient_as_bucket_view=True)
    if strategy in ("fsdp", "fsdp_hybrid"):
        strategy = FSDP2Strategy(hybrid=strategy == "fsdp_hybrid")
    if isinstance(strategy, FSDP2Strategy) and precision == "16-mixed":
        raise UserError(
            "FSDP cannot scale float16 gradients.\n"
            "Use trainer.strategy ddp, or trainer.precision bf16-mixed or 32-true."
        )
    return strategy


def device_type(accelerator: Any) -> str:
    """Say which kind of device `trainer.accelerator` comes to on this machine."""
    if not isinstance(accelerator, str):
        return str(accelerator.name())
    if accelerator not in ("auto", "gpu"):
        return accelerator
    if CUDAAccelerator.is_available():
        return "cuda"
    return "mps" if MPSAccelerator.is_available() else "cpu"


def silence_announcements() -> None:
    """Hide Lightning's device list and adverts, which it prints unconditionally at INFO level."""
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
