"""The old place of `project`."""

from .layers import project

__all__ = ["project"]
