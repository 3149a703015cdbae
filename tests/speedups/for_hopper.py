"""Compiles the Triton kernels for an H100 with no GPU, and prints what each one needs, as JSON.

They are called as training calls them, at full size, but only as far as the launch.
"""

import json
import re
import subprocess
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from lilm_lightning.objectives.loss_kernel import loss_and_gradient
from lilm_lightning.speedups import conv_kernel, gate_kernel

TOKENS, WIDTH, CHANNELS = 256, 1024, 2752
found = {}
launch = triton.JITFunction.run


def compile_only(kernel, *arguments, **options):
    built = launch(kernel, *arguments, **options | {"warmup": True})
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(built.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    found[f"{kernel.module.rpartition('.')[2]}.{kernel.__name__}"] = {
        "shared_bytes": built.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "uses_wgmma": "wgmma.mma_async" in built.asm["ptx"],
        "loads_ahead": "cp.async" in built.asm["ptx"],
    }


def empty(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


if __name__ == "__main__":
    triton.JITFunction.run = compile_only
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
        )
    )
    x, places = empty(TOKENS, WIDTH).requires_grad_(), torch.arange(TOKENS)
    conv_kernel.conv_silu(x, torch.empty(5, WIDTH), places).backward(torch.empty_like(x))
    x = x.detach()
    gate, up, _ = gate_kernel.gated_products(x, empty(CHANNELS, WIDTH), empty(CHANNELS, WIDTH))
    gate_kernel.gate_gradients(x, empty(WIDTH, CHANNELS), gate, up)
    loss_and_gradient(empty(TOKENS, 49152), places)
    print(json.dumps(found))
