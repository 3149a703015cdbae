"""Where a run goes on from once its stages are edited, and what the user is told of that."""

from collections.abc import Iterator

from lilm_lightning.callbacks.recorder import RunPlan
from lilm_lightning.checkpoints.checkpoint import Checkpoint
from lilm_lightning.config.course import Course
from lilm_lightning.config.flat_settings import flatten
from lilm_lightning.config.identity import Identity, is_under
from lilm_lightning.config.lightning_cli import Experiment
from lilm_lightning.config.stages import STAGE_KEYS
from lilm_lightning.errors import UserError
from lilm_lightning.redaction import redact

# The steps that were taken under other settings than those of the run's stages.
_TAKEN_OTHERWISE = "stages.taken_otherwise"


def go_back_if_stages_changed(experiment: Experiment) -> list[str]:
    """A staged run goes on from its last checkpoint that the present settings also lead to."""
    checkpoint = experiment.checkpoint
    if not (checkpoint and experiment.stages):
        return []
    resumption, now = experiment.resumption, redact(experiment.settings())
    is_edited = any(
        now[key] != resumption.settings.get(key) for key in ("stages", "seed_everything")
    )
    is_chosen = resumption.is_one_checkpoint and not (resumption.restarts and is_edited)
    skip = experiment.datamodule.skip_batches
    if is_chosen or skip not in (0, resumption.skips().get(checkpoint.step)):
        return []
    course = experiment.course()
    settings, with_rates = course.at(checkpoint.step)
    if with_rates in checkpoint.course or (
        settings in checkpoint.course and _only_stretched(checkpoint, course)
    ):
        return []
    earlier = (old for old in checkpoint.earlier() if old.course[1:] == course.at(old.step)[1:])
    found = next(earlier, None)
    if not (found or checkpoint.settings.get("stages")):
        return []  # A plain run that shares no step with the stages was named for its weights.
    if not found and checkpoint.has_earlier_in_mlflow():
        raise UserError(
            "The settings of steps that the run has taken have changed, and its earlier "
            "checkpoints are only in MLflow.\nDownload one from before the change and give it as "
            "--ckpt_path, or drop --ckpt_path to train from step 0."
        )
    skips = {step: count for step, count in resumption.skips().items() if step < course.steps}
    experiment.config.data.skip_batches = skips.get(found.step, 0) if found else 0
    experiment.go_on_from(found)
    where = f"step {found.step}, its last checkpoint that they do not affect" if found else "step 0"
    return [
        f"The settings of steps that the run has taken have changed. Branching from {where}.",
        *_on_skips(skips, checkpoint, experiment),
    ]


def _on_skips(skips: dict[int, int], left: Checkpoint, experiment: Experiment) -> Iterator[str]:
    """A skip comes only at the start of a run, so going back further than that loses it."""
    start = experiment.checkpoint.step if experiment.checkpoint else 0
    for step, count in skips.items():
        skip = f"The skip of {count} batches after step {step}"
        if step > start:
            yield (
                f"warning: {skip} is lost, so they may be trained on. To repeat it, go on from "
                f"the new run's checkpoint of that step with --data.skip_batches {count}."
            )
        elif step == start:
            past, now = left.history, experiment.datamodule.plan
            if past and past.segment(step) != now.segment(step):
                yield f"warning: {skip} applies again, but the batches now have other rows."
            else:
                yield f"{skip} applies again."


def _only_stretched(checkpoint: Checkpoint, course: Course) -> bool:
    """Whether another length is taken up where the run stands, as when a plain run is extended.

    That is so if it comes from stages to come, or if the run has had one schedule throughout.
    """
    begun = [stage for stage in course.timeline.stages if stage.start < checkpoint.step]
    then = [stage["steps"] for stage in (checkpoint.settings.get("stages") or {}).values()]
    return begun[-1].end == sum(then[: len(begun)]) or not any(stage.schedule for stage in begun)


def record_stages(plan: RunPlan, checkpoint: Checkpoint | None, course: Course) -> list[str]:
    """Tags each stage's steps, and tells of those that other settings have taken in its place."""
    taken = int(checkpoint.tags.get(_TAKEN_OTHERWISE, 0)) if checkpoint else 0
    if checkpoint and set(checkpoint.course).isdisjoint(course.at(checkpoint.step)):
        taken = checkpoint.step
    shares = []
    for stage, end in zip(course.timeline.stages, course.timeline.ends, strict=True):
        key, length = f"stage.{stage.name}", end - stage.start
        plan.tags[key] = f"steps {stage.start + 1} to {end}"
        if stage.start < taken:
            plan.tags[key] += f", up to {min(taken, end)} under earlier settings"
            shares.append(f"{max(end - taken, 0)} of the {length} steps of {stage.name}")
    if not shares:
        return []
    plan.tags[_TAKEN_OTHERWISE] = plan.experiment["tags"][_TAKEN_OTHERWISE] = str(taken)
    return [f"Steps 1 to {taken} stay as they were taken. These settings get {', '.join(shares)}."]


def overruled_settings(checkpoint: Checkpoint, plan: RunPlan, course: Course) -> Iterator[str]:
    """Of each changed setting that the steps to come take from a stage instead."""
    then, now = (
        # The identity knows sources by their content, but leaves out the micro-batch size.
        Identity.of(settings, tags).parts
        | {key: size for key, size in flatten(settings).items() if key.endswith("micro_batch_size")}
        for settings, tags in (
            (checkpoint.settings, checkpoint.tags),
            (plan.experiment["settings"], plan.experiment["tags"]),
        )
    )
    changed = [key for key in then | now if then.get(key) != now.get(key)]
    stages = plan.experiment["settings"].get("stages", {})
    begun = [stage.name for stage in course.timeline.stages[1:] if stage.start <= checkpoint.step]
    for key in STAGE_KEYS:
        name = next((name for name in reversed(begun) if key in stages[name]), None)
        own = f"stages.{name}.{key}"
        # In an identity, data.train has the sources of all stages.
        base = course.timeline.stages[0].key(key) if key == "data.train" else key
        # A stage's own value may follow the other, as with `stage:` among its sources.
        outside, inside = (any(is_under(found, [k]) for found in changed) for k in (base, own))
        if name and outside and not inside:
            yield (
                f"warning: {key} has changed, but stages.{name} goes over it in the steps that "
                f"remain. To change those, give --{own}."
            )
