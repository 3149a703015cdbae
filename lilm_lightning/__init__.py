"""Pretrain small hybrid language models from one YAML file."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lilm_lightning.data import LilmDataModule
    from lilm_lightning.model import LilmConfig, LilmModel
    from lilm_lightning.training import LilmModule

__all__ = ["LilmConfig", "LilmDataModule", "LilmModel", "LilmModule"]

# OpenMP reads these as torch is imported. Threads that spin for long starve the one that they wait
# for when another process wants a core. Waking them for each small operation is slow too.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
    os.environ.setdefault("GOMP_SPINCOUNT", "500")

_HOMES = {
    "LilmConfig": "model",
    "LilmModel": "model",
    "LilmDataModule": "data",
    "LilmModule": "training",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `lightning --help` does not wait for torch.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
