"""Building the model that a checkpoint describes, without its weights."""

from collections.abc import Collection

import torch

from lilm_lightning.checkpoints.checkpoint import Checkpoint
from lilm_lightning.config.settings import limit
from lilm_lightning.errors import UserError
from lilm_lightning.model import LilmConfig, LilmModel
from lilm_lightning.runs.trust import own_layer_classes, require_trusted


def empty_model(checkpoint: Checkpoint, mixers: Collection[str] = ()) -> LilmModel:
    """Build the model on the meta device. The file may be anyone's, so its sizes are checked.

    `mixers` are the classes of layers that may be imported for someone else's checkpoint.
    """
    own_classes = own_layer_classes(checkpoint.run, checkpoint.settings, checkpoint.facts)
    require_trusted(checkpoint.config, {*mixers, *own_classes})
    try:
        for key, size in checkpoint.config.items():
            if (most := limit(f"model.config.{key}")) and (size or 0) > most:
                raise ValueError(f"{key} is {size:,}, and the limit is {most:,}.")
        # A tensor can repeat one stored number to any shape.
        claimed = sum(weight.numel() for weight in checkpoint.state_dict.values())
        if claimed > checkpoint.path.stat().st_size:
            raise ValueError(f"the file is too small for the {claimed:,} weights that it claims.")
        with torch.device("meta"):
            return LilmModel(LilmConfig(**checkpoint.config))
    except Exception as error:  # A user's layer can raise anything.
        raise UserError(
            f"Cannot build the model of {checkpoint}: {error}\n"
            "If the file is sound, upgrade lilm_lightning, or import the mixer that it was "
            "trained with."
        ) from error
