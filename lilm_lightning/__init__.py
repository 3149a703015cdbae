"""Pretrain small hybrid language models from one YAML file."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from lilm_lightning.lazy import lazy_names

if TYPE_CHECKING:
    from lilm_lightning.data import LilmDataModule
    from lilm_lightning.model import LilmConfig, LilmModel
    from lilm_lightning.training import LilmModule

__all__ = ["LilmConfig", "LilmDataModule", "LilmModel", "LilmModule"]

# torch reads these as it starts.
# Without the scheduler's counts, threads.py cannot tell when spinning would starve other threads.
if not Path("/proc/self/schedstat").exists() and "OMP_WAIT_POLICY" not in os.environ:
    os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
    os.environ.setdefault("GOMP_SPINCOUNT", "500")
# Huge pages for large tensors, over which a CPU's step makes many passes.
if Path("/sys/kernel/mm/transparent_hugepage").exists():
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

_HOMES = {
    "LilmConfig": "model",
    "LilmModel": "model",
    "LilmDataModule": "data",
    "LilmModule": "training",
}
# So that `lightning --help` does not wait for torch.
__getattr__ = lazy_names(__name__, _HOMES)
