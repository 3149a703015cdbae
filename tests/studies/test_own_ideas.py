"""Studies and plans whose variants differ in an objective or a feed-forward of the user's."""

import json
from pathlib import Path

import pytest

from tests.processes import QUICK
from tests.records import curve
from tests.studies.sweeps import probe, steps_taken, write
from tests.studies.test_trunks import assert_as_if_alone

IDEAS = """
import torch.nn.functional as F
from torch import nn

from lilm_lightning.objectives import NextToken


class ZLoss(NextToken):
    def __init__(self, weight: float = 1e-4):
        super().__init__()
        self.weight = weight

    def loss(self, model, batch):
        logits = model(batch["inputs"]).float()
        entropy = F.cross_entropy(logits.flatten(0, 1), batch["targets"].flatten(), reduction="sum")
        return {"loss": entropy, "z": self.weight * logits.logsumexp(-1).square().sum()}


class Relu2(nn.Module):
    def __init__(self, config, ratio: int = 4):
        super().__init__()
        self.up = nn.Linear(config.n_embd, ratio * config.n_embd, bias=False)
        self.down = nn.Linear(ratio * config.n_embd, config.n_embd, bias=False)

    def forward(self, x):
        return self.down(F.relu(self.up(x)).square())
"""
OBJECTIVE, FEED_FORWARD = "model.objective", "model.config.feed_forward"
# The toy model has two layers of width 32, and a SwiGLU of 64.
SWIGLU, RELU2_PER_RATIO = 2 * 3 * 32 * 64, 2 * 2 * 32 * 32


@pytest.fixture
def mine(isolated, request):
    """The name of a module that is only in the working folder."""
    name = f"ideas_{abs(hash(request.node.name))}"
    Path(f"{name}.py").write_text(IDEAS)
    return name


def edit(module, old, new):
    path = Path(f"{module}.py")
    path.write_text(path.read_text().replace(old, new))


def test_own_classes_are_variants_that_an_edit_makes_stale(sweep, results, mine):
    z_loss = {OBJECTIVE: f"{mine}.ZLoss", f"{OBJECTIVE}.weight": 0.1}
    write([1], variants={"plain": {}, "z": z_loss, "relu": {FEED_FORWARD: f"{mine}.Relu2"}})
    assert f"z: feed_forward=swiglu, objective={mine}.ZLoss, weight=0.1\n" in sweep().out
    plain, z, relu = results().values()
    assert plain["settings"] == {FEED_FORWARD: "swiglu", OBJECTIVE: plain["settings"][OBJECTIVE]}
    assert len({plain["mean"], z["mean"], relu["mean"]}) == 3
    assert curve(Path(z["runs"]["1"]), "train/z")
    assert relu["parameters"] - plain["parameters"] == 4 * RELU2_PER_RATIO - SWIGLU

    edit(mine, "class ZLoss", "# A comment.\nclass ZLoss")
    assert "3 are done already" in sweep().err
    edit(mine, ".square()", ".abs()")
    assert "1 are done already" in sweep().err
    assert results()["z"]["mean"] != z["mean"]


def test_a_grid_names_its_variants_by_class_and_argument(sweep, mine):
    write([1], {OBJECTIVE: f"{mine}.ZLoss"}, grid={f"{OBJECTIVE}.weight": [0, 0.1]})
    assert "\n  weight=0.1  " in sweep("--check").out
    write([1], grid={OBJECTIVE: ["NextToken", {"class_path": f"{mine}.ZLoss", "weight": 0.1}]})
    assert f"\n  objective={mine}.ZLoss(weight=0.1)  " in sweep("--check").out


def test_equal_flops_bills_a_feed_forward_for_what_it_computes(sweep, results, mine):
    wide = {FEED_FORWARD: {"class_path": f"{mine}.Relu2", "init_args": {"ratio": 16}}}
    write([1], {"trainer.max_steps": 20}, equal="flops", variants={"plain": {}, "wide": wide})
    sweep()
    plain, wide = results().values()
    price = plain["flops"] / plain["tokens"] + 6 * (16 * RELU2_PER_RATIO - SWIGLU)
    assert wide["flops"] / wide["tokens"] == price
    assert wide["tokens"] == round(plain["flops"] / (price * 12 * 64)) * 12 * 64


def test_a_trunk_is_shared_up_to_the_stage_that_changes_the_objective(sweep, results, mine):
    stages = {"main": {"steps": 4}, "end": {"steps": 2}}
    variants = {
        "plain": {},
        "late": {f"stages.end.{OBJECTIVE}": f"{mine}.ZLoss", f"stages.end.{OBJECTIVE}.weight": 1},
        "always": {OBJECTIVE: f"{mine}.ZLoss"},
    }
    write([1], probe("Puppet") | {"stages": stages}, variants=variants)
    assert f"end.objective={mine}.ZLoss, end.weight=1" in sweep().out
    assert steps_taken() == {"plain-seed-1": 6, "late-seed-1": 2, "always-seed-1": 6}
    late = Path(results()["late"]["runs"]["1"])
    assert min(curve(late, "train/z")) == 5
    assert_as_if_alone(late)

    edit(mine, ".square()", ".abs()")
    sweep()
    assert steps_taken() == {"late-seed-1": 2, "always-seed-1": 6}


def test_a_plan_counts_a_feed_forward_and_takes_an_objective(command, mine):
    def plan(*flags):
        return json.loads(command("plan", *QUICK, *flags, "--format=json").out)

    plain = plan()
    own = plan(f"--{FEED_FORWARD}={mine}.Relu2", f"--{OBJECTIVE}={mine}.ZLoss")
    assert own["parameters"]["feed-forward"] == 4 * RELU2_PER_RATIO
    added = 4 * RELU2_PER_RATIO - SWIGLU
    assert own["flops_per_token"] - plain["flops_per_token"] == 6 * added
    by_size = plan(
        f"--{FEED_FORWARD}={mine}.Relu2", "--trainer.max_steps=-1", "--tokens_per_parameter=2"
    )
    assert by_size["steps"] == round(2 * own["parameters"]["total"] / (12 * 64))
