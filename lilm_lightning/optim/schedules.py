"""Learning-rate schedules. Each is a pure function of the step, so there is no state to restore."""

import math
from abc import ABC, abstractmethod


class Schedule(ABC):
    """A linear warm-up to the peak rate, then the subclass's decay.

    Args:
        warmup_steps: Steps to reach the peak rate. By default, a twentieth of the run.
        final_ratio: The rate of the last step, as a share of the peak.
    """

    def __init__(self, warmup_steps: int | None = None, final_ratio: float = 0.1) -> None:
        if warmup_steps is not None and warmup_steps < 0:
            raise ValueError(f"warmup_steps is {warmup_steps}, but must be at least 0.")
        if not 0 <= final_ratio <= 1:
            raise ValueError(f"final_ratio is {final_ratio}, but must be between 0 and 1.")
        self.warmup_steps = warmup_steps
        self.final_ratio = final_ratio

    def factor(self, step: int, total_steps: int) -> float:
        """The share of the peak rate that a step uses. Steps count from 1."""
        warmup = total_steps // 20 if self.warmup_steps is None else self.warmup_steps
        # Without a warm-up, the first step is the peak.
        warmup = max(warmup, 1)
        if step <= warmup:
            return step / warmup
        height = self.height(step - warmup, total_steps - warmup, total_steps)
        return self.final_ratio + (1 - self.final_ratio) * height

    @abstractmethod
    def height(self, done: int, span: int, total_steps: int) -> float:
        """From 1 at the peak to 0 at the end, `done` steps into the `span` after the warm-up."""


class Cosine(Schedule):
    """Half a cosine wave from the peak to the final rate."""

    def height(self, done: int, span: int, total_steps: int) -> float:
        return (1 + math.cos(math.pi * done / span)) / 2


class WarmupStableDecay(Schedule):
    """The peak rate for most of the run, then a straight line down.

    Args:
        warmup_steps: Steps to reach the peak rate. By default, a twentieth of the run.
        decay_fraction: The share of the run that decays. With 0 the rate stays at its peak.
        final_ratio: The rate of the last step, as a share of the peak.
    """

    def __init__(
        self, warmup_steps: int | None = None, decay_fraction: float = 0.2, final_ratio: float = 0.0
    ) -> None:
        super().__init__(warmup_steps, final_ratio)
        if not 0 <= decay_fraction <= 1:
            raise ValueError(f"decay_fraction is {decay_fraction}, but must be between 0 and 1.")
        self.decay_fraction = decay_fraction

    def height(self, done: int, span: int, total_steps: int) -> float:
        decay_steps = min(span, round(self.decay_fraction * total_steps))
        return min(1.0, (span - done) / decay_steps) if decay_steps else 1.0
