"""Settings that no machine can meet. They are refused before any work."""

import os
import re
from typing import Any

from lilm_lightning.config.flat_settings import flatten
from lilm_lightning.config.yaml_file import local_path
from lilm_lightning.errors import UserError

LIMITS = {
    "model.config.n_layer": 2**10,
    "model.config.n_embd": 2**17,
    "model.config.n_head": 2**12,
    "model.config.head_width": 2**17,
    "model.config.intermediate_size": 2**20,
    "model.config.kernel_size": 2**12,
    "model.config.vocab_size": 2**24,
    "model.config.bigram_rows": 2**26,
    "model.config.match_length": 64,
    "model.config.max_seq_len": 2**24,  # Beyond it, float32 cannot tell positions apart.
    "data.seq_len": 2**24,
    "data.batch_size": 2**20,
    "sample_tokens": 2**24,
    "steps": 10**12,
    "trainer.max_steps": 10**12,
    "trainer.max_epochs": 10**9,
    "trainer.devices": 2**10,
    "trainer.num_nodes": 2**16,
}


def refuse_beyond(settings: dict[str, Any]) -> None:
    """The stated limits. They hold for `plan` too, and for the settings of every stage."""
    for key, value in flatten(settings).items():
        if key.endswith("data.tokenizer") and (size := re.fullmatch(r"bpe: ?(\d+)", str(value))):
            _require_at_most(f"The size in {key}", int(size[1]), LIMITS["model.config.vocab_size"])
        for name, most in LIMITS.items():
            if f".{key}".endswith(f".{name}") and str(value).isdecimal():
                _require_at_most(key, int(value), most)
    local_path("trainer.default_root_dir", str(settings["trainer"]["default_root_dir"]))
    local_path("LILM_CACHE", os.environ.get("LILM_CACHE", ""))


def _require_at_most(key: str, value: int, most: int) -> None:
    if value > most:
        raise UserError(f"{key} is {value:,}, and the limit is {most:,}.\nGive a smaller number.")
