"""What a message tells the user to give exists, and giving it works."""

import ast
import inspect
import re
from importlib import import_module

import pytest

from lilm_lightning.cli.main import COMMANDS
from lilm_lightning.config.settings import FIELDS
from tests.processes import REPOSITORY
from tests.records import curve, only_run
from tests.texts import tiny_experiment

# Those of SLURM, torchrun, pip and llama.cpp.
OTHERS_FLAGS = {"export", "nodes", "nnodes", "upgrade", "model", "all", "exact", "noheader"}
TEST = ("test", "--data.test=b.jsonl", "--trainer.logger=false")


def sentences():
    """Every string of the source that has words in it, docstrings too, with its place."""
    for file in sorted((REPOSITORY / "lilm_lightning").rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Constant) and " " in str(node.value):
                yield f"{file.name}:{node.lineno}", str(node.value)


def test_every_command_flag_and_key_that_the_source_names_exists():
    flags = {"help", "version", "config", "mixer", "print_config", *FIELDS, *OTHERS_FLAGS}
    for name in COMMANDS:
        flags |= set(
            inspect.signature(import_module(f"lilm_lightning.cli.{name}").command).parameters
        )
    keys = {*FIELDS, *(key.rpartition(".")[0] for key in FIELDS), "trainer.help"}
    keys |= {"trainer.callback_metrics", "trainer.should_stop"}  # Attributes, in docstrings.
    # What stands below a source or a class is the user's to name.
    open_ended = ("data.train.", "model.optimizer.", "model.schedule.")
    patterns = {
        r"`lightning ([a-z]+)": set(COMMANDS),
        r"(?<![\w-])--([a-z_]+)(?![\w=-]|\.\w|\.$)": flags | {"stages"},
        r"(?<![\w./])((?:data|model\.config|trainer)\.[a-z_]+)\b(?!\()": keys,
        r"\b(docs/[\w-]+\.md)": {f"docs/{page.name}" for page in (REPOSITORY / "docs").iterdir()},
    }
    unknown = [
        (place, name)
        for place, text in sentences()
        for pattern, known in patterns.items()
        for name in re.findall(pattern, text)
        if name not in known and not name.startswith(open_ended)
    ]
    assert not unknown


def test_a_resume_with_another_tokenizer_names_the_runs_own(command):
    config = tiny_experiment()
    command("fit", config, "--data.tokenizer=bpe:280")
    longer = ["fit", config, "--ckpt_path=tiny", "--trainer.max_steps=7"]
    (setting,) = re.findall(r"Set data.tokenizer to (\S+),", command(*longer, code=1).err)
    command(*longer, f"--data.tokenizer={setting}")


def test_an_export_in_place_of_a_run_is_scored_as_advised_and_at_its_own_length(command):
    command("fit", tiny_experiment())
    command("export", "--ckpt_path=tiny", "--out=out", "--skip_check")
    bare = "--ckpt_path=out/model.safetensors"
    assert "need the run" in command("generate", bare, code=1).err
    assert "--model.init_from" in command(*TEST, bare, code=1).err
    command(*TEST, "--ckpt_path=tiny")
    expected = pytest.approx(curve(only_run("tiny-test"), "test/loss")[6], abs=1e-6)
    for name, start in (("copy", "out"), ("weights", "tiny")):
        command(*TEST, f"--model.init_from={start}", f"--name={name}", "--trainer.precision=32")
        assert curve(only_run(f"{name}-test"), "test/loss")[0] == expected


def test_compare_names_a_metric_that_the_runs_have(command):
    config = tiny_experiment()
    for name, tokenizer in (("one", "bytes"), ("other", "bpe:280")):
        command("fit", config, f"--name={name}", f"--data.tokenizer={tokenizer}")
        command(*TEST, f"--ckpt_path={name}")
    for names, metric in ((["one-test", "other-test"], "test"), (["one", "other"], "train")):
        refusal = command("compare", *names, f"--metric={metric}/loss", code=1).err
        command("compare", *names, *re.findall(r"Use (--metric) (\S+)\.", refusal)[0])


@pytest.mark.parametrize("words", [["plan"], ["prepare"], ["inspect", "--step=1"]])
def test_a_command_without_an_experiment_asks_for_one(command, words):
    assert "Give one with --config FILE" in command(*words, code=1).err
