"""Every export works as --ckpt_path."""

import shutil
from contextlib import suppress
from pathlib import Path

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file

from lilm_lightning.checkpoints.checkpoint import Checkpoint
from lilm_lightning.checkpoints.stock.architecture import Inexact
from lilm_lightning.data.tokens.gguf_record import pack_record, read_gguf
from lilm_lightning.errors import UserError
from lilm_lightning.release import TrainedModel
from lilm_lightning.release.export import to_gguf
from lilm_lightning.release.export.to_folder import export
from tests.dialogues import random_dialogues, write_dialogues
from tests.published_models import save_model
from tests.records import curve, only_run, runs
from tests.release.runtimes import HYBRID, MAPPINGS, ODD_SHAPES, random_model
from tests.texts import tiny_experiment

WIDE = ["--model.config.n_embd=32", "--model.config.intermediate_size=32"]
QUIET = "--trainer.logger=false"
SHAPES = MAPPINGS | ODD_SHAPES | {"gated with a bias": MAPPINGS["lfm2"] | {"conv_bias": True}}
SHAPES["qwen2"] = MAPPINGS["llama"] | {"qkv_bias": True}
SHAPES["llama3"] = MAPPINGS["llama"] | {"rope_factor": 8.0, "rope_original_len": 16}


def last(name, key):
    return [*curve(runs(name)[-1], key).values()][-1]


def recorded(file, key):
    return gguf.GGUFReader(file).fields[f"lilm.quantisation_cost.{key}"].contents()


@pytest.mark.parametrize("shape", SHAPES)
def test_every_stock_layout_gives_back_the_model(shape):
    trained, ids = random_model(**SHAPES[shape]), torch.arange(0, 257, 8)[None]
    with suppress(Inexact):
        to_gguf.export_gguf(trained, Path("out.gguf"))
    with suppress(Inexact):
        export(trained, Path("out"), stock=True)
    outs = [out for out in ("out.gguf", "out") if Path(out).exists()]
    assert outs
    for out in outs:
        logits = TrainedModel.load(out, device="cpu").model(ids)
        torch.testing.assert_close(logits, trained.model(ids)[..., :257], rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "flags", [["--out=out"], ["--out=out", "--format=transformers"], ["--out=out", "--format=gguf"]]
)
def test_it_chats_validates_and_trains_on_as_its_run_does(command, flags):
    write_dialogues("q.jsonl", [["a", text[:9]] for _, text in random_dialogues(100, 0, 1)])
    data = ["--data.train=q.jsonl", "--data.seq_len=64"]
    command("fit", tiny_experiment(), *data, "--data.tokenizer=bpe:280")
    command("export", "--ckpt_path=tiny", *flags, "--skip_check")
    asked = ["--prompt=a", "--seed=1", "--max_new_tokens=8"]
    answer = command("chat", "--ckpt_path=tiny", *asked).out
    assert answer.strip() and command("chat", "--ckpt_path=out", *asked).out == answer
    # A hold-out that was chosen anew would be larger.
    command("validate", "--ckpt_path=out", data[0], "--data.val_fraction=0.3", QUIET)
    for key in ("val/loss", "val/tokens"):
        assert last("out-validate", key) == pytest.approx(last("tiny", key), abs=1e-5)
    more = ["--data.batch_size=8", "--trainer.max_steps=1", "--name=more", QUIET]
    command("fit", "--ckpt_path=out", *data, *more)
    shutil.rmtree("out")
    assert "already complete" in command("fit", "--ckpt_path=more").out


@pytest.mark.parametrize("is_imported", [False, True])
def test_test_agrees_with_the_cost_that_export_gave(command, is_imported):
    flags = [tiny_experiment(), *WIDE, "--data.isolate_documents=true"]
    if is_imported:
        save_model("base", hidden_size=32, intermediate_size=32)
        flags = ["--model.init_from=base", "--data.train=a.jsonl", "--data.seq_len=8", QUIET]
        flags += ["--name=tiny", "--trainer.max_steps=1", "--trainer.precision=32-true"]
    command("fit", *flags, "--data.batch_size=8")
    command("export", "--ckpt_path=tiny", "--out=q.gguf", "--dtype=q4_0", "--held_out=b.jsonl")
    for given, name, key in ("tiny", "tiny", "before"), ("q.gguf", "q", "after"):
        command("test", f"--ckpt_path={given}", "--data.test=b.jsonl", QUIET)
        (loss,) = curve(only_run(f"{name}-test"), "test/loss").values()
        assert recorded("q.gguf", f"loss.{key}") == pytest.approx(loss, abs=6e-5)
    assert last("q-test", "test/loss") != last("tiny-test", "test/loss")


def test_adapters_come_back_merged(command):
    command("fit", tiny_experiment(), *WIDE)
    tuning = ["--model.init_from=tiny", "--model.lora.rank=2", "--name=tuned"]
    command("fit", "--config=tiny.yaml", *WIDE, *tuning)
    command("export", "--ckpt_path=tuned", "--out=q.gguf", "--dtype=q8_0", "--skip_check")
    command("validate", "--ckpt_path=q.gguf", "--data.train=a.jsonl", QUIET)
    for name, key in ("tuned", "before"), ("q-validate", "after"):
        assert recorded("q.gguf", f"loss.{key}") == pytest.approx(last(name, "val/loss"), abs=6e-5)


def test_an_export_is_exported_again():
    to_gguf.export_gguf(random_model(**HYBRID), Path("first.gguf"))
    export(TrainedModel.load("first.gguf", device="cpu"), Path("out"))
    assert "It is first, converted" in Path("out/README.md").read_text()


def test_a_folder_whose_filler_may_have_been_trained_is_refused():
    export(random_model(**HYBRID), Path("out"), stock=True)
    weights = load_file("out/model.safetensors")
    save_file({key: weight + 0.1 for key, weight in weights.items()}, "out/model.safetensors")
    with pytest.raises(UserError, match="only as it was exported"):
        Checkpoint.find("out")


def test_a_cut_gguf_is_refused():
    to_gguf.export_gguf(random_model(), Path("out.gguf"))
    Path("cut.gguf").write_bytes(Path("out.gguf").read_bytes()[:-999])
    with pytest.raises(UserError, match=r"Cannot read cut\.gguf as a GGUF"):
        Checkpoint.find("cut.gguf")


def test_a_gguf_imports_no_class_that_it_names(command, monkeypatch):
    tiny_experiment()
    Path("theirs.py").write_text("open('imported', 'w').close()")
    trained = random_model(**HYBRID)
    to_gguf.export_gguf(trained, Path("plain.gguf"))
    _, record = read_gguf(Path("plain.gguf"))
    record["config"]["lilm_config"]["feed_forward"] = "theirs.Network"
    monkeypatch.setattr(to_gguf, "_record", lambda _: pack_record(record))
    to_gguf.export_gguf(trained, Path("out.gguf"))
    for words in ["generate"], ["test", "--data.test=a.jsonl"]:
        assert "not imported unasked" in command(*words, "--ckpt_path=out.gguf", code=1).err
    with pytest.raises(UserError, match=r"theirs\.Network"):
        _ = Checkpoint.find("out.gguf").weights
    assert not Path("imported").exists()
