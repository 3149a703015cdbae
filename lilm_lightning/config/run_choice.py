"""Deciding which run a command writes to, and telling the user why."""

import copy
import json
import math
from functools import partial
from pathlib import Path
from typing import Any

from lilm_lightning.callbacks.recorder import RunPlan
from lilm_lightning.checkpoints import retention
from lilm_lightning.checkpoints.checkpoint import Checkpoint
from lilm_lightning.config import inheritance
from lilm_lightning.config.course import Course
from lilm_lightning.config.identity import CONDITIONS, START_TAGS, Identity, is_under
from lilm_lightning.config.lightning_cli import Experiment
from lilm_lightning.config.stage_edits import overruled_settings, record_stages
from lilm_lightning.data.batches.prepared import CorpusChanged
from lilm_lightning.data.read.source import named_sources
from lilm_lightning.data.token_cache import digest
from lilm_lightning.errors import UserError
from lilm_lightning.redaction import redact
from lilm_lightning.runs.run_folder import RunFolder

# A rate that changes by less than this does not jump.
_SAME_RATE = 0.01


class AlreadyComplete(Exception):
    def __init__(
        self, run: RunFolder, last_stage: str | None, *, ended_early: bool, use_mlflow: bool
    ) -> None:
        super().__init__(f"{run.path} is already complete.")


class AlreadyTrained(Exception):
    """A longer run has passed through the result, and stays as it is."""


def new_run(experiment: Experiment, precision: str, *, is_same_course: bool = False) -> RunPlan:
    """With `is_same_course`, its settings would have led to the checkpoint by themselves."""
    given, checkpoint = experiment.settings(), experiment.checkpoint
    # The record has the precision that was used. A checkpoint leaves it to the next machine.
    resolved = copy.deepcopy(given)
    resolved["trainer"]["precision"] = precision
    tags = experiment.tags()
    if checkpoint:
        resolved["ckpt_path"] = tags["parent.checkpoint"] = str(checkpoint.path.resolve())
        tags |= {"parent.run": checkpoint.run_id} if checkpoint.run_id else {}
        tags |= {key: checkpoint.tags[key] for key in START_TAGS if key in checkpoint.tags}
        skipped = given["data"]["skip_batches"]
        if not is_same_course:
            parent = Identity.of(checkpoint.settings, checkpoint.tags).id
            unnamed = None if checkpoint.run_id else tags["parent.checkpoint"]
            tags["parent.experiment"] = digest(parent, checkpoint.step, skipped, unnamed)[:16]
        skips = json.loads(checkpoint.tags.get("data.skips", "[]"))
        if skips := skips + [[checkpoint.step, skipped]] * bool(skipped):
            tags["data.skips"] = json.dumps(skips)
    # Also after going back to before the skip, or a flag that stays would count as a new one.
    if last_asked := experiment.resumption.tags.get("data.skipped_batches"):
        tags["data.skipped_batches"] = last_asked
    tags["experiment.id"] = Identity.of(given, tags).id
    tags |= inheritance.ownership_tags(given, experiment.root)
    return RunPlan(
        experiment.root,
        given["name"],
        resolved,
        {"settings": given, "tags": dict(tags)},
        {**experiment.config.tags, **tags, "command": experiment.command},
        first_step=checkpoint.step if checkpoint else 0,
        use_mlflow=given["trainer"]["logger"] is not False,
    )


def training_run(experiment: Experiment, precision: str) -> tuple[RunPlan, list[str]]:
    """The run for a `fit`, and the lines that tell the user why."""
    checkpoint, data, course = experiment.checkpoint, experiment.datamodule, experiment.course()
    is_same_course = bool(checkpoint and checkpoint.course[1:] == course.at(checkpoint.step)[1:])
    is_same_course = is_same_course and not data.skip_batches
    plan, config = new_run(experiment, precision, is_same_course=is_same_course), experiment.config
    plan.retention = retention.Retention(
        config.keep_checkpoints, config.keep_every, course.milestones()
    )
    plan.at_step = lambda step: {"course": course.at(step)}
    of_this_start = {
        "retention": experiment.resumption.retention_record(config),
        "upload_checkpoints": str(config.upload_checkpoints).lower(),
    }
    plan.tags |= of_this_start
    for source, epochs in data.epochs_per_source(course.steps).items():
        plan.tags[f"data.epochs.{source}"] = f"{epochs:.4g}"
    passed_over = record_stages(plan, checkpoint, course) if experiment.stages else []
    if checkpoint is None:
        return plan, []

    changed = _changes(checkpoint, plan, experiment)
    overruled = list(overruled_settings(checkpoint, plan, course))
    run = checkpoint.run if checkpoint.is_newest() else None
    # A study's run goes on in place only as itself.
    if (version := _study_version(checkpoint)) and config.tags.get(
        "study.version", version
    ) != version:
        run = None
    if run and not changed:
        # A callback such as EarlyStopping can finish a run ahead of its last step.
        is_finished = checkpoint.step == max(run.checkpoints()) and run.info().status == "FINISHED"
        is_done = checkpoint.step >= course.steps and not checkpoint.owes_validation()
        if is_done or is_finished:
            ended_early = checkpoint.step < course.steps
            last = course.timeline.stages[-1].name if experiment.stages else None
            raise AlreadyComplete(run, last, ended_early=ended_early, use_mlflow=plan.use_mlflow)
        _continue(plan, run, experiment.root)
        plan.tags = config.tags | of_this_start
        return plan, [f"Continuing {run.path} from step {checkpoint.step}.", *overruled]

    was_longer = (
        experiment.resumption.settings.get("trainer", {}).get("max_steps", 0) > course.steps
    )
    if experiment.stages and was_longer and is_same_course and checkpoint.step == course.steps:
        raise AlreadyTrained(
            f"These stages are already complete: they end at step {checkpoint.step}.\n"
            f"To use the result, give --ckpt_path {checkpoint.path}"
        )
    if checkpoint.step >= course.steps:
        fix = "Add a stage" if experiment.stages else "Raise trainer.max_steps"
        if (config.trainer.max_epochs or 0) > 0:
            is_capped = 0 < config.trainer.max_steps <= checkpoint.step
            lift = "Add --trainer.max_steps -1 so that max_epochs alone counts"
            fix = lift if is_capped else "Raise trainer.max_epochs"
        raise UserError(
            f"{checkpoint.path} is at step {checkpoint.step}, and this run would end at "
            + "\n".join(
                [
                    f"{course.steps}.",
                    *changed,
                    f"{fix}, take an earlier checkpoint, or drop --ckpt_path.",
                ]
            )
        )
    if checkpoint.run and (experiment.stages or checkpoint.settings.get("stages")):
        plan.on_create = partial(_copy_curves, checkpoint.run, checkpoint.step)
    reason = ", as these settings changed:" if changed else "."
    jump = _rate_jump(checkpoint, course, experiment.peak_rate())
    lines = [*changed, *jump, *passed_over, *overruled]
    return plan, [f"Starting a new run from {checkpoint.path}{reason}", *lines]


def _changes(checkpoint: Checkpoint, plan: RunPlan, experiment: Experiment) -> list[str]:
    if not checkpoint.run_id:
        return []
    then, now = checkpoint.settings, redact(plan.experiment["settings"])
    old, new = Identity.of(then, checkpoint.tags), Identity.of(now, plan.experiment["tags"])
    # By hand, even another precision or callback would alter a study's result.
    is_by_hand = _study_version(checkpoint) and "study.version" not in experiment.config.tags
    differences = old.differences(new, ignoring=START_TAGS + (() if is_by_hand else CONDITIONS))
    sources = [_shown_sources(settings, "val") for settings in (then, now)]
    if old.is_format_1 and "data.val" in differences and sources[0] == sources[1] != "none":
        raise CorpusChanged("val", next(iter(experiment.datamodule.sources("val").values())))
    lines = [f"  name: {then['name']} -> {now['name']}"] if then["name"] != now["name"] else []
    if skipped := now["data"]["skip_batches"]:
        lines.append(f"  data.skip_batches: {skipped}")
    for key, (before, after) in differences.items():
        if key.startswith("code."):
            lines.append(f"  {key.removeprefix('code.')}: its source code")
        elif key in ("data.train", "data.val"):
            before, after = (_shown_sources(settings, key[5:]) for settings in (then, now))
            lines += [f"  {key}: {before} -> {after}"] if before != after else []
        elif is_under(key, ["stages"]) and key.endswith("data.train"):
            lines.append(f"  {key}: its text or its weights")
        elif not key.endswith(".text"):
            lines.append(f"  {key}: {before} -> {after}")
    return lines or ["  the text to train or validate on"] * bool(differences)


def _study_version(checkpoint: Checkpoint) -> str | None:
    return checkpoint.run.info().tags.get("study.version") if checkpoint.run else None


def _shown_sources(settings: dict[str, Any], split: str) -> str:
    sources = named_sources(settings["data"].get(split), split).values()
    return ", ".join(repr(s) if s.max_tokens else s.shown for s in sources) or "none"


def _continue(plan: RunPlan, run: RunFolder, root: Path) -> None:
    plan.continues, info = run, run.info()
    del plan.settings["ckpt_path"]
    saved_tags = plan.experiment["tags"]
    for key in (*START_TAGS, "parent.run", "parent.checkpoint"):
        saved_tags.pop(key, None)
        saved_tags |= {key: info.tags[key]} if key in info.tags else {}
    saved_tags["experiment.id"] = Identity.of(plan.experiment["settings"], saved_tags).id
    if "experiment.id" not in info.tags:
        # Runs of format 1 left no mark on the checkpoints that they started from.
        for other in (RunFolder(path.parent).info() for path in root.glob("*/*/run.json")):
            if other.tags.get("parent.run") == info.id and other.tags.get("command") == "fit":
                retention.pin(run.path / "checkpoints" / Path(other.tags["parent.checkpoint"]).name)


def _copy_curves(parent: RunFolder, step: int, child: RunFolder) -> None:
    """A staged run is one curve, whichever run took its first steps."""
    scored_on = {run.info().tags.get("data.val.fingerprint") for run in (parent, child)}
    left_out = ("eval/",) if len(scored_on) == 1 else ("eval/", "val/")
    for row in parent.metrics.rows():
        if row.step <= step and not any(key.startswith(left_out) for key in row.metrics):
            child.metrics.append(row.step, row.metrics)


def _rate_jump(checkpoint: Checkpoint, course: Course, peak: float | None) -> list[str]:
    def fits(saved: Checkpoint) -> bool:
        then = saved.last_rate()
        return then is not None and math.isclose(then, rate(saved.step), rel_tol=_SAME_RATE)

    def rate(step: int) -> float:
        return (peak or 0) * course.rate(step)

    if peak is None or (before := checkpoint.last_rate()) is None or fits(checkpoint):
        return []
    jump = f"The rate jumps from {before:.3g} to {rate(checkpoint.step + 1):.3g}."
    if smooth := next(filter(fits, checkpoint.earlier()), None):
        return [f"{jump} To avoid that, go on from --ckpt_path {smooth.path}"]
    return [f"{jump} No kept checkpoint avoids that."]
