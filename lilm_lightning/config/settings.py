"""The settings of a command, and what each of them affects.

Each key is declared once, with its type, default, meaning and roles: here, in `LilmConfig`, in
`DataSettings` or in `TrainerSettings`. The roles are the marks in its `Annotated`.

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
| stock | is of `model.config`, and stock exports carry it or need not. Others must be defaults |
| retention | says which checkpoints are kept |
| local | is not taken from someone else's checkpoint |
| scoring, validate, test | is in the help of both `validate` and `test`, or of that one |
| ("limit", N) | is refused above N |
"""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import MISSING, asdict, dataclass, field, fields, replace
from functools import cache
from pathlib import Path
from typing import Annotated, Any, TypedDict, cast, get_args, get_origin

from jsonargparse.typing import NonNegativeInt, PositiveInt

from lilm_lightning.config.trainer_settings import TrainerSettings
from lilm_lightning.config.yaml_file import flatten, listed_names, local_path
from lilm_lightning.data.settings import DataSettings
from lilm_lightning.errors import UserError
from lilm_lightning.model import LilmConfig

#: A `class_path` and, if the class takes any, its `init_args`.
ClassSpec = dict[str, Any]


class Lora(TypedDict, total=False):
    """The keys of `model.lora`. An adapter's output is multiplied by alpha / rank."""

    rank: int | None
    alpha: float | None
    targets: str | list[str] | None


def checked_tuning(
    train_only: str | list[str] | None, lora: Lora | None
) -> tuple[list[str] | None, Lora | None]:
    """Spell `train_only` and `lora` in one way, so that the same experiment has one identity."""

    def listed(patterns: Any) -> list[str] | None:
        return (
            list(listed_names([patterns]) if isinstance(patterns, str) else patterns or ()) or None
        )

    given: dict[str, Any] = dict(lora or {})
    if unknown := given.keys() - Lora.__annotations__:
        raise UserError(
            f"There is no setting model.lora.{min(unknown)}.\nGive rank, alpha, targets."
        )
    given["targets"] = listed(given.get("targets"))
    given = {key: value for key, value in given.items() if value is not None}
    if given and "rank" not in given:
        raise UserError("model.lora has no rank.\nGive one, such as 16, or set model.lora to null.")
    if given.get("alpha") == given.get("rank"):
        given.pop("alpha", None)
    return listed(train_only), cast(Lora, given) or None


@dataclass
class ModelSettings:
    """The `model` section. Its `config` holds the fields of `LilmConfig`.

    Args:
        optimizer: AdamW, Muon, ScaledMuon or a class path. It has .lr.
        schedule: Cosine, WarmupStableDecay, or a class path.
        objective: NextToken, Distill, DPO, GRPO, or a class path.
        init_from: First weights: a run, file, export or Hub model.
        compile: Compile each layer and the loss with torch.compile.
        train_only: Patterns of the parameters to train, as in layers.5.
        lora: Adapters: model.lora.rank, .alpha and .targets.
    """

    config: dict[str, Any]
    optimizer: ClassSpec
    schedule: Annotated[ClassSpec, "piecewise", "stage"]
    objective: Annotated[ClassSpec, "stage"]
    init_from: Annotated[str | None, "content", "scoring"] = None
    compile: Annotated[bool, "speed"] = False
    train_only: str | list[str] | None = None
    lora: Lora | None = None

    def __post_init__(self) -> None:
        self.train_only, self.lora = checked_tuning(self.train_only, self.lora)


@dataclass
class EvaluateSettings:
    """The `evaluate` section: what is scored beside the loss.

    Args:
        answers: Scorers of the answers to held-out conversations: exact_match, json_match or the
            path of a function.
        max_new_tokens: The longest answer. By default, twice the longest held-out one.
        tasks: Tasks of lm-evaluation-harness.
        every: Optimizer steps between runs of the tasks. By default, validate_every.
        include_path: A folder of your own task YAMLs.
        num_fewshot: Examples in a task's prompt. By default, as many as it says.
        limit: Ask only so many questions of each task, and of each source.
    """

    answers: Annotated[list[str], "record", "scoring"] = field(default_factory=list)
    max_new_tokens: Annotated[PositiveInt | None, "record", "scoring", ("limit", 2**24)] = None
    tasks: Annotated[list[str], "record"] = field(default_factory=list)
    every: Annotated[PositiveInt | None, "record"] = None
    include_path: Annotated[str | None, "record", "local"] = None
    num_fewshot: Annotated[NonNegativeInt | None, "record"] = None
    limit: Annotated[PositiveInt | None, "record", "scoring"] = None


@dataclass(kw_only=True)
class Settings:
    """Plain values only. `data` and `trainer` hold the arguments of LilmDataModule and Trainer.

    Args:
        name: Names the run. By default, as the first config file.
        seed_everything: Fixes the initial weights, the data order and dropout.
        ckpt_path: A checkpoint, a run, runs:/ID, `last` or OWNER/NAME.
        size: Layers, from which the rest follows. 16 is lilm1-200m.
        tokens_per_parameter: The run's length, by the model's size.
        stages: By name, each stage's `steps` and what changes there.
        tags: Tags for the MLflow run.
        validate_every: Optimizer steps between validations.
        checkpoint_every: Optimizer steps between checkpoints.
        keep_checkpoints: The newest so many are kept, and the best.
        keep_best: The metric that says which is best, if not val/loss.
        keep_every: Keep a checkpoint at each multiple of this.
        upload_checkpoints: Send checkpoints to the MLflow run's artifacts.
        hang_timeout: Seconds that a rank waits for the others in a step.
        sample_prompts: Prompts to continue at each validation.
        sample_tokens: The most tokens to add to each prompt.
        average: Score the mean of the last so many checkpoints.
    """

    name: Annotated[str, "label", "scoring"] = ""
    seed_everything: int = 0
    model: ModelSettings
    data: dict[str, Any]
    trainer: dict[str, Any]
    evaluate: EvaluateSettings = field(default_factory=EvaluateSettings)
    ckpt_path: Annotated[str | None, "label", "local", "scoring"] = None
    size: Annotated[int | None, "shorthand", "local"] = None
    tokens_per_parameter: Annotated[float | None, "shorthand", "local"] = None
    stages: Annotated[dict[str, Any], "piecewise"] = field(default_factory=dict)
    tags: Annotated[dict[str, str], "label", "local", "scoring"] = field(default_factory=dict)
    validate_every: Annotated[PositiveInt, "record"] = 500
    checkpoint_every: Annotated[PositiveInt, "label"] = 500
    keep_checkpoints: Annotated[PositiveInt, "label", "retention"] = 3
    keep_best: Annotated[str | None, "label"] = None
    keep_every: Annotated[PositiveInt | None, "label", "retention"] = None
    upload_checkpoints: Annotated[bool, "label", "retention", "local"] = False
    hang_timeout: Annotated[PositiveInt, "label", "local"] = 600
    sample_prompts: Annotated[list[str], "record"] = field(default_factory=list)
    sample_tokens: Annotated[PositiveInt, "record", ("limit", 2**24)] = 100
    average: Annotated[PositiveInt, "local", "scoring"] = 1

    @property
    def root(self) -> Path:
        """The folder that run folders go in."""
        return root_folder(self.trainer["default_root_dir"])

    def as_dict(self) -> dict[str, Any]:
        """Copy the settings that a run records. They parse back to the same experiment."""
        settings = asdict(self)
        for key in ("ckpt_path", "tags", "size", "tokens_per_parameter"):
            del settings[key]
        for key in ("average", "stages", "keep_best"):
            if settings[key] == default(key):
                del settings[key]
        for key in ("train_only", "lora"):
            if settings["model"][key] is None:
                del settings["model"][key]
        if self.evaluate == EvaluateSettings():
            del settings["evaluate"]
        return settings


def root_folder(value: Any) -> Path:
    """Read the value of `trainer.default_root_dir`, which may be None."""
    folder = value or TrainerSettings.default_root_dir
    return local_path("trainer.default_root_dir", str(folder))


#: By the prefix of its keys, the class that declares each section.
SECTIONS: dict[str, type] = {
    "": Settings,
    "model.config.": LilmConfig,
    "model.": ModelSettings,
    "data.": DataSettings,
    "trainer.": TrainerSettings,
    "evaluate.": EvaluateSettings,
}
#: The keys that are chosen by class, each with its default.
DEFAULT_CLASSES = {
    "model.optimizer": "lilm_lightning.optim.AdamW",
    "model.schedule": "lilm_lightning.optim.Cosine",
    "model.objective": "lilm_lightning.objectives.NextToken",
}

_NOT_DECIDING = ("speed", "placement", "record", "label", "shorthand")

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


def _field(annotation: Any, default: Any) -> Field:
    marks: list[Any] = []
    if get_origin(annotation) is Annotated:
        annotation, *marks = get_args(annotation)
    options: dict[str, int] = dict(mark for mark in marks if isinstance(mark, tuple))
    roles = frozenset(mark for mark in marks if isinstance(mark, str))
    return Field(annotation, default, roles, options.get("limit"))


def _declared_fields() -> Iterator[tuple[str, Field]]:
    for prefix, declarer in SECTIONS.items():
        for each in fields(declarer):
            key = prefix + each.name
            default = each.default if each.default_factory is MISSING else each.default_factory()
            if f"{key}." not in SECTIONS:
                yield key, _field(each.type, DEFAULT_CLASSES.get(key, default))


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


@cache
def has_role(key: str, *roles: str) -> bool:
    """Say whether a flat key, or a key that it lies under, has any of `roles`."""
    return any(is_under(spelling, keys_with(*roles)) for spelling in (key, outside_stage(key)))


def keys_with(*roles: str) -> tuple[str, ...]:
    """List the keys that have any of `roles`."""
    return tuple(key for key, each in _WITH_ROLES.items() if not each.roles.isdisjoint(roles))


@cache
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
    declared = FIELDS.get(outside_stage(key))
    return declared.limit if declared else None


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
