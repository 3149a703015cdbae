"""What a checkpoint passes on to the runs that go on from it."""

import shutil
from pathlib import Path

import pytest
import torch
import yaml

from lilm_lightning.runs.run_folder import RunFolder
from tests.processes import callback, lightning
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
from tests.texts import tiny_experiment

LAST = "--ckpt_path=last"
WSD = "--model.schedule={class_path: WarmupStableDecay, decay_fraction: 0.5, warmup_steps: 1}"


@pytest.fixture
def fit():
    config = tiny_experiment("checkpoint_every: 2\n")
    return lambda *flags, **options: lightning("fit", config, *flags, **options)


def stop(step, name="SIGTERM"):
    return callback("Signal", step=step, name=name)


def test_retention_keeps_what_was_started_from_the_end_of_the_plateau_and_multiples(fit):
    same = [WSD, "--trainer.max_steps=22", "--keep_checkpoints=1", "--data.val_fraction=0"]
    fit(*same, "--keep_every=9", stop(4), code=143)
    fit(*same, "--ckpt_path=tiny", "--name=child", "--trainer.max_steps=5")
    fit(*same, LAST, stop(6), code=143)
    fit("--model.init_from=tiny", "--name=tuned", "--data.val_fraction=0")
    assert "keep_every stays 9" in fit(*same, LAST).stderr
    assert saved_steps(only_run("tiny")) == [4, 6, 9, 11, 18, 22]


def test_the_checkpoint_of_a_live_run_is_kept_before_the_text_is_read(fit):
    fit(stop(4), code=143)
    run = RunFolder(only_run("tiny"))
    run.claim()
    run.update("RUNNING")
    Path("broken.jsonl").write_text("{")
    said = fit("--ckpt_path=tiny", "--name=child", "--data.train=broken.jsonl", code=1).stderr
    assert "broken.jsonl" in said
    assert (run.path / "kept" / "step-0000004").exists()


def test_a_resume_keeps_as_many_as_before_until_a_flag_or_an_edit_says_otherwise(fit):
    Path("keep.yaml").write_text("keep_checkpoints: 2")
    same = ["--config=keep.yaml", "--trainer.max_steps=16", "--data.val_fraction=0", LAST]
    fit(*same, "--keep_checkpoints=100", stop(6), code=143)
    fit(*same, stop(10), code=143)
    assert saved_steps(only_run("tiny")) == [2, 4, 6, 8, 10]
    Path("keep.yaml").write_text("keep_checkpoints: 3")
    fit(*same, stop(12), code=143)
    assert saved_steps(only_run("tiny")) == [8, 10, 12]
    fit(*same, "--keep_checkpoints=1")
    assert saved_steps(only_run("tiny")) == [16]


def test_a_value_that_a_file_has_had_before_deletes_no_checkpoint(fit):
    same = ["--config=keep.yaml", "--checkpoint_every=1", "--trainer.max_steps=8", LAST]
    for step, count in (1, 1), (2, 2), (4, 50):
        Path("keep.yaml").write_text(f"keep_checkpoints: {count}")
        fit(*same, stop(step), code=143)
    Path("keep.yaml").write_text("keep_checkpoints: 2")
    assert "keep_checkpoints stays 50" in fit(*same).stderr
    assert saved_steps(only_run("tiny")) == list(range(1, 9))


def test_extending_names_the_jump_and_the_checkpoint_that_avoids_it(fit):
    fit(WSD, "--trainer.max_steps=10", "--keep_checkpoints=1")
    longer = [WSD, "--trainer.max_steps=30"]
    said = fit(*longer, LAST).stderr
    assert "The rate jumps from 0 to 0.01." in said
    smooth = said.partition("--ckpt_path ")[2].split()[0]
    assert smooth.endswith("step-0000005.ckpt")
    assert "jumps" not in fit(*longer, "--ckpt_path", smooth).stderr
    fit(*longer, "--name=whole")
    branch, whole = runs("tiny")[-1], only_run("whole")
    assert curve(branch)[30] == curve(whole)[30]
    ids = [info(run)["tags"]["experiment.id"] for run in (whole, branch, runs("tiny")[1])]
    assert ids[0] == ids[1] != ids[2]


def test_a_child_may_have_a_longer_context(fit):
    fit("--model.config.max_seq_len=16")
    longer = ["--data.seq_len=64", "--model.config.max_seq_len=64", "--model.config.rope_theta=5e4"]
    for flags in [LAST, "--trainer.max_steps=8"], ["--model.init_from=tiny"]:
        said = fit(*longer, *flags).stderr
        assert ("a new pass starts" in said) is (flags[0] == LAST)  # The second reads on.
        config = load(checkpoints(runs("tiny")[-1])[-1])["hyper_parameters"]["config"]
        assert (config["rope_theta"], config["max_seq_len"]) == (5e4, 64)


def test_first_weights_are_pinned_when_a_run_starts(fit):
    fit("--name=base", stop(2), code=143)
    fit("--model.init_from=runs/base", "--name=whole")
    fit("--model.init_from=runs/base", stop(1, "SIGKILL"), code=-9)
    fit("--name=base", LAST)
    fit("--model.init_from=runs/base", LAST)
    lightning("fit", "--config", only_run("whole") / "config.yaml", "--name=again")
    for run in runs("tiny")[-1], only_run("again"):
        assert_identical(run, only_run("whole"))

    torch.save(load(checkpoints(only_run("base"))[0])["state_dict"], "w.pt")
    start = ["--model.init_from=w.pt", "--name=bare", LAST]
    assert "does not say what" in fit(*start, stop(1, "SIGKILL"), code=-9).stderr
    torch.save(load(checkpoints(only_run("base"))[-1])["state_dict"], "w.pt")
    assert "has changed since the run began" in fit(*start, code=1).stderr


def test_an_export_passes_on_where_its_model_stands(fit, command):
    bpe = ["--data.tokenizer=bpe:280", "--data.train={path: a.jsonl, max_tokens: 1500}"]
    fit(*bpe, callback("NoteRows"))
    command("export", "--ckpt_path=tiny", "--out=out")
    start = [*bpe[1:], "--model.init_from=out", "--data.tokenizer=out", "--trainer.max_steps=3"]
    fit(*start, callback("NoteRows"))
    rows = Path("rows").read_text().split()
    assert len(set(rows)) == len(rows) == 9 * 8
    assert len({info(run)["tags"]["data.val.fingerprint"] for run in runs("tiny")}) == 1


def test_a_foreign_hugging_face_folder_is_refused(fit):
    Path("gpt").mkdir()
    Path("gpt/config.json").write_text('{"model_type": "gpt2", "n_layer": 12}')
    Path("gpt/model.safetensors").touch()
    assert "its model_type is 'gpt2'" in fit("--model.init_from=gpt", code=1).stderr


def test_moved_text_is_the_same_run_and_edited_text_is_refused_by_every_command(fit):
    fit(stop(2), code=143)
    Path("a.jsonl").rename("moved.jsonl")
    fit("--data.train=moved.jsonl", LAST)
    assert info(only_run("tiny"))["status"] == "FINISHED"
    Path("moved.jsonl").write_text(Path("moved.jsonl").read_text().replace("a", "b"))
    mixed = "--data.train=[{path: moved.jsonl, weight: 1}, {path: b.jsonl, weight: 2}]"
    for words in ["validate"], ["fit", mixed, "--trainer.max_steps=9"]:
        assert "corpus has changed" in lightning(*words, "--ckpt_path=tiny", code=1).stderr


def test_batches_are_skipped_once(fit):
    fit(callback("NoteRows"), "--trainer.max_steps=12", "--keep_checkpoints=9")
    expected = Path("rows").read_text().split()[5 * 8 :]
    Path("rows").unlink()
    skipping = ["--data.skip_batches=3", "--trainer.max_steps=9", callback("NoteRows")]
    fit(*skipping, "--ckpt_path", checkpoints(only_run("tiny"))[0], stop(4), code=143)
    fit(*skipping, LAST, stop(6), code=143)
    fit(*skipping, LAST)
    assert Path("rows").read_text().split() == expected and len(runs("tiny")) == 2
    assert "needs a checkpoint" in fit("--data.skip_batches=1", code=1).stderr


def test_a_warm_up_that_outlasts_the_run_is_pointed_out(fit):
    assert "warm-up of 50 steps" in fit("--model.schedule.warmup_steps=50").stderr


MARKER = """\
from pathlib import Path
from lightning.pytorch import Callback
from lilm_lightning.optim import Cosine
Path("imported").touch()
class Note(Callback): pass
class Rate(Cosine): pass
"""


def imports(*words, code=0):
    """Whether the command imported marker.py, and what it said."""
    Path("imported").unlink(missing_ok=True)
    done = lightning(*words, code=code, env={"PYTHONPATH": str(Path.cwd())})
    return Path("imported").exists(), done.stderr


def test_ones_own_classes_resume_unasked_and_their_edits_start_a_new_run(fit):
    Path("marker.py").write_text(MARKER)
    own = ["--model.schedule=marker.Rate", "--trainer.callbacks+=marker.Note"]
    imports("fit", "--config=tiny.yaml", *own, stop(2), code=143)
    shutil.move("runs", "moved")
    was_imported, said = imports("fit", "--ckpt_path=moved/tiny", stop(4), code=143)
    assert was_imported and "Continuing" in said
    Path("marker.py").write_text(MARKER.replace("(Cosine): pass", "(Cosine): final = 1"))
    assert "model.schedule: its source code" in imports("fit", "--ckpt_path=moved/tiny")[1]


def test_someone_elses_run_imports_nothing_until_the_class_is_named(fit, monkeypatch):
    Path("marker.py").write_text(MARKER)
    with monkeypatch.context() as theirs:
        theirs.setenv("XDG_STATE_HOME", str(Path("their-home").resolve()))
        own = ["--model.schedule=marker.Rate", "--trainer.callbacks+=marker.Note", stop(2)]
        imports("fit", "--config=tiny.yaml", *own, "--trainer.default_root_dir=theirs", code=143)
    shutil.move("theirs", "runs")
    quiet = ["--ckpt_path=tiny", "--trainer.logger=false"]
    for words in ["validate", *quiet], ["inspect", "--step=1", quiet[0]], ["generate", quiet[0]]:
        assert not imports(*words)[0]
    was_imported, said = imports("fit", *quiet, code=1)
    assert not was_imported and "--model.schedule marker.Rate" in said
    was_imported, said = imports("fit", *quiet, "--model.schedule=Cosine")
    assert not was_imported and "trainer.callbacks is left out" in said


SPEC = {"class_path": "marker.Note"}


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("trainer.callbacks", [SPEC]),
        ("trainer.plugins", "marker.Note"),
        ("data.val", SPEC),
        ("data.val", yaml.safe_dump(SPEC)),
        ("trainer.precision", SPEC),
        ("stages", {"one": {"steps": 9, "model": {"schedule": "marker.Rate"}}}),
    ],
)
def test_an_altered_checkpoint_imports_nothing_even_in_ones_own_folder(fit, key, value):
    Path("marker.py").write_text(MARKER)
    fit(stop(2), code=143)
    content = load(path := checkpoints(only_run("tiny"))[-1])
    *sections, name = key.split(".")
    settings = content["experiment"]["settings"]
    (settings[sections[0]] if sections else settings)[name] = value
    torch.save(content, path)
    for command in ("fit", "validate"):
        was_imported, said = imports(
            command, "--ckpt_path=tiny", "--trainer.logger=false", code=None
        )
        assert not was_imported and "Traceback" not in said


def test_test_scores_the_mean_of_the_last_checkpoints(fit):
    fit()
    saved = [load(path)["state_dict"] for path in checkpoints(only_run("tiny"))[-2:]]
    torch.save({key: (saved[0][key] + saved[1][key]) / 2 for key in saved[0]}, "mean.pt")
    same = ["test", "--config=tiny.yaml", "--data.test=b.jsonl"]
    assert "steps 4 and 6" in lightning(*same, "--ckpt_path=tiny", "--average=2").stderr
    lightning(*same, "--model.init_from=mean.pt")
    lightning(*same, "--ckpt_path=tiny")
    by_hand, newest = ([*curve(run, "test/loss").values()] for run in runs("tiny-test"))
    averaged = [*curve(only_run("tiny-test-average2"), "test/loss").values()]
    assert averaged == pytest.approx(by_hand, abs=1e-6) and averaged != pytest.approx(newest)


def test_a_resume_without_the_yaml_does_not_make_it_look_edited(fit):
    Path("keep.yaml").write_text("keep_checkpoints: 1")
    same = ["--config=keep.yaml", "--data.val_fraction=0", "--trainer.max_steps=8"]
    fit(*same, "--keep_checkpoints=9", stop(2), code=143)
    lightning("fit", "--ckpt_path=tiny", stop(4), code=143)
    fit(*same, LAST)
    assert saved_steps(only_run("tiny")) == [2, 4, 6, 8]


def test_last_passes_over_a_dead_child_once_its_parent_has_gone_on(fit):
    fit(stop(2), code=143)
    parent = only_run("tiny")
    fit(LAST, "--data.batch_size=4", stop(3, "SIGKILL"), code=-9)
    fit("--ckpt_path", parent, stop(4), code=143)
    assert f"Continuing {parent} from step 4" in fit(LAST).stderr


def test_a_skip_that_stays_in_the_command_is_not_repeated_by_later_branches(fit):
    fit(stop(2), code=143)
    skip = [LAST, "--data.skip_batches=3"]
    fit(*skip, stop(4), code=143)
    fit(*skip, "--trainer.max_steps=9", stop(6), code=143)
    assert "Continuing" in fit(*skip, "--trainer.max_steps=9").stderr


def test_the_architecture_and_rope_theta_come_with_the_weights():
    config = tiny_experiment()
    lightning("fit", config, "--model.config.rope_theta=500")
    parent = only_run("tiny")
    shape = load(checkpoints(parent)[-1])["hyper_parameters"]["config"]
    Path("more.yaml").write_text(
        "model: {config: {resid_dropout_p: 0.2}, init_from: tiny}\n"
        "data: {train: b.jsonl, tokenizer: bytes, seq_len: 16, batch_size: 4}\n"
        "trainer: {max_steps: 4, logger: false}\n"
    )
    lightning("fit", "--config=more.yaml", callback("Signal", step=2), code=143)
    lightning("fit", "--config=more.yaml", "--ckpt_path=last")
    tuned = load(checkpoints(only_run("more"))[-1])["hyper_parameters"]["config"]
    assert (tuned["rope_theta"], tuned["resid_dropout_p"]) == (500, 0.2)
    assert tuned["n_embd"] == shape["n_embd"]


def test_another_choice_of_files_keeps_as_many_checkpoints(fit):
    Path("few.yaml").write_text("keep_checkpoints: 1")
    Path("many.yaml").write_text("keep_checkpoints: 100")
    same = ["--config=few.yaml", "--checkpoint_every=1", "--trainer.max_steps=8", LAST]
    fit(*same, stop(1), code=143)
    fit(*same, "--config=many.yaml", stop(3), code=143)
    Path("copy.yaml").write_text((only_run("tiny") / "config.yaml").read_text())
    assert "stays 100" in fit("--config=copy.yaml", LAST, stop(5), code=143).stderr
    assert "stays 100" in fit(*same).stderr
    assert saved_steps(only_run("tiny")) == list(range(1, 9))
