"""Direct preference optimisation (Rafailov et al., 2023)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from lilm_lightning.data import IGNORE_INDEX, Batch
from lilm_lightning.model import LilmModel
from lilm_lightning.objectives.frozen import Frozen
from lilm_lightning.objectives.objective import Objective
from lilm_lightning.objectives.shared_prompts import answer_log_probs


class DPO(Objective):
    """Makes each chosen answer likelier than its rejected one, relative to the reference.

    The reference is the model as the stage begins. The loss is a mean over pairs.

    Args:
        beta: How strongly the model is held to the reference.
        normalize_length: Take each answer's mean over its tokens, and not the sum. It needs a
            larger beta, such as 5.
    """

    reads = "pairs"
    ranked_by = "val/pair_accuracy"
    is_cross_entropy = uses_dropout = False

    def __init__(self, beta: float = 0.1, normalize_length: bool = False) -> None:
        if not 0 < beta < math.inf:
            raise ValueError(f"beta is {beta}, but must be above 0.")
        self.beta, self.normalize_length = beta, normalize_length
        self.reference = Frozen()

    def count(self, batch: Batch) -> Tensor:
        last_sides = batch["documents"].where(batch["targets"] != IGNORE_INDEX, 0).amax(1)
        return ((last_sides + 1) // 2).sum()

    def loss(self, model: LilmModel, batch: Batch) -> dict[str, Tensor]:
        return {"loss": self._losses(model, batch).sum()}

    def validate(self, model: LilmModel, batch: Batch) -> None:
        self.context.log("pair_loss", self._losses(model, batch))

    def _losses(self, model: LilmModel, batch: Batch) -> Tensor:
        reference = answer_log_probs(self.reference.model, batch)
        policy = answer_log_probs(model, batch)
        log_ratios, lengths = _by_answer(policy - reference, batch)
        if self.normalize_length:
            log_ratios = log_ratios / lengths
        chosen, rejected = (self.beta * log_ratios).view(-1, 2).unbind(1)
        self.context.log("chosen_reward", chosen)
        self.context.log("rejected_reward", rejected)
        self.context.log("margin", chosen - rejected)
        self.context.log("pair_accuracy", chosen > rejected)
        return -F.logsigmoid(chosen - rejected)


def _by_answer(values: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """Sum the tokens' values for each answer, and count them. Chosen and rejected take turns."""
    documents, is_scored = batch["documents"], batch["targets"] != IGNORE_INDEX
    # Not index_add, whose order of additions on a GPU differs from run to run.
    numbers = torch.arange(int(documents.max()) + 1, device=documents.device)
    is_inside = (documents[:, None] == numbers[:, None]) & is_scored[:, None]
    sums, lengths = values[:, None].where(is_inside, 0).sum(-1), is_inside.sum(-1)
    return sums[lengths > 0], lengths[lengths > 0]
