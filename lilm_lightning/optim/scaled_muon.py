"""Muon with a rate for each role of parameter, so that the best `lr` holds at any width."""

import math
from collections import defaultdict
from typing import Any

from torch import Size

from lilm_lightning.optim.groups import ParameterGroups
from lilm_lightning.optim.muon import Muon

# The width at which `head_ratio` is the head's rate over `lr`.
_BASE_WIDTH = 128


class ScaledMuon(Muon):
    """Muon whose updates change a layer's output by the same amount whatever the width.

    It goes with `model.config.init: scaled`, and its rates are far too high for other weights.

    Args:
        params: Parameter groups, as `parameter_groups` makes them.
        lr: The peak rate: the spectral norm of an update to a square matrix.
        embedding_ratio: AdamW's rate for the embedding and the bigram table, over `lr`.
        head_ratio: The same for the output head at a width of 128. It falls as 1 / width.
        gain_ratio: The same for norms, biases, filters and whatever else is left.
        momentum: Muon's Nesterov momentum.
        betas: AdamW's decay of the running means of the gradient and of its square.
        eps: Added to AdamW's denominator.
        weight_decay: Decoupled decay of the matrices that Muon trains, scaled by the rate.
    """

    def __init__(
        self,
        params: ParameterGroups,
        lr: float = 0.04,
        embedding_ratio: float = 15.0,
        head_ratio: float = 0.5,
        gain_ratio: float = 0.5,
        momentum: float = 0.9,
        betas: tuple[float, float] = (0.8, 0.95),
        eps: float = 1e-10,
        weight_decay: float = 0.0,
    ) -> None:
        ratios = {"embedding": embedding_ratio, "head": head_ratio, "gain": gain_ratio}
        for role, ratio in ratios.items():
            if not 0 <= ratio < math.inf:
                raise ValueError(f"{role}_ratio is {ratio}, but must be a number of at least 0.")
        by_role: dict[str, list[Any]] = defaultdict(list)
        for group in params:
            plain = "hidden" if group.get("name") == "hidden" else "gain"
            roles = group.get("roles") or [plain] * len(group["params"])
            for param, role in zip(group["params"], roles, strict=False):
                by_role[role].append(param)
        if heads := by_role["head"]:
            ratios["head"] *= _BASE_WIDTH / heads[0].size(-1)
        groups = [{"name": "hidden", "params": by_role["hidden"]}] + [
            {"name": role, "params": by_role[role], "lr": lr * ratio, "weight_decay": 0.0}
            for role, ratio in ratios.items()
        ]
        super().__init__(groups, lr, momentum, None, betas, eps, weight_decay)

    def _update_size(self, shape: Size) -> float:
        outputs, inputs = shape
        return math.sqrt(max(1, outputs / inputs))
