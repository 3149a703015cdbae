"""Products through oneDNN, on any CPU that has it and at any size."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from lilm_lightning.model import cpu_products
from lilm_lightning.model.layers import project
from lilm_lightning.objectives import chunked_loss


@pytest.fixture(autouse=True)
def always_onednn(monkeypatch):
    if not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    monkeypatch.setattr(cpu_products, "_PREFERS_ONEDNN", True)
    monkeypatch.setattr(cpu_products, "_FEWEST_MULTIPLICATIONS", 1)
    torch.manual_seed(0)


def with_gradients(function, *inputs):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    out = function(*inputs)
    return out, *torch.autograd.grad(out.square().sum(), inputs)


def operators_of(function, *inputs):
    with torch.profiler.profile() as profile:
        with_gradients(function, *inputs)
    return [event.name for event in profile.events()]


@pytest.mark.parametrize("shape", [(24,), (5, 24), (2, 5, 24)])
@pytest.mark.parametrize("layout", ["plain", "transposed", "with gaps"])
def test_a_product_and_its_gradients_are_torchs(shape, layout):
    x, table = torch.randn(shape) / 5, torch.randn(24, 48) / 5
    weight = {"plain": table.view(48, 24), "transposed": table.T, "with gaps": table[:, ::2]}[
        layout
    ]
    assert_close(with_gradients(project, x, weight), with_gradients(F.linear, x, weight))
    with torch.no_grad():
        assert_close(project(x, weight), F.linear(x, weight))


def test_it_compiles_to_one_graph_with_three_products_in_onednn():
    x, weight = torch.randn(2, 5, 24) / 5, torch.randn(16, 24) / 5
    compiled = torch.compile(project, fullgraph=True)
    assert_close(with_gradients(compiled, x, weight), with_gradients(F.linear, x, weight))
    assert operators_of(compiled, x, weight).count("mkldnn::_linear_pointwise") == 3


def test_autocast_keeps_its_precision():
    with torch.autocast("cpu", torch.bfloat16):
        assert project(torch.randn(5, 24), torch.randn(16, 24)).dtype == torch.bfloat16


def test_the_flop_counter_sees_the_product():
    with FlopCounterMode(display=False) as counter:
        project(torch.randn(5, 24), torch.randn(16, 24))
    assert counter.get_total_flops() == 2 * 5 * 24 * 16


def test_torchs_other_ways_to_differentiate_work():
    x, tangent, weight = torch.randn(5, 24), torch.randn(5, 24), torch.randn(16, 24)
    gradient = torch.func.grad(lambda x: project(x, weight).sum())(x)
    assert_close(gradient, weight.sum(0).expand_as(x))
    _, derivative = torch.func.jvp(lambda x: project(x, weight), (x,), (tangent,))
    assert_close(derivative, tangent @ weight.T)
    with forward_ad.dual_level():
        out = project(forward_ad.make_dual(x, tangent), weight)
        assert_close(forward_ad.unpack_dual(out).tangent, tangent @ weight.T)


@pytest.mark.parametrize("kind", ["summed_loss", "log_probs"])
def test_a_chunked_loss_is_the_plain_one(kind, monkeypatch):
    monkeypatch.setattr(chunked_loss, "CPU_CHUNK_LOGITS", 8 * 50)
    monkeypatch.setattr(chunked_loss, "_CPU_PRODUCT_ROWS", 16)
    hidden, head, targets = torch.randn(21, 24), torch.randn(50, 24) / 5, torch.randint(50, (21,))

    def chunked(hidden, head):
        out = getattr(chunked_loss, kind)(hidden, head, targets, chunked_loss.LossDetails())
        return (out if kind == "summed_loss" else -out[0].sum()) / len(targets)

    def plain(hidden, head):
        return F.cross_entropy(hidden @ head.T, targets)

    assert_close(with_gradients(chunked, hidden, head), with_gradients(plain, hidden, head))
    assert not {"aten::mm", "aten::addmm_"} & set(operators_of(chunked, hidden, head))
