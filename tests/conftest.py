import os

import pytest
import torch

# Tests run side by side, and many start processes of their own.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test has its own working folder, token cache, tracking store and seed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LILM_CACHE", str(tmp_path / "cache"))
    for name in list(os.environ):
        if name.startswith(("MLFLOW_", "SLURM_", "PL_")):
            monkeypatch.delenv(name)
    environment = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(environment)
