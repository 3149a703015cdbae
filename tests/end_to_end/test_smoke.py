"""The main jobs, once each. `make smoke` runs these and the other tests with their marker."""

import pytest
import torch.nn.functional as F

from tests import golden
from tests.processes import EXACT, SMOKE, callback, fit, fit_on, lightning
from tests.records import assert_agree, assert_identical, curve, mlflow_curve, mlflow_runs, only_run

pytestmark = pytest.mark.smoke


def test_the_model_gives_the_references_logits_and_gradients():
    model = golden.model(attn_dropout_p=0.0, resid_dropout_p=0.0).train()
    logits = model(golden.INPUTS)
    F.cross_entropy(logits.flatten(0, 1), golden.TARGETS.flatten()).backward()
    assert golden.error(logits, golden.TENSORS["logits"]) < 1e-5
    golden.assert_gradients_match(model)


def test_a_fit_learns_resumes_exactly_and_reaches_mlflow(store):
    fit("--name=whole")
    fit(callback("Signal", step=17), code=143)
    resumed = lightning("fit", *SMOKE, "--trainer.accelerator=cpu", "--ckpt_path=last")
    assert "Continuing" in resumed.stderr
    assert_identical(only_run(), only_run("whole"))
    losses = curve(only_run())
    assert losses[30] < losses[1] - 1
    client, (tracked,) = mlflow_runs()
    assert tracked.info.status == "FINISHED" and mlflow_curve(client, tracked) == losses


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_ranks_give_the_losses_of_one(strategy):
    same = [*EXACT, "--trainer.max_steps=4"]
    fit(*same)
    fit_on(strategy, 2, *same, "--name=spread", "--data.micro_batch_size=4")
    assert_agree(only_run("spread"), only_run(), 1e-5)
