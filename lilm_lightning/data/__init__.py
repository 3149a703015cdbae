"""Turn files into batches of tokens, in three steps.

- `read` finds a source's files, and reads their rows.
- `tokens` tokenizes them once, into the token cache.
- `batches` holds out validation text, and computes each step's batch.
"""

from typing import TYPE_CHECKING

from lilm_lightning.lazy import lazy_names

if TYPE_CHECKING:
    from lilm_lightning.data.batches.datamodule import LilmDataModule, SourceSummary
    from lilm_lightning.data.batches.history import History
    from lilm_lightning.data.batches.loaders import IGNORE_INDEX, Batch
    from lilm_lightning.data.read.source import Source
    from lilm_lightning.data.tokens.tokenizer import Tokenizer

__all__ = [
    "IGNORE_INDEX",
    "Batch",
    "History",
    "LilmDataModule",
    "Source",
    "SourceSummary",
    "Tokenizer",
]

__getattr__ = lazy_names(
    __name__,
    {
        "IGNORE_INDEX": "batches.loaders",
        "Batch": "batches.loaders",
        "History": "batches.history",
        "LilmDataModule": "batches.datamodule",
        "Source": "read.source",
        "SourceSummary": "batches.datamodule",
        "Tokenizer": "tokens.tokenizer",
    },
)
