"""What each setting affects, read from the `Annotated` on its field.

A key decides the result, and so counts toward the experiment, unless a role says otherwise.

| role | the key |
| --- | --- |
| content | decides by what it leads to, such as a file's text, and not by its own value |
| condition | decides, but a run may go on under another value |
| piecewise | decides stage by stage, through the rates, or not before the end |
| speed | changes only the time, the memory and the rounding |
| placement | says which devices run it, so a checkpoint does not pass it on |
| record | changes only what is measured, logged or shown |
| label | leaves no trace in the weights or in the curves |
| shorthand | stands for other keys, which a run records in its place |

These may stand beside any of them:

| role | the key |
| --- | --- |
| stage | may be changed by a stage |
| same_weights | is of `model.config`, and the same weights fit whatever its value |
| retention | says which checkpoints are kept |
| local | is not taken from someone else's checkpoint |
| scoring, validate, test | is in the help of both `validate` and `test`, or of that one |
| ("limit", N) | is refused above N |
"""

import inspect
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Annotated, Any, get_args, get_origin

from lightning.pytorch import Trainer

from lilm_lightning.config.flat_settings import flatten
from lilm_lightning.config.settings import TRAINER_DEFAULTS, ModelSettings, Settings
from lilm_lightning.data import LilmDataModule
from lilm_lightning.model import LilmConfig

#: By the prefix of its keys, the class that declares each section.
SECTIONS: dict[str, type] = {
    "": Settings,
    "model.config.": LilmConfig,
    "model.": ModelSettings,
    "data.": LilmDataModule,
    "trainer.": Trainer,
}
#: The keys that are chosen by class, each with its default.
DEFAULT_CLASSES = {
    "model.optimizer": "lilm_lightning.optim.AdamW",
    "model.schedule": "lilm_lightning.optim.Cosine",
    "model.objective": "lilm_lightning.objectives.NextToken",
}

_NOT_DECIDING = ("speed", "placement", "record", "label", "shorthand")

# Lightning's signature cannot carry our roles.
_TRAINER_ROLES: dict[str, tuple[Any, ...]] = {
    "max_steps": ("piecewise", ("limit", 10**12)),
    "max_epochs": ("piecewise", ("limit", 10**9)),
    "min_steps": ("piecewise",),
    "max_time": ("piecewise",),
    "limit_val_batches": ("piecewise",),
    "gradient_clip_val": (),
    "gradient_clip_algorithm": (),
    "precision": ("condition", "scoring"),
    "callbacks": ("condition", "local"),
    "accelerator": ("placement", "local", "scoring"),
    "strategy": ("placement", "local", "scoring"),
    "devices": ("placement", "local", "scoring", ("limit", 2**10)),
    "num_nodes": ("placement", "local", "scoring", ("limit", 2**16)),
    "default_root_dir": ("label", "local", "scoring"),
    "logger": ("label", "local", "scoring"),
    "log_every_n_steps": ("record",),
    "deterministic": ("record",),
    "enable_checkpointing": ("record",),
    "enable_progress_bar": ("record",),
    "num_sanity_val_steps": ("record",),
}
_OTHER_TRAINER_ROLES = ("record", "local")

# Stored identities include these even at their defaults. No new key belongs here.
_ALWAYS_IN_IDENTITY = (
    *("seed_everything", "model.optimizer", "model.schedule", "data.seq_len", "data.batch_size"),
    *("data.val_fraction", "data.val_max_bytes", "trainer.max_steps", "trainer.gradient_clip_val"),
)


@dataclass(frozen=True)
class Field:
    """The declaration of one key."""

    type: Any
    default: Any
    roles: frozenset[str]
    limit: int | None = None


def _field(annotation: Any, default: Any, marks: Iterable[Any] = ()) -> Field:
    if get_origin(annotation) is Annotated:
        annotation, *marks = get_args(annotation)
    options: dict[str, int] = dict(mark for mark in marks if isinstance(mark, tuple))
    roles = frozenset(mark for mark in marks if isinstance(mark, str))
    return Field(annotation, default, roles, options.get("limit"))


def _declared_fields() -> Iterator[tuple[str, Field]]:
    for prefix, declarer in SECTIONS.items():
        factories = {}
        if is_dataclass(declarer):
            factories = {each.name: each.default_factory for each in fields(declarer)}
        for name, parameter in inspect.signature(declarer).parameters.items():
            key, default = prefix + name, parameter.default
            if callable(factory := factories.get(name)):
                default = factory()
            if declarer is Trainer:
                marks = _TRAINER_ROLES.get(name, _OTHER_TRAINER_ROLES)
                yield key, _field(parameter.annotation, TRAINER_DEFAULTS.get(name, default), marks)
            elif f"{key}." not in SECTIONS:
                yield key, _field(parameter.annotation, DEFAULT_CLASSES.get(key, default))


#: Every key, such as `data.seq_len`. A class's arguments and a source's options lie under these.
FIELDS = dict(_declared_fields())
# The one argument of a class that has a role of its own.
_WITH_ROLES = FIELDS | {
    "model.optimizer.lr": replace(FIELDS["model.optimizer"], roles=frozenset({"stage"}))
}


def is_under(key: str, sections: Collection[str]) -> bool:
    """Say whether a flat key is one of `sections`, or lies inside one."""
    return any(f"{key}.".startswith(f"{section}.") for section in sections)


def outside_stage(key: str) -> str:
    """Turn `stages.NAME.data.seq_len` into `data.seq_len`. Other keys stay as they are."""
    return re.sub(r"^stages\.[^.]+\.(?=(model|data)(\.|$))", "", key)


def has_role(key: str, *roles: str) -> bool:
    """Say whether a flat key, or a key that it lies under, has any of `roles`."""
    return any(is_under(spelling, keys_with(*roles)) for spelling in (key, outside_stage(key)))


def keys_with(*roles: str) -> tuple[str, ...]:
    """List the keys that have any of `roles`."""
    return tuple(key for key, field in _WITH_ROLES.items() if not field.roles.isdisjoint(roles))


def decides_result(key: str) -> bool:
    """Say whether a flat key counts toward the experiment."""
    is_setting = is_under(key, ("model", "data", *FIELDS))
    return is_setting and not has_role(key, *_NOT_DECIDING)


def default(key: str) -> Any:
    """Give the declared default of a flat key, or None if it has none."""
    return FIELDS[key].default if key in FIELDS else None


def limit(key: str) -> int | None:
    """Give the largest value that a flat key takes, or None if there is no limit."""
    if re.fullmatch(r"stages\.[^.]+\.steps", key):
        key = "trainer.max_steps"
    field = FIELDS.get(outside_stage(key))
    return field.limit if field else None


def deciding_values(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Pick the flat keys whose own values decide the result.

    Those at their defaults are left out, so that a release with a new key changes no identity.
    """
    return {
        key: value
        for key, value in flatten(settings).items()
        if decides_result(key) and not has_role(key, "content") and value is not None
        if value != default(key) or key in _ALWAYS_IN_IDENTITY
    }
