"""Small models to generate from, evaluate and export."""

from dataclasses import asdict, replace
from pathlib import Path

import torch

from lilm_lightning.checkpoints.averaging import Average
from lilm_lightning.checkpoints.checkpoint import Checkpoint
from lilm_lightning.data.tokens.tokenizer import ByteTokenizer
from lilm_lightning.model import LilmModel
from lilm_lightning.release import TrainedModel
from tests import golden

# The shared run has learned this by heart.
DOCUMENT = "naïve ☕ 日本語 🙂."


def untrained(tokenizer=None, **options):
    tokenizer = tokenizer or ByteTokenizer()
    sizes = {"vocab_size": tokenizer.vocab_size + 50, "max_seq_len": 32}
    config = replace(golden.CONFIG, **sizes | options)
    torch.manual_seed(0)
    model = LilmModel(config).eval()
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    checkpoint = Checkpoint(Path("none.ckpt"), 0, asdict(config), config.max_seq_len, 1)
    return TrainedModel(model, tokenizer, Average(checkpoint, (0,)))
