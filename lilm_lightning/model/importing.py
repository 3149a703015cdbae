"""The one rule for finding a class that the settings name by its path, such as `mine.Decay`.

Its module may be installed, on PYTHONPATH, or in the working folder, and is looked for in that
order. Importing a file runs it, so the path must be one that the user has chosen.
"""

import sys
from importlib import import_module, invalidate_caches
from importlib.util import find_spec
from pathlib import Path
from typing import Any


def import_class(path: str) -> Any:
    """Import the class or function at `path`, or raise a ValueError that says why that failed."""
    module_name, _, name = path.rpartition(".")
    if not module_name or not all(map(str.isidentifier, path.split("."))):
        raise ValueError(f"{path!r} is no class path such as mine.Decay.")
    _add_working_folder(module_name.partition(".")[0])
    try:
        module = import_module(module_name)
    except Exception as error:
        message = f"{path} cannot be imported: {type(error).__name__}: {error}."
        if isinstance(error, ModuleNotFoundError):
            message += " A module must be in the working folder, on PYTHONPATH or installed."
        raise ValueError(message) from error
    if not hasattr(module, name):
        place = getattr(module, "__file__", None) or module_name
        raise ValueError(f"{path} cannot be imported: {place} has no {name}.")
    return getattr(module, name)


def _add_working_folder(package: str) -> None:
    """Put the working folder on `sys.path`, if `package` is there and nowhere else."""
    invalidate_caches()
    if package in sys.modules or find_spec(package) is not None:
        return
    if Path(package).is_dir() or Path(f"{package}.py").is_file():
        sys.path.append(str(Path.cwd()))  # Last, so that it hides no installed package.
