"""The memory of a forward and backward pass, found by running the real code on fake tensors."""

import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lilm_lightning.model import LilmConfig, LilmModel
from lilm_lightning.training.loss import CPU_CHUNK_LOGITS, summed_loss


class _Tally(TorchDispatchMode):
    """Counts the bytes of the tensors that are made while it is on, for as long as they live."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.live = self.peak = 0
        self._counted: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = [x.untyped_storage() for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        result = func(*args, **(kwargs or {}))
        for made in (x.untyped_storage() for x in tree_leaves(result) if isinstance(x, Tensor)):
            if made not in self._counted and not any(made is storage for storage in given):
                self._counted.add(made)
                self._add(made.nbytes())
                weakref.finalize(made, self._add, -made.nbytes())
        return result

    def _add(self, size: int) -> None:
        self.live += size
        self.peak = max(self.peak, self.live)


def pass_bytes(
    config: LilmConfig, shape: tuple[int, int], precision: str, *, is_cpu: bool, compiles: bool
) -> int:
    """The peak, beyond weights and gradients, for a micro-batch of (rows, length).

    One layer of each kind stands for the others, so depth costs no time.
    """
    counts = Counter(config.layer_kinds)
    sample = replace(config, n_layer=len(counts), layer_types=list(counts))
    if not is_cpu:
        sample.attn_dropout_p = 0  # A GPU's attention kernel keeps no mask.
    with torch.device("meta"):
        model = LilmModel(sample)
    tally, kept = _Tally(), dict[str, int]()
    with FakeTensorMode():
        _give_fake_weights(model, torch.float32 if weight_bytes(precision) == 4 else torch.bfloat16)
        for index, kind in enumerate(counts):
            if compiles:
                model.layers[index] = _Partitioned(model.layers[index])
            layer = model.layers[index]
            layer.forward = partial(_noting_growth, layer.forward, tally, kept, kind)
        tokens = torch.zeros(shape, dtype=torch.int64)

        # The loss takes a chunk at a time, so two chunks stand for all.
        scored = 2 * max(CPU_CHUNK_LOGITS // config.vocab_size, 1)

        def loss_of(hidden: Tensor, head: Tensor) -> Tensor:
            return summed_loss(hidden.flatten(0, 1)[:scored], head, tokens.flatten()[:scored])

        def train() -> None:
            with torch.autocast("cpu", torch.bfloat16, enabled="mixed" in precision):
                loss = model(tokens, loss_of)
            loss.backward()

        if compiles:
            train()  # Tracing makes tensors of its own.
            kept.clear()
        with tally:
            train()
    return tally.peak + sum(kept[kind] * (count - 1) for kind, count in counts.items())


def weight_bytes(precision: str) -> int:
    return 2 if "16" in precision and "true" in precision else 4


def _give_fake_weights(model: nn.Module, dtype: torch.dtype) -> None:
    for module in model.modules():
        for name, old in module.named_parameters(recurse=False):
            weight = nn.Parameter(torch.empty(old.shape, dtype=dtype))
            weight.grad = torch.empty_like(weight)
            setattr(module, name, weight)
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.empty(buffer.shape, dtype=buffer.dtype))


def _noting_growth(
    forward: Callable[..., Tensor], tally: _Tally, kept: dict[str, int], kind: str, *inputs: Any
) -> Tensor:
    before = tally.live
    output = forward(*inputs)
    kept.setdefault(kind, tally.live - before)  # A recomputation comes later, and keeps nothing.
    return output


class _Partitioned(nn.Module):
    """Keeps for the backward pass what torch.compile would keep, without making any kernel."""

    def __init__(self, layer: nn.Module) -> None:
        from torch._dynamo.backends.debugging import boxed_nop
        from torch._functorch.aot_autograd import aot_function
        from torch._functorch.partitioners import min_cut_rematerialization_partition
        from torch._inductor.decomposition import select_decomp_table

        super().__init__()
        self.layer = layer
        self._traced = aot_function(
            lambda weights, inputs: torch.func.functional_call(layer, weights, inputs),
            fw_compiler=cast(Any, boxed_nop),
            partition_fn=min_cut_rematerialization_partition,
            decompositions=select_decomp_table(),
        )

    def forward(self, *inputs: Any) -> Any:
        return self._traced(dict(self.layer.named_parameters()), inputs)
