"""Short names for settings and their values, without secrets."""

import json
import re
from typing import Any

from lilm_lightning.config.yaml_file import flatten
from lilm_lightning.redaction import redact

# A stage's name stays, and so does a source's in data.train.NAME.OPTION.
_BEFORE_THE_NAME = r"^(?:stages\.([^.]+\.))?(?:data\.(?:train|val|test)\.|.*\.)?"


def label(values: dict[str, Any]) -> str:
    """Shorten settings to `lr=0.01, anneal.steps=50`. Keys that end alike are kept whole."""
    short = [re.sub(_BEFORE_THE_NAME, r"\1", key) for key in values]
    return ", ".join(
        f"{name if short.count(name) == 1 else key}={shown(key, value)}"
        for name, (key, value) in zip(short, values.items(), strict=True)
    )


def shown(key: str, value: Any) -> str:
    """A setting's value as text, hidden if its key says that it is a secret."""
    (value,) = redact({key: value}).values()
    return _as_text(value)


def _as_text(value: Any) -> str:
    if isinstance(value, str):
        return re.sub(r"^lilm_lightning\.\w+\.", "", value)
    if isinstance(value, list):
        return f"[{', '.join(map(_as_text, value))}]"
    if isinstance(value, dict) and "class_path" in value:
        (_, name), *arguments = sorted(flatten({"class": value}).items())
        listed = (
            f"{k.removeprefix('class.')}={_as_text(v)}" for k, v in arguments if v is not None
        )
        return f"{_as_text(name)}({', '.join(listed)})".removesuffix("()")
    if isinstance(value, dict):
        given = (f"{key}: {_as_text(item)}" for key, item in value.items() if item is not None)
        return f"{{{', '.join(given)}}}"
    return json.dumps(value)


def numbered(names: list[str]) -> list[str]:
    """The same names, with (1), (2) and so on after those that repeat."""
    return [
        f"{name} ({names[: index + 1].count(name)})" if names.count(name) > 1 else name
        for index, name in enumerate(names)
    ]
