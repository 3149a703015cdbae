"""Counts the bytes that lilm1-200m's compiled layers move in a micro-batch, with each speedup.

It needs no GPU and runs nothing: the tensors are fake. Inductor fuses the graphs as it would for
Triton, and each kernel counts its inputs and outputs once, so no cache is assumed. The count has
the forward pass, the backward pass and the adding up of gradients, but not the embedding or the
head. Products and attention are apart, as their arithmetic hides their traffic.
It uses Inductor's private names, as of torch 2.11 to 2.13.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch._guards import detect_fake_mode
from torch._inductor import compile_fx, config
from torch._inductor.debug import DebugContext
from torch._inductor.graph import GraphLowering
from torch._inductor.scheduler import ExternKernelSchedulerNode
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lilm_lightning import LilmConfig, LilmModel
from lilm_lightning.speedups import Speedups

ALONE = ("bf16_stream", "cast_once", "fused_sums", "conv_kernel", "gate_kernel")
ROWS, LENGTH = 8, 2048
_PRODUCTS = ("mm", "attention", "add_to_total", "gated_products", "gate_gradients")


class Traffic(TorchDispatchMode):
    """Counts each operation that is a kernel of its own, and takes Inductor's word for the rest."""

    def __init__(self) -> None:
        super().__init__()
        self.bytes: Counter[str] = Counter()
        self._is_in_graph = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        name = function.name()
        is_product = any(word in name for word in _PRODUCTS)
        is_free = function.is_view or "embedding" in name or name.startswith("prim::")
        if is_product or name.startswith("lilm::") or not (self._is_in_graph or is_free):
            written = args[0] if "add_to_total" in name else result
            tensors = [x for x in tree_leaves((args, written)) if isinstance(x, torch.Tensor)]
            self.bytes["products" if is_product else "rest"] += sum(x.nbytes for x in tensors)
        return result

    def compile(self, graph: torch.fx.GraphModule, inputs: Any, **options: Any) -> Callable:
        """Stand in for the last stage of Inductor, and stop where it would write the kernels."""
        compile_fx.view_to_reshape(graph)
        fake_mode = detect_fake_mode(inputs)
        with V.set_fake_mode(fake_mode), DebugContext():
            compile_fx.record_original_output_strides(graph)
            compile_fx._recursive_post_grad_passes(graph)
            is_backward = options.get("is_backward", False)
            lowering = GraphLowering(graph, inputs, fake_mode.shape_env, is_backward=is_backward)
            with V.set_graph_handler(lowering):
                lowering.run(*inputs)
                lowering._update_scheduler()
                fused = sum(
                    node.get_read_write_buffers_sizes()
                    for node in lowering.scheduler.nodes
                    if not isinstance(node, ExternKernelSchedulerNode)
                )

        def run(arguments: list[Any]) -> Any:
            self.bytes["rest"] += fused
            self._is_in_graph = True
            outputs = graph(*arguments)
            self._is_in_graph = False
            return outputs

        run._boxed_call = True
        return run


def count(changes: tuple[str, ...], rows: int) -> Counter[str]:
    torch.compiler.reset()
    traffic = Traffic()
    backend = partial(compile_fx.compile_fx, inner_compile=traffic.compile)
    with torch.device("meta"):
        model = LilmModel(LilmConfig(attn_dropout_p=0, resid_dropout_p=0))
    with FakeTensorMode(allow_non_fake_inputs=True):
        for module in model.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                setattr(module, name, torch.nn.Parameter(torch.empty(weight.shape)))
        Speedups(**dict.fromkeys(changes, True)).apply(model)
        for module in (*model.blocks, model.final_norm):
            module.compile(backend=backend, fullgraph=True, dynamic=False)
        ids = torch.zeros(rows, LENGTH, dtype=torch.long)
        for _ in range(2):  # The second is like every later one of its step.
            traffic.bytes.clear()
            model.embed_tokens.weight.grad = None
            with traffic:
                with torch.autocast("cpu"):
                    hidden = model(ids, lambda hidden, head: hidden)
                hidden.backward(hidden.detach())
    return traffic.bytes


def main() -> None:
    variants = {"today": ((), ROWS)} | {name: ((name,), ROWS) for name in ALONE}
    variants |= {"micro-batches of 32": ((), 32), "the first three": (ALONE[:3], ROWS)}
    variants |= {"all five": (ALONE, ROWS), "all five, in micro-batches of 32": (ALONE, 32)}
    print(f"| GB for {ROWS * LENGTH:,} tokens | in products and attention | in the rest |")
    print("| --- | ---: | ---: |")
    for name, (changes, rows) in variants.items():
        moved = count(changes, rows)
        products, rest = (moved[kind] * ROWS / rows / 1e9 for kind in ("products", "rest"))
        print(f"| {name} | {products:.1f} | {rest:.1f} |", flush=True)


if __name__ == "__main__":
    with (
        config.patch(cpu_backend="triton", fx_graph_cache=False),
        patch("lilm_lightning.model.attention.is_faster_in_blocks", lambda *_: False),
    ):
        main()
