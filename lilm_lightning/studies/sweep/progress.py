"""What a sweep says as it goes."""

import sys

from lilm_lightning.escaping import printable


def log_progress(*lines: str) -> None:
    for line in lines:
        print(printable(line), file=sys.stderr, flush=True)
