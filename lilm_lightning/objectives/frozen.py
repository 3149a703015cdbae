"""Models that an objective reads but does not train, such as a teacher or a reference."""

from functools import cached_property
from pathlib import Path

import torch

from lilm_lightning.checkpoints.building import empty_model
from lilm_lightning.checkpoints.checkpoint import RUNS, Checkpoint
from lilm_lightning.model import LilmConfig, LilmModel
from lilm_lightning.optim.shards import whole


class Frozen:
    """Declares a frozen model. An objective holds it as an attribute, and the run does the rest.

    The run loads it as each stage begins, and logs its FLOPs as `train/ATTRIBUTE_flops`.

    Args:
        name: Anything that `--ckpt_path` takes. It counts toward the experiment by its content, in
            place of the objective's argument that has the attribute's name. Without a name, it is
            the model as the stage begins, and checkpoints keep it until the stage ends.
    """

    #: In eval mode and on the device, while a stage of its objective is under way.
    model: LilmModel

    def __init__(self, name: str | None = None) -> None:
        self.name = name
        #: The folder in which a run's name is looked up.
        self.root: Path = RUNS

    @cached_property
    def checkpoint(self) -> Checkpoint:
        assert self.name is not None, "Only a model with a name has a checkpoint."
        return Checkpoint.find(self.name, self.root)

    def empty(self, trained: LilmConfig) -> LilmModel:
        """Build it on the meta device. `trained` is the config of the model under training."""
        if self.name is not None:
            return empty_model(self.checkpoint)
        with torch.device("meta"):
            return LilmModel(trained)


def frozen_of(objective: object) -> dict[str, Frozen]:
    return {name: value for name, value in vars(objective).items() if isinstance(value, Frozen)}


def forward_flops(model: LilmModel, seq_len: int) -> int:
    """Count a token's FLOPs in a pass that has no backward pass."""
    return model.flops_per_token(seq_len) // 3


def plain_weights(model: LilmModel) -> dict[str, torch.Tensor]:
    """Give a model's weights whole and without adapters. Every rank must call this.

    Those that are so already share their memory with the model.
    """
    return model.merged({key: whole(weight) for key, weight in model.state_dict().items()})


def freeze(model: LilmModel, weights: dict[str, torch.Tensor], device: torch.device) -> LilmModel:
    """Give a model these weights, for forward passes only."""
    model.requires_grad_(False).load_state_dict(weights, assign=True)
    model.float().to(device).eval()
    if torch.is_autocast_enabled(device.type):  # Which would round them anew in every pass.
        for weight in model.parameter_roles()["hidden"]:
            weight.data = weight.data.to(torch.get_autocast_dtype(device.type))
    return model
