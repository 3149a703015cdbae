"""Settings as users type them: YAML files, dotted keys, paths and misspelt names.

It imports nothing heavy, as `lightning --help` and the process that sends to MLflow use it.
"""

import difflib
import re
from collections.abc import Iterable, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from lilm_lightning.errors import UserError

_MOST_BYTES, _MOST_LEVELS, _MOST_REPEATS = 4 << 20, 50, 100_000


class _Loader(yaml.SafeLoader):
    def construct_document(self, node: yaml.Node) -> Any:
        _check_expanded_size(node)
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        # YAML lets the last of two equal keys win, which would ignore a setting in silence.
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"the key '{key.value}' appears twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def _construct_int(loader: _Loader, node: yaml.ScalarNode) -> int:
    number = loader.construct_yaml_int(node)
    if re.match(r"[-+]?0+[1-7]\d|.*:", node.value):  # in base 8, or 60
        problem = f"{node.value} would be {number}. Write a plain number, or put it in quotes"
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
    return number


_Loader.add_constructor("tag:yaml.org,2002:int", _construct_int)
# A date in a name or a path is text.
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def _check_expanded_size(root: yaml.Node) -> None:
    """Refuse aliases that hold themselves or multiply, since merging settings copies them."""
    seen, repeats, pending = set(), 0, [(root, 0)]
    while pending:
        node, level = pending.pop()
        repeats += (1 + len(node.value) // 100) * (node in seen)  # A long text counts as many.
        seen.add(node)
        if level > _MOST_LEVELS or repeats > _MOST_REPEATS:
            problem = (
                f"it nests over {_MOST_LEVELS} levels, or its aliases repeat over "
                f"{_MOST_REPEATS:,} values. Write out any *alias that holds itself or other aliases"
            )
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
        if isinstance(node, yaml.CollectionNode):
            is_mapping = isinstance(node, yaml.MappingNode)
            children = chain.from_iterable(node.value) if is_mapping else node.value
            pending += [(child, level + 1) for child in children]


def load_yaml(text: str | bytes) -> Any:
    """Parse YAML, which the project does only here. Every fault is a `yaml.YAMLError`."""
    try:
        return yaml.load(text, _Loader)
    except (ValueError, RecursionError) as error:  # from `!!int x`, or a thousand brackets
        raise yaml.MarkedYAMLError(problem=str(error)) from error


def read_yaml(path: Path) -> dict[str, Any]:
    """Read a config file as one layer of settings."""
    try:
        with path.open("rb") as file:
            text = file.read(_MOST_BYTES + 1)
        if len(text) > _MOST_BYTES:
            raise UserError(f"{path} is over {_MOST_BYTES >> 20} MiB, too large for a config file.")
        content = load_yaml(text)
    except FileNotFoundError:
        hint = "`lightning init` copies the shipped experiments."
        raise UserError(f"There is no config file {path}.\n{hint}") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "\nReplace its no-break spaces." if "\xa0".encode() in text else ""
        raise UserError(f"{path}{line} is not valid YAML: {error.problem}.{hint}") from error
    except yaml.YAMLError as error:
        problem = str(error).splitlines()[0]
        raise UserError(f"{path} is not valid YAML: {problem}.\nSave it as UTF-8.") from error
    if content is not None and not isinstance(content, dict):
        raise UserError(f"{path} must hold lines of the form `key: value`.")
    return content or {}


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Give nested settings the keys that are typed as flags, such as `model.optimizer.lr`."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        key = re.sub(r"\.(class_path|init_args)(?=\.|$)", "", f"{prefix}{name}")
        if isinstance(value, dict):
            flat |= flatten(value, f"{key}.")
        else:
            flat[key] = value
    return flat


def listed_names(words: Iterable[str]) -> list[str]:
    """Read names as people list them: `a b`, `a,b` or `[a, "b"]`."""
    text = " ".join(words).strip()
    text = text[1:-1] if text.startswith("[") and text.endswith("]") else text
    names = (name.strip("'\"") for name in text.replace(",", " ").split())
    return [name for name in names if name]


def local_path(key: str, text: str) -> Path:
    """Read the value of `key` as a path. Refuse a URL, which would make a folder named `s3:`."""
    if re.match(r"[A-Za-z][\w+.-]+(:/|::\w+://)", text):
        raise UserError(
            f"{key} is the URL {text}, but it must be a path on this machine.\n"
            "Give a local path, or one where that storage is mounted."
        )
    return Path(text).expanduser()


def suggestion(typed: str, known: Iterable[str]) -> str:
    """Give a "Did you mean" for a misspelling or a key in the wrong section, if any fits."""
    names = sorted(set(known))
    leaf = typed.rpartition(".")[2]
    moved = [name for name in names if name.endswith(f".{leaf}")]
    matches = difflib.get_close_matches(typed, moved or names, n=1, cutoff=0 if moved else 0.6)
    return f"Did you mean {matches[0]}?" if matches else ""
