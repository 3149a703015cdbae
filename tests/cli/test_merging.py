"""How files and flags come to one set of settings, and how classes are found."""

import sys
from pathlib import Path

import pytest

from lilm_lightning.config import settings as declarations
from lilm_lightning.config.arguments import CommandLine
from lilm_lightning.config.parser import instantiate, parse, peek
from lilm_lightning.config.stage_settings import timeline_stages
from lilm_lightning.errors import UserError

OWN_CLASSES = """
from lightning import Callback
from lilm_lightning.objectives import NextToken

class ZLoss(NextToken):
    def __init__(self, weight: float = 1e-4, power=2):
        super().__init__()
        self.weight = weight

class Other(ZLoss):
    pass

class Count(Callback):
    def __init__(self, every):
        self.every = every
"""


@pytest.fixture
def own_classes(monkeypatch):
    """A module in the working folder, which is not on the path."""
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry not in ("", ".")])
    Path("own_classes.py").write_text(OWN_CLASSES)
    yield
    sys.modules.pop("own_classes", None)


def parsed(*flags, under=()):
    line = CommandLine(flags)
    return parse([*under, *line.layers], flags=line.flags)


def test_an_objective_is_chosen_by_class_from_the_working_folder(own_classes):
    assert parsed().model.objective["class_path"] == "lilm_lightning.objectives.NextToken"
    flags = ["--model.objective.weight", "1e-3", "--model.objective", "own_classes.ZLoss"]
    assert instantiate(parsed(*flags), "model.objective").weight == 1e-3
    spelt = {"class_path": "own_classes.ZLoss", "init_args": {"weight": 1e-3}}
    assert parsed(under=[{"model": {"objective": spelt}}]) == parsed(*flags)
    assert parsed("--model.objective=NextToken", under=[{"model.objective": spelt}]) == parsed()


def test_an_objectives_help_lists_its_arguments(own_classes, capsys):
    from lilm_lightning.cli.main import main

    with pytest.raises(SystemExit):
        main(["fit", "--model.objective.help", "own_classes.ZLoss"])
    assert "weight" in capsys.readouterr().out


def test_a_stages_objective_holds_until_a_later_stage_changes_it(own_classes):
    stages = {
        "plain": {"steps": 1},
        "z": {"steps": 1, "model.objective": {"class_path": "own_classes.ZLoss", "weight": 1}},
        "same": {"steps": 1},
        "half": {"steps": 1, "model.objective.weight": 0.5},
        "other": {"steps": 1, "model.objective": "own_classes.Other"},
    }
    settings = parse([{"data.train": "a.txt", "stages": stages}])
    first, *later = timeline_stages(settings)
    assert first.objective is None
    assert [stage.objective.weight for stage in later] == [1, 1, 0.5, 1e-4]
    assert parse([settings.as_dict()]) == settings


def test_a_feed_forward_network_takes_arguments_and_is_not_imported():
    def chosen(*flags):
        under = {"model.config.feed_forward": {"class_path": "absent.Experts", "top": 1}}
        return parsed(*flags, under=[under]).model.config["feed_forward"]

    arguments = chosen("--model.config.feed_forward.experts=4")["init_args"]
    assert arguments == {"top": 1, "experts": 4}
    assert chosen("--model.config.feed_forward=swiglu") == "swiglu"


def test_flags_append_callbacks_and_their_arguments_go_to_the_last(own_classes):
    flags = [
        *("--trainer.callbacks+=own_classes.Count", "--trainer.callbacks.every=2"),
        *("--trainer.callbacks+=own_classes.Count", "--trainer.callbacks.every=3"),
    ]
    settings = parsed(*flags, under=[{"trainer.callbacks": "Timer"}])
    timer, *counts = instantiate(settings, "trainer")["callbacks"]
    assert type(timer).__name__ == "Timer" and [count.every for count in counts] == [2, 3]
    assert parsed(*flags, "--trainer.callbacks=[]").trainer["callbacks"] == []


@pytest.mark.parametrize(
    "flag", ["--trainer.callbacks+", "--trainer.logger", "--model.objective", "--model.schedule"]
)
def test_a_failed_import_is_named_as_such(flag):
    with pytest.raises(UserError, match="No module named 'absent'"):
        parsed(flag, "absent.Thing")


def test_the_tags_flag_replaces_those_of_files_and_one_tag_adds_to_them():
    under = [{"tags": {"a": "x"}}]
    assert parsed("--tags={b: y}", under=under).tags == {"b": "y"}
    assert parsed("--tags.b.c=007", under=under).tags == {"a": "x", "b.c": "007"}


def test_flags_that_reach_into_every_stage_leave_their_order():
    under = [{"stages": {"a": {"steps": 1}, "b": {"steps": 1}}}]
    assert list(parsed("--stages.b.steps=2", "--stages.a.steps=2", under=under).stages) == [
        "a",
        "b",
    ]
    assert list(parsed("--stages={b: {}, a: {}}", under=under).stages) == ["b", "a"]


def test_a_checkpoint_is_looked_up_before_the_other_settings_make_sense():
    line = CommandLine(["--ckpt_path", "007", "--model.optimizer.momentum=0.5", "--name=1e3"])
    found = peek(line.layers)
    assert (found.ckpt_path, found.name, found.root) == ("007", "1e3", Path("runs"))


@pytest.mark.parametrize(
    ("words", "message"),
    [(["smoke.yaml"], "--NAME VALUE"), (["--name", "--size=2"], "--name needs a value")],
)
def test_words_that_are_no_flag_and_value_are_refused(words, message):
    with pytest.raises(UserError, match=message):
        CommandLine(words)


def test_a_new_key_counts_toward_the_experiment_but_not_at_its_default(own_classes):
    now = parsed().as_dict()
    before = parsed().as_dict()
    del before["model"]["objective"], before["model"]["config"]["feed_forward"]
    assert declarations.deciding_values(now) == declarations.deciding_values(before)
    changed = declarations.deciding_values(parsed("--model.objective=own_classes.ZLoss").as_dict())
    assert changed["model.objective.weight"] == 1e-4


def test_every_role_on_a_field_is_one_that_the_table_explains():
    declared = {role for field in declarations.FIELDS.values() for role in field.roles}
    rows = [
        line.split("|")[1] for line in declarations.__doc__.splitlines() if line.startswith("|")
    ]
    assert declared <= {role.strip() for row in rows for role in row.split(",")}
