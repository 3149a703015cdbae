"""What earlier releases stored must still open. Add fixtures for a new format; never edit these."""

import shutil

import pytest

from tests.processes import REPOSITORY, lightning
from tests.records import checkpoints, curve, info, mlflow_curve, mlflow_runs, only_run

# Each run was stopped after step 2 of 4. Uninterrupted, it ends with this validation loss.
RUNS = {"adamw": 5.292531, "fsdp-muon": 5.318775}


@pytest.fixture(autouse=True)
def stored(isolated):
    shutil.copytree(REPOSITORY / "tests/fixtures/format-1", ".", dirs_exist_ok=True)


@pytest.mark.parametrize("name", list(RUNS))
def test_a_stored_run_scores_and_continues(name):
    run = only_run(name)
    lightning("validate", "--ckpt_path", checkpoints(run)[-1], "--trainer.logger=false")
    scored = curve(only_run(f"{name}-validate"), "val/loss")
    assert scored == pytest.approx(curve(run, "val/loss"), abs=1e-5)
    lightning("fit", "--ckpt_path", run)
    assert info(only_run(name))["status"] == "FINISHED"
    assert curve(run, "val/loss")[4] == pytest.approx(RUNS[name], abs=1e-5)


def test_a_stored_run_reaches_mlflow(store):
    lightning("sync", only_run("adamw"))
    client, (tracked,) = mlflow_runs()
    assert mlflow_curve(client, tracked) == curve(only_run("adamw"))
    assert tracked.info.status == "KILLED"


def test_stored_weights_of_an_export_start_a_run():
    lightning("validate", "--config=tiny.yaml", "--model.init_from=export")
    (scored,) = curve(only_run("tiny-validate"), "val/loss").values()
    assert scored == pytest.approx(curve(only_run("adamw"), "val/loss")[2], abs=1e-5)
