"""The README's commands and the manual's Python, at smoke size."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import yaml

from lilm_lightning import LilmConfig, LilmModel
from lilm_lightning.model.layers import Block
from tests.processes import EXPERIMENTS, REPOSITORY, SMOKE, lightning
from tests.records import curve, info, only_run

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (REPOSITORY / page).read_text(), re.DOTALL)


def readme_commands(program):
    lines = "".join(examples("README.md", "bash")).splitlines()
    commands = [shlex.split(line, comments=True) for line in lines]
    return [words[1:] for words in commands if words[0] == program]


@pytest.fixture
def own_text():
    Path("my-text").mkdir()
    for number in range(50):
        Path("my-text", f"{number}.txt").write_text(f"The square of {number} is {number**2}. " * 9)


def test_the_readmes_commands(own_text, store):
    lightning("init")
    for name in ("quickstart", "lilm1-200m"):
        shutil.copy(EXPERIMENTS / "smoke.yaml", f"experiments/{name}.yaml")
    Path("other.txt").write_text("Some other text.\n")
    # A local task stands in for the one on the Hub.
    source = {"dataset_path": "text", "dataset_kwargs": {"data_files": {"test": "other.txt"}}}
    task = {"task": "lambada_openai", "test_split": "test", "output_type": "loglikelihood_rolling"}
    Path("tasks").mkdir()
    Path("tasks/t.yaml").write_text(
        yaml.safe_dump(source | task | {"doc_to_text": "", "doc_to_target": "text"})
    )
    Path("short.yaml").write_text("trainer: {max_steps: 4, logger: false}")
    smaller = {"evaluate": ["--include_path=tasks"], "sweep": ["--config=short.yaml"]}
    home = {"HF_HOME": str(Path("huggingface").resolve()), "HF_HUB_OFFLINE": "1"}
    printed = {
        words[0]: lightning(*words, *smaller.get(words[0], []), env=home).stdout
        for words in readme_commands("lightning")
    }
    assert curve(only_run("mine"), "eval/lambada_openai-limit100/bits_per_byte")
    assert curve(only_run("mine-test"), "test/tokens") == {30: 17}
    assert info(only_run("lilm1-200m"))["status"] == "FINISHED"
    assert Path("my-model/model.safetensors").is_file()
    assert printed["generate"] and "Parameters" in printed["plan"]
    assert re.search(r"^narrow +3 .* baseline\nwide +3 ", printed["compare"], re.MULTILINE)


def test_the_readmes_make_targets_exist():
    for words in readme_commands("make"):
        planned = subprocess.check_output(["make", "--dry-run", "-C", REPOSITORY, *words])
        assert re.search(rb"bin/(lightning fit|pytest)", planned)


def test_the_notebook_example(own_text):
    names = {}
    exec(*examples("docs/configuration.md", "python"), names)
    assert names["trainer"].callback_metrics["val/perplexity"] < 257


def test_the_examples_of_using_a_model(command, capfd):
    lightning("fit", *SMOKE, "--name=quickstart", "--trainer.logger=false")
    command("export", "--ckpt_path=last", "--out=my-model")
    for example in examples("docs/using-a-model.md", "python"):
        exec(example, {})
    assert "generated_text" in capfd.readouterr().out


def test_the_example_mixer_is_causal(monkeypatch):
    monkeypatch.setattr(Block, "kinds", dict(Block.kinds))
    exec(*examples("docs/architecture.md", "python"), {})
    model = LilmModel(LilmConfig(9, 2, 32, layer_types=["mean", "attention"])).eval()
    ids = torch.arange(9)[None]
    torch.testing.assert_close(model(ids[:, :4]), model(ids)[:, :4])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.is_file()
        if anchor:
            headings = re.findall(r"^#+ (.+)", path.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
