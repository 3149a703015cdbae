"""Clipping gradients, and keeping a non-finite step away from the weights."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from lilm_lightning.errors import Diverged
from lilm_lightning.optim import AdamW
from lilm_lightning.optim.shards import local, whole

_WINDOW = 100
_MOST_SKIPS_IN_WINDOW = 10


class StepGuard:
    """Its tallies stay on the device, and are read only at steps that log."""

    def __init__(self, device: torch.device, skipped: int = 0) -> None:
        self.grad_norm = torch.zeros((), device=device)
        self.skipped = torch.tensor(float(skipped), dtype=torch.float32, device=device)
        self._recent_skips = torch.zeros(_WINDOW, dtype=torch.float32, device=device)

    @torch.no_grad()
    def before_update(
        self, optimizer: Optimizer, step: int, loss: Tensor, limit: float | None, by_value: bool
    ) -> None:
        """`loss` and the gradients are the same on all ranks, so all decide alike."""
        params = [param for group in optimizer.param_groups for param in group["params"]]
        grads = [param.grad for param in params if param.grad is not None]
        self.grad_norm = whole(torch.nn.utils.get_total_norm(grads))
        shards = [local(grad) for grad in grads]
        limit = max(limit or 0, 0)  # As in Lightning, a negative limit means none.
        if limit and by_value:
            for shard in shards:
                shard.clamp_(-limit, limit)
        elif limit:
            torch._foreach_mul_(shards, (limit / (self.grad_norm + 1e-6)).clamp(max=1))

        skip = (~(self.grad_norm.isfinite() & loss.isfinite())).float()
        self.skipped += skip
        self._recent_skips[step % _WINDOW] = skip
        if isinstance(optimizer, AdamW):
            optimizer.skip_if(skip)
        elif skip:
            optimizer.zero_grad(set_to_none=True)

    def check(self, step: int, last_step: int) -> None:
        count = int(self._recent_skips.sum())
        # A short run can end before it reaches the limit.
        if count >= _MOST_SKIPS_IN_WINDOW or (step == last_step and 2 * count > step):
            raise Diverged(
                f"{count} of the last {min(step, _WINDOW)} steps, up to step {step}, "
                "had a non-finite loss or gradient and were skipped"
            )
