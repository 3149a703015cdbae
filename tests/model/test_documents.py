from functools import partial

import pytest
import torch
from torch._dynamo.utils import counters
from torch.nn.attention import flex_attention

from lilm_lightning.model import Cache, network, sparse_attention
from lilm_lightning.model.convolution import ConvBlock
from lilm_lightning.model.documents import Documents
from lilm_lightning.model.layers import Block
from tests import golden, mixers  # noqa: F401 - registers their kinds
from tests.documents import assert_same, batch, build, check_sparse_dropout, with_gradients


class Summed(torch.nn.Module):
    def forward(self, x):
        return x.cumsum(1) / 100


class OtherMix(ConvBlock, kind="other_mix"):
    def mix(self, x, rotation):
        return super().mix(x.cumsum(1) / 10, rotation)


class OtherNetwork(ConvBlock, kind="other_network"):
    def __init__(self, config):
        super().__init__(config)
        self.mlp = Summed()


class OtherForward(Block, kind="other_forward"):
    def forward(self, x, *_):
        return x.cumsum(1)


@pytest.fixture
def flex_on_cpu(monkeypatch):
    """CUDA's path, on torch's own slow statement of what the kernel computes."""
    monkeypatch.setattr(network, "has_kernel", lambda *_: True)
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)
    compiled = torch.compile(sparse_attention._attend, backend="aot_eager")
    monkeypatch.setattr(sparse_attention, "_compiled_attend", lambda: compiled)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"conv_gating": True, "conv_bias": False, "qk_norm": True, "head_width": 6},
        {"activation_checkpointing": True, "use_native_gqa": False, "kernel_size": 9},
        {"layer_types": ["decayed", "attention"], "activation_checkpointing": True},
        {"layer_types": ["other_mix", "other_network"]},
    ],
    ids=str,
)
def test_packed_documents_come_out_as_they_do_alone(options):
    model, (ids, labels) = build(**options), batch(0)
    alone = with_gradients(model, ids, labels, packed=False)
    assert_same(with_gradients(model, ids, labels), alone)
    assert golden.error(model(ids), alone[0]) > 0.01


def test_blocks_that_no_row_needs_are_skipped_without_effect():
    model, ids = build(), batch(0, 500)[0][:2]
    labels = torch.stack((torch.arange(500) // 128, torch.arange(500) // 70))
    assert_same(*(with_gradients(model, ids, labels, packed) for packed in (True, False)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_with_dropout_no_gradient_reaches_another_document(dtype):
    model = build(attn_dropout_p=0.3, resid_dropout_p=0.1, activation_checkpointing=True)
    ids, labels, embedded = batch(0, 150)[0], (torch.arange(150) // 70).expand(3, -1), []
    model.embedding.register_forward_hook(lambda _, __, out: embedded.append(out))
    with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
        logits = model(ids, documents=labels)
    (gradient,) = torch.autograd.grad(logits[1, 70:140].sum(), embedded)
    assert logits.dtype == dtype
    assert gradient.any(-1).nonzero().tolist() == [[1, column] for column in range(70, 140)]


def test_a_subclass_decodes_with_its_own_mix():
    model = build(layer_types=["other_mix"]).eval()
    torch.testing.assert_close(model(golden.INPUTS, cache=Cache()), model(golden.INPUTS))


def test_what_cannot_be_kept_apart_is_refused():
    ids, labels = batch(0, 8)
    with pytest.raises(ValueError, match="OtherForward has a forward of its own"):
        build(layer_types=["other_forward"])(ids, documents=labels)
    with pytest.raises(ValueError, match="cache"):
        build()(ids, documents=labels, cache=Cache())
    with pytest.raises(ValueError, match="shape"):
        build()(ids, documents=labels[:1])


def test_earlier_stops_at_the_start_of_a_document():
    documents, ids = Documents(torch.tensor([[7, 7, 7, 2, 2, 7]])), torch.arange(1, 7)[None]
    assert documents.earlier(ids, 1).tolist() == [[0, 1, 2, 0, 4, 0]]
    assert not documents.earlier(ids[..., None], 9).any()


def graphs_after_each_batch(model, length):
    torch.compiler.reset()
    counters.clear()
    for layer in model.layers:
        layer.compile(backend="aot_eager", dynamic=False)
    graphs = []
    for seed in range(3):
        with_gradients(model, *batch(seed, length))
        graphs.append(counters["stats"]["unique_graphs"])
    return graphs


def test_compiled_layers_have_one_graph_wherever_the_boundaries_fall():
    assert graphs_after_each_batch(build(attn_dropout_p=0.1), 40) == [2, 2, 2]
    assert not counters["graph_break"]


def test_a_compiled_mixer_that_knows_no_documents_is_right_and_not_recompiled():
    model = build(layer_types=["decayed"], n_layer=1)
    alone = with_gradients(model, *batch(5, 40), packed=False)
    assert len(set(graphs_after_each_batch(model, 40))) == 1
    assert_same(with_gradients(model, *batch(5, 40)), alone)


@pytest.mark.parametrize("length", [5, 128, 600])
def test_the_block_mask_lists_just_the_blocks_that_torch_finds(length):
    labels = torch.cat((batch(1, length)[1], torch.arange(length)[None] // 256))
    visible, ours = (packed := Documents(labels)).visible(), sparse_attention.block_mask
    theirs = partial(flex_attention.create_block_mask, lambda b, h, q, k: visible[b, q, k])
    masks = ours(packed.starts), theirs(len(labels), None, length, length, "cpu")
    for name in ("kv", "full_kv", "q", "full_q"):
        for part in ("num_blocks", "indices"):
            torch.testing.assert_close(*(getattr(mask, f"{name}_{part}") for mask in masks))


def test_the_sparse_path_is_right_in_one_graph(flex_on_cpu):
    model = build(n_layer=1, n_conv_layers=0)
    alone = with_gradients(model, *batch(5, 140), packed=False)
    assert graphs_after_each_batch(model, 140) == [1, 1, 1]
    assert not counters["graph_break"]
    assert_same(with_gradients(model, *batch(5, 140)), alone)


def test_the_sparse_path_drops_attention_weights(flex_on_cpu):
    check_sparse_dropout("cpu")


def test_other_devices_get_the_same_from_a_full_mask(monkeypatch):
    model = build()
    expected = with_gradients(model, *batch(0, 40))
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    assert_same(with_gradients(model, *batch(0, 40)), expected)
