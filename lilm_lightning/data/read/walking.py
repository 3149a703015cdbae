"""The files under a folder or a glob: each once, however many links lead to it."""

import os
import re
from collections import deque
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from lilm_lightning.data.read.files import file_order, is_hidden
from lilm_lightning.data.read.impostors import explain_absence, stands_in_for
from lilm_lightning.data.read.own_output import is_from_init, is_own_file, is_own_folder

_Pattern = tuple[str, ...]


def walk(root: Path, pattern: _Pattern = (), skip: Callable[[str], bool] = is_hidden) -> list[Path]:
    """`pattern` has the parts of a glob. A folder that it matches is taken whole."""
    files: list[Path] = []
    seen: set[tuple[Path, _Pattern]] = set()
    pending = deque([(root, root.resolve(), pattern)])
    while pending:
        path, real, rest = pending.popleft()
        if (real, rest) in seen:
            continue
        seen.add((real, rest))
        if not path.is_dir():
            files += [] if rest or is_from_init(path.relative_to(root)) else [path]
            continue
        for name, inner in _children(path, rest, skip):
            child = path / name
            if not name or not (child.is_symlink() or name == ".."):
                pending.appendleft((child, real / name, inner))
                continue
            # Links wait, so that a file keeps its own name. One that leads back up is a loop.
            target = Path(os.path.realpath(child))
            if name in rest[:1] or not real.is_relative_to(target):
                pending.append((child, target, inner))
    return sorted(files, key=file_order)


def _children(
    folder: Path, pattern: _Pattern, skip: Callable[[str], bool]
) -> Iterator[tuple[str, _Pattern]]:
    """The names in a folder that a pattern leads to, each with what is left of the pattern."""
    first, rest = pattern[0] if pattern else "*", pattern[1:]
    if first == "**":
        yield "", rest
        first, rest = "*", pattern
    elif not re.search(r"[*?[]", first):
        if (folder / first).exists():
            yield first, rest
        elif not rest:
            explain_absence(folder / first)
        return
    for name in sorted(path.name for path in folder.iterdir()):
        path = folder / (stands_in_for(name) or name)
        if not fnmatchcase(path.name, first) or (skip(path.name) and not first.startswith(".")):
            continue
        if path.name != name:
            # DVC's note stays beside the data, whereas the others go once it has arrived.
            if not (rest or (name.endswith(".dvc") and path.exists())):
                explain_absence(path)
        elif path.is_dir():
            if not is_own_folder(path):
                yield name, rest
        elif not rest and not is_own_file(path):
            yield name, rest
