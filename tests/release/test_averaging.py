import math
import shutil
import weakref
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from lilm_lightning.checkpoints.averaging import average_up_to
from lilm_lightning.checkpoints.checkpoint import Checkpoint
from lilm_lightning.errors import UserError
from lilm_lightning.release import Sampling, TrainedModel, generate
from lilm_lightning.runs.run_folder import RunFolder
from tests.records import checkpoints, curve
from tests.release.test_evaluate import TEXTS, direct, write_tasks


def plant(run, steps, edit=lambda content: None, **settings):
    """Leave the run with checkpoints at these steps, whose every weight is the step."""
    content = torch.load(checkpoints(run)[-1])
    shutil.rmtree(run / "checkpoints")
    (run / "checkpoints").mkdir()
    content["experiment"]["settings"] |= {"checkpoint_every": 10, **settings}
    for step in steps:
        content["global_step"] = step
        content["state_dict"] = {k: w * 0 + step for k, w in content["state_dict"].items()}
        edit(content)
        torch.save(content, RunFolder(run).checkpoint_path(step))
    return Checkpoint.find(run)


def test_every_command_uses_the_mean_and_keeps_its_results_apart(run, command):
    first, second = (torch.load(path)["state_dict"] for path in checkpoints(run))
    averaged = ["--ckpt_path", run, "--average=2"]
    trained = TrainedModel.load(run, average=2)
    out, err = command("generate", *averaged, "--temperature=3", "--seed=1")
    assert [out] == generate(trained, [""], sampling=Sampling(3, seed=1))
    assert err == "Using the average of steps 30 and 60\n"

    write_tasks()
    command("evaluate", *averaged, "--include_path=tasks", "--tasks=text")
    command("evaluate", "--ckpt_path", run, "--include_path=tasks", "--tasks=pairs")
    nats = -sum(direct(trained, "", text) for text in TEXTS) / len("".join(TEXTS).encode())
    recorded = curve(run, "eval/text-average2/bits_per_byte")
    assert recorded == {60: pytest.approx(nats / math.log(2), abs=1e-5)}
    assert not curve(run, "eval/text/bits_per_byte")

    another = {"eval/other-average2/acc": 1, "eval/other-average2/averaged_from_step": 50}
    RunFolder(run).metrics.append(60, another)
    command("export", *averaged, "--out=mean")
    command("export", "--ckpt_path", run, "--out=last")
    for key, weight in load_file("mean/model.safetensors").items():
        torch.testing.assert_close(weight, (first[key] + second[key]) / 2)
    mean, last = (Path(folder, "README.md").read_text() for folder in ("mean", "last"))
    assert "average of steps 30 and 60" in mean
    assert "eval/text-average2/bits_per_byte" in mean
    assert not any(name in mean for name in ("val/loss", "train/loss", "eval/pairs", "eval/other"))
    assert "eval/pairs/acc" in last
    assert "average" not in last


@pytest.mark.parametrize(
    ("kept", "count", "settings"),
    [
        ([10, 80, 90, 100], 3, {}),
        ([90, 100, 103], 3, {}),
        ([100, 200, 300], 3, {}),
        ([100, 200], 2, {"keep_every": 100}),
    ],
)
def test_checkpoints_in_a_row_count_equally(run, kept, count, settings):
    average = average_up_to(plant(run, kept, **settings), count)
    assert average.steps == tuple(kept[-count:])
    for weight in average.checkpoint.weights.values():
        torch.testing.assert_close(weight, torch.full_like(weight, sum(kept[-count:]) / count))


def test_the_average_ends_at_the_named_checkpoint(run):
    plant(run, [70, 80, 90, 100])
    assert TrainedModel.load(checkpoints(run)[2], average=2).average.steps == (80, 90)


@pytest.mark.parametrize(
    ("kept", "count", "message"),
    [
        ([90, 100], 3, "finds 2: 90 and 100.\nGive --average 2, or .* keep_checkpoints: 3"),
        ([10, 80, 90, 100], 4, "finds 3: 80, 90 and 100"),
        ([10, 100], 2, "finds 1: 100"),
        ([90, 100], 10**30, "finds 2"),
        ([100], 0, "at least 1"),
    ],
)
def test_too_few_or_far_older_checkpoints_are_refused(run, kept, count, message):
    with pytest.raises(UserError, match=message):
        average_up_to(plant(run, kept), count)


def test_a_copied_checkpoint_has_no_others(run):
    with pytest.raises(UserError, match="in the run's folder, and finds 1"):
        TrainedModel.load(shutil.copy(checkpoints(run)[-1], "copy.ckpt"), average=2)


def test_a_change_of_rope_theta_ends_the_row(run):
    def extend(content):
        content["hyper_parameters"]["config"]["rope_theta"] = 1e4 + (content["global_step"] > 80)

    newest = plant(run, [80, 90, 100], extend)
    assert average_up_to(newest, 2).steps == (90, 100)
    with pytest.raises(UserError, match=r"(?s)step 80 with step 100.*rope_theta.*--average 2"):
        average_up_to(newest, 3)


def test_low_precision_is_averaged_in_float32_and_counters_are_not(run):
    def shrink(content):
        step = content["global_step"]
        content["state_dict"] = {"w": torch.tensor([step]).bfloat16(), "n": torch.tensor(step)}

    weights = average_up_to(plant(run, [254, 255], shrink), 2).checkpoint.weights
    assert (weights["w"].item(), weights["n"].item()) == (254.5, 255)


def test_memory_does_not_grow_with_the_count(run, monkeypatch):
    newest, read, seen, alive = plant(run, range(10, 110, 10)), Checkpoint.read, [], []

    def watched(path):
        alive.append(sum(weight() is not None for weight in seen))
        checkpoint = read(path)
        seen.append(weakref.ref(next(iter(checkpoint.weights.values()))))
        return checkpoint

    monkeypatch.setattr(Checkpoint, "read", watched)
    average_up_to(newest, 10)
    assert len(alive) == 9
    assert max(alive) <= 1
