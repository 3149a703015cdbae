"""Studies that name their metrics, or that vary one source."""

import json
from pathlib import Path

import pytest
import yaml

from lilm_lightning.runs.run_folder import RunFolder
from tests.chats import turns
from tests.studies.sweeps import LR, SWEEP, probe, trained, write

# An untrained model seldom writes these, and a trained one little else.
SCORERS = """
def gibberish(answer, record):
    return sum(character not in "ab" for character in answer) + 1 / (1 + len(answer))

def flaws(answer, record):
    return gibberish(answer, record)

flaws.higher_is_better = False

def constant(answer, record):
    return 1
"""
CHAT = {
    "data.train": "chats.jsonl",
    "data.val": "held.jsonl",
    "evaluate.answers": ["exact_match", "mine.gibberish", "mine.flaws", "mine.constant"],
    "evaluate.max_new_tokens": 8,
}


@pytest.fixture
def chats():
    Path("mine.py").write_text(SCORERS)
    for name, numbers in (("chats", range(200)), ("held", range(200, 206))):
        rows = [json.dumps({"messages": turns(f"{n}?", "ab" * 6)}) for n in numbers]
        Path(f"{name}.jsonl").write_text("\n".join(rows))


def rows(command, *flags):
    return json.loads(command("compare", "s", "--format=json", *flags).out)


def chosen(command):
    return [trial["choice"][LR] for trial in rows(command)[0]["trials"] if trial["is_chosen"]]


def test_the_first_metric_tunes_in_the_direction_that_its_scorer_states(chats, sweep, command):
    study = {"tune": {LR: [1e-6, 0.02]}, "variants": {"v": {}}}
    write([1], CHAT, metric=["val/gibberish", "val/loss"], **study)
    printed = sweep()
    assert "val/gibberish" in printed.out.splitlines()[0]
    assert "seed 1: finished, val/gibberish" in printed.err
    assert chosen(command) == [1e-6]
    assert [row["metric"] for row in rows(command)] == ["val/gibberish", "val/loss"]
    assert [row["metric"] for row in rows(command, "--metric=val/flaws")] == ["val/flaws"]
    assert {RunFolder(run).facts().ranked_by for run in trained()} == {"val/gibberish"}
    (verdict,) = Path("runs/studies/s").glob("*/artifacts/verdict.md")
    assert verdict.read_text() == command("compare", "s", "--format=markdown").out
    assert verdict.with_name("plot.png").read_bytes().startswith(b"\x89PNG")

    # The trials serve again. Where they tie, the loss decides.
    write([1], CHAT | {"keep_best": "val/flaws"}, **study)
    sweep()
    assert (rows(command)[0]["metric"], chosen(command)) == ("val/flaws", [0.02])
    write([1], CHAT | {"keep_best": "val/flaws"}, metric="val/constant", **study)
    sweep()
    assert (rows(command)[0]["metric"], chosen(command)) == ("val/constant", [0.02])
    assert len(trained()) == 4


@pytest.mark.slow
def test_a_search_prunes_the_trials_that_are_behind_on_its_metric(sweep, command):
    search = {"trials": 8, "space": {LR: {"low": 1e-6, "high": 0.03, "log": True}}}
    settings = probe("Accuracy") | {
        "trainer.max_steps": 120,
        "validate_every": 30,
        "data.val_max_bytes": 1000,
    }
    write([1], settings, search=search, metric="val/acc")
    sweep()
    trials = rows(command)[1]["trials"]
    assert {trial["state"] for trial in trials} == {"finished", "pruned"}
    rates = [trial["choice"][LR] for trial in trials]
    assert trials[rates.index(min(rates))]["is_chosen"]
    for number, trial in enumerate(trials):
        assert trial["state"] == "finished" or rates[number] > min(rates[:number])


def test_a_task_tunes_and_ranks_without_the_endings_of_its_name(sweep, command, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(Path("huggingface").resolve()))
    Path("tasks").mkdir()
    Path("quiz.txt").write_text("import os\nimport sys\nimport re\nimport io\n")
    task = {"task": "quiz", "dataset_path": "text", "output_type": "loglikelihood_rolling"}
    task |= {"dataset_kwargs": {"data_files": {"test": "quiz.txt"}}, "test_split": "test"}
    Path("tasks/quiz.yaml").write_text(
        yaml.safe_dump(task | {"doc_to_text": "", "doc_to_target": "text"})
    )
    settings = {"evaluate": {"tasks": ["quiz"], "include_path": "tasks", "limit": 3}}
    write(
        [1], settings, metric="eval/quiz/bits_per_byte", tune={LR: [1e-6, 0.02]}, variants={"v": {}}
    )
    sweep()
    (row,) = rows(command)
    assert row["metric"] == "eval/quiz-limit3/bits_per_byte" and chosen(command) == [0.02]
    assert row["mean_low"] < row["mean"] < row["mean_high"]


@pytest.mark.parametrize(
    ("metric", "settings", "variant", "message"),
    [
        ("val/exact_match", {}, {}, "val/exact_match, which the run does not log"),
        ("val/loss, eval/blimp/acc", {}, {}, "eval/blimp/acc, which the run does not log"),
        ("val/flaws", CHAT, {"evaluate.answers": []}, "variant b: the study's metric is val/flaws"),
        ("train/lr", {}, {}, "not known whether more of that is better"),
        ({"val/loss": "lower"}, {}, {}, "metric is {val/loss: lower}"),
        (
            "val/loss",
            {"data.val": "mine.py"},
            {"data.tokenizer": "bpe:260"},
            "metric: val/bits_per_byte",
        ),
        ("val/flaws", CHAT, {"evaluate.limit": 2}, "different conversations"),
    ],
)
def test_a_metric_that_cannot_rank_is_refused_before_training(
    chats, command, metric, settings, variant, message
):
    write([1], settings, metric=metric, variants={"a": {}, "b": variant})
    assert message in command(*SWEEP, code=1).err
    assert not Path("runs").exists()


def test_trials_that_are_older_than_the_metric_are_pointed_out(chats, sweep):
    study = {"tune": {LR: [0.02]}, "variants": {"v": {}}}
    write([1], CHAT | {"evaluate.answers": []}, **study)
    sweep()
    write([1], CHAT, metric="val/flaws", **study)
    assert "1 of its trials ended without val/flaws" in sweep(code=1).out


def test_one_sources_weight_makes_a_grid_and_is_shown_by_its_key(sweep, command):
    for name in ("web", "code"):
        Path(f"{name}.txt").write_text("".join(f"{name} {n}\n" for n in range(2000)))

    def mixture(weight):
        return [{"path": "web.txt", "weight": 1}, {"path": "code.txt", "weight": weight}]

    key = "data.train.code.weight"
    write([1], {"data.train": mixture(1)}, grid={key: [0.5, 3]})
    assert "Settings that differ" not in sweep().out
    found = {row["variant"]: row["settings"] for row in rows(command)}
    assert found == {"code.weight=0.5": {key: 0.5}, "code.weight=3": {key: 3}}

    before = trained()
    write([1], variants={n: {"data.train": mixture(w)} for n, w in (("less", 0.5), ("more", 3))})
    assert "  less: code.weight=0.5\n" in sweep().out
    assert trained() == before
