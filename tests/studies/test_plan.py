import json
from pathlib import Path

import pytest

from tests.processes import EXPERIMENTS, QUICK, lightning
from tests.records import checkpoints, curve, only_run

FULL_SIZE = ["--config", EXPERIMENTS / "lilm1-200m.yaml", "--model.compile=false"]
CLUSTER = ["--gpu=H100", "--trainer.devices=8", "--trainer.num_nodes=8"]


@pytest.fixture
def plan(command):
    return lambda *words: json.loads(command("plan", *words, "--format=json").out)


def test_64_gpus_without_them_or_the_data(plan):
    ddp, fsdp = (plan(*FULL_SIZE, *CLUSTER, f"--trainer.strategy={s}") for s in ("ddp", "fsdp"))
    assert ddp["parameters"]["total"] == 262_228_992
    assert ddp["parameters"]["embedding"] == ddp["parameters"]["head"] == 49152 * 1024
    assert ddp["flops_per_token"] == pytest.approx(1.422e9, rel=1e-3)
    assert (ddp["accumulation"], ddp["micro_batch_size"]) == (1, 4)
    assert ddp["tokens"] == 10_000 * 256 * 2048
    assert ddp["seconds"] == pytest.approx(ddp["flops"] / (64 * 0.4 * 989.4e12))
    assert ddp["memory_bytes"]["optimizer"] == 64 * fsdp["memory_bytes"]["optimizer"]
    assert not [path for path in Path().rglob("*") if path.is_file()]


def test_the_sheet_names_each_cost(command):
    sheet = command("plan", *QUICK, "--model.compile=true").out
    for word in ("feed-forward", "per parameter", "python-stdlib", "activations", "40% MFU"):
        assert word in sheet
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("flag", "shown"),
    [("--mfu=40", "share above 0"), ("--gpu=Z9", "--tflops"), ("--trainer.devices=7", "252 or")],
)
def test_an_impossible_plan_is_explained(command, flag, shown):
    assert shown in command("plan", *FULL_SIZE, flag, code=1).err


@pytest.mark.parametrize("optimizer", ["AdamW", "Muon"])
def test_the_checkpoint_size_and_the_tokens_are_those_of_the_run(plan, optimizer):
    settings = [*QUICK, "--model.config.n_embd=256", "--trainer.max_steps=2"]
    settings.append(f"--model.optimizer={optimizer}")
    planned = plan(*settings)
    lightning("fit", *settings)
    assert planned["tokens"] == curve(only_run(), "train/tokens")[2]
    size = checkpoints(only_run())[-1].stat().st_size
    assert planned["checkpoint_bytes"] == pytest.approx(size, rel=0.02)
