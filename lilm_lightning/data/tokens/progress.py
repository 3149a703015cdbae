"""Progress of long preparation, on standard error."""

import sys
from typing import Any

from tqdm import tqdm


def progress_bar(task: str, total: int | None, unit: str) -> "tqdm[Any]":
    """Silent for quick work, and sparing in a log file."""
    interval = 0.5 if sys.stderr.isatty() else 10
    return tqdm(desc=task, total=total, unit=unit, unit_scale=True, delay=1, mininterval=interval)
