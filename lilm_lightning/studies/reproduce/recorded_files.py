"""Putting a run's kept code and chat template in the place of today's files."""

import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lilm_lightning.atomic import replacing
from lilm_lightning.data.token_cache import cache_root, digest
from lilm_lightning.runs.code_secrets import is_same_code, strip_code
from lilm_lightning.runs.recipe import Recipe


@contextmanager
def importing_from(recipe: Recipe) -> Iterator[list[str]]:
    """Have imports find the kept code first. It gives the files that run with stars in them."""
    # A copy, as importing writes bytecode beside a file, and a record stays as it is.
    with tempfile.TemporaryDirectory() as folder:
        starred = []
        for name, content in recipe.code.items():
            whole = _with_its_secrets(name, content) if name in recipe.starred else content
            if whole is None:
                starred.append(name)
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(whole or content)
        sys.path.insert(0, folder)
        try:
            yield starred
        finally:
            sys.path.remove(folder)


def _with_its_secrets(name: str, kept: bytes) -> bytes | None:
    """Read the user's file of this name, if it differs from the kept one only at the stars."""
    for folder in (*sys.path, "."):
        with suppress(OSError, SyntaxError, ValueError):
            if is_same_code(strip_code(content := Path(folder, name).read_bytes()), kept):
                return content
    return None


def template_file(content: bytes) -> Path:
    """Give a file with this chat template. It lasts, as the new run's config.yaml names it."""
    path = cache_root() / "templates" / f"{digest(content.hex())}.jinja"
    with replacing(path) as file:
        file.write(content)
    return path
