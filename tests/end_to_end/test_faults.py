import os
import random
import time
from pathlib import Path

import pytest
import torch

from tests.processes import callback, fit, fit_on, lightning, start_fit, wait_until
from tests.records import (
    assert_identical,
    checkpoints,
    curve,
    info,
    load,
    only_run,
    runs,
    saved_steps,
)

LAST = "--ckpt_path=last"


@pytest.mark.parametrize(
    ("fault", "cause"), [("LimitFileSize", "File too large"), ("DenyWrites", "Permission denied")]
)
def test_a_failed_write_is_loud_and_keeps_the_older_checkpoint(fault, cause):
    settings = ["--checkpoint_every=2", "--keep_checkpoints=1", "--trainer.max_steps=6"]
    failed = fit(*settings, callback(fault, step=3), code=1)
    assert "step-0000004.ckpt" in failed.stderr and cause in failed.stderr
    assert "Traceback" not in failed.stderr
    folder = only_run() / "checkpoints"
    assert [path.name for path in folder.iterdir()] == ["step-0000002.ckpt"]
    assert info(only_run())["status"] == "FAILED"
    folder.chmod(0o755)
    fit(*settings, LAST)
    assert saved_steps(only_run()) == [6]


def flip_a_bit(content):
    head = load(checkpoints(only_run())[-1])["state_dict"]["model.lm_head.weight"]
    middle = content.index(head.numpy().tobytes())
    return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


@pytest.mark.parametrize("damage", [flip_a_bit, lambda content: content[:-200], lambda _: b""])
def test_a_damaged_checkpoint_is_named_and_never_loaded(damage):
    fit("--name=whole")
    fit()
    newest = checkpoints(only_run())[-1]
    newest.write_bytes(damage(newest.read_bytes()))
    for command in ("fit", "validate"):
        assert f"{newest} is damaged" in lightning(command, "--ckpt_path", newest, code=1).stderr
    assert f"{newest} is damaged" in fit(LAST).stderr
    assert_identical(only_run(), only_run("whole"))


def test_retention_keeps_the_newest_and_the_best():
    # The model can only get worse at a text so unlike the one that it memorises.
    Path("train.txt").write_text("ab" * 2000)
    Path("val.txt").write_text("xyz" * 100)
    data = ["--data.train=train.txt", "--data.val=val.txt", "--trainer.max_steps=11"]
    fit(*data, "--validate_every=2", "--checkpoint_every=2", "--keep_checkpoints=2")
    losses = curve(only_run(), "val/loss")
    assert list(losses) == [2, 4, 6, 8, 10, 11]
    assert saved_steps(only_run()) == [min(losses, key=losses.get), 10, 11]


@pytest.mark.parametrize("optimizer", ["AdamW", "Muon", "torch.optim.AdamW"])
@pytest.mark.parametrize("in_loss", [False, True])
def test_a_non_finite_step_is_skipped_and_counted(optimizer, in_loss):
    settings = ["--trainer.max_steps=4", "--checkpoint_every=1", "--keep_checkpoints=4"]
    fit(*settings, f"--model.optimizer={optimizer}", callback("Poison", steps=[2], loss=in_loss))
    first, second, third, _ = (load(path)["state_dict"] for path in checkpoints(only_run()))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert not torch.equal(second["model.lm_head.weight"], third["model.lm_head.weight"])
    assert curve(only_run(), "train/skipped_steps") == {1: 0, 2: 1, 3: 1, 4: 1}


def test_a_run_that_keeps_failing_stops():
    stopped = fit(callback("Poison", steps=list(range(2, 31, 2))), code=1)
    assert "10 of the last 20 steps" in stopped.stderr
    assert info(only_run())["status"] == "FAILED"


@pytest.mark.parametrize("validation", [0, 0.01])
def test_weights_that_overflow_reach_no_checkpoint(validation):
    settings = ["--trainer.max_steps=3", f"--data.val_fraction={validation}"]
    assert "diverged" in fit(*settings, "--model.optimizer.lr=1e30", code=1).stderr
    assert not checkpoints(only_run())


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "ranks"), [("auto", 1), ("fsdp", 2)])
def test_kill_9_at_random_moments(strategy, ranks):
    kills = int(os.environ.get("LILM_TEST_KILLS", 5))
    # A wide model on a tiny batch spends most of its time saving.
    same = ["--model.config.intermediate_size=4096", "--data.batch_size=2", "--data.seq_len=8"]
    same += [f"--trainer.max_steps={kills * 8}", "--data.val_max_bytes=64", "--validate_every=7"]
    fit_on(strategy, ranks, *same, "--name=whole")
    same += ["--checkpoint_every=1", "--keep_checkpoints=1", LAST]

    def newest_step():
        return max((step for run in runs() for step in saved_steps(run)), default=0)

    def is_saving():
        return any(Path("runs/smoke").glob("*/checkpoints/.*.partial"))

    chance, in_a_save = random.Random(0), 0
    for kill in range(kills):
        if (before := newest_step()) == kills * 8:  # The run outran a stalled test.
            break
        processes = start_fit(strategy, ranks, *same)
        wait_until(lambda before=before: newest_step() > before)
        time.sleep(chance.uniform(0, 0.12))
        # Every other kill waits for a save, which chance alone would seldom hit.
        while kill % 2 and processes[0].code is None and not is_saving():
            pass
        for process in processes:
            process.kill()
        in_a_save += is_saving()
        assert load(checkpoints(only_run())[-1])["global_step"] == newest_step() > before
    print(f"{in_a_save} of {kills} kills came in the middle of a save")
    fit_on(strategy, ranks, *same)
    assert_identical(only_run(), only_run("whole"))
    assert not any(only_run().glob("checkpoints/.*"))
