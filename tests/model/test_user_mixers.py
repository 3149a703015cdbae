from dataclasses import replace

import pytest
import torch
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


class Unmixed(Block):
    pass


class OtherAttention(AttentionBlock):
    pass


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
    assert model.flops_per_token(1) - model.flops_per_token(0) == flops


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("nowhere.Decay", "No module named 'nowhere'"),
        (f"{__name__}.Absent", "no attribute 'Absent'"),
        ("torch.nn.Linear", "not a subclass of Block"),
        ("../mine.py", "no class path"),
        (f"{__name__}.Tied", "share a parameter"),
        (f"{__name__}.Misnamed", "'gains', which is no parameter"),
        (f"{__name__}.Unmixed", "has no method mix"),
        ({"class_path": f"{__name__}.Own", "init_args": {"strat": 1}}, "'strat'"),
        ({"class_path": "conv", "init_args": {"size": 1}}, "'size'"),
        ({"class_path": f"{__name__}.Own", "start": 1}, "its init_args"),
        (3, "a list of names"),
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
