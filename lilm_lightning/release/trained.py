"""A model and its tokenizer, from a checkpoint alone."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch

from lilm_lightning.checkpoints.checkpoint import Checkpoint, to_evaluate
from lilm_lightning.checkpoints.weights import read_weights
from lilm_lightning.data import Tokenizer
from lilm_lightning.errors import UserError
from lilm_lightning.model import LilmConfig, LilmModel
from lilm_lightning.runs.run_folder import RunFolder

RUNS = Path("runs")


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
        origin = _find(str(ckpt_path), name)
        try:
            with torch.device("meta"):
                model = LilmModel(LilmConfig(**origin.config))
        except (TypeError, ValueError) as error:
            raise UserError(
                f"Cannot build the model of {origin.path}: {error}\n"
                "Upgrade lilm_lightning, or import the mixer that it was trained with."
            ) from error
        model.load_state_dict(read_weights(origin.path, model, None), assign=True)
        model.to(place, torch.float32).eval()
        return cls(model, Tokenizer.from_state(origin.module["tokenizer"]), origin)

    @property
    def seq_len(self) -> int:
        """The length of its training sequences, beyond which it has learned nothing."""
        return int(self.origin.module["seq_len"])

    @property
    def settings(self) -> dict[str, Any]:
        return self.origin.settings

    def run(self) -> RunFolder | None:
        """The run that trained it, also when the checkpoint has been copied out of its folder."""
        if not (run_id := self.origin.experiment.get("run")):
            return None
        root = Path(self.settings["trainer"].get("default_root_dir") or RUNS)
        elsewhere = RunFolder.find(root / self.settings["name"] / run_id)
        candidates = (RunFolder.owning(self.origin.path), elsewhere)
        return next((run for run in candidates if run and run.info().id == run_id), None)


def _find(ckpt_path: str, name: str | None) -> Checkpoint:
    if name and ckpt_path != "last":
        raise UserError("--name goes with `--ckpt_path last`. Leave it out.")
    if (Path(ckpt_path) / "model.safetensors").is_file():
        raise UserError(
            f"{ckpt_path} is a Hugging Face folder, which transformers loads.\n"
            "Give --ckpt_path the checkpoint or the run that it came from."
        )
    return to_evaluate(ckpt_path, RUNS, name)


def _usable_device(name: str | None) -> torch.device:
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.ones(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        problem = str(error).splitlines()[0][:200]
        raise UserError(f"Cannot use the device {name!r}: {problem}\nTry --device cpu.") from error
