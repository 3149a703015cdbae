import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lilm_lightning import LilmModule
from lilm_lightning.errors import UserError
from lilm_lightning.evaluation import layer_check
from lilm_lightning.model.layers import Block, BranchOutput
from tests import mixers  # noqa: F401 - registers their kinds
from tests.processes import REPOSITORY
from tests.training.test_module import CONFIG, data, trainer


def ahead(x, by=1):
    return F.pad(x, (0, 0, 0, by))[:, by:]


def by_fft(layer, x):
    size, taps = 2 * x.size(1), 0.9 ** torch.arange(x.size(1))[:, None]
    spectrum = torch.fft.rfft(x, size, dim=1) * torch.fft.rfft(taps, size, dim=0)
    return torch.fft.irfft(spectrum, size, dim=1)[:, : x.size(1)]


def within_chunks(layer, x):
    chunks = torch.arange(x.size(1)) // 16
    return (chunks <= chunks[:, None]).float() @ x


PEEKING = {
    "next": lambda layer, x: ahead(x),
    "faint": lambda layer, x: x + 0.003 * ahead(x),
    "far": lambda layer, x: x + ahead(x, 280),
    "mean": lambda layer, x: x - x.mean(1, keepdim=True),
    "batch": lambda layer, x: x + x.roll(1, 0),
    "batch norm": lambda layer, x: layer.norm(x.mT).mT,
    "behind a zero": lambda layer, x: x + layer.gate * ahead(x),
    "behind a shut gate": lambda layer, x: x + layer.shut.sigmoid() * ahead(x),
    "in training": lambda layer, x: ahead(x) if layer.training else x,
    "in evaluation": lambda layer, x: x if layer.training else ahead(x),
    "no gradient": lambda layer, x: x * (ahead(x) > 0),
    "wrapped": lambda layer, x: x.roll(1, 1),
    "chunks": within_chunks,
    "one edge": lambda layer, x: x + ahead(x) * (torch.arange(x.size(1)) == 63)[:, None],
}
CAUSAL = {
    "sum": lambda layer, x: x.cumsum(1),
    "fft": by_fft,
    "dropout": lambda layer, x: (
        F.dropout(x, 0.5, layer.training) * (1 + layer.training * random.random())
    ),
    "shared maximum": lambda layer, x: (e := (x - x.max()).exp()) / e.cumsum(1),
    "frozen mask": lambda layer, x: layer.mask[: x.size(1), : x.size(1)] @ x * layer.repeated,
    "near one": lambda layer, x: (layer.rate ** torch.arange(x.size(1))[:, None] * x).cumsum(1),
}
OTHERS = {"length": lambda layer, x: x.cumsum(1) / x.size(1), "shape": lambda layer, x: x[..., 1:]}


class Mixer(Block):
    def __init__(self, config, how="sum"):
        super().__init__(config)
        self.how, self.norm = (PEEKING | CAUSAL | OTHERS)[how], nn.BatchNorm1d(config.n_embd)
        self.gate = nn.Parameter(torch.zeros(1))
        self.rate = nn.Parameter(torch.full((config.n_embd,), 0.999))
        self.shut = nn.Parameter(torch.full((1,), -15.0))
        self.mask = nn.Parameter(torch.ones(300, 300).tril(), requires_grad=False)
        self.register_buffer("repeated", torch.ones(1).expand(config.n_embd))
        self.out = BranchOutput(config.n_embd, config.n_embd)
        nn.init.zeros_(self.out.weight)

    def mix(self, x, rotation):
        return self.out(self.how(self, x))


class IgnoresDocuments(Mixer):
    def mix_documents(self, x, rotation, documents):
        return self.mix(x, rotation)


class Forgetful(Mixer):
    def mix_after(self, x, rotation, cache):
        return self.mix(x, rotation)


class IgnoresPadding(Mixer):
    def mix_after(self, x, rotation, cache):
        return self.mix(cache.extend("inputs", x, 1), rotation)[:, -x.size(1) :]


class Unmixed(Block):
    pass


def config(kind="Mixer", **arguments):
    path = kind if "." in kind or kind.islower() else f"{__name__}.{kind}"
    named = {"class_path": path, "init_args": arguments}
    return replace(CONFIG, n_layer=2, max_seq_len=300, layer_types=["attention", named])


def check(config, length=300, packs=False):
    layer_check._check_at_length(config, length, torch.device("cpu"), packs=packs)


@pytest.mark.parametrize("how", PEEKING)
def test_a_mixer_that_peeks_is_refused(how):
    with pytest.raises(UserError, match="Mixer is not causal"):
        check(config(how=how))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("how", CAUSAL)
def test_a_causal_mixer_passes_and_no_random_state_moves(how):
    before = torch.get_rng_state(), random.getstate()
    check(config(how=how), packs=True)
    assert torch.equal(before[0], torch.get_rng_state()) and before[1] == random.getstate()


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("length", [1, 2, 5, 33])
@pytest.mark.parametrize("kind", ["decayed", "experiments.recurrence.GatedRecurrence"])
def test_real_mixers_pass_at_any_length(monkeypatch, kind, length):
    monkeypatch.syspath_prepend(REPOSITORY)
    check(config(kind), length, packs=True)


@pytest.mark.parametrize(
    ("tried", "message"),
    [
        (config("IgnoresDocuments"), "does not keep documents apart"),
        (config(how="length"), "does not keep documents apart"),
        (config("Forgetful"), "piece by piece"),
        (config("IgnoresPadding"), "after padding"),
        (config(how="shape"), "(?s)fails when it is tried.*test_layer_check.py"),
        (config("Unmixed"), "Unmixed has no method mix"),
    ],
    ids=["documents", "length", "cache", "padding", "shape", "no mix"],
)
def test_other_faults_are_named(tried, message):
    with pytest.raises(UserError, match=message):
        check(tried, 24, packs=True)


def test_a_plain_trainer_checks_before_the_first_step():
    fitted = trainer(max_steps=1)
    with pytest.raises(UserError, match="not causal"):
        fitted.fit(LilmModule(config(how="next")), data())
    assert fitted.global_step == 0
