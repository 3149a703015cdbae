"""What a run keeps of the files that it was given, and that no secret is among it."""

import json
from pathlib import Path

import pytest
import yaml

from lilm_lightning.errors import DamagedFile
from lilm_lightning.runs.code_secrets import strip_code
from lilm_lightning.runs.recipe import Recipe, keep, keep_if_changed, kept_starts
from lilm_lightning.runs.run_folder import RunFolder, RunInfo
from lilm_lightning.runs.user_code import code_hashes, user_files

TOKEN = "Zq8xK2mV9pL4tR7wY3nB6cD1"


@pytest.mark.parametrize(
    "code",
    [
        'API_KEY = "hunter2"',
        'OPENAI_KEY: str = "hunter2"',
        'user, password = "ann", "hunter2"',
        'self.slack_token = b"hunter2"',
        'os.environ["HF_TOKEN"] = "hunter2"',
        'key = os.getenv("API_KEY", "hunter2")',
        'secret = os.getenv("X") or "hunter2"',
        'Client(api_key="hunter2")',
        'get(url, auth=("ann", "hunter2"))',
        'get(url, headers={"X-Own": "Bearer " + "hunter2"})',
        'options = {"password": "hunter2"}',
        'def connect(host, password="hunter2"): ...',
        'def connect(*, token="hunter2"): ...',
        'post("https://ann:hunter2@example.org/judge")',
        'post(f"https://example.org/judge?sig=hunter2&q={q}")',
        f'Client("sk-{TOKEN}")',
        '"""Log in at https://ann:hunter2@example.org."""',
        'x = 1  # API_KEY = "hunter2"',
        "x = 1  # The password is hunter2.",
        f"x = 1  # {TOKEN}",
    ],
)
def test_code_loses_a_secret(code):
    stripped = strip_code(code.encode())
    assert b"hunter2" not in stripped and TOKEN.encode() not in stripped
    compile(stripped, "stripped", "exec")
    assert strip_code(stripped) == stripped


@pytest.mark.parametrize(
    "code",
    [
        "x  =  1   # Its layout stays.\r\n",
        'api_key = os.environ["OPENAI_API_KEY"]',
        'api_key = os.getenv("OPENAI_API_KEY", "")',
        'think_token, eos_token = "<think>", "end"',
        'key = "val/loss"',
        'letters = "abcdefghijklmnopqrstuvwxyz0123456789"',
        'name = "HuggingFaceTB/SmolLM2-135M-Instruct"',
        'def f(token):\n    """Args:\n        token: An id.\n    """',
    ],
)
def test_code_without_a_secret_stays_byte_for_byte(code):
    assert strip_code(code.encode()) == code.encode()


@pytest.mark.parametrize(
    "layer",
    [
        {"model": {"objective": {"class_path": "a.B", "api_key": "hunter2"}}},
        {"model.objective.api_key": "hunter2"},
        {"model": {"config": {"layer_types": [{"class_path": "a.B", "hf_token": "hunter2"}]}}},
        {"stages": {"late": {"model.objective": {"password": "hunter2"}}}},
        {"stages.late.model.objective.password": "hunter2"},
        {"grid": {"model.objective.api_key": ["hunter2"]}},
        {"trainer.callbacks+": {"class_path": "a.B", "slack_token": "hunter2"}},
        {"data": {"train": "https://ann:hunter2@example.org/a.txt"}},
    ],
)
def test_a_config_loses_a_secret_however_it_is_spelt(layer):
    (text,) = Recipe.of(
        [("x.yaml", layer | {"model.objective.think_token": "A"})], {}
    ).configs.values()
    assert b"hunter2" not in text and b"***" in text
    assert yaml.safe_load(text)["model.objective.think_token"] == "A"


def test_a_scorer_is_kept_with_what_it_imports_but_is_no_part_of_the_experiment():
    Path("judge").mkdir()
    Path("judge/__init__.py").write_text("")
    Path("judge/rules.py").write_text("import yaml, limits\ndef score(answer, record): ...")
    Path("limits.py").write_text("MOST = 3")
    Path("unrelated.py").write_text("")
    settings = {
        "model": {"config": {}},
        "evaluate": {"answers": ["exact_match", "judge.rules.score"]},
    }
    assert list(user_files(settings)) == ["judge/__init__.py", "judge/rules.py", "limits.py"]
    assert code_hashes(settings) == {}


def test_an_installed_class_is_not_copied():
    settings = {"model": {"config": {}, "schedule": {"class_path": "yaml.loader.SafeLoader"}}}
    assert code_hashes(settings) and user_files(settings) == {}


@pytest.fixture
def run():
    return RunFolder.create(Path("runs"), RunInfo("x"), {})


def test_a_study_keeps_each_set_of_files_once(run):
    for code in (b"a = 1", b"a = 1", b"a = 2"):
        keep_if_changed(run, Recipe.of([], {"mine.py": code}), {})
    kept = [(start.number, start.recipe.code["mine.py"]) for start in kept_starts(run.artifacts)]
    assert kept == [(0, b"a = 1"), (1, b"a = 2")]


@pytest.mark.parametrize("listed", ["code/gone.py", "code/../../../../config.yaml"])
def test_a_recipe_that_lacks_a_file_or_lists_one_outside_is_refused(run, listed):
    keep(run, Recipe.of([], {"mine.py": b""}), 0, {})
    path = run.artifacts / "recipe/start/facts.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"files": [listed]}))
    with pytest.raises(DamagedFile, match="recipe/start is damaged or incomplete"):
        kept_starts(run.artifacts)
