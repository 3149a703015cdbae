"""Which formats a model will export to, known before it is trained."""

from typing import get_args

from lilm_lightning.checkpoints.stock.architecture import (
    TITLES,
    Format,
    Inexact,
    choose_architecture,
    cuda_warning,
)
from lilm_lightning.checkpoints.stock.gguf_vocabulary import normalizer_warning, vocabulary
from lilm_lightning.checkpoints.stock.transformers_form import require_same_splitting
from lilm_lightning.data import Tokenizer
from lilm_lightning.model import LilmConfig


def export_outlook(config: LilmConfig, tokenizer: Tokenizer | None) -> dict[str, str]:
    """Give each format's `yes` or `no`, with a few words. The tokenizer may not be known yet."""
    outlook = {"lilm": "yes"}
    for format in get_args(Format):
        try:
            architecture = choose_architecture(config, format)
            outlook[format] = f"yes, as {TITLES[architecture]}"
            if format == "transformers" and tokenizer:
                require_same_splitting(architecture, tokenizer)
            if format == "gguf" and (warning := cuda_warning(config)):
                outlook[format] += f" ({warning})"
            if format == "gguf" and tokenizer:
                vocabulary(tokenizer)
                if warning := normalizer_warning(tokenizer):
                    outlook[format] += f" ({warning})"
            if not tokenizer and (format == "gguf" or architecture == "qwen2"):
                outlook[format] += ", if the tokenizer allows; --prepare checks it"
        except Inexact as refusal:
            outlook[format] = f"no, because of {refusal.obstacle}: {refusal.why}"
    return outlook
