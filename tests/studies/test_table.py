"""The table of several metrics, of run folders with chosen scores for each example."""

import csv
import io
import json
import math
from pathlib import Path

import numpy as np
import pytest

from lilm_lightning.runs.run_folder import RunFolder
from lilm_lightning.runs.scores import Examples, write_directions, write_examples
from tests.studies.test_compare import BASE, record

TASK, MATCH = "eval/quiz/acc", "val/exact_match"
HALF = [1.0, 0.0] * 25


def add(name, metric, by_seed, *, keeps_examples=True, **beside):
    """Give each run of a name the mean of its values, at its last step."""
    for run, values in zip(RunFolder.under(Path("runs", name)), by_seed, strict=True):
        logged = {metric: np.mean(values), f"{metric}_stderr": np.std(values) / len(values) ** 0.5}
        run.metrics.append(20, logged | {f"val/{key}": value for key, value in beside.items()})
        if keeps_examples:
            write_examples(run, 20, {metric: Examples(list(values), [1] * len(values))})


def with_more_right(count):
    return [1.0] * 2 * count + HALF[2 * count :]


def margin(row, field):
    return (row[f"{field}_high"] - row[f"{field}_low"]) / 2


@pytest.fixture
def compare(command):
    return lambda *words: json.loads(command("compare", *words, "--format=json").out)


@pytest.fixture
def two_variants():
    record("base", BASE)
    record("good", [1.89, 2.0, 2.11], lr=0.2)
    add("base", MATCH, [HALF] * 3, answers=50)
    add("good", MATCH, [with_more_right(20)] * 3, answers=50)


@pytest.mark.parametrize(
    "flags",
    [
        [f"--metric=val/loss,{MATCH}"],
        ["--metric", "val/loss,", MATCH],
        ["--metric", f"[val/loss, '{MATCH}']"],
        ["--metric=val/loss", f"--metric={MATCH}", "--metric=val/loss"],
    ],
)
def test_several_metrics_each_have_their_rows_and_direction(two_variants, compare, flags):
    found = [(r["metric"], r["variant"], r["verdict"]) for r in compare("base", "good", *flags)]
    verdicts = [("base", "baseline"), ("good", "better")]
    assert found == [(metric, *row) for metric in ("val/loss", MATCH) for row in verdicts]


def test_metrics_share_the_chance_of_a_false_winner(two_variants, compare):
    _, alone = compare("base", "good")
    _, among_two, *_ = compare("base", "good", f"--metric=val/loss,{MATCH}")
    assert among_two["p_value"] == pytest.approx(2 * alone["p_value"])
    assert margin(among_two, "difference") > 1.4 * margin(alone, "difference")


def test_every_format_has_every_metric(two_variants, command):
    def printed(kind):
        metrics = f"--metric=val/loss,{MATCH}"
        return command("compare", "base", "good", metrics, f"--format={kind}").out

    header = [
        "variant",
        "seeds",
        "val/loss",
        "difference",
        "verdict",
        MATCH,
        "difference",
        "verdict",
    ]
    first, _, _, _, legend, *settings = printed("table").splitlines()
    assert first.split() == header and len(settings) == 3
    assert legend == (
        f"Lower is better for val/loss, and higher is better for {MATCH}. Intervals are over seeds "
        f"for val/loss, and over seeds and questions for {MATCH}: 95% for a mean, 96% for the 2 "
        "differences together."
    )
    assert printed("markdown").startswith(f"| {' | '.join(header)} |\n")
    sheet = list(csv.DictReader(io.StringIO(printed("csv"))))
    assert [float(row["mean"]) for row in sheet] == pytest.approx([2.1, 2, 0.5, 0.9])
    latex = printed("latex")
    assert r"val/loss $\downarrow$ & difference & val/exact\_match $\uparrow$" in latex
    assert r"{\boldmath$+0.4000 \pm " in latex and latex.count("boldmath") == 2
    page = Path("runs/comparison.html").read_text()
    assert page.count('<td class="better">') == 2 and f"{MATCH} of each seed" in page


def test_better_takes_a_word_for_each_metric_and_goes_over_a_scorer(two_variants, compare, command):
    both = ["base", "good", f"--metric=val/loss,{MATCH}"]
    assert "one word for each" in command("compare", *both, "--better=lower", code=1).err
    assert "--better is up" in command("compare", *both, "--better=lower,up", code=1).err
    assert "--metric is empty" in command("compare", "base", "--metric=,", code=1).err
    write_directions(RunFolder.find(Path("runs/good")), {MATCH: False})
    assert compare(*both)[3]["verdict"] == "worse"
    assert compare(*both, "--better", "lower", "higher")[3]["verdict"] == "better"


@pytest.mark.parametrize("metric", [TASK, MATCH])
@pytest.mark.parametrize("keeps_examples", [True, False])
def test_seeds_that_agree_do_not_hide_the_error_of_the_questions(compare, metric, keeps_examples):
    record("base", BASE)
    record("lucky", BASE, lr=0.2)
    add("base", metric, [HALF] * 3, keeps_examples=keeps_examples, answers=50)
    add("lucky", metric, map(with_more_right, (3, 3, 3)), keeps_examples=keeps_examples, answers=50)
    base, lucky = compare("base", "lucky", f"--metric={metric}")
    assert margin(base, "mean") == pytest.approx(2 * math.sqrt(0.25 / 50), rel=0.03)
    assert margin(lucky, "difference") == pytest.approx(0.09 if keeps_examples else 0.2, abs=0.01)
    assert lucky["verdict"] == "unclear" and lucky["includes_seeds"] and lucky["includes_examples"]


def test_a_task_without_an_error_on_record_says_so(compare):
    record("base", BASE, extra=[TASK])
    assert compare("base", f"--metric={TASK}")[0]["notes"] == [
        f"the sampling error of its {TASK} is not known."
    ]


def test_a_task_is_found_without_the_endings_of_its_name(compare, command):
    record("base", BASE, extra=["eval/quiz-limit50/acc"])
    assert compare("base", f"--metric={TASK}")[0]["metric"] == "eval/quiz-limit50/acc"
    record("other", BASE, lr=0.2, extra=["eval/quiz-5shot/acc"])
    refusal = command("compare", "base", "other", f"--metric={TASK}", code=1).err
    assert "as eval/quiz-5shot/acc and as eval/quiz-limit50/acc" in refusal


def test_single_runs_are_tested_over_their_examples_and_say_so(compare, command):
    noise = np.random.default_rng(0).normal(size=(3, 64))
    runs = {"base": 3 + noise[0], "near": 2.9 + noise[0] + noise[1] / 20, "far": 2.9 + noise[2]}
    for lr, (name, losses) in enumerate(runs.items()):
        record(name, [0], lr=lr)
        add(name, "val/loss", [losses], perplexity=math.exp(losses.mean()))
    for metric in ("val/loss", "val/perplexity"):
        _, near, far = compare(*runs, f"--metric={metric}")
        assert (near["verdict"], far["verdict"]) == ("better", "unclear")
        assert near["includes_examples"] and not near["includes_seeds"]
    for kind in ("table", "markdown", "csv", "latex"):
        text = command("compare", *runs, f"--format={kind}").out
        assert "leaves out the seeds" in text.partition(r"\end{table}")[0]


def test_a_gap_in_one_stretch_of_a_text_is_no_verdict(compare):
    for lr, (name, start) in enumerate({"base": 3.0, "other": 2.0}.items()):
        record(name, [0], lr=lr)
        add(name, "val/loss", [[start] * 12 + [3.0] * 52])
    assert compare("base", "other")[1]["verdict"] == "unclear"


def test_one_run_against_several_counts_the_noise_that_those_show(compare):
    blocks = np.linspace(-1, 1, 64)
    record("base", BASE)
    add("base", "val/loss", [loss + blocks for loss in BASE])
    for name, loss in (("close", 1.9), ("far", 0.1)):
        record(name, [loss], lr=1 + loss)
        add(name, "val/loss", [[loss + block * 1.01 for block in blocks]])
    assert [row["verdict"] for row in compare("base", "close", "far")[1:]] == ["unclear", "better"]


def test_a_loss_of_several_seeds_is_judged_over_the_seeds_alone(two_variants, compare):
    before = compare("base", "good")
    noise = np.linspace(-1, 1, 64)
    add("base", "val/loss", [loss + noise for loss in BASE])
    add("good", "val/loss", [loss - noise for loss in (1.89, 2.0, 2.11)])
    after = compare("base", "good")
    assert margin(after[1], "difference") == pytest.approx(margin(before[1], "difference"))


def test_answers_to_other_conversations_are_refused(compare, command):
    runs = {"base": {}, "same": {"lr": 2}, "other": {"lr": 1}}
    for name, differences in runs.items():
        record(name, [2.0], **differences)
        add(name, MATCH, [HALF], answers=50, exact_match_fingerprint=1 + (name == "other"))
    assert compare("base", "same", f"--metric={MATCH}")[1]["difference"] == 0
    refusal = command("compare", "base", "other", f"--metric={MATCH}", code=1).err
    assert "different conversations" in refusal


def test_an_answer_score_tells_how_many_of_its_conversations_were_trained_on(compare):
    record("base", [2.0])
    add("base", MATCH, [HALF], answers=50, overlap=0, answer_overlap=0.2)
    rows = compare("base", f"--metric=val/loss,{MATCH}")
    assert [row["overlap"] for row in rows] == [0, 0.2]


def test_the_seeds_needed_take_one_line(command):
    record("base", BASE)
    record("a", [2.05, 2.08, 2.26], lr=0.2)
    record("b", [2.09, 2.07, 2.29], lr=0.3)
    (line,) = command("compare", "base", "a", "b").out.partition("Notes:\n")[2].splitlines()
    assert line.startswith("  seeds needed:") and " for a; " in line and line.endswith(" for b.")


NAMES = ["[1] a_b & 5% #", r"*\input{x} $^~ <|> `a` '' --- é", 'b"}\n\\end{table}']


def test_names_stay_text_in_latex(command):
    for lr, name in enumerate(NAMES):
        record(name, BASE, lr=lr)
    lines = command("compare", *NAMES, "--format=latex").out.splitlines()
    set_in_type = "\n".join(line for line in lines if not line.startswith("%"))
    assert r"\input" not in set_in_type and set_in_type.count(r"\end{table}") == 1
    assert {line.replace(r"\&", "").count("&") for line in lines if line.endswith(r"\\")} == {6}
