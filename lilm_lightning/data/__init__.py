"""Sources, tokenizers, the token store, the window order and the DataModule."""

from lilm_lightning.data.datamodule import LilmDataModule
from lilm_lightning.data.loaders import IGNORE_INDEX, Batch
from lilm_lightning.data.source import Source
from lilm_lightning.data.splits import SourceSummary
from lilm_lightning.data.tokenizer import Tokenizer

__all__ = ["IGNORE_INDEX", "Batch", "LilmDataModule", "Source", "SourceSummary", "Tokenizer"]
