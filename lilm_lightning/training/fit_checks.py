"""Whether a model suits its data, in every stage."""

from dataclasses import replace

import torch

from lilm_lightning.data import LilmDataModule
from lilm_lightning.errors import UserError
from lilm_lightning.model import LilmConfig, LilmModel


def require_fit(config: LilmConfig, data: LilmDataModule) -> None:
    if (needed := data.tokenizer.vocab_size) > config.vocab_size:
        raise UserError(
            f"model.config.vocab_size is {config.vocab_size}, but the tokenizer has "
            f"{needed} entries.\nSet vocab_size to {needed}, or leave it out of the YAML."
        )
    for stage in data.timeline.stages:
        # Validation keeps to the first stage's length.
        length = max(stage.seq_len, data.seq_len)
        if length > (limit := replace(config, **stage.model).max_seq_len):
            raise UserError(
                f"{stage.key('data.seq_len')} is {length}, but model.config.max_seq_len is "
                f"{limit}.\nLower the first or raise the second."
            )
    if not data.timeline.ends:
        return
    with torch.device("meta"):
        model = LilmModel(config)
    for stage in data.timeline.stages:
        try:
            model.reconfigure(replace(config, **stage.model))
        except ValueError as error:
            raise UserError(f"{stage.key('model.config')}: {error}") from error
