"""A run's settings as MLflow's params: those that apply, each under a key of its own."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from lilm_lightning.config.layers import SOURCE_KEYS, as_list, sources_by_name
from lilm_lightning.config.settings import outside_stage
from lilm_lightning.config.trainer_settings import REFUSED_KEYS
from lilm_lightning.config.yaml_file import flatten
from lilm_lightning.runs.mlflow.names import as_text

#: By name, the options of each source. One that stands for an earlier stage's has no `path`.
Sources = dict[str, dict[str, Any]]

_REFUSED = {f"trainer.{key}" for key in REFUSED_KEYS}


def params_of(settings: Mapping[str, Any]) -> dict[str, str]:
    """Give flat keys such as `data.train.NAME.weight` their values. `data.train` has the paths."""
    values = flatten(settings)
    for key, sources in sources_of(settings).items():
        values = {name: v for name, v in values.items() if not name.startswith(f"{key}.")}
        values[key] = ", ".join(each.get("path", f"stage {n}") for n, each in sources.items())
        for name, options in sources.items():
            values |= flatten(options | {"name": None, "stage": None}, f"{key}.{name}.")
    for key, value in list(values.items()):
        if value and isinstance(value, list) and all(map(_is_class, value)):
            values |= _spread_classes(key, value)
    texts = {key: as_text(value) for key, value in values.items()}
    return {key: text for key, text in texts.items() if applies(key, text)}


def applies(key: str, text: str) -> bool:
    """Whether a param says anything. Earlier releases sent the others too."""
    return text not in ("null", "[]") and key not in _REFUSED


def sources_of(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Sources]:
    """Give the named sources of each key such as `data.val` or `stages.NAME.data.train`."""
    found = {}
    for name, value in settings.items():
        key = f"{prefix}{name}"
        if value and outside_stage(key) in SOURCE_KEYS:
            found[key] = sources_by_name(as_list(value))
        elif isinstance(value, dict):
            found |= sources_of(value, f"{key}.")
    return found


def _is_class(value: Any) -> bool:
    return isinstance(value, dict) and "class_path" in value


def _spread_classes(key: str, classes: list[dict[str, Any]]) -> dict[str, Any]:
    """Give a list's arguments keys such as `trainer.callbacks.EarlyStopping.patience`."""
    values: dict[str, Any] = {key: ", ".join(each["class_path"] for each in classes)}
    seen = Counter[str]()
    for each in classes:
        seen[name := each["class_path"].rpartition(".")[2]] += 1
        name += f"-{seen[name]}" if seen[name] > 1 else ""
        arguments = each.get("init_args", {}) | each.get("dict_kwargs", {})
        values |= flatten(arguments, f"{key}.{name}.")
    return values
