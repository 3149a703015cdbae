"""Muon (Jordan et al., 2024) for the hidden matrices, with AdamW for the rest."""

import math
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from lilm_lightning.optim.adamw import AdamW, by_shape
from lilm_lightning.optim.groups import ParameterGroups
from lilm_lightning.optim.shards import is_sharded, local

_NEWTON_SCHULZ_STEPS = 5
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
# The size of a typical AdamW update. Matching it lets both parts share a rate and a decay.
_UPDATE_RMS = 0.2


class Muon(AdamW):
    """Muon for the matrices inside the layers, and AdamW for everything else.

    Args:
        params: Parameter groups. The one named `hidden` gets Muon.
        lr: The peak learning rate, on the same scale as AdamW's.
        momentum: Muon's Nesterov momentum.
        adamw_lr: The peak rate of the AdamW part, if it is to differ from `lr`.
        betas: AdamW's decay of the running means of the gradient and of its square.
        eps: Added to AdamW's denominator.
        weight_decay: Decoupled decay, scaled by the learning rate. Norms and biases get none.
    """

    def __init__(
        self,
        params: ParameterGroups,
        lr: float = 1e-3,
        momentum: float = 0.95,
        adamw_lr: float | None = None,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
        weight_decay: float = 0.1,
    ) -> None:
        if not 0 <= momentum < 1:
            raise ValueError(f"momentum is {momentum}, but must be at least 0 and below 1.")
        if adamw_lr is not None and not 0 <= adamw_lr < math.inf:
            raise ValueError(f"adamw_lr is {adamw_lr}, but must be a number of at least 0.")
        super().__init__(params, lr, betas, eps, weight_decay)
        for group in self.param_groups:
            if group.get("name") == "hidden":
                group["momentum"] = momentum
            elif adamw_lr is not None:
                group["lr"] = adamw_lr

    def _batches(self, group: dict[str, Any], params: list[Any]) -> list[list[Any]]:
        return by_shape(params) if "momentum" in group else super()._batches(group, params)

    def _update(self, group: dict[str, Any], params: list[Any]) -> None:
        if "momentum" not in group:
            return super()._update(group, params)
        device = params[0].device
        taken = torch.ones((), device=device) if self.skip is None else 1 - self.skip
        rate = group["lr"] * taken
        for alike in by_shape(params):
            directions = [self._direction(param, group["momentum"], taken) for param in alike]
            stacked = torch.stack(directions)
            if alike[0].ndim == 3:  # Stacked experts, of which FSDP gives each rank whole ones.
                updates = orthogonalise(stacked.flatten(0, 1)).view_as(stacked)
            else:
                updates = _orthogonalise_over_ranks(stacked, alike[0])
            step_size = rate * -self._update_size(alike[0].shape[-2:])
            for param, update in zip(alike, updates, strict=True):
                local(param).mul_(1 - rate * group["weight_decay"]).addcmul_(update, step_size)

    def _update_size(self, shape: torch.Size) -> float:
        """What multiplies the rate and the orthogonal update of a matrix of this shape."""
        return _UPDATE_RMS * math.sqrt(max(shape))

    def _direction(self, param: Any, momentum: float, taken: Tensor) -> Tensor:
        """Advance the momentum, and give this rank's rows of the Nesterov direction."""
        if not self.state[param]:
            self.state[param] = {"momentum_buffer": torch.zeros_like(param)}
        buffer = self.state[param]["momentum_buffer"]
        # A skipped step's gradient is not finite, and 0 times that would not be 0.
        grad = local(param.grad).nan_to_num_(0, 0, 0)
        local(buffer).lerp_(grad, ((1 - momentum) * taken).to(grad.dtype))
        return grad.lerp(local(buffer), momentum).mul_(taken).to(_working_dtype(param.device))


def _working_dtype(device: torch.device) -> torch.dtype:
    fast_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if fast_bf16 else torch.float32


def _orthogonalise_over_ranks(held: Tensor, like: Tensor) -> Tensor:
    """Each rank works on a share of the matrices, at two collectives for all of them.

    `held` has this rank's rows of each matrix, which are laid out as the parameter `like` is.
    """
    # The last dimension of a mesh is the one that shards, so hybrid FSDP stays within a node.
    group = like.device_mesh.get_group(like.device_mesh.ndim - 1) if is_sharded(like) else None
    if not dist.is_initialized() or (ranks := dist.get_world_size(group)) == 1:
        return orthogonalise(held)
    count, (rows, columns) = len(held), like.shape
    share, band = math.ceil(count / ranks), math.ceil(rows / ranks)
    first = dist.get_rank(group) * share

    def padded(matrices: Tensor, to_count: int, to_rows: int) -> Tensor:
        return F.pad(matrices, (0, 0, 0, to_rows - matrices.size(1), 0, to_count - len(matrices)))

    def exchanged(bands: Tensor) -> Tensor:
        received = bands.new_empty(ranks * share, band, columns)
        dist.all_to_all_single(received, bands.contiguous().view_as(received), group=group)
        return received

    def joined(bands: Tensor) -> Tensor:
        return bands.view(ranks, -1, band, columns).transpose(0, 1).flatten(1, 2)[:, :rows]

    if group:
        mine = joined(exchanged(padded(held, ranks * share, band)))[: max(count - first, 0)]
    else:
        mine = held[first:][:share]
    done = padded(orthogonalise(mine.contiguous()), share, ranks * band)
    my_bands = exchanged(done.unflatten(1, (ranks, band)).transpose(0, 1))[:count]
    if group:
        return my_bands[:, : held.size(1)]
    # Gathering the shares themselves would send padding from every rank that has no matrix.
    all_bands = held.new_empty(ranks, count, band, columns)
    dist.all_gather(list(all_bands), my_bands)
    return joined(all_bands)


def orthogonalise(matrices: Tensor) -> Tensor:
    """Bring the singular values of each matrix in (N, rows, columns) close to 1."""
    if matrices.size(1) > matrices.size(2):
        return orthogonalise(matrices.mT).mT
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    x: Tensor = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
