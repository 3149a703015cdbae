"""`Checkpoint.find` gives every kind of saved weights as one type."""

import shutil

import pytest
import torch

from lilm_lightning.checkpoints.checkpoint import Checkpoint
from lilm_lightning.errors import UserError
from lilm_lightning.model import LilmConfig, LilmModel
from tests.processes import REPOSITORY


@pytest.fixture(autouse=True)
def stored(isolated):
    shutil.copytree(REPOSITORY / "tests/fixtures/format-1", ".", dirs_exist_ok=True)
    torch.save({"model": Checkpoint.find("adamw").weights}, "bare.pt")


@pytest.mark.parametrize(
    ("given", "kind"),
    [
        ("adamw", "run"),
        ("export", "export"),
        ("export/model.safetensors", "state_dict"),
        ("bare.pt", "state_dict"),
    ],
)
def test_each_kind_gives_the_same_weights(given, kind):
    run, found = Checkpoint.find("adamw"), Checkpoint.find(given, for_init=True)
    model = LilmModel(LilmConfig(**run.config))
    assert (found.kind, found.vocab_size) == (kind, 257)
    torch.testing.assert_close(found.weights_for(model), run.weights_for(model), rtol=0, atol=0)
    assert Checkpoint.find(found.pinned, for_init=True).fingerprint() == found.fingerprint()
    with pytest.raises(UserError, match=r"differs|do not fit"):
        found.weights_for(LilmModel(LilmConfig(**run.config | {"intermediate_size": 16})))


@pytest.mark.parametrize("given", ["export", "bare.pt"])
def test_weights_alone_are_no_checkpoint(given):
    with pytest.raises(UserError, match=r"as --model\.init_from"):
        Checkpoint.find(given)


def test_the_fingerprints_are_those_that_stored_runs_have():
    found = [Checkpoint.find(given, for_init=True).fingerprint() for given in ("adamw", "export")]
    assert found == ["105677d95db942009b7be6d831451f5b", "0ec4c3c345b58d0e9427eab70f047594"]


def test_format_1_gets_its_learning_rate_from_the_metrics():
    checkpoint = Checkpoint.find("adamw")
    assert checkpoint.lr == checkpoint.run.metrics.final()["train/lr"]
