import json
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from lilm_lightning.runs.mlflow.sync import sync
from lilm_lightning.runs.run_folder import RunFolder, RunInfo
from tests.records import mlflow_curve, mlflow_runs


def new_run(**settings):
    return RunFolder.create(Path("runs"), RunInfo("x"), {"name": "x", **settings})


def test_a_line_cut_short_is_dropped_and_a_damaged_one_is_named(capsys):
    log = new_run().metrics
    for step in (1, 2, 3):
        log.append(step, {"a": step / 2})
    log.path.write_bytes(log.path.read_bytes()[:-9])
    assert [row.step for row in log.rows()] == [1, 2]
    log.rewind(1)
    log.append(2, {"a": 7})
    assert [row.metrics["a"] for row in log.rows()] == [0.5, 7]
    log.path.write_bytes(b"oops\n" + log.path.read_bytes())
    assert log.curve("a") == {1: 0.5, 2: 7}
    assert "metrics.jsonl has a damaged line" in capsys.readouterr().err
    log.rewind(1)
    assert b"oops" not in log.path.read_bytes() and log.curve("a") == {1: 0.5}


def test_non_finite_values_stay_valid_json():
    log = new_run().metrics
    log.append(1, {"a": math.inf, "b": math.nan})
    json.loads(log.path.read_text(), parse_constant=pytest.fail)
    assert log.final()["a"] == math.inf and math.isnan(log.final()["b"])


def test_a_run_without_a_writer_counts_as_killed():
    run = new_run()
    assert RunFolder(run.path).status() == "RUNNING"
    run.release()
    assert RunFolder(run.path).status() == "KILLED"


def test_uploads_past_mlflows_limits_arrive_whole_and_once(store, command):
    run = new_run(long="é" * 7000, many={f"k{n}": n for n in range(150)})
    for step in range(700):
        run.metrics.append(step, {"a": step, "b": math.nan})
    sync(run)
    run.metrics.append(700, {"a": 700})
    run.update("FINISHED")
    sync(run)
    client, (found,) = mlflow_runs()
    assert found.data.params["long"] + found.data.params["long.part2"] == "é" * 7000
    assert found.data.params["many.k149"] == "149"
    assert mlflow_curve(client, found, "a") == {step: step for step in range(701)}
    assert found.info.status == "FINISHED"


def test_a_looker_that_never_finishes_keeps_no_other_out():
    run = new_run()
    run.release()
    with run.lock("look"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(RunFolder(run.path).status).result() == "KILLED"


def test_those_who_look_at_a_killed_run_do_not_take_one_another_for_its_writer():
    run = RunFolder.create(Path("runs"), RunInfo("x"), {})
    run.release()
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: RunFolder(run.path).status(), range(200))) == {"KILLED"}
