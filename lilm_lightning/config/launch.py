"""An old name, until studies use training/fit.py."""

from lilm_lightning.training.fit import fit

__all__ = ["fit"]
