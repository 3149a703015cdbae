import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
import torch

from lilm_lightning.cli.main import main
from lilm_lightning.errors import warn_once
from tests import processes

# Tests run side by side, and many start processes of their own.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
# Most tests expect the CPU's exact numbers, and commands would take a GPU if they saw one.
if not os.environ.get("LILM_TEST_CUDA"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it as it is imported.
# transformers imports an export's code from one folder for as long as the process lives.
_exported_code = tempfile.TemporaryDirectory()
os.environ["HF_MODULES_CACHE"] = _exported_code.name


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test has its own working folder, token cache, tracking store and seed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LILM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / ".state"))
    for name in list(os.environ):
        if name.startswith(("MLFLOW_", "SLURM_", "PL_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "0")  # No pause between retries.
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_JITTER", "0")
    monkeypatch.setenv("COLUMNS", "80")  # Or what is printed depends on how pytest was started.
    monkeypatch.setenv("PYTHONPATH", str(processes.REPOSITORY))
    # Finding a user's class adds the working folder, and processes inherit this list.
    monkeypatch.setattr(sys, "path", list(sys.path))
    warn_once.cache_clear()  # Tests share relative paths.
    environment, modules = dict(os.environ), set(sys.modules)
    yield
    for name in sys.modules.keys() - modules:  # The next test may have a file of the same name.
        if str(getattr(sys.modules[name], "__dict__", {}).get("__file__")).startswith(
            f"{tmp_path}/"
        ):
            del sys.modules[name]
    processes.end_leftovers()
    os.environ.clear()
    os.environ.update(environment)


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    from lilm_lightning.runs.mlflow.client import create_schema_once

    path = tmp_path_factory.mktemp("mlflow") / "mlflow.db"
    create_schema_once(path)
    return path


@pytest.fixture
def store(empty_database):
    """mlflow.db in the working folder, without the seconds that its schema takes to build."""
    shutil.copy(empty_database, "mlflow.db")


@pytest.fixture
def command(capfd, monkeypatch, isolated):
    """Runs a command in this process, and gives its `out` and `err`."""
    # MLflow keeps one connection for each URI, and the default URI is relative.
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{Path('mlflow.db').resolve()}")

    def call(*arguments, code=0):
        capfd.readouterr()
        returned = main(list(map(str, arguments)))
        printed = capfd.readouterr()
        assert returned == code, printed.err
        assert "Traceback" not in printed.err
        return printed

    return call
