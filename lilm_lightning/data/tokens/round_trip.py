"""Moved to `Tokenizer.round_trips`."""

from lilm_lightning.data.tokens.tokenizer import Tokenizer

gives_back = Tokenizer.round_trips
