"""What the layers remember of earlier tokens, and which tokens are padding."""

from collections import defaultdict
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

# These are plain classes because FSDP copies dataclasses, tuples and dicts among its arguments.

_MASK_ALIGNMENT = 16  # CUDA's attention copies a mask of any other width.


class _Buffer:
    """A tensor that grows along `dim` into room that was allocated ahead."""

    def __init__(self, first: Tensor, dim: int, capacity: int) -> None:
        self.dim, self.length = dim % first.ndim, first.size(dim)
        self.storage = self._with_room(first, capacity)

    @property
    def filled(self) -> Tensor:
        return self.storage.narrow(self.dim, 0, self.length)

    def append(self, new: Tensor) -> None:
        count = new.size(self.dim)
        if self.length + count > self.storage.size(self.dim):
            self.storage = self._with_room(self.filled, (self.length + count) * 3 // 2)
        self.storage.narrow(self.dim, self.length, count).copy_(new)
        self.length += count

    def select(self, rows: Tensor, moved: Tensor) -> None:
        """Go on with `rows`, of which only those at the places `moved` are not in place yet."""
        if len(rows) > len(self.storage):
            self.storage = self._with_room(self.filled[rows], self.storage.size(self.dim))
            return
        if len(moved):
            self.filled[moved] = self.filled[rows[moved]]
        self.storage = self.storage[: len(rows)]

    def _with_room(self, content: Tensor, capacity: int) -> Tensor:
        shape = list(content.shape)
        shape[self.dim] = max(capacity, self.length)
        storage = content.new_empty(shape)
        storage.narrow(self.dim, 0, self.length).copy_(content)
        return storage


class LayerCache:
    """One layer's view of a cache, for one forward pass.

    Attributes:
        real: (B, earlier + new tokens), False for padding. None if there is no padding.
        has_new_padding: Whether any of the new tokens may be padding.
    """

    def __init__(self, kept: dict[str, Tensor | _Buffer] | None, cache: "Cache") -> None:
        self._kept, self._capacity = kept, cache.capacity
        self.real, self.has_new_padding = cache.real, cache.has_new_padding

    def recall(self, name: str) -> Tensor | None:
        found = None if self._kept is None else self._kept.get(name)
        return found.filled if isinstance(found, _Buffer) else found

    def keep(self, name: str, tensor: Tensor) -> None:
        """Remember a tensor. Unless its first dimension is the batch, rows are decoded singly."""
        if self._kept is not None:
            self._kept[name] = tensor

    def extend(self, name: str, new: Tensor, dim: int) -> Tensor:
        """Remember `new` after what came before along `dim`, and give a view of the whole."""
        if self._kept is None:
            return new
        found = self._kept.get(name)
        # Writing in place would spoil what autograd has saved.
        can_write = not torch.is_grad_enabled()
        if isinstance(found, _Buffer) and can_write:
            found.append(new)
            return found.filled
        earlier = self.recall(name)
        whole = new if earlier is None else torch.cat((earlier, new), dim)
        has_room = can_write and self._capacity > 0
        self._kept[name] = _Buffer(whole, dim, self._capacity) if has_room else whole
        return whole


class Cache:
    """The state of decoding. Each call of the model that is given it continues the one before.

    Args:
        keeps: False for a single call that has only padding to deal with.
        capacity: How many tokens to allocate room for. It grows beyond that if it must.
            With 0 there is no room, and each call copies what came before.
    """

    def __init__(self, keeps: bool = True, capacity: int = 0) -> None:
        self.length, self.capacity = 0, capacity
        self.layers: defaultdict[int, dict[str, Tensor | _Buffer]] = defaultdict(dict)
        self.real: Tensor | None = None
        self.has_new_padding = False
        self._keeps = keeps

    def advance(self, input_ids: Tensor, mask: Tensor | None) -> Tensor:
        """Count the new tokens in, and give their positions. Padding takes up no position."""
        start, self.length = self.length, self.length + input_ids.size(1)
        self.has_new_padding = mask is not None
        if mask is None and self.real is None:
            return torch.arange(start, self.length, device=input_ids.device)
        new = torch.ones_like(input_ids, dtype=torch.bool) if mask is None else mask.bool()
        earlier = new.new_ones(len(new), start) if self.real is None else self.real
        self.real = torch.cat((earlier, new), dim=1)
        return self.real.cumsum(1)[:, start:] - 1

    def for_layer(self, layer: int) -> LayerCache:
        return LayerCache(self.layers[layer] if self._keeps else None, self)

    def select(self, rows: Tensor) -> None:
        """Go on with these rows of the batch, in this order. Only those that move are copied."""
        if self.real is not None:
            self.real = self.real[rows]
        (moved,) = (rows != torch.arange(len(rows), device=rows.device)).nonzero(as_tuple=True)
        for kept in self.layers.values():
            for name, found in kept.items():
                if isinstance(found, _Buffer):
                    found.select(rows, moved)
                else:
                    kept[name] = found[rows]


class StaticCache(Cache):
    """A cache for one token at a time, whose tensors keep their shapes and their addresses.

    All that changes from step to step is on the device, so a CUDA graph can replay a step. `extend`
    gives the whole room, and `real` is False where that is still empty. Only the built-in layers
    expect this.
    """

    real: Tensor

    def __init__(self, cache: Cache, rows: int, device: torch.device) -> None:
        """Take over what `cache` holds, with room for its `capacity`."""
        super().__init__(capacity=-(-cache.capacity // _MASK_ALIGNMENT) * _MASK_ALIGNMENT)
        self.column = torch.tensor([cache.length - 1], device=device)
        no_padding = torch.ones(rows, cache.length, dtype=torch.bool, device=device)
        room = self.capacity - cache.length
        self.real = F.pad(no_padding if cache.real is None else cache.real, (0, room))
        for index, kept in cache.layers.items():
            while kept:
                name, found = kept.popitem()
                if isinstance(found, _Buffer):
                    # With zeros, since a mask does not hide a NaN.
                    later_dims = (0, 0) * (found.storage.ndim - 1 - found.dim)
                    self.layers[index][name] = F.pad(found.filled, (*later_dims, 0, room))
                else:
                    self.layers[index][name] = found.clone()

    def advance(self, input_ids: Tensor, mask: Tensor | None) -> Tensor:
        self.column += 1
        self.real.index_fill_(1, self.column, True)
        return self.real.sum(1, keepdim=True) - 1

    def for_layer(self, layer: int) -> LayerCache:
        return _StaticLayerCache(self.layers[layer], self)


class _StaticLayerCache(LayerCache):
    def __init__(self, kept: dict[str, Tensor | _Buffer], cache: StaticCache) -> None:
        super().__init__(kept, cache)
        self._column = cache.column

    def keep(self, name: str, tensor: Tensor) -> None:
        self._whole(name).copy_(tensor)

    def extend(self, name: str, new: Tensor, dim: int) -> Tensor:
        return self._whole(name).index_copy_(dim, self._column, new)

    def _whole(self, name: str) -> Tensor:
        whole = self.recall(name)
        assert whole is not None
        return whole


def in_order(mix: Callable[..., Tensor], *inputs: Tensor, later: Tensor) -> Tensor:
    """Mix inputs of (B, T, C) as if the tokens marked in (B, T) `later` came after the others."""
    order = later.argsort(dim=1, stable=True)[..., None]
    mixed = mix(*(x.take_along_dim(order, dim=1) for x in inputs))
    return mixed.take_along_dim(order.argsort(dim=1), dim=1)
