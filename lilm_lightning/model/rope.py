"""Rotary position embedding."""

from typing import NamedTuple

import torch
from torch import Tensor


class Rotation(NamedTuple):
    """The angle of each position and channel pair, as two float32 tables of (T, 1, head_dim / 2).

    The tables are made for each forward pass. That costs next to nothing, and unlike a buffer
    they cannot be rounded by a dtype cast or left empty by the meta device.
    """

    cos: Tensor
    sin: Tensor


def rotation_at(positions: Tensor, head_dim: int, theta: float) -> Rotation:
    pairs = torch.arange(0, head_dim, 2, device=positions.device, dtype=torch.float32)
    angles = positions.float()[..., None, None] * (theta ** (pairs / head_dim)).reciprocal()
    return Rotation(angles.cos(), angles.sin())


def rotate(heads: Tensor, rotation: Rotation) -> Tensor:
    """Turn each pair of adjacent channels of (B, T, heads, head_dim) by its angle."""
    even, odd = heads.unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin = rotation
    turned = torch.stack((even * cos - odd * sin, even * sin + odd * cos), dim=-1)
    return turned.flatten(-2).type_as(heads)
