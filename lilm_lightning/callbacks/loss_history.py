"""What the steps between two logging steps leave to be logged."""

from dataclasses import asdict, dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from lilm_lightning.callbacks.spikes import SPIKE_LOSS, USUAL_LOSS, SpikeDetector


@dataclass(frozen=True)
class StepLosses:
    step: int
    logs: bool
    #: The data and the settings. Only losses with the same are compared.
    conditions: str
    #: The sources of a mixture. Empty if there is only one.
    sources: list[str]
    #: On the device: the loss, each source's summed loss, and each source's scored tokens.
    totals: Tensor


class LossHistory:
    """Finds spikes and each source's loss. They do not depend on when it is read."""

    def __init__(
        self,
        conditions: str = "",
        detector: dict[str, Any] | None = None,
        unlogged_sources: list[str] | None = None,
    ) -> None:
        self.unread: list[StepLosses] = []
        self._conditions = conditions
        self._detector = SpikeDetector(**detector or {})
        self._unlogged_sources = unlogged_sources or []

    def state(self) -> dict[str, Any]:
        """Return the arguments that build it again."""
        return {
            "conditions": self._conditions,
            "detector": asdict(self._detector),
            "unlogged_sources": list(self._unlogged_sources),
        }

    def read(self) -> dict[int, dict[str, float]]:
        """Return the metrics of the unread steps, by step. It waits for the device, once."""
        steps, self.unread = self.unread, []
        values = iter(torch.cat([losses.totals for losses in steps]).tolist() if steps else ())
        metrics = {s.step: self._metrics(s, list(islice(values, len(s.totals)))) for s in steps}
        return {step: found for step, found in metrics.items() if found}

    def _metrics(self, losses: StepLosses, totals: list[float]) -> dict[str, float]:
        if losses.conditions != self._conditions:
            self._conditions, self._detector = losses.conditions, SpikeDetector()
        loss, count = totals[0], len(losses.sources)
        level = self._detector.exceeded_level(loss)
        metrics = {} if level is None else {SPIKE_LOSS: loss, USUAL_LOSS: level}
        if losses.logs or level is not None:
            self._unlogged_sources = list(losses.sources)
        # A source with no row in a step that logs is logged at the next step that has one.
        for name, nats, tokens in zip(
            losses.sources, totals[1:], totals[1 + count :], strict=False
        ):
            if tokens and name in self._unlogged_sources:
                metrics[f"train/{name}/loss"] = nats / tokens
                self._unlogged_sources.remove(name)
        return metrics
