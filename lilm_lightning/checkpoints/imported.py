"""Old names, until their callers take them from `checkpoint`."""

from lilm_lightning.checkpoints.hub.model import IMPORTED_TAG, ImportedModel

__all__ = ["IMPORTED_TAG", "ImportedModel"]
