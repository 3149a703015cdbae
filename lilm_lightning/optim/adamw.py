"""AdamW on torch's fused kernel."""

import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from lilm_lightning.optim.groups import ParameterGroups
from lilm_lightning.optim.shards import local

# Elsewhere, as on Apple's GPUs, torch's fused kernel may take `found_inf` and ignore it.
_KERNELS_THAT_SKIP = ("cpu", "cuda", "meta")


class AdamW(torch.optim.Optimizer):
    """Fused AdamW with the usual settings for language models.

    Args:
        params: Parameter groups.
        lr: The peak learning rate.
        betas: Decay of the running means of the gradient and of its square.
        eps: Added to the denominator.
        weight_decay: Decoupled decay, scaled by the learning rate. Norms and biases get none.
    """

    def __init__(
        self,
        params: ParameterGroups,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
        weight_decay: float = 0.1,
    ) -> None:
        for name, value in (("lr", lr), ("eps", eps), ("weight_decay", weight_decay)):
            if not 0 <= value < math.inf:
                raise ValueError(f"{name} is {value}, but must be a number of at least 0.")
        if not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas are {betas}, but each must be at least 0 and below 1.")
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        # `fused` tells load_state_dict to keep the step counts on the device.
        super().__init__(params, {**defaults, "fused": True})
        # These two hold for the next step alone.
        #: With 1 it changes nothing. A tensor, so the host never waits to read it.
        self.skip: Tensor | None = None
        #: Surrounds the update of each batch of parameters, to measure it.
        self.around_update: Callable[[list[Tensor]], AbstractContextManager[None]] | None = None

    def skip_if(self, flag: Tensor) -> None:
        """Call it once the gradients are unscaled."""
        self.skip = flag
        # Or torch's GradScaler would wait for the device, to decide the same thing.
        self._step_supports_amp_scaling = True

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        skip = self.skip
        if skip is None or skip.device.type in _KERNELS_THAT_SKIP or not skip:
            for group in self.param_groups:
                params = [param for param in group["params"] if param.grad is not None]
                if self.around_update:
                    for batch in self._batches(group, params):
                        with self.around_update(batch):
                            self._update(group, batch)
                elif params:
                    self._update(group, params)
        self.skip = self.around_update = None
        self._step_supports_amp_scaling = False
        return loss

    def _batches(self, group: dict[str, Any], params: list[Any]) -> list[list[Any]]:
        """Split a measured update. On a CPU, the copy of a single weight stays in the cache."""
        if all(param.is_cpu for param in params):
            return [[param] for param in params]
        return by_shape(params)

    def _update(self, group: dict[str, Any], params: list[Any]) -> None:
        for param in params:
            if not self.state[param]:
                self.state[param] = {
                    "step": torch.zeros((), dtype=torch.float32, device=param.device),
                    "exp_avg": torch.zeros_like(param),
                    "exp_avg_sq": torch.zeros_like(param),
                }
        states = [self.state[param] for param in params]
        adamw(
            [local(param) for param in params],
            [local(param.grad) for param in params],
            [local(state["exp_avg"]) for state in states],
            [local(state["exp_avg_sq"]) for state in states],
            [],
            [state["step"] for state in states],
            fused=True,
            found_inf=self.skip if params[0].device.type in _KERNELS_THAT_SKIP else None,
            amsgrad=False,
            maximize=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
        )


def by_shape(params: list[Any]) -> list[list[Any]]:
    alike = defaultdict(list)
    for param in params:
        alike[param.shape].append(param)
    return list(alike.values())
