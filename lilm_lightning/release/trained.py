"""A model and its tokenizer, from a checkpoint alone."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch

from lilm_lightning.checkpoints.checkpoint import RUNS, Checkpoint
from lilm_lightning.checkpoints.weights import Weights
from lilm_lightning.data import Tokenizer
from lilm_lightning.errors import UserError
from lilm_lightning.model import LilmConfig, LilmModel
from lilm_lightning.runs.run_folder import RunFolder


@dataclass
class TrainedModel:
    model: LilmModel
    tokenizer: Tokenizer
    origin: Checkpoint

    @classmethod
    def load(
        cls, ckpt_path: str | Path, name: str | None = None, device: str | None = None
    ) -> Self:
        """In float32 and eval mode.

        Args:
            ckpt_path: A checkpoint, a run folder, an MLflow run id, or `last`.
            name: With `last`, the name whose newest run is meant. Without, it is the newest of all.
            device: CUDA by default, where there is one.
        """
        place = _usable_device(device)
        if name and ckpt_path != "last":
            raise UserError("--name goes with `--ckpt_path last`. Leave it out.")
        checkpoint = Checkpoint.find(ckpt_path, name=name, fetches=bool(name))
        try:
            with torch.device("meta"):
                model = LilmModel(LilmConfig(**checkpoint.config))
        except (TypeError, ValueError) as error:
            raise UserError(
                f"Cannot build the model of {checkpoint.path}: {error}\n"
                "Upgrade lilm_lightning, or import the mixer that it was trained with."
            ) from error
        model.load_state_dict(Weights(checkpoint.path, checkpoint).for_model(model), assign=True)
        model.to(place, torch.float32).eval()
        return cls(model, checkpoint.tokenizer, checkpoint)

    @property
    def seq_len(self) -> int:
        """The length of its training sequences, beyond which it has learned nothing."""
        return self.origin.seq_len

    @property
    def settings(self) -> dict[str, Any]:
        return self.origin.settings

    def run(self) -> RunFolder | None:
        """The run that trained it, also when the checkpoint has been copied out of its folder."""
        if not (run_id := self.origin.run_id):
            return None
        root = Path(self.settings["trainer"].get("default_root_dir") or RUNS)
        candidates = (self.origin.run, RunFolder.find(root / self.settings["name"] / run_id))
        return next((run for run in candidates if run and run.info().id == run_id), None)


def _usable_device(name: str | None) -> torch.device:
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.ones(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        problem = str(error).splitlines()[0][:200]
        raise UserError(f"Cannot use the device {name!r}: {problem}\nTry --device cpu.") from error
