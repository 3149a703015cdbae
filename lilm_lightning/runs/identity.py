"""Whether two runs are the same, in whole or up to a step.

Resuming, stages, studies and `compare` all ask `identity`. A setting counts as its role in
config/settings.py says. Data, first weights and users' code count by their content, which the run's
facts hold. Run folders, checkpoints and studies store these hashes, so their values never change.
"""

import struct
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Self

from xxhash import xxh3_128

from lilm_lightning.config.settings import (
    decides_result,
    deciding_values,
    default,
    has_role,
    is_under,
)
from lilm_lightning.config.yaml_file import flatten
from lilm_lightning.data.token_cache import digest
from lilm_lightning.redaction import STARS, redact
from lilm_lightning.runs.facts import RunFacts
from lilm_lightning.runs.migrate_identity import upgrade_facts
from lilm_lightning.runs.run_folder import RunFolder

if TYPE_CHECKING:
    from lilm_lightning.data import LilmDataModule
    from lilm_lightning.data.batches.timeline import Stage
    from lilm_lightning.optim import Schedule

SEED = ("seed_everything",)
#: The parts that say where a run began. Its checkpoints pass them on.
ORIGIN = ("init_from.fingerprint", "parent.experiment")
# Stored studies hash these even at their defaults. No new key belongs here.
_ALWAYS_IN_CONDITIONS = (
    *("trainer", "validate_every", "sample_prompts", "sample_tokens", "data.micro_batch_size"),
    *("model.compile", "model.config.activation_checkpointing", "model.config.use_native_gqa"),
)


class Training:
    """What each step of an experiment reads, and at what learning rate. It needs prepared data."""

    def __init__(self, data: "LilmDataModule", schedule: "Schedule", steps: int) -> None:
        self.timeline, self.schedule, self.steps = data.timeline, schedule, steps
        self.holds_out = data.holds_out
        self.stage_parts = [_stage_parts(data, stage) for stage in data.timeline.stages]
        # Control tokens come into use with the first conversation, so they count in its stage.
        tokenizer = data.tokenizer
        if tokenizer.added:
            tokenizer = tokenizer.from_state(tokenizer.state() | {"added": []})
        self.plain_tokenizer = tokenizer.fingerprint
        self._packed_rates = bytearray()

    def lr_factor(self, step: int) -> float:
        """The rate of a step, counted from 1, as a multiple of the optimizer's `lr`."""
        return self.timeline.lr_factor(step, self.schedule, self.steps)

    def milestones(self) -> list[int]:
        """The steps to keep for good: the last of each stage, and the last before each decay."""
        return self.timeline.milestones(self.schedule, self.steps)

    def hash_of_rates(self, until_step: int) -> str:
        """Hash the rates of the first steps. They are computed once, as every save asks."""
        for step in range(len(self._packed_rates) // 4 + 1, until_step + 1):
            self._packed_rates += struct.pack("<f", self.lr_factor(step))
        return xxh3_128(self._packed_rates[: 4 * until_step]).hexdigest()


@dataclass(frozen=True)
class Experiment:
    """A run's settings, with the content that they refer to."""

    settings: dict[str, Any]
    facts: RunFacts
    #: The parts that the release which stored it did not record. They agree with any value.
    unrecorded: Collection[str] = ()
    #: Only an experiment that is about to run has this. `identity` needs it for `until_step`.
    training: Training | None = field(default=None, repr=False)

    @classmethod
    def stored(cls, settings: dict[str, Any], facts: RunFacts) -> Self:
        """The experiment that a checkpoint or a run folder of any format has recorded."""
        return cls(settings, *upgrade_facts(settings, facts))

    @classmethod
    def of_run(cls, run: RunFolder) -> Self:
        return cls.stored(run.settings(), run.facts())

    def with_stars_of(self, stored: dict[str, Any]) -> Self:
        """Star the arguments that `stored` settings have starred, so that any value matches."""
        return replace(self, settings=_with_stars_of(stored, self.settings))

    def require_training(self) -> Training:
        assert self.training is not None, "A stored experiment does not know its steps."
        return self.training

    @cached_property
    def stored_settings(self) -> dict[str, Any]:
        """The settings without secrets, which is how a record has them and how they compare."""
        settings: dict[str, Any] = redact(self.settings)
        return settings

    @cached_property
    def parts(self) -> dict[str, Any]:
        """Everything that decides the result, by flat key."""
        facts, parts = self.facts, deciding_values(self.stored_settings)
        for split in ("train", "val", "test"):
            parts[f"data.{split}"] = list(facts.fingerprints.get(split, {}).values()) or None
            texts = facts.text_fingerprints.get(split, {})
            parts[f"data.{split}.text"] = list(texts.values()) or None
        if not parts["data.test"]:
            parts["data.test_stride"] = None
        parts["data.train.weight"] = _source_weights(self.settings.get("data", {}).get("train"))
        parts["data.tokenizer"] = facts.tokenizer_fingerprint
        parts["stages"] = list(self.settings.get("stages") or ()) or None
        for stage, mixture in facts.stage_mixtures.items():
            parts[f"stages.{stage}.data.train"] = list(map(list, mixture))  # As JSON gives it.
        for key, source_hash in facts.code.items():
            parts[f"code.{key}"] = source_hash
        parts |= facts.objective_inputs
        parts["init_from.fingerprint"] = facts.init_from_fingerprint
        parts["parent.experiment"] = facts.parent_experiment
        return {key: value for key, value in parts.items() if value is not None}


def identity(
    experiment: Experiment,
    until_step: int | None = None,
    match: Literal["schedules", "rates", "bits"] = "rates",
) -> str:
    """A hash that two experiments share if they are the same.

    Args:
        experiment: The settings and their content.
        until_step: Count only what decides the steps up to this one, so that experiments which
            agree that far can share its checkpoint. Without it, the hash is the tag
            `experiment.id`: it covers the whole run and leaves out the seed.
        match: How closely those steps must agree. With "rates", each has the same learning rate.
            "schedules" asks only for schedules with the same arguments, which a run of another
            length stretches. "bits" adds to "rates" all that changes rounding, dropout masks or
            the curves.
    """
    parts = experiment.parts
    if until_step is None:
        return digest({key: value for key, value in parts.items() if key not in SEED})[:16]

    training = experiment.require_training()
    if until_step > training.steps:
        return ""
    from_first_step = {key: value for key, value in parts.items() if _counts_from_first_step(key)}
    from_first_step["data.tokenizer"] = training.plain_tokenizer
    base = digest(from_first_step, training.holds_out)
    begun = [stage for stage in training.timeline.stages if stage.start < until_step]
    stages = [
        [*own, *_objective_of(stage, parts)]
        for stage, own in zip(begun, training.stage_parts, strict=False)
    ]

    if match == "schedules":
        schedules = [_schedule_of(stage, experiment.settings) for stage in begun]
        return digest(base, [[*own, named] for own, named in zip(stages, schedules, strict=True)])
    by_rates = digest(base, stages, training.hash_of_rates(until_step))
    if match == "rates":
        return by_rates
    return digest(by_rates, _conditions(experiment), [stage.micro_batch_size for stage in begun])


def checkpoint_hashes(experiment: Experiment, step: int) -> list[str]:
    """Give what a checkpoint stores, for a later command to tell if its settings lead there."""
    return [identity(experiment, step, "schedules"), identity(experiment, step, "rates")]


def differences(
    one: Experiment, other: Experiment, ignoring: Collection[str] = ()
) -> dict[str, tuple[Any, Any]]:
    """The parts in which two experiments differ, each with both values."""
    found = {}
    for key in one.parts | other.parts:
        if one.parts.get(key) == other.parts.get(key) or is_under(key, ignoring):
            continue
        if not (_is_unknown(one, key) or _is_unknown(other, key)):
            found[key] = one.parts.get(key, default(key)), other.parts.get(key, default(key))
    return found


def is_condition(key: str) -> bool:
    """Whether a part may change in mid-run, though results that differ in it are not pooled."""
    return has_role(key.removeprefix("code."), "condition")


def _is_unknown(experiment: Experiment, key: str) -> bool:
    """Whether the record has stars or nothing in place of this part."""
    starred = [part for part, value in experiment.parts.items() if value == STARS]
    is_missing = key not in experiment.parts and is_under(key, experiment.unrecorded)
    return is_missing or is_under(key, starred)


def _with_stars_of(stored: Any, value: Any) -> Any:
    if isinstance(stored, dict) and isinstance(value, dict):
        return {key: _with_stars_of(stored.get(key), item) for key, item in value.items()}
    return STARS if stored == STARS else value


def _counts_from_first_step(key: str) -> bool:
    """False for a part that counts stage by stage, through the rates, or not before the end."""
    if is_under(key, ("stages", "code.stages", "parent.experiment")):
        return False
    return not (has_role(key, "piecewise") or is_condition(key))


def _conditions(experiment: Experiment) -> dict[str, Any]:
    """The settings that change only rounding, dropout masks or the curves."""
    found = {}
    for key, value in flatten(experiment.stored_settings).items():
        is_label = has_role(key, "label") or is_under(key, ["stages"])
        if is_label or (decides_result(key) and not is_condition(key)):
            continue
        if value != default(key) or is_under(key, _ALWAYS_IN_CONDITIONS):
            found[key] = value
    return found | {key: value for key, value in experiment.parts.items() if is_condition(key)}


def _stage_parts(data: "LilmDataModule", stage: "Stage") -> list[Any]:
    sizes: list[Any] = [stage.seq_len, stage.batch_size, stage.lr_ratio]
    if stage.start == data.tokenizers.chat_start:
        sizes.append(data.tokenizer.added)
    if _overrides_isolation(data, stage):
        sizes.append(data.isolate_documents)
    # The first stage's config is the experiment's own, and counts from the first step.
    config = dict(stage.model) if stage.start else {}
    return [stage.start, sizes, config, data.prepared.mixture(stage)]


def _overrides_isolation(data: "LilmDataModule", stage: "Stage") -> bool:
    """Whether `isolate_documents` departs from the default for a text that the stage reads."""
    if data.isolate_documents is None:
        return False
    scored = data.prepared.split("val") if data.has_split("val") else {}
    texts = [*(data.prepared.train[name] for name in stage.train), *scored.values()]
    return any(text.is_packed != data.isolate_documents for text in texts)


def _objective_of(stage: "Stage", parts: dict[str, Any]) -> list[tuple[str, Any]]:
    """The class, arguments and source of the objective that a later stage names, if it does."""
    if not stage.start:
        return []
    key = stage.key("model.objective")
    # Without the stage's name, which decides nothing.
    return sorted(
        (found.replace(key, "objective"), value)
        for found, value in parts.items()
        if is_under(found, (key, f"code.{key}"))
    )


def _schedule_of(stage: "Stage", settings: dict[str, Any]) -> Any:
    if not stage.start:
        return settings["model"]["schedule"]
    return settings["stages"][stage.name].get("model.schedule")


def _source_weights(sources: Any) -> list[float | None] | None:
    """The weights that a list of sources states. A lone source's weight decides nothing."""
    if not isinstance(sources, list) or len(sources) < 2:
        return None
    weights = [source.get("weight") if isinstance(source, dict) else None for source in sources]
    return weights if any(weights) else None
