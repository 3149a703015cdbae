"""What is known about a run beside its settings, as one typed record.

run.json, a checkpoint's `experiment` entry and MLflow store the record as string tags. Each field
names its tag, and only `to_tags` and `from_tags` know that form. A `*` in a tag stands for the keys
of a dict. A field that is None or empty has no tag.
"""
# ruff: noqa: RUF009 (`_tag` is `field`, so no default is shared)

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, Self


class _Codec(NamedTuple):
    read: Callable[[str], Any]
    write: Callable[[Any], str]


def _read_by_step(text: str) -> dict[int, Any]:
    return {int(step): value for step, value in dict(json.loads(text)).items()}


_TEXT = _Codec(str, str)
_INT = _Codec(int, str)
_FLOAT = _Codec(float, "{:g}".format)
_ROUNDED = _Codec(float, "{:.4g}".format)
_JSON = _Codec(json.loads, json.dumps)
_BY_STEP = _Codec(_read_by_step, json.dumps)


def _tag(name: str, codec: _Codec = _TEXT, empty: Callable[[], Any] = lambda: None) -> Any:
    return field(default_factory=empty, metadata={"tag": name, "codec": codec})


@dataclass
class RunFacts:
    #: fit, validate, test, evaluate or sweep.
    command: str | None = _tag("command")
    #: The hash of the run's identity without its seed. A run of format 1 has none.
    experiment_id: str | None = _tag("experiment.id")
    #: The metric that `keep_best` or the study names, if either does.
    ranked_by: str | None = _tag("ranked_by")

    # The model.
    parameters: int | None = _tag("model.parameters", _INT)
    flops_per_token: int | None = _tag("model.flops_per_token", _INT)
    size: float | None = _tag("size", _FLOAT)
    tokens_per_parameter: float | None = _tag("tokens_per_parameter", _FLOAT)
    #: By a setting that names classes, such as `model.optimizer`, a hash of the user's source.
    code: dict[str, str] = _tag("code.*", _TEXT, dict)
    #: By a key under an objective, a hash of a teacher's weights or of the columns for a reward.
    objective_inputs: dict[str, str] = _tag("fingerprint.*", _TEXT, dict)

    # The data.
    tokenizer_fingerprint: str | None = _tag("data.tokenizer.fingerprint")
    #: By source, how often the run will have read it.
    epochs: dict[str, float] = _tag("data.epochs.*", _ROUNDED, dict)
    #: By split and source, a hash of the tokens.
    fingerprints: dict[str, dict[str, str]] = _tag("data.*.fingerprint", _JSON, dict)
    #: By evaluation split and source, a hash that no tokenizer changes.
    text_fingerprints: dict[str, dict[str, str]] = _tag("data.*.text_fingerprint", _JSON, dict)
    #: A [step, batches] pair for each time that the run or an ancestor passed over batches.
    skips: list[list[int]] = _tag("data.skips", _JSON, list)
    #: The last `data.skip_batches` that was obeyed, so that a flag that stays counts only once.
    skipped_batches: int | None = _tag("data.skipped_batches", _INT)

    # The stages.
    #: By stage, the fingerprints and weights of its sources.
    stage_mixtures: dict[str, Any] = _tag("data.stages", _JSON, dict)
    #: By stage, its steps in words.
    stage_steps: dict[str, str] = _tag("stage.*", _TEXT, dict)
    #: How many steps of a staged run were trained under other settings than it now has.
    steps_under_earlier_settings: int | None = _tag("stages.taken_otherwise", _INT)

    # The checkpoint that the run branched from.
    parent_run: str | None = _tag("parent.run")
    parent_checkpoint: str | None = _tag("parent.checkpoint")
    #: A hash of how the parent got there, unless this run's settings would have done the same.
    parent_experiment: str | None = _tag("parent.experiment")

    # The weights that the run or its first ancestor began with.
    #: As the user typed it.
    init_from: str | None = _tag("init_from.given")
    init_from_fingerprint: str | None = _tag("init_from.fingerprint")
    #: The `model_type` of the Hugging Face model that they descend from.
    imported_model_type: str | None = _tag("init_from.model_type")

    # Checkpoints and resumes.
    upload_checkpoints: bool | None = _tag("upload_checkpoints", _JSON)
    #: By retention setting, a pair whose first item is its value.
    retention: dict[str, Any] = _tag("retention", _JSON, dict)
    #: By the resume's number, from "1", its step and the settings that it changed.
    resumes: dict[str, dict[str, Any]] = _tag("resume.*", _JSON, dict)

    # What a run that only scores has scored.
    scored_tokens: int | None = _tag("scored.tokens", _INT)
    scored_flops: int | None = _tag("scored.flops", _INT)
    averaged_steps: list[int] = _tag("average.steps", _JSON, list)

    # The study that the run is part of.
    study: str | None = _tag("study")
    #: The id of the run that stands for the whole study.
    study_run: str | None = _tag("study.run")
    study_variant: str | None = _tag("study.variant")
    study_rung: str | None = _tag("study.rung")
    study_version: str | None = _tag("study.version")
    #: tuning or comparison.
    study_stage: str | None = _tag("study.stage")
    #: By the step at which a stage ends, a key that runs share if they train alike until then.
    study_trunks: dict[int, str] | None = _tag("study.trunks", _BY_STEP)
    study_uses_mlflow: bool | None = _tag("study.uses_mlflow", _JSON)

    #: Hashes by which a later command knows that the user chose the run's classes.
    owner: dict[str, str] = _tag("owner.*", _TEXT, dict)
    #: The tags that are only shown: the user's own, the hardware and the library versions.
    labels: dict[str, str] = field(default_factory=dict)

    def validates_like(self, other: "RunFacts") -> bool:
        ours, theirs = (facts.fingerprints.get("val", {}).values() for facts in (self, other))
        return list(ours) == list(theirs)

    def to_tags(self) -> dict[str, str]:
        tags = dict(self.labels)
        for name, tag, codec in _TAGGED_FIELDS:
            value = getattr(self, name)
            if "*" in tag:
                tags |= {tag.replace("*", key): codec.write(item) for key, item in value.items()}
            elif value != getattr(_NO_FACTS, name):
                tags[tag] = codec.write(value)
        return tags

    def internal_tags(self) -> set[str]:
        """Name the tags that only the program reads, which MLflow does not show."""
        internal = {name: getattr(self, name) for name in _INTERNAL_FIELDS}
        # Any other, such as `owner.team`, is a user's own tag.
        owner = {key: self.owner[key] for key in self.owner.keys() & _OWNER_KEYS}
        return set(RunFacts(**internal, owner=owner).to_tags())

    @classmethod
    def from_tags(cls, tags: Mapping[str, str]) -> Self:
        facts = cls()
        for tag, text in tags.items():
            if not facts._read_tag(tag, text):
                facts.labels[tag] = text
        return facts

    def _read_tag(self, tag: str, text: str) -> bool:
        """Set the first field that the tag fits, and say whether there was one."""
        for name, pattern, codec in _TAGGED_FIELDS:
            before, star, after = pattern.partition("*")
            if not tag.startswith(before):
                continue
            key = "(.+)" if star else ""
            if not (match := re.fullmatch(re.escape(before) + key + re.escape(after), tag)):
                continue
            # A user's own tag may have the name of one of ours, such as `size: large`.
            with suppress(ValueError, TypeError):
                value = codec.read(text)
                if codec.write(value) != text:
                    continue
                if star:
                    getattr(self, name)[match[1]] = value
                else:
                    setattr(self, name, value)
                return True
        return False


_INTERNAL_FIELDS = (
    *("flops_per_token", "text_fingerprints", "skipped_batches", "stage_mixtures"),
    *("steps_under_earlier_settings", "parent_experiment", "upload_checkpoints", "retention"),
    *("study_run", "study_version", "study_trunks", "study_uses_mlflow"),
)
_OWNER_KEYS = ("user", "folder", "signature")
_NO_FACTS = RunFacts()
_TAGGED_FIELDS: list[tuple[str, str, _Codec]] = [
    (entry.name, entry.metadata["tag"], entry.metadata["codec"])
    for entry in fields(RunFacts)
    if entry.metadata
]
