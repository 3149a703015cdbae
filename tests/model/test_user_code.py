"""What counts as the source of a user's class, and which stored runs are the user's own."""

import hmac
import json
import sys
from pathlib import Path

import platformdirs
import pytest

from lilm_lightning.data.token_cache import digest
from lilm_lightning.errors import UserError
from lilm_lightning.runs import trust
from lilm_lightning.runs.facts import RunFacts
from lilm_lightning.runs.run_folder import RunFolder, RunInfo
from lilm_lightning.runs.user_code import code_hashes
from lilm_lightning.start.inheritance import to_train

FILES = {
    "mine.py": """
from lilm_lightning.optim import Cosine
from kit.helper import floor
class Other: pass
class Mine(Cosine):
    def height(self, *_):
        import later
        return floor() * later.SCALE
""",
    "kit/__init__.py": "FIRST = 1",
    "kit/helper.py": "from .deep import LOW\ndef floor(): return LOW",
    "kit/deep.py": "LOW = 0.5",
    "later.py": "SCALE = 1.0",
    "unrelated.py": "SCALE = 1.0",
}
MINE = {"class_path": "mine.Mine"}
SETTINGS = {"model": {"config": {}, "schedule": MINE}, "trainer": {}}


@pytest.fixture(autouse=True)
def users_files(isolated, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("kit").mkdir()
    for name, text in FILES.items():
        Path(name).write_text(text)
    yield
    for name in ("mine", "kit", "kit.helper", "kit.deep"):
        sys.modules.pop(name, None)


def edit(file, old, new):
    Path(file).write_text(Path(file).read_text().replace(old, new))


@pytest.mark.parametrize(
    ("file", "old", "new", "counts"),
    [
        ("mine.py", "floor() *", "floor() +", True),
        ("mine.py", "Other: pass", "Other: x = 1", True),
        ("kit/__init__.py", "1", "2", True),
        ("kit/deep.py", "0.5", "0.4", True),
        ("later.py", "1.0", "2.0", True),
        ("unrelated.py", "1.0", "2.0", False),
        ("mine.py", "class Other", "# A comment.\n\nclass  Other", False),
    ],
)
def test_a_class_counts_by_its_whole_file_and_the_local_files_that_it_imports(
    file, old, new, counts
):
    before = code_hashes(SETTINGS)
    edit(file, old, new)
    assert (code_hashes(SETTINGS) != before) is counts


def test_only_settings_with_a_class_of_the_users_have_a_hash():
    ours = {"class_path": "lilm_lightning.optim.Cosine"}
    config = {"layer_types": ["conv"], "feed_forward": "mine.Other"}
    model = {"config": config, "optimizer": {"class_path": "torch.optim.SGD"}, "schedule": ours}
    stages = {"a": {"model.schedule": ours}, "b": {"model.objective": MINE}}
    hashes = code_hashes({"model": model, "stages": stages})
    assert set(hashes) == {"model.config.feed_forward", "stages.b.model.objective"}


def test_a_stored_hash_of_the_older_kind_holds_until_the_class_is_edited():
    stored = RunFacts(code={"model.schedule": "7c474c7e0cbdc1388c07db4d58eb8374"})
    assert code_hashes(SETTINGS, [stored]) == stored.code != code_hashes(SETTINGS)
    edit("kit/deep.py", "0.5", "0.4")
    assert code_hashes(SETTINGS, [stored]) == code_hashes(SETTINGS) != stored.code


def new_run():
    return RunFolder.create(Path("runs"), RunInfo("mine"), SETTINGS)


def test_a_run_is_own_only_with_the_id_and_the_settings_that_were_marked():
    run, other, facts = new_run(), new_run(), RunFacts()
    trust.mark_as_own(run.info().id, SETTINGS)
    assert trust.is_own(run, SETTINGS, facts)
    assert not trust.is_own(other, SETTINGS, facts) and not trust.is_own(None, SETTINGS, facts)
    assert not trust.is_own(run, SETTINGS | {"trainer": {"plugins": "marker.Note"}}, facts)


def test_a_signed_run_is_own_only_where_its_key_is(monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(Path("home").resolve()))
    code = hmac.new(b"key", json.dumps(SETTINGS, sort_keys=True).encode(), "sha256").hexdigest()
    run, facts = new_run(), RunFacts(owner={"signature": f"{digest(b'key'.hex())}:{code[:32]}"})
    assert not trust.is_own(run, SETTINGS, facts)
    (platformdirs.user_state_path("lilm", ensure_exists=True) / "signing-key").write_bytes(b"key")
    assert trust.is_own(run, SETTINGS, facts)


@pytest.mark.parametrize(
    "saved",
    [
        {"model": {"objective": MINE}},
        {"model": {}, "stages": {"late": {"steps": 1, "model.objective": MINE}}},
    ],
    ids=["run", "stage"],
)
def test_someone_elses_objective_is_kept_only_when_it_is_named(saved):
    with pytest.raises(UserError, match=r"model\.objective is mine\.Mine"):
        to_train(saved, {}, is_own=False)
    assert "mine.Mine" in str(to_train(saved, {}, is_own=False, named=["mine.Mine"])[0])
    assert "mine" not in sys.modules


def test_someone_elses_callbacks_are_kept_only_when_they_are_named():
    saved = {"model": {}, "trainer": {"callbacks": [MINE]}}
    settings, notes = to_train(saved, {}, is_own=False)
    assert "callbacks" not in settings["trainer"] and "mine.Mine" in notes[0]
    settings, notes = to_train(saved, {}, is_own=False, named=["mine.Mine"])
    assert settings["trainer"]["callbacks"][0]["class_path"] == "mine.Mine" and not notes


@pytest.mark.parametrize("lr", ["mine.Other", '"mine\\x2eOther"', [MINE]], ids=str)
def test_an_argument_that_the_parser_could_import_is_not_taken_from_someone_else(lr):
    optimizer = {"class_path": "torch.optim.SGD", "init_args": {"lr": lr}}
    in_stage = {"model": {}, "stages": {"late": {"steps": 1, "model.optimizer.lr": lr}}}
    for saved in ({"model": {"optimizer": optimizer}}, in_stage):
        with pytest.raises(UserError, match=r"model\.optimizer\.lr .*a class"):
            to_train(saved, {}, is_own=False)
    given = {"model.optimizer.lr": 0.1}
    assert "mine" not in str(to_train({"model": {"optimizer": optimizer}}, given, is_own=False))
