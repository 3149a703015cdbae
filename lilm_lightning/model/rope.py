"""Rotary position embedding."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .config import LilmConfig


class Rotation(NamedTuple):
    """The angle of each position and channel pair, as two float32 tables of (T, 1, head_dim / 2).

    The tables are made for each forward pass. That costs next to nothing, and unlike a buffer
    they cannot be rounded by a dtype cast or left empty by the meta device.
    """

    cos: Tensor
    sin: Tensor


def rotation_at(positions: Tensor, config: LilmConfig) -> Rotation:
    frequencies = unscaled_frequencies(config, positions.device)
    if config.rope_factor != 1:
        frequencies = frequencies * llama3_scales(frequencies, config)
    angles = positions.float()[..., None, None] * frequencies
    return Rotation(angles.cos(), angles.sin())


def unscaled_frequencies(config: LilmConfig, device: torch.device | None = None) -> Tensor:
    """The angle by which each pair of channels turns from one token to the next."""
    pairs = torch.arange(0, config.head_dim, 2, device=device, dtype=torch.float32)
    return (config.rope_theta ** (pairs / config.head_dim)).reciprocal()


def llama3_scales(frequencies: Tensor, config: LilmConfig) -> Tensor:
    """Each frequency's multiplier: 1 if it is high, 1 / rope_factor if low, and a ramp between."""
    turns = frequencies * config.rope_original_len / (2 * math.pi)
    low, high = config.rope_low_freq_factor, config.rope_high_freq_factor
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return kept + (1 - kept) / config.rope_factor


def rotate(heads: Tensor, rotation: Rotation) -> Tensor:
    """Turn each pair of adjacent channels of (B, T, heads, head_dim) by its angle."""
    even, odd = heads.unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin = rotation
    turned = torch.stack((even * cos - odd * sin, even * sin + odd * cos), dim=-1)
    return turned.flatten(-2).type_as(heads)
