"""The code of users' mixers, for an export. It takes only the statements that they need.

Each of the user's modules becomes one flat file, with relative imports of the form that
transformers follows. So the callbacks, scripts and comments beside a mixer are not published.
"""

import ast
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from importlib import import_module
from importlib.metadata import packages_distributions
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import ModuleType
from typing import Any

from lilm_lightning.config.user_code import globals_in, is_installed, statements_of
from lilm_lightning.errors import UserError
from lilm_lightning.model.user_mixers import contents

_OURS = "lilm_lightning"
_MODEL = f"{_OURS}.model."
_DEFINITIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


class MixerCode:
    """Of the mixers given by the names that `layer_types` has for them."""

    def __init__(self, mixers: Mapping[str, type]) -> None:
        self._mixers = {k: v for k, v in mixers.items() if not v.__module__.startswith(_MODEL)}
        self._packages = {mixer.__module__.partition(".")[0] for mixer in self._mixers.values()}
        self._wanted: dict[str, set[str]] = {}
        self._libraries: set[str] = set()
        #: The functions and classes in the lists and dicts that are taken, with their modules.
        self._registered: set[tuple[str, str]] = set()
        #: By file name.
        self.files: dict[str, str] = {}
        for mixer in self._mixers.values():
            module = sys.modules.get(mixer.__module__)
            if getattr(module, mixer.__qualname__, None) is not mixer or not _source(module):
                raise UserError(
                    f"The mixer {mixer.__name__} is defined outside the top level of a file, so an "
                    "export cannot carry it.\nMove it there, and name it as in mine.Decay."
                )
            self._take(mixer.__module__, {mixer.__name__})

    def registration(self) -> str:
        """The lines after which the exported model knows them, and imports nothing by name."""
        lines = ["", "", "from .layers import Block as _Block"] if self._mixers else []
        for module, name in sorted(self._registered):
            lines.append(f"from .{_flat(module)} import {name} as _registered")
        for kind, mixer in self._mixers.items():
            lines.append(f"from .{_flat(mixer.__module__)} import {mixer.__name__} as _mixer")
            lines.append(f"_Block.kinds[{kind!r}] = _mixer\n")
        return "\n".join(lines)

    def requirements(self) -> list[str]:
        """What they import, apart from torch and Python's own library."""
        libraries = self._libraries - {"torch", "transformers", *sys.stdlib_module_names}
        known = packages_distributions() if libraries else {}
        return sorted({known[library][0] for library in libraries if library in known})

    def _take(self, module: str, names: set[str]) -> None:
        if module in self._wanted and names <= self._wanted[module]:
            return
        wanted = self._wanted[module] = self._wanted.get(module, set()) | names
        if not (source := _source(import_module(module))):
            raise UserError(f"A mixer uses {module}, which has no Python source to export.")
        needed, used = self._needed(statements_of(source), wanted)
        imports, tree = _Imports(self, module, used), ast.Module(needed, [])
        self.files[f"{_flat(module)}.py"] = ast.unparse(imports.visit(deepcopy(tree))) + "\n"
        for other, name in imports.uses:
            self._take(other, {name})
        # A decorator may have put them there, and then no statement that is needed names them.
        for member in contents([vars(sys.modules[module]).get(name) for name in used]):
            home, name = getattr(member, "__module__", ""), getattr(member, "__qualname__", "")
            is_top_level = callable(member) and getattr(sys.modules.get(home), name, None) is member
            if is_top_level and self._is_users(home) and name not in used:
                self._registered.add((home, name))
                self._take(home, {name})

    def _needed(self, lines: list[ast.stmt], wanted: set[str]) -> tuple[list[ast.stmt], set[str]]:
        """Those that define a wanted name or do something to it, and those that these need.

        With them come all the names that they use.
        """
        imports = [line for line in lines if isinstance(line, ast.Import | ast.ImportFrom)]
        own = {name for line in lines if line not in imports for name in _defined(line)}
        for an_import in imports:
            for alias in an_import.names:
                origin = getattr(an_import, "module", None) or alias.name
                if getattr(an_import, "level", 0) or self._is_users(origin):
                    own.update(_defined(alias))
        kept: set[ast.stmt] = set(imports)  # `_Imports` drops the names that go unused.
        count = -1
        while count < (count := len(kept)):
            for line in lines:
                if line not in kept and (set(_defined(line)) | (_touched(line) & own)) & wanted:
                    kept.add(line)
                    wanted = wanted | globals_in(line)
        return [line for line in lines if line in kept], wanted

    def _is_users(self, module: str) -> bool:
        top = module.partition(".")[0]
        if top in (_OURS, "torch", "__main__", *sys.stdlib_module_names):
            return top in self._packages
        spec = find_spec(top)
        places = spec and (spec.submodule_search_locations or [spec.origin or ""])
        is_local = places and not any(is_installed(Path(place)) for place in places)
        return top in self._packages or bool(is_local)

    def is_carried(self, module: str) -> bool:
        """Any other becomes a requirement."""
        if (top := module.partition(".")[0]) == _OURS or self._is_users(top):
            with suppress(ImportError):  # Such as optional kernels, which then fail there as here.
                return bool(import_module(module))
            return False
        self._libraries.add(top)
        return False


class _Imports(ast.NodeTransformer):
    """Points imports at the export's files, and turns `module.name` into an imported name."""

    def __init__(self, code: MixerCode, module: str, used: set[str]) -> None:
        self._code, self._module, self._used = code, module, used
        self._modules: dict[str, str] = {}
        self._added: dict[str, ast.stmt] = {}
        #: The modules of the user's that this one needs, each with a name in it.
        self.uses: list[tuple[str, str]] = []

    def visit_Module(self, node: ast.Module) -> ast.Module:
        for inner in ast.walk(node):  # A function may use a module that is imported below it.
            if isinstance(inner, ast.Import | ast.ImportFrom):
                self.visit(inner)
        self.generic_visit(node)
        first = sum(getattr(line, "module", None) == "__future__" for line in node.body)
        node.body[first:first] = self._added.values()
        return node

    def visit_Import(self, node: ast.Import) -> list[ast.stmt]:
        kept: list[ast.stmt] = []
        for alias in node.names:
            name = alias.asname or alias.name.partition(".")[0]
            if name in self._used and self._code.is_carried(alias.name):
                self._modules[name] = alias.name if alias.asname else name
            elif name in self._used:
                kept.append(ast.Import([alias]))
        return kept or [ast.Pass()] * (node.col_offset > 0)

    def visit_ImportFrom(self, node: ast.ImportFrom) -> list[ast.stmt]:
        package = sys.modules[self._module].__package__
        base = resolve_name("." * node.level + (node.module or ""), package)
        used = [
            alias
            for alias in node.names
            if (alias.asname or alias.name) in {*self._used, "*"} or base == "__future__"
        ]
        if used and not self._code.is_carried(base):
            return [ast.ImportFrom(base, used, 0)]
        kept: list[ast.stmt] = []
        for alias in used:
            offered = vars(import_module(base)) if alias.name == "*" else {}
            for name in sorted(offered.keys() & self._used) if offered else [alias.name]:
                found = getattr(__import__(base, fromlist=[name]), name)
                if not isinstance(found, ModuleType):
                    kept.append(self._import(base, name, alias.asname))
                elif self._code.is_carried(found.__name__):
                    self._modules[alias.asname or name] = found.__name__
                else:
                    kept.append(ast.Import([ast.alias(found.__name__, alias.asname or name)]))
        return kept or [ast.Pass()] * (node.col_offset > 0)

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        module = self._module_of(node.value)
        if module is None or self._module_of(node) or not isinstance(node.ctx, ast.Load):
            return self.generic_visit(node)
        name = f"{_flat(module)}_{node.attr}"
        self._added[name] = self._import(module, node.attr, name)
        return ast.Name(name, ast.Load())

    def visit_Name(self, node: ast.Name) -> ast.Name:
        if node.id in self._modules:
            raise UserError(
                f"{self._module} uses the name of the module {self._modules[node.id]} on line "
                f"{node.lineno} in a way that an export cannot follow.\nImport what it needs "
                "with `from ... import`."
            )
        return node

    def _module_of(self, node: ast.expr) -> str | None:
        if isinstance(node, ast.Attribute) and (parent := self._module_of(node.value)):
            child = f"{parent}.{node.attr}"
            return child if child in sys.modules else None
        return self._modules.get(node.id) if isinstance(node, ast.Name) else None

    def _import(self, module: str, name: str, alias: str | None) -> ast.stmt:
        if module.partition(".")[0] != _OURS:
            self.uses.append((module, name))
            return ast.ImportFrom(_flat(module), [ast.alias(name, alias)], 1)
        if not module.startswith(_MODEL):
            module = getattr(getattr(import_module(module), name), "__module__", module)
        if not module.startswith(_MODEL):
            raise UserError(
                f"A mixer in {self._module} uses {name} from {module}, and an export carries only "
                f"{_MODEL[:-1]}.\nCopy what it needs into your own file."
            )
        return ast.ImportFrom(module.removeprefix(_MODEL), [ast.alias(name, alias)], 1)


def _defined(node: ast.AST) -> Iterator[str]:
    if isinstance(node, _DEFINITIONS):
        yield node.name
    elif isinstance(node, ast.alias):
        yield (node.asname or node.name).partition(".")[0]
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
    elif not isinstance(node, ast.comprehension):
        for child in ast.iter_child_nodes(node):
            yield from _defined(child)


def _touched(line: ast.stmt) -> set[str]:
    """What it may change, as `TABLE[key] = ...`, `op.register(...)` or `@register` would."""
    if isinstance(line, _DEFINITIONS):
        return {name for decorator in line.decorator_list for name in globals_in(decorator)}
    if isinstance(line, ast.Assign):
        return {name for target in line.targets for name in globals_in(target)}
    return set() if isinstance(line, ast.AnnAssign) else globals_in(line)


def _source(module: ModuleType | None) -> Path | None:
    file = getattr(module, "__file__", None) or ""
    return Path(file) if file.endswith(".py") else None


def _flat(module: str) -> str:
    """Distinct for distinct modules, and from each of our own files."""
    return "yours_" + module.replace(".", "_0_")
