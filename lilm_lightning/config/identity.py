"""Whether two runs are the same experiment. Resume, sweep, compare and the tags all ask here."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

from lilm_lightning.config.flat_settings import flatten
from lilm_lightning.data.token_cache import digest
from lilm_lightning.model import LilmConfig
from lilm_lightning.redaction import redact

SEED = ("seed_everything",)
#: A run may go on under others, but results under different ones are not pooled.
CONDITIONS = ("trainer.precision", "trainer.callbacks", "code.trainer.callbacks")
#: Where a run starts, which its checkpoints pass on.
START_TAGS = ("init_from.fingerprint", "parent.experiment")

_DECIDING_TRAINER_KEYS = (
    *("max_steps", "min_steps", "max_epochs", "max_time", "limit_val_batches"),
    *("gradient_clip_val", "gradient_clip_algorithm", "precision", "callbacks"),
)
_SPEED_KEYS = (
    *("model.compile", "model.config.activation_checkpointing", "model.config.use_native_gqa"),
    "data.micro_batch_size",
)
# The tags have these by content, or as part of where the run starts.
_KNOWN_BY_CONTENT = (
    *("data.train", "data.val", "data.test", "data.tokenizer", "data.chat_template"),
    *("model.init_from", "data.skip_batches"),
)


def is_under(key: str, sections: Collection[str]) -> bool:
    return any(f"{key}.".startswith(f"{section}.") for section in sections)


def decides_result(key: str) -> bool:
    """False for a flat key that says only where, how fast or with what records a run is made."""
    key = re.sub(r"^stages\.[^.]+\.(?=(model|data)\.)", "", key)
    section, _, rest = key.partition(".")
    if section == "trainer":
        return is_under(rest, _DECIDING_TRAINER_KEYS)
    return section in ("model", "data", "stages", "average", *SEED) and not is_under(
        key, _SPEED_KEYS
    )


@dataclass(frozen=True)
class Identity:
    """Everything that decides a result. Data, first weights and users' code count by content."""

    parts: dict[str, Any]
    #: Format 1 does not record all that counts now, and knows `init_from` only by its path.
    is_format_1: bool
    init_from: str | None

    @classmethod
    def of(cls, settings: dict[str, Any], tags: Mapping[str, str]) -> Self:
        """From a run's settings and tags, as its folder and its checkpoints keep them."""
        flat = flatten(redact(settings))
        # Without the defaults, so that a release with a new option changes no identity.
        defaults = flatten(asdict(LilmConfig()), "model.config.")
        parts = {
            key: value
            for key, value in flat.items()
            if decides_result(key)
            and not is_under(re.sub(r"^stages\.[^.]+\.", "", key), _KNOWN_BY_CONTENT)
            and value != defaults.get(key)
        }
        for split in ("train", "val", "test"):
            parts[f"data.{split}"] = _values(tags.get(f"data.{split}.fingerprint"))
            parts[f"data.{split}.text"] = _values(tags.get(f"data.{split}.text_fingerprint"))
        sources = settings.get("data", {}).get("train")
        sources = sources if isinstance(sources, list) else [sources]
        weights = [source.get("weight") if isinstance(source, dict) else None for source in sources]
        parts["data.train.weight"] = weights if len(weights) > 1 and any(weights) else None
        parts["stages"] = list(settings.get("stages") or ()) or None
        for stage, mixture in json.loads(tags.get("data.stages", "{}")).items():
            parts[f"stages.{stage}.data.train"] = mixture
        if not parts["data.test"]:
            parts.pop("data.test_stride", None)
        parts["data.tokenizer"] = tags.get("data.tokenizer.fingerprint")
        parts |= {k: v for k, v in tags.items() if k in START_TAGS or k.startswith("code.")}
        parts = {key: value for key, value in parts.items() if value is not None}
        is_format_1 = "experiment.id" not in tags
        if is_format_1 and (parent := tags.get("parent.checkpoint")):
            parts.setdefault("parent.experiment", parent)
        return cls(parts, is_format_1, flat.get("model.init_from"))

    @property
    def id(self) -> str:
        """The same for runs that differ only in their seed."""
        return digest({key: value for key, value in self.parts.items() if key not in SEED})[:16]

    def differences(
        self, other: "Identity", ignoring: Collection[str] = ()
    ) -> dict[str, tuple[Any, Any]]:
        """Empty if they are the same experiment. Each has this one's value and the other's."""
        defaults = flatten(asdict(LilmConfig()), "model.config.")
        return {
            key: (self.parts.get(key, defaults.get(key)), other.parts.get(key, defaults.get(key)))
            for key in self.parts | other.parts | {"init_from.fingerprint": None}
            if not is_under(key, ignoring) and not self._agrees(other, key)
        }

    def _agrees(self, other: "Identity", key: str) -> bool:
        old, new = (self, other) if self.is_format_1 else (other, self)
        then, now = old.parts.get(key), new.parts.get(key)
        if not old.is_format_1:
            return bool(then == now)
        if key == "init_from.fingerprint":
            paths = [f"{(side.init_from or '').rstrip('/')}/" for side in (old, new)]
            return bool(old.init_from) == bool(new.init_from) and paths[1].startswith(paths[0])
        if key.endswith(".text") and then and now and len(then) == len(now):
            return all(map(str.startswith, now, then))
        is_unsaid = key.startswith("code.") or key.endswith((".text", ".tokenizer"))
        is_open = key == "trainer.precision" and None in (then, now)
        return then == now or (is_unsaid and then is None) or is_open


def _values(by_source: str | None) -> list[str] | None:
    return list(json.loads(by_source).values()) if by_source else None
