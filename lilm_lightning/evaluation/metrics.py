"""Evaluation metrics, fed with summed losses and kept in float64."""

import math
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric


class _LossPerUnit(Metric):
    """Nats over a count of something. Sums add exactly over batches and ranks, unlike means."""

    higher_is_better = False
    full_state_update = False
    nats: Tensor
    count: Tensor

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.add_state("nats", torch.zeros((), dtype=torch.float64), dist_reduce_fx="sum")
        self.add_state("count", torch.zeros((), dtype=torch.int64), dist_reduce_fx="sum")

    def update(self, summed_loss: Tensor, count: Tensor | int) -> None:
        self.nats += summed_loss
        self.count += count

    def compute(self) -> Tensor:
        return self.nats / self.count


class TokenLoss(_LossPerUnit):
    """Nats per token. Update it with a summed loss and its number of tokens."""


class Perplexity(_LossPerUnit):
    """The exponential of the loss. Update it with a summed loss and its number of tokens."""

    def compute(self) -> Tensor:
        return super().compute().exp()


class BitsPerByte(_LossPerUnit):
    """Bits per byte of text. Update it with a summed loss and the UTF-8 length of its text."""

    def compute(self) -> Tensor:
        return super().compute() / math.log(2)


class BlockSums(Metric):
    """The nats, the tokens and the bytes of each block of a text."""

    full_state_update = False
    sums: Tensor

    def __init__(self, blocks: int) -> None:
        super().__init__()
        self.add_state("sums", torch.zeros(blocks, 3, dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, blocks: Tensor, losses: Tensor, is_scored: Tensor, sizes: Tensor) -> None:
        columns = [each.to(self.device).double() for each in (losses, is_scored, sizes * is_scored)]
        self.sums.index_add_(0, blocks.to(self.device), torch.stack(columns, dim=1))

    def compute(self) -> Tensor:
        return self.sums


def with_float64(device: torch.device) -> torch.device:
    """Give the device for exact sums. Apple's GPUs have no float64."""
    return torch.device("cpu") if device.type == "mps" else device


class Scores:
    """The metrics of one evaluation text. Not a module, so no cast of the model can reach it."""

    def __init__(self, device: torch.device) -> None:
        self._device = with_float64(device)
        self._loss = TokenLoss().to(self._device)
        self._perplexity = Perplexity().to(self._device)
        self._bits_per_byte = BitsPerByte().to(self._device)

    def update(self, losses: Tensor, tokens: Tensor, text_bytes: int) -> None:
        nats = losses.to(self._device).sum(dtype=torch.float64)
        tokens = tokens.to(self._device)
        self._loss.update(nats, tokens)
        self._perplexity.update(nats, tokens)
        # NaN spreads to every rank's result, so all agree that there is none.
        self._bits_per_byte.update(nats if text_bytes >= 0 else nats * math.nan, text_bytes)

    def compute(self) -> dict[str, float]:
        """Return the metrics over all ranks, each of which must call this."""
        results = {"loss": self._loss.compute().item()}
        results["perplexity"] = self._perplexity.compute().item()
        if math.isfinite(bits := self._bits_per_byte.compute().item()):
            results["bits_per_byte"] = bits
        with self._loss.sync_context():
            results["tokens"] = int(self._loss.count)
        return results
