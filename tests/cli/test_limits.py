import json
from pathlib import Path

import pytest

from lilm_lightning.training import build
from tests.processes import EXPERIMENTS, QUICK

WIDE = ["--model.config.n_embd=16384", "--model.config.intermediate_size=65536"]
HUGE = [*WIDE, "--model.config.n_layer=128", "--model.config.n_head=128"]


def written():
    return [path for path in Path().rglob("*") if path.is_file()]


@pytest.mark.parametrize("name", ["fit", "plan", "prepare"])
@pytest.mark.parametrize(
    "flag",
    [
        "--model.config.n_embd=10000000",
        "--model.config.n_layer=10000000",
        "--model.config.vocab_size=10000000000",
        "--model.config.kernel_size=100000000",
        "--data.batch_size=1000000000",
        "--data.seq_len=1000000000000",
        "--data.tokenizer=bpe:1000000000000",
        "--trainer.devices=100000",
        f"--trainer.max_steps={10**30}",
    ],
)
def test_a_size_past_its_limit_is_refused_before_any_work(command, name, flag):
    shown = command(name, *QUICK, flag, code=1).err
    assert flag[2:].partition("=")[0] in shown and "the limit is" in shown
    assert not written()


def test_plan_still_plans_what_only_a_cluster_can_hold(command):
    cluster = ["--gpu=H100", "--trainer.strategy=fsdp", "--trainer.devices=8"]
    settings = ["--config", EXPERIMENTS / "lilm1-200m.yaml", *HUGE, *cluster, "--format=json"]
    planned = json.loads(command("plan", *settings, "--trainer.num_nodes=32").out)
    assert planned["parameters"]["total"] > 4e11


@pytest.mark.parametrize("url", ["s3://bucket/runs", "memory://x", "simplecache::gs://b/runs"])
def test_a_url_is_no_folder(command, monkeypatch, url):
    assert "is the URL" in command("fit", *QUICK, f"--trainer.default_root_dir={url}", code=1).err
    saver = {"class_path": "ModelCheckpoint", "init_args": {"dirpath": url}}
    shown = command("fit", *QUICK, f"--trainer.callbacks={json.dumps(saver)}", code=1).err
    assert "dirpath is the URL" in shown
    monkeypatch.setenv("LILM_CACHE", url)
    assert "LILM_CACHE is the URL" in command("prepare", *QUICK, code=1).err
    assert not list(Path().iterdir())


def test_running_out_of_memory_gets_a_short_message(command, monkeypatch):
    import torch

    monkeypatch.setattr(build, "build_module", lambda *_: torch.empty(2**50))
    assert "micro_batch_size" in command("fit", *QUICK, code=1).err
