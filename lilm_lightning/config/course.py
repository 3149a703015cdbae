"""What decides a run's steps up to a point. Runs that agree so far can share a checkpoint."""

import struct
from typing import Any

from xxhash import xxh3_128

from lilm_lightning.config.flat_settings import flatten
from lilm_lightning.config.identity import CONDITIONS, Identity, decides_result, is_under
from lilm_lightning.data import LilmDataModule, Tokenizer
from lilm_lightning.data.batches.timeline import Stage, warmup_of
from lilm_lightning.data.token_cache import digest
from lilm_lightning.optim import Schedule
from lilm_lightning.redaction import redact

# These count stage by stage, or through the rates, or not before the end.
_NOT_THROUGHOUT = (
    *("stages", "data.train", "data.val", "data.test", "model.schedule", "parent.experiment"),
    *("trainer.max_steps", "trainer.max_epochs", "trainer.limit_val_batches", "code.stages"),
    *("trainer.max_time", "trainer.min_steps", "data.isolate_documents"),
)
# These leave no trace in a checkpoint's weights or in the curves.
_LABELS = (
    *("name", "stages", "trainer.default_root_dir", "trainer.logger", "trainer.max_steps"),
    *("checkpoint_every", "keep_checkpoints", "keep_every", "upload_checkpoints", "hang_timeout"),
)


class Course:
    def __init__(
        self,
        settings: dict[str, Any],
        tags: dict[str, str],
        data: LilmDataModule,
        schedule: Schedule,
        steps: int,
    ) -> None:
        self.timeline, self.steps, self._schedule = data.timeline, steps, schedule
        parts, flat = Identity.of(settings, tags).parts, flatten(redact(settings))
        fixed = {k: v for k, v in parts.items() if not is_under(k, _NOT_THROUGHOUT + CONDITIONS)}
        if (tokenizer := data.tokenizer).added:
            # Control tokens come into use with the first conversation, whose stage has the mark.
            plain = Tokenizer.from_state(tokenizer.state() | {"added": []})
            fixed["data.tokenizer"] = plain.fingerprint
        self._throughout = digest(fixed, data.holds_out)
        #: What changes only rounding, dropout masks or the records.
        self._conditions = {
            key: value
            for key, value in (flat | parts).items()
            if not is_under(key, _LABELS) and (is_under(key, CONDITIONS) or not decides_result(key))
            if key in flat or is_under(key, CONDITIONS)
        }
        schedules = [settings["model"]["schedule"]]
        schedules += [s.get("model.schedule") for s in (settings.get("stages") or {}).values()][1:]
        self._stages: list[list[Any]] = [
            [
                stage.start,
                [stage.seq_len, stage.batch_size, stage.lr_ratio],
                {} if stage.start == 0 else dict(stage.model),
                data.prepared.mixture(stage),
                named,
            ]
            for stage, named in zip(self.timeline.stages, schedules, strict=True)
        ]
        for stage, (_, sizes, *_) in zip(self.timeline.stages, self._stages, strict=True):
            if stage.start == data.tokenizers.chat_start:
                sizes.append(tokenizer.added)
            if _isolates_otherwise(data, stage):
                sizes.append(data.isolate_documents)
        self._rates = {0: xxh3_128()}

    def rate(self, step: int) -> float:
        """As a multiple of the optimizer's `lr`. Steps count from 1."""
        return self.timeline.rate(step, self._schedule, self.steps)

    def at(self, step: int) -> list[str]:
        """A hash of the settings so far, and one with the rates in place of the schedules."""
        if step > self.steps:
            return ["", ""]
        begun = [stage for stage in self._stages if stage[0] < step]
        known = max(done for done in self._rates if done <= step)
        rates = self._rates[step] = self._rates[known].copy()
        for later in range(known + 1, step + 1):
            rates.update(struct.pack("<f", self.rate(later)))
        but_schedules = [stage[:-1] for stage in begun]
        return [
            digest(self._throughout, begun),
            digest(self._throughout, but_schedules, rates.hexdigest()),
        ]

    def trajectory(self, step: int) -> str:
        """Equal for two runs whose checkpoints of that step are the same bit for bit."""
        sizes = [stage.micro_batch_size for stage in self.timeline.stages if stage.start < step]
        return digest(self.at(step)[1], self._conditions, sizes)

    def milestones(self) -> list[int]:
        return self.timeline.milestones(self._schedule, self.steps)

    def warnings(self) -> list[str]:
        return [
            f"warning: a warm-up of {schedule.warmup_steps:,} steps takes all {length:,} of its "
            "schedule, so the rate never decays. Lower model.schedule.warmup_steps."
            for schedule, _, length in self.timeline.schedules(self._schedule, self.steps)
            if warmup_of(schedule, length) >= max(length, 2)
        ]


def _isolates_otherwise(data: LilmDataModule, stage: Stage) -> bool:
    """Whether `isolate_documents` departs from the default for a text that the stage reads."""
    if data.isolate_documents is None:
        return False
    scored = data.prepared.split("val") if data.has_split("val") else {}
    texts = [*(data.prepared.train[name] for name in stage.train), *scored.values()]
    return any(text.is_packed != data.isolate_documents for text in texts)
