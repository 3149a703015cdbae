"""What runs stored by version 0.2 need, to be known again as the same code and as the user's own.

That version hashed only the statements that a class uses, and signed a run's settings with a key
in the state folder. Nothing here may change: it must give the values that those runs hold.
"""

import ast
import hmac
import symtable
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import platformdirs

from lilm_lightning.data.token_cache import digest
from lilm_lightning.model import import_class

#: By module and number, what counts of each statement.
_Found = dict[tuple[str, int], set[str]]
#: Gives the local modules and files that a statement imports, given its own module and file.
_Imports = Callable[[ast.AST, str, Path], Iterable[tuple[str, Path]]]


def is_signed_here(settings_json: str, signature: str) -> bool:
    """Whether a run's tag `owner.signature` was made for these settings with this user's key."""
    try:
        key = (platformdirs.user_state_path("lilm") / "signing-key").read_bytes()
    except OSError:
        return False
    code = hmac.new(key, settings_json.encode(), "sha256").hexdigest()[:32]
    return bool(key) and signature == f"{digest(key.hex())}:{code}"


def statement_hash(
    classes: Iterable[type | str], source_file: Callable[[str], Path | None], imports: _Imports
) -> str | None:
    """The value that a `code.*` tag would have had for these classes, as their files are now."""
    found: _Found = {}
    for entry in classes:
        kind = import_class(entry) if isinstance(entry, str) else entry
        if file := source_file(kind.__module__):
            _collect(kind.__module__, file, kind.__qualname__.partition(".")[0], imports, found)
    return digest(sorted(text for texts in found.values() for text in texts)) if found else None


def _collect(module: str, file: Path, name: str | None, imports: _Imports, found: _Found) -> None:
    """Add the statements of a module that `name` depends on, or all if it is None."""
    statements, wanted, count = _statements(file), {name, "*"}, 0
    while count < (count := len(wanted)):
        for number, statement in enumerate(statements):
            if name and (bound := _bound_names(statement)) and not bound & wanted:
                continue
            if not isinstance(statement, ast.Import | ast.ImportFrom):
                wanted |= _globals_in(statement)
            is_new = (module, number) not in found
            found.setdefault((module, number), set()).update(
                _texts(statement, wanted if name else None)
            )
            if is_new:
                for other, source in imports(statement, module, file):
                    _collect(other, source, None, imports, found)


def _texts(statement: ast.stmt, wanted: set[str | None] | None) -> Iterator[str]:
    """Of an import, only that it renames, as `silu as activation` does. Files may move."""
    if not isinstance(statement, ast.Import | ast.ImportFrom):
        yield ast.unparse(statement)
    else:
        renamed = (alias for alias in statement.names if alias.asname)
        yield from (ast.unparse(a) for a in renamed if wanted is None or a.asname in wanted)


def _statements(file: Path) -> list[ast.stmt]:
    """The statements that importing a file runs."""
    return [
        statement
        for statement in ast.parse(file.read_bytes()).body
        if not (isinstance(statement, ast.If) and not statement.orelse)
        or ast.unparse(statement.test) != "__name__ == '__main__'"
    ]


def _globals_in(code: ast.stmt) -> set[str]:
    """The names of its file that a statement uses or imports."""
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
