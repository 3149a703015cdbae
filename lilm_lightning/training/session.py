"""Running a Trainer so that the command ends with a true status, whatever stops it.

Ranks agree on a stop by a vote after each step. A rank that fails prints its error and exits. The
launcher then ends the others, or their next collective fails, at the latest by its timeout.
"""

import os
import re
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn, Self

import torch.distributed as dist
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.plugins.environments.torchelastic import TorchElasticEnvironment
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, Trainer

from lilm_lightning import hardware, lightning_private
from lilm_lightning.callbacks.checkpointing import Checkpointing
from lilm_lightning.callbacks.example_losses import ExampleLosses
from lilm_lightning.callbacks.hang_timeout import HangTimeout
from lilm_lightning.callbacks.recorder import Recorder
from lilm_lightning.callbacks.samples import Samples
from lilm_lightning.callbacks.step_counting import callbacks_of
from lilm_lightning.callbacks.stop_vote import StopVote
from lilm_lightning.config.settings import Settings
from lilm_lightning.data import LilmDataModule
from lilm_lightning.errors import Diverged, Stopped, UserError
from lilm_lightning.redaction import redact
from lilm_lightning.runs.run_folder import Status
from lilm_lightning.training import slurm_job, summary
from lilm_lightning.training.module import LilmModule, step_callbacks
from lilm_lightning.training.signals import StopSignals, outliving_readers

# What gloo raises when another rank has gone, and when it has waited in vain.
_LOST_PEER = re.compile(r"by peer|Broken pipe|remote process exited|Connection was likely closed")
_TIMED_OUT = re.compile(r"Timed out waiting")


class Hung(UserError):
    """A collective has timed out. The run's record names the failure by this class."""


class Session:
    """The life of a `fit`, `validate` or `test`. Enter it first: signals are handled from then on.

    A stop by a signal ends the `with` block quietly, and sets `exit_code`. With `requeues`, it
    also puts the surrounding SLURM job back in the queue.
    """

    def __init__(self, *, requeues: bool = True) -> None:
        self.exit_code = 0
        self._requeues = requeues
        #: Gives the command that resumes a run.
        self.resume_command: Callable[[Path], str] = str
        self._signals, self._exits = StopSignals(), ExitStack()
        self._trainer: Trainer | None = None
        self._recorder: Recorder | None = None

    def __enter__(self) -> Self:
        self._exits.enter_context(self._signals.handled())
        self._exits.enter_context(self._signals.on_second_ctrl_c(self._stop_at_once))
        self._exits.enter_context(outliving_readers())
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        with self._exits:
            if isinstance(error, Stopped):
                self._report_stop(error.signal)
                return True
            if isinstance(error, Exception) and self._trainer and self._trainer.world_size > 1:
                self._leave_after(error, self._trainer)
        return False

    def fit(
        self,
        trainer: Trainer,
        module: LilmModule,
        data: LilmDataModule,
        ckpt_path: Path | None,
        recorder: Recorder,
        settings: Settings,
    ) -> None:
        """Add a run's callbacks around the user's own, train, and close the run."""
        vote = StopVote(lambda: self._signals.received)
        hang_timeout = HangTimeout(settings.hang_timeout) if trainer.world_size > 1 else None
        saves = settings.trainer["enable_checkpointing"] is not False
        checkpointing = Checkpointing(
            recorder, vote, hang_timeout, every=settings.checkpoint_every, enabled=saves
        )
        intervals = settings.validate_every, settings.evaluate.every
        ours: list[Callback] = [recorder, checkpointing, *step_callbacks(*intervals)]
        ours += _scoring_callbacks("fit", settings, trainer, data, recorder)
        if hang_timeout:
            ours.append(hang_timeout)
        if settings.sample_prompts:
            ours.append(Samples(recorder, settings.sample_prompts, settings.sample_tokens))
        callbacks = callbacks_of(trainer)
        callbacks[:] = [*ours, *callbacks, vote]
        if trainer.strategy.root_device.type == "cpu":
            hardware.keep_freed_memory()
        self._signals.deferring = True
        with self._recording(trainer, recorder):
            try:
                trainer.fit(module, datamodule=data, ckpt_path=ckpt_path)
            finally:
                checkpointing.writer.wait()

    def score(
        self,
        command: str,
        trainer: Trainer,
        module: LilmModule,
        data: LilmDataModule,
        ckpt_path: Path | None,
        recorder: Recorder,
        settings: Settings,
    ) -> None:
        """Run `validate` or `test`, and record the scores."""
        scoring = _scoring_callbacks(command, settings, trainer, data, recorder)
        callbacks_of(trainer)[:0] = [recorder, *scoring]
        with self._recording(trainer, recorder):
            run = trainer.validate if command == "validate" else trainer.test
            run(module, data, ckpt_path=ckpt_path, verbose=False)
            # Not by way of a logger, for which Lightning rounds to float32.
            recorder.record(trainer.global_step, module.scores)

    @contextmanager
    def _recording(self, trainer: Trainer, recorder: Recorder) -> Iterator[None]:
        """Close the run with the status that the block ends with."""
        self._trainer, self._recorder = trainer, recorder
        lightning_private.leave_signals_alone(trainer)
        try:
            yield
        except (Stopped, SystemExit) as stop:  # Lightning makes a KeyboardInterrupt the second.
            if isinstance(stop, Stopped) and self._signals.deferring:  # The ranks have voted.
                slurm_job.end_together(self._exits)
            self._close(trainer, recorder, "KILLED")
            raise
        except Exception as error:
            failure = _explained(error, trainer)
            self._close(trainer, recorder, "FAILED", failure)
            if failure is error:
                raise
            raise failure from error
        slurm_job.end_together(self._exits)
        self._close(trainer, recorder, "FINISHED")

    @staticmethod
    def _close(
        trainer: Trainer, recorder: Recorder, status: Status, failure: Exception | None = None
    ) -> None:
        if dist.is_initialized() and status != "FAILED":
            dist.destroy_process_group()
        if not trainer.is_global_zero:
            return
        run = recorder.run
        if status == "FINISHED":
            last = {key: float(value) for key, value in trainer.callback_metrics.items()}
            metrics = run.metrics.final() if run else last
            _print([f"Finished at step {trainer.global_step}.", *summary.describe_results(metrics)])
        if run:
            on_mlflow = recorder.close(status, failure)
            _print([*summary.describe_outputs(run), *on_mlflow])

    def _report_stop(self, stop: signal.Signals) -> None:
        trainer, run = self._trainer, self._recorder and self._recorder.run
        self.exit_code = 0 if trainer and _leaves_code_to_rank_zero(trainer) else 128 + stop
        if trainer and not trainer.is_global_zero:
            return
        lines = [f"Stopped by {stop.name} after step {trainer.global_step if trainer else 0}."]
        if run:
            lines.append(f"Resume with: {self.resume_command(run.path)}")
        _print(lines, sys.stderr)
        # These come from a person, who wants the run to stay stopped.
        is_by_hand = stop.name in ("SIGINT", "SIGQUIT", "SIGHUP")
        if self._requeues and not is_by_hand and (outcome := slurm_job.requeue()):
            _print([outcome], sys.stderr)

    def _leave_after(self, error: Exception, trainer: Trainer) -> NoReturn:
        """End one of several ranks after an error."""
        if isinstance(error, Diverged) and not trainer.is_global_zero:
            # Every rank has found it, and rank 0 reports it.
            self._leave(0 if _leaves_code_to_rank_zero(trainer) else 1)
        is_short = isinstance(error, UserError)
        shown = f"error: {error}" if is_short else "".join(traceback.format_exception(error))
        _print([f"Rank {trainer.global_rank} failed:\n{shown.rstrip()}"], sys.stderr)
        self._leave(1)

    def _stop_at_once(self) -> NoReturn:
        try:
            if self._trainer and not self._trainer.is_global_zero:
                time.sleep(1)  # Or rank 0 would report this rank's death.
            else:
                run = self._recorder and self._recorder.run
                if run and run.info().status == "RUNNING":
                    run.update("KILLED")
                print("Interrupted.", file=sys.stderr)
        finally:
            self._leave(128 + signal.SIGINT)

    def _leave(self, code: int) -> NoReturn:
        """Exit without Python's clean-up, which would wait for ranks that are gone."""
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        if self._trainer and (launcher := self._trainer.strategy.launcher):
            with suppress(Exception):
                launcher.kill(getattr(signal, "SIGKILL", signal.SIGTERM))
        os._exit(code)


def _scoring_callbacks(
    command: str, settings: Settings, trainer: Trainer, data: LilmDataModule, recorder: Recorder
) -> list[Callback]:
    callbacks: list[Callback] = [ExampleLosses(recorder)]
    if settings.evaluate.answers or settings.evaluate.tasks:
        from lilm_lightning.callbacks.evaluate import Evaluate

        callbacks.append(Evaluate(command, settings, trainer, data, recorder))
    return callbacks


def _explained(error: Exception, trainer: Trainer) -> Exception:
    """Turn an error whose traceback would mislead into one that names the cause."""
    # After an error in a `setup` hook, Lightning moves a model that has no weights yet.
    if "out of meta tensor" in str(error) and isinstance(error.__context__, Exception):
        error = error.__context__
    if isinstance(error, MisconfigurationException):
        return UserError(str(error))
    if trainer.world_size > 1 and isinstance(error, RuntimeError):
        if _TIMED_OUT.search(str(error)):
            return Hung(
                "Another rank has not answered in time. Each has printed where it is.\n"
                "If a step can take that long, raise hang_timeout."
            )
        if _LOST_PEER.search(str(error)):
            return UserError("Another rank has failed or was killed. Its log has the cause.")
    return error


def _leaves_code_to_rank_zero(trainer: Trainer) -> bool:
    """Tell whether this rank must exit with 0 when all ranks end alike.

    Lightning and srun kill the other ranks when one exits with an error, and rank 0 has yet to
    report. The job's exit code is rank 0's.
    """
    cluster = getattr(trainer.strategy, "cluster_environment", None)
    is_child = isinstance(cluster, LightningEnvironment) and trainer.local_rank > 0
    is_task = "SLURM_STEP_ID" in os.environ and not isinstance(cluster, TorchElasticEnvironment)
    return is_child or (is_task and trainer.global_rank > 0)


def _print(lines: Iterable[str], stream: Any = None) -> None:
    for line in lines:
        print(redact(line), file=stream, flush=True)
