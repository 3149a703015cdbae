"""The source of users' classes, which counts toward an experiment, a record and an export.

A class's source is whole files: its own, and every local file that this imports, however
indirectly. Installed libraries are not followed. Comments and layout do not count.
"""

import ast
import sys
import sysconfig
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import Any

from lilm_lightning.config.layers import as_list, class_paths, class_specs
from lilm_lightning.data.token_cache import digest
from lilm_lightning.model import import_class
from lilm_lightning.model.layers import layer_class
from lilm_lightning.runs.facts import RunFacts

_FRAMEWORKS = ("lilm_lightning", "torch", "lightning")
_LIBRARY_FOLDERS = [sysconfig.get_path("stdlib"), sysconfig.get_path("purelib")]


def code_hashes(settings: Mapping[str, Any], stored: Iterable[RunFacts] = ()) -> dict[str, str]:
    """A hash for each setting that names a class of the user's. This imports those classes.

    Args:
        settings: An experiment's whole settings.
        stored: The runs that it may be the same as. Where one has the older kind of hash and
            that still fits the source, the value is kept, so that the run keeps its identity.
    """
    codes = [facts.code for facts in stored]
    hashes = {}
    for key, classes in _classes_by_setting(settings).items():
        if source := source_of(classes):
            earlier = {code[key] for code in codes if key in code}
            hashes[key] = _as_stored(digest(source), earlier, classes)
    return hashes


def source_of(classes: Iterable[type | str]) -> dict[str, str]:
    """By module, the source of these classes or functions, without comments and layout."""
    return {name: ast.unparse(_parse(file)) for name, file in source_files(classes).items()}


def user_files(settings: Mapping[str, Any]) -> dict[str, bytes]:
    """Read the local files of the classes and the scorers that whole settings name.

    Each is under the path at which its module would be found, such as `mine/layers.py`.
    """
    named = [entry for classes in _classes_by_setting(settings).values() for entry in classes]
    files = {}
    for module, file in source_files([*named, *scorer_paths(settings)]).items():
        if not _is_installed(file):
            path = module.replace(".", "/") + ("/__init__.py" if file.stem == "__init__" else ".py")
            files[path] = file.read_bytes()
    return dict(sorted(files.items()))


def scorer_paths(settings: Mapping[str, Any]) -> list[str]:
    """List the user's scorers. They only measure, so they are no part of an experiment."""
    scorers = as_list((settings.get("evaluate") or {}).get("answers"))
    return [str(name) for name in scorers if "." in str(name)]


def has_edited_layers(config: Mapping[str, Any], facts: RunFacts) -> bool:
    """Whether the source of a trained model's layers differs from what its run recorded."""
    now = code_hashes({"model": {"config": config}}, [facts])
    return any(facts.code.get(key, value) != value for key, value in now.items())


def _as_stored(current: str, earlier: set[str], classes: list[type | str]) -> str:
    if not earlier - {current}:
        return current
    from lilm_lightning.runs.migrate_user_code import statement_hash

    older = statement_hash(classes, _source_file, _local_imports)
    return older if older in earlier else current


def _classes_by_setting(settings: Mapping[str, Any]) -> dict[str, list[type | str]]:
    model, stages = settings["model"], settings.get("stages") or {}
    named = {
        "model.optimizer": model.get("optimizer"),
        "model.schedule": model.get("schedule"),
        "model.objective": model.get("objective"),
        "trainer.callbacks": settings.get("trainer", {}).get("callbacks"),
        "stages": [stage.get("model.schedule") for stage in stages.values()],
    }
    for name, stage in stages.items():
        named[f"stages.{name}.model.objective"] = stage.get("model.objective")
    classes: dict[str, list[type | str]] = {
        key: [*class_paths(value), *_function_paths(value)] for key, value in named.items()
    }
    for key in ("layer_types", "feed_forward"):
        entries = as_list(model["config"].get(key))
        names = [entry if isinstance(entry, str) else entry["class_path"] for entry in entries]
        classes[f"model.config.{key}"] = [name for name in names if "." in name]
        if key == "layer_types":  # A user's Block may also go by a short name.
            classes[f"model.config.{key}"] += [layer_class(n) for n in names if "." not in n]
    return classes


def _function_paths(setting: Any) -> Iterator[str]:
    """Yield the functions that a class takes by their paths, such as a reward."""
    for spec in class_specs(setting):
        for name in getattr(import_class(spec["class_path"]), "function_arguments", ()):
            if "." in (path := str(spec.get("init_args", {}).get(name))):
                yield path


def source_files(classes: Iterable[type | str], packages: Collection[str] = ()) -> dict[str, Path]:
    """The files that make up the source of these classes or class paths, by module name.

    Imports are followed into `packages` even if those are installed.
    """
    modules = []
    for entry in classes:
        if isinstance(entry, str):
            modules += [entry.rpartition(".")[0], getattr(import_class(entry), "__module__", "")]
        else:
            modules.append(entry.__module__)
    # A class's own file counts even if it is installed.
    files = {module: file for module in modules if (file := _source_file(module))}
    unread = list(files)
    while unread:
        module = unread.pop()
        package = module.rpartition(".")[0]  # Its __init__.py runs first.
        imported = _imported_modules(_parse(files[module]), module, files[module])
        for other in (package, *imported):
            file = None if other in files else _source_file(other)
            if file and (other.partition(".")[0] in packages or not _is_installed(file)):
                files[other] = file
                unread.append(other)
    return files


def _source_file(module: str) -> Path | None:
    """The Python file of a module, imported yet or not. None for lilm, torch and Lightning."""
    package = module.partition(".")[0]
    if not module or package in _FRAMEWORKS:
        return None
    with suppress(ImportError, ValueError, AttributeError):
        # Finding a submodule imports its package, which is not worth it for a library.
        origin = getattr(find_spec(package), "origin", None)
        if origin and module not in sys.modules and _is_installed(Path(origin)):
            return None
        file = getattr(find_spec(module), "origin", None) or ""
        return Path(file) if file.endswith(".py") else None
    return None


def _is_installed(file: Path) -> bool:
    return "site-packages" in file.parts or any(map(file.is_relative_to, _LIBRARY_FOLDERS))


def _parse(file: Path) -> ast.Module:
    return ast.parse(file.read_bytes())


def _local_imports(code: ast.AST, module: str, file: Path) -> Iterator[tuple[str, Path]]:
    """The modules that `code` imports and that are not installed, each with its file."""
    for other in _imported_modules(code, module, file):
        if (source := _source_file(other)) and not _is_installed(source):
            yield other, source


def _imported_modules(code: ast.AST, module: str, file: Path) -> Iterator[str]:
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
