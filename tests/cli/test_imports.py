"""What each command imports, which is most of the wait for a short one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from lilm_lightning.cli.main import COMMANDS, main
from tests.processes import QUICK, SMOKE

PROGRAM = """
import json, sys
from lilm_lightning.cli.main import main
try:
    code = main(sys.argv[1:])
except SystemExit as stop:
    code = stop.code
with open("modules.json", "w") as file:
    json.dump(list(sys.modules), file)
sys.exit(code)
"""
#: Each takes half a second or more.
SLOW = {"torch", "torch._dynamo", "lightning", "transformers", "mlflow", "scipy.stats"}


def slow_imports(*words, code=0):
    done = subprocess.run([sys.executable, "-c", PROGRAM, *words], capture_output=True, text=True)
    assert done.returncode == code, done.stderr
    return SLOW & set(json.loads(Path("modules.json").read_text())), done.stderr


@pytest.mark.parametrize("name", COMMANDS)
def test_a_help_imports_nothing_slow(name):
    assert slow_imports(name, "--help")[0] == set()


@pytest.mark.parametrize("name", ["fit", "validate", "test", "prepare", "plan"])
def test_a_mistyped_key_is_refused_at_once(name):
    Path("typo.yaml").write_text("trainer:\n  max_step: 3\n")
    imported, error = slow_imports(name, *SMOKE, "--config=typo.yaml", code=1)
    assert "Did you mean trainer.max_steps?" in error
    assert imported == set()


def test_a_mistyped_argument_of_a_class_waits_only_for_torch():
    imported, error = slow_imports("fit", *SMOKE, "--model.optimizer.weight_decy=0", code=1)
    assert "Did you mean weight_decay?" in error
    assert imported == {"torch"}


def test_generate_needs_only_torch_and_compare_not_even_that(command):
    for seed in (1, 2):
        command("fit", *QUICK, "--trainer.max_steps=2", f"--seed_everything={seed}")
    assert slow_imports("generate", "--ckpt_path=last", "--max_new_tokens=2")[0] == {"torch"}
    assert slow_imports("compare", "smoke")[0] == set()


def test_the_early_check_leaves_a_piped_config_and_an_appended_class_alone(capsys):
    reader, writer = os.pipe()
    with os.fdopen(writer, "w") as pipe:
        pipe.write("trainer:\n  callbacks+: {class_path: Timer, init_args: {verbose: false}}\n")
    with os.fdopen(reader), pytest.raises(SystemExit, match="0"):
        main(["fit", *map(str, SMOKE), f"--config=/dev/fd/{reader}", "--print_config"])
    assert "Timer" in capsys.readouterr().out
