"""`size` and `tokens_per_parameter`, which stand for a model's shape and a run's length.

A record has what they came to, so a run is the same experiment however it was spelt.
"""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

from lilm_lightning.config import roles
from lilm_lightning.errors import UserError

SIZE, TOKENS = "size", "tokens_per_parameter"
SHAPE = ("n_layer", "n_embd", "n_conv_layers", "n_head", "kv_heads", "intermediate_size")
LENGTHS = ("max_steps", "max_epochs")

_WIDTH_PER_LAYER = _HEAD_WIDTH = 64
_HEADS_PER_KV_HEAD = 4
# The block of llama.cpp's quantised types, and a multiple of what tensor cores want.
_FEED_FORWARD_MULTIPLE = 32


def shape(size: int, given: Mapping[str, Any]) -> dict[str, int]:
    """Give `SHAPE` the reference's proportions. What is given stays, and the rest follows it."""
    if not _is_in_range("model.config.n_layer", size):
        most = roles.limit("model.config.n_layer")
        raise UserError(f"size is {size:,}.\nGive a number of layers from 1 to {most:,}.")
    found = {key: given[key] for key in SHAPE if given.get(key) is not None}
    for key, value in found.items():
        if key != "n_conv_layers" and not _is_in_range(f"model.config.{key}", value):
            return dict.fromkeys(SHAPE, 1) | found  # The check of that key will name it.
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


def displace(merged: dict[str, Any], given: Mapping[str, Any]) -> None:
    """Take out of `merged` what a later layer says in other words. `given` is that layer, flat."""
    config = merged.get("model", {}).get("config", {})
    own_config = {
        key: given[f"model.config.{key}"] for key in SHAPE if f"model.config.{key}" in given
    }
    own_length = _length_key(given)
    if (size := given.get(SIZE)) is not None:
        if _is_whole(own_config) and str(own_config["n_layer"]) != str(size):
            raise UserError(
                f"size is {size}, but model.config.n_layer and n_embd beside it leave it nothing "
                "to decide.\nRemove them, or size."
            )
        # Keys beside an earlier size are exceptions to it, and hold at the new size too.
        if merged.get(SIZE) is None or _is_whole(config):
            for key in SHAPE:
                config.pop(key, None)
    elif SIZE not in given and merged.get(SIZE) is not None and _is_whole(config | own_config):
        merged[SIZE] = (config | own_config)["n_layer"]
    if given.get(TOKENS) is not None:
        if own_length:
            raise UserError(
                f"{TOKENS} and trainer.{own_length} both set the run's length.\nDrop one."
            )
        for key in LENGTHS:
            merged.get("trainer", {}).pop(key, None)
    elif own_length:
        merged.pop(TOKENS, None)


def _is_in_range(key: str, value: int) -> bool:
    return 1 <= value <= (roles.limit(key) or value)


def _is_whole(config: Mapping[str, Any]) -> bool:
    """Say whether a config spells out the depth and the width, which leaves a size no part."""
    return None not in (config.get("n_layer"), config.get("n_embd"))


def _length_key(given: Mapping[str, Any]) -> str | None:
    """Name the Trainer's key by which a flat layer sets the run's length, if it does."""
    for key in LENGTHS:
        if str(given.get(f"trainer.{key}")) not in ("None", "-1"):
            return key
    return None


def check_tokens(tokens_per_parameter: float) -> None:
    if not 0 < tokens_per_parameter < math.inf:
        raise UserError(f"{TOKENS} is {tokens_per_parameter:g}.\nGive a number above 0, as in 20.")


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
    if not _is_in_range("trainer.max_steps", sum(lengths)):
        most = roles.limit("trainer.max_steps")
        raise UserError(f"{TOKENS} comes to over {most:,} steps.\nGive a smaller number.")
    return lengths


def nearest_steps(tokens: Fraction, per_step: int) -> int:
    """Round tokens to steps. Halves go up, so that a resumed run comes to the same end."""
    return math.floor(tokens / per_step + Fraction(1, 2))
