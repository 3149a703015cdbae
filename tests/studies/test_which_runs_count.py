"""A study's verdict rests on its own runs, of the code, data and weights that are there now."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from tests.processes import REPOSITORY, callback, fit, lightning
from tests.records import checkpoints, info, only_run
from tests.studies.sweeps import LR, probe, steps_taken, trained, write

SCHEDULE = "from lilm_lightning.optim import Cosine\nclass S(Cosine):\n    floor = {}\n"


@pytest.fixture
def old_study(isolated):
    """The study of format 1, with a function that edits its YAML."""
    shutil.copytree(REPOSITORY / "tests/fixtures/format-1", ".", dirs_exist_ok=True)
    study = yaml.safe_load(Path("study.yaml").read_text()) | {"name": "study"}

    def edit(**changes):
        Path("s.yaml").write_text(yaml.safe_dump(study | changes, sort_keys=False))

    edit()
    return edit


@pytest.fixture
def user_module(isolated, monkeypatch, request):
    """The name of a module with a schedule of the user's own."""
    name = f"mine_{abs(hash(request.node.name))}"
    Path(f"{name}.py").write_text(SCHEDULE.format(0))
    monkeypatch.syspath_prepend(Path.cwd())
    return name


def test_nothing_that_is_done_by_hand_replaces_a_run(old_study, sweep, results):
    before = results("study")
    run = Path(before["base"]["runs"]["1"])
    again = ["fit", "--config", run / "config.yaml"]
    lightning(*again)
    lightning(*again, "--ckpt_path", run, "--trainer.max_steps=3")
    lightning(*again, "--name=a-seed-1", "--trainer.max_steps=1")
    lightning("validate", "--config", run / "config.yaml", "--ckpt_path", run)
    assert len(list(run.parent.glob("*/run.json"))) == 3
    assert results("study") == before
    assert "4 are done already" in sweep().err
    assert results("study") == before


def test_a_child_that_a_sweep_of_format_1_made_by_mistake_does_not_count(old_study, sweep, results):
    before = results("study")
    run = Path(before["base"]["runs"]["1"])
    child = shutil.copytree(run, run.with_name("20261231-235959-abcdef"))
    record = info(run) | {"id": child.name, "created": info(run)["created"] + 9}
    record["tags"]["parent.checkpoint"] = "by-hand/checkpoints/step-0000001.ckpt"
    (child / "run.json").write_text(json.dumps(record))
    assert results("study") == before
    assert "4 are done already" in sweep().err
    assert results("study") == before


def test_an_unfinished_run_is_resumed_and_not_what_was_started_from_it_by_hand(sweep, results):
    write([1], probe("Puppet") | {"checkpoint_every": 2}, variants={"a": {}})
    Path("a-seed-1.4").write_text("crash")
    sweep(code=1)
    Path("a-seed-1.4").unlink()
    (run,) = trained()
    by_hand = ["fit", "--config", run / "config.yaml", "--ckpt_path", run]
    lightning(*by_hand, f"--{LR}=0.1")
    lightning(*by_hand, callback("LogOwnMetric"))
    assert results()["a"]["missing"][0]["state"] == "crashed"
    steps_taken()
    sweep()
    assert steps_taken() == {"a-seed-1": 6}
    assert results()["a"]["runs"] == {"1": str(run)}


def test_new_seeds_join_a_renamed_variant_of_format_1(old_study, sweep, results, command):
    before, tuned = results("study"), {"tune": {LR: [0.02]}}
    old_study(seeds=[1, 2, 3], variants={"renamed": {}, "tuned": tuned})
    assert "6 runs, of which 4 are done" in sweep().err
    after = results("study")
    assert len(trained("study")) == 5 + 2
    assert before["base"]["runs"].items() < after["renamed"]["runs"].items()
    assert set(after["tuned"]["settings"]) == {LR}
    assert after["tuned"]["trials"] == before["tuned"]["trials"]
    loose = command("compare", Path(after["renamed"]["runs"]["3"]).parents[1], "--format=json")
    assert [row["seeds"] for row in json.loads(loose.out)] == [3]
    assert "6 are done already" in sweep().err


@pytest.mark.parametrize("edit", [{LR: 0.5}, {"trainer.precision": None}, {"validate_every": 1}])
def test_an_edited_variant_takes_no_runs_of_format_1(old_study, sweep, edit):
    old_study(seeds=[1], variants={"base": edit})
    assert "0 are done already" in sweep().err


def test_a_run_that_diverged_in_format_1_stays_settled(old_study, sweep, results):
    run = Path(results("study")["base"]["runs"]["2"])
    (run / "run.json").write_text(json.dumps(info(run) | {"status": "FAILED"}))
    log = run.parent / "output.log"
    log.write_text("error: Training diverged: the loss is nan.\nLower model.optimizer.lr.\n")
    assert "4 are done already" in sweep().err
    log.write_text("")
    (missing,) = results("study")["base"]["missing"]
    assert (missing["state"], missing["problem"]) == (
        "diverged",
        "Training diverged: the loss is nan.",
    )


def test_what_a_run_prints_does_not_decide_its_state(sweep, results):
    write([1], probe("Puppet"), variants={"a": {}})
    Path("a-seed-1.1").write_text("die")
    sweep(code=1)
    (log,) = Path("runs").rglob("output.log")
    log.write_text("error: Training diverged: so a callback says.\n")
    assert results()["a"]["missing"][0]["state"] == "crashed"


def test_edited_code_starts_a_variant_afresh(sweep, user_module):
    write([1], variants={"mine": {"model.schedule": f"{user_module}.S"}, "base": {}})
    sweep()
    Path(f"{user_module}.py").write_text("# A comment.\n" + SCHEDULE.format(0))
    assert "2 are done already" in sweep().err
    Path(f"{user_module}.py").write_text(SCHEDULE.format(1))
    assert "1 are done already" in sweep().err


@pytest.mark.parametrize("what", ["code", "data", "search"])
def test_an_edit_during_a_sweep_is_noticed_before_it_is_trained_on(sweep, user_module, what):
    Path("a.txt").write_text("some words " * 2000)
    settings = probe("Puppet") | {"data.train": "a.txt", "model.schedule": f"{user_module}.S"}
    first, edit = "a-seed-1", "a.txt more" if what == "data" else f"{user_module}.py S.floor = 1"
    if what == "search":
        space = {"data.batch_size": {"low": 2, "high": 12}}
        write([1], settings, variants={"a": {}}, search={"trials": 3, "space": space})
        orders = [f"a-batch_size={n}-seed-1000000.1" for n in range(2, 13)]
    else:
        write([1, 2], settings, variants={"a": {}})
        orders = [f"{first}.1"]
    for order in orders:
        Path(order).write_text(f"append {edit}\n")
    changed = "data.train" if what == "data" else "the code of model.schedule"
    assert f"changed since the sweep began: {changed}" in sweep(code=1).err
    assert len(steps_taken()) == 1


def test_all_runs_start_from_the_checkpoint_that_was_newest_at_first(sweep):
    fit("--trainer.max_steps=2", "--checkpoint_every=1")
    first, newest = checkpoints(only_run())
    newest.unlink()
    # The first run makes a later checkpoint appear, as a run that trains on would.
    settings = {"model.init_from": str(only_run())}
    write(
        [1, 2], settings | probe("Copy", source=str(first), target=str(newest)), variants={"a": {}}
    )
    sweep()
    used = [yaml.safe_load((run / "config.yaml").read_text())["model"] for run in trained()]
    assert newest.exists()
    assert [Path(model["init_from"]).name for model in used] == [first.name] * 2


def test_secrets_stay_out_of_names_and_files(sweep, results):
    loggers = [
        probe("Puppet", api_key=key)["trainer.callbacks"] for key in ("hunter2A", "hunter2B")
    ]
    write([1], {"tags": {"api_key": "hunter2C"}}, grid={"trainer.callbacks": loggers})
    printed = sweep()
    assert [row["seeds"] for row in results().values()] == [1, 1]
    assert "hunter2" not in printed.out + printed.err
    for path in Path("runs").rglob("*"):
        assert "hunter2" not in path.name
        assert path.is_dir() or b"hunter2" not in path.read_bytes(), path
