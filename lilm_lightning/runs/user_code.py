"""The source of users' classes, which counts toward an experiment and goes into an export.

A class's source is whole files: its own, and every local file that this imports, however
indirectly. Installed libraries are not followed. Comments and layout do not count.
"""

import ast
import sys
import sysconfig
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from importlib.util import find_spec, resolve_name
from pathlib import Path

from lilm_lightning.data.token_cache import digest
from lilm_lightning.model import import_class

_FRAMEWORKS = ("lilm_lightning", "torch", "lightning")
_LIBRARY_FOLDERS = [sysconfig.get_path("stdlib"), sysconfig.get_path("purelib")]


def source_hash(classes: Iterable[type | str]) -> str | None:
    """A hash of the source of these classes or class paths, or None if none is a user's."""
    files = source_files(classes)
    code = {module: ast.unparse(ast.parse(file.read_bytes())) for module, file in files.items()}
    return digest(code) if code else None


def source_files(classes: Iterable[type | str], packages: Collection[str] = ()) -> dict[str, Path]:
    """The files that make up the source of these classes or class paths, by module name.

    Imports are followed into `packages` even if those are installed.
    """
    modules = []
    for entry in classes:
        if isinstance(entry, str):
            modules += [entry.rpartition(".")[0], import_class(entry).__module__]
        else:
            modules.append(entry.__module__)
    # A class's own file counts even if it is installed.
    files = {module: file for module in modules if (file := source_file(module))}
    unread = list(files)
    while unread:
        module = unread.pop()
        package = module.rpartition(".")[0]  # Its __init__.py runs first.
        tree = ast.parse(files[module].read_bytes())
        for other in (package, *imported_modules(tree, module, files[module])):
            file = None if other in files else source_file(other)
            if file and (other.partition(".")[0] in packages or not is_installed(file)):
                files[other] = file
                unread.append(other)
    return files


def source_file(module: str) -> Path | None:
    """The Python file of a module, imported yet or not. None for lilm, torch and Lightning."""
    package = module.partition(".")[0]
    if not module or package in _FRAMEWORKS:
        return None
    with suppress(ImportError, ValueError, AttributeError):
        # Finding a submodule imports its package, which is not worth it for a library.
        origin = getattr(find_spec(package), "origin", None)
        if origin and module not in sys.modules and is_installed(Path(origin)):
            return None
        file = getattr(find_spec(module), "origin", None) or ""
        return Path(file) if file.endswith(".py") else None
    return None


def is_installed(file: Path) -> bool:
    return "site-packages" in file.parts or any(map(file.is_relative_to, _LIBRARY_FOLDERS))


def imported_modules(code: ast.AST, module: str, file: Path) -> Iterator[str]:
    """The names that `code` imports. Those after `from ... import` may turn out to be no module."""
    for node in ast.walk(code):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            origin = absolute_origin(node, module, file)
            yield from (origin, *(f"{origin}.{alias.name}" for alias in node.names))


def absolute_origin(node: ast.ImportFrom, module: str, file: Path) -> str:
    """The module after `from`, in a statement of `module`, without leading dots."""
    package = module if file.stem == "__init__" else module.rpartition(".")[0]
    return resolve_name("." * node.level + (node.module or ""), package or module)
