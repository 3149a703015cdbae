"""Moved to `preparation.prepare_corpus`."""

from lilm_lightning.data.tokens.preparation import prepare_corpus

prepare_as_before = prepare_corpus
