"""The files of the user's layers, for an export.

Each file is copied whole, without its comments, to `yours_MODULE.py`. Only its imports change:
transformers loads a flat folder, so those of the user's files and of `lilm_lightning.model` become
relative. The rest of this package is not there. Its names become empty classes, so that an
objective or a schedule may share a file with a layer.
"""

import ast
import sys
from dataclasses import dataclass, field
from importlib.metadata import packages_distributions
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from lilm_lightning.errors import UserError
from lilm_lightning.model import LilmConfig
from lilm_lightning.model.layers import feed_forward_class, layer_class
from lilm_lightning.runs.user_code import absolute_origin, source_files

_PACKAGE = "lilm_lightning"
_MODEL = f"{_PACKAGE}.model."


@dataclass
class UserFiles:
    #: By file name, the text.
    texts: dict[str, str] = field(default_factory=dict)
    #: The user's own files, of which those are copies.
    originals: list[Path] = field(default_factory=list)
    #: Code for the end of modeling_lilm.py, after which the model imports no class by its path.
    registration: str = ""
    #: The libraries that the files import, apart from torch and transformers.
    requirements: list[str] = field(default_factory=list)


def user_files(config: LilmConfig) -> UserFiles:
    """What an export needs to carry for the user's classes in this config."""
    if not config.has_user_layers:
        return UserFiles()
    entries: dict[str, type] = {
        f"Block.kinds[{kind!r}]": layer_class(kind) for kind in config.layer_kinds
    }
    mlp_kind = config.feed_forward_kind
    entries[f"FEED_FORWARDS[{mlp_kind!r}]"] = feed_forward_class(mlp_kind)
    entries = {entry: kind for entry, kind in entries.items() if _our_file(kind.__module__) is None}
    packages = {kind.__module__.partition(".")[0] for kind in entries.values()}
    sources = source_files(entries.values(), packages)

    texts, libraries, imported = {}, set[str](), set[str]()
    for module, file in sources.items():
        imports = _Imports(module, sources)
        texts[f"{_flat(module)}.py"] = ast.unparse(imports.visit(ast.parse(file.read_bytes())))
        libraries |= imports.libraries
        imported |= imports.whole_modules

    lines = ["", "", "from .layers import FEED_FORWARDS, Block", ""]
    for entry, kind in entries.items():
        _require_top_level(kind, sources)
        lines.append(f"from .{_flat(kind.__module__)} import {kind.__name__} as _users_class")
        lines.append(f"{entry} = _users_class\n")
    if imported:
        lines.append("if False:  # transformers copies only files that are imported in this form.")
        lines += [f"    from .{name} import __name__\n" for name in sorted(imported)]
    return UserFiles(texts, list(sources.values()), "\n".join(lines), _distributions(libraries))


def _require_top_level(kind: type, sources: dict[str, Path]) -> None:
    is_top_level = getattr(sys.modules.get(kind.__module__), kind.__qualname__, None) is kind
    if not (is_top_level and kind.__module__ in sources):
        raise UserError(
            f"The class {kind.__name__} is defined outside the top level of a file, so an "
            "export cannot carry it.\nMove it there, and name it as in mine.Decay."
        )


def _distributions(libraries: set[str]) -> list[str]:
    libraries = libraries - {"torch", "transformers", *sys.stdlib_module_names}
    known = packages_distributions() if libraries else {}
    return sorted({known[library][0] for library in libraries if library in known})


class _Imports(ast.NodeTransformer):
    """Rewrites the imports of one of the user's modules."""

    def __init__(self, module: str, sources: dict[str, Path]) -> None:
        self._module, self._sources = module, sources
        self.libraries: set[str] = set()
        #: The export's files that it imports as modules.
        self.whole_modules: set[str] = set()

    def visit_Import(self, node: ast.Import) -> list[ast.stmt]:
        return _parsed([self._import(alias.name, alias.asname) for alias in node.names])

    def visit_ImportFrom(self, node: ast.ImportFrom) -> list[ast.stmt]:
        origin = absolute_origin(node, self._module, self._sources[self._module])
        return _parsed([self._import_from(origin, alias) for alias in node.names])

    def _import(self, module: str, asname: str | None) -> str:
        file = self._exported_file(module)
        if file is None and not _is_ours(module):
            return self._from_library(module, f"import {ast.unparse(ast.alias(module, asname))}")
        if file is None or ("." in module and asname is None):
            raise UserError(
                f"{self._sources[self._module]} imports the module {module} in a way that an "
                f"export cannot follow.\nWrite `from {module} import ...` in its place."
            )
        self.whole_modules.add(file)
        return f"from . import {file} as {asname or module}"

    def _import_from(self, origin: str, alias: ast.alias) -> str:
        path, name = f"{origin}.{alias.name}", alias.asname or alias.name
        if path in self._sources:
            return self._import(path, name)
        if file := self._exported_file(origin):
            return f"from .{file} import {ast.unparse(alias)}"
        if not _is_ours(origin):
            return self._from_library(origin, f"from {origin} import {ast.unparse(alias)}")
        found = getattr(__import__(origin, fromlist=[alias.name]), alias.name, None)
        if isinstance(found, ModuleType):
            return self._import(path, name)
        if file := _our_file(getattr(found, "__module__", "")):
            return f"from .{file} import {ast.unparse(alias)}"
        return "pass" if name == "*" else f"{name} = type({name!r}, (), {{}})"

    def _exported_file(self, module: str) -> str | None:
        return _flat(module) if module in self._sources else _our_file(module)

    def _from_library(self, module: str, statement: str) -> str:
        library = module.partition(".")[0]
        if library in sys.modules or find_spec(library):
            self.libraries.add(library)
            return statement
        # It is optional, or training would have failed. transformers demands any outside a `try`.
        return f"try:\n    {statement}\nexcept ImportError:\n    raise"


def _parsed(statements: list[str]) -> list[ast.stmt]:
    return ast.parse("\n".join(statements)).body


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] == _PACKAGE


def _our_file(module: str) -> str | None:
    """The name that a module of `lilm_lightning.model` has in an export."""
    return module.removeprefix(_MODEL) if module.startswith(_MODEL) else None


def _flat(module: str) -> str:
    """The name of a user's module in an export. It is distinct from all others, and from ours."""
    return "yours_" + module.replace(".", "_0_")
