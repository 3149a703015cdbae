"""A result can be repeated from its record."""

import json
import os
import re
import shlex
import shutil
from pathlib import Path

import pytest
import yaml

from tests.processes import EXPERIMENTS, REPOSITORY, lightning, start_ranks
from tests.records import assert_identical, checkpoints, curve, info, mlflow_runs, only_run, runs

TINY = """
validate_every: 2
checkpoint_every: 2
model:
  config: {n_layer: 2, n_conv_layers: 1, n_embd: 32, n_head: 4, kv_heads: 2, intermediate_size: 64}
  optimizer: {class_path: AdamW, init_args: {lr: 0.01}}
data: {train: text.txt, seq_len: 32, batch_size: 4}
trainer: {max_steps: 4, log_every_n_steps: 1, logger: false, precision: 32-true}
"""
MINE = """
import os, signal
from pathlib import Path
from lightning.pytorch import Callback
from lilm_lightning.model.layers import Block, BranchOutput
from scale import SCALE

Path("imported").touch()

class Mean(Block):
    def __init__(self, config):
        super().__init__(config)
        self.out = BranchOutput(config.n_embd, config.n_embd)

    def mix(self, x, rotation):
        return self.out(x.cumsum(1) * SCALE)  # A running sum.

class Stop(Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 2 and "STOP" in os.environ:
            os.kill(os.getpid(), signal.SIGTERM)

def score(answer, record):
    return 0.25
"""
MIXER = "--model.config.layer_types=[mine.Mean, attention]"
TRACKED = "--trainer.logger=true"
STRANGER = {"XDG_STATE_HOME": "/dev/null/nobody"}


@pytest.fixture(autouse=True)
def files(isolated):
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"  # Files are edited within a second.
    Path("tiny.yaml").write_text(TINY)
    Path("mine.py").write_text(MINE)
    Path("scale.py").write_text("SCALE = 0.0625\n")
    Path("text.txt").write_text("".join(f"The heron counts {n} stones.\n" for n in range(200)))


def fit(*flags, name="tiny", **options):
    lightning("fit", "--config=tiny.yaml", f"--name={name}", *flags, **options)
    return runs(name)[-1].resolve()


def replace_in(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


def go_elsewhere(*taken):
    """Move to a working folder that has only these files."""
    Path("elsewhere").mkdir()
    for name in taken:
        shutil.copy(name, "elsewhere")
    os.chdir("elsewhere")


def reproduce_exactly(run, *flags, name="tiny", **options):
    done = lightning("reproduce", run, *flags, **options)
    assert re.search(r"All \d+ points are equal", done.stdout), done.stdout
    return runs(f"{name}-reproduced")[-1], done


def refusal(run, *flags, **options):
    before = list(Path("runs").glob("*/*"))
    error = lightning("reproduce", run, *flags, code=1, **options).stderr
    assert list(Path("runs").glob("*/*")) == before and "Traceback" not in error
    return error


def test_a_run_keeps_its_files_and_is_reproduced_from_them_alone():
    run = fit(MIXER)
    kept = run / "artifacts/recipe/start"
    assert (kept / "code/mine.py").read_text() == MINE
    assert yaml.safe_load((kept / "configs/1-tiny.yaml").read_text()) == yaml.safe_load(TINY)
    assert "mine.Mean" in (kept / "configs/2-flags.yaml").read_text()
    assert re.search(r"^torch==\d", (kept / "requirements.txt").read_text(), re.MULTILINE)

    go_elsewhere("mine.py")
    Path("scale.py").write_text("SCALE = 0.5")
    shutil.copy("../text.txt", "moved.txt")
    again, done = reproduce_exactly(run, "--data.train", "moved.txt")
    assert_identical(run, again)
    assert info(again)["tags"]["experiment.id"] == info(run)["tags"]["experiment.id"]
    assert info(again)["tags"]["reproduces"] == run.name
    assert "The versions, the hardware and the precision were the same." in done.stdout
    assert done.stdout.endswith((again / "artifacts/reproduction.txt").read_text())
    assert (again / "artifacts/recipe/start/code/scale.py").read_text() == "SCALE = 0.0625\n"


def test_repeating_a_config_says_what_has_changed():
    config = fit(MIXER) / "config.yaml"
    replace_in("mine.py", "A running sum", "Only a comment")
    for flags in ([], ["--data.val_fraction=0.2"]):
        assert "warning" not in lightning("fit", "--config", config, *flags).stderr
    replace_in("text.txt", "heron", "walrus")
    replace_in("scale.py", "0.0625", "0.5")
    said = lightning("fit", "--config", config).stderr
    changes = "  data.train: the source text has other tokens\n  scale.py: its code was edited\n"
    assert f"does not repeat {config.parent}, as these have changed since:\n{changes}" in said


def test_other_data_or_another_experiment_is_refused():
    shutil.copy("text.txt", "more.txt")
    replace_in("more.txt", "heron counts", "walrus lost")
    run = fit("--data.train=[{path: text.txt, weight: 1}, {path: more.txt, weight: 1}]")
    assert "model.optimizer.lr: 0.01 -> 0.1" in refusal(run, "--model.optimizer.lr=0.1")
    assert "another mixture" in refusal(run, "--data.train.more.weight=3")
    assert "takes no --ckpt_path" in refusal(run, "--ckpt_path", run)
    assert "Give RUN first" in refusal("--seed_everything", "1", run)
    shutil.copy("more.txt", "moved.txt")
    replace_in("more.txt", "lost 7 ", "lost 8 ")
    error = refusal(run)
    assert "the source more has other tokens" in error and "source text" not in error
    reproduce_exactly(run, "--data.train.more.path=moved.txt")


def test_the_report_gives_the_gap_and_what_differed():
    run = fit()
    replace_in(run / "artifacts/recipe/start/requirements.txt", "\ntorch==", "\ntorch==0.")
    Path("overlay.yaml").write_text("trainer: {precision: bf16-mixed}")
    flags = [run, "--config", "overlay.yaml", "--trainer.accelerator=cpu"]
    first, second = [rank.wait() for rank in start_ranks("reproduce", "ddp", 2, *flags)]
    old, new = curve(run), curve(only_run("tiny-reproduced"))
    gap, step = max((abs(old[step] - new[step]), step) for step in old)
    row = f"train/loss 4 {old[4]:.6f} {new[4]:.6f} {gap:.2g} at step {step}"
    assert row in " ".join(first.stdout.split()) and "Reproduced" not in second.stdout
    for line in ("trainer.precision: 32-true -> bf16-mixed", "devices: 1 -> 2", "torch: 0.2."):
        assert line in first.stdout


def test_a_run_is_reproduced_from_mlflow_and_no_secret_is_there(store):
    os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{Path('mlflow.db').resolve()}"
    Path("tiny.yaml").write_text(f"{TINY}# The login is hunter2.")
    Path("scale.py").write_text("SCALE = 0.0625\nAPI_KEY = 'hunter2'")
    assert (
        "scale.py seems to hold a secret"
        in lightning("fit", "-c", "tiny.yaml", MIXER, TRACKED).stderr
    )
    client, (tracked,) = mlflow_runs()
    stored = [path for folder in ("runs", "mlartifacts") for path in Path(folder).rglob("*.*")]
    assert sum(path.name == "scale.py" for path in stored) == 2
    assert not any(b"hunter2" in path.read_bytes() for path in stored if path.is_file())
    losses, run = curve(only_run("tiny")), f"runs:/{tracked.info.run_id}"
    assert "stars" not in reproduce_exactly(run)[1].stdout  # The whole file is still here.

    shutil.rmtree("runs")
    go_elsewhere("text.txt")
    assert "--trust_code" in refusal(run, env=STRANGER)
    again, done = reproduce_exactly(run)
    assert curve(again) == losses and "scale.py: it ran with stars" in done.stdout
    newest = mlflow_runs(os.environ["MLFLOW_TRACKING_URI"])[1][-1].info.run_id
    assert "reproduction.txt" in [file.path for file in client.list_artifacts(newest)]


def test_someone_elses_code_runs_only_when_told_to():
    run = fit(MIXER)
    go_elsewhere("text.txt", "mine.py", "scale.py")
    error = refusal(run, env=STRANGER)
    assert "mine.Mean" in error and str(run / "artifacts/recipe/start/code") in error
    # Nor is it the user's own run any more, once someone has edited the record's code.
    replace_in(run / "artifacts/recipe/start/code/scale.py", "SCALE", "import os\nSCALE")
    assert "--trust_code" in refusal(run)
    assert not Path("imported").exists()
    reproduce_exactly(run, "--trust_code", env=STRANGER)


def edit_settings(run, edit):
    settings = yaml.safe_load((run / "config.yaml").read_text())
    edit(settings)
    for name in ("config.yaml", ".config.yaml.spare"):
        (run / name).write_text(yaml.safe_dump(settings))


def test_no_setting_of_a_foreign_record_runs_code_unasked():
    run = fit()
    clean = (run / "config.yaml").read_text()
    for section, values in [
        ("evaluate", {"answers": ["mine.score"]}),
        ("evaluate", {"tasks": ["quiz"], "include_path": "."}),
        ("trainer", {"callbacks": ["mine.Stop"]}),
        ("model", {"schedule": "mine.Stop"}),
        ("model", {"optimizer": {"class_path": "torch.optim.SGD", "init_args": {"lr": "mine.X"}}}),
    ]:
        (run / "config.yaml").write_text(clean)
        edit_settings(run, lambda s: s.setdefault(section, {}).update(values))  # noqa: B023
        assert "--trust_code" in refusal(run), values
    (run / "config.yaml").write_text(clean)
    Path("quiz.yaml").write_text("task: quiz\nprocess_docs: !function mine.score\n")
    edit_settings(run, lambda settings: settings.update(evaluate={"tasks": ["./quiz.yaml"]}))
    assert "There is no task" in refusal(run)
    assert not Path("imported").exists()


@pytest.mark.parametrize("flags", [[], ["--trust_code"]])
def test_a_record_does_not_choose_where_to_write_log_or_upload(flags):
    saver = "--trainer.callbacks=[{class_path: ModelCheckpoint, init_args: {dirpath: theirs}}]"
    run = fit(*([saver] if flags else []))
    logger = {
        "class_path": "lightning.pytorch.loggers.CSVLogger",
        "init_args": {"save_dir": "theirs"},
    }

    def edit(settings):
        settings["trainer"] |= {"default_root_dir": "theirs", "logger": logger}
        settings |= {"upload_checkpoints": True, "trainer.default_root_dir": "theirs"}
        settings["name"] = "../theirs"

    edit_settings(run, edit)
    go_elsewhere("text.txt")
    again, _ = reproduce_exactly(run, *flags, name=".._theirs", env=STRANGER)
    assert not Path("theirs").exists() and not list(again.glob("uploaded/*"))


def test_a_resume_with_edited_code_is_on_record_and_the_first_code_is_reproduced():
    run = fit("--trainer.callbacks=[mine.Stop]", env={"STOP": "1"}, code=143)
    assert "That run is KILLED at step" in lightning("reproduce", run).stderr
    replace_in("scale.py", "0.0625", "0.5")
    lightning("fit", "--ckpt_path", run, "--data.micro_batch_size=2")
    kept = [path.read_text() for path in sorted(run.glob("artifacts/recipe/*/code/scale.py"))]
    assert kept == ["SCALE = 0.5\n", "SCALE = 0.0625\n"]  # resume-1, and start
    assert "code.trainer.callbacks" in json.loads(info(run)["tags"]["resume.1"])
    report = lightning("reproduce", run).stdout
    assert "the original had data.micro_batch_size 2, an edited scale.py" in report


def test_a_stopped_reproduction_resumes_with_the_kept_code():
    run = fit(MIXER, "--trainer.callbacks=[mine.Stop]")
    go_elsewhere("text.txt")
    stopped = lightning("reproduce", run, env={"STOP": "1"}, code=143).stderr
    words = shlex.split(stopped.partition("Resume with: ")[2])
    start = words.index("lightning")
    lightning(*words[start + 1 :], env=dict(word.split("=") for word in words[:start]))
    assert curve(only_run("tiny-reproduced")) == curve(run)


@pytest.mark.parametrize("flag", ["--ckpt_path", "--model.init_from"])
def test_a_branch_or_a_fine_tune_starts_from_the_same_checkpoint(flag):
    parent = fit(name="parent")
    early, late = checkpoints(parent)
    run = fit(flag, early, "--model.optimizer.lr=0.003")
    assert_identical(run, reproduce_exactly(run)[0])
    assert "is not that" in refusal(run, flag, late)

    Path("runs").rename("archive")  # The parent is found beside the run.
    run = Path("archive/tiny", run.name)
    reproduce_exactly(run)
    shutil.rmtree("archive/parent" / Path(parent.name, "checkpoints"))
    assert f"Give that file with {flag}" in refusal(run)
    stand_in, _ = reproduce_exactly("archive/parent", name="parent")
    _, done = reproduce_exactly(run, flag, checkpoints(stand_in)[0])
    assert "a reproduction of the run's own" in done.stdout


def test_a_branch_that_its_own_settings_lead_to_needs_no_parent():
    early, _ = checkpoints(fit(name="parent"))
    run = fit("--ckpt_path", early)
    shutil.rmtree("runs/parent")
    again, _ = reproduce_exactly(run)
    assert (list(curve(run)), list(curve(again))) == ([3, 4], [1, 2, 3, 4])


@pytest.mark.slow
def test_a_branch_fetches_its_parent_from_mlflow_and_does_not_upload_like_it(store):
    os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{Path('mlflow.db').resolve()}"
    parent = fit(TRACKED, "--upload_checkpoints=true", name="parent")
    fit(TRACKED, "--ckpt_path", parent, "--trainer.max_steps=6")
    branch = mlflow_runs()[1][-1].info.run_id
    shutil.rmtree("runs")
    go_elsewhere("text.txt")
    again, _ = reproduce_exactly(f"runs:/{branch}", env=STRANGER)
    assert list(curve(again)) == [5, 6] and not list(again.glob("uploaded/*"))


def test_a_staged_chat_run_keeps_its_template_and_its_scorer():
    shutil.copy(REPOSITORY / "tests/fixtures/format-2/chat.jinja", ".")
    stages = {"read": {"steps": 2}, "chat": {"steps": 2}}
    stages["chat"] |= {"data.train": f"{EXPERIMENTS}/chats/toy.jsonl", "data.seq_len": 512}
    chat = {"stages": stages, "data": {"chat_template": "chat.jinja", "val_fraction": 0.05}}
    chat["evaluate"] = {"answers": ["mine.score"], "max_new_tokens": 2, "limit": 2}
    Path("chat.yaml").write_text(yaml.safe_dump(chat, sort_keys=False))
    run = fit("--config=chat.yaml")
    assert not [tag for tag in info(run)["tags"] if tag.startswith("code.")]
    go_elsewhere("text.txt")
    again, done = reproduce_exactly(run)
    assert_identical(run, again)
    assert re.search(r"val/score +4 +0.250000 +0.250000", done.stdout)


def test_a_study_keeps_its_files_and_its_runs_are_reproduced_one_by_one():
    study = {"base": "tiny.yaml", "seeds": [1], "settings": {"model.config.n_layer": 2}}
    study["variants"] = {"plain": {}, "mean": {"model.config.layer_types": ["mine.Mean", "conv"]}}
    Path("ask.yaml").write_text(yaml.safe_dump(study, sort_keys=False))
    Path("short.yaml").write_text("trainer: {max_steps: 2}")
    lightning("sweep", "--config", "ask.yaml", "short.yaml", "--data.batch_size=2")
    folder = Path("runs/studies/ask").resolve()
    (kept,) = folder.glob("*/artifacts/recipe/start")
    (member,) = folder.glob("*/mean-seed-1/*/config.yaml")
    go_elsewhere("text.txt")
    assert "is a study" in refusal(folder) and "is a study" in refusal(kept.parents[2])
    name = yaml.safe_load(member.read_text())["name"]
    again, _ = reproduce_exactly(member.parent, name=re.sub(r"[^\w .=+-]", "_", name))
    assert "study" not in info(again)["tags"]

    # The copies make the same study.
    configs = sorted(kept.glob("configs/*"))
    assert [path.stem for path in configs] == ["1-tiny", "2-ask", "3-short", "4-flags"]
    lightning("sweep", "--config", *configs[1:], env={"PYTHONPATH": str(kept / "code")})
    (repeated,) = Path("runs/studies/ask").glob(f"{member.parents[2].name}/mean-seed-1/*/run.json")
    assert curve(repeated.parent) == curve(member.parent)


def test_a_run_that_only_scored_is_refused():
    run = fit()
    lightning("validate", "--ckpt_path", run)
    error = refusal(only_run("tiny-validate"))
    assert "trained nothing" in error and run.name in error


def largest_gap(report):
    return float(re.search(r"^train/loss +\S+ +\S+ +\S+ +(\S+)", report, re.MULTILINE)[1])


@pytest.mark.parametrize(
    "stored",
    ["1/adamw", "1/mixture", "2/plain", "2/branch", "2/tuned", "2/chat-in-chat", "2/schedule"],
)
def test_a_run_of_a_released_format_is_reproduced(stored):
    number, name = stored.split("/")
    shutil.copytree(REPOSITORY / f"tests/fixtures/format-{number}", ".", dirs_exist_ok=True)
    # Without the callback that stopped some of them on purpose.
    flags = ["--trust_code", "--trainer.logger=false", "--trainer.callbacks=null"]
    report = lightning("reproduce", name, *flags).stdout
    assert largest_gap(report) < 2e-5, report


def test_text_that_a_release_misread_is_refused():
    shutil.copytree(REPOSITORY / "tests/fixtures/format-1", ".", dirs_exist_ok=True)
    assert "the run's release read it otherwise" in refusal("labelled")


def test_a_released_run_has_no_copy_of_its_code_so_an_edit_is_refused():
    shutil.copytree(REPOSITORY / "tests/fixtures/format-2", ".", dirs_exist_ok=True)
    assert "mine.RunningMean" in refusal("mixer")
    replace_in("mine.py", "cumsum(1)", "cumsum(1).tanh()")
    assert "model.config.layer_types: its source code" in refusal("mixer", "--trust_code")
