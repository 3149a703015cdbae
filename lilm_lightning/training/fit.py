"""`lightning fit`, from its flags to the last step.

Whatever can be refused is refused before a run folder exists, and the cheap checks come before the
text is tokenized. Every rank runs all of this, and only rank 0 writes and prints.
"""

import sys
from collections.abc import Callable
from functools import partial

from lightning.pytorch import Trainer

from lilm_lightning.callbacks.recorder import Recorder, RecordLogger, RunPlan
from lilm_lightning.checkpoints import migrate, retention
from lilm_lightning.config.arguments import Arguments
from lilm_lightning.config.metrics import ranking_metric
from lilm_lightning.data import LilmDataModule
from lilm_lightning.data.batches.timeline import warmup_of
from lilm_lightning.errors import UserError
from lilm_lightning.redaction import redact
from lilm_lightning.runs.facts import RunFacts
from lilm_lightning.runs.identity import Experiment, Training, checkpoint_hashes
from lilm_lightning.runs.mlflow.background import BackgroundSync
from lilm_lightning.runs.run_folder import RunFolder
from lilm_lightning.start.memory import require_memory
from lilm_lightning.start.repeat import warn_of_changes
from lilm_lightning.start.request import Request, retention_record
from lilm_lightning.start.resolve import Branch, Done, New, Resume, resolve_start
from lilm_lightning.start.rewind import rewind_past_edits
from lilm_lightning.training import slurm_job, summary
from lilm_lightning.training.build import (
    build_data,
    peak_lr,
    plan_new_run,
    prepare_experiment,
    read_request,
    settle_length,
)
from lilm_lightning.training.module import LilmModule
from lilm_lightning.training.session import Session
from lilm_lightning.training.trainer import build_trainer


def fit(arguments: Arguments) -> int:
    """Train as a command's flags or whole settings say, and give the exit code."""
    with Session() as session:
        # The settings, and the checkpoint or the weights to start from.
        request = read_request("fit", arguments)
        session.resume_command = request.line.resuming
        train(session, request, warn_of_changes)
    return session.exit_code


def train(
    session: Session, request: Request, check: Callable[[Request, Experiment], list[str]]
) -> RunFolder | None:
    """Train as a request says. On rank 0, it gives the run that it wrote to.

    `check` sees the experiment before a run exists. It may refuse it, or give lines to print.
    """
    settings, recorder = request.settings, Recorder()
    _pin_while_preparing(request)

    # The data, and the model, which has no weights yet.
    data = build_data(request)
    settle_length(request, data)  # The Trainer takes its max_steps from the settings.
    trainer = build_trainer(settings, loggers=[RecordLogger(recorder)])
    slurm_job.check_layout(trainer)
    require_memory(request, data, trainer)
    module, experiment = prepare_experiment(request, data, trainer.world_size)
    if settings.stages and rewind_past_edits(request, experiment, data):
        data = build_data(request)
        module, experiment = prepare_experiment(request, data, trainer.world_size)
    module.check_layers(data, trainer.strategy.root_device)
    request.notes += check(request, experiment)

    # The run to write to. Text counts by its content, so this is known only now.
    start = resolve_start(request, experiment, peak_lr(module))
    if isinstance(start, Done):
        if trainer.is_global_zero:
            _report_done(start, request)
        return None
    if isinstance(start, Resume):
        if trainer.is_global_zero:
            _claim(start, request)
    elif request.source:
        retention.pin(request.source.path)
    if not settings.trainer["fast_dev_run"]:  # That leaves no trace.
        recorder.plan = _plan_run(request, start, experiment, data, trainer)

    # Train.
    if trainer.is_global_zero:
        notes = [*request.notes, *start.reasons, *data.notes()]
        notes += _warnings(request, experiment, module, data)
        notes += _overview(request, experiment, module, data, trainer)
        notes += summary.describe_tuning(module.model, request.source, data.tokenizer)
        print(redact("\n".join(notes)), file=sys.stderr, flush=True)
    ckpt_path = request.checkpoint.path if request.checkpoint else None
    session.fit(trainer, module, data, ckpt_path, recorder, settings)
    return recorder.run if trainer.is_global_zero else None


def _pin_while_preparing(request: Request) -> None:
    """Keep the file to start from. Tokenizing takes long enough for a live run to delete it."""
    checkpoint = request.checkpoint
    if checkpoint and checkpoint.run and checkpoint.run.status() == "RUNNING":
        retention.pin(checkpoint.path)
    if request.weights:
        retention.pin(request.weights.path)


def _claim(resume: Resume, request: Request) -> None:
    """Become the only writer of the run that continues."""
    resume.run.claim()
    if not resume.checkpoint.is_newest():
        raise UserError(f"Another process has just written to {resume.run.path}. Try again.")
    for step, path in resume.run.checkpoints().items():
        if step > resume.checkpoint.step:  # Retention would count it among the newest.
            path.replace(path.with_suffix(".damaged"))
    migrate.pin_parents_of_format_1(resume.run, request.settings.root)
    ranked_by = resume.checkpoint.settings.get("keep_best")
    if ranked_by and ranked_by != request.settings.keep_best:
        retention.pin_best(resume.run, ranked_by)


def _plan_run(
    request: Request,
    start: New | Resume | Branch,
    experiment: Experiment,
    data: LilmDataModule,
    trainer: Trainer,
) -> RunPlan:
    """Plan what the run records, and which checkpoints it keeps."""
    settings, training = request.settings, experiment.require_training()
    plan = plan_new_run(request, start.facts, trainer)
    plan.hashes_at = partial(checkpoint_hashes, experiment)
    plan.retention = retention.Retention(
        settings.keep_checkpoints,
        settings.keep_every,
        training.milestones(),
        data.timeline.ends,
        metric=ranking_metric(settings),
    )
    if isinstance(start, Resume):  # It keeps its facts, and gains only those of this start.
        plan.continues, plan.facts = start.run, RunFacts.from_tags(settings.tags)
        del plan.settings["ckpt_path"]
    else:
        plan.facts.epochs = data.epochs_per_source(training.steps)
        plan.facts.stage_steps |= _stage_steps(training, start.facts)
    plan.facts.ranked_by = plan.facts.ranked_by or ranking_metric(settings)
    plan.facts.retention = retention_record(request)
    plan.facts.upload_checkpoints = settings.upload_checkpoints
    # A staged run is one curve, whichever run took its first steps.
    if isinstance(start, Branch) and (settings.stages or start.checkpoint.settings.get("stages")):
        plan.curves_from = start.checkpoint.run
    return plan


def _stage_steps(training: Training, facts: RunFacts) -> dict[str, str]:
    """Describe each stage's steps, for its tag."""
    taken, shown = facts.steps_under_earlier_settings or 0, {}
    for stage in training.timeline.stages:
        if stage.end is not None:
            shown[stage.name] = f"steps {stage.start + 1} to {stage.end}"
            if stage.start < taken:
                shown[stage.name] += f", up to {min(taken, stage.end)} under earlier settings"
    return shown


def _warnings(
    request: Request, experiment: Experiment, module: LilmModule, data: LilmDataModule
) -> list[str]:
    """Warn of settings that train, but badly."""
    training, warnings = experiment.require_training(), []
    for schedule, _, length in training.timeline.schedules(training.schedule, training.steps):
        if warmup_of(schedule, length) >= max(length, 2):
            warnings.append(
                f"warning: a warm-up of {schedule.warmup_steps:,} steps takes all {length:,} of "
                "its schedule, so the rate never decays. Lower model.schedule.warmup_steps."
            )
    # Weights that exist have the scale that they began with, whatever the settings now say.
    saved = request.source.config if request.source else {}
    init = saved.get("init", "fixed") if saved else module.config.init
    if request.settings.model.optimizer["class_path"].endswith(".ScaledMuon") and init != "scaled":
        warnings.append(
            "warning: ScaledMuon's rates are for weights that began with "
            "`model.config.init: scaled`, and are far too high for these."
        )
    for stage in data.timeline.stages:
        metric, key = module.objective_of(stage).ranked_by, stage.key("model.objective")
        if stage.reads != "tokens" and not (stage.start or request.source):
            warnings.append(f"warning: {key} begins with random weights. Give model.init_from.")
        if metric and data.has_split("val") and not data.held_out_texts(stage):
            warnings.append(
                f"warning: the validation text has no {stage.reads} for {key}, so there is no "
                f"{metric}. Give some in data.val."
            )
    return warnings


def _overview(
    request: Request,
    experiment: Experiment,
    module: LilmModule,
    data: LilmDataModule,
    trainer: Trainer,
) -> list[str]:
    """Give a line on the model and the machine, and one on the steps and the text."""
    steps, lengths = experiment.require_training().steps, []
    for stage in data.timeline.stages:
        batch = f"{stage.batch_size:,} x {stage.seq_len:,} tokens"
        if stage.reads == "prompts":
            batch = f"{stage.batch_size:,} prompts"
        if stage.end is not None:
            lengths.append(f"{stage.end - stage.start:,} steps of {batch} ({stage.name})")
        elif request.checkpoint:  # The earlier steps may have had another size.
            lengths.append(f"{steps - request.checkpoint.step:,} more steps of {batch}")
        else:
            lengths.append(f"{steps:,} steps of {batch}")
    epochs = ", ".join(f"{n:.3g} of {name}" for name, n in data.epochs_per_source(steps).items())
    return [
        f"{experiment.facts.parameters:,} parameters, vocabulary {module.config.vocab_size:,}, "
        f"on {trainer.world_size} x {trainer.strategy.root_device.type} in {trainer.precision}",
        f"{', '.join(lengths)}; epochs: {epochs}",
    ]


def _report_done(done: Done, request: Request) -> None:
    """Print the results of a run that is already complete."""
    run, on_mlflow = done.run, []
    print(done.reason)
    if run is None:
        return
    if run.info().status != "FINISHED":  # It died between its last checkpoint and saying so.
        run.claim()
        run.update("FINISHED")
        run.release()
        if request.settings.trainer["logger"] is not False:
            on_mlflow.append(BackgroundSync(run).finish())
    outputs = [*summary.describe_outputs(run), *on_mlflow]
    print(*summary.describe_results(run.metrics.final()), *outputs, sep="\n")
