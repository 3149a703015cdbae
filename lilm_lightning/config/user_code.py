"""A hash of the source of a user's class, and of whatever of their own code it uses."""

import ast
import pkgutil
import symtable
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import Any

from lilm_lightning.data.token_cache import digest

_OWN_LIBRARIES = ("lilm_lightning", "torch", "lightning")
_INSTALLED = [sysconfig.get_path("stdlib"), sysconfig.get_path("purelib")]

#: By module and number, what counts of each statement.
_Found = dict[tuple[str, int], set[str]]


def class_paths(settings: Any) -> Iterator[str]:
    if isinstance(settings, dict) and "class_path" in settings:
        yield settings["class_path"]
    if isinstance(settings, dict | list):
        for item in settings.values() if isinstance(settings, dict) else settings:
            yield from class_paths(item)


def source_hash(classes: Iterable[type | str]) -> str | None:
    """Comments, layout and a file's other definitions do not count. None if none is a user's."""
    found: _Found = {}
    for kind in classes:
        kind = pkgutil.resolve_name(kind) if isinstance(kind, str) else kind
        # The class itself counts wherever it is installed, but the libraries that it uses do not.
        if file := _source_file(kind.__module__):
            _collect(kind.__module__, file, kind.__qualname__.partition(".")[0], found)
    return digest(sorted(text for texts in found.values() for text in texts)) if found else None


def _collect(module: str, file: Path, name: str | None, found: _Found) -> None:
    """Add the statements of a module that `name` depends on, or all if it is None."""
    statements, wanted, count = statements_of(file), {name, "*"}, 0
    while count < (count := len(wanted)):
        for number, statement in enumerate(statements):
            if name and (bound := _bound_names(statement)) and not bound & wanted:
                continue
            if not isinstance(statement, ast.Import | ast.ImportFrom):
                wanted |= globals_in(statement)
            is_new = (module, number) not in found
            found.setdefault((module, number), set()).update(
                _texts(statement, wanted if name else None)
            )
            if is_new:
                for other in _imported(statement, module, file):
                    if (source := _source_file(other)) and not is_installed(source):
                        _collect(other, source, None, found)


def _texts(statement: ast.stmt, wanted: set[str | None] | None) -> Iterator[str]:
    """Of an import, only that it renames, as `silu as activation` does. Files may move."""
    if not isinstance(statement, ast.Import | ast.ImportFrom):
        yield ast.unparse(statement)
    else:
        renamed = (alias for alias in statement.names if alias.asname)
        yield from (ast.unparse(a) for a in renamed if wanted is None or a.asname in wanted)


def statements_of(file: Path) -> list[ast.stmt]:
    """Those that importing it runs."""
    return [
        statement
        for statement in ast.parse(file.read_bytes()).body
        if not (isinstance(statement, ast.If) and not statement.orelse)
        or ast.unparse(statement.test) != "__name__ == '__main__'"
    ]


def globals_in(code: ast.stmt | ast.expr) -> set[str]:
    """The names that it uses of its file, or imports. An argument `x` is not the file's `x`."""
    names, scopes = set[str](), [symtable.symtable(ast.unparse(code), "", "exec")]
    for scope in scopes:
        scopes += scope.get_children()
        for symbol in scope.get_symbols():
            in_function = scope.get_type() == "function"
            if (
                symbol.is_imported()
                or (symbol.is_global if in_function else symbol.is_referenced)()
            ):
                names.add(symbol.get_name())
    return names


def _source_file(module: str) -> Path | None:
    """Also of a module that a function imports only when it runs."""
    top = module.partition(".")[0]
    with suppress(ImportError, ValueError, AttributeError):
        # Finding a submodule imports its package, which a library's need not be for this.
        origin = getattr(find_spec(top), "origin", None)
        is_library = origin and module not in sys.modules and is_installed(Path(origin))
        if top not in _OWN_LIBRARIES and not is_library:
            file = getattr(find_spec(module), "origin", None) or ""
            return Path(file) if file.endswith(".py") else None
    return None


def is_installed(file: Path) -> bool:
    return "site-packages" in file.parts or any(map(file.is_relative_to, _INSTALLED))


def _bound_names(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        # A decorator may put it in a registry, where it is found without its name.
        return set() if statement.decorator_list else {statement.name}
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return {(alias.asname or alias.name).partition(".")[0] for alias in statement.names}
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant):
        return {"__doc__"}
    names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
    is_assignment = isinstance(statement, ast.Assign | ast.AnnAssign)
    return {node.id for node in names if is_assignment and isinstance(node.ctx, ast.Store)}


def _imported(statement: ast.stmt, module: str, file: Path) -> Iterator[str]:
    for node in ast.walk(statement):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            relative = "." * node.level + (node.module or "")
            package = module if file.stem == "__init__" else module.rpartition(".")[0]
            base = resolve_name(relative, package or module)
            yield from (base, *(f"{base}.{alias.name}" for alias in node.names))
