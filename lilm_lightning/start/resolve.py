"""Which run a `fit` writes to: a new one, the checkpoint's own, a branch of it, or none.

A run goes on in place if the checkpoint is its newest and the experiment is the same. Anything else
from a checkpoint is a branch. Before that, edited stages may send the command back to an earlier
checkpoint. This file only reads: it writes nothing, and builds no data, model or Trainer.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from lilm_lightning.checkpoints.checkpoint import Checkpoint
from lilm_lightning.config.flat_settings import flatten
from lilm_lightning.config.roles import is_under, keys_with
from lilm_lightning.data import History
from lilm_lightning.data.batches.prepared import CorpusChanged
from lilm_lightning.data.read.source import named_sources
from lilm_lightning.data.token_cache import digest
from lilm_lightning.errors import UserError
from lilm_lightning.runs.facts import RunFacts
from lilm_lightning.runs.identity import (
    ORIGIN,
    Experiment,
    Training,
    differences,
    identity,
    is_condition,
)
from lilm_lightning.runs.run_folder import RunFolder
from lilm_lightning.start.request import Request

# A rate that changes by less than this fraction does not jump.
_SAME_RATE = 0.01


@dataclass
class New:
    """Start a run at step 0."""

    facts: RunFacts
    reasons: list[str] = field(default_factory=list)


@dataclass
class Resume:
    """Continue `run` from its newest checkpoint."""

    run: RunFolder
    checkpoint: Checkpoint
    facts: RunFacts
    reasons: list[str]


@dataclass
class Branch:
    """Start a run from a checkpoint, and leave the run that saved it as it is."""

    checkpoint: Checkpoint
    facts: RunFacts
    reasons: list[str]


@dataclass
class Done:
    """Train nothing. `run` is None if the result is a checkpoint in the middle of a longer run."""

    run: RunFolder | None
    reasons: list[str]


def resolve_start(
    request: Request, experiment: Experiment, peak_lr: float | None
) -> New | Resume | Branch | Done:
    """Decide which run to write to. `peak_lr` serves to warn of a jump in the rate."""
    checkpoint, training = request.checkpoint, experiment.require_training()
    if checkpoint is None:
        return New(new_run_facts(request, experiment))

    # Whether these settings, trained from their start, would have led to the checkpoint.
    is_on_path = _leads_to(experiment, checkpoint) and not request.settings.data["skip_batches"]
    facts = new_run_facts(request, experiment, is_on_path=is_on_path)
    changes = _changes(request, experiment, checkpoint)
    overruled = _overruled_by_stages(experiment, checkpoint)

    run = checkpoint.run
    if run and not changes and _may_continue(request, run, checkpoint):
        if advice := _advice_if_complete(run, checkpoint, training):
            return Done(run, [f"{run.path} is already complete. {advice}"])
        reason = f"Continuing {run.path} from step {checkpoint.step}."
        facts = _with_origin_of(run, experiment, facts)
        return Resume(run, checkpoint, facts, [reason, *overruled])

    was_longer = request.saved.settings.get("trainer", {}).get("max_steps", 0) > training.steps
    if request.settings.stages and was_longer and is_on_path and checkpoint.step == training.steps:
        reason = f"These stages are already complete: they end at step {checkpoint.step}."
        return Done(None, [reason, f"To use the result, give --ckpt_path {checkpoint.path}"])
    if checkpoint.step >= training.steps:
        lines = [
            f"{checkpoint.path} is at step {checkpoint.step}, and this run would end at "
            f"{training.steps}.",
            *changes,
            f"{_how_to_lengthen(request, checkpoint)}, take an earlier checkpoint, or drop "
            "--ckpt_path.",
        ]
        raise UserError("\n".join(lines))

    facts.steps_under_earlier_settings = _steps_under_earlier_settings(experiment, checkpoint)
    because = ", as these settings changed:" if changes else "."
    reasons = [
        f"Starting a new run from {checkpoint.path}{because}",
        *changes,
        *_rate_jump(checkpoint, training, peak_lr),
        *_steps_left_to_stages(training, facts.steps_under_earlier_settings or 0),
        *overruled,
    ]
    return Branch(checkpoint, facts, reasons)


def new_run_facts(
    request: Request, experiment: Experiment, *, is_on_path: bool = False
) -> RunFacts:
    """The experiment's facts, with its id and with what a new run descends from.

    With `is_on_path`, a branch is the same experiment as one that trains from the start.
    """
    # Kept also after going back to before the skip, or a flag that stays would count as a new one.
    facts = replace(experiment.facts, skipped_batches=request.saved.facts.skipped_batches)
    if checkpoint := request.checkpoint:
        parent, skip = checkpoint.facts, request.settings.data["skip_batches"]
        facts.parent_checkpoint = str(checkpoint.path.resolve())
        facts.parent_run = checkpoint.run_id
        facts.init_from_fingerprint = parent.init_from_fingerprint or facts.init_from_fingerprint
        facts.skips = [*parent.skips, [checkpoint.step, skip]] if skip else parent.skips
        if is_on_path:
            facts.parent_experiment = parent.parent_experiment
        else:
            # A plain Trainer saves no settings, so only the path tells its checkpoints apart.
            path = None if checkpoint.run_id else facts.parent_checkpoint
            parent_id = identity(_experiment_of(checkpoint))
            facts.parent_experiment = digest(parent_id, checkpoint.step, skip, path)[:16]
    facts.experiment_id = identity(Experiment(experiment.settings, facts))
    return facts


def _with_origin_of(run: RunFolder, experiment: Experiment, facts: RunFacts) -> RunFacts:
    """A run that continues still descends from what it began with, and not from itself."""
    own = run.facts()
    facts = replace(
        facts,
        init_from_fingerprint=own.init_from_fingerprint,
        parent_experiment=own.parent_experiment,
        parent_run=own.parent_run,
        parent_checkpoint=own.parent_checkpoint,
        steps_under_earlier_settings=own.steps_under_earlier_settings,
    )
    facts.experiment_id = identity(Experiment(experiment.settings, facts))
    return facts


def _may_continue(request: Request, run: RunFolder, checkpoint: Checkpoint) -> bool:
    # A study's run goes on in place only as the same version of its variant.
    then, now = run.facts().study_version, _study_version(request)
    is_other_version = bool(then and now) and then != now
    return checkpoint.is_newest() and not is_other_version


def _study_version(request: Request) -> str | None:
    return RunFacts.from_tags(request.settings.tags).study_version


def _advice_if_complete(run: RunFolder, checkpoint: Checkpoint, training: Training) -> str | None:
    # Stages set the length, and refuse trainer.max_steps.
    last_stage = training.timeline.stages[-1].name
    length = f"stages.{last_stage}.steps" if last_stage else "trainer.max_steps"
    is_finished = run.info().status == "FINISHED" and checkpoint.step == max(run.checkpoints())
    if checkpoint.step >= training.steps and (is_finished or not checkpoint.owes_validation()):
        return f"To go on, raise {length}{', or add a stage' if last_stage else ' or max_epochs'}."
    if is_finished:  # A callback such as EarlyStopping has ended it.
        return (
            "It ended early. To go on, raise trainer.max_time, or change the callback that "
            f"ended it and {length}."
        )
    return None


def _how_to_lengthen(request: Request, checkpoint: Checkpoint) -> str:
    trainer = request.settings.trainer
    if (trainer["max_epochs"] or 0) <= 0:
        return "Add a stage" if request.settings.stages else "Raise trainer.max_steps"
    if 0 < trainer["max_steps"] <= checkpoint.step:
        return "Add --trainer.max_steps -1 so that max_epochs alone counts"
    return "Raise trainer.max_epochs"


# What has changed since the checkpoint.


def _changes(request: Request, experiment: Experiment, checkpoint: Checkpoint) -> list[str]:
    """A line for each change that keeps the checkpoint's run from going on in place."""
    if not checkpoint.run_id:
        return []
    saved = _experiment_of(checkpoint)
    then, now = saved.stored_settings, experiment.stored_settings
    changed = differences(saved, experiment, ignoring=ORIGIN)
    # When a study's run is continued by hand, even another precision or callback alters its result.
    is_of_study = checkpoint.run and checkpoint.run.facts().study_version
    if not is_of_study or _study_version(request):
        changed = {key: values for key, values in changed.items() if not is_condition(key)}
    # The data module notices edited text, unless the checkpoint has no record of that text.
    is_same_val = _shown_sources(then, "val") == _shown_sources(now, "val") != "none"
    if "data.val" in changed and is_same_val and "data.val.text" in saved.unrecorded:
        sources = named_sources(experiment.settings["data"]["val"], "val")
        raise CorpusChanged("val", next(iter(sources.values())))

    lines = []
    if then["name"] != now["name"]:
        lines.append(f"  name: {then['name']} -> {now['name']}")
    if skip := now["data"]["skip_batches"]:
        lines.append(f"  data.skip_batches: {skip}")
    for key, (before, after) in changed.items():
        if key.startswith("code."):
            lines.append(f"  {key.removeprefix('code.')}: its source code")
        elif key in ("data.train", "data.val"):
            split = key.removeprefix("data.")
            if _shown_sources(then, split) != _shown_sources(now, split):
                lines.append(
                    f"  {key}: {_shown_sources(then, split)} -> {_shown_sources(now, split)}"
                )
        elif key.startswith("stages.") and key.endswith("data.train"):
            lines.append(f"  {key}: its text or its weights")
        elif not key.endswith(".text"):
            lines.append(f"  {key}: {before} -> {after}")
    if changed and not lines:
        lines.append("  the text to train or validate on")
    return lines


def _shown_sources(settings: dict[str, Any], split: str) -> str:
    sources = named_sources(settings["data"].get(split), split).values()
    return ", ".join(repr(s) if s.max_tokens else s.shown for s in sources) or "none"


def _rate_jump(checkpoint: Checkpoint, training: Training, peak_lr: float | None) -> list[str]:
    if peak_lr is None or checkpoint.lr is None:
        return []

    def is_smooth(saved: Checkpoint) -> bool:
        planned = peak_lr * training.lr_factor(saved.step)
        return saved.lr is not None and math.isclose(saved.lr, planned, rel_tol=_SAME_RATE)

    if is_smooth(checkpoint):
        return []
    next_lr = peak_lr * training.lr_factor(checkpoint.step + 1)
    jump = f"The rate jumps from {checkpoint.lr:.3g} to {next_lr:.3g}."
    if smooth := next(filter(is_smooth, checkpoint.earlier()), None):
        return [f"{jump} To avoid that, go on from --ckpt_path {smooth.path}"]
    return [f"{jump} No kept checkpoint avoids that."]


def _steps_under_earlier_settings(experiment: Experiment, checkpoint: Checkpoint) -> int | None:
    """How many steps of a staged run were trained under other settings than it now has."""
    if not experiment.settings.get("stages"):
        return None
    if _leads_to(experiment, checkpoint) or _has_same_schedules(experiment, checkpoint):
        return checkpoint.facts.steps_under_earlier_settings
    return checkpoint.step


def _steps_left_to_stages(training: Training, taken: int) -> list[str]:
    shares = [
        f"{max(stage.end - taken, 0)} of the {stage.end - stage.start} steps of {stage.name}"
        for stage in training.timeline.stages
        if stage.end and stage.start < taken
    ]
    if not shares:
        return []
    return [f"Steps 1 to {taken} stay as they were taken. These settings get {', '.join(shares)}."]


def _overruled_by_stages(experiment: Experiment, checkpoint: Checkpoint) -> list[str]:
    """A warning for each changed setting that the remaining steps take from a stage instead."""
    first, *later = experiment.require_training().timeline.stages
    begun = [stage.name for stage in later if stage.start <= checkpoint.step]
    if not begun:
        return []
    saved = _experiment_of(checkpoint)
    changed = list(differences(saved, experiment))
    # An identity leaves out the micro-batch size, which a stage may set too.
    then, now = flatten(saved.settings), flatten(experiment.settings)
    sizes = [key for key in then | now if key.endswith("micro_batch_size")]
    changed += [key for key in sizes if then.get(key) != now.get(key)]

    def has_changed(section: str) -> bool:
        return any(is_under(key, [section]) for key in changed)

    warnings = []
    for key in keys_with("stage"):
        setters = [name for name in begun if key in experiment.settings["stages"][name]]
        # In an identity, data.train has the sources of all stages.
        outer = first.key(key) if key == "data.train" else key
        # A stage's own value may follow the outer one, as with `stage:` among its sources.
        if setters and has_changed(outer) and not has_changed(f"stages.{setters[-1]}.{key}"):
            warnings.append(
                f"warning: {key} has changed, but stages.{setters[-1]} goes over it in the steps "
                f"that remain. To change those, give --stages.{setters[-1]}.{key}."
            )
    return warnings


# Going back after an edit of the stages.


@dataclass
class Rewind:
    """Go back from the checkpoint `newest` to `checkpoint`, or to step 0 if that is None."""

    newest: Checkpoint
    checkpoint: Checkpoint | None
    #: By the steps before them, the batches that the run had passed over.
    skips: dict[int, int]

    @property
    def step(self) -> int:
        return self.checkpoint.step if self.checkpoint else 0

    def reasons(self, plan: History) -> list[str]:
        """What to tell the user. `plan` is what the data module will read from there."""
        where = f"step {self.step}"
        if self.checkpoint:
            where += ", its last checkpoint that they do not affect"
        lines = [
            f"The settings of steps that the run has taken have changed. Branching from {where}."
        ]
        # A skip comes only at the start of a run, so going back further than that loses it.
        for step, count in self.skips.items():
            skip, past = f"The skip of {count} batches after step {step}", self.newest.history
            if step > self.step:
                lines.append(
                    f"warning: {skip} is lost, so they may be trained on. To repeat it, go on from "
                    f"the new run's checkpoint of that step with --data.skip_batches {count}."
                )
            elif step == self.step and past and past.segment(step) != plan.segment(step):
                lines.append(f"warning: {skip} applies again, but the batches now have other rows.")
            elif step == self.step:
                lines.append(f"{skip} applies again.")
        return lines


def find_rewind(request: Request, experiment: Experiment) -> Rewind | None:
    """Find the last checkpoint that edited stages also lead to. None if there is no need to."""
    newest, saved, training = request.checkpoint, request.saved, experiment.require_training()
    if not (newest and request.settings.stages):
        return None
    # A file that the user names, or a new skip, means that the edit applies from there.
    now, skips = experiment.stored_settings, {skip[0]: skip[1] for skip in saved.facts.skips}
    is_edited = any(now[key] != saved.settings.get(key) for key in ("stages", "seed_everything"))
    is_chosen = saved.is_named_file or (saved.restarts and not is_edited)
    has_new_skip = now["data"]["skip_batches"] not in (0, skips.get(newest.step))
    if is_chosen or has_new_skip:
        return None
    is_unchanged = not differences(_experiment_of(newest), experiment, ignoring=ORIGIN)
    if is_unchanged or _leads_to(experiment, newest) or _is_only_stretched(experiment, newest):
        return None

    found = next((old for old in newest.earlier() if _leads_to(experiment, old)), None)
    if not found and not newest.settings.get("stages"):
        return None  # A plain run that shares no step with the stages was named for its weights.
    if not found and newest.has_earlier_in_mlflow():
        raise UserError(
            "The settings of steps that the run has taken have changed, and its earlier "
            "checkpoints are only in MLflow.\nDownload one from before the change and give it as "
            "--ckpt_path, or drop --ckpt_path to train from step 0."
        )
    return Rewind(newest, found, {step: n for step, n in skips.items() if step < training.steps})


def _is_only_stretched(experiment: Experiment, checkpoint: Checkpoint) -> bool:
    """Whether only the length has changed, and is taken up as when a plain run is extended.

    That is so if the change is in stages to come, or if the run has had one schedule throughout.
    """
    if not _has_same_schedules(experiment, checkpoint):
        return False
    begun = [s for s in experiment.require_training().timeline.stages if s.start < checkpoint.step]
    lengths = [stage["steps"] for stage in (checkpoint.settings.get("stages") or {}).values()]
    ends_as_before = begun[-1].end == sum(lengths[: len(begun)])
    return ends_as_before or not any(stage.schedule for stage in begun)


def checkpoint_hashes(experiment: Experiment, step: int) -> list[str]:
    """What a checkpoint stores, for a later command to tell if its settings lead there."""
    return [identity(experiment, step, "schedules"), identity(experiment, step, "rates")]


def _leads_to(experiment: Experiment, checkpoint: Checkpoint) -> bool:
    return identity(experiment, checkpoint.step, "rates") in checkpoint.step_hashes


def _has_same_schedules(experiment: Experiment, checkpoint: Checkpoint) -> bool:
    return identity(experiment, checkpoint.step, "schedules") in checkpoint.step_hashes


def _experiment_of(checkpoint: Checkpoint) -> Experiment:
    return Experiment.stored(checkpoint.settings, checkpoint.facts)
