"""Reading what runs have left behind."""

import json
from pathlib import Path

import pytest
import torch


def runs(name="smoke"):
    """Oldest first."""
    found = [path.parent for path in Path("runs", name).glob("*/run.json")]
    return sorted(found, key=lambda run: info(run)["created"])


def only_run(name="smoke"):
    (run,) = runs(name)
    return run


def info(run):
    return json.loads((run / "run.json").read_text())


def curve(run, key="train/loss"):
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    points = [(row["step"], float(row[key])) for row in rows if key in row]
    assert len(dict(points)) == len(points), f"{key} has a step twice"
    return dict(points)


def checkpoints(run):
    return sorted(run.glob("checkpoints/*.ckpt"))


def saved_steps(run):
    return [int(path.stem.removeprefix("step-")) for path in checkpoints(run)]


def load(path):
    return torch.load(path, weights_only=True)


def assert_identical(run, other):
    for key in ("train/loss", "train/lr", "train/grad_norm", "train/tokens", "val/loss"):
        assert curve(run, key) == curve(other, key), key
    ours, theirs = load(checkpoints(run)[-1]), load(checkpoints(other)[-1])
    torch.testing.assert_close(ours["state_dict"], theirs["state_dict"], rtol=0, atol=0)
    states = [checkpoint["optimizer_states"][0]["state"] for checkpoint in (ours, theirs)]
    torch.testing.assert_close(*states, rtol=0, atol=0)


def assert_agree(run, other, tolerance):
    for key in ("train/loss", "val/loss", "val/bits_per_byte"):
        assert curve(run, key) == pytest.approx(curve(other, key), abs=tolerance, rel=0), key
    for key in ("train/tokens", "val/tokens", "train/lr"):
        assert curve(run, key) == curve(other, key), key


def mlflow_runs(uri=None):
    """A client and its runs, oldest first."""
    from mlflow import MlflowClient

    client = MlflowClient(uri or f"sqlite:///{Path('mlflow.db').resolve()}")
    experiment = client.get_experiment_by_name("lilm")
    if experiment is None:
        return client, []
    return client, client.search_runs([experiment.experiment_id], order_by=["start_time ASC"])


def mlflow_curve(client, run, key="train/loss"):
    points = client.get_metric_history(run.info.run_id, key)
    assert len({point.step for point in points}) == len(points), f"{key} has a step twice"
    return {point.step: point.value for point in points}
