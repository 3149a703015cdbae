"""Ending every rank when one of them fails, dies or hangs.

The others are by then inside a collective that Python cannot interrupt, so a thread does it.
Rank 0 decides which fault came first, records it, and is the first to exit.
"""

import faulthandler
import os
import re
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, NoReturn

from lightning.fabric.plugins.environments.cluster_environment import ClusterEnvironment
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, LightningModule, Trainer

from lilm_lightning.errors import SharedFailure, UserError
from lilm_lightning.redaction import redact
from lilm_lightning.training.lifelines import Lifelines

HANG_TIMEOUT = 600
#: If hang_timeout is less: the time until a first batch ends, and for an import, compile or save.
SECONDS_TO_START, SECONDS_FOR_SLOW_WORK = 600, 3600
_SLOW_WORK = (
    "<frozen importlib._bootstrap>",
    "_dynamo/convert_frame.py",
    "_inductor/compile_fx.py",
    "_inductor/runtime/triton_heuristics.py",
    "checkpoints/checkpoint_file.py",
    "checkpoints/background_writer.py",
)
_TICK = 0.2
_SECONDS_TO_ANSWER, _SECONDS_TO_ARRIVE, _SECONDS_TO_RECORD = 5, 20, 25
# What a collective raises when another rank's end of it has gone.
_LOST_PEER = re.compile(r"by peer|Broken pipe|remote process exited|Connection was likely closed")
_SECONDS_TO_DIE = 3
# A socket's buffer holds this much of each text.
_LONGEST_MESSAGE = 4000


@dataclass
class Fault:
    rank: int
    #: An error's class, Hung or Died.
    kind: str
    message: str


class Watchdog(Callback):
    """`record` is called on rank 0, and `leave` ends the process."""

    def __init__(
        self,
        cluster: ClusterEnvironment,
        hang_timeout: float,
        record: Callable[[Fault], object],
        leave: Callable[[], NoReturn],
    ) -> None:
        self._rank, self._ranks = cluster.global_rank(), cluster.world_size()
        self._speaks_for_node = cluster.local_rank() == 0
        self._hang_timeout, self._record, self._leave = hang_timeout, record, leave
        self._lines = Lifelines(self._rank, cluster.main_address, cluster.main_port)
        #: While it is set, this rank may take any time.
        self.is_preparing = False
        self._moved = self._has_started = self._heard_progress = self._is_unanswered = False
        self._idle = self._slow_for = 0.0
        self._finished: set[int] = set()
        self._own: tuple[Fault, str] | None = None
        self._unwound, self._closing = threading.Event(), threading.Event()
        self._alarm_lock = threading.Lock()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._thread.start()

    def _note_progress(self, *_: Any, **__: Any) -> None:
        self._moved = True
        if not self._has_started:
            self._has_started = True
            self._set_alarm()  # The thread may never get another turn to shorten it.

    on_train_batch_end = on_validation_batch_end = on_test_batch_end = _note_progress

    def on_exception(self, trainer: Trainer, module: LightningModule, error: BaseException) -> None:
        # Already here, since Lightning's teardown may wait for the device, and so for the others.
        if isinstance(error, Exception) and not isinstance(error, SharedFailure):
            self._report(error)

    def fail(self, error: BaseException) -> NoReturn:
        self._report(error)
        self._unwound.set()
        self._thread.join()
        raise error

    def _report(self, error: BaseException) -> None:
        if self._own is None:
            is_short = isinstance(error, UserError | MisconfigurationException)
            shown = f"error: {error}" if is_short else "".join(traceback.format_exception(error))
            message = redact(str(error))[:_LONGEST_MESSAGE]
            self._own = Fault(self._rank, type(error).__name__, message), redact(shown.rstrip())

    def close(self, *, expectedly: bool = True) -> None:
        """This rank has left its last collective. If the others expect more, they end too."""
        self._is_expected_to_close = expectedly
        self._closing.set()
        self._thread.join(_SECONDS_TO_ARRIVE)

    def _watch(self) -> None:
        looked_at = time.monotonic()
        while not self._closing.is_set():
            if fault := self._listen():
                self._end(fault)
            if self._own:
                self._end(self._first_fault(self._own[0]))
            if (elapsed := time.monotonic() - looked_at) >= 1:
                looked_at += elapsed
                # The time for which the whole job was suspended does not count.
                self._keep_time(min(elapsed, 2))
        faulthandler.cancel_dump_traceback_later()
        if self._is_expected_to_close:
            self._lines.send({"finished": True})
            # Closing with something unread would reset the line, and could lose that message.
            self._lines.receive(0)
        self._lines.close()

    def _keep_time(self, elapsed: float) -> None:
        """The job hangs if no rank moves, since the others soon wait for one that is stuck."""
        self._slow_for = self._slow_for + elapsed if _is_at_slow_work() else 0
        moved = self._moved or self.is_preparing
        if moved:
            self._moved, self._slow_for = False, 0
        moved = moved or 0 < self._slow_for < SECONDS_FOR_SLOW_WORK
        if moved or (self._heard_progress and self._rank == 0):
            self._lines.send({"moved": True})
        self._idle = 0 if moved or self._heard_progress else self._idle + elapsed
        self._heard_progress = False
        limit = self._set_alarm()
        if self._idle > limit + 1 + (_SECONDS_TO_ANSWER if self._rank else 0):
            self._end(self._first_fault(Fault(self._rank, "Hung", _hang_message(limit))))

    def _set_alarm(self) -> float:
        """For a call that hangs and holds the interpreter's lock, which stops the thread too.

        Gives the seconds without progress that make a hang.
        """
        with self._alarm_lock:
            limit = max(self._hang_timeout, 0 if self._has_started else SECONDS_TO_START)
            faulthandler.dump_traceback_later(limit + 2, file=2)
        return limit

    def _listen(self) -> Fault | None:
        faults = []
        for rank, message in self._lines.receive(_TICK):
            self._heard_progress |= "moved" in message
            if "finished" in message:
                self._finished.add(rank)
            elif "fault" in message:
                faults.append(Fault(**message["fault"]))
            elif "closed" in message and rank not in self._finished:
                cause = "It was killed, ran out of memory, or its machine is gone."
                faults.append(Fault(rank, "Died", f"Rank {rank} has died. {cause}"))
        return min(faults, key=_is_lost_peer, default=None)

    def _cause_of(self, fault: Fault) -> Fault:
        """A dying rank's collectives can break before its lifeline does."""
        deadline = time.monotonic() + _SECONDS_TO_DIE
        while _is_lost_peer(fault) and time.monotonic() < deadline:
            if (other := self._listen()) and other.rank != fault.rank and not _is_lost_peer(other):
                return other
        return fault

    def _first_fault(self, own: Fault) -> Fault:
        """Asks rank 0, so that an error which all ranks raise is shown once."""
        if self._rank == 0:
            return own
        deadline = time.monotonic() + _SECONDS_TO_ARRIVE
        while not self._lines.met and time.monotonic() < deadline:
            if first := self._listen():
                return first
        self._lines.send({"fault": asdict(own)})
        deadline = time.monotonic() + _SECONDS_TO_ANSWER
        while self._lines.connected and time.monotonic() < deadline:
            if first := self._listen():
                return own if first.kind == "Died" else first
        self._is_unanswered = True
        return own

    def _end(self, fault: Fault) -> NoReturn:
        faulthandler.cancel_dump_traceback_later()
        try:
            if self._rank == 0:
                fault = self._cause_of(fault)
                self._lines.send({"fault": asdict(fault)})
            self._show(fault)
            if self._own:
                self._unwound.wait(_SECONDS_TO_ANSWER)  # For other callbacks' on_exception.
            if self._rank == 0:
                self._lead_out(fault)
            else:
                self._follow_out()
        finally:
            self._leave()

    def _show(self, fault: Fault) -> None:
        if fault.kind == "Hung":
            with tempfile.TemporaryFile("w+") as stacks:  # To print them in one piece.
                faulthandler.dump_traceback(stacks)
                stacks.seek(0)
                _say(f"Rank {self._rank} is at:\n{stacks.read()}")
        if self._own and self._own[0] == fault:
            _say(f"Rank {self._rank} failed:\n{self._own[1]}")
        elif self._speaks_for_node or self._is_unanswered:
            is_error = fault.kind not in ("Hung", "Died")
            source = f"Rank {fault.rank} failed with {fault.kind}: " if is_error else ""
            _say(f"error: {source}{fault.message}")

    def _lead_out(self, fault: Fault) -> None:
        started = time.monotonic()
        recording = threading.Thread(target=self._record, args=(fault,), daemon=True)
        recording.start()
        told, last_arrival = set(self._lines.met), 0.0
        while True:
            waited = time.monotonic() - started
            silent = self._lines.connected - self._finished
            are_absent = not self._has_started and len(told) < self._ranks - 1
            if not (
                (recording.is_alive() and waited < _SECONDS_TO_RECORD)
                or (are_absent and waited < _SECONDS_TO_ARRIVE)
                or (silent and waited < last_arrival + _SECONDS_TO_ANSWER)
            ):
                break
            self._listen()
            if told != self._lines.met.keys():
                told, last_arrival = set(self._lines.met), waited
                self._lines.send({"fault": asdict(fault)})
        if fault.kind == "Hung" and (silent := set(range(1, self._ranks)) - self._finished):
            _say(f"These ranks do not answer: {', '.join(map(str, sorted(silent)))}.")

    def _follow_out(self) -> None:
        """A launcher kills all ranks once one has exited, and rank 0 has yet to record."""
        self._lines.send({"finished": True})
        deadline = time.monotonic() + _SECONDS_TO_RECORD + _SECONDS_TO_ANSWER
        while self._lines.connected and not self._is_unanswered and time.monotonic() < deadline:
            self._listen()
        if self._lines.connected and self._lines.met[0] == os.getppid():
            # Rank 0 started this process, so no launcher is there to end it.
            os.kill(os.getppid(), getattr(signal, "SIGKILL", signal.SIGTERM))


def _is_lost_peer(fault: Fault) -> bool:
    return bool(_LOST_PEER.search(fault.message))


def _hang_message(limit: float) -> str:
    return (
        f"No rank has made progress for {limit:g} seconds. Each prints where it is.\n"
        "If a batch can take that long, raise hang_timeout."
    )


def _is_at_slow_work() -> bool:
    return any(
        frame.f_code.co_filename.replace(os.sep, "/").endswith(_SLOW_WORK)
        for top in sys._current_frames().values()
        for frame, _ in traceback.walk_stack(top)
    )


def _say(text: str) -> None:
    sys.stderr.write(f"{text}\n")
    sys.stderr.flush()
