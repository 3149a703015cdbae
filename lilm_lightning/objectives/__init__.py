"""What a step minimises: the `model.objective` slot, the parts to build one from, and ours."""

from typing import TYPE_CHECKING

from lilm_lightning.lazy import lazy_names
from lilm_lightning.objectives.frozen import Frozen
from lilm_lightning.objectives.objective import (
    NextToken,
    Objective,
    cross_entropy,
    token_log_probs,
)

if TYPE_CHECKING:
    from lilm_lightning.objectives.distill import Distill
    from lilm_lightning.objectives.dpo import DPO
    from lilm_lightning.objectives.grpo import GRPO

__all__ = [
    "DPO",
    "GRPO",
    "Distill",
    "Frozen",
    "NextToken",
    "Objective",
    "cross_entropy",
    "token_log_probs",
]

__getattr__ = lazy_names(__name__, {"DPO": "dpo", "Distill": "distill", "GRPO": "grpo"})
