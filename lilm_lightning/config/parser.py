"""From layers of settings to `Settings`: one merge, then one parse that checks the types.

jsonargparse does the typing and fills in each class's defaults. The parse imports the classes
that the layers name, apart from those of `model.config`. So a layer from someone else's checkpoint
must be cleared of them first.
"""

import copy
import json
import math
import os
import re
from argparse import ArgumentError
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, make_dataclass
from functools import cache
from pathlib import Path
from types import NoneType
from typing import Any, get_args

import yaml
from jsonargparse import ArgumentParser, Namespace, get_loader, set_loader
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import LightningEnum
from torch.optim import Optimizer
from yaml.representer import SafeRepresenter

from lilm_lightning.config import sizing, stage_settings
from lilm_lightning.config.layers import (
    CLASS_KEYS,
    TRAINER_CLASS_KEYS,
    Layer,
    as_list,
    class_path_of,
    class_paths,
    given_keys,
    merge,
    no_such_setting,
)
from lilm_lightning.config.settings import (
    FIELDS,
    EvaluateSettings,
    ModelSettings,
    Settings,
    default,
    limit,
    root_folder,
)
from lilm_lightning.config.yaml_file import flatten, listed_names, load_yaml, local_path
from lilm_lightning.errors import UserError
from lilm_lightning.model import import_class
from lilm_lightning.optim import ParameterGroups, Schedule
from lilm_lightning.redaction import redact, without_redacted


def _load_keeping_text(text: str) -> Any:
    """Keep `---` or `# x` as text. jsonargparse reads each string as YAML, where they are None."""
    load_yaml(text)  # Its loader has no limit on aliases.
    value = get_loader("yaml")(text)
    return text if value is None and text.strip() != "null" else value


set_loader("lilm", _load_keeping_text, exceptions=(yaml.YAMLError, ValueError))
# Timer's default interval is one of these, and settings that hold it could not be written down.
SafeRepresenter.add_multi_representer(LightningEnum, lambda to, it: to.represent_str(it.value))


@dataclass(frozen=True)
class Lookup:
    """The settings that lead to a checkpoint or to first weights, whose own go underneath."""

    name: str | None
    ckpt_path: str | None
    init_from: str | None
    root: Path
    upload_checkpoints: bool
    #: Its class path.
    optimizer: str


def peek(layers: Sequence[Layer]) -> Lookup:
    """Read the few settings that are needed before the parse. It imports nothing."""
    given = given_keys(layers)

    def text(key: str) -> str | None:
        return None if given.get(key) is None else str(given[key])

    optimizer = text("model.optimizer") or default("model.optimizer")
    return Lookup(
        name=text("name"),
        ckpt_path=text("ckpt_path"),
        init_from=text("model.init_from"),
        root=root_folder(given.get("trainer.default_root_dir")),
        upload_checkpoints=given.get("upload_checkpoints") is True,
        optimizer=class_path_of("model.optimizer", optimizer),
    )


def parse(
    layers: Sequence[Layer], *, flags: Layer | None = None, default_name: str | None = None
) -> Settings:
    """Merge and check the layers, and resolve `size` and `stages`.

    `flags` is what was said last, and is among the layers too. No stage may overrule it.
    """
    merged = merge(layers)
    stages = merged.pop("stages", {})
    values = _typed(merged)
    if values[sizing.SIZE] is not None:
        config, given = values["model"]["config"], merged["model"].get("config", {})
        config |= sizing.shape(values[sizing.SIZE], {key: config[key] for key in given})
    if stages:
        recorded, first = stage_settings.resolve(values, stages, _typed)
        stage_settings.refuse_overruled(recorded, layers, flags or {}, values["trainer"])
        steps = sum(stage["steps"] for stage in recorded.values())
        # The first stage's settings become the experiment's own.
        values |= {"model": first["model"], "data": first["data"], "stages": recorded}
        values["trainer"] |= {"max_steps": steps, "max_epochs": None}
    values["name"] = values["name"] or default_name or "lilm"
    values["tags"] = values["tags"] or {}
    values["model"] = ModelSettings(**values["model"])
    values["evaluate"] = EvaluateSettings(**values["evaluate"])
    settings = Settings(**values)
    _check(settings)
    return settings


def print_config(settings: Settings) -> None:
    """Print the settings as a config file that gives the same experiment."""
    shown = settings.as_dict()
    shown.update(ckpt_path=settings.ckpt_path, tags=settings.tags)
    # The shape has followed from `size` already.
    shown |= {sizing.SIZE: None, sizing.TOKENS: settings.tokens_per_parameter}
    if settings.tokens_per_parameter:  # The length has yet to follow from it.
        shown["trainer"]["max_steps"] = -1
    print(yaml.safe_dump(redact(shown), sort_keys=False, allow_unicode=True), end="")


def instantiate(settings: Settings, key: str) -> Any:
    """Make the object that one of `CLASS_KEYS` names, or for `trainer` the Trainer's arguments.

    For the optimizer, that is a function of the parameter groups.
    """
    section, _, name = key.partition(".")
    values = {name: getattr(settings.model, name)} if name else settings.trainer
    with blame(key):
        parsed = argument_parser().parse_object({section: copy.deepcopy(values)})
        objects = argument_parser().instantiate(Namespace({key: parsed[key]}), False)[key]
    return objects if name else dict(vars(objects))


@contextmanager
def blame(key: str) -> Iterator[None]:
    """Report the ValueError with which a class refuses its arguments as a fault in `key`."""
    try:
        yield
    except (ValueError, ImportError, MisconfigurationException, ArgumentError) as error:
        raise UserError(f"In {key}: {_reasons(str(error))}") from error


@cache
def argument_parser() -> ArgumentParser:
    """Give jsonargparse's parser for every key."""
    parser = ArgumentParser(
        prog="lightning fit", exit_on_error=False, parser_mode="lilm", dump_header=None
    )
    for key, field in FIELDS.items():
        if key not in CLASS_KEYS and not key.startswith("trainer."):
            parser.add_argument(f"--{key}", type=field.type, default=field.default)
    classes = {
        "optimizer": Callable[[ParameterGroups], Optimizer],
        "schedule": Schedule,
        # By its path, as an objective may load checkpoints, which lie above the settings.
        "objective": import_class("lilm_lightning.objectives.Objective"),
    }
    declared = make_dataclass("Classes", [(name, kind, None) for name, kind in classes.items()])
    # A user's class may lack type annotations.
    parser.add_class_arguments(declared, "model", fail_untyped=False, as_group=False)
    parser.add_class_arguments(Trainer, "trainer", fail_untyped=False, instantiate=False)
    parser.set_defaults({key: default(key) for key in FIELDS if key.startswith("trainer.")})
    parser.set_defaults({"model.config.vocab_size": None})  # It follows the tokenizer.
    return parser


def _typed(merged: Layer) -> dict[str, Any]:
    """Check the types of a merged layer and fill in the defaults. It gives plain values."""
    merged = without_redacted(merged)
    if isinstance(merged.get("name"), int | float):
        merged["name"] = str(merged["name"])
    for key in ("answers", "tasks"):  # As `evaluate --tasks` takes them: with commas between.
        if isinstance(names := merged.get("evaluate", {}).get(key, []), str | None):
            merged["evaluate"][key] = listed_names([names or ""])
    _import_classes(merged)
    parser = argument_parser()
    try:
        parsed = parser.parse_object(merged)
    except ArgumentError as error:
        raise _explain(str(error)) from error
    dumped = parser.dump(parsed, format="json", skip_unset=False, skip_validation=True)
    values: dict[str, Any] = json.loads(dumped)
    return values


def _import_classes(merged: Layer) -> None:
    """Import by our own rule, which looks in the working folder and says why an import failed."""
    for key in (*CLASS_KEYS, *TRAINER_CLASS_KEYS):
        section, _, name = key.partition(".")
        value = merged.get(section, {}).get(name)
        for path in (*as_list(value), *class_paths(value)):
            if isinstance(path, str) and re.fullmatch(r"\w+(\.\w+)+", path):
                with blame(key):
                    import_class(path)


def _explain(complaint: str) -> UserError:
    """Cut jsonargparse's complaint down to the key and what is wrong with it."""
    path = list(dict.fromkeys(re.findall(r'Parser key "([^"]+)"', complaint)))
    unknown = re.search(
        r"Group '(.+)' does not accept option '(.+?)'|Option '(.+)' is not accepted", complaint
    )
    if unknown:
        return no_such_setting(".".join([*path, *filter(None, unknown.groups())]))
    if not path:
        return UserError(_reasons(complaint))
    detail = complaint.rpartition(f'Parser key "{path[-1]}":')[2]
    if len(path) > 1:  # A class's argument. The later lines are about the class.
        detail = detail.strip().partition("\n")[0]
    return UserError(f"{'.'.join(path)} has a value that does not fit.\n{_reasons(detail)}")


def _reasons(complaint: str) -> str:
    """Pick the few lines that tell. A union type complains once for each of its members."""
    lines = re.findall(r"^\s*- (.+)", complaint, re.MULTILINE) or complaint.strip().splitlines()
    telling = dict.fromkeys(line.strip()[:300] for line in lines if "NoneType" not in line)
    return "\n".join(list(telling)[:3])


def _check(settings: Settings) -> None:
    """Refuse, before any work, what has the right type but no machine can meet."""
    for key, value in flatten(settings.as_dict()).items():
        _require_at_most(key, value, limit(key))
        if value is None and not _takes_null(key):
            raise UserError(f"{key} is empty.\nGive a value, or leave the key out.")
    name, seed = settings.name, settings.seed_everything
    if name in (".", "..") or any(character in name for character in "/\\\0"):
        raise UserError(f"name is {name!r}, but it names a folder. Leave out slashes.")
    if not 0 <= seed < 2**32:
        raise UserError(f"seed_everything is {seed}. Give a number from 0 to {2**32 - 1}.")
    if (tokens := settings.tokens_per_parameter) is not None and not 0 < tokens < math.inf:
        raise UserError(f"{sizing.TOKENS} is {tokens:g}.\nGive a number above 0, as in 20.")
    if bpe := re.fullmatch(r"bpe: ?(\d+)", str(settings.data["tokenizer"])):
        _require_at_most("The size in data.tokenizer", bpe[1], limit("model.config.vocab_size"))
    root_folder(settings.trainer["default_root_dir"])
    local_path("LILM_CACHE", os.environ.get("LILM_CACHE", ""))


def _takes_null(key: str) -> bool:
    """Say whether a key's type has None. jsonargparse lets None pass for any type."""
    if key not in FIELDS or key == "model.config.vocab_size":
        return True
    return NoneType in get_args(FIELDS[key].type)


def _require_at_most(key: str, value: Any, most: int | None) -> None:
    if most is not None and str(value).isdecimal() and int(value) > most:
        raise UserError(f"{key} is {int(value):,}, and the limit is {most:,}.\nGive less.")
