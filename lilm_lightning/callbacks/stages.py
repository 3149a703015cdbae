"""Changing the model as a stage begins."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

from lightning.pytorch import Callback, LightningModule, Trainer

if TYPE_CHECKING:
    from lilm_lightning.training.module import LilmModule


class Stages(Callback):
    """Gives the model its stage's config, and the chat tokens' rows when conversations begin.

    It acts as a step starts, since a stage's last step is validated and saved as it was trained.
    """

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        module = cast("LilmModule", pl_module)
        model, changes, growth = module.model, module.stage.model, module.start.growth
        if any(getattr(model.config, key) != value for key, value in changes.items()):
            model.reconfigure(replace(model.config, **changes))
        if 0 < growth.step == trainer.global_step:
            growth.add_rows(model)
