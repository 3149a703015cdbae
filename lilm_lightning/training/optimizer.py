"""The update: the optimizer with its learning rate and its saved state, clipping and skipping."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from torch.optim import Optimizer

from lilm_lightning.checkpoints import optimizer_state
from lilm_lightning.checkpoints.vocabulary import TRAINED_WEIGHTS
from lilm_lightning.errors import Diverged, UserError
from lilm_lightning.model import LilmModel
from lilm_lightning.optim import AdamW, Muon, ParameterGroups, ScaledMuon, parameter_groups
from lilm_lightning.optim.averaged_weights import AveragedWeights
from lilm_lightning.optim.shards import local_gradients
from lilm_lightning.training.optimizer_check import check_optimizer

_WINDOW = 100
_MOST_SKIPS_IN_WINDOW = 10
# A loss scaler finds its scale by overflowing. So many halvings would have mended any gradient.
_MOST_OVERFLOWS_IN_WINDOW = 40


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
        try:
            optimizer = make(parameter_groups(model))
        except ValueError as error:
            raise UserError(f"model.optimizer cannot train this model: {error}") from error
        if type(optimizer) not in (AdamW, Muon, ScaledMuon):
            shards = getattr(strategy, "shards", 1)
            check_optimizer(make, parameter_groups(model), strategy.root_device, shards)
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

    def load(self, checkpoint: dict[str, Any], *, trains_the_same: bool) -> None:
        """Take the state out of a checkpoint, or Lightning would restore its learning rate too."""
        if states := checkpoint.get("optimizer_states"):
            self._loaded = states.pop()
        if not trains_the_same:
            self._loaded = None
            rank_zero_warn(
                "The checkpoint had another model.lora or model.train_only. Any adapters that it "
                "had are merged, and the optimizer starts anew."
            )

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


class StepGuard:
    """Clips or skips each step. Its tallies stay on the device until a step logs."""

    def __init__(self, device: torch.device, skipped: int = 0, scales_loss: bool = False) -> None:
        self.grad_norm = torch.zeros((), device=device)
        self.skipped = torch.tensor(float(skipped), dtype=torch.float32, device=device)
        self._scales_loss = scales_loss
        #: For each step, whether it was skipped, and whether its loss was the reason.
        self._recent_skips = torch.zeros(_WINDOW, 2, dtype=torch.float32, device=device)

    @torch.no_grad()
    def clip_or_skip(
        self, optimizer: Optimizer, step: int, loss: Tensor, limit: float | None, by_value: bool
    ) -> None:
        """Clip the gradients, and skip the update if they or the loss are not finite.

        `loss` and `grad_norm` are the same on all ranks, so all decide alike.
        """
        shards = list(local_gradients(optimizer).values())
        limit = max(limit or 0, 0)  # As in Lightning, a negative limit means none.
        if limit and by_value:
            for shard in shards:
                shard.clamp_(-limit, limit)
        elif limit:
            torch._foreach_mul_(shards, (limit / (self.grad_norm + 1e-6)).clamp(max=1))

        faults = (~torch.stack((self.grad_norm + loss, loss)).isfinite()).float()
        self._recent_skips[step % _WINDOW] = faults
        skip = faults[0]
        self.skipped = self.skipped + skip
        if isinstance(optimizer, AdamW):
            optimizer.skip_if(skip)
        elif skip:
            optimizer.zero_grad(set_to_none=True)

    def check(self, step: int, last_step: int) -> None:
        """Raise Diverged if too many recent steps were skipped. It waits for the device."""
        skips, bad_losses = map(int, self._recent_skips.sum(0).tolist())
        count = bad_losses if self._scales_loss else skips
        # A short run can end before it reaches the limit.
        is_mostly_skipped = step == last_step and 2 * count > step
        if (
            count >= _MOST_SKIPS_IN_WINDOW
            or skips >= _MOST_OVERFLOWS_IN_WINDOW
            or is_mostly_skipped
        ):
            raise Diverged(
                f"{skips} of the last {min(step, _WINDOW)} steps, up to step {step}, "
                "had a non-finite loss or gradient and were skipped"
            )
