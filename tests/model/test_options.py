from dataclasses import asdict, replace

import pytest
import torch
import torch.nn.functional as F

from lilm_lightning import LilmModel
from lilm_lightning.checkpoints.compatibility import require_same_architecture
from lilm_lightning.errors import UserError
from lilm_lightning.model import Cache
from lilm_lightning.model.layers import Block, BranchOutput
from tests import golden

EVERY_OPTION = {
    "layer_types": ["attention", "conv"],
    "qk_norm": True,
    "tie_embeddings": True,
    "conv_gating": True,
    "conv_bias": False,
    "head_width": 6,
}


def build(**options):
    torch.manual_seed(0)
    return LilmModel(replace(golden.CONFIG, **options)).eval()


@pytest.mark.parametrize("option", list(EVERY_OPTION))
def test_each_option_is_causal_and_trains_every_weight(option):
    model = build(**{option: EVERY_OPTION[option]})
    logits = model(golden.INPUTS)
    torch.testing.assert_close(model(golden.INPUTS[:, :5]), logits[:, :5])
    F.cross_entropy(logits.mT, golden.TARGETS).backward()
    assert all(parameter.grad.any() for parameter in model.parameters())


def test_a_short_list_of_layer_types_repeats():
    model = build(layer_types=["attention", "conv"], n_layer=6)
    assert [hasattr(layer, "attn") for layer in model.layers] == [True, False] * 3
    assert (model.config.n_conv_layers, model.config.n_attn_layers) == (3, 3)


@pytest.mark.parametrize("types", [[], ["conv"] * 3, ["convolution"]])
def test_impossible_layer_types_are_named(types):
    with pytest.raises(ValueError, match="layer_types"):
        build(layer_types=types)


def test_qk_norm_makes_the_size_of_queries_and_keys_irrelevant():
    model = build(qk_norm=True)
    before = model(golden.INPUTS)
    model.layers[2].attn.q_proj.weight.data *= 30
    model.layers[3].attn.k_proj.weight.data *= 30
    assert golden.error(model(golden.INPUTS), before) < 1e-4


def test_heads_of_their_own_width_decode_and_count_their_flops():
    model, cache = build(head_width=6, n_head=6, conv_bias=False), Cache()
    steps = [model(part, cache=cache) for part in golden.INPUTS.tensor_split([4, 5, 6], dim=1)]
    torch.testing.assert_close(torch.cat(steps, dim=1), model(golden.INPUTS))
    assert model.flops_per_token(1) - model.flops_per_token(0) == 12 * 2 * 36
    assert not any("bias" in key for key in model.state_dict())


def test_a_head_width_is_the_same_whether_stated_or_worked_out():
    stated = replace(golden.CONFIG, head_width=golden.CONFIG.head_dim)
    require_same_architecture(asdict(golden.CONFIG), stated, "there")
    with pytest.raises(UserError, match="head_width"):
        require_same_architecture(asdict(golden.CONFIG), replace(stated, head_width=2), "there")


def test_every_norm_takes_norm_eps():
    modules = build(norm_eps=1e-3, qk_norm=True).modules()
    assert {norm.eps for norm in modules if isinstance(norm, torch.nn.RMSNorm)} == {1e-3}


def test_a_tied_model_reads_out_with_its_embedding():
    tied, untied = build(tie_embeddings=True), build()
    untied.load_state_dict(tied.state_dict() | {"lm_head.weight": tied.embed_tokens.weight})
    assert "lm_head.weight" not in tied.state_dict()
    assert torch.equal(tied(golden.INPUTS), untied(golden.INPUTS))


def test_the_gated_convolution_is_lfm2s():
    from transformers import Lfm2Config
    from transformers.models.lfm2.modeling_lfm2 import Lfm2ShortConv

    block, x = build(conv_gating=True).layers[0], torch.randn(2, 9, 32)
    theirs = Lfm2ShortConv(Lfm2Config(hidden_size=32, conv_L_cache=4, conv_bias=True), 0)
    parts = {"in_proj": block.in_proj, "conv": block.conv1d.conv, "out_proj": block.conv_proj}
    with torch.no_grad():
        for name, ours in parts.items():
            # Large, and with a bias, so that a swapped gate or a stray activation shows.
            theirs.get_submodule(name).weight.copy_(ours.weight.normal_())
            theirs.get_submodule(name).bias.copy_(0 if ours.bias is None else ours.bias.normal_())
    assert golden.error(block.mix(x, None), theirs(x)) < 1e-5


def test_a_new_mixer_is_one_class(monkeypatch):
    monkeypatch.setattr(Block, "kinds", dict(Block.kinds))

    class RunningSum(Block, kind="sum"):
        def __init__(self, config):
            super().__init__(config)
            self.out = BranchOutput(config.n_embd, config.n_embd)

        def mix(self, x, *_):
            return self.out(x.cumsum(1))

    model = build(layer_types=["sum", "attention"])
    assert isinstance(model.layers[2], RunningSum)
    assert model(golden.INPUTS).shape == golden.TENSORS["logits"].shape
