"""Settings that no machine, or not this one, can meet. They are refused before any work."""

import re
from pathlib import Path

from lilm_lightning.errors import UserError


def local_path(key: str, text: str) -> Path:
    """Taken as a path, `s3://bucket` would become a folder named `s3:` on this machine."""
    if re.match(r"[A-Za-z][\w+.-]+(:/|::\w+://)", text):
        raise UserError(
            f"{key} is the URL {text}, but it must be a path on this machine.\n"
            "Give a local path, or one where that storage is mounted."
        )
    return Path(text).expanduser()
