"""What the layers remember of earlier tokens, and which tokens are padding."""

from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

# These are plain classes because FSDP copies dataclasses, tuples and dicts among its arguments.


class LayerCache:
    """One layer's view of a cache, for one forward pass.

    Attributes:
        real: (B, earlier + new tokens), False for padding. None if there is no padding.
    """

    def __init__(self, kept: dict[str, Tensor] | None, real: Tensor | None) -> None:
        self._kept = kept
        self.real = real

    def recall(self, name: str) -> Tensor | None:
        return None if self._kept is None else self._kept.get(name)

    def keep(self, name: str, tensor: Tensor) -> None:
        """Remember a tensor whose first dimension is the batch."""
        if self._kept is not None:
            self._kept[name] = tensor

    def extend(self, name: str, new: Tensor, dim: int) -> Tensor:
        """Remember `new` after what came before along `dim`, and give the whole."""
        earlier = self.recall(name)
        whole = new if earlier is None else torch.cat((earlier, new), dim)
        self.keep(name, whole)
        return whole


class Cache:
    """The state of decoding. Each call of the model that is given it continues the one before.

    Args:
        keeps: False for a single call that has only padding to deal with.
    """

    def __init__(self, keeps: bool = True) -> None:
        self.length = 0
        self.layers: defaultdict[int, dict[str, Tensor]] = defaultdict(dict)
        self._keeps = keeps
        self._real: Tensor | None = None

    def advance(self, input_ids: Tensor, mask: Tensor | None) -> Tensor:
        """Count the new tokens in, and give their positions. Padding takes up no position."""
        start, self.length = self.length, self.length + input_ids.size(1)
        if mask is None and self._real is None:
            return torch.arange(start, self.length, device=input_ids.device)
        new = torch.ones_like(input_ids, dtype=torch.bool) if mask is None else mask.bool()
        earlier = new.new_ones(len(new), start) if self._real is None else self._real
        self._real = torch.cat((earlier, new), dim=1)
        return self._real.cumsum(1)[:, start:] - 1

    def for_layer(self, layer: int) -> LayerCache:
        return LayerCache(self.layers[layer] if self._keeps else None, self._real)

    def select(self, rows: Tensor) -> None:
        """Go on with these rows of the batch, in this order."""
        if self._real is not None:
            self._real = self._real[rows]
        for kept in self.layers.values():
            kept.update({name: tensor[rows] for name, tensor in kept.items()})


def in_order(mix: Callable[..., Tensor], *inputs: Tensor, later: Tensor) -> Tensor:
    """Mix inputs of (B, T, C) as if the tokens marked in (B, T) `later` came after the others."""
    order = later.argsort(dim=1, stable=True)[..., None]
    mixed = mix(*(x.take_along_dim(order, dim=1) for x in inputs))
    return mixed.take_along_dim(order.argsort(dim=1), dim=1)
