"""The shipped fine-tunes, by the manual's commands, with a tiny model in place of SmolLM2."""

import json
import os
import re
from pathlib import Path

import pytest
import yaml

from experiments.tool_calls import make_data
from experiments.tool_calls.checker import reward
from tests.end_to_end.test_manual import commands_of
from tests.processes import EXPERIMENTS, lightning
from tests.published_models import END_OF_TURN, TEMPLATE, save_model
from tests.records import curve, only_run
from tests.scorers import write_rows


def rows(table):
    lines = (EXPERIMENTS / "tool_calls" / f"{table}.jsonl").read_text().splitlines()
    return list(map(json.loads, lines))


@pytest.fixture
def tiny_smollm2(isolated):
    """A folder goes before the Hub's model of the same name."""
    os.environ["HF_HUB_OFFLINE"] = "1"
    shape = {"hidden_size": 32, "intermediate_size": 32, "max_position_embeddings": 512}
    chat = {"eos_token_id": END_OF_TURN, "tokenizer": {"template": TEMPLATE}}
    save_model("HuggingFaceTB/SmolLM2-135M-Instruct", **shape, **chat)
    lightning("init")


def test_the_tables_are_what_the_script_writes_and_share_no_sentence():
    for name, text in make_data.tables().items():
        assert (EXPERIMENTS / "tool_calls" / name).read_text() == text
    every = rows("held-out") + rows("labelled") + rows("unlabelled")
    assert len({row["prompt"] for row in every}) == len(every)


def test_the_checker_passes_each_call_for_its_own_sentence_alone():
    table = rows("held-out")
    for row, other in zip(table[1:], table, strict=False):
        assert reward(row["completion"], {"prompt": row["prompt"]}) == 1
        assert reward(other["completion"], {"prompt": row["prompt"]}) == 0


@pytest.mark.parametrize(
    "answer",
    [
        "Sure!",
        "[]",
        '{"name": "get_timer", "arguments": {"amount": 5, "unit": "hours"}}',
        '{"name": "set_alarm", "arguments": {"amount": 5, "unit": "hours"}}',
        '{"name": "set_timer", "arguments": {"amount": "hours", "unit": 5}}',
        '{"name": "set_timer", "arguments": {"amount": 6, "unit": "hours"}}',
        '{"name": "set_timer", "arguments": ["amount", "unit"]}',
        '{"name": "set_timer", "arguments": {"amount": 5, "unit": "hours"}, "more": 1}',
    ],
)
def test_the_checker_fails_a_bad_call(answer):
    assert reward(answer, {"prompt": "Ping me in five hours."}) == 0


def test_the_commands_of_the_page(tiny_smollm2):
    file = Path("experiments/tool-calls.yaml")
    settings = yaml.safe_load(file.read_text())
    for stage in settings["stages"].values():
        stage["steps"] = 2
    settings["trainer"] = {"logger": False, "precision": "32-true"}
    file.write_text(yaml.safe_dump(settings, sort_keys=False))
    write_rows(settings["data"]["val"], rows("held-out")[:3])
    _, train, export, longer = commands_of("docs/tool-calls.md", "lightning")
    lightning(*train)
    run = only_run("tool-calls")
    assert list(curve(run, "val/json_match")) == [2, 4]
    assert curve(run, "val/failed_rewards") == {4: 0}
    assert re.search(r"json_match .* 3 of 3 conversations", lightning(*export).stdout)
    assert Path("tool-calls.gguf").is_file()
    lightning(*longer, "--stages.examples.steps=3")
    assert list(curve(only_run("longer"), "val/json_match")) == [3]


def test_a_small_task_takes_a_few_examples_a_step_and_tells_of_long_ones(tiny_smollm2):
    short = [{"prompt": f"Twice {n}?", "completion": f"That is {2 * n}."} for n in range(100, 130)]
    long = [{"prompt": f"Scream {n}.", "completion": "A" * 600} for n in range(4)]
    write_rows("mine.jsonl", short + long)
    (words,) = [w for w in commands_of("docs/chat.md", "lightning") if "mine.jsonl" in w]
    done = lightning(*words, "--trainer.logger=false")
    said = done.stdout + done.stderr
    assert 2 < float(re.search(r"A step holds about ([\d.]+) ", said)[1]) < 16
    assert re.search(r"warning: mine: \d cut inside the first answer. A seq_len of 6\d\d ", said)
    assert curve(only_run("small-task"), "val/answer_loss")
