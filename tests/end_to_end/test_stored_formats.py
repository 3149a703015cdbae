"""What earlier releases stored must still open. Add fixtures for a new format; never edit these."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from lilm_lightning import LilmDataModule
from tests import stored_server
from tests.processes import REPOSITORY, callback, lightning
from tests.records import checkpoints, curve, info, mlflow_curve, mlflow_runs, only_run

# Each run was stopped after step 2 of 4. Uninterrupted, it ends with this validation loss.
RUNS = {"adamw": 5.292531, "fsdp-muon": 5.318775}
STORED = REPOSITORY / "tests/fixtures/format-1"
# What the release that wrote the fixtures computes from them.
EXPECTED = json.loads((STORED / "expected.json").read_text())


@pytest.fixture(autouse=True)
def stored(isolated):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)


@pytest.mark.parametrize("name", list(RUNS))
def test_a_stored_run_scores_and_continues(name):
    run = only_run(name)
    lightning("validate", "--ckpt_path", checkpoints(run)[-1], "--trainer.logger=false")
    scored = curve(only_run(f"{name}-validate"), "val/loss")
    assert scored == pytest.approx(curve(run, "val/loss"), abs=1e-5)
    lightning("fit", "--ckpt_path", run)
    assert info(only_run(name))["status"] == "FINISHED"
    assert curve(run, "val/loss")[4] == pytest.approx(RUNS[name], abs=1e-5)


def test_a_stored_run_scores_other_text_without_its_own():
    Path("text.txt").rename("other.txt")
    lightning("validate", "--ckpt_path=adamw", "--data.val=other.txt", "--trainer.logger=false")
    expected = curve(only_run("adamw"), "val/loss")
    assert curve(only_run("adamw-validate"), "val/loss") == pytest.approx(expected, abs=1e-5)


def test_a_stored_run_reaches_mlflow(store):
    lightning("sync", only_run("adamw"))
    client, (tracked,) = mlflow_runs()
    assert mlflow_curve(client, tracked) == curve(only_run("adamw"))
    assert tracked.info.status == "KILLED"


def test_stored_weights_of_an_export_start_a_run():
    lightning("validate", "--config=tiny.yaml", "--model.init_from=export")
    (scored,) = curve(only_run("tiny-validate"), "val/loss").values()
    assert scored == pytest.approx(curve(only_run("adamw"), "val/loss")[2], abs=1e-5)


def test_a_stored_run_on_a_mixture_reads_and_holds_out_what_it_would_have():
    lightning("fit", "--ckpt_path=runs/mixture", callback("NoteRows"))
    run = only_run("mixture")
    assert Path("rows").read_text().split() == [row for b in EXPECTED["batches"][7:] for row in b]
    for key in ("train/loss", "val/loss", "val/tokens"):
        expected = {int(step): value for step, value in EXPECTED[key].items()}
        assert curve(run, key) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", ["adamw", "mixture"])
def test_a_stored_config_repeats_its_run(name):
    run = only_run(name)
    lightning("fit", "--config", run / "config.yaml", "--name=again", code=None)
    again = curve(only_run("again"))
    assert {step: again[step] for step in curve(run)} == pytest.approx(curve(run), abs=1e-5)


def test_a_stored_study_is_not_run_again():
    before = sorted(Path("runs/studies").rglob("run.json"))
    swept = lightning("sweep", "--config=study.yaml")
    assert sorted(Path("runs/studies").rglob("run.json")) == before
    assert "5.4690" in swept.stdout and "5.4125" in swept.stdout


def test_a_stored_token_cache_serves_without_its_text(monkeypatch):
    monkeypatch.setenv("LILM_CACHE", "token-cache")
    stored_server.serve()
    data = LilmDataModule(stored_server.URL, tokenizer="bpe:280", val_fraction=0.1, seq_len=16)
    data.prepare("fit")
    assert data.fingerprints() == EXPECTED["cache"]


def test_a_stored_export_loads_in_transformers_and_starts_a_run():
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("full-export", trust_remote_code=True)
    logits = model(torch.tensor([[256, 97, 98]])).logits[0, -1, :8]
    assert logits.tolist() == pytest.approx(EXPECTED["export_logits"], abs=1e-5)
    start = ["--model.init_from=full-export", "--data.tokenizer=full-export"]
    lightning("fit", "--config=tiny.yaml", *start)
    assert curve(only_run("tiny"))[1] < curve(only_run("adamw"))[1]


@pytest.mark.parametrize("start", ["--ckpt_path=mixture", "--model.init_from=mixture", "export"])
def test_a_stored_checkpoints_history_is_worked_out_for_its_children(start, command):
    if start == "export":
        command("export", "--ckpt_path=mixture", "--out=out")
        start = "--model.init_from=out"
    steps = "--trainer.max_steps=" + ("11" if "ckpt_path" in start else "4")
    changes = ["--data.train=[b.jsonl, a.jsonl]", "--data.batch_size=3", "--data.val_fraction=0.3"]
    lightning(
        "fit", "--config=mixture.yaml", "--name=child", start, steps, *changes, callback("NoteRows")
    )
    rows, read = Path("rows").read_text().split(), EXPECTED["batches"][:7]
    assert len(rows) == 12 and not set(rows) & {row for batch in read for row in batch}
    assert [*curve(only_run("child"), "val/tokens").values()][-1] == EXPECTED["val/tokens"]["20"]
