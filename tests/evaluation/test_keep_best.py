"""`keep_best` keeps the best step by any metric, and `evaluate.tasks` gives it benchmarks."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from lilm_lightning.runs.run_folder import RunFolder
from lilm_lightning.runs.scores import higher_is_better, read_examples
from tests.processes import callback, lightning, start_ranks
from tests.records import curve, info, only_run, runs, saved_steps
from tests.release.test_evaluate import write_tasks
from tests.scorers import SCORERS, answering_experiment
from tests.texts import tiny_experiment

SCRIPTED = "validate_every: 1\nkeep_checkpoints: 1\nevaluate: {limit: 1}\n"
TASKS = "evaluate: {tasks: [pairs, text], include_path: tasks, every: 4}\nvalidate_every: 3\n"


@pytest.mark.parametrize(
    ("scorer", "best", "word"), [("scripted", 2, "Highest"), ("distance", 3, "Lowest")]
)
def test_the_best_step_is_saved_and_kept_whatever_the_interval(scorer, best, word, command):
    Path("script").write_text("2 5 1 5 3 4")
    flags = [f"--evaluate.answers=mine.{scorer}", f"--keep_best=val/{scorer}"]
    out = command("fit", *answering_experiment(SCRIPTED), *flags).out
    assert saved_steps(only_run("tiny")) == [best, 6]
    assert f"{word} val/{scorer}" in out and f"step-{best:07d}.ckpt" in out


@pytest.mark.parametrize(
    ("again", "best"),
    [
        ([], 4),
        (["--config=tiny.yaml", "--evaluate.answers=mine.scripted"], 4),
        (["--config=tiny.yaml"], 2),
    ],
)
def test_the_best_outlasts_a_resume_that_leaves_out_its_flags(again, best):
    Path("script").write_text("2 5 1 6 3 4")
    flags = ["--evaluate.answers=mine.scripted", "--keep_best=val/scripted"]
    config, *data = answering_experiment(SCRIPTED)
    lightning("fit", config, *data, *flags, callback("Signal", step=3), code=143)
    lightning("fit", *again, *data, "--ckpt_path=tiny")
    assert saved_steps(only_run("tiny")) == [best, 6]


def test_scores_from_before_a_scorer_was_mended_do_not_stay_the_best():
    Path("script").write_text("2 9 1 3 4 2")
    flags = ["--evaluate.answers=mine.scripted", "--keep_best=val/scripted"]
    lightning("fit", *answering_experiment(SCRIPTED), *flags, callback("Signal", step=3), code=143)
    Path("mine.py").write_text(SCORERS.replace("float(first)", "float(first) / 10"))
    assert "Highest val/scripted: 0.4000" in lightning("fit", "--ckpt_path=tiny").stdout
    assert saved_steps(only_run("tiny")) == [2, 5, 6]


@pytest.mark.parametrize("script", ["1 2 2 1 9 9", "raises -2 -3 raises 9 9"])
def test_early_stopping_can_watch_a_scorer(script, command):
    Path("script").write_text(script)
    arguments = {"monitor": "val/scripted", "mode": "max", "patience": 2}
    stopper = json.dumps(
        [{"class_path": "lightning.pytorch.callbacks.EarlyStopping", "init_args": arguments}]
    )
    flags = ["--evaluate.answers=mine.scripted", f"--trainer.callbacks={stopper}"]
    assert "Finished at step 4" in command("fit", *answering_experiment(SCRIPTED), *flags).out


def test_tasks_in_a_fit_score_as_evaluate_does_and_change_no_training(command):
    write_tasks()
    flags = [tiny_experiment(TASKS), "--checkpoint_every=4", "--evaluate.num_fewshot=1"]
    out = command("fit", *flags).out
    run = only_run("tiny")
    bits = curve(run, "eval/text-0shot/bits_per_byte")
    assert list(bits) == [4, 6] and f"{bits[6]:.4f}" in out
    examples = read_examples(RunFolder(run), 6, "eval/text-0shot/bits_per_byte")
    assert sum(examples.sums) / sum(examples.counts) == pytest.approx(bits[6])

    before = (run / "metrics.jsonl").read_text()
    for step in (4, 6):
        path = run / f"checkpoints/step-{step:07d}.ckpt"
        tasks = ["--tasks=pairs,text", "--include_path=tasks", "--num_fewshot=1"]
        command("evaluate", f"--ckpt_path={path}", *tasks)
    assert (run / "metrics.jsonl").read_text() == before

    command("fit", *flags, "--evaluate.tasks=null", "--evaluate.every=null", "--name=plain")
    assert curve(run) == curve(only_run("plain"))


def test_a_task_says_which_way_is_better_and_its_endings_need_no_typing(command):
    write_tasks()
    Path("tasks/own.py").write_text(
        "def likelihood(doc, results):\n    return {'likelihood': results[0]}\n"
    )
    text = Path("tasks/text.yaml").read_text() + "process_results: !function own.likelihood\n"
    listed = {"metric": "likelihood", "aggregation": "mean", "higher_is_better": False}
    Path("tasks/text.yaml").write_text(text + yaml.safe_dump({"metric_list": [listed]}))
    flags = ["--evaluate.every=1", "--evaluate.limit=2", "--keep_checkpoints=1"]
    flags += ["--keep_best=eval/text/likelihood"]
    command("fit", tiny_experiment(TASKS), *flags)
    scores = curve(run := only_run("tiny"), "eval/text-limit2/likelihood")
    assert higher_is_better("eval/text-limit2/likelihood", [RunFolder(run)]) is False
    assert saved_steps(run) == [min(scores, key=scores.get), 6] != [6, 6]


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_tasks_run_in_every_layout(strategy, command):
    write_tasks()
    flags = [tiny_experiment(TASKS), "--keep_best=eval/text/bits_per_byte"]
    for rank in start_ranks("fit", strategy, 2, *flags):
        rank.wait()
    run = only_run("tiny")
    bits = curve(run, "eval/text/bits_per_byte")
    out = command("evaluate", f"--ckpt_path={run}", "--tasks=text", "--include_path=tasks").out
    assert f"{bits[6]:.4f}" in out and not curve(run, "eval/text-v2/bits_per_byte")


def test_a_task_that_breaks_costs_no_training(command):
    write_tasks()
    Path("tasks/own.py").write_text("def broken(doc, results):\n    raise KeyError('gold')\n")
    with Path("tasks/text.yaml").open("a") as file:
        file.write("process_results: !function own.broken\n")
    err = command("fit", tiny_experiment(TASKS), "--evaluate.tasks=text").err
    assert "no tasks at step 4" in err and "KeyError: 'gold'" in err
    assert info(only_run("tiny"))["status"] == "FINISHED"


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--keep_best=eval/pairs/ac", "Did you mean eval/pairs/acc"),
        ("--evaluate.include_path=elsewhere", "no folder elsewhere"),
    ],
)
def test_a_fault_in_the_tasks_is_refused_before_a_run_exists(flag, message, command):
    write_tasks()
    assert message in command("fit", tiny_experiment(TASKS), flag, code=1).err
    assert not runs("tiny")


def test_evaluate_scores_every_run_of_a_study_past_one_that_it_cannot(command):
    write_tasks()
    tiny_experiment()
    study = {"base": "tiny.yaml", "seeds": [1, 2], "grid": {"model.optimizer.lr": [0.01, 0.1]}}
    Path("rates.yaml").write_text(yaml.safe_dump(study))
    lightning("sweep", "--config=rates.yaml")
    tasks = ["--tasks=text", "--include_path=tasks"]
    advice = command("evaluate", "rates", *tasks).err.splitlines()[-1]
    members = [path.parent for path in Path("runs/studies/rates").glob("*/*/*/checkpoints")]
    assert len({curve(run, "eval/text/bits_per_byte")[6] for run in members}) == 4
    assert "baseline" in command(*advice.split(": ")[1].split()[1:]).out

    shutil.rmtree(members[0] / "checkpoints")
    err = command("evaluate", "rates", "--tasks=pairs", "--include_path=tasks", code=1).err
    assert "1 of the 4 runs" in err and all(curve(run, "eval/pairs/acc") for run in members[1:])
    assert "either a study" in command("evaluate", *tasks, code=1).err
