"""Old names, until their callers take them from `checkpoint`."""

from pathlib import Path

from lilm_lightning.checkpoints.checkpoint import IMPORTED_TAG
from lilm_lightning.checkpoints.hub import model
from lilm_lightning.runs.run_folder import RunFolder

__all__ = ["IMPORTED_TAG", "ImportedModel"]


class ImportedModel(model.ImportedModel):
    @classmethod
    def find(cls, name: str, root: Path) -> "ImportedModel | None":
        if Path(name).name == name and (name == "last" or RunFolder.find(root / name)):
            return None
        return cls.open(name, root)
