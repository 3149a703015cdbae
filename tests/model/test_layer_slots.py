"""A user's feed-forward network, and layers that read their index, the ids and the embedding."""

import re
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lilm_lightning.errors import UserError
from lilm_lightning.evaluation import layer_check
from lilm_lightning.model import Cache, LilmModel
from lilm_lightning.model.attention import AttentionBlock
from lilm_lightning.model.layers import Block, BranchOutput, SwiGLU
from tests import documents
from tests.processes import EXACT, REPOSITORY, fit, fit_on
from tests.records import assert_agree, curve, only_run


class Experts(nn.Module):
    """Top-1 routing over stacked weights, with a term that is a plain mean over tokens."""

    roles = {"shared": "no_decay"}  # noqa: RUF012

    def __init__(self, config, count=4):
        super().__init__()
        width = config.n_embd
        self.router = nn.Linear(width, count, bias=False)
        self.up = nn.Parameter(torch.randn(count, 24, width) * 0.3)
        self.bias = nn.Parameter(torch.zeros(count, 1, 24))
        self.shared = nn.Parameter(torch.ones(2, 24))
        self.down = BranchOutput(24, width)

    def forward(self, x):
        scores = self.router(x).flatten(0, 1)
        weight, chosen = scores.softmax(-1).max(-1)
        hidden = scores.new_zeros(len(chosen), 24)
        for expert, matrix in enumerate(self.up):
            rows = (chosen == expert).nonzero()[:, 0]
            found = F.linear(x.flatten(0, 1)[rows], matrix) + self.bias[expert]
            hidden = hidden.index_copy(0, rows, found.type_as(hidden))
        out = self.down(hidden.relu() * weight[:, None] * self.shared.mean(0))
        return out.view(x.shape), {"router": scores.float().square().mean()}


class Sized(SwiGLU):
    def forward(self, x):
        return super().forward(x), {"size": self.w_up(x).square().mean()}


class Peeking(SwiGLU):
    def forward(self, x):
        return super().forward(x.flip(1))


class Shifting(SwiGLU):
    def forward(self, x):
        return super().forward(x + F.pad(x, (0, 0, 1, -1)))


class Unreduced(SwiGLU):
    def forward(self, x):
        return super().forward(x), {"size": x.square().mean(-1)}


class ByIds(Block):
    def __init__(self, config, layer_index):
        super().__init__(config)
        self.place, self.table = layer_index, nn.Embedding(config.vocab_size, config.n_embd)

    def mix(self, x, rotation, tokens):
        return (x * self.table(tokens.ids) + tokens.embedding).cumsum(1) / 8


class PeeksAtIds(ByIds):
    def mix(self, x, rotation, tokens):
        return self.table(tokens.ids.roll(-1, 1)) if self.place == 1 else x


class OwnForward(Block):
    def forward(self, tokens, rotation, cache):
        return tokens * 2


class OwnMlp(AttentionBlock):
    def __init__(self, config, mlp):
        super().__init__(config)
        self.mlp = globals()[mlp](config)


class Looped(AttentionBlock):
    def mix(self, x, rotation):
        return self.attn(x + self.attn(x, rotation), rotation)


class Trivial(AttentionBlock):
    pass


def here(name, **arguments):
    return {"class_path": f"{__name__}.{name}", "init_args": arguments}


@pytest.fixture(autouse=True)
def examples(isolated, monkeypatch):
    """The manual's embedding skip and value embeddings, as skips.py."""
    page = (REPOSITORY / "docs/mixers.md").read_text()
    (code,) = [
        code for code in re.findall(r"```python\n(.*?)```", page, re.S) if "class Skip" in code
    ]
    Path("skips.py").write_text(code)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("skips", None)


MODELS = {
    "examples": {"layer_types": ["skips.SkipConv", "skips.ValueEmbedding"]},
    "ids": {"layer_types": [here("ByIds")], "feed_forward": here("Sized")},
    "experts": {"feed_forward": here("Experts")},
}
each_model = pytest.mark.parametrize("options", MODELS.values(), ids=MODELS)


def loss_and_gradients(model, ids, **inputs):
    with model.collect_terms() as terms:
        loss = model(ids, **inputs).square().mean()
    loss = loss + sum(terms.values())
    return [loss, *torch.autograd.grad(loss, list(model.parameters()))]


@each_model
def test_packed_documents_come_out_as_they_would_alone(options):
    model, (ids, labels) = documents.build(**options), documents.batch(0, 40)
    documents.assert_same(*(documents.with_gradients(model, ids, labels, p) for p in (True, False)))
    layer_check._check_at_length(model.config, 24, torch.device("cpu"), packs=True)


@each_model
def test_decoding_after_padding_matches_a_whole_row(options):
    model, ids = documents.build(**options).eval(), documents.batch(0, 9)[0]
    real, cache = torch.ones_like(ids, dtype=torch.bool), Cache()
    real[0, :3] = False
    pieces = zip(ids.split([5, 1, 3], 1), real.split([5, 1, 3], 1), strict=True)
    found = torch.cat([model(part, cache=cache, mask=mask) for part, mask in pieces], dim=1)
    documents.assert_same([found[0, 3:], found[1:]], [model(ids[:1, 3:])[0], model(ids[1:])])


@pytest.mark.parametrize("packs", [False, True])
@pytest.mark.parametrize("name", ["examples", "ids"])
def test_compiling_and_recomputing_change_no_gradient(name, packs):
    torch.compiler.reset()
    ids, labels = documents.batch(0, 12)
    inputs = {"documents": labels} if packs else {}
    expected = loss_and_gradients(documents.build(**MODELS[name]), ids, **inputs)
    model = documents.build(**MODELS[name], activation_checkpointing=True)
    for block in model.blocks:
        block.compile(backend="aot_eager", fullgraph=not packs)
    documents.assert_same(loss_and_gradients(model, ids, **inputs), expected)


def test_the_examples_use_the_embedding_and_the_ids():
    model, ids = documents.build(**MODELS["examples"]), documents.batch(0, 9)[0]
    model(ids).square().mean().backward()
    skip, values = model.blocks
    assert skip.gains.grad.all() and skip.knows_documents and values.knows_documents
    assert set(values.table.weight.grad.any(1).nonzero()[:, 0].tolist()) == set(
        ids.unique().tolist()
    )


def test_terms_are_summed_over_layers_and_over_passes_with_gradients():
    model, (ids, labels) = documents.build(**MODELS["ids"]), documents.batch(0, 20)
    seen = []
    for block in model.blocks:
        block.mlp.register_forward_hook(lambda _, x, out: seen.append((x[0].shape, out[1]["size"])))
    with model.collect_terms() as terms:
        model(ids)
        model(ids, documents=labels)
        with torch.no_grad():
            model(ids)
    model(ids)
    assert {shape[:2] for shape, _ in seen} == {ids.shape}
    torch.testing.assert_close(terms, {"size": sum(term for _, term in seen[:4])})


def test_a_feed_forward_keeps_its_own_values_and_our_mixers_keep_ours():
    config = replace(documents.CONFIG, feed_forward=here("Experts"), init="scaled")
    model = LilmModel(config)
    layer = model.blocks[0]
    assert layer.mlp.up.std().item() == pytest.approx(0.3, rel=0.1) and layer.mlp.shared.eq(1).all()
    assert not layer.mlp.down.weight.any() and not torch.equal(layer.mlp.up, model.blocks[1].mlp.up)
    assert layer.conv1d.conv.weight.std().item() == pytest.approx(0.5, rel=0.25)
    roles = {weight: role for role, group in model.parameter_roles().items() for weight in group}
    found = [roles[weight] for weight in (layer.mlp.up, layer.mlp.bias, layer.mlp.shared)]
    assert found == ["hidden", "no_decay", "no_decay"]
    assert roles[layer.conv1d.conv.weight] == "other"


def test_each_layer_gets_its_index_and_an_older_forward_gets_nothing_new():
    assert [block.place for block in documents.build(**MODELS["ids"]).blocks] == [0, 1]
    model, ids = documents.build(layer_types=[here("OwnForward")]), documents.batch(0, 5)[0]
    expected = model.head(model.final_norm(4 * model.embedding(ids)))
    torch.testing.assert_close(model(ids), expected)


def test_a_replaced_mlp_that_mixes_tokens_still_keeps_documents_apart():
    model = documents.build(layer_types=[here("OwnMlp", mlp="Shifting")])
    ids, labels = documents.batch(0, 40)
    documents.assert_same(*(documents.with_gradients(model, ids, labels, p) for p in (True, False)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"feed_forward": here("Peeking")}, "feed-forward network .*Peeking is not causal"),
        ({"feed_forward": here("Shifting")}, "must treat each token alone"),
        ({"feed_forward": here("Unreduced")}, "a tensor with no dimension"),
        ({"layer_types": [here("PeeksAtIds")]}, "PeeksAtIds is not causal"),
        ({"layer_types": [here("OwnMlp", mlp="Sized")]}, "Name it in model.config.feed_forward"),
    ],
    ids=["peeks", "mixes", "terms", "ids", "replaced"],
)
def test_the_check_refuses(options, message):
    with pytest.raises(UserError, match=message):
        layer_check._check_at_length(
            replace(documents.CONFIG, **options), 24, torch.device("cpu"), packs=True
        )


@pytest.mark.parametrize(
    ("feed_forward", "message"),
    [
        ("relu", "Give swiglu or the path"),
        ("math.pi", "a subclass of Module"),
        ("nowhere.Mlp", "No module named 'nowhere'"),
        (here("Experts", cuont=2), "Experts do not fit.*'cuont'"),
        (["swiglu"], "feed_forward has .* a class_path and its init_args"),
    ],
    ids=str,
)
def test_a_wrong_feed_forward_is_named(feed_forward, message):
    with pytest.raises(ValueError, match=message):
        documents.build(feed_forward=feed_forward)


@pytest.mark.parametrize("length", [1, 64, 4096])
def test_flops_follow_what_a_layer_does_whatever_it_subclasses(length):
    def flops(kind, **options):
        model = documents.build(n_layer=1, layer_types=[kind], **options)
        return model.flops_per_token(length)

    config, ours = documents.CONFIG, flops("attention")
    swiglu = 6 * 3 * config.n_embd * config.intermediate_size
    attention = ours - swiglu - 6 * config.vocab_size * config.n_embd
    experts = 6 * config.n_embd * (4 + 24 + 24)
    assert flops(here("Trivial")) == ours
    assert flops(here("Looped")) == ours + attention
    assert flops(here("OwnMlp", mlp="Experts")) == ours - swiglu + experts
    assert flops("attention", feed_forward=here("Experts")) == ours - swiglu + experts


def test_head_rows_narrow_the_logits_and_their_flops():
    model, ids = documents.build(), documents.batch(0, 5)[0]
    logits, flops = model(ids), model.flops_per_token(5)
    model.head_rows = model.config.vocab_size - 3
    torch.testing.assert_close(model(ids), logits[..., :-3])
    assert model.flops_per_token(5) == flops - 6 * 3 * model.config.n_embd


@pytest.mark.slow
def test_the_examples_and_experts_train_alike_under_fsdp_in_bf16():
    same = [*EXACT, "--trainer.precision=bf16-mixed", "--trainer.max_steps=3"]
    same += ["--model.config.layer_types=[skips.SkipConv, skips.ValueEmbedding]"]
    same += [f"--model.config.feed_forward={__name__}.Experts", "--model.optimizer=Muon"]
    same += ["--model.config.activation_checkpointing=true", "--trainer.log_every_n_steps=1"]
    fit(*same)
    fit_on("fsdp", 2, *same, "--name=sharded")
    sharded, alone = only_run("sharded"), only_run()
    assert_agree(sharded, alone, 3e-3)
    for key in ("train/router", "train/grad_norm"):
        assert curve(alone, key) and curve(sharded, key) == pytest.approx(curve(alone, key), 0.02)
