from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from lilm_lightning.model import Cache, LilmModel
from lilm_lightning.model.layers import Block, BranchOutput, project
from lilm_lightning.model.rope import rotate
from tests import golden

ARCHITECTURES = {
    "reference": {},
    "interleaved": {"layer_types": ["attention", "conv"]},
    "qk_norm": {"qk_norm": True},
    "tied": {"tie_embeddings": True},
    "gated": {"conv_gating": True},
    "no attention": {"layer_types": ["conv"], "n_embd": 30},
    "no convolution": {"layer_types": ["attention"]},
    "lookups": {"bigram_rows": 13, "match_length": 3},
    "kernel of 1": {"kernel_size": 1},
    "kernel of 7": {"kernel_size": 7},
    "copied keys": {"use_native_gqa": False},
    "one key head": {"kv_heads": 1},
    "a mixer without a cache": {"layer_types": ["sum", "attention"]},
}
TOKENS = torch.randint(
    golden.CONFIG.vocab_size, (3, 12), generator=torch.Generator().manual_seed(0)
)
MASKS = {
    "left": ["111111111111", "000000000011", "000001111111"],
    "right": ["111111111111", "110000000000", "111111100000"],
    "holes": ["101101001111", "010000000101", "111110011011"],
}


@pytest.fixture(params=ARCHITECTURES)
def model(request, monkeypatch):
    monkeypatch.setattr(Block, "kinds", dict(Block.kinds))

    class RunningSum(Block, kind="sum"):
        def __init__(self, config):
            super().__init__(config)
            self.head_dim = config.head_dim
            self.out = BranchOutput(config.n_embd, config.n_embd)

        def mix(self, x, rotation):
            turned = rotate(x.unflatten(-1, (-1, self.head_dim)), rotation).flatten(2)
            return self.out(turned.cumsum(1).tanh())

    torch.manual_seed(0)
    built = LilmModel(replace(golden.CONFIG, **ARCHITECTURES[request.param])).eval()
    # The initial weights are so small that a fault in a mixer would hardly reach the logits.
    for parameter in built.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return built


def in_pieces(model, sizes, mask=None):
    cache = Cache(capacity=4)  # which it outgrows
    masks = [None] * len(sizes) if mask is None else mask.split(sizes, dim=1)
    pieces = zip(TOKENS.split(sizes, dim=1), masks, strict=True)
    return torch.cat([model(ids, cache=cache, mask=real) for ids, real in pieces], dim=1)


def mask_of(name):
    return torch.tensor([[mark == "1" for mark in row] for row in MASKS[name]])


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@torch.no_grad()
def test_cached_logits_match_a_full_pass(model):
    for sizes in ([1] * 12, [2] + [1] * 10, [9, 1, 1, 1], [3, 2, 1, 6]):
        assert_close(in_pieces(model, sizes), model(TOKENS))


@torch.no_grad()
def test_padding_changes_nothing(model):
    for mask in map(mask_of, MASKS):
        alone = torch.cat(
            [model(ids[real][None])[0] for ids, real in zip(TOKENS, mask, strict=True)]
        )
        assert_close(model(TOKENS, mask=mask)[mask], alone)
        for sizes in ([1] * 12, [11, 1], [3, 2, 1, 6]):
            logits = in_pieces(model, sizes, mask)
            assert logits.isfinite().all()
            assert_close(logits[mask], alone)


@pytest.mark.parametrize(("capacity", "rows"), [(0, [2, 0]), (12, [2, 2, 1, 0]), (12, [1, 0])])
@torch.no_grad()
def test_rows_can_be_reordered_and_repeated(model, capacity, rows):
    cache, mask, rows = Cache(capacity=capacity), mask_of("left"), torch.tensor(rows)
    model(TOKENS[:, :11], cache=cache, mask=mask[:, :11])
    cache.select(rows)
    assert_close(model(TOKENS[rows, 11:], cache=cache), model(TOKENS, mask=mask)[rows, 11:])


def test_the_cache_holds_only_what_each_layer_needs():
    config, cache = golden.CONFIG, Cache()
    golden.model()(TOKENS, cache=cache)
    shapes = [{name: kept.shape for name, kept in layer.items()} for layer in cache.layers.values()]
    heads = (3, config.kv_heads, 12, config.head_dim)
    assert shapes[0] == {"inputs": (3, config.kernel_size - 1, config.n_embd)}
    assert shapes[-1] == {"keys": heads, "values": heads}


def test_a_full_cache_refuses_more_and_stays_as_it_was():
    model, cache = golden.model(max_seq_len=13), Cache()
    model(TOKENS, cache=cache)
    with pytest.raises(ValueError, match="14 tokens are more than max_seq_len"):
        model(TOKENS[:, :2], cache=cache)
    assert cache.length == 12


@pytest.mark.parametrize("recompute", [False, True])
def test_a_padded_batch_has_the_gradients_of_the_plain_one(recompute):
    off = {"attn_dropout_p": 0, "resid_dropout_p": 0}
    model = golden.model(activation_checkpointing=recompute, **off).train()
    mask = F.pad(torch.ones_like(golden.INPUTS), (2, 0))
    logits = model(F.pad(golden.INPUTS, (2, 0)), mask=mask)[:, 2:]
    F.cross_entropy(logits.mT, golden.TARGETS).backward()
    golden.assert_gradients_match(model)


@pytest.mark.parametrize("rows", [512, 515])
@torch.no_grad()
def test_one_token_is_projected_alike_on_several_threads(rows):
    x, weight = torch.randn(1, 1, 256), torch.randn(rows, 256)
    torch.set_num_threads(2)
    try:
        assert_close(project(x, weight), F.linear(x, weight))
    finally:
        torch.set_num_threads(1)
