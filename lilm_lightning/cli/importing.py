"""Importing torch and Lightning, which a command does only once its flags have been checked."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def heavy_imports() -> Iterator[None]:
    """Keep the garbage collector away from what the block imports.

    Those are millions of objects that never die. Not scanning them saves a quarter of the
    start-up, and pauses in training.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@atexit.register
def _unfreeze_for_triton() -> None:
    """Its bindings report leaks unless everything is collected, which slows the exit."""
    if "triton" in sys.modules:
        gc.unfreeze()
