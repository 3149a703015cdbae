"""A checkpoint from someone else runs no code, writes nowhere and cannot exhaust the machine."""

import sys
from pathlib import Path

import pytest
import torch

from tests.records import checkpoints
from tests.release.test_evaluate import write_tasks

COMMANDS = [
    ["generate", "--max_new_tokens=2"],
    ["evaluate", "--include_path=tasks", "--tasks=pairs"],
    ["export", "--out=out"],
]


def edited(run, edit):
    content = torch.load(checkpoints(run)[-1])
    edit(content)
    torch.save(content, "foreign.ckpt")
    return "--ckpt_path=foreign.ckpt"


@pytest.mark.parametrize("words", COMMANDS, ids=lambda words: words[0])
def test_nothing_that_it_names_is_imported_or_written_to(run, command, monkeypatch, words):
    def name_things(content):
        settings, named = content["experiment"]["settings"], {"class_path": "marker.Anything"}
        settings["trainer"] |= {"callbacks": [named], "precision": named}
        settings["model"]["optimizer"] = settings["data"]["val"] = named

    def files():
        return {path: path.read_bytes() for path in Path("runs").rglob("*") if path.is_file()}

    write_tasks()
    Path("marker.py").touch()
    monkeypatch.syspath_prepend(Path.cwd())
    before = files()
    command(*words, edited(run, name_things))
    mixer = {"layer_types": ["marker.Anything"]}
    flag = edited(run, lambda content: content["hyper_parameters"]["config"].update(mixer))
    assert "Cannot build" in command(*words, flag, code=1).err
    assert "marker" not in sys.modules
    assert files() == before


def test_scores_are_not_written_through_a_link(run, command):
    write_tasks()
    Path("mine.txt").write_text("mine\n")
    (run / "metrics.jsonl").unlink()
    (run / "metrics.jsonl").symlink_to(Path("mine.txt").resolve())
    assert "is a link" in command(*COMMANDS[1], "--ckpt_path", run, code=1).err
    assert Path("mine.txt").read_text() == "mine\n"


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"n_layer": 10**12}, "n_layer is 1,000,000,000,000"),
        ({"max_seq_len": 10**15}, "max_seq_len is"),
        ({"n_embd": 2**17, "vocab_size": 2**24}, "do not fit the model"),
        ({"n_layer": "many"}, "Cannot build"),
    ],
    ids=str,
)
def test_absurd_sizes_are_refused(run, command, sizes, message):
    flag = edited(run, lambda content: content["hyper_parameters"]["config"].update(sizes))
    assert message in command("export", flag, "--out=out", code=1).err
    assert not Path("out").exists()


def test_weights_that_the_file_does_not_hold_are_refused(run, command):
    def inflate(content):
        content["hyper_parameters"]["config"]["vocab_size"] = 2**20
        for key in ("model.embed_tokens.weight", "model.lm_head.weight"):
            content["state_dict"][key] = torch.zeros(1).expand(2**20, 32)

    assert "too small" in command("export", edited(run, inflate), "--out=out", code=1).err
