"""The Triton kernels: in the interpreter, or on the GPU under `make test-cuda`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from lilm_lightning.data import IGNORE_INDEX
from tests import documents, golden

pytest.importorskip("triton")
from lilm_lightning.objectives.loss_kernel import loss_and_gradient
from lilm_lightning.speedups.conv_kernel import use_conv_kernel
from lilm_lightning.speedups.gate_kernel import use_gate_kernel

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
H100_SHARED_BYTES = 232_448


def with_gradients(run, x, module):
    out = run(x.requires_grad_())
    direction = torch.linspace(-1, 2, out.numel()).sin().view_as(out).to(out)
    weights = [p for name, p in module.named_parameters() if "norm" not in name]
    found = torch.autograd.grad(out, [x, *weights], direction, allow_unused=True)
    return [tensor.double() for tensor in (out, *found) if tensor is not None]


@pytest.mark.parametrize(
    ("length", "options", "is_packed"),
    [
        (1, {}, False),
        (65, {"n_embd": 264, "head_width": 8}, False),
        (43, {"kernel_size": 2, "conv_bias": False}, True),
        (66, {}, True),
    ],
)
def test_the_conv_kernel_stops_at_rows_and_documents_but_not_at_its_own_tiles(
    length, options, is_packed
):
    model = documents.build(**options).to(DEVICE)
    block, x = model.blocks[0], torch.randn(3, length, model.config.n_embd, device=DEVICE)
    packed = documents.Documents(documents.batch(0, length)[1].to(DEVICE))

    def mix(x):
        return block.mix_documents(x, None, packed) if is_packed else block.mix(x, None)

    expected = with_gradients(mix, x, block)
    use_conv_kernel(model)
    found = with_gradients(mix, x, block)
    documents.assert_same(found, expected)
    assert length == 1 or not torch.equal(found[0], expected[0])


@pytest.mark.parametrize(("tokens", "width", "channels"), [(1, 32, 40), (300, 72, 136)])
def test_the_gate_kernel_takes_sizes_that_end_inside_a_tile(tokens, width, channels):
    model = documents.build(n_embd=width, intermediate_size=channels, head_width=8).to(DEVICE)
    mlp, x = model.blocks[0].mlp, torch.randn(1, tokens, width, device=DEVICE).half()
    expected = with_gradients(mlp, x.float(), mlp)
    use_gate_kernel(model)
    documents.assert_same(with_gradients(mlp, x, mlp), expected, 2e-3)


def test_the_loss_kernel_gives_the_cross_entropy_and_its_gradient():
    torch.manual_seed(0)
    logits = torch.randn(3, 20_000, device=DEVICE, requires_grad=True)
    targets = torch.tensor([0, 19_999, IGNORE_INDEX], device=DEVICE)
    expected = F.cross_entropy(logits, targets, reduction="none")
    expected.sum().backward()
    losses, gradient = loss_and_gradient(logits.detach().clone(), targets)
    assert golden.error(losses[:, 0], expected) < 1e-5
    assert golden.error(gradient, logits.grad) < 1e-5


def test_every_kernel_compiles_for_an_h100_and_fits_it():
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(Path.cwd())}
    command = [sys.executable, Path(__file__).with_name("for_hopper.py")]
    kernels = json.loads(subprocess.check_output(command, env=environment))
    assert len(kernels) == 5
    for name, needs in kernels.items():
        assert needs["shared_bytes"] <= H100_SHARED_BYTES and not needs["spilled_bytes"], name
        assert needs["uses_wgmma"] == name.startswith("gate"), name
        assert needs["loads_ahead"] or name.startswith("loss"), name
