"""What this machine cannot hold is refused before any text is tokenized."""

from pathlib import Path

import pytest

from lilm_lightning import hardware
from lilm_lightning.plan import cost
from lilm_lightning.plan.devices import Assumptions
from lilm_lightning.start.memory import require_memory
from lilm_lightning.training.build import build_data, read_request
from lilm_lightning.training.trainer import build_trainer
from tests.cli.test_limits import HUGE, written
from tests.processes import EXPERIMENTS, QUICK


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        (HUGE, "trainer.strategy fsdp"),
        (["--model.config.head_width=131072", "--model.config.n_head=4096"], "strategy fsdp"),
        (["--data.batch_size=1000000"], "Lower data.micro_batch_size"),
        (
            [
                "--data.seq_len=16000000",
                "--model.config.max_seq_len=16000000",
                "--data.batch_size=1",
                "--trainer.precision=32-true",
            ],
            "Lower data.seq_len",
        ),
        (["--trainer.devices=1000", "--data.batch_size=1000"], "trainer.devices is 1000"),
        (["--stages={a: {steps: 1}, b: {steps: 1, data.batch_size: 1000000}}"], "stages.b.data."),
    ],
)
def test_what_this_machine_cannot_hold_is_refused_before_any_work(
    command, monkeypatch, flags, advice
):
    monkeypatch.setattr(hardware, "host_memory", lambda: 16e9)
    assert advice in command("fit", *QUICK, *flags, code=1).err
    assert not written()


@pytest.mark.parametrize("name", ["validate", "test"])
def test_scoring_is_refused_too(command, monkeypatch, name):
    command("fit", *QUICK, "--trainer.max_steps=1")
    monkeypatch.setattr(hardware, "host_memory", lambda: 1e8)
    Path("held-out.txt").write_text("Some text to score. " * 100)
    text = "--data.test=held-out.txt"
    assert "cannot fit" in command(name, *QUICK, "--ckpt_path=last", text, code=1).err


@pytest.mark.parametrize(
    "flag",
    [
        "--model.compile=true",
        "--model.optimizer=SGD",
        "--model.config.activation_checkpointing=true",
        "--model.config.tie_embeddings=true",
    ],
)
def test_a_run_that_fits_by_the_plan_is_never_refused(monkeypatch, flag):
    settings = ["--config", str(EXPERIMENTS / "lilm1-200m.yaml"), "--trainer.accelerator=cpu", flag]
    request = read_request("plan", settings)
    memory = cost.estimate(request, Assumptions()).memory_bytes
    monkeypatch.setattr(hardware, "host_memory", lambda: memory["total"] - memory["runtime"])
    request = read_request("fit", settings)
    require_memory(request, build_data(request), build_trainer(request.settings))
