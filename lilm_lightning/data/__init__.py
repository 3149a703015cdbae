"""Sources, tokenizers, the token store, the window order and the DataModule."""

from lilm_lightning.data.batches.datamodule import LilmDataModule
from lilm_lightning.data.batches.history import History
from lilm_lightning.data.batches.loaders import IGNORE_INDEX, Batch
from lilm_lightning.data.batches.source_summary import SourceSummary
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
