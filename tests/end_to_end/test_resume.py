import shlex
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from tests import golden
from tests.processes import QUICK, Command, callback, fit, lightning, wait_until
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
TEXT = " ".join(str(number**3) for number in range(400))


def interrupt(*arguments, step=5):
    return fit(*arguments, callback("Signal", step=step), code=143)


@pytest.mark.parametrize("optimizer", ["AdamW", "Muon", "torch.optim.RMSprop"])
def test_several_resumes_across_epochs_are_bit_identical(optimizer):
    Path("text.txt").write_text(TEXT)
    same = ["--data.train=text.txt", "--data.micro_batch_size=5", f"--model.optimizer={optimizer}"]
    same += ["--trainer.max_steps=16", "--validate_every=5"]
    fit(*same, "--name=whole")
    assert float(info(only_run("whole"))["tags"]["data.epochs.text"]) > 3
    for stop, code in [
        ({"step": 3, "name": "SIGINT"}, 130),
        ({"step": 5, "name": "SIGUSR1", "validating": True}, 138),
        ({"step": 6, "name": "SIGTERM"}, 143),
        ({"step": 11, "name": "SIGKILL"}, -9),
    ]:
        fit(*same, LAST, callback("Signal", **stop), code=code)
    assert saved_steps(only_run()) == [3, 5, 6]
    fit(*same, LAST)
    assert_identical(only_run(), only_run("whole"))


def test_the_printed_command_resumes():
    stopped = fit("--ckpt_path", "last", callback("Signal", step=5), code=143)
    assert info(only_run())["status"] == "KILLED"
    command = shlex.split(stopped.stderr.partition("Resume with: ")[2])
    assert command[0] == "lightning" and command.count("--ckpt_path") == 1
    assert "from step 5" in lightning(*command[1:]).stderr
    assert list(curve(only_run())) == list(range(1, 31))


def test_a_plain_fit_overwrites_nothing_and_a_complete_run_says_so():
    fit("--trainer.max_steps=2")
    before = {path: path.read_bytes() for path in only_run().rglob("*") if path.is_file()}
    fit("--trainer.max_steps=2")
    done = fit("--trainer.max_steps=2", LAST)
    assert f"{runs()[1]} is already complete" in done.stdout
    assert len(runs()) == 2
    assert all(path.read_bytes() == content for path, content in before.items())


def test_last_does_not_fall_back_to_an_older_run():
    fit("--trainer.max_steps=4")
    fit("--trainer.max_steps=4", callback("Signal", step=2, name="SIGKILL"), code=-9)
    fit("--trainer.max_steps=4", LAST)
    assert_identical(runs()[0], runs()[2])


def test_a_checkpoint_needs_no_yaml_and_takes_an_overlay():
    fit("--name=whole", "--model.optimizer.lr=0.02")
    interrupt("--model.optimizer.lr=0.02")
    Path("overlay.yaml").write_text("checkpoint_every: 7")
    lightning("fit", "--ckpt_path", checkpoints(only_run())[-1], "--config=overlay.yaml")
    assert_identical(only_run(), only_run("whole"))
    assert 28 in saved_steps(only_run())


def test_a_changed_rate_takes_effect_in_a_child_run():
    fit("--name=whole")
    interrupt()
    resumed = fit(LAST, "--model.optimizer.lr=0.001")
    parent, child = runs()
    assert "model.optimizer.lr: 0.01 -> 0.001" in resumed.stderr
    assert info(child)["tags"]["parent.run"] == parent.name
    rates = curve(only_run("whole"), "train/lr")
    expected = {step: rate / 10 for step, rate in rates.items() if step > 5}
    assert curve(child, "train/lr") == pytest.approx(expected)
    assert curve(child)[6] == curve(only_run("whole"))[6]
    assert saved_steps(parent) == [5]
    assert "already complete" in fit(LAST, "--model.optimizer.lr=0.001").stdout

    lightning("fit", "--config", child / "config.yaml")
    assert_identical(runs()[2], child)


def test_a_child_that_died_before_saving_starts_again_from_its_parent():
    fit("--trainer.max_steps=4")
    longer = [LAST, "--trainer.max_steps=8"]
    fit(*longer, callback("Signal", step=6, name="SIGKILL"), code=-9)
    fit(*longer)
    parent, _, restarted = runs()
    assert list(curve(restarted)) == [5, 6, 7, 8]
    assert info(restarted)["tags"]["parent.run"] == parent.name
    fit("--ckpt_path", checkpoints(parent)[-1], "--trainer.max_steps=8", "--name=undisturbed")
    assert_identical(restarted, only_run("undisturbed"))


def test_annealing_on_other_data_with_another_batch_and_optimizer():
    fit("--trainer.max_steps=4")
    Path("text.txt").write_text(TEXT)
    changes = ["--data.train=text.txt", "--data.batch_size=4", "--model.optimizer=Muon"]
    changes += ["--model.schedule=WarmupStableDecay", "--model.schedule.decay_fraction=0.5"]
    fit(LAST, "--trainer.max_steps=8", *changes)
    child = runs()[1]
    assert curve(child, "train/lr") == pytest.approx({5: 0.0075, 6: 0.005, 7: 0.0025, 8: 0})
    assert curve(child, "train/tokens")[8] == (4 * 12 + 4 * 4) * 64
    windows = (len(TEXT) + 1 - curve(child, "val/tokens")[8]) // 64
    assert float(info(child)["tags"]["data.epochs.text"]) == pytest.approx(16 / windows, rel=1e-3)
    saved = load(checkpoints(child)[-1])["optimizer_states"][0]
    assert saved["class"].endswith("Muon") and saved["state"]["lm_head.weight"]["step"] == 4


def test_a_change_with_no_steps_left_is_not_ignored():
    fit("--trainer.max_steps=2")
    refused = fit(LAST, "--trainer.max_steps=2", "--model.optimizer.lr=0.5", code=1)
    assert "model.optimizer.lr" in refused.stderr and "trainer.max_steps" in refused.stderr


def test_an_earlier_checkpoint_branches_off():
    fit()
    fit("--ckpt_path", checkpoints(only_run())[0])
    parent, child = runs()
    assert curve(child) == {step: loss for step, loss in curve(parent).items() if step > 15}


def test_changes_that_would_spoil_the_weights_are_refused():
    Path("text.txt").write_text(TEXT)
    interrupt("--data.train=text.txt")
    resume = [LAST, "--data.train=text.txt"]
    for change, shown in [
        ("--model.config.n_embd=64", "model.config.n_embd: 32 there, 64 here"),
        ("--data.tokenizer=bpe:300", "tokenizer differs"),
        (f"--model.init_from={only_run()}", "init_from"),
    ]:
        assert shown in fit(*resume, change, code=1).stderr
    Path("text.txt").write_text(TEXT.replace("1", "2"))
    assert "corpus has changed" in fit(*resume, code=1).stderr
    assert "corpus has changed" in fit(*resume, "--trainer.max_steps=40", code=1).stderr
    Path("text.txt").write_text(TEXT)
    fit(*resume)
    assert info(only_run())["status"] == "FINISHED"


def test_two_processes_cannot_write_to_one_run():
    first = Command("fit", *QUICK, callback("Pause", step=20))
    wait_until(Path("paused").exists)
    assert "Another process is writing" in fit(LAST, code=1).stderr
    Path("paused").unlink()
    first.wait()
    assert list(curve(only_run())) == list(range(1, 31))


def test_init_from_every_kind_of_weights():
    fit("--trainer.max_steps=3")
    weights = load(checkpoints(only_run())[-1])["state_dict"]
    bare = {key.removeprefix("model."): value for key, value in weights.items()}
    torch.save(bare, "bare.pt")
    torch.save({f"_orig_mod.{key}": value for key, value in bare.items()}, "compiled.pt")
    Path("folder").mkdir()
    save_file(weights, "folder/model.safetensors")
    frozen = ["--trainer.max_steps=1", "--model.optimizer.lr=0", "--name=child"]
    for source in [only_run(), checkpoints(only_run())[-1], "bare.pt", "compiled.pt", "folder"]:
        fit(*frozen, f"--model.init_from={source}")
        assert curve(runs("child")[-1], "val/loss") == {1: curve(only_run(), "val/loss")[3]}
    torch.save(golden.WEIGHTS, "other.pt")
    assert "(61, 32) there, (257, 32) here" in fit("--model.init_from=other.pt", code=1).stderr


def test_a_resume_does_not_need_the_weights_that_the_run_began_with():
    fit("--trainer.max_steps=1", "--name=base")
    start = f"--model.init_from={only_run('base')}"
    interrupt(start)
    shutil.rmtree("runs/base")
    fit(start, LAST)
    assert info(only_run())["status"] == "FINISHED"
