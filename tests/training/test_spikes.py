import json
import math
import random
import re
import shlex
import string
from pathlib import Path

import pytest

from lilm_lightning.callbacks import spikes
from lilm_lightning.callbacks.spikes import SpikeDetector
from lilm_lightning.runs.run_folder import RunFolder, RunInfo
from lilm_lightning.training import summary
from tests.processes import EXACT, callback, fit, lightning
from tests.records import curve, only_run, runs, saved_steps


def alarms(losses):
    detector = SpikeDetector()
    return [n for n, loss in enumerate(losses) if detector.exceeded_level(loss) is not None]


def noisy_curve(noise, steps, seed=0):
    draw = random.Random(seed)
    # Skewed upwards, as the losses of small batches are.
    return [2 + 8 / (1 + n / 20) + noise * (draw.gammavariate(16, 0.25) - 4) for n in range(steps)]


@pytest.mark.parametrize("noise", [0.0, 0.01, 0.1, 0.5])
def test_noise_is_no_spike(noise):
    assert not any(alarms(noisy_curve(noise, 1000, seed)) for seed in range(10))


def test_sudden_gradual_and_non_finite_spikes_are_found_and_hide_no_later_one():
    losses = noisy_curve(0.02, 600)
    for step, rise in {
        300: 5,
        305: 0.5,
        400: 0.05,
        401: 0.1,
        402: 0.5,
        403: 1,
        500: math.nan,
    }.items():
        losses[step] += rise
    assert alarms(losses) == [300, 305, 402, 403, 500]


def test_a_loss_that_stays_up_becomes_the_new_level():
    losses = noisy_curve(0.02, 600)
    losses[300:] = [loss + 1 for loss in losses[300:]]
    losses[500] += 1
    assert alarms(losses) == [*range(300, 350), 500]


def test_only_a_few_checkpoints_are_pinned_and_each_spike_gets_commands():
    run = RunFolder.create(Path("runs"), RunInfo("many"), {})
    run.checkpoint_path(0).parent.mkdir(exist_ok=True)
    for step in range(20, 300, 20):
        run.checkpoint_path(step).touch()
    for step in (15, 21, 23, *range(45, 300, 20)):
        run.metrics.append(step, {spikes.SPIKE_LOSS: 9 + step, spikes.USUAL_LOSS: 2})
    spikes.pin_checkpoints_before_spikes(run)
    run.release()
    assert len(list((run.path / "kept").iterdir())) == 5
    text = "\n".join(summary.loss_spikes(run))
    assert "--step 15\n    No checkpoint comes before it" in text
    assert "steps 21 to 23" in text and "--step 23\n" in text
    assert f"--ckpt_path {run.checkpoint_path(20)} --data.skip_batches 3\n" in text
    assert "5 more" in text


def plant_garbage():
    """Python's own manual, with some documents of random characters in the middle."""
    from pydoc_data.topics import topics

    words = re.findall(r"[a-z]+", " ".join(topics.values()).lower())[:4000]
    documents = [" ".join(words[start : start + 50]) for start in range(0, len(words), 50)]
    draw = random.Random(0)
    documents[40:40] = ["".join(draw.choices(string.ascii_uppercase, k=64)) for _ in range(3)]
    Path("text.jsonl").write_text("".join(json.dumps({"text": d}) + "\n" for d in documents))
    Path("val.txt").write_text("a few words to score\n")
    data = ["--data.train=text.jsonl", "--data.val=val.txt", "--data.batch_size=2"]
    often = ["--checkpoint_every=10", "--keep_checkpoints=1", "--validate_every=1000"]
    return [*EXACT, *data, *often, "--trainer.max_steps=170", "--trainer.log_every_n_steps=50"]


def test_planted_garbage_is_found_shown_and_skipped():
    same = plant_garbage()
    printed = fit(*same).stdout
    run, found = only_run(), curve(only_run(), "spike/loss")
    assert any(step % 50 for step in found)
    inspections = re.findall(r"lightning (inspect .*)", printed)
    branches = re.findall(r"lightning (fit .*)", printed)
    assert len(inspections) == len(branches) >= 1
    for line in inspections:
        assert re.search("[A-Z]{10}", lightning(*shlex.split(line)).stdout)
    arguments = shlex.split(branches[-1])
    start, skipped = int(Path(arguments[2]).stem.removeprefix("step-")), int(arguments[-1])
    assert start in saved_steps(run) and skipped < 14 and start + skipped == max(found)

    lightning(*arguments, "--trainer.max_steps", start + skipped + 3, "--trainer.logger=false")
    _, branch = runs()
    assert not curve(branch, "spike/loss")

    # Stopped between a spike and the step that would have read it.
    fit(*same, "--name=stopped", callback("Signal", step=min(found) + 1), code=143)
    fit(*same, "--name=stopped", "--ckpt_path=last")
    assert curve(only_run("stopped"), "spike/loss") == found


def test_a_stage_with_harder_text_is_no_spike():
    same = plant_garbage()
    Path("hard.txt").write_text("".join(random.Random(0).choices(string.ascii_uppercase, k=9000)))
    Path("stages.yaml").write_text(
        "stages: {easy: {steps: 30}, hard: {steps: 20, data.train: hard.txt}}"
    )
    Path("easy.txt").write_text("the same few words again " * 400)
    fit(*same[:-2], "--config=stages.yaml", "--data.train=easy.txt", "--trainer.max_steps=-1")
    losses = curve(only_run())
    assert losses[31] > losses[30] + 2 and not curve(only_run(), "spike/loss")
