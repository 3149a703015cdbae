"""Changes to the training step that should make it faster on a GPU, and await their measurement.

All are off by default. benchmarks/gpu_step.py checks and times them. One that gains 1% there
moves into the model or the step, and the others are deleted.
"""

from lilm_lightning.speedups.callback import Speedups
from lilm_lightning.speedups.float8 import Float8Head

__all__ = ["Float8Head", "Speedups"]
