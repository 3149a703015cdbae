"""A model and its tokenizer, from a checkpoint alone."""

import filecmp
import sys
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, Self

import torch

from lilm_lightning import threads
from lilm_lightning.checkpoints.averaging import Average, average_up_to
from lilm_lightning.checkpoints.building import empty_model
from lilm_lightning.checkpoints.checkpoint import RUNS, Checkpoint
from lilm_lightning.data import Tokenizer
from lilm_lightning.errors import UserError
from lilm_lightning.model import LilmModel
from lilm_lightning.runs.run_folder import RunFolder
from lilm_lightning.runs.user_code import has_edited_layers


class LanguageModel(Protocol):
    """What scoring needs of a `TrainedModel`. A model in mid-training has it too."""

    @property
    def model(self) -> LilmModel: ...

    @property
    def tokenizer(self) -> Tokenizer: ...

    @property
    def seq_len(self) -> int: ...


@dataclass
class TrainedModel:
    model: LilmModel
    tokenizer: Tokenizer
    #: The checkpoints that the weights are from, which is mostly just one.
    average: Average

    @classmethod
    def load(
        cls,
        ckpt_path: str | Path,
        name: str | None = None,
        device: str | None = None,
        average: int = 1,
        mixers: Collection[str] = (),
    ) -> Self:
        """Load a model in float32 and eval mode. No class is imported that the user has not named.

        Args:
            ckpt_path: A checkpoint, a run's folder or name, an MLflow run id, `last`, or a
                Hugging Face model's name or folder.
            name: With `last`, the name whose newest run is meant. Without, it is the newest of all.
            device: CUDA by default, where there is one.
            average: Take the mean of this many checkpoints, up to the one named.
            mixers: Classes of layers that may be imported, for someone else's checkpoint.
        """
        place = _usable_device(device)
        threads.share_cores()
        if name and ckpt_path != "last":
            raise UserError("--name goes with `--ckpt_path last`. Leave it out.")
        newest = Checkpoint.find(ckpt_path, name=name, fetches=bool(name))
        model = empty_model(newest, mixers)
        # Not a refusal, as an edit may only add a faster way to decode.
        if has_edited_layers(newest.config, newest.facts):
            print("warning: the layers' code has been edited since training.", file=sys.stderr)
        mean = average_up_to(newest, average)
        model.load_state_dict(mean.checkpoint.weights_for(model), assign=True)
        model.float().to(place).eval()  # `to` with a dtype would make complex buffers real.
        return cls(model, newest.tokenizer, mean)

    @property
    def checkpoint(self) -> Checkpoint:
        return self.average.checkpoint

    @property
    def seq_len(self) -> int:
        """The length of its latest training sequences."""
        return self.checkpoint.seq_len

    @property
    def context_length(self) -> int:
        """The longest sequence that its weights were ever trained on, up to `max_seq_len`."""
        checkpoint, limit = self.checkpoint, self.model.config.max_seq_len
        if checkpoint.imported_type:  # Its makers' length is the default of max_seq_len.
            return limit
        spans = checkpoint.history.spans(checkpoint.step) if checkpoint.history else ()
        return min(max([self.seq_len, *(segment.seq_len for segment, _ in spans)]), limit)

    def run(self) -> RunFolder | None:
        """Find the run that holds this very checkpoint, also from a copy of the file.

        A checkpoint's word is not enough, or an edited one would pass its scores off as the run's.
        """
        checkpoint, settings = self.checkpoint, self.checkpoint.settings
        root = Path(str(settings.get("trainer", {}).get("default_root_dir") or RUNS))
        named = RunFolder.find(root / str(settings.get("name")) / str(checkpoint.run_id))
        for run in filter(None, (checkpoint.run, named)):
            original = run.checkpoint_path(checkpoint.step)
            is_held = original.is_file() and filecmp.cmp(original, checkpoint.path)
            if is_held and run.info().id == checkpoint.run_id:
                return run
        return None


def _usable_device(name: str | None) -> torch.device:
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        probe = torch.ones(1, device=name)
        probe.item()  # The meta device holds no numbers.
        return probe.device
    except (RuntimeError, AssertionError, ImportError) as error:
        problem = str(error).splitlines()[0][:200]
        raise UserError(f"Cannot use the device {name!r}: {problem}\nTry --device cpu.") from error
