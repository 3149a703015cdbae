"""Optimizers and learning-rate schedules."""

from lilm_lightning.optim.adamw import AdamW
from lilm_lightning.optim.groups import ParameterGroups, parameter_groups
from lilm_lightning.optim.muon import Muon
from lilm_lightning.optim.scaled_muon import ScaledMuon
from lilm_lightning.optim.schedules import Cosine, Schedule, WarmupStableDecay

__all__ = [
    "AdamW",
    "Cosine",
    "Muon",
    "ParameterGroups",
    "ScaledMuon",
    "Schedule",
    "WarmupStableDecay",
    "parameter_groups",
]
