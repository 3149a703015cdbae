"""Running fit, validate and test, and ending each with a true status."""

import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch.distributed as dist
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, Trainer

from lilm_lightning.data import LilmDataModule
from lilm_lightning.errors import SharedFailure, UserError
from lilm_lightning.redaction import redact
from lilm_lightning.runs.mirror import Mirror
from lilm_lightning.runs.run_folder import RunFolder, Status
from lilm_lightning.training import lightning_private, slurm_job, summary
from lilm_lightning.training.callbacks.checkpointing import Checkpointing
from lilm_lightning.training.callbacks.recorder import Recorder, RecordLogger, RunPlan
from lilm_lightning.training.callbacks.samples import Samples
from lilm_lightning.training.hardware import keep_freed_memory
from lilm_lightning.training.interruption import Stopped, StopSignals, outliving_readers
from lilm_lightning.training.module import LilmModule
from lilm_lightning.training.step_counting import ValidateEvery
from lilm_lightning.training.step_metrics import StepMetrics
from lilm_lightning.training.supervision import Supervision, exit_code
from lilm_lightning.training.watchdog import HANG_TIMEOUT


@dataclass
class Launch:
    """What a fit trains, once its settings are checked and its data is prepared."""

    module: LilmModule
    data: LilmDataModule
    #: None leaves no trace.
    plan: RunPlan | None
    ckpt_path: Path | None
    opening_lines: list[str]
    #: Gives the command that continues a run.
    resuming: Callable[[Path], str]


class AlreadyComplete(Exception):
    def __init__(
        self, run: RunFolder, last_stage: str | None, *, ended_early: bool, use_mlflow: bool
    ) -> None:
        self.run, self.use_mlflow = run, use_mlflow
        # Stages set the length, and refuse trainer.max_steps.
        length = f"stages.{last_stage}.steps" if last_stage else "trainer.max_steps"
        other_way = ", or add a stage" if last_stage else " or max_epochs"
        self.advice = (
            "It ended early. To go on, raise trainer.max_time, or change the callback that "
            f"ended it and {length}."
            if ended_early
            else f"To go on, raise {length}{other_way}."
        )


class AlreadyTrained(Exception):
    """A longer run has passed through the result, and stays as it is."""


class Fit:
    """Make it first, as a stop signal is handled from then on.

    As a context, it also tells the other ranks of an error that comes before `run`.
    """

    def __init__(self) -> None:
        self._signals, self._recorder = StopSignals(), Recorder()
        self._supervision = Supervision(self._recorder)
        self.logger = RecordLogger(self._recorder)
        self._exits = ExitStack()

    def __enter__(self) -> Self:
        self._exits.enter_context(self._signals.reclaiming())
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._exits:
            if isinstance(error, Exception):
                self._supervision.fail_before_start(error)

    def callbacks(self, config: Any) -> list[Callback]:
        """`config` is the experiment's parsed settings."""
        checkpointing = Checkpointing(
            self._recorder,
            self._signals,
            every=config.checkpoint_every,
            enabled=config.trainer.enable_checkpointing is not False,
        )
        self._supervision.writer = checkpointing.writer
        self._supervision.hang_timeout = config.get("hang_timeout", HANG_TIMEOUT)
        # In this order: StepMetrics logs the steps that validate, and they are saved after that.
        return [
            self._recorder,
            ValidateEvery(config.validate_every),
            StepMetrics(),
            checkpointing,
            Samples(self._recorder, config.sample_prompts, config.sample_tokens),
        ]

    def run(self, trainer: Trainer, prepare: Callable[[], Launch]) -> int:
        """Gives the exit code."""
        recorder, supervision, launch = self._recorder, self._supervision, None
        with outliving_readers(), self._signals.on_second_ctrl_c(supervision.stop_at_once):
            try:
                with supervision.preparing(trainer, expected=(AlreadyComplete, AlreadyTrained)):
                    launch = prepare()
                    recorder.plan = launch.plan
                    _tell(trainer, launch.opening_lines, progress=True)
                    if trainer.strategy.root_device.type == "cpu":
                        keep_freed_memory()
                    lightning_private.leave_signals_alone(trainer)
                    self._signals.deferring = True
                loop = partial(
                    trainer.fit, launch.module, datamodule=launch.data, ckpt_path=launch.ckpt_path
                )
                _run(trainer, recorder, supervision, loop)
            except AlreadyComplete as complete:
                if trainer.is_global_zero:
                    _report_complete(complete.run, complete.advice, complete.use_mlflow)
            except AlreadyTrained as trained:
                _tell(trainer, [str(trained)])
            except Stopped as stop:
                lines = [f"Stopped by {stop.signal.name} after step {trainer.global_step}."]
                if recorder.run and launch:
                    lines.append(f"Resume with: {launch.resuming(recorder.run.path)}")
                _tell(trainer, lines, progress=True)
                # These two come from a person, who wants the run to stay stopped.
                if trainer.is_global_zero and stop.signal.name not in ("SIGINT", "SIGHUP"):
                    _tell(trainer, filter(None, [slurm_job.requeue()]), progress=True)
                return exit_code(trainer, 128 + stop.signal)
            except SharedFailure:
                if trainer.is_global_zero:
                    raise
                return exit_code(trainer, 1)
        return 0


def score(command: str, trainer: Trainer, recorder: Recorder, launch: Launch) -> None:
    """`validate` or `test`."""
    recorder.plan, supervision = launch.plan, Supervision(recorder)

    def loop() -> None:
        run = trainer.validate if command == "validate" else trainer.test
        run(launch.module, launch.data, ckpt_path=launch.ckpt_path, verbose=False)
        # Not by way of a logger, for which Lightning rounds to float32.
        recorder.record(trainer.global_step, launch.module.scores)

    with outliving_readers():
        with supervision.preparing(trainer):
            _tell(trainer, launch.opening_lines, progress=True)
        _run(trainer, recorder, supervision, loop)


def _run(
    trainer: Trainer, recorder: Recorder, supervision: Supervision, loop: Callable[[], object]
) -> None:
    status: Status = "FINISHED"
    failure: BaseException | None = None
    try:
        with supervision.running():
            try:
                loop()
            except MisconfigurationException as error:
                raise UserError(str(error)) from error
    except (Stopped, SystemExit):  # Lightning turns a KeyboardInterrupt into the second.
        status = "KILLED"
        raise
    except BaseException as error:
        status, failure = "FAILED", error
        raise
    finally:
        if dist.is_initialized() and status != "FAILED":
            dist.destroy_process_group()
        if trainer.is_global_zero:
            _report_end(trainer, recorder, status, failure)


def _report_end(
    trainer: Trainer, recorder: Recorder, status: Status, failure: BaseException | None
) -> None:
    run, plan, lines = recorder.run, recorder.plan, []
    if status == "FINISHED":
        last = {key: float(value) for key, value in trainer.callback_metrics.items()}
        metrics = run.metrics.latest() if run else last
        lines = [f"Finished at step {trainer.global_step}.", *summary.results(metrics)]
    _tell(trainer, lines)
    link = recorder.close(status, failure) if run else None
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
