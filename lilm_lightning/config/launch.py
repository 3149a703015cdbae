"""Running fit, validate and test, and ending each with a true status."""

import signal
import sys
from collections.abc import Callable, Iterable

import torch.distributed as dist
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Trainer

from lilm_lightning.checkpoints.retention import Retention
from lilm_lightning.config import run_choice
from lilm_lightning.config.lightning_cli import Experiment
from lilm_lightning.errors import SharedFailure, UserError
from lilm_lightning.redaction import redact
from lilm_lightning.runs.mirror import Mirror
from lilm_lightning.runs.run_folder import RunFolder, Status
from lilm_lightning.training import summary
from lilm_lightning.training.callbacks.checkpointing import Checkpointing
from lilm_lightning.training.callbacks.recorder import Recorder, RecordLogger
from lilm_lightning.training.callbacks.samples import Samples
from lilm_lightning.training.hardware import keep_freed_memory
from lilm_lightning.training.interruption import Stopped, StopSignals, requeue_slurm_job
from lilm_lightning.training.step_counting import ValidateEvery, planned_steps
from lilm_lightning.training.step_metrics import StepMetrics


def fit(arguments: list[str]) -> int:
    signals, recorder = StopSignals(), Recorder()
    experiment = Experiment("fit", arguments)
    config, data = experiment.config, experiment.datamodule
    checkpointing = Checkpointing(
        recorder,
        signals,
        every=config.checkpoint_every,
        keep=Retention(config.keep_checkpoints),
        enabled=config.trainer.enable_checkpointing is not False,
    )
    # In this order: StepMetrics restarts its clock after a save, and logs steps that validate.
    callbacks = [recorder, checkpointing, ValidateEvery(config.validate_every), StepMetrics()]
    callbacks.append(Samples(recorder, config.sample_prompts, config.sample_tokens))
    trainer = experiment.build_trainer(callbacks, [RecordLogger(recorder)])
    try:
        data.accumulation(trainer.world_size)
        module = experiment.build_module()
        # Before the process group exists, so that no rank can time out while it waits.
        data.prepare("fit")
        steps = planned_steps(trainer.max_steps, trainer.max_epochs, data)
        plan, reasons = run_choice.training_run(experiment, module, str(trainer.precision), steps)
        if plan.continues and experiment.origin and trainer.is_global_zero:
            plan.continues.claim()
            experiment.origin.require_still_newest()
        recorder.plan = None if config.trainer.fast_dev_run else plan
        _tell(trainer, reasons + summary.opening(trainer, module, data, steps), progress=True)

        if trainer.strategy.root_device.type == "cpu":
            keep_freed_memory()
        signals.defer(trainer)
        ckpt_path = experiment.origin.path if experiment.origin else None
        _run(trainer, recorder, lambda: trainer.fit(module, datamodule=data, ckpt_path=ckpt_path))
    except run_choice.AlreadyComplete as complete:
        if trainer.is_global_zero:
            _report_complete(complete.run, complete.advice, config.trainer.logger is not False)
    except Stopped as stop:
        lines = [f"Stopped by {stop.signal.name} after step {trainer.global_step}."]
        if recorder.run:
            lines.append(f"Resume with: {experiment.command_line.resuming(recorder.run.path)}")
        _tell(trainer, lines, progress=True)
        if trainer.is_global_zero and stop.signal != signal.SIGINT:
            _tell(trainer, filter(None, [requeue_slurm_job()]), progress=True)
        return _exit_code(trainer, 128 + stop.signal)
    except SharedFailure:
        if trainer.is_global_zero:
            raise
        return _exit_code(trainer, 1)
    return 0


def evaluate(command: str, arguments: list[str]) -> int:
    """`validate` or `test`. The scores get a run of their own, whose params name the text."""
    recorder = Recorder()
    experiment = Experiment(command, arguments)
    data, origin = experiment.datamodule, experiment.origin
    if origin is None and not experiment.config.model.init_from:
        raise UserError(
            f"`lightning {command}` needs trained weights.\n"
            "Give --ckpt_path a checkpoint, a run folder or `last`, or set model.init_from."
        )
    split = "val" if command == "validate" else "test"
    if not data.has_split(split):
        raise UserError(f"There is no text to score.\nGive it with --data.{split} FILE.")
    trainer = experiment.build_trainer([recorder], [])
    module = experiment.build_module()
    data.prepare("validate" if command == "validate" else "test")
    recorder.plan = run_choice.new_run(experiment, module, str(trainer.precision))
    recorder.plan.name += f"-{command}"
    loop = trainer.validate if command == "validate" else trainer.test
    ckpt_path = origin.path if origin else None

    def score() -> None:
        loop(module, data, ckpt_path=ckpt_path, verbose=False)
        # Not by way of a logger, for which Lightning rounds to float32.
        recorder.record(trainer.global_step, module.scores)

    _run(trainer, recorder, score)
    return 0


def _run(trainer: Trainer, recorder: Recorder, loop: Callable[[], object]) -> None:
    status: Status = "FINISHED"
    try:
        loop()
    except (Stopped, SystemExit):  # Lightning turns a KeyboardInterrupt into the second.
        status = "KILLED"
        raise
    except MisconfigurationException as error:
        status = "FAILED"
        raise UserError(str(error)) from error
    except BaseException:
        status = "FAILED"
        raise
    finally:
        if dist.is_initialized() and status != "FAILED":
            dist.destroy_process_group()
        if trainer.is_global_zero:
            _report_end(trainer, recorder, status)


def _report_end(trainer: Trainer, recorder: Recorder, status: Status) -> None:
    run, plan, lines = recorder.run, recorder.plan, []
    if status == "FINISHED":
        last = {key: float(value) for key, value in trainer.callback_metrics.items()}
        metrics = run.metrics.latest() if run else last
        lines = [f"Finished at step {trainer.global_step}.", *summary.results(metrics)]
    try:
        _tell(trainer, lines)
    finally:  # The status is written even if nobody reads the output any more.
        link = recorder.close(status) if run else None
    if run and plan:
        _tell(trainer, summary.whereabouts(run, link, plan.use_mlflow))


def _report_complete(run: RunFolder, advice: str, use_mlflow: bool) -> None:
    print(f"{run.path} is already complete. {advice}")
    link, was_cut_short = None, run.info().status != "FINISHED"
    if was_cut_short:
        # It died between its last checkpoint and saying so.
        run.claim()
        run.update("FINISHED")
        link = Mirror(run).finish(hurry=False) if use_mlflow else None
    lines = summary.whereabouts(run, link, use_mlflow and was_cut_short)
    print(*summary.results(run.metrics.latest()), *lines, sep="\n")


def _tell(trainer: Trainer, lines: Iterable[str], *, progress: bool = False) -> None:
    """Results go to standard output, and the rest to standard error."""
    if trainer.is_global_zero:
        for line in lines:
            print(redact(line), file=sys.stderr if progress else sys.stdout, flush=True)


def _exit_code(trainer: Trainer, code: int) -> int:
    # If a process that Lightning started fails, Lightning kills rank 0, which has yet to report.
    environment = getattr(trainer.strategy, "cluster_environment", None)
    return 0 if isinstance(environment, LightningEnvironment) and trainer.local_rank else code
