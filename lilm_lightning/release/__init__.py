"""Using a trained model: generating, chatting, evaluating and exporting."""

from lilm_lightning.model.sampling import Sampling
from lilm_lightning.release.chat_session import Chat
from lilm_lightning.release.generation import answer, generate, stream
from lilm_lightning.release.likelihood import score
from lilm_lightning.release.trained import TrainedModel

__all__ = ["Chat", "Sampling", "TrainedModel", "answer", "generate", "score", "stream"]
