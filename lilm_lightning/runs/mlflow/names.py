"""Names and values in a form that MLflow accepts."""

import json
import re
from collections.abc import Collection
from itertools import count
from typing import Any

_KEY_LENGTH = 235  # MLflow allows 250, and a suffix may follow.


class Keys(dict[str, str]):
    """From a name to its key. Names that differ only where MLflow objects are kept apart."""

    def __init__(self, also_allowed: str = "", reserved: Collection[str] = ()) -> None:
        self._reserved = reserved
        self._forbidden = re.compile(rf"[^\w./ {also_allowed}-]")

    def __missing__(self, name: str) -> str:
        parts = self._forbidden.sub("_", name)[:_KEY_LENGTH].split("/")
        stem = re.sub(r"^\.\.", "__", "/".join(part for part in parts if part.strip("."))) or "_"
        numbered = (f"{stem}-{number}" if number > 1 else stem for number in count(1))
        taken = {*self._reserved, *self.values()}
        self[name] = next(key for key in numbered if key not in taken)
        return self[name]

    def describe_renamed(self, kind: str) -> list[str]:
        renamed = {name: key for name, key in self.items() if key != name}
        return [
            f"In MLflow the {kind} {name!r} is called {key!r}." for name, key in renamed.items()
        ]


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def in_parts(key: str, text: str, length: int) -> list[tuple[str, str]]:
    """Split a value that is over MLflow's limit among numbered keys, so that nothing is cut."""
    # Databases take neither NUL nor the stand-ins for bytes that were not UTF-8.
    text = text.encode(errors="backslashreplace").decode().replace("\0", r"\x00")
    return [
        (f"{key}.part{index + 1}" if index else key, text[start : start + length])
        for index, start in enumerate(range(0, max(len(text), 1), length))
    ]
