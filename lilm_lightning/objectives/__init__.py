"""What a step minimises: the `model.objective` slot, and the losses to build one from."""

from lilm_lightning.objectives.objective import (
    NextToken,
    Objective,
    cross_entropy,
    token_log_probs,
)

__all__ = ["NextToken", "Objective", "cross_entropy", "token_log_probs"]
