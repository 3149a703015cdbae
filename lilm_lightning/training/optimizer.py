"""The optimizer over a run: building it, its learning rate, and its part of a checkpoint."""

import copy
from collections.abc import Callable
from typing import Any

from lightning.pytorch.strategies import Strategy
from lightning.pytorch.utilities import rank_zero_warn
from torch.optim import Optimizer

from lilm_lightning.checkpoints import optimizer_state
from lilm_lightning.checkpoints.vocabulary import TRAINED_WEIGHTS
from lilm_lightning.model import LilmModel
from lilm_lightning.optim import AdamW, Muon, ParameterGroups, ScaledMuon, parameter_groups
from lilm_lightning.optim.averaged_weights import AveragedWeights
from lilm_lightning.training.optimizer_check import check_optimizer


class RunOptimizer:
    """Keeps an optimizer's settings as they were configured, whatever a checkpoint had."""

    def __init__(self) -> None:
        self.averaged = AveragedWeights()
        self._built_groups: list[dict[str, Any]] = []
        self._loaded: dict[str, Any] | None = None

    def build(
        self, make: Callable[[ParameterGroups], Optimizer], model: LilmModel, strategy: Strategy
    ) -> Optimizer:
        """Make the optimizer, with the state that `load` has taken."""
        if getattr(make, "func", make) not in (AdamW, Muon, ScaledMuon):
            shards = getattr(strategy, "shards", 1)
            check_optimizer(make, parameter_groups(model), strategy.root_device, shards)
        optimizer = make(parameter_groups(model))
        # Or Lightning would leave float16 gradients scaled for a fused kernel, when we clip them.
        optimizer._step_supports_amp_scaling = False  # type: ignore[attr-defined]
        self._built_groups = [dict(group) for group in optimizer.param_groups]
        saved, self._loaded = self._loaded, None
        if saved and saved["class"] == optimizer_state.class_name(optimizer):
            optimizer_state.restore(saved, optimizer, model)
            if TRAINED_WEIGHTS in saved:
                strategy.load_model_state_dict({"state_dict": saved[TRAINED_WEIGHTS]})
        elif saved:
            rank_zero_warn(f"The checkpoint's optimizer is {saved['class']}; this one starts anew.")
        self.averaged = AveragedWeights(optimizer)
        return optimizer

    def scale_lr(self, optimizer: Optimizer, factor: float) -> None:
        """Set each group's learning rate to a multiple of the one that it was built with."""
        for group, built in zip(optimizer.param_groups, self._built_groups, strict=True):
            if built.get("lr") is not None:
                group["lr"] = built["lr"] * factor

    def load(self, checkpoint: dict[str, Any]) -> None:
        """Take the state out of a checkpoint, or Lightning would restore its learning rate too."""
        if states := checkpoint.get("optimizer_states"):
            self._loaded = states.pop()

    def save(self, checkpoint: dict[str, Any], model: LilmModel, strategy: Strategy) -> None:
        """Key the checkpoint's optimizer state by parameter name, which holds on any layout."""
        was_averaged, trained = self.averaged.in_place, {}
        if self.averaged:
            # Every command reads the average. Only a resume needs the weights that are trained.
            self.averaged.enter()
            checkpoint["state_dict"] = copy.deepcopy(strategy.lightning_module_state_dict())
            self.averaged.leave()
            trained = {TRAINED_WEIGHTS: copy.deepcopy(strategy.lightning_module_state_dict())}
        if states := checkpoint.get("optimizer_states"):
            arguments = strategy.optimizers[0], model, self._built_groups
            states[0] = trained | optimizer_state.by_name(states[0], *arguments)
        if was_averaged:
            self.averaged.enter()
