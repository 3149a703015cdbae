"""Running the `lightning` command in real processes.

They are forked from a server that has imported torch and Lightning, which saves seconds each.
"""

import json
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from lilm_lightning.cli.main import main

REPOSITORY = Path(__file__).parents[1]
EXPERIMENTS = REPOSITORY / "experiments"
SMOKE = ["--config", EXPERIMENTS / "smoke.yaml"]
# Most tests read the run folder, and need not wait for MLflow to start.
QUICK = [*SMOKE, "--trainer.logger=false", "--trainer.accelerator=cpu"]
EXACT = [
    "--model.config.attn_dropout_p=0",
    "--model.config.resid_dropout_p=0",
    "--trainer.precision=32-true",
]
PATIENCE = 300

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["lilm_lightning.training.fit", "datasets", "torch._dynamo"])
_started = []


def _child(arguments, folder, environment, out, err):
    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, path in ((1, out), (2, err)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
    sys.path[:0] = environment.get("PYTHONPATH", "").split(os.pathsep)
    sys.argv = ["lightning", *arguments]
    sys.exit(main())


class Command:
    def __init__(self, *arguments, env=None):
        self._files = [tempfile.NamedTemporaryFile() for _ in range(2)]  # noqa: SIM115
        environment = {**os.environ, **(env or {})}
        settings = [list(map(str, arguments)), Path.cwd(), environment]
        self._process = _context.Process(
            target=_child, args=(*settings, *(file.name for file in self._files))
        )
        self._process.start()
        self.pid = self._process.pid
        _started.append(self)

    @property
    def stdout(self):
        return Path(self._files[0].name).read_text()

    @property
    def stderr(self):
        return Path(self._files[1].name).read_text()

    @property
    def code(self):
        return self._process.exitcode

    def wait(self, code=0):
        """Pass `code=None` to accept any."""
        self._process.join(PATIENCE)
        assert self.code is not None, f"Still running:\n{self.stderr}"
        assert code in (None, self.code), f"Exit code {self.code}:\n{self.stdout}{self.stderr}"
        return self

    def kill(self):
        if self.code is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
            self._process.join()


def end_leftovers():
    while _started:
        _started.pop().kill()


def lightning(*arguments, code=0, env=None):
    return Command(*arguments, env=env).wait(code)


def fit(*arguments, code=0, env=None):
    return lightning("fit", *QUICK, *arguments, code=code, env=env)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start_ranks(command, strategy, count, *arguments, nodes=1):
    """A process for each rank, with the environment that torchrun gives it."""
    devices = count // nodes
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": count}
    shared |= {"LOCAL_WORLD_SIZE": devices, "TORCHELASTIC_RUN_ID": "test"}
    layout = [f"--trainer.strategy={strategy}", f"--trainer.devices={devices}"]
    layout += [f"--trainer.num_nodes={nodes}"]
    ranks = []
    for rank in range(count):
        own = {"RANK": rank, "LOCAL_RANK": rank % devices, "GROUP_RANK": rank // devices}
        env = {key: str(value) for key, value in (shared | own).items()}
        ranks.append(Command(command, *arguments, *layout, env=env))
    return ranks


def start_fit(strategy, count, *arguments, nodes=1):
    if strategy == "auto":
        return [Command("fit", *QUICK, *arguments)]
    return start_ranks("fit", strategy, count, *QUICK, *arguments, nodes=nodes)


def fit_on(strategy, count, *arguments, code=0, nodes=1):
    return [rank.wait(code) for rank in start_fit(strategy, count, *arguments, nodes=nodes)]


def callback(kind, **arguments):
    """The flag that adds one of the callbacks in tests/probes.py."""
    spec = {"class_path": f"tests.probes.{kind}", "init_args": arguments}
    return f"--trainer.callbacks+={json.dumps(spec)}"


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "Waited in vain."
        time.sleep(0.02)
    return result
