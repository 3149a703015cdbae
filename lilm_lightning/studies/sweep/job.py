"""One run of a study, as the process that trains it sees it."""

import os
import signal
import subprocess
import sys
import traceback
from dataclasses import dataclass
from typing import Any

from filelock import FileLock

from lilm_lightning.config.checking import config_file
from lilm_lightning.config.launch import fit
from lilm_lightning.errors import UserError
from lilm_lightning.redaction import redact
from lilm_lightning.studies.sweep.trial_dir import SETTLED, TrialDir


@dataclass
class Job:
    title: str
    #: Complete, so that editing a base file does not change a sweep that is under way.
    settings: dict[str, Any]
    trial_dir: TrialDir
    devices: int
    nodes: int

    def lead(self, *, starts_ranks: bool = False) -> int:
        """Train as the only or the first rank, with the output going to the trial_dir's log."""
        self.trial_dir.path.mkdir(parents=True, exist_ok=True)
        # A run can outlive the sweep that started it. The next sweep's job then waits here.
        with FileLock(self.trial_dir.path / ".job.lock"):
            if self.trial_dir.state() in SETTLED:
                return 0
            flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND
            log = os.open(self.trial_dir.log, flags, 0o666)
            os.dup2(log, 1)
            os.dup2(log, 2)
            return self.train(starts_ranks=starts_ranks)

    def train(self, *, starts_ranks: bool = False) -> int:
        with config_file(self.settings) as path:
            arguments = ["--config", str(path)]
            if self.trial_dir.run():
                arguments += ["--ckpt_path", "last"]
            if starts_ranks:
                # Lightning starts the other ranks by repeating the command line, so there must
                # be one. Signals reach them as members of this process group.
                signal.signal(signal.SIGINT, lambda *_: None)
                command = [sys.executable, "-P", "-m", "lilm_lightning", "fit", *arguments]
                return subprocess.call(command)
            try:
                return fit(arguments)
            except UserError as error:
                print(f"error: {redact(str(error))}", file=sys.stderr, flush=True)
            except Exception:
                print(redact(traceback.format_exc()), file=sys.stderr, end="", flush=True)
            return 1
