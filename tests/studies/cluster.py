"""A stand-in for SLURM that really runs what is submitted, one job at a time."""

import multiprocessing
import os
import re
import shlex
import sys
import threading
from pathlib import Path

from tests.processes import free_port

COMMANDS = {
    "sbatch": 'n=$(($(ls jobs | wc -l) + 1)); cp "$1" jobs/$n; env -0 > environments/$n; '
    "touch queue/$n; echo Submitted batch job $n",
    "squeue": "ls queue",
    "scontrol": "echo JobState=RUNNING",
    "srun": "",
}


def _task(folder, environment, submitted):
    from submitit.core.submission import process_job

    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:0] = environment["PYTHONPATH"].split(os.pathsep)
    process_job(submitted)


class Cluster(threading.Thread):
    """Its commands go in `bin`, which must be on the PATH."""

    def __init__(self):
        super().__init__(daemon=True)
        self.closing, self.tasks, self.folder = threading.Event(), [], Path.cwd()
        for name in ("bin", "jobs", "environments", "queue"):
            Path(name).mkdir(exist_ok=True)
        for name, script in COMMANDS.items():
            Path("bin", name).write_text(f"#!/bin/sh\n{script}\n")
            Path("bin", name).chmod(0o755)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        for task in self.tasks:
            task.kill()
        self.join()

    def submitted(self):
        """The name and the number of tasks of each job so far."""
        scripts = [(self.folder / "jobs" / str(n)).read_text() for n in self._numbers("jobs")]
        return [(_option(s, "job-name"), int(_option(s, "ntasks-per-node"))) for s in scripts]

    def _numbers(self, folder):
        return sorted(int(path.name) for path in (self.folder / folder).iterdir())

    def run(self):
        while not self.closing.wait(0.02):
            for number in self._numbers("queue")[:1]:
                self._run_job(number)
                (self.folder / "queue" / str(number)).unlink()

    def _run_job(self, number):
        script = (self.folder / "jobs" / str(number)).read_text()
        count, submitted = int(_option(script, "ntasks-per-node")), shlex.split(script)[-1]
        job = {"JOB_ID": number, "JOB_NAME": _option(script, "job-name"), "STEP_ID": 0}
        job |= {"NTASKS": count, "NNODES": 1, "JOB_NUM_NODES": 1, "NODEID": 0}
        job |= dict.fromkeys(("NODELIST", "JOB_NODELIST"), "127.0.0.1")
        exported = (self.folder / "environments" / str(number)).read_text().split("\0")[:-1]
        shared = dict(entry.split("=", 1) for entry in exported)
        shared |= {"SUBMITIT_EXECUTOR": "slurm", "MASTER_PORT": str(free_port())}
        for rank in range(count):
            own = job | {"PROCID": rank, "LOCALID": rank}
            environment = shared | {f"SLURM_{key}": str(value) for key, value in own.items()}
            task = multiprocessing.get_context("forkserver").Process(
                target=_task, args=(self.folder, environment, submitted)
            )
            task.start()
            self.tasks.append(task)
        tasks = self.tasks[-count:]
        # As srun's --kill-on-bad-exit does.
        while None in (codes := [task.exitcode for task in tasks]) and not any(codes):
            if self.closing.wait(0.02):
                break
        for task in tasks:
            task.kill()
            task.join()


def _option(script, name):
    return shlex.split(re.search(rf"^#SBATCH --{name}=(.*)", script, re.MULTILINE)[1])[0]
