import re

import pytest
import yaml

from lilm_lightning.cli.main import COMMANDS, main
from lilm_lightning.config.parser import parse
from lilm_lightning.config.trainer_settings import REFUSED_KEYS
from lilm_lightning.config.yaml_file import flatten


def keys_and_defaults(shown):
    found = dict(re.findall(r"^  --([\w.]+)(?:=(\S+))?(?:  |$)", shown, re.MULTILINE))
    return {
        key: text
        for key, text in found.items()
        if key not in ("print_config", "trainer.help", "evaluate.help", "model.config.help")
    }


def test_fit_shows_every_key_with_the_default_that_a_parse_gives(command):
    ours, lightnings = command("fit", "--help").out, command("fit", "--trainer.help").out
    assert len(ours.splitlines()) < 100
    shown = keys_and_defaults(ours) | keys_and_defaults(lightnings)
    shown |= keys_and_defaults(command("fit", "--model.config.help").out)
    assert "evaluate.answers" in keys_and_defaults(command("fit", "--evaluate.help").out)
    parsed = flatten(parse([]).as_dict())
    del parsed["name"]  # It follows the file.
    for key, value in parsed.items():
        section = key.rpartition(".")[0]
        if key.removeprefix("trainer.") in REFUSED_KEYS or key == "average":
            assert key not in shown
        elif section in ("model.optimizer", "model.schedule"):
            continue  # A class has a help of its own.
        elif key in ("model.optimizer", "model.schedule", "model.objective"):
            assert value.endswith(f".{shown[key]}")
        elif isinstance(value, float):
            assert float(shown[key]) == value
        else:
            assert yaml.safe_load(shown[key]) == (None if value == [] else value), key
    assert {"name", "ckpt_path", "tags"} <= shown.keys()
    assert "--trainer.detect_anomaly" not in ours


@pytest.mark.parametrize(("name", "text"), [("validate", "data.val"), ("test", "data.test")])
def test_scoring_shows_only_its_own_keys(command, name, text):
    shown = keys_and_defaults(command(name, "-h").out)
    assert {"ckpt_path", text} <= shown.keys()
    assert not {"model.optimizer", "trainer.max_steps", "keep_checkpoints"} & shown.keys()
    assert shown["data.seq_len"] == ""  # It is the checkpoint's.


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help(name, capsys):
    try:
        code = main([name, "--help"])
    except SystemExit as stop:
        code = stop.code
    assert code == 0
    assert capsys.readouterr().out.startswith(f"usage: lightning {name}")


def test_a_misspelt_command_gets_a_suggestion(command):
    assert "Did you mean sweep?" in command("swep", code=1).err
