import codecs
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pytest

from lilm_lightning import LilmConfig
from lilm_lightning.cli.main import main
from lilm_lightning.config.settings import deciding_values
from lilm_lightning.config.yaml_file import flatten
from lilm_lightning.training.build import read_request
from tests.processes import EXPERIMENTS, SMOKE, fit, lightning
from tests.records import curve, only_run

SMOKE_TEXT = (EXPERIMENTS / "smoke.yaml").read_text()


def settings(*arguments):
    return flatten(read_request("fit", list(map(str, arguments))).settings.as_dict())


def write(name, text):
    Path(name).write_text(text)
    return ["--config", name]


@pytest.mark.parametrize("path", sorted(EXPERIMENTS.glob("hardware/*.yaml")), ids=lambda p: p.name)
def test_no_overlay_changes_the_experiment(path):
    base = ["--config", EXPERIMENTS / "lilm1-200m.yaml"]
    plain, overlaid = settings(*base), settings(*base, "--config", path)
    assert plain != overlaid
    # The experiment leaves the precision to the machine.
    assert deciding_values(plain) == deciding_values(overlaid | {"trainer.precision": None})


def test_the_full_size_experiment_is_the_reference():
    request = read_request("fit", ["--config", str(EXPERIMENTS / "lilm1-200m.yaml")])
    assert request.settings.model.config == asdict(LilmConfig())


def test_later_files_win_and_flags_win_wherever_they_stand():
    overlay = write("b.yaml", "data.seq_len: 8\ndata: {batch_size: 2}\nmodel:\ntrainer:\n")
    parsed = settings("--data.batch_size=3", "--model.optimizer.lr", "3e-4", *SMOKE, *overlay)
    assert (parsed["data.seq_len"], parsed["data.batch_size"]) == (8, 3)
    assert (parsed["model.optimizer.lr"], parsed["model.config.n_layer"]) == (3e-4, 2)
    assert parsed["name"] == "smoke"


@pytest.mark.parametrize(
    ("flags", "path", "cap"),
    [
        (["--data.train.max_tokens=9"], "python-stdlib", 9),
        (["--data.train.path=2024"], "2024", 200000),
        (["--data.train.max_tokens=9", "--data.train=[old] a.txt"], "[old] a.txt", 9),
        (["--data.train={path: a.txt, encoding: latin-1}"], "a.txt", None),
    ],
)
def test_flags_reach_the_options_of_a_source(flags, path, cap):
    parsed = settings(*SMOKE, *flags)
    assert (parsed["data.train.path"], parsed["data.train.max_tokens"]) == (path, cap)


def test_a_negative_clipping_limit_means_none():
    for name, limit in (("negative", -1), ("zero", 0)):
        fit(f"--name={name}", f"--trainer.gradient_clip_val={limit}", "--trainer.max_steps=3")
    assert curve(only_run("negative")) == curve(only_run("zero"))


def test_another_class_keeps_given_arguments_but_not_the_old_defaults():
    flags = ["--model.optimizer.momentum=0.5", "--model.optimizer=SGD"]
    parsed = settings(*SMOKE, *flags, "--model.schedule=WarmupStableDecay")
    assert parsed["model.optimizer"] == "torch.optim.SGD"
    assert (parsed["model.optimizer.lr"], parsed["model.optimizer.weight_decay"]) == (0.01, 0)
    assert parsed["model.schedule.final_ratio"] == 0


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + SMOKE_TEXT.encode(),
        SMOKE_TEXT.encode("utf-16"),
        SMOKE_TEXT.replace("\n", "\r\n").encode(),
        SMOKE_TEXT.replace("0.01", "1e-2").encode(),
        SMOKE_TEXT.replace("init_args: {lr: 0.01}", "lr: 0.01").encode(),
    ],
    ids=["bom", "utf-16", "crlf", "exponent", "no-init-args"],
)
def test_a_yaml_file_as_people_save_it(saved):
    Path("smoke.yaml").write_bytes(saved)
    assert settings("--config=smoke.yaml") == settings(*SMOKE)


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        (["--model.config.n_layr=3"], "Did you mean model.config.n_layer?"),
        (["--model.config.n_lay=3"], "no setting model.config.n_lay."),
        (["--config=typo.yaml"], "no setting data.batchsize.\nDid you mean data.batch_size?"),
        (["--config=moved.yaml"], "Did you mean trainer.max_steps?"),
        (["--config=source.yaml"], "max_tokens?"),
        (["--config=twice.yaml"], "twice.yaml, line 2"),
        (["--config=tabs.yaml"], "tabs.yaml, line 2"),
        (["--config=absent.yaml"], "no config file absent.yaml"),
        (["--model.optimizer.weight_decy=0"], "Did you mean weight_decay?"),
        (["--model.optimizer=Moon"], "AdamW, Muon"),
        (["--model.optimizer.lr=abc"], "model.optimizer.lr has a value that does not fit.\nExp"),
        (["--validate_every=null"], "validate_every is empty"),
        (["--model.optimizer.lr=-1"], "lr is -1"),
        (["--model.schedule.final_ratio=2"], "final_ratio is 2"),
        (["--data.seq_len=many"], "data.seq_len"),
        (["--data.train=absent.txt"], "absent.txt"),
        (["--data.train=short.txt"], "data.seq_len"),
        (["--data.seq_len=128"], "max_seq_len"),
        (["--model.config.vocab_size=100"], "the tokenizer has 257"),
        (["--model.config.n_conv_layers=3"], "n_conv_layers is 3"),
        (["--trainer.accumulate_grad_batches=2"], "data.micro_batch_size"),
        (["--trainer.val_check_interval=5"], "validate_every"),
        (["--trainer.max_steps=-1"], "trainer.max_steps"),
        (["--trainer.accelerator=abacus"], "abacus"),
        (["--trainer.strategy=fsdp", "--trainer.precision=16-mixed"], "float16"),
        (["--ckpt_path=absent"], "no checkpoint or run folder at absent"),
        (["--name=../x"], "slashes"),
        (["--model.schedule=null"], "model.schedule is empty"),
        (["--model.optimizer.init_args=3"], "init_args is 3"),
        (["--config=flat.yaml"], "model is 'small'"),
        (["--data.train=[a.txt, b.txt]", "--data.train.weight=1"], "whole list"),
    ],
)
def test_a_mistake_gets_a_few_lines_and_leaves_nothing_behind(arguments, shown):
    write("typo.yaml", "data: {batchsize: 1}")
    write("moved.yaml", "max_steps: 1")
    write("source.yaml", "data: {train: [{path: a, max_token: 1}]}")
    write("twice.yaml", "name: a\nname: b")
    write("tabs.yaml", "data:\n\tseq_len: 1")
    write("flat.yaml", "model: small")
    write("short.txt", "Too short.")
    refused = lightning("fit", *SMOKE, *arguments, code=1)
    assert shown in refused.stderr
    assert len(refused.stderr.splitlines()) <= 4, refused.stderr
    assert not Path("runs").exists() and not Path("mlflow.db").exists()


def test_validate_and_test_need_only_the_checkpoint():
    fit("--data.tokenizer=bpe:300", "--trainer.max_steps=3")
    run, quiet = only_run(), "--trainer.logger=false"
    lightning("validate", "--ckpt_path", run, quiet)
    assert curve(only_run("smoke-validate"), "val/loss") == curve(run, "val/loss")
    assert "--data.test FILE" in lightning("test", "--ckpt_path", run, code=1).stderr
    write("text.txt", "def main(): pass")
    tested = lightning("test", "--ckpt_path=last", "--name=smoke", "--data.test=text.txt", quiet)
    assert f"{curve(only_run('smoke-test'), 'test/bits_per_byte')[3]:.4f}" in tested.stdout
    assert "needs trained weights" in lightning("validate", *SMOKE, code=1).stderr


def test_fast_dev_run_leaves_nothing_behind():
    tried = lightning("fit", *SMOKE, "--trainer.fast_dev_run=2", "--data.micro_batch_size=5")
    assert "Finished at step 2" in tried.stdout
    assert not Path("runs").exists()


def test_prepare_reports_each_source():
    write("text.txt", "é" * 500 + "\n")
    data = ["--data.train=text.txt", "--data.val=text.txt"]
    row = lightning("prepare", *SMOKE, *data).stdout.splitlines()[1]
    assert row.split() == ["train", "text", "1", "1,002", "1.00"]


def test_init_keeps_the_users_edits():
    Path("experiments").mkdir()
    write("experiments/smoke.yaml", "mine")
    assert main(["init"]) == 0
    assert Path("experiments/smoke.yaml").read_text() == "mine"
    assert Path("experiments/hardware/ddp.yaml").is_file()


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "lilm_lightning", "--help"]
    shown = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in shown.stderr.splitlines()}
    assert "fit" in shown.stdout and "lilm_lightning.errors" in imported
    assert not imported & {"torch", "lightning", "mlflow", "datasets", "numpy"}


def test_a_commands_help_comes_from_the_signatures():
    assert "Sequences per optimizer step" in lightning("fit", "--help").stdout
    assert "momentum" in lightning("fit", "--model.optimizer.help=lilm_lightning.optim.Muon").stdout
