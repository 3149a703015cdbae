import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from lilm_lightning.checkpoints.checkpoint import Checkpoint
from lilm_lightning.errors import UserError
from lilm_lightning.model.layers import Block
from lilm_lightning.release import TrainedModel
from lilm_lightning.release.export.to_folder import export
from lilm_lightning.runs.run_folder import RunFolder
from tests import golden
from tests.processes import QUICK, REPOSITORY, fit, lightning
from tests.records import checkpoints, curve, only_run
from tests.release.models import untrained

OUT = Path("out")


def contents(folder=OUT):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_the_folder_has_our_code_and_the_references_keys():
    trained = untrained()
    export(trained, OUT)
    assert set(load_file(OUT / "model.safetensors")) == {f"model.{key}" for key in golden.WEIGHTS}
    for source in (REPOSITORY / "lilm_lightning/model").glob("[!_]*.py"):
        assert (OUT / source.name).read_bytes() == source.read_bytes()
    assert not any("from lilm_lightning" in path.read_text() for path in OUT.glob("*.py"))
    assert len({path.stat().st_mode for path in OUT.iterdir()}) == 1
    config = json.loads((OUT / "config.json").read_text())
    assert config["export_format"] == 3
    assert config["tokenizer_fingerprint"] == trained.tokenizer.fingerprint
    for name, weight in Checkpoint.find(OUT, for_init=True).weights_for(trained.model).items():
        assert weight.equal(trained.model.get_parameter(name))


def test_a_transformers_too_old_for_our_code_is_named_and_stops_nothing(run, command, monkeypatch):
    monkeypatch.setattr("transformers.__version__", "5.17.0")
    printed = command("export", "--ckpt_path", run, "--out", OUT).out
    assert "Not checked" in printed and "5.27 or newer" in printed
    assert (OUT / "model.safetensors").is_file()


def test_the_card_has_the_checkpoints_results_and_no_local_path(run, command, training_folder):
    RunFolder(run).metrics.append(30, {"eval/<b>|x/acc": 0.5, "eval/<b>|x/acc_stderr": 0.125})
    command("export", "--ckpt_path", checkpoints(run)[0], "--out", OUT)
    card, losses = (OUT / "README.md").read_text(), curve(run, "val/loss")
    assert f"| val/loss | {losses[30]:.4f} |" in card
    assert r"| eval/\<b\>\|x/acc | 0.5000 | 0.1250 |" in card
    assert all(fact in card for fact in ("lr: 0.01", "train: corpus.jsonl", "23,040 tokens"))
    for private in (training_folder.parent.name, "private/", str(Path.cwd()), str(REPOSITORY)):
        assert not any(private.encode() in content for content in contents().values())


def test_the_card_keeps_settings_as_text_and_secrets_out():
    trained = untrained()
    sources = [{"path": "https://me:hunter2@host/a/b.txt?sig=hunter2", "separator": "</d>\n```"}]
    data = {"train": sources, "val": "C:\\Users\\me\\val.txt", "tokenizer": "~/me/tokens/"}
    trainer = {"logger": {"init_args": {"api_key": "hunter2"}}}
    schedule = {"class_path": "mine.Watched", "init_args": {"api_key": "hunter2"}}
    late = [{"path": "https://hunter2@host/me/late.txt?auth=hunter2", "weight": 3}]
    stages = {"main": {"steps": 9}, "anneal": {"data.train": late, "model.schedule": schedule}}
    model = {"optimizer": {"class_path": "mine.Remote", "init_args": {"token": "hunter2"}}}
    settings = {
        "name": "[x](y)",
        "data": data,
        "trainer": trainer,
        "stages": stages,
        "model": model,
    }
    trained.checkpoint.settings = settings
    export(trained, OUT)
    card = (OUT / "README.md").read_text()
    assert not re.search(r"hunter2|host|\bme\b", card)
    assert all(part in card for part in (r"# \[x\](y)", "````yaml", "b.txt", "val.txt", "</d>"))
    assert "  anneal:\n    data.train:\n    - path: late.txt\n      weight: 3" in card


def test_a_runs_objective_is_named_in_the_card_and_never_needed(run, command):
    content = torch.load(checkpoints(run)[-1])
    late = {"steps": 9, "model.objective": {"class_path": "gone.ZLoss"}}
    content["experiment"]["settings"]["stages"] = {"main": {"steps": 51}, "late": late}
    content["experiment"]["tags"]["code.stages.late.model.objective"] = "0" * 32
    torch.save(content, checkpoints(run)[-1])
    assert not command("generate", "--ckpt_path", run, "--max_new_tokens=1").err
    command("export", "--ckpt_path", run, "--out", OUT, "--skip_check")
    assert "on next-token prediction and the objective ZLoss" in (OUT / "README.md").read_text()


def test_the_card_names_a_users_feed_forward(monkeypatch):
    Path("squared.py").write_text(
        "from torch import nn\n"
        "class Squared(nn.Module):\n"
        "    def __init__(self, config): super().__init__()\n"
        "    def forward(self, x): return x.relu().square()\n"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    export(untrained(feed_forward="squared.Squared"), OUT)
    assert "each with Squared as its feed-forward" in (OUT / "README.md").read_text()


def test_an_export_has_its_history_and_none_of_the_text(command):
    words = [f"confidential{number}" for number in range(400)]
    Path("secret.jsonl").write_text(
        "".join(json.dumps({"text": f"{w} " * 5}) + "\n" for w in words)
    )
    fit("--data.train=secret.jsonl", "--trainer.max_steps=2", "--trainer.precision=32-true")
    command("export", "--ckpt_path=last", "--out", OUT)
    ours, exported = (
        TrainedModel.load("last").checkpoint.history,
        Checkpoint.find(OUT, for_init=True).history,
    )
    assert ours.hold_out
    assert (exported.step, exported.hold_out) == (2, [])
    assert "history.json" in (OUT / "SHA256SUMS").read_text()
    assert not any(b"confidential" in content for content in contents().values())
    assert b"secret" not in contents()["history.json"]


def test_only_an_untouched_export_of_the_same_model_is_replaced(run, command):
    def refused(checkpoint, folder=OUT):
        before = contents(folder)
        err = command("export", "--ckpt_path", checkpoint, "--out", folder, code=1).err
        assert contents(folder) == before
        return err

    OUT.mkdir()
    command("export", "--ckpt_path", run, "--out", OUT)
    RunFolder(run).metrics.append(60, {"eval/later/acc": 1})
    command("export", "--ckpt_path", run, "--out", OUT)
    assert "eval/later/acc" in (OUT / "README.md").read_text()
    assert "another model" in refused(checkpoints(run)[0])
    for name in ("README.md", "notes.txt", ".hidden"):
        changed = Path(shutil.copytree(OUT, f"with-{name}"))
        (changed / name).write_text("mine")
        assert name in refused(run, changed)
    assert "step-0000030.ckpt" in refused(run, run / "checkpoints")
    assert (
        "is a file" in command("export", "--ckpt_path", run, "--out", run / "run.json", code=1).err
    )
    with pytest.raises(UserError, match=r"as --model\.init_from"):
        TrainedModel.load(OUT / "model.safetensors")


def test_a_failed_export_leaves_nothing(monkeypatch):
    def full_disk(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("lilm_lightning.release.export.to_folder.save_file", full_disk)
    with pytest.raises(UserError, match="No space left"):
        export(untrained(), OUT)
    assert not OUT.exists()


def test_a_mixer_that_is_in_no_file_is_refused(monkeypatch):
    monkeypatch.setattr(Block, "kinds", dict(Block.kinds))

    class Mine(Block, kind="mine"):
        def mix(self, x, rotation):
            return x

    with pytest.raises(UserError, match="Mine is defined outside"):
        export(untrained(layer_types=["mine"]), OUT)


@pytest.mark.parametrize("tokenizer", ["bytes", "bpe:300"])
def test_an_export_alone_starts_a_run(command, tokenizer):
    Path("val.txt").write_text("import os\n" * 20)
    same = ["--data.val=val.txt", "--trainer.precision=32-true"]
    fit(*same, f"--data.tokenizer={tokenizer}", "--trainer.max_steps=2")
    command("export", "--ckpt_path=last", "--out", OUT)
    lightning("validate", *QUICK, *same, f"--model.init_from={OUT}", f"--data.tokenizer={OUT}")
    (scored,) = curve(only_run("smoke-validate"), "val/loss").values()
    assert scored == pytest.approx(curve(only_run(), "val/loss")[2], abs=1e-6)
