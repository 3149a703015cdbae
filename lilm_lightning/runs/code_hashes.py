"""The old place of these two."""

from lilm_lightning.runs.user_code import code_hashes, has_edited_layers

__all__ = ["code_hashes", "has_edited_layers"]
