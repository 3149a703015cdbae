"""Distill, DPO and GRPO as stages, on any layout, resumed, in studies and in exports."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from tests.processes import EXACT, callback, lightning, start_ranks
from tests.records import assert_identical, checkpoints, curve, info, load, only_run, runs
from tests.scorers import write_rows
from tests.teaching import (
    OBJECTIVES,
    REWARDS,
    objective,
    objective_flags,
    prompts,
    teaching_experiment,
    train_teacher,
)

OWN_METRICS = {
    "distill": ["train/teacher_flops"],
    "on_policy": ["train/teacher_flops", "train/answer_length", "train/unended_answers"],
    "dpo": ["train/reference_flops", "train/margin", "train/pair_accuracy", "val/pair_loss"],
    "grpo": ["train/reference_flops", "train/reward", "train/kl", "val/reward"],
}


def staged(name):
    flags = teaching_experiment("validate_every: 2\ncheckpoint_every: 2\n")
    if "teacher" in OBJECTIVES[name][2]:
        train_teacher(*flags[:1], "--data.seq_len=48")  # It has no chat tokens.
    steps = ["--stages.text.steps=2", "--stages.taught.steps=4"]
    return [*flags, *steps, *objective_flags(name, "taught")]


@pytest.mark.parametrize("name", OBJECTIVES)
def test_a_stage_resumes_exactly_from_its_start_and_its_middle(name, command):
    flags = staged(name)
    lightning("fit", *flags, "--name=whole")
    lightning("fit", *flags, callback("Signal", step=2), code=143)
    lightning(
        "fit", *flags, "--ckpt_path=last", callback("Signal", step=4, validating=True), code=143
    )
    lightning("fit", "--ckpt_path=tiny", "--trainer.callbacks=[]")
    whole, run = only_run("whole"), only_run("tiny")
    assert_identical(run, whole)
    for key in OWN_METRICS[name]:
        assert curve(run, key) == curve(whole, key) and min(curve(run, key)) > 2, key
    assert curve(run, "train/perplexity").keys() == {1, 2}
    command("export", "--ckpt_path=tiny", "--out=out")
    assert f"the objective {OBJECTIVES[name][1]}" in Path("out/README.md").read_text()
    shown = command("inspect", "--ckpt_path=tiny", "--step=3").out
    assert shown.count("\nRow ") == 8 and command("inspect", *flags, "--step=3").out == shown
    command("validate", "--ckpt_path=tiny")
    assert curve(only_run("tiny-validate"), "val/loss")[6] == curve(run, "val/loss")[6]


@pytest.mark.slow
@pytest.mark.parametrize("name", OBJECTIVES)
def test_every_layout_takes_the_same_steps(name):
    flags = [*staged(name), *EXACT]
    lightning("fit", *flags)
    lightning("fit", *flags, "--name=micro", "--data.micro_batch_size=1")
    for strategy in "ddp", "fsdp":
        ranks = start_ranks("fit", strategy, 2, *flags, f"--name={strategy}")
        for rank in ranks:
            rank.wait()
    for layout in "micro", "ddp", "fsdp":
        for key in "train/loss", "train/grad_norm", "train/tokens", *OWN_METRICS[name]:
            expected = pytest.approx(curve(only_run("tiny"), key), rel=1e-4, abs=1e-5)
            assert curve(only_run(layout), key) == expected, (layout, key)


@pytest.mark.slow
@pytest.mark.parametrize("name", OBJECTIVES)
def test_it_trains_alike_compiled_and_runs_in_bfloat16(name):
    flags = [*staged(name), *EXACT]
    lightning("fit", *flags)
    lightning("fit", *flags, "--name=compiled", "--model.compile=true")
    lightning("fit", *flags, "--name=rounded", "--trainer.precision=bf16-mixed")
    exact = curve(only_run("tiny"))
    assert curve(only_run("compiled")) == pytest.approx(exact, abs=1e-4)
    assert curve(only_run("rounded"), "val/loss") == pytest.approx(
        curve(only_run("tiny"), "val/loss"), abs=0.05
    )


def test_a_teacher_counts_by_its_content_and_is_in_no_checkpoint(command):
    flags = teaching_experiment()
    train_teacher(*flags)
    shutil.copy(original := checkpoints(only_run("teacher"))[-1], "copy.ckpt")
    train_teacher(*flags, "--trainer.max_steps=2")
    ids = {}
    for name, teacher in (("a", original), ("b", "copy.ckpt"), ("c", "teacher")):
        command("fit", *flags, objective("Distill", teacher=str(teacher)), f"--name={name}")
        ids[name] = info(only_run(name))["tags"]["experiment.id"]
    assert ids["a"] == ids["b"] != ids["c"]
    saved = load(checkpoints(only_run("c"))[-1])
    pinned = saved["experiment"]["settings"]["model"]["objective"]["init_args"]["teacher"]
    assert Path(pinned).samefile(checkpoints(runs("teacher")[-1])[-1])
    command("fit", *flags, "--name=alone")
    alone = load(checkpoints(only_run("alone"))[-1])
    assert (
        saved["frozen"]["weights"] == {}
        and saved["state_dict"].keys() == alone["state_dict"].keys()
    )
    assert (
        saved["optimizer_states"][0]["state"].keys() == alone["optimizer_states"][0]["state"].keys()
    )
    assert curve(only_run("c"), "train/flops") == curve(only_run("alone"), "train/flops")
    of_teacher = curve(runs("teacher")[0], "train/flops")[6]
    assert curve(only_run("c"), "train/teacher_flops")[6] == pytest.approx(of_teacher / 3, rel=1e-4)


def test_a_reward_counts_by_its_source_and_the_run_can_be_reproduced():
    flags = [*teaching_experiment(), *objective_flags("grpo")]
    lightning("fit", *flags)
    Path("rewards.py").write_text(REWARDS.replace("/ 7", "/ 2"))
    lightning("fit", *flags)
    first, second = runs("tiny")
    assert info(first)["tags"]["experiment.id"] != info(second)["tags"]["experiment.id"]
    lightning("reproduce", first)
    again = curve(only_run("tiny-reproduced"), "train/reward")
    assert again == curve(first, "train/reward") != curve(second, "train/reward")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "metric"), [("dpo", "val/pair_accuracy"), ("grpo", "val/reward")])
def test_a_study_is_judged_by_what_the_objective_measures(name, metric):
    teaching_experiment()
    source, kind, arguments = OBJECTIVES[name]
    settings = {"data.train": source, "data.chat_template": "plain.jinja", "data.seq_len": 48}
    settings["model.objective"] = {"class_path": kind, "init_args": arguments}
    variants = {"low": {}, "high": {"model.objective.beta": 2.0}}
    study = {"base": "tiny.yaml", "settings": settings, "seeds": [1, 2], "variants": variants}
    Path("study.yaml").write_text(json.dumps(study))
    out = lightning("sweep", "--config=study.yaml").stdout
    assert metric in out and "val/loss" not in out


@pytest.mark.parametrize(("name", "frozen"), [("distill", "teacher"), ("dpo", "reference")])
def test_plan_has_the_flops_and_the_memory_of_a_frozen_model(name, frozen, command):
    flags = staged(name)
    command("fit", *flags)
    plan, run = json.loads(command("plan", *flags, "--format=json").out), only_run("tiny")
    assert plan["frozen_flops"] == {frozen: curve(run, f"train/{frozen}_flops")[6]}
    first, taught = (stage["memory_bytes"] for stage in plan["stages"])
    assert frozen not in first and taught[frozen] >= 4 * plan["parameters"]["total"]
    assert f"{frozen}'s FLOPs" in command("plan", *flags).out


def test_runs_with_other_rewards_are_not_ranked_by_them(command):
    flags = [*teaching_experiment(), *objective_flags("grpo")]
    command("fit", *flags, "--name=a")
    command("fit", *flags, "--name=b", "--model.objective.group_size=2")
    command("fit", *flags, "--name=c", "--model.objective.reward=rewards.letters")
    assert "val/reward" in command("compare", "a", "b").out
    assert "val/reward" in command("compare", "a", "c", code=1).err


@pytest.mark.slow
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs cuda")
@pytest.mark.parametrize("name", OBJECTIVES)
def test_cuda_takes_the_cpus_steps_and_resumes_exactly(name):
    flags = [*staged(name), *EXACT, "--model.config.n_embd=32", "--model.config.head_width=16"]
    lightning("fit", *flags, "--name=cpu")
    flags += ["--trainer.accelerator=cuda", "--trainer.devices=1"]
    lightning("fit", *flags, "--name=cuda")
    assert curve(only_run("cuda")) == pytest.approx(curve(only_run("cpu")), abs=1e-3)
    flags += ["--trainer.precision=bf16-mixed", "--trainer.deterministic=true"]
    flags.append("--model.compile=true")
    lightning("fit", *flags, "--name=whole")
    lightning("fit", *flags, callback("Signal", step=4), code=143)
    lightning("fit", "--ckpt_path=tiny", "--trainer.callbacks=[]", "--trainer.devices=1")
    assert_identical(only_run("tiny"), only_run("whole"))


def test_a_branch_keeps_the_reference_of_the_same_objective_only(command):
    flags = [*teaching_experiment(), *EXACT]
    command("fit", *flags, *objective_flags("dpo"))
    further = ["fit", f"--ckpt_path={checkpoints(only_run('tiny'))[-1]}", "--trainer.max_steps=7"]
    command(*further, "--name=longer")
    assert curve(only_run("longer"), "train/margin")[7] > 0.1
    command(*further, "--name=other", *objective_flags("grpo"))
    assert curve(only_run("other"), "train/kl")[7] == 0


def test_a_corrected_column_makes_another_experiment(command):
    flags = [*teaching_experiment(), *objective_flags("grpo")]
    command("fit", *flags)
    write_rows("prompts.jsonl", [row | {"letter": "Z"} for row in prompts(120)])
    command("fit", *flags, "--name=corrected")
    first, second = only_run("tiny"), only_run("corrected")
    assert info(first)["tags"]["experiment.id"] != info(second)["tags"]["experiment.id"]
    assert "val/reward" in command("compare", "tiny", "corrected", code=1).err
    assert "model.objective.records" in command("reproduce", first, code=1).err
