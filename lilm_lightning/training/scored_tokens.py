"""Keeping prompts and padding away from the output head, the largest product in a small model."""

import torch.nn.functional as F
from torch import Tensor

from lilm_lightning.data import IGNORE_INDEX, Batch

# Fast products need aligned sizes, and a CPU builds a kernel for each size that it meets.
_MULTIPLE = 32


class ScoredTokens:
    """The tokens that a batch lists as scored, or else all. Nothing here waits for the device."""

    def __init__(self, batch: Batch) -> None:
        self._places, self._all = batch.get("scored"), batch["targets"]
        self.targets = self._all
        if self._places is not None:
            # With none, one idle block still gives every weight its gradient, which DDP awaits.
            self._padding = -len(self._places) % _MULTIPLE if len(self._places) else _MULTIPLE
            chosen = self._all.flatten().index_select(0, self._places)
            self.targets = F.pad(chosen, (0, self._padding), value=IGNORE_INDEX)

    def of(self, hidden: Tensor) -> Tensor:
        """The hidden states that go with `targets`."""
        if self._places is None:
            return hidden
        return F.pad(hidden.flatten(0, -2).index_select(0, self._places), (0, 0, 0, self._padding))

    def spread(self, losses: Tensor) -> Tensor:
        """Back into the shape of the batch, with 0 where nothing is scored."""
        if self._places is None:
            return losses
        flat = losses.new_zeros(self._all.numel())
        return flat.index_copy_(0, self._places, losses[: len(self._places)]).view_as(self._all)
