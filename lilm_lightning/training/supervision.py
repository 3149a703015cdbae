"""Ending a process whose main thread cannot: at a second Ctrl-C, or at another rank's fault."""

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import NoReturn

import torch.distributed as dist
from lightning.fabric.plugins.environments.cluster_environment import ClusterEnvironment
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.plugins.environments.torchelastic import TorchElasticEnvironment
from lightning.pytorch import Trainer

from lilm_lightning.checkpoints.background_writer import BackgroundWriter
from lilm_lightning.errors import SharedFailure
from lilm_lightning.training import lightning_private, slurm_job
from lilm_lightning.training.callbacks.recorder import Recorder
from lilm_lightning.training.interruption import Stopped
from lilm_lightning.training.stop_vote import all_ranks_come_to
from lilm_lightning.training.watchdog import HANG_TIMEOUT, SECONDS_FOR_SLOW_WORK, Fault, Watchdog

_SECONDS_FOR_LAST_WRITE = 20


class Supervision:
    """Keeps a watchdog for as long as this rank and others depend on each other."""

    def __init__(self, recorder: Recorder) -> None:
        self.hang_timeout: float = HANG_TIMEOUT
        self.writer = BackgroundWriter()
        self._recorder = recorder
        self._trainer: Trainer | None = None
        self._watchdog: Watchdog | None = None
        self._leaving = threading.Lock()

    def fail_before_start(self, error: Exception) -> None:
        """For an error that left no Trainer. It returns only if no other rank is waiting."""
        if self._trainer is None:
            is_torchrun = TorchElasticEnvironment.detect()
            cluster = TorchElasticEnvironment() if is_torchrun else slurm_job.cluster_environment()
            if cluster and cluster.world_size() > 1:
                self._watch(cluster).fail(error)

    @contextmanager
    def preparing(
        self, trainer: Trainer, expected: tuple[type[Exception], ...] = ()
    ) -> Iterator[None]:
        """Before the ranks connect, which may be hours apart. All ranks raise `expected` alike."""
        self._trainer = trainer
        slurm_job.check_layout(trainer)
        cluster = (
            _cluster(trainer) if trainer.world_size > 1 and not dist.is_initialized() else None
        )
        if cluster and (cluster.creates_processes_externally or trainer.num_nodes > 1):
            self._watch(cluster).is_preparing = True
        try:
            yield
        except BaseException as error:
            if self._watchdog and isinstance(error, Stopped):
                time.sleep(2)  # In which the others get the same signal, if they are to.
                self._watchdog.close(expectedly=False)
            elif self._watchdog and isinstance(error, expected):
                self._watchdog.close()
            elif self._watchdog:
                self._watchdog.fail(error)
            raise
        if cluster:
            watchdog = self._watchdog or self._watch(cluster)
            watchdog.is_preparing = False
            trainer.callbacks.insert(0, watchdog)  # type: ignore[attr-defined]
            # The watchdog ends a hang. torch's own limit must not end a wait that it allows.
            lightning_private.let_collectives_wait(
                trainer, 24 * SECONDS_FOR_SLOW_WORK + self.hang_timeout
            )

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if self._watchdog and not _is_shared(error):
                self._watchdog.fail(error)
            raise
        finally:
            if self._watchdog:
                self._watchdog.close()
            self.writer.wait()

    def _watch(self, cluster: ClusterEnvironment) -> Watchdog:
        self._watchdog = Watchdog(cluster, self.hang_timeout, self._record, partial(self._leave, 1))
        return self._watchdog

    def _record(self, fault: Fault) -> None:
        if run := self._recorder.run:
            is_killed = fault.kind in ("Died", "SystemExit", "KeyboardInterrupt")
            error = None if is_killed else type(fault.kind, (Exception,), {})(fault.message)
            self.writer.wait(_SECONDS_FOR_LAST_WRITE)
            self._recorder.close("KILLED" if is_killed else "FAILED", error)
            print(f"Run folder: {run.path}", flush=True)

    def stop_at_once(self) -> NoReturn:
        try:
            if self._trainer and not self._trainer.is_global_zero:
                time.sleep(1)  # Or rank 0 would report this rank's death.
            else:
                if (run := self._recorder.run) and run.info().status == "RUNNING":
                    run.update("KILLED")
                print("Interrupted.", file=sys.stderr)
        finally:
            self._leave(128 + signal.SIGINT)

    def _leave(self, code: int) -> NoReturn:
        """Without Python's own exit, which would wait for the ranks that are gone."""
        with self._leaving:
            for stream in (sys.stdout, sys.stderr):
                with suppress(Exception):
                    stream.flush()
            if self._trainer and (launcher := self._trainer.strategy.launcher):
                with suppress(Exception):
                    launcher.kill(getattr(signal, "SIGKILL", signal.SIGTERM))
            cluster = self._trainer and _cluster(self._trainer)
            is_child = isinstance(cluster, LightningEnvironment) and cluster.local_rank()
            os._exit(0 if is_child else code)


def _is_shared(error: BaseException) -> bool:
    if isinstance(error, SharedFailure):
        # Rank 0 alone finds that a ModelCheckpoint's weights have diverged.
        with suppress(dist.DistError):
            return all_ranks_come_to("failure")
        return True  # Rank 0 has left, with the store.
    return isinstance(error, Stopped)


def _cluster(trainer: Trainer) -> ClusterEnvironment | None:
    return getattr(trainer.strategy, "cluster_environment", None)


def exit_code(trainer: Trainer, code: int) -> int:
    """For an ending that all ranks share.

    Lightning and srun kill the other ranks when one exits with an error, and rank 0 has yet to
    report. The job's exit code is rank 0's.
    """
    cluster = _cluster(trainer)
    is_child = isinstance(cluster, LightningEnvironment) and trainer.local_rank
    is_task = "SLURM_STEP_ID" in os.environ and not isinstance(cluster, TorchElasticEnvironment)
    return 0 if is_child or (is_task and trainer.global_rank) else code
