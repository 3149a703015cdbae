"""Commands with model.train_only and model.lora keep the guarantees of any other run."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from lilm_lightning.checkpoints.checkpoint import Checkpoint
from lilm_lightning.training import summary
from lilm_lightning.training.build import build_data, build_module, read_request
from tests.dialogues import random_dialogues, write_dialogues
from tests.processes import EXACT, QUICK, callback, fit, fit_on
from tests.published_models import save_model
from tests.records import (
    assert_agree,
    assert_identical,
    checkpoints,
    curve,
    info,
    load,
    only_run,
    runs,
)
from tests.texts import random_documents, write_documents

SHORT = [*EXACT, "--trainer.max_steps=4", "--validate_every=2", "--checkpoint_every=2"]
SHORT += ["--data.train=text.jsonl"]
TUNE = [*SHORT, "--model.init_from=base"]
LORA = ["--model.lora.rank=3", "--model.lora.alpha=6"]
CHAT = ["--data.train=chats.jsonl", "--data.seq_len=192", "--model.config.max_seq_len=192"]


@pytest.fixture
def base(command):
    write_documents("text.jsonl", random_documents(300))
    write_dialogues("chats.jsonl", random_dialogues(40))
    command("fit", *QUICK, *SHORT, "--name=base")
    return only_run("base")


def test_every_reader_sees_the_merged_model(base, command):
    command("fit", *QUICK, *TUNE, *LORA)
    run = only_run()
    first, tuned = (load(checkpoints(each)[-1])["state_dict"] for each in (base, run))
    moved = {key for key in first | tuned if not first[key].equal(tuned[key])}
    assert moved == {key for key in first if "_proj" in key or ".mlp." in key}
    assert info(run)["tags"]["model.parameters"] == info(base)["tags"]["model.parameters"]
    command("export", "--ckpt_path=smoke", "--out=exported", "--dtype=f32")
    torch.testing.assert_close(load_file("exported/model.safetensors"), tuned, rtol=0, atol=0)
    command("validate", "--ckpt_path=smoke")
    command("validate", "--ckpt_path=smoke", *LORA, "--average=2", "--name=mean")
    last, mean = (
        curve(only_run(f"{n}-validate{s}"), "val/loss")[4]
        for n, s in (("smoke", ""), ("mean", "-average2"))
    )
    assert last == pytest.approx(curve(run, "val/loss")[4], abs=1e-5) and mean != last


def test_the_same_settings_continue_a_run_and_others_branch(base, command):
    command("fit", *QUICK, *TUNE, "--model.lora.rank=3", "--model.train_only=*norm*")
    respelt = ["--model.lora={rank: 3, alpha: 3}", "--model.train_only=['*norm*']"]
    assert "already complete" in command("fit", "--ckpt_path=smoke", *respelt).out
    whole = ["--model.lora=null", "--model.train_only=null", "--trainer.max_steps=5"]
    assert "model.lora.rank: 3 -> None" in command("fit", "--ckpt_path=smoke", *whole).err
    assert "tuning" not in load(checkpoints(runs()[-1])[-1])
    staged = "--stages={a: {steps: 2}, b: {steps: 2, model.lora.rank: 2}}"
    assert "cannot change model.lora.rank" in command("fit", *QUICK, staged, code=1).err


def test_new_chat_tokens_must_be_trained(base, command):
    chat = ["fit", *QUICK, *TUNE, *CHAT, *LORA]
    assert "--model.train_only 'embed_tokens,lm_head'" in command(*chat, code=1).err
    assert not runs()
    command(*chat, "--model.train_only=embed_tokens,lm_head")
    command(*chat, "--model.init_from=smoke", "--name=later")  # That model has learned them.
    command("fit", "--ckpt_path=smoke", "--model.train_only=null", "--trainer.max_steps=5")


def test_a_resume_crosses_into_a_chat_stage_exactly(base, command):
    stages = "--stages={a: {steps: 2}, b: {steps: 2, data: {train: chats.jsonl, seq_len: 192}}}"
    same = [
        "fit",
        *QUICK,
        *TUNE,
        *LORA,
        CHAT[-1],
        stages,
        "--model.train_only=embed_tokens,lm_head",
    ]
    command(*same)
    command(*same, "--name=again", "--ckpt_path", checkpoints(only_run())[0])
    assert_identical(only_run(), only_run("again"))


def test_it_warns_of_random_weights_and_of_tokens_that_a_base_model_may_not_know():
    write_dialogues("chats.jsonl", random_dialogues(40))
    save_model(Path("published"))

    def described(*flags):
        request = read_request(
            "fit",
            ["--data.train=chats.jsonl", "--data.seq_len=32", "--trainer.max_steps=1", *flags],
        )
        data = build_data(request)
        model = build_module(request, data).model
        return "\n".join(summary.describe_tuning(model, request.source, data.tokenizer))

    assert "weights are random" in described(*LORA)
    assert "may not end" in described(*LORA, "--model.init_from=published")
    assert "warning" not in described(
        "--model.train_only=embed_tokens,lm_head", "--model.init_from=published"
    )


@pytest.mark.parametrize("flags", [LORA, ["--model.train_only=layers.1"]])
def test_plan_counts_what_the_run_takes(base, command, flags):
    planned = json.loads(command("plan", *QUICK, *TUNE, *flags, "--format=json").out)
    command("fit", *QUICK, *TUNE, *flags)
    last = checkpoints(only_run())[-1]
    states = load(last)["optimizer_states"][0]["state"].values()
    assert planned["trained_parameters"] == sum(state["exp_avg"].numel() for state in states)
    assert planned["memory_bytes"]["optimizer"] == 8 * planned["trained_parameters"]
    assert planned["memory_bytes"]["gradients"] == 4 * planned["trained_parameters"]
    assert planned["parameters"]["total"] == sum(
        w.numel() for w in Checkpoint.read(last).weights.values()
    )
    assert planned["checkpoint_bytes"] == pytest.approx(last.stat().st_size, abs=40_000)
    assert planned["flops"] == curve(only_run(), "train/flops")[4] < curve(base, "train/flops")[4]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "flags", "tolerance"),
    [
        ("ddp", [*LORA, "--model.optimizer=Muon"], 1e-4),
        (
            "fsdp",
            ["--model.lora.rank=1", "--model.optimizer=Muon", "--data.micro_batch_size=3"],
            1e-4,
        ),
        (
            "fsdp",
            ["--model.train_only=layers.1", "--model.config.activation_checkpointing=true"],
            1e-4,
        ),
        ("fsdp", [*LORA, "--model.train_only=*norm*", "--trainer.precision=bf16-mixed"], 2e-3),
    ],
)
def test_ranks_agree_with_one_process_and_resume_exactly(base, command, strategy, flags, tolerance):
    same = [*TUNE, *flags]
    command("fit", *QUICK, *same, "--name=alone")
    fit_on(strategy, 2, *same, "--name=whole")
    fit_on(strategy, 2, *same, callback("Signal", step=3), code=143)
    fit_on(strategy, 2, *same, "--ckpt_path=last")
    assert_identical(only_run(), only_run("whole"))
    assert_agree(only_run(), only_run("alone"), tolerance)
    for key in ("grad_norm/layer_1", "update_norm/layer_1", "train/grad_norm"):
        expected = curve(only_run("alone"), key)
        assert curve(only_run(), key) == pytest.approx(expected, rel=20 * tolerance), key
    assert set(curve(only_run(), "update_norm/embedding").values()) == {0}


@pytest.mark.slow
def test_compiled_layers_with_and_without_adapters_are_told_apart(base, command):
    same = [*SHORT, *LORA, "--model.lora.targets=layers.1", "--model.config.n_conv_layers=2"]
    same += ["--model.train_only=embed_tokens", "--model.config.activation_checkpointing=true"]
    command("fit", *QUICK, *same, "--name=eager")
    fit(*same, "--model.compile=true")
    assert_agree(only_run(), only_run("eager"), 1e-4)
    assert curve(only_run(), "grad_norm/layer_1") == pytest.approx(
        curve(only_run("eager"), "grad_norm/layer_1"), rel=1e-3
    )
