"""Old names, until their callers use `Checkpoint`."""

from pathlib import Path
from typing import Any

from lilm_lightning.checkpoints.checkpoint import IMPORTED_TAG, RUNS, Checkpoint
from lilm_lightning.checkpoints.checkpoint_file import ReplacingWeights
from lilm_lightning.checkpoints.compatibility import config_defaults as learnt_with
from lilm_lightning.checkpoints.compatibility import (
    require_same_architecture,
    require_same_tokenizer,
)

__all__ = ["ReplacingWeights", "learnt_with", "require_same_architecture", "require_same_tokenizer"]


class Weights:
    def __init__(self, path: Path, saved: Checkpoint) -> None:
        self.saved, self.for_model = saved, saved.weights_for
        self.checkpoint = saved if saved.kind in ("run", "imported") else None

    @classmethod
    def find(cls, name: str | Path, root: Path = RUNS) -> "Weights":
        return cls(Path(), Checkpoint.find(name, root, for_init=True))

    @classmethod
    def of_imported(cls, model: Any) -> "Weights":
        return cls(Path(), Checkpoint._of_imported(model))

    def __getattr__(self, name: str) -> Any:
        if name == "saved":
            raise AttributeError(name)
        return getattr(self.saved, name)

    def __str__(self) -> str:
        return str(self.saved)

    def config(self) -> Any:
        return self.saved.config

    def rows(self) -> int:
        return self.saved.vocab_size

    def history(self) -> Any:
        return self.saved.history

    def descent(self) -> dict[str, str]:
        return {IMPORTED_TAG: kind} if (kind := self.saved.imported_type) else {}

    def tokenizer_setting(self) -> str | None:
        return self.saved.tokenizer_setting
