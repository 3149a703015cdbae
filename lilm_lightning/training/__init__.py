"""The LightningModule, and what surrounds it in a run."""

import warnings

from lilm_lightning.training.module import LilmModule
from lilm_lightning.training.strategies import FSDP2Strategy

# Lightning 2.6 uses this deprecated torch class for every loader, whatever we give it.
warnings.filterwarnings("ignore", message=r"`isinstance\(treespec, LeafSpec\)` is deprecated")
# It takes the whole run for an epoch, but the first and the last step always log.
warnings.filterwarnings("ignore", message="The number of training batches .* is smaller than")

__all__ = ["FSDP2Strategy", "LilmModule"]
