"""The optimizer's part of a checkpoint, on its way in and out."""

import copy
from typing import Any

from lightning.pytorch.strategies import Strategy
from lightning.pytorch.utilities import rank_zero_warn
from torch.optim import Optimizer

from lilm_lightning.checkpoints import optimizer_state
from lilm_lightning.checkpoints.vocabulary import Growth
from lilm_lightning.model import LilmModel
from lilm_lightning.training.averaged_weights import AveragedWeights

#: Before the model's own keys, in the LightningModule's state_dict.
PREFIX = "model."
_TRAINED = "trained_weights"


class SavedOptimizer:
    def __init__(self) -> None:
        self.averaged = AveragedWeights()
        #: The optimizer's groups as they were built.
        self.built_groups: list[dict[str, Any]] = []
        self._loaded: dict[str, Any] | None = None

    def take(self, checkpoint: dict[str, Any], growth: Growth, step: int) -> None:
        """Out of it, since Lightning would put the saved rate in place of the configured one."""
        if states := checkpoint.get("optimizer_states"):
            saved = self._loaded = states.pop()
            growth.resize_optimizer(saved["state"], grows=True)
            if _TRAINED in saved:
                saved[_TRAINED] = dict(growth.grown(saved[_TRAINED].items(), step, PREFIX))

    def restore(self, optimizer: Optimizer, model: LilmModel, strategy: Strategy) -> None:
        """Into an optimizer that has just been built."""
        self.built_groups = [dict(group) for group in optimizer.param_groups]
        saved, self._loaded = self._loaded, None
        if saved and saved["class"] == optimizer_state.class_name(optimizer):
            optimizer_state.restore(saved, optimizer, model)
            if _TRAINED in saved:
                strategy.load_model_state_dict({"state_dict": saved[_TRAINED]})
        elif saved:
            rank_zero_warn(f"The checkpoint's optimizer is {saved['class']}; this one starts anew.")
        self.averaged = AveragedWeights(optimizer)

    def put(self, checkpoint: dict[str, Any], model: LilmModel, strategy: Strategy) -> None:
        was_averaged, trained = self.averaged.in_place, {}
        if self.averaged:
            # Every command reads the average. Only a resume needs the weights that are trained.
            self.averaged.enter()
            checkpoint["state_dict"] = copy.deepcopy(strategy.lightning_module_state_dict())
            self.averaged.leave()
            trained = {_TRAINED: copy.deepcopy(strategy.lightning_module_state_dict())}
        if states := checkpoint.get("optimizer_states"):
            arguments = strategy.optimizers[0], model, self.built_groups
            states[0] = trained | optimizer_state.by_name(states[0], *arguments)
        if was_averaged:
            self.averaged.enter()


def leave_out_new_rows(checkpoint: dict[str, Any], growth: Growth) -> None:
    checkpoint["state_dict"] = growth.shrunk(checkpoint["state_dict"], PREFIX)
    for saved in checkpoint.get("optimizer_states", ()):
        growth.resize_optimizer(saved["state"], grows=False)
        if _TRAINED in saved:
            saved[_TRAINED] = growth.shrunk(saved[_TRAINED], PREFIX)
