"""The code of users' mixers, for an export. It takes only the statements that they need.

Each of the user's modules becomes one flat file, with relative imports of the form that
transformers follows. So the callbacks, scripts and comments beside a mixer are not published.
"""

import ast
import sys
from collections.abc import Iterator, Mapping
from copy import deepcopy
from importlib import import_module
from importlib.metadata import packages_distributions
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import ModuleType
from typing import Any

from lilm_lightning.config.user_code import is_installed
from lilm_lightning.errors import UserError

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
        tree = ast.Module(_needed(ast.parse(source.read_bytes()).body, set(wanted)), [])
        imports = _Imports(self, module, tree, wanted)
        self.files[f"{_flat(module)}.py"] = ast.unparse(imports.visit(deepcopy(tree))) + "\n"
        for other, name in imports.uses:
            self._take(other, {name})

    def is_carried(self, module: str) -> bool:
        top = module.partition(".")[0]
        if top == _OURS or top in self._packages:
            return True
        spec = None if top in ("torch", *sys.stdlib_module_names) else find_spec(top)
        places = spec and (spec.submodule_search_locations or [spec.origin or ""])
        if places and not any(is_installed(Path(place)) for place in places):
            return True
        self._libraries.add(top)
        return False


class _Imports(ast.NodeTransformer):
    """Points imports at the export's files, and turns `module.name` into an imported name."""

    def __init__(self, code: MixerCode, module: str, tree: ast.Module, wanted: set[str]) -> None:
        self._code, self._module = code, module
        self._used = wanted | _mentioned(tree)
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
                import_module(alias.name)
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


def _needed(statements: list[ast.stmt], wanted: set[str]) -> list[ast.stmt]:
    """Those that define a wanted name or do something to it, and those that these need."""
    statements = [line for line in statements if not _is_script(line)]
    imports = [line for line in statements if isinstance(line, ast.Import | ast.ImportFrom)]
    own = {name for line in statements if line not in imports for name in _defined(line)}
    kept: set[ast.stmt] = set(imports)  # `_Imports` drops the names that go unused.
    count = -1
    while count < (count := len(kept)):
        for line in statements:
            if line not in kept and (set(_defined(line)) | (_touched(line) & own)) & wanted:
                kept.add(line)
                wanted |= _mentioned(line)
    return [line for line in statements if line in kept]


def _defined(node: ast.AST) -> Iterator[str]:
    if isinstance(node, _DEFINITIONS):
        yield node.name
    elif isinstance(node, ast.alias):
        yield (node.asname or node.name).partition(".")[0]
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
    else:
        for child in ast.iter_child_nodes(node):
            yield from _defined(child)


def _touched(line: ast.stmt) -> set[str]:
    """What it may change, as `TABLE[key] = ...`, `op.register(...)` or `@register` would."""
    if isinstance(line, _DEFINITIONS):
        return {name for decorator in line.decorator_list for name in _mentioned(decorator)}
    if isinstance(line, ast.Assign):
        return {name for target in line.targets for name in _mentioned(target)}
    return set() if isinstance(line, ast.AnnAssign) else _mentioned(line)


def _mentioned(node: ast.AST) -> set[str]:
    return {inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name)}


def _is_script(line: ast.stmt) -> bool:
    return isinstance(line, ast.If) and ast.unparse(line.test) == "__name__ == '__main__'"


def _source(module: ModuleType | None) -> Path | None:
    file = getattr(module, "__file__", None) or ""
    return Path(file) if file.endswith(".py") else None


def _flat(module: str) -> str:
    """Distinct for distinct modules, and from each of our own files."""
    return "yours_" + module.replace(".", "_0_")
