"""Times both CPU attention kernels, forward and backward, and says which one training takes."""

import time
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from lilm_lightning import hardware
from lilm_lightning.model.cpu_attention import attend_in_blocks, is_faster_in_blocks

# Rows, length, query heads, key heads and their width: the full-size model and the quickstart.
SHAPES = [(1, 2048, 16, 4, 64), (8, 256, 4, 2, 32)]


def torchs(q: Tensor, k: Tensor, v: Tensor, p: float) -> Tensor:
    heads = (tensor.transpose(1, 2) for tensor in (q, k, v))
    return F.scaled_dot_product_attention(*heads, dropout_p=p, is_causal=True, enable_gqa=True)


def seconds(attend: Callable[[], Tensor]) -> float:
    times = []
    for _ in range(5):
        started = time.perf_counter()
        attend().sum().backward()
        times.append(time.perf_counter() - started)
    return min(times)


def main() -> None:
    hardware.keep_freed_memory()
    has_bf16 = hardware.default_precision("cpu") == "bf16-mixed"
    print(hardware.device_name(torch.device("cpu")))
    print(
        "\n| shape | type | dropout | torch's, s | in blocks, s | chosen |\n" + "| --- " * 6 + "|"
    )
    for rows, length, heads, kv_heads, width in SHAPES:
        for dtype in [torch.float32, *[torch.bfloat16] * has_bf16]:
            q, k, v = (
                torch.randn(rows, length, count, width, dtype=dtype, requires_grad=True)
                for count in (heads, kv_heads, kv_heads)
            )
            for p in 0.0, 0.1:
                times = [seconds(partial(each, q, k, v, p)) for each in (torchs, attend_in_blocks)]
                chosen = "in blocks" if is_faster_in_blocks(q, p) else "torch's"
                cells = [f"{rows} x {length} x {heads}", dtype, p, *(f"{t:.4f}" for t in times)]
                print(f"| {' | '.join(map(str, cells))} | {chosen} |")


if __name__ == "__main__":
    main()
