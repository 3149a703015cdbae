"""`size` and `tokens_per_parameter`, which stand for a model's shape and a run's length.

A record has what they came to, so a run is the same experiment however it was spelt.
"""

import math
import sys
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

from lilm_lightning.config.settings import limit
from lilm_lightning.errors import UserError

SIZE, TOKENS = "size", "tokens_per_parameter"
SHAPE = ("n_layer", "n_embd", "n_conv_layers", "n_head", "kv_heads", "intermediate_size")

_WIDTH_PER_LAYER = _HEAD_WIDTH = 64
_HEADS_PER_KV_HEAD = 4
# The block of llama.cpp's quantised types, and a multiple of what tensor cores want.
_FEED_FORWARD_MULTIPLE = 32


def shape(size: int, given: Mapping[str, Any]) -> dict[str, int]:
    """Give `SHAPE` the reference's proportions. What is given stays, and the rest follows it."""
    _require_in_range(SIZE, size, like="model.config.n_layer")
    found = {key: given[key] for key in SHAPE if given.get(key) is not None}
    for key in found.keys() - {"n_conv_layers"}:
        _require_in_range(f"model.config.{key}", found[key], like=f"model.config.{key}")
    layers = found.setdefault("n_layer", size)
    width = found.setdefault("n_embd", _WIDTH_PER_LAYER * size)
    found.setdefault("n_conv_layers", layers * 5 // 8)
    # RoPE needs heads of an even width.
    counts = range(width // max(given.get("head_width") or _HEAD_WIDTH, 1), 0, -1)
    heads = found.setdefault("n_head", next((n for n in counts if width % (2 * n) == 0), 1))
    groups = range(math.ceil(heads / _HEADS_PER_KV_HEAD), 0, -1)
    found.setdefault("kv_heads", next(n for n in groups if heads % n == 0))
    blocks = math.ceil(8 * width / (3 * _FEED_FORWARD_MULTIPLE))
    found.setdefault("intermediate_size", blocks * _FEED_FORWARD_MULTIPLE)
    return found


def _require_in_range(name: str, value: int, *, like: str) -> None:
    """Refuse a value below 1, or above the limit of the key `like`."""
    most = limit(like) or sys.maxsize
    if not 1 <= value <= most:
        raise UserError(f"{name} is {value:,}.\nIt must be from 1 to {most:,}.")


def steps_for(tokens: Fraction, stages: Sequence[tuple[str, int, int]]) -> list[int]:
    """Share `tokens` among stages, each given as its name, its steps and its tokens per step."""
    scale = tokens / sum(steps * per_step for _, steps, per_step in stages)
    lengths, owed = [], Fraction(0)
    for name, steps, per_step in stages:
        owed += scale * steps * per_step
        if (length := nearest_steps(owed, per_step)) < 1:
            part = f"one step of the stage {name}" if name else "one step"
            raise UserError(
                f"{TOKENS} comes to {round(tokens):,} tokens, too few for {part} of {per_step:,}.\n"
                "Raise it, or lower data.batch_size."
            )
        lengths.append(length)
        owed -= length * per_step
    _require_in_range(f"The length by {TOKENS}", sum(lengths), like="trainer.max_steps")
    return lengths


def nearest_steps(tokens: Fraction, per_step: int) -> int:
    """Round tokens to steps. Halves go up, so that a resumed run comes to the same end."""
    return math.floor(tokens / per_step + Fraction(1, 2))
