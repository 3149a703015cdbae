"""The old place of these names."""

from lilm_lightning.config.settings import *  # noqa: F403
