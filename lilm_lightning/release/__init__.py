"""Using a trained model: generating, evaluating and exporting."""

from lilm_lightning.model.sampling import Sampling
from lilm_lightning.release.generation import generate, stream
from lilm_lightning.release.trained import TrainedModel

__all__ = ["Sampling", "TrainedModel", "generate", "stream"]
