"""Clipping gradients, and keeping a non-finite step away from the weights."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from lilm_lightning.errors import Diverged
from lilm_lightning.optim import AdamW
from lilm_lightning.optim.shards import local_gradients

_WINDOW = 100
_MOST_SKIPS_IN_WINDOW = 10
# A loss scaler finds its scale by overflowing. So many halvings would have mended any gradient.
_MOST_OVERFLOWS_IN_WINDOW = 40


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
