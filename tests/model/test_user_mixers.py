import random
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lilm_lightning.model import LilmModel
from lilm_lightning.model.attention import AttentionBlock
from lilm_lightning.model.layers import Block, BranchOutput
from tests import documents, golden
from tests.processes import REPOSITORY


class Own(Block):
    roles = {"matrix": "hidden", "rates": "no_decay"}  # noqa: RUF012

    def __init__(self, config, start=0.0):
        super().__init__(config)
        width = config.n_embd
        self.left_alone, self.scaled = nn.Linear(width, width), nn.Linear(width, width)
        self.out = BranchOutput(width, width)
        self.scaled.weight.data *= 100
        nn.init.constant_(self.out.weight, start)
        self.matrix, self.rates, self.table = (nn.Parameter(torch.eye(width)) for _ in range(3))
        self.gain = nn.Parameter(torch.ones(1, 1, width))

    def mix(self, x, rotation):
        return self.out(x)

    def mixing_flops(self, seq_len):
        return 7 * seq_len


class Tied(Own):
    def __init__(self, config):
        super().__init__(config)
        self.out.weight = self.scaled.weight


class Misnamed(Own):
    roles = {"gains": "other"}  # noqa: RUF012


class OtherAttention(AttentionBlock):
    pass


class Holding(Block):
    def __init__(self, config, what):
        super().__init__(config)
        self.gain, self.out = nn.Parameter(torch.ones(1)), nn.Linear(config.n_embd, config.n_embd)
        self.held = {
            "alias": lambda: [self.gain],
            "unregistered": lambda: {"a": nn.Linear(2, 2)},
            "product": lambda: nn.Parameter(torch.ones(1)) * 0.1,
            "complex": lambda: nn.Parameter(torch.ones(1, dtype=torch.cfloat)),
            "twice": lambda: self.out,
            "children": lambda: (self.out, nn.Tanh()),
            "settings": lambda: [config.max_seq_len, config.attn_dropout_p > 0],
            "draws": lambda: [np.random.rand(), random.random()],
        }[what]()

    def mix(self, x, rotation):
        return self.held[0](x)


def holding(what):
    return {"class_path": f"{__name__}.Holding", "init_args": {"what": what}}


class Uncounted(Block):
    """It says nothing of its FLOPs, and has no Linear."""

    def __init__(self, config, how):
        super().__init__(config)
        self.how, width = how, config.n_embd
        self.heads = nn.Parameter(torch.randn(4, width // 4, width // 4))
        self.lstm = nn.LSTM(width, width, batch_first=True)
        self.filter = nn.Conv1d(width, width, 1, groups=width)

    def mix(self, x, rotation):
        return {
            "heads": lambda: torch.einsum("bthi,hij->bthj", x.unflatten(2, (4, -1)), self.heads),
            "lstm": lambda: self.lstm(x)[0],
            "scores": lambda: F.scaled_dot_product_attention(*[x[None]] * 3, is_causal=True),
            "filter": lambda: self.filter(x.mT).mT,
            "no CPU": lambda: x.cuda(99),
        }[self.how]().reshape(x.shape)


def build(kind, **arguments):
    named = {"class_path": f"{__name__}.{kind}", "init_args": arguments}
    return LilmModel(replace(golden.CONFIG, n_layer=2, layer_types=[named, "conv"]))


def test_linear_weights_are_drawn_only_where_the_mixer_left_them_alone():
    layer = build("Own", start=0.25).layers[0]
    assert layer.out.weight.eq(0.25).all() and layer.scaled.weight.std() > 5
    for drawn in (layer.left_alone, layer.mlp.w_up):
        assert drawn.weight.std().item() == pytest.approx(0.02, rel=0.15)
    assert not build("Own").layers[0].out.weight.any()


def test_roles_go_by_shape_unless_the_mixer_states_them():
    model = build("Own")
    roles = {weight: role for role, group in model.parameter_roles().items() for weight in group}
    expected = {"out.weight": "hidden", "matrix": "hidden", "table": "other"}
    expected |= dict.fromkeys(["rates", "gain", "scaled.bias"], "no_decay")
    assert {name: roles[model.layers[0].get_parameter(name)] for name in expected} == expected


@pytest.mark.parametrize(("kind", "flops"), [("Own", 7), ("OtherAttention", 12 * 32)])
def test_a_mixer_adds_its_own_flops(kind, flops):
    model = build(kind)
    assert model.flops_per_token(2) - model.flops_per_token(1) == flops


@pytest.mark.parametrize(
    ("how", "length", "flops"),
    [
        ("heads", 8, 6 * 4 * 8 * 8),
        ("lstm", 8, 6 * 8 * 32 * 32),
        ("scores", 8, 12 * 32 * 8),
        ("scores", 100_000, 12 * 32 * 100_000),
        ("filter", 8, 0),
    ],
)
def test_products_that_a_mixer_does_not_state_are_counted(how, length, flops):
    model = build("Uncounted", how=how)
    weights = sum(w.numel() for w in (*model.parameter_roles()["hidden"], model.head.weight))
    before = torch.get_rng_state()
    assert model.flops_per_token(length) == 6 * weights + flops
    assert torch.equal(before, torch.get_rng_state()) and torch.backends.mkldnn.enabled


def test_a_mixer_that_cannot_be_counted_is_billed_by_its_weights_with_a_warning():
    model = build("Uncounted", how="no CPU")
    weights = sum(w.numel() for w in (*model.parameter_roles()["hidden"], model.head.weight))
    with pytest.warns(UserWarning, match="Uncounted are taken from its weights"):
        assert model.flops_per_token(8) == 6 * weights


def test_a_stage_renews_what_came_from_the_config_and_leaves_modules_alone():
    model = LilmModel(
        replace(golden.CONFIG, layer_types=[holding("children"), holding("settings")])
    )
    model.reconfigure(replace(model.config, max_seq_len=777, attn_dropout_p=0.5))
    assert model.layers[0].held[0] is model.layers[0].out and model.layers[1].held == [777, True]


def test_numpys_and_pythons_draws_are_the_same_wherever_the_model_is_built():
    before = np.random.get_state()[1].tolist(), random.getstate()
    first = build("Holding", what="draws").layers[0].held
    assert before == (np.random.get_state()[1].tolist(), random.getstate())
    np.random.rand(), random.random()
    assert build("Holding", what="draws").layers[0].held == first


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("nowhere.Decay", "No module named 'nowhere'"),
        (f"{__name__}.Absent", "test_user_mixers.py has no Absent"),
        ("torch.nn.Linear", "a subclass of Block"),
        ("../mine.py", "no class path"),
        (f"{__name__}.Tied", "scaled.weight again as out.weight"),
        (f"{__name__}.Misnamed", "'gains' 'other'. Name a parameter"),
        ({"class_path": f"{__name__}.Own", "init_args": {"strat": 1}}, "'strat'"),
        ({"class_path": "conv", "init_args": {"size": 1}}, "'size'"),
        ({"class_path": f"{__name__}.Own", "start": 1}, "its init_args"),
        *((holding(w), "plain attribute held") for w in ("alias", "unregistered", "product")),
        (holding("twice"), "out.weight again as held.weight"),
        (holding("complex"), "held of .* is complex"),
        (3, "layer_types has 3. Give a name"),
    ],
    ids=str,
)
def test_a_mistake_is_named(kind, message):
    with pytest.raises(ValueError, match=message):
        LilmModel(replace(golden.CONFIG, layer_types=[kind]))


def test_the_example_is_the_recurrence_and_keeps_documents_apart(monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY)
    from experiments.recurrence import scan

    kept, added = torch.rand(2, 2, 11, 3)
    state, states = 0, []
    for token in range(11):
        states.append(state := kept[:, token] * state + added[:, token])
    torch.testing.assert_close(scan(kept, added), torch.stack(states, dim=1))
    model = documents.build(layer_types=["experiments.recurrence.GatedRecurrence"])
    assert model.layers[0].knows_documents
    ids, labels = documents.batch(0, 60)
    documents.assert_same(*(documents.with_gradients(model, ids, labels, p) for p in (True, False)))


def test_a_mixer_of_linear_maps_alone_counts_6_for_each_weight(monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY)
    model = documents.build(layer_types=["experiments.recurrence.GatedRecurrence"])
    weights = sum(w.numel() for w in (*model.parameter_roles()["hidden"], model.head.weight))
    assert model.flops_per_token(16) == 6 * weights


@pytest.mark.parametrize("compiled", [False, True])
def test_an_unused_weight_gets_a_gradient_of_zeros(compiled):
    model = documents.build(layer_types=[f"{__name__}.Own"], n_layer=1)
    (layer,) = model.layers
    layer.table.data.fill_(-torch.inf)
    if compiled:
        layer.compile(fullgraph=True, backend="aot_eager")
    model(golden.INPUTS).square().mean().backward()
    assert not layer.table.grad.any() and not layer.scaled.weight.grad.any()
    assert layer.out.weight.grad.any() and layer.out.weight.grad.isfinite().all()
