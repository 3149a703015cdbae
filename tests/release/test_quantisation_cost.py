"""A quantised export says what it cost, by the run's own validation."""

import shutil
from pathlib import Path

import gguf
import pytest

from lilm_lightning.release.export.quantisation_cost import Change
from lilm_lightning.runs.scores import Examples
from lilm_lightning.training import held_out
from tests.dialogues import random_dialogues, write_dialogues
from tests.published_models import save_model
from tests.records import curve, only_run
from tests.texts import random_documents, tiny_experiment, write_documents

WIDE = ["--model.config.n_embd=32", "--model.config.intermediate_size=32"]
PREFIX = "lilm.quantisation_cost."


def exported(command, *flags, model="tiny", out="out.gguf"):
    """Give what the command printed, and the cost that the file records."""
    words = [f"--ckpt_path={model}", f"--out={out}", "--dtype=q4_0", "--skip_check", *flags]
    printed = command("export", *words).out
    fields = gguf.GGUFReader(out if out.endswith(".gguf") else f"{out}/model.gguf").fields
    cost = {k.removeprefix(PREFIX): v.contents() for k, v in fields.items() if PREFIX in k}
    return printed, cost


def logged(key):
    return pytest.approx([*curve(only_run("tiny"), key).values()][-1], abs=6e-5)


def test_the_loss_is_the_runs_and_outlives_its_corpus(command, monkeypatch):
    write_documents("private.jsonl", random_documents(80))
    command("fit", tiny_experiment(), *WIDE, f"--data.train={Path('private.jsonl').resolve()}")
    Path("private.jsonl").unlink()
    monkeypatch.setenv("LILM_CACHE", str(Path("empty").resolve()))
    printed, cost = exported(command, "--format=gguf", out="out")
    assert cost["loss.before"] == logged("val/loss")
    assert 0 < abs(cost["loss.after"] - cost["loss.before"]) < 0.1
    assert cost["loss.measured_on"] == f"all {curve(only_run('tiny'), 'val/tokens')[6]:,.0f} tokens"
    for text in (printed, Path("out/README.md").read_text()):
        assert all(f"{cost[f'loss.{key}']:.4f}" in text for key in ("before", "after"))
    assert exported(command, "--format=gguf", out="out")[1] == cost


def test_a_large_text_is_sampled_from_end_to_end(command, monkeypatch):
    command("fit", tiny_experiment(), *WIDE)
    # Its end is far harder than its start.
    write_documents("long.jsonl", [*random_documents(140), *["§" * 2000] * 5])
    _, whole = exported(command, "--held_out=long.jsonl")
    monkeypatch.setattr(held_out, "MOST_TOKENS", 10_240)
    _, sample = exported(command, "--held_out=long.jsonl", out="sample.gguf")
    assert sample["loss.measured_on"] == "10,240 tokens, 1 batch in 4"
    start = write_documents("start.jsonl", random_documents(140))
    _, first = exported(command, f"--held_out={start}", out="start.gguf")
    loss = whole["loss.before"]
    assert abs(sample["loss.before"] - loss) < abs(first["loss.before"] - loss) / 3


def test_answers_are_scored_as_in_the_run_while_their_rows_are_there(command, monkeypatch):
    write_dialogues("q.jsonl", [["a", text[:9]] for _, text in random_dialogues(100, 0, 1)])
    Path("lengths.py").write_text("def total(answer, record): return sum(map(ord, answer)) % 7")
    stages = "{one: {steps: 2}, two: {steps: 4, data.train: q.jsonl, data.seq_len: 64}}"
    scorers = "--evaluate.answers=exact_match,lengths.total"
    command("fit", tiny_experiment(), *WIDE, f"--stages={stages}", scorers)
    _, cost = exported(command)
    assert cost["loss.before"] == logged("val/loss")
    assert cost["later_stage_loss.before"] == logged("val/answer_loss")
    assert cost["total.before"] == logged("val/total") and "exact_match.after" in cost
    count = round(curve(only_run("tiny"), "val/answers")[6])
    assert cost["total.measured_on"] == f"{count} of {count} conversations"

    monkeypatch.setattr(held_out, "MOST_TOKENS", 1)
    assert exported(command, out="one.gguf")[1]["total.measured_on"].startswith(f"1 of {count} ")
    Path("q.jsonl").unlink()
    printed, cost = exported(command, out="gone.gguf")
    assert "answers were not scored" in printed and "--held_out" in printed
    assert "loss.after" in cost and "total.after" not in cost


@pytest.mark.parametrize("model", ["base", "tiny"])
def test_without_held_out_text_it_is_written_and_names_the_option(command, model, monkeypatch):
    config = tiny_experiment()
    if model == "base":
        save_model("base")
    else:
        command("fit", config, f"--data.val={shutil.copy('b.jsonl', 'moved.jsonl')}")
        Path("moved.jsonl").unlink()
        monkeypatch.setenv("LILM_CACHE", str(Path("empty").resolve()))
    printed, cost = exported(command, model=model)
    assert "was not measured" in printed and "--held_out FILE" in printed and not cost
    assert b"moved.jsonl" not in Path("out.gguf").read_bytes()
    assert "loss.after" in exported(command, "--held_out=c.jsonl", model=model, out="c.gguf")[1]
    words = [f"--ckpt_path={model}", "--out=no.gguf", "--dtype=q8_0", "--held_out=typo.txt"]
    assert "typo.txt" in command("export", *words, code=1).err
    assert not Path("no.gguf").exists()


def test_the_standard_error_is_that_of_the_paired_differences():
    before, after = Examples([0, 10, 20], [1, 1, 1]), Examples([1, 12, 23], [1, 1, 1])
    assert Change.between(before, after, "")[:3] == pytest.approx((10, 12, 3**-0.5))
