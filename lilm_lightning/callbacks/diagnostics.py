"""The norms of each layer and the largest logit, at the steps that log."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, cast

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from lilm_lightning.model import LilmModel
from lilm_lightning.optim import AdamW
from lilm_lightning.optim.shards import local, local_grad_norms

if TYPE_CHECKING:
    from lilm_lightning.training.module import LilmModule

_KINDS = ("grad_norm", "weight_norm", "update_norm")


class Diagnostics(Callback):
    """Measures a step. It never waits for the device, or changes a weight or a gradient."""

    def __init__(self) -> None:
        #: Of the last step, on the device. Empty if that step does not log.
        self.metrics: dict[str, Tensor] = {}
        #: By kind, the norm of this rank's part of each parameter.
        self._norms: dict[str, dict[Tensor, Tensor]] = {}
        self._before: dict[Tensor, Tensor] = {}

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        module, shards = cast("LilmModule", pl_module), getattr(trainer.strategy, "shards", 1)
        self.metrics = {}
        if module.totals.logs:
            self.metrics = self._gather(module.model, module.totals.max_logits, shards)

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        if not cast("LilmModule", pl_module).totals.logs:
            return
        grad_norms = local_grad_norms(optimizer)
        self._norms = {"grad_norm": grad_norms, "update_norm": {}}
        # The activations are gone by now, which leaves room for a copy of the weights.
        # Ours can update a few weights at a time, so only those need a copy.
        if isinstance(optimizer, AdamW):
            optimizer.around_update = self._measuring
        else:
            self._copy(list(grad_norms))

    @contextmanager
    def _measuring(self, params: list[Tensor]) -> Iterator[None]:
        self._copy(params)
        yield
        self._compare()

    @torch.no_grad()
    def _copy(self, params: list[Tensor]) -> None:
        self._before = {param: local(param).clone() for param in params}

    @torch.no_grad()
    def _compare(self) -> None:
        before, self._before = self._before, {}
        if changes := list(before.values()):
            torch._foreach_sub_(changes, [local(param) for param in before])
            self._norms["update_norm"].update(zip(before, _norms(changes), strict=True))

    @torch.no_grad()
    def _gather(self, model: LilmModel, max_logits: list[Tensor], shards: int) -> dict[str, Tensor]:
        """Join the norms of all ranks, of which the first `shards` hold the model between them."""
        self._compare()
        parts = {name: list(part.parameters()) for name, part in model.parts().items()}
        params = [param for held in parts.values() for param in held]
        weights = _norms([local(param) for param in params])
        self._norms["weight_norm"] = dict(zip(params, weights, strict=True))
        zero, most = weights[0].new_zeros((), dtype=torch.float32), max(map(len, parts.values()))
        max_logit = torch.stack(max_logits).amax() if max_logits else zero
        table = [
            self._norms[kind].get(param, zero) if param is not None else zero
            for kind in _KINDS
            for held in parts.values()
            for param in (*held, *[None] * (most - len(held)))
        ]
        squares = torch.stack(table).float().view(-1, most).square().sum(1)
        mine = torch.cat((squares, max_logit[None]))
        by_rank = mine[None]
        if dist.is_initialized():
            by_rank = mine.new_empty(dist.get_world_size(), len(mine))
            dist.all_gather(list(by_rank), mine)
        names = [f"{kind}/{name}" for kind in _KINDS for name in parts]
        norms = by_rank[:shards, :-1].sum(0).sqrt().unbind()
        largest = {"train/max_logit": by_rank[:, -1].amax()} if max_logits else {}
        return largest | dict(zip(names, norms, strict=True))


def _norms(tensors: list[Tensor]) -> Sequence[Tensor]:
    if not tensors[0].is_cpu:
        return torch._foreach_norm(tensors)
    # The CPU's norm is slower than this, and its sum drifts over millions of numbers.
    return [(flat := tensor.reshape(-1)).dot(flat).sqrt() for tensor in tensors]
