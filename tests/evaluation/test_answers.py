"""`evaluate.answers` scores what the model says to the conversations that it has not read."""

import json
import math
import random
from pathlib import Path
from statistics import fmean, stdev

import pandas as pd
import pytest

from lilm_lightning import LilmDataModule
from lilm_lightning.data.batches.questions import questions_of
from lilm_lightning.data.read.messages import conversation_of
from lilm_lightning.data.tokens.chat_format import format_of
from lilm_lightning.evaluation.scorers import Record, exact_match, json_match
from lilm_lightning.release import Sampling, TrainedModel, answer
from lilm_lightning.runs.run_folder import RunFolder
from lilm_lightning.runs.scores import read_examples
from tests.chats import TOOL, turns, with_template
from tests.end_to_end.test_manual import examples
from tests.processes import callback, lightning, start_ranks
from tests.records import assert_identical, checkpoints, curve, info, only_run, runs, saved_steps
from tests.scorers import SCORERS, answer_table, answering_experiment, capitals, write_rows
from tests.styles import STYLES, random_record

LEARN = ["--trainer.max_steps=80", "--model.optimizer.lr=0.03", "--model.config.n_embd=16"]
LEARN += ["--model.config.attn_dropout_p=0", "--model.config.resid_dropout_p=0"]


def greedy(run, table, limit=32):
    trained = TrainedModel.load(run)
    asked = [row["question"] for row in table]
    return answer(trained, asked, limit, Sampling(temperature=0))


def noted():
    return [json.loads(line) for line in Path("noted.jsonl").read_text().splitlines()]


def test_the_score_rises_as_the_model_learns_and_is_the_mean_of_its_table(command):
    scorers = "--evaluate.answers=exact_match,mine.first_letter"
    flags = answering_experiment("validate_every: 2\n")
    out = command("fit", *flags, *LEARN, scorers, "--evaluate.max_new_tokens=4").out
    run = only_run("tiny")
    scores, table = curve(run, "val/exact_match"), answer_table(run)
    assert scores[2] < 0.3 and scores[80] > 0.9 and f"{scores[80]:.4f} (standard error" in out
    assert [row["answer"] for row in table] == greedy(run, table, 4)
    assert curve(run, "val/answers")[80] == len(table) == curve(run, "val/answer_tokens")[80] / 3

    step = min(scores, key=lambda step: abs(scores[step] - 0.5))
    rows = json.loads((run / f"artifacts/tables/answers-val-step-{step:07d}.json").read_text())
    table = pd.DataFrame(**rows)
    right = list(map(float, table["answer"] == table["expected"]))
    assert 0 < scores[step] < 1 and scores[step] == fmean(right) == table["exact_match"].mean()
    error = stdev(right) / math.sqrt(len(right))
    assert curve(run, "val/exact_match_stderr")[step] == pytest.approx(error)
    assert sorted(read_examples(RunFolder(run), step, "val/exact_match").sums) == sorted(right)
    letters = table["answer"].str[:1] == table["expected"].str[:1]
    assert curve(run, "val/first_letter")[step] == letters.mean()


def test_the_manuals_scorer():
    names = {}
    exec(*examples("docs/scores.md", "python"), names)
    said = ['{"city": "Oslo"}', '{"city": "Rome"}', "[]", "{}", "Oslo"]
    assert [names["right_city"](text, {"city": "Oslo"}) for text in said] == [1, 0, 0, 0, 0]


def test_scoring_changes_no_training_and_no_identity(command):
    flags = answering_experiment("validate_every: 2\n")
    command("fit", *flags)
    command("fit", *flags, "--evaluate.answers=mine.noted", "--keep_best=val/noted")
    assert_identical(*runs("tiny"))
    assert len({info(run)["tags"]["experiment.id"] for run in runs("tiny")}) == 1


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_a_scorer_gets_the_whole_row_anew_each_time(suffix, command):
    rows = [row | {"number": str(row["number"])} for row in capitals(5, seed=1)]
    write_rows("val.jsonl", rows)
    Path("val.csv").write_text(pd.DataFrame(rows).to_csv(index=False).replace(",", ", "))
    pd.DataFrame(rows).to_parquet("val.parquet")
    flags = [*answering_experiment("validate_every: 3\n"), f"--data.val=val.{suffix}"]
    command("fit", *flags, "--evaluate.answers=mine.noted")
    assert [(record, said) for _, record, said in noted()] == 2 * [
        (row, row["completion"]) for row in rows
    ]


@pytest.mark.parametrize("style", STYLES)
def test_the_last_answer_is_asked_for_as_in_a_chat_with_the_rows_own_tools(style):
    draw = random.Random(style)
    rows = [random_record(draw) for _ in range(12)]
    if STYLES[style]:
        Path("style.jinja").write_text(STYLES[style])
    template = STYLES[style] and "style.jinja"
    data = LilmDataModule(test=write_rows("t.jsonl", rows), chat_template=template)
    ((name, text),) = data.scored_texts("test", None, is_fitting=False).items()
    questions, chat_format = questions_of(data, "test", name, text), format_of(data.tokenizer)
    assert [question.conversation.row for question in questions] == rows
    for question, row in zip(questions, rows, strict=True):
        *asked, said = conversation_of(row["messages"]).messages
        assert question.prompt == chat_format.prompt(asked, row["tools"])
        assert question.expected.strip() == said["content"].strip()


@pytest.mark.parametrize(
    ("said", "expected", "is_exact", "is_same_json"),
    [
        (' {"a": 1}\n', '{"a": 1}', 1, 1),
        ('{"b":[1.0, "é"],"a":null}', '{"a": null, "b": [1, "\\u00e9"]}', 0, 1),
        ('{"a": true}', '{"a": 1}', 0, 0),
        ('{"a": "1"}', '{"a": 1}', 0, 0),
        ("[2, 1]", "[1, 2]", 0, 0),
        ('Sure: {"a": 1}', '{"a": 1}', 0, 0),
        ("12345678901234567891", "12345678901234567890", 0, 0),
        ("[" * 100_000, "[]", 0, 0),
        ("Paris", "Paris", 1, 1),
        ("paris", "Paris", 0, 0),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_matches(said, expected, is_exact, is_same_json):
    record = Record({}, expected, format_of(with_template()).parse)
    assert (exact_match(said, record), json_match(said, record)) == (is_exact, is_same_json)


@pytest.mark.parametrize("style", STYLES)
def test_a_tool_call_matches_by_its_name_and_arguments(style):
    def calling(name, **arguments):
        call = {"role": "assistant", "tool_calls": [{"name": name, "arguments": arguments}]}
        return {"messages": [*turns("?"), call], "tools": [TOOL]}

    rows = [calling("weather", city="Oslo", days=2), calling("weather", days=2.0, city="Oslo")]
    rows += [calling("weather", city="Rome", days=2), calling("climate", city="Oslo", days=2)]
    if STYLES[style]:
        Path("style.jinja").write_text(STYLES[style])
    template = STYLES[style] and "style.jinja"
    data = LilmDataModule(test=write_rows("t.jsonl", rows), chat_template=template)
    ((name, text),) = data.scored_texts("test", None, is_fitting=False).items()
    said = [question.expected for question in questions_of(data, "test", name, text)]
    record = Record({}, said[0], format_of(data.tokenizer).parse)
    assert [json_match(each, record) for each in said] == [1, 1, 0, 0]
    assert [exact_match(each, record) for each in said] == [1, 0, 0, 0]


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_every_layout_gives_the_checkpoints_own_answers(strategy):
    flags = [*answering_experiment(), *LEARN, "--trainer.max_steps=25"]
    flags += ["--evaluate.answers=exact_match,mine.noted", "--evaluate.max_new_tokens=4"]
    flags += ["--keep_best=val/exact_match", "--validate_every=20"]
    for rank in start_ranks("fit", strategy, 2, *flags):
        rank.wait()
    table = answer_table(run := only_run("tiny"))
    assert [row["answer"] for row in table] == greedy(run, table, 4)
    assert len({row["answer"] for row in table}) > 1 and len(noted()) == 2 * len(table)

    test = [f"--ckpt_path={run}", f"--data.test={write_rows('t.jsonl', capitals(5, seed=1))}"]
    for rank in start_ranks("test", strategy, 2, *test):
        rank.wait()
    lightning("test", *test)
    shared, alone = (answer_table(each, "test") for each in runs("tiny-test"))
    assert shared == alone and len(alone) == 5 and "noted" in alone[0]
    blocks = [read_examples(RunFolder(each), 25, "test/loss") for each in runs("tiny-test")]
    assert blocks[0].counts == [3] * 5 and blocks[0].sums == pytest.approx(blocks[1].sums, abs=0.1)


def test_a_scorer_that_fails_is_named_with_its_record_and_the_run_goes_on(command):
    flags = [*answering_experiment(), f"--data.val={write_rows('v.jsonl', capitals(4, 1))}"]
    err = command(
        "fit", *flags, "--evaluate.answers=mine.picky,mine.gap,mine.silent,exact_match"
    ).err
    run = only_run("tiny")
    assert info(run)["status"] == "FINISHED" and saved_steps(run) == [6]
    assert "picky failed on 2 of 4 answers" in err and "v.jsonl, line 1: ZeroDivisionError" in err
    assert curve(run, "val/picky") == {6: 0.5} and curve(run, "val/picky_errors") == {6: 2}
    assert "it returned None" in err and not curve(run, "val/silent")
    assert not curve(run, "val/gap") and curve(run, "val/gap_errors") == {6: 2}
    assert "picky failed on 2" in command("compare", "tiny", "--metric=val/picky").out
    assert [row["picky"] for row in answer_table(run)] == [None, 1, None, 1]
    assert curve(run, "val/exact_match") == {6: 0}


def test_a_scorers_error_brings_no_secret_into_the_record(command, monkeypatch):
    monkeypatch.setenv("JUDGE", "hunter2")
    err = command("fit", *answering_experiment(), "--evaluate.answers=mine.asking").err
    stored = [path.read_bytes() for path in Path("runs").rglob("*") if path.is_file()]
    assert "key=***" in err and "key=***" in answer_table(only_run("tiny"))[0]["asking_error"]
    assert not any(b"hunter2" in content for content in (*stored, err.encode()))


def test_a_signal_among_the_answers_saves_the_step_and_a_resume_scores_it():
    flags = [*answering_experiment("validate_every: 3\n"), "--evaluate.limit=2"]
    flags.append(f"--data.val={write_rows('v.jsonl', capitals(2, 1))}")
    signal = callback("Signal", step=3, validating=True)
    lightning("fit", *flags, "--evaluate.answers=mine.fatal", signal, code=-9)
    assert saved_steps(run := only_run("tiny")) == [3]
    lightning("fit", *flags, "--evaluate.answers=mine.noted", "--ckpt_path=last")
    assert list(curve(run, "val/noted")) == [3, 6]


def test_each_source_and_each_stage_is_scored_once_it_has_begun(command):
    flags = answering_experiment("validate_every: 2\nevaluate: {answers: [mine.noted], limit: 3}\n")
    both = f"[capitals.jsonl, {write_rows('more.jsonl', capitals(200, seed=1))}]"
    stages = f"{{text: {{steps: 2}}, chat: {{steps: 2, data.train: {both}}}}}"
    command("fit", *flags, "--data.train=a.jsonl", f"--stages={stages}")
    run = only_run("tiny")
    assert curve(run, "val/answers") == {4: 6} and curve(run, "val/more/answers") == {4: 3}
    assert curve(run, "val/capitals/noted") == {4: 1}

    # The checkpoint carries these conversations, and the settings no longer name their files.
    command("validate", f"--ckpt_path={run}", "--evaluate.limit=3")
    assert answer_table(only_run("tiny-validate")) == answer_table(run)
    Path("more.jsonl").unlink()
    assert "cannot find the records" in command("validate", f"--ckpt_path={run}").err
    partial = runs("tiny-validate")[-1]
    assert curve(partial, "val/answer_loss") and not curve(partial, "val/noted")


def test_someone_elses_scorer_is_not_run_unasked(command, monkeypatch):
    flags = [*answering_experiment(), "--evaluate.answers=exact_match,mine.noted"]
    command("fit", *flags, "--keep_best=val/noted")
    path = checkpoints(only_run("tiny"))[-1]
    Path("noted.jsonl").unlink()
    monkeypatch.setenv("XDG_STATE_HOME", str(Path("another").resolve()))
    assert "val/exact_match" in command("validate", f"--ckpt_path={path}").out
    longer = ["fit", f"--ckpt_path={path}", "--trainer.max_steps=8"]
    assert "would run code" in command(*longer).err and not Path("noted.jsonl").exists()
    assert "val/noted" in command(*longer, "--trainer.max_steps=9", "--mixer=mine.noted").out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--evaluate.answers=exact_mach"], "Did you mean exact_match"),
        (["--evaluate.answers=mine.missing"], "has no missing"),
        (["--evaluate.answers=mine.lonely"], "def score(answer: str, record: dict)"),
        (["--evaluate.answers=mine.loss"], "loss is taken"),
        (["--evaluate.answers=exact_match", "--data.train=a.jsonl"], "no conversation to ask"),
        (["--evaluate.answers=exact_match", "--data.val_fraction=0"], "this run has none"),
        (["--evaluate.answer=exact_match"], "Did you mean evaluate.answers"),
        ([f"--sample_prompts=[{'a' * 3000}]"], "Shorten it"),
        (["--keep_best=train/lr"], "whether more of that is better"),
        (["--keep_best=val/exact_match"], "which the run does not log"),
        (["--keep_best=exact_match", "--evaluate.answers=exact_match"], "val/exact_match"),
    ],
)
def test_what_cannot_be_scored_is_refused_before_a_run_exists(flags, message, command):
    assert message in command("fit", *answering_experiment(), *flags, code=1).err
    assert not runs("tiny")


def test_answers_compare_across_tokenizers_but_not_across_questions(command):
    flags = [*answering_experiment(), "--evaluate.answers=exact_match"]
    flags += ["--evaluate.max_new_tokens=4", "--data.val_fraction=0.2"]
    command("fit", *flags, "--name=short", "--data.tokenizer=bpe:270")
    command("fit", *flags, *LEARN, "--name=long")
    command("fit", *flags, "--name=fewer", "--evaluate.limit=9")
    table = command("compare", "--metric", "val/exact_match", "short", "long").out
    assert table.splitlines()[2].endswith("better") and "seeds" in table.split("\n\n")[1]
    command("fit", *flags, "--name=others", f"--data.val={write_rows('v.jsonl', capitals(9, 1))}")
    for other in ("long", "others"):
        refused = command("compare", "fewer", other, "--metric=val/exact_match", code=1).err
        assert "different conversations" in refused


def test_scores_from_an_edited_scorer_or_column_are_not_compared(command):
    rows = capitals(6, seed=1)
    flags = [*answering_experiment(), f"--data.val={write_rows('v.jsonl', rows)}"]
    flags.append("--evaluate.answers=exact_match,mine.first_letter")
    command("fit", *flags, "--name=first")
    Path("mine.py").write_text(f"# Only a comment.\n{SCORERS}")
    command("fit", *flags, "--name=same")
    Path("mine.py").write_text(SCORERS.replace("answer[:1] ==", "answer[:1] !="))
    lightning("fit", *flags, "--name=edited")
    write_rows("v.jsonl", [row | {"letter": "?"} for row in rows])
    report = lightning("reproduce", "first", "--name=relabelled").stdout
    assert "val/first_letter: other questions, other columns" in report
    assert "val/exact_match: other" not in report
    for name, code in {"same": 0, "edited": 1, "relabelled": 1}.items():
        command("compare", "first", name, "--metric=val/first_letter", code=code)
        command("compare", "first", name, "--metric=val/exact_match")


def test_an_export_is_asked_the_questions_of_its_run(command):
    flags = [*answering_experiment(), "--evaluate.answers=exact_match"]
    command("fit", *flags)
    command("export", "--ckpt_path=tiny", "--out=out", "--skip_check")
    command("validate", *flags, "--model.init_from=out", "--name=out")
    assert answer_table(only_run("out-validate")) == answer_table(only_run("tiny"))
