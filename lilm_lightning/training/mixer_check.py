"""The old place of `evaluation/layer_check.py`."""

from lilm_lightning.evaluation.layer_check import _check_at_length as check

__all__ = ["check"]
