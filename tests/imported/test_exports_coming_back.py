"""`model.init_from` takes an export with all that it needs, as it takes the run."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch import Trainer

from lilm_lightning import LilmDataModule, LilmModule
from lilm_lightning.checkpoints.checkpoint import Checkpoint
from lilm_lightning.data.tokens.published import load_pretrained
from lilm_lightning.model import LilmConfig
from tests.dialogues import random_dialogues, write_dialogues
from tests.processes import REPOSITORY
from tests.published_models import edit_json, save_model, save_tokenizer
from tests.records import curve, info, only_run, runs
from tests.texts import TINY, tiny_experiment

FORMATS = ["lilm", "transformers"]
TERSE = "{% for m in messages %}{{ m.content }}<|end|>{% endfor %}"
DATA = "--config=data.yaml"


@pytest.fixture(autouse=True)
def experiment(isolated):
    tiny_experiment()
    Path("tiny.yaml").write_text(TINY.replace("n_conv_layers: 1", "n_conv_layers: 0"))
    Path("data.yaml").write_text(TINY[TINY.index("data:") :])


def exported(command, form, *flags):
    command("fit", "--config=tiny.yaml", *flags)
    command("export", "--ckpt_path=tiny", f"--format={form}", "--out=out", "--skip_check")
    return "--model.init_from=out"


def scores(run):
    return [[*curve(run, key).values()][-1] for key in ("val/loss", "val/tokens")]


def validated(command, *flags):
    assert "does not say" not in command("validate", DATA, "--name=back", *flags).err
    return pytest.approx(scores(runs("back-validate")[-1]), abs=1e-5)


def tokenizer_tag(name):
    return info(runs(name)[-1])["tags"]["data.tokenizer.fingerprint"]


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("tokenizer", ["bytes", "bpe:280"])
@pytest.mark.parametrize("chats", [False, True])
def test_it_brings_its_tokenizer_template_and_hold_out(command, form, tokenizer, chats):
    data, template, named = [], [], f"--data.tokenizer={tokenizer}"
    if chats:
        write_dialogues("q.jsonl", [["a", text[:9]] for _, text in random_dialogues(100, 0, 1)])
        Path("terse.jinja").write_text(TERSE)
        data, template = ["--data.train=q.jsonl"], ["--data.chat_template=terse.jinja"]
    start = exported(command, form, named, *data, *template)
    expected = scores(only_run("tiny"))
    # A hold-out that was chosen anew would be larger.
    assert validated(command, start, *data, "--data.val_fraction=0.3") == expected
    assert tokenizer_tag("back-validate") == tokenizer_tag("tiny")
    assert validated(command, start, *data, named) == expected
    assert tokenizer_tag("back-validate") == tokenizer_tag("tiny")


@pytest.mark.parametrize("form", FORMATS)
def test_its_first_yaml_goes_on_to_other_text_and_the_run_outlives_it(command, form):
    flags = ["--config=tiny.yaml", "--data.train=b.jsonl", "--data.tokenizer=bpe:280"]
    start = exported(command, form, flags[-1])
    command("fit", *flags, start, "--name=named")
    command("fit", *flags[:-1], start, "--name=unnamed")
    assert scores(only_run("named")) == scores(only_run("unnamed"))
    assert "differs" in command("fit", *flags, start, "--data.tokenizer=bpe:270", code=1).err
    shutil.rmtree("out")
    save_tokenizer("out")
    for name in ("named", "unnamed"):
        assert "already complete" in command("fit", f"--ckpt_path={name}").out


def test_compare_ranks_a_run_its_export_and_a_run_with_the_exports_tokenizer(command):
    exported(command, "transformers", "--data.tokenizer=bpe:280")
    command("fit", "--config=tiny.yaml", "--data.tokenizer=out", "--name=other")
    names = ("tiny", "out", "other")
    # The run keeps its float32, and an export would be scored in the CPU's default precision.
    flags = ["--data.test=b.jsonl", "--trainer.logger=false", "--trainer.precision=32-true"]
    for name in names:
        command("test", f"--ckpt_path={name}", *flags)
    command("compare", *(f"{name}-test" for name in names), "--metric=test/loss")
    ours, copy = (curve(only_run(f"{name}-test"), "test/loss") for name in names[:2])
    assert [*copy.values()] == pytest.approx([*ours.values()], abs=1e-5)


def test_an_edited_tokenizer_json_is_obeyed(command):
    exported(command, "lilm")
    assert load_pretrained("out").encode("A") == [65]
    edit_json("out/tokenizer.json", normalizer={"type": "Lowercase"})
    assert load_pretrained("out").encode("A") == [97]


def test_a_chat_models_export_lends_its_tokenizer_to_new_weights(command):
    write_dialogues("q.jsonl", [["a", text[:9]] for _, text in random_dialogues(100, 0, 1)])
    Path("terse.jinja").write_text(TERSE)
    exported(command, "lilm", "--data.train=q.jsonl", "--data.chat_template=terse.jinja")
    for name, text in (("plain", "a.jsonl"), ("chat", "q.jsonl")):
        flags = [f"--name={name}", f"--data.train={text}", "--data.tokenizer=out"]
        command("fit", "--config=tiny.yaml", *flags)
        command("fit", f"--ckpt_path={name}", "--trainer.max_steps=7")
        assert tokenizer_tag(name) == tokenizer_tag("tiny")


def test_an_export_of_an_imported_model_keeps_the_defaults_of_a_fine_tune(command):
    save_model("base", tokenizer={"adds_start": True, "eos": "</s>"})
    command("export", "--ckpt_path=base", "--out=out", "--skip_check")
    for name in ("base", "out"):
        command("fit", DATA, f"--model.init_from={name}", f"--name=from-{name}")
    one, other = only_run("from-base"), only_run("from-out")
    models = [yaml.safe_load((run / "config.yaml").read_text())["model"] for run in (one, other)]
    assert models[0] | {"init_from": "out"} == models[1]
    assert curve(one) == curve(other)


def test_a_plain_trainer_starts_and_ends_texts_as_the_command_does(command):
    save_model("base", tokenizer={"adds_start": True, "eos": "</s>"})
    module = LilmModule(LilmConfig(**Checkpoint.find("base").config), init_from="base")
    data = LilmDataModule("a.jsonl", val_fraction=0.1, tokenizer="base", seq_len=16)
    trainer = Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    (found,) = trainer.validate(module, data, verbose=False)
    command("validate", DATA, "--model.init_from=base")
    expected = pytest.approx(scores(only_run("base-validate")), abs=1e-5)
    assert [found["val/loss"], found["val/tokens"]] == expected


def test_a_tokenizer_that_was_only_saved_again_is_the_same(command):
    save_tokenizer("own")
    command("fit", "--config=tiny.yaml", "--data.tokenizer=own")
    file = Path("own/tokenizer.json")
    spec = json.loads(file.read_text())
    file.write_text(json.dumps(spec, sort_keys=True), encoding="utf-16")
    assert "already complete" in command("fit", "--ckpt_path=tiny").out
    vocabulary = spec["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    file.write_text(json.dumps(spec))
    assert "tokenizer differs" in command("fit", "--ckpt_path=tiny", code=1).err


def test_an_export_that_cannot_come_back_says_what_can(command):
    def refusal(start):
        return command("fit", DATA, start, code=1).err

    exported(command, "transformers", "--model.config.n_conv_layers=1")
    old = REPOSITORY / "tests/fixtures/format-2/exports"
    for flag in ("--model.init_from", "--ckpt_path"):
        assert "Give the run" in refusal(f"{flag}={old / 'transformers'}")
        assert "is a GGUF without lilm's record" in refusal(f"{flag}={old / 'chat.gguf'}")
    command("export", "--ckpt_path=tiny", "--out=own", "--skip_check")
    for name in ("out", "own"):
        edit_json(f"{name}/config.json", export_format=4)
        assert "export of format 4" in refusal(f"--model.init_from={name}")


def test_a_state_dict_may_lie_beside_a_config_of_its_makers_own(command):
    start = exported(command, "lilm")
    Path("out/config.json").write_text('{"learning_rate": 0.1}')
    weights = Checkpoint.find(f"{start.partition('=')[2]}/model.safetensors", for_init=True)
    saved = Checkpoint.find("tiny")
    found = weights.weights_for(LilmModule(LilmConfig(**saved.config)).model)
    torch.testing.assert_close({f"model.{k}": w for k, w in found.items()}, dict(saved.weights))
