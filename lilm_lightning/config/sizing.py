"""`size` and `tokens_per_parameter`, which stand for a model's shape and a run's length.

A record has what they came to, so a run is the same experiment however it was spelt.
"""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

from lilm_lightning.config.limits import LIMITS
from lilm_lightning.errors import UserError

Settings = dict[str, Any]

SIZE, TOKENS = "size", "tokens_per_parameter"
SHAPE = ("n_layer", "n_embd", "n_conv_layers", "n_head", "kv_heads", "intermediate_size")
LENGTHS = ("max_steps", "max_epochs")

_WIDTH_PER_LAYER = _HEAD_WIDTH = 64
_HEADS_PER_KV_HEAD = 4
# The block of llama.cpp's quantised types, and a multiple of what tensor cores want.
_FEED_FORWARD_MULTIPLE = 32


def shape(size: int, given: Mapping[str, Any]) -> dict[str, int]:
    """The reference's proportions. What is given stays, and the rest follows from it."""
    if (most := LIMITS["model.config.n_layer"]) < size or size < 1:
        raise UserError(f"size is {size:,}.\nGive a number of layers from 1 to {most:,}.")
    found = {key: given[key] for key in SHAPE if given.get(key) is not None}
    for key, value in found.items():
        if key != "n_conv_layers" and not 1 <= value <= LIMITS.get(f"model.config.{key}", value):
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


def displace(merged: Settings, given: Mapping[str, Any]) -> None:
    """Take out of `merged` what a later layer says in other words. `given` is that layer, flat."""
    config = merged.get("model", {}).get("config", {})
    own_config = {
        key: given[f"model.config.{key}"] for key in SHAPE if f"model.config.{key}" in given
    }
    own_length = length_key({key: given.get(f"trainer.{key}") for key in LENGTHS})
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


def make_way(below: Settings, layer: Settings) -> None:
    """Take out of `below` what `layer` says in other words. Both are nested."""
    config, own = (side.get("model", {}).get("config", {}) for side in (below, layer))
    trainer = layer.get("trainer", {})
    refuse_contradiction(layer.get(SIZE), own, layer.get(TOKENS), trainer)
    if layer.get(SIZE) is not None:
        # Keys beside an earlier size are exceptions to it, and hold at the new size too.
        if below.get(SIZE) is None or _is_whole(config):
            for key in SHAPE:
                config.pop(key, None)
    elif SIZE not in layer and below.get(SIZE) is not None and _is_whole(config | own):
        below[SIZE] = (config | own)["n_layer"]
    if layer.get(TOKENS) is not None:
        for key in LENGTHS:
            below.get("trainer", {}).pop(key, None)
    elif length_key(trainer):
        below.pop(TOKENS, None)


def refuse_contradiction(
    size: Any, config: Mapping[str, Any], tokens: Any, trainer: Mapping[str, Any]
) -> None:
    """Of what is said in one file, or in flags, neither comes later."""
    if size is not None and _is_whole(config) and str(config["n_layer"]) != str(size):
        raise UserError(
            f"size is {size}, but model.config.n_layer and n_embd beside it leave it nothing to "
            "decide.\nRemove them, or size."
        )
    if tokens is not None and (key := length_key(trainer)):
        raise UserError(f"{TOKENS} and trainer.{key} both set the run's length.\nDrop one.")


def _is_whole(config: Mapping[str, Any]) -> bool:
    return None not in (config.get("n_layer"), config.get("n_embd"))


def length_key(trainer: Mapping[str, Any]) -> str | None:
    """The one that sets a length, if any."""
    return next((key for key in LENGTHS if str(trainer.get(key)) not in ("None", "-1")), None)


def check_tokens(tokens_per_parameter: float) -> None:
    if not 0 < tokens_per_parameter < math.inf:
        raise UserError(f"{TOKENS} is {tokens_per_parameter:g}.\nGive a number above 0, as in 20.")


def steps_for(tokens: Fraction, stages: Sequence[tuple[str, int, int]]) -> list[int]:
    """Each stage has a name, steps and tokens per step. It keeps its share of the tokens."""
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
    if sum(lengths) > (most := LIMITS["trainer.max_steps"]):
        raise UserError(f"{TOKENS} comes to over {most:,} steps.\nGive a smaller number.")
    return lengths


def nearest_steps(tokens: Fraction, per_step: int) -> int:
    """Halves go up, so that what is left of a run comes to the same end at any step."""
    return math.floor(tokens / per_step + Fraction(1, 2))
