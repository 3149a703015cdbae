"""What a step adds up over its micro-batches and its ranks."""

from collections.abc import Collection

import torch
import torch.distributed as dist
from torch import Tensor

from lilm_lightning.data import IGNORE_INDEX, Batch
from lilm_lightning.training.diagnostics import Diagnostics
from lilm_lightning.training.loss import LossDetails, summed_loss
from lilm_lightning.training.scored_tokens import ScoredTokens
from lilm_lightning.training.stop_vote import StopVote


class StepTotals:
    """One for each step. All of it stays on the device."""

    def __init__(self, sources: int, *, logs: bool) -> None:
        self.diagnostics = Diagnostics() if logs else None
        self._sources = sources
        #: The scored tokens of the whole step. Labels may leave none, and so no loss.
        self.targets = 1
        #: (2, sources): the summed loss and the scored tokens.
        self.by_source: Tensor = torch.zeros((), device="cpu")

    @property
    def has_targets(self) -> bool:
        return self.targets > 0

    def score(
        self, hidden: Tensor, head: Tensor, *, batch: Batch, rows: int, compiled: bool
    ) -> Tensor:
        """A micro-batch's summed loss over so many rows of the head, as the model's `read_out`."""
        targets, details = batch["targets"], LossDetails(self.diagnostics is not None)
        scored, details.length_varies = ScoredTokens(batch), "scored" in batch
        inputs = scored.of(hidden), head[:rows] if rows < len(head) else head, scored.targets
        loss = summed_loss(*inputs, compiled=compiled, details=details)
        self.targets = batch["step_targets"]
        assert details.token_losses is not None
        losses = scored.spread(details.token_losses)
        by_row = torch.stack((losses, targets != IGNORE_INDEX)).sum(-1)[:, None]
        if self._sources > 1:
            # Not index_add, whose order of additions on a GPU differs from run to run.
            numbers = torch.arange(self._sources, device=targets.device)
            by_row = by_row.where(batch["sources"] == numbers[:, None], 0)
        self.by_source = by_row.sum(-1) + self.by_source
        if self.diagnostics and details.max_logit is not None:
            self.diagnostics.max_logits.append(details.max_logit)
        return loss

    def mean_so_far(self) -> Tensor:
        nats, tokens = self.by_source.sum(1).unbind()
        return nats / tokens.clamp(min=1)

    def reduce(
        self, loss: Tensor, grad_norms: Collection[Tensor], shards: int, vote: StopVote
    ) -> tuple[Tensor, Tensor]:
        """The step's loss and gradient norm, from this rank's parts of them.

        It is a step's only collective beside those of the weights and gradients. Lightning's
        `strategy.reduce` would add a barrier, at which the host waits for the device.
        """
        norm = torch.linalg.vector_norm(torch.stack(list(grad_norms)))
        if not dist.is_initialized():
            vote.count(vote.cast(loss.device)[0])
            return loss, norm
        # Ranks beyond the first `shards` hold copies of their gradients.
        square = norm.square() if dist.get_rank() < shards else torch.zeros_like(norm)
        parts = (loss[None], square[None], self.by_source.flatten(), vote.cast(loss.device))
        dist.all_reduce(packed := torch.cat(parts))
        vote.count(packed[-1])
        self.by_source = packed[2:-1].view_as(self.by_source)
        return packed[0], packed[1].sqrt() if shards > 1 else norm
