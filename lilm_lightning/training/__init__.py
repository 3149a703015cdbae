"""The LightningModule, and what surrounds it in a run."""

import warnings

from lilm_lightning.training.module import LilmModule
from lilm_lightning.training.strategies import FSDP2Strategy

# Lightning 2.6 uses this deprecated torch class for every loader, whatever we give it.
warnings.filterwarnings("ignore", message=r"`isinstance\(treespec, LeafSpec\)` is deprecated")

__all__ = ["FSDP2Strategy", "LilmModule"]
