"""What earlier releases stored must still open. Add fixtures for a new format; never edit these."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from tests import stored_server
from tests.processes import REPOSITORY, callback, lightning
from tests.records import checkpoints, curve, info, mlflow_curve, mlflow_runs, only_run

pytestmark = pytest.mark.smoke

# Each run was stopped after step 2 of 4. Uninterrupted, it ends with this validation loss.
RUNS = {"adamw": 5.292531, "fsdp-muon": 5.318775}
LABELLED = 5.439648
STORED = REPOSITORY / "tests/fixtures/format-1"
# What the release that wrote the fixtures computes from them.
EXPECTED = json.loads((STORED / "expected.json").read_text())


@pytest.fixture(autouse=True)
def stored(isolated):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)


def fingerprints_of(name, split):
    return json.loads(info(only_run(name))["tags"][f"data.{split}.fingerprint"])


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


def test_a_stored_run_goes_on_without_the_labels_that_it_began_without(command):
    run, given = only_run("labelled"), "--ckpt_path=labelled"
    command("validate", given, "--trainer.logger=false")
    assert curve(only_run("labelled-validate"), "val/loss")[2] == pytest.approx(
        curve(run, "val/loss")[2], abs=1e-5
    )
    rows = command("inspect", given, "--step=1").out
    assert "labels of labelled.jsonl are ignored" in command("fit", given).err
    assert curve(only_run("labelled"), "val/loss")[4] == pytest.approx(LABELLED, abs=1e-5)
    # Its checkpoint now has a history, which must lead to the same tokens.
    assert command("inspect", given, "--step=1").out == rows
    assert "are ignored" in command("fit", given, "--trainer.max_steps=5", "--name=longer").err
    assert curve(only_run("longer"), "val/tokens")[5] == curve(run, "val/tokens")[2]


@pytest.mark.parametrize("fraction", [0.01, 0.3])
def test_a_run_from_its_weights_follows_the_labels_and_keeps_the_hold_out(command, fraction):
    start = ["--model.init_from=labelled", "--name=child", f"--data.val_fraction={fraction}"]
    assert (
        "warning"
        not in command("fit", "--config", only_run("labelled") / "config.yaml", *start).err
    )
    # The parent's hold-out, whatever the fraction. Only its labelled tokens count now.
    assert fingerprints_of("child", "val") == {"labelled": "7afc2cc1f7f74944dc5020bdb339e3d0"}
    assert curve(only_run("child"), "val/answer_tokens")[4] == 84


@pytest.mark.parametrize(("columns", "code"), [(["labels"], 0), (["labels", "input_ids"], 1)])
def test_only_an_edit_of_what_a_stored_run_read_stops_it(command, columns, code):
    """Labels that are shifted by one are refused today, and were not looked at then."""
    rows = list(map(json.loads, Path("labelled.jsonl").read_text().splitlines()))
    shifted = (row | {name: [*row[name][1:], 97] for name in columns} for row in rows)
    Path("labelled.jsonl").write_text("".join(json.dumps(row) + "\n" for row in shifted))
    printed = command("fit", "--ckpt_path=labelled", code=code).err
    assert ("corpus has changed" if code else "as it was when the run began") in printed


def test_a_stored_study_is_not_run_again():
    before = sorted(Path("runs/studies").rglob("run.json"))
    swept = lightning("sweep", "--config=study.yaml")
    assert sorted(Path("runs/studies").rglob("run.json")) == before
    assert "5.4690" in swept.stdout and "5.4125" in swept.stdout


def test_a_stored_token_cache_serves_without_its_text(monkeypatch, command):
    monkeypatch.setenv("LILM_CACHE", "token-cache")
    stored_server.serve()
    data = [f"--data.train={stored_server.URL}", "--data.val=null", "--data.val_fraction=0.1"]
    command("fit", "--config=tiny.yaml", *data, "--data.tokenizer=bpe:280")
    for split, expected in EXPECTED["cache"].items():
        assert fingerprints_of("tiny", split) == expected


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
