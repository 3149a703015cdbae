"""Merging layers of settings, such as config files and flags. A later one wins, key by key.

A layer is a plain dict, whose keys may be nested or dotted. Mappings merge, and any other value
replaces the earlier one. Beyond that:

- `KEY+` appends to a list.
- Another class or another source starts anew. But an optimizer, a schedule or an objective keeps
  the earlier arguments that it also takes.
- Arguments without a class go to the class that is there. In `layer_types` that is each of the
  user's mixers, and in a list of the Trainer's it is the last entry.
- `data.train.NAME.OPTION` changes one source of a list.
- `null` removes a stage, and a `stages` mapping that names every stage decides their order.
- `size` and `tokens_per_parameter` displace the keys that they stand for, or the other way round.
"""

import copy
import inspect
import re
from collections.abc import Iterable, Iterator
from dataclasses import fields
from typing import Any

from lilm_lightning.config.settings import (
    DEFAULT_CLASSES,
    FIELDS,
    SECTIONS,
    ClassSpec,
    is_under,
    outside_stage,
)
from lilm_lightning.config.sizing import SHAPE, SIZE, TOKENS
from lilm_lightning.config.yaml_file import flatten, suggestion
from lilm_lightning.data.read.source import Source, source_names
from lilm_lightning.errors import UserError
from lilm_lightning.model import import_class

Layer = dict[str, Any]

CLASS_KEYS = tuple(DEFAULT_CLASSES)
TRAINER_CLASS_KEYS = tuple(
    f"trainer.{name}"
    for name in ("callbacks", "logger", "plugins", "profiler", "strategy", "accelerator")
)
SOURCE_KEYS = ("data.train", "data.val", "data.test")
LAYER_TYPES = "model.config.layer_types"
FEED_FORWARD = "model.config.feed_forward"

_SECTION_KEYS = tuple(prefix.removesuffix(".") for prefix in SECTIONS if prefix)
_CHOICES = {
    "model.optimizer": "AdamW, Muon, ScaledMuon",
    "model.schedule": "Cosine, WarmupStableDecay",
    "model.objective": "NextToken, Distill, DPO, GRPO",
}


def merge(layers: Iterable[Layer]) -> Layer:
    """Merge layers into one nested layer. It imports the classes named under `CLASS_KEYS`."""
    merged = _merge_mapping("", {}, DEFAULT_CLASSES)
    for layer in layers:
        given = given_keys([layer])
        _displace_shape(merged, given)
        _displace_length(merged, given)
        merged = _merge_mapping("", merged, copy.deepcopy(layer))
    return merged


def given_keys(layers: Iterable[Layer]) -> dict[str, Any]:
    """Give what some layers say, by flat key. It imports nothing."""
    return {
        key.removesuffix("+"): value
        for layer in layers
        for key, value in flatten(layer).items()
        if key not in _SECTION_KEYS
    }


def names_a_source(key: str) -> bool:
    """Say whether a flat key has the form of `data.train.NAME.OPTION`, in a stage or not."""
    return bool(re.fullmatch(r"data\.(train|val|test)\..+\.[^.]+", outside_stage(key)))


def entry_names(entries: list[Any]) -> list[str]:
    """Name the entries of a list of sources. One that stands for a stage has that stage's name."""

    def as_source(entry: Any) -> Source:
        options = _as_options(entry)
        name = options.get("stage", options.get("name"))
        return Source(str(options.get("path")), None if name is None else str(name))

    return source_names([as_source(entry) for entry in entries])


def sources_by_name(entries: list[Any]) -> dict[str, Layer]:
    """Give the options of each entry of a list of sources."""
    return dict(zip(entry_names(entries), map(_as_options, entries), strict=True))


def no_such_setting(key: str) -> UserError:
    options = [f"{source}.{field.name}" for source in SOURCE_KEYS for field in fields(Source)]
    known = ["model", "data", "trainer", "model.optimizer.lr", *FIELDS, *options]
    hint = suggestion(key, known) or "`lightning fit --help` lists the settings."
    return UserError(f"There is no setting {key}.\n{hint}")


def class_specs(settings: Any) -> Iterator[ClassSpec]:
    """Yield every mapping with a `class_path` in nested settings."""
    if isinstance(settings, dict) and "class_path" in settings:
        yield settings
    if isinstance(settings, dict | list):
        for item in settings.values() if isinstance(settings, dict) else settings:
            yield from class_specs(item)


def class_paths(settings: Any) -> list[str]:
    return [spec["class_path"] for spec in class_specs(settings)]


def class_path_of(key: str, name: str) -> str:
    """Turn the short name of one of our classes, or else of a torch optimizer, into its path."""
    if "." in name:
        return name
    path = f"{DEFAULT_CLASSES[key].rpartition('.')[0]}.{name}"
    is_ours = name in _CHOICES[key].split(", ")
    if key == "model.optimizer" and not is_ours:
        import torch

        if hasattr(torch.optim, name):
            return f"torch.optim.{name}"
    return path


def _displace_shape(merged: Layer, given: Layer) -> None:
    """Let the later of a `size` and a spelt-out shape win. `given` is the later layer, flat."""

    def is_spelt_out(config: Layer) -> bool:
        return None not in (config.get("n_layer"), config.get("n_embd"))

    earlier = merged.get("model", {}).get("config", {})
    later = {key: given[f"model.config.{key}"] for key in SHAPE if f"model.config.{key}" in given}
    if (size := given.get(SIZE)) is not None:
        if is_spelt_out(later) and str(later["n_layer"]) != str(size):
            raise UserError(
                f"size is {size}, but model.config.n_layer and n_embd beside it leave it nothing "
                "to decide.\nRemove them, or size."
            )
        # Keys beside an earlier size are exceptions to it, and hold at the new size too.
        if merged.get(SIZE) is None or is_spelt_out(earlier):
            for key in SHAPE:
                earlier.pop(key, None)
    elif SIZE not in given and merged.get(SIZE) is not None and is_spelt_out(earlier | later):
        merged[SIZE] = (earlier | later)["n_layer"]


def _displace_length(merged: Layer, given: Layer) -> None:
    """Let the later of `tokens_per_parameter` and a length in steps or epochs win."""
    keys = ("max_steps", "max_epochs")
    lengths = [key for key in keys if str(given.get(f"trainer.{key}")) not in ("None", "-1")]
    if given.get(TOKENS) is None:
        if lengths:
            merged.pop(TOKENS, None)
    elif lengths:
        raise UserError(f"{TOKENS} and trainer.{lengths[0]} both set the run's length.\nDrop one.")
    else:
        for key in keys:
            merged.get("trainer", {}).pop(key, None)


def _merge(key: str, below: Any, above: Any) -> Any:
    """Merge two values of the flat key `key`."""
    setting = outside_stage(key)
    if key in CLASS_KEYS:
        return _merge_checked_class(key, below, above)
    if key == "stages":
        return _merge_stages(below or {}, above)
    if setting in _SECTION_KEYS:
        # A section whose lines are all commented out is None.
        return _merge_mapping(key, below, {} if above is None else _require_mapping(key, above))
    if setting in (*CLASS_KEYS, FEED_FORWARD) and above is not None:
        spec = _merge_class(key, below, above)
        return spec["class_path"] if spec.keys() == {"class_path"} else spec
    if not isinstance(above, dict):
        return above
    if setting in SOURCE_KEYS:
        return _merge_source(key, below, above)
    if key == LAYER_TYPES:
        return _merge_mixer_arguments(below, above)
    names_class = "class_path" in above
    if key in TRAINER_CLASS_KEYS and isinstance(below, list) and below and not names_class:
        return [*below[:-1], _merge_class(key, below[-1], above)]
    if key in TRAINER_CLASS_KEYS or names_class:
        return _merge_class(key, below, above)
    return _merge_mapping(key, below, above)


def _merge_mapping(key: str, below: Any, above: dict[Any, Any]) -> Layer:
    merged = dict(below) if isinstance(below, dict) else {}
    for dotted in _outer_keys_first(above):
        # The dots in a tag's name are part of the name.
        name, _, rest = (str(dotted), "", "") if key == "tags" else str(dotted).partition(".")
        inner_key, value = f"{key}.{name}".removeprefix("."), above[dotted]
        if rest == "path" and isinstance(merged.get(name), dict):
            # Spelt out like this, the path is one option among the others, and no new source.
            merged[name] = merged[name] | {"path": value}
        if name.endswith("+"):
            merged[name[:-1]] = [*as_list(merged.get(name[:-1])), *as_list(value)]
        else:
            merged[name] = _merge(inner_key, merged.get(name), {rest: value} if rest else value)
    return merged


def _outer_keys_first(mapping: dict[Any, Any]) -> list[Any]:
    """Keep the keys' order, but choose a class or a source before its options."""
    ordered: list[Any] = []
    for key in mapping:
        inner = [place for place, other in enumerate(ordered) if is_under(str(other), [str(key)])]
        ordered.insert(min(inner, default=len(ordered)), key)
    return ordered


def as_list(value: Any) -> list[Any]:
    """List the entries of a setting that takes one or several. `null`, true and false have none."""
    if value is None or isinstance(value, bool):
        return []
    return value if isinstance(value, list) else [value]


def _require_mapping(key: str, value: Any) -> dict[Any, Any]:
    if not isinstance(value, dict):
        raise UserError(f"{key} is {value!r}.\nIt must hold lines of the form `key: value`.")
    return value


def _merge_stages(below: Layer, above: Any) -> Layer:
    if above is None:
        return {}
    if any(isinstance(name, bool) for name in _require_mapping("stages", above)):
        raise UserError("YAML reads a stage's name as true or false.\nPut it in quotes.")
    merged = {
        name: _require_mapping(f"stages.{name}", stage)
        for name, stage in _merge_mapping("stages", below, above).items()
        if stage is not None
    }
    named = [str(name) for name in above]
    if merged.keys() <= set(named):
        return {name: merged[name] for name in named if name in merged}
    return merged


def _as_options(entry: Any) -> Layer:
    return entry if isinstance(entry, dict) else {"path": entry}


def _merge_source(key: str, below: Any, above: Layer) -> Any:
    """Merge the options of the only source, and then those of sources that `above` names."""
    flat = flatten(above)
    by_name = {dotted: value for dotted, value in flat.items() if "." in dotted}
    own = {option: value for option, value in flat.items() if "." not in option}
    merged = below if by_name and not own else _merge_only_source(key, below, own)
    for dotted, value in by_name.items():
        merged = _set_by_name(key, merged, dotted, value)
    return merged


def _set_by_name(key: str, sources: Any, dotted: str, value: Any) -> Any:
    """Give the sources with one option changed. `dotted` is NAME.OPTION."""
    name, _, option = dotted.rpartition(".")
    entries = [_as_options(entry) for entry in as_list(sources)]
    has_sources = any(entry.keys() & {"path", "stage"} for entry in entries)
    if not has_sources and key != outside_stage(key):
        # The stage takes the sources of the one before, which `stage_settings` knows.
        return _as_options(sources or {}) | {dotted: value}
    names = entry_names(entries) if has_sources else []
    if names.count(name) > 1:
        raise UserError(f"{key} has two sources named {name}.\nGive one of them another `name`.")
    if name not in names:
        hint = f"Its sources are {', '.join(names)}."
        if not names:
            hint = f"Give it sources first. For those of a stage, use stages.STAGE.{key}.{dotted}."
        raise UserError(f"{key} has no source named {name}.\n{hint}")
    if option not in (options := [field.name for field in fields(Source)]):
        hint = suggestion(option, options) or f"The options are {', '.join(options)}."
        raise UserError(f"There is no setting {key}.{dotted}.\n{hint}")
    place = names.index(name)
    # Under another path it keeps its name, so that other keys still find it.
    changed = entries[place] | ({"name": name} if option == "path" else {}) | {option: value}
    if not isinstance(sources, list):
        return changed
    return [*sources[:place], changed, *sources[place + 1 :]]


def _merge_only_source(key: str, below: Any, above: Layer) -> Layer:
    below = {"path": below} if isinstance(below, str) else below
    if names := above.keys() & {"path", "stage"}:
        is_same = isinstance(below, dict) and all(below.get(n) == above[n] for n in names)
        is_unnamed = isinstance(below, dict) and not below.keys() & {"path", "stage"}
        return _merge_mapping(key, below if is_same or is_unnamed else {}, above)
    if isinstance(below, list):
        raise UserError(
            f"{key} is a list of sources.\nName one ({', '.join(entry_names(below))}), as in "
            f"{key}.NAME.max_tokens, or give the whole list again."
        )
    return _merge_mapping(key, below, above)


def _merge_mixer_arguments(layer_types: Any, arguments: Layer) -> list[Any]:
    def is_users(entry: Any) -> bool:
        return isinstance(entry, dict) or "." in str(entry)

    if not any(map(is_users, as_list(layer_types))):
        raise UserError(
            f"{LAYER_TYPES} has no mixer of yours to take {', '.join(arguments)}.\n"
            "Name one in the list, as in [mine.Decay, attention]."
        )
    return [
        _merge_class(LAYER_TYPES, entry, arguments) if is_users(entry) else entry
        for entry in as_list(layer_types)
    ]


def _as_spec(key: str, value: Any) -> ClassSpec:
    """Spell a class's name, or a mapping with loose arguments, as `class_path` and `init_args`."""
    if not isinstance(value, dict):
        return {"class_path": value} if isinstance(value, str) else {}
    loose = _merge_mapping(f"{key}.init_args", {}, value)
    spec: ClassSpec = {
        name: loose.pop(name) for name in ("class_path", "dict_kwargs") if name in loose
    }
    listed = _require_mapping(f"{key}.init_args", loose.pop("init_args", None) or {})
    if arguments := loose | listed:
        spec["init_args"] = arguments
    return spec


def _merge_class(key: str, below: Any, above: Any) -> ClassSpec:
    below = _as_spec(key, below)
    above = _as_spec(key, above if isinstance(above, dict) else str(above))
    paths = {str(spec["class_path"]) for spec in (below, above) if "class_path" in spec}
    if len(paths) > 1:
        return dict(above)
    return _merge_mapping(f"{key}.init_args", below, above)


def _merge_checked_class(key: str, below: ClassSpec | None, above: Any) -> ClassSpec:
    """Refuse an unknown argument at once, since a later class would drop it in silence."""
    if above is None:
        raise UserError(f"{key} is empty.\nName one ({_CHOICES[key]}), or leave the key out.")
    below = below or {}
    spec = _as_spec(key, above if isinstance(above, dict) else str(above))
    path = class_path_of(key, str(spec.get("class_path", below.get("class_path"))))
    try:
        parameters = inspect.signature(import_class(path)).parameters
    except (ValueError, TypeError) as error:
        raise UserError(
            f"{key}: {error}\nUse {_CHOICES[key]}, or the full path of a class of your own."
        ) from error
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    given = spec.get("init_args", {}) | spec.get("dict_kwargs", {})
    for name in given:
        if not takes_any and name not in parameters:
            known = [known for known in parameters if known != "params"]
            hint = suggestion(name, known) or f"It takes {', '.join(known) or 'none'}."
            raise UserError(f"{path} has no setting {key}.{name}.\n{hint}")
    earlier = below.get("init_args", {})
    kept = {name: value for name, value in earlier.items() if takes_any or name in parameters}
    return {"class_path": path, "init_args": _merge_mapping(f"{key}.init_args", kept, given)}
