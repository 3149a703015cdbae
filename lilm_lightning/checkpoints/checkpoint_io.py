"""How the Trainer writes a checkpoint file, and reads it back."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins import CheckpointIO
from lightning_utilities.core.apply_func import apply_to_collection

from lilm_lightning.atomic import replacing
from lilm_lightning.checkpoints.checkpoint_file import read_checkpoint
from lilm_lightning.errors import Diverged


class AtomicCheckpointIO(CheckpointIO):
    """Writes a checkpoint only whole, and only if its numbers have stayed finite."""

    #: The keys of the weights that were not finite from the start, such as a mask of -inf.
    never_finite: Collection[str] = ()

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        def require_finite(tensor: torch.Tensor) -> None:
            if not tensor.isfinite().all():
                step = checkpoint["global_step"]
                raise Diverged(f"the weights or the optimizer state are non-finite at step {step}")

        weights = [w for key, w in checkpoint["state_dict"].items() if key not in self.never_finite]
        states = [saved["state"] for saved in checkpoint.get("optimizer_states", ())]
        apply_to_collection([weights, states], torch.Tensor, require_finite)
        with replacing(Path(path)) as file:
            try:
                torch.save(checkpoint, file)
            except RuntimeError as error:
                # torch hides a full disk behind its failure to close the archive.
                if isinstance(error.__context__, OSError):
                    raise error.__context__ from None
                raise

    def load_checkpoint(
        self, path: str | Path, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        return read_checkpoint(Path(path))

    def remove_checkpoint(self, path: str | Path) -> None:
        Path(path).unlink(missing_ok=True)
