"""Rows that pack several documents, which must not see one another."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class Documents:
    """Where the documents of a batch begin. A plain class, which FSDP hands on as it is.

    Args:
        labels: (B, T) integers. Each run of equal values in a row is one document.

    Attributes:
        is_first: (B, T), True for the first token of a document.
        starts: (B, T), the column at which each token's document begins.
        positions: (B, T), each token's place in its document, from 0.
        block_mask: For flex_attention, where the model uses that.
    """

    def __init__(self, labels: Tensor) -> None:
        columns = torch.arange(labels.size(1), device=labels.device)
        self.is_first = F.pad(labels[:, 1:] != labels[:, :-1], (1, 0), value=True)
        self.starts = (columns * self.is_first).cummax(1).values
        self.positions = columns - self.starts
        self.block_mask: Any = None
        self._batches: tuple[list[Tensor], Tensor] | None = None

    def visible(self) -> Tensor:
        """(B, T, T): whether the token of each row may see the token of each column."""
        columns = torch.arange(self.starts.size(1), device=self.starts.device)
        return (self.starts[..., None] <= columns) & (columns <= columns[:, None])

    def earlier(self, x: Tensor, by: int) -> Tensor:
        """For each token of (B, T, ...), the one `by` places before it in its document, or 0."""
        if not by:
            return x
        shifted = F.pad(x, (0, 0) * (x.ndim - 2) + (by, 0))[:, : x.size(1)]
        is_inside = (self.positions >= by).view(*x.shape[:2], *[1] * (x.ndim - 2))
        return torch.where(is_inside, shifted, 0)

    def apart(self, causal: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Apply a causal map of inputs of (B, T, C) to each document in a row of its own."""
        if self._batches is None:
            self._batches = self._in_batches()
        batches, back = self._batches
        flat = [x.flatten(0, 1) for x in inputs]
        # Not by indexing, whose gradient adds in any order on the CPU.
        outputs = [causal(*(F.embedding(rows, x) for x in flat)).flatten(0, 1) for rows in batches]
        return F.embedding(back, torch.cat(outputs))

    def _in_batches(self) -> tuple[list[Tensor], Tensor]:
        """The tokens that make up each batch, and where each token is among the outputs.

        Documents within a factor of two in length share a batch. The shorter ones repeat their
        last token, which no real token can see.
        """
        total, device = self.starts.numel(), self.starts.device
        firsts = self.is_first.flatten().nonzero()[:, 0].tolist()
        spans = defaultdict(list)
        for first, end in zip(firsts, [*firsts[1:], total], strict=True):
            spans[(end - first).bit_length()].append((first, end - first))
        batches, back, done = [], torch.empty(total, dtype=torch.long, device="cpu"), 0
        for alike in spans.values():
            starts, lengths = torch.tensor(alike, device="cpu").T[..., None]
            columns = torch.arange(int(lengths.max()), device="cpu")
            rows, is_real = starts + columns.minimum(lengths - 1), columns < lengths
            back[rows[is_real]] = done + is_real.flatten().nonzero()[:, 0]
            batches.append(rows.to(device))
            done += rows.numel()
        return batches, back.view_as(self.starts).to(device)
