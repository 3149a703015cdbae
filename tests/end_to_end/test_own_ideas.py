"""The examples of docs/your-own-ideas.md, in every way that a run can be made and used."""

import json
import math
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.end_to_end.test_manual import commands_of, examples
from tests.ideas import EXPERTS, RELU2, Z_LOSS, save_ideas
from tests.processes import EXACT, callback, fit, fit_on, lightning
from tests.records import assert_agree, assert_identical, curve, info, only_run, runs

PAGE = "docs/your-own-ideas.md"
SHORT = [*EXACT, "--trainer.max_steps=4", "--validate_every=2", "--data.val_max_bytes=600"]
IDEAS = {"z": [Z_LOSS], "relu2": [RELU2], "experts": [EXPERTS]}
# Between them they have all three, in two runs.
PAIRS = {"z": [Z_LOSS, RELU2], "balance": [EXPERTS]}


@pytest.fixture(autouse=True)
def ideas(isolated):
    save_ideas()


def assert_term_agrees(term, name, other="alone"):
    assert_agree(only_run(name), only_run(other), 1e-4)
    for key in (f"train/{term}", "train/grad_norm"):
        assert curve(only_run(name), key) == pytest.approx(curve(only_run(other), key), rel=1e-3)


def test_the_pages_commands():
    lightning("init")
    Path("short.yaml").write_text("trainer: {max_steps: 6, logger: false}")
    Path("ideas.yaml").write_text(Path("ideas.yaml").read_text().replace("[1, 2, 3]", "[1]"))
    for words in commands_of(PAGE, "lightning"):
        shown = lightning(*words, *["--config=short.yaml"] * (words[0] != "export")).stdout
    z, _, experts = runs()
    assert 0 < curve(z, "train/z")[6] < 0.1
    assert curve(experts, "train/balance")[1] == pytest.approx(2 * 0.01, rel=0.1)
    assert Path("my-model/model.safetensors").is_file()
    for variant in ("plain", *IDEAS):
        assert re.search(rf"^{variant} +1 ", shown, re.MULTILINE)
    steps = {
        info(run)["tags"]["study.variant"]: max(curve(run))
        for run in (path.parent for path in Path("runs/studies").rglob("metrics.jsonl"))
        if curve(run)
    }
    assert steps["plain"] == steps["z"] == steps["relu2"] == 6 > steps["experts"]


@pytest.mark.parametrize("term", PAIRS)
def test_any_layout_gives_the_same_and_fsdp_resumes_exactly(term):
    same = [*SHORT, *PAIRS[term], "--model.optimizer=Muon"]
    fit(*same, "--name=alone")
    fit_on("ddp", 2, *same, "--name=ddp", "--data.micro_batch_size=4")
    same += ["--data.micro_batch_size=5"]
    fit_on("fsdp", 2, *same, "--name=fsdp")
    assert_term_agrees(term, "ddp")
    assert_term_agrees(term, "fsdp")
    fit_on("fsdp", 2, *same, callback("Signal", step=3), code=143)
    fit_on("fsdp", 2, *same, "--ckpt_path=last")
    assert_identical(only_run(), only_run("fsdp"))


NO_SPACES = """
from lilm_lightning.objectives import NextToken

class NoSpaces(NextToken):
    def prepare(self, model, batch):
        return batch | {"targets": batch["targets"].masked_fill(batch["targets"] == 32, -100)}
"""


def test_the_tokens_that_prepare_leaves_are_counted_over_all_ranks():
    Path("masked.py").write_text(NO_SPACES)
    same = [*SHORT, "--model.objective=masked.NoSpaces"]
    fit(*same, "--name=alone")
    fit_on("ddp", 2, *same, "--data.micro_batch_size=4")
    assert curve(only_run())[1] == pytest.approx(math.log(257), abs=0.1)
    assert_term_agrees("loss", "smoke")


@pytest.mark.slow
@pytest.mark.parametrize("term", PAIRS)
def test_compiled_and_under_fsdp(term):
    same = [*SHORT, *PAIRS[term], "--model.config.layer_types=[conv]"]
    fit(*same, "--name=alone")
    fit_on("fsdp", 2, *same, "--model.compile=true")
    assert_term_agrees(term, "smoke")


def test_a_stage_brings_in_the_objective_and_earlier_steps_stay():
    stages = yaml.safe_load(examples(PAGE, "yaml")[0])
    Path("stages.yaml").write_text(json.dumps(stages | {"trainer": {"max_steps": -1}}))
    fit(*EXACT, "--name=plain")
    fit(*EXACT, "--config=stages.yaml")
    ours, plain = curve(only_run()), curve(only_run("plain"))
    assert list(curve(only_run(), "train/z")) == list(range(21, 31))
    assert all(ours[step] == plain[step] for step in range(1, 21)) and ours[30] != plain[30]
    edited = fit(
        *EXACT,
        "--config=stages.yaml",
        "--ckpt_path=last",
        "--stages.anneal.model.objective.weight=1",
    )
    assert "Branching from step 20" in edited.stderr


def test_its_arguments_and_its_source_count_toward_the_experiment():
    for flags in ([], [Z_LOSS], [Z_LOSS, "--model.objective.weight=0.1"], [Z_LOSS]):
        fit("--trainer.max_steps=1", *flags)
    Path("zloss.py").write_text(Path("zloss.py").read_text().replace("square()", "abs()"))
    fit("--trainer.max_steps=1", Z_LOSS)
    plain, first, heavier, again, edited = (info(run)["tags"]["experiment.id"] for run in runs())
    assert first == again and len({plain, first, heavier, edited}) == 4


USE_EXPORT = """
import json, sys, torch
from transformers import AutoModelForCausalLM
sys.modules["lilm_lightning"] = None
for name in sys.argv[1:]:
    model = AutoModelForCausalLM.from_pretrained(name, trust_remote_code=True)
    ids = torch.tensor([[256, *b"def main():\\n"]])
    print(json.dumps(model(ids, labels=ids).loss.item()))
"""


def test_an_export_needs_neither_the_files_nor_this_package():
    Path("test.txt").write_text("def main():\n")
    for name, flags in IDEAS.items():
        fit(*SHORT, *flags, f"--name={name}")
        lightning("export", f"--ckpt_path={name}", f"--out=out_{name}", "--skip_check")
        lightning("test", f"--ckpt_path={name}", "--data.test=test.txt", "--trainer.logger=false")
    for file in Path().glob("*.py"):
        file.unlink()
    command = [sys.executable, "-c", USE_EXPORT, *(f"out_{name}" for name in IDEAS)]
    losses = map(float, subprocess.check_output(command, text=True).split())
    expected = [curve(only_run(f"{name}-test"), "test/loss")[4] for name in IDEAS]
    assert list(losses) == pytest.approx(expected, abs=1e-5)
