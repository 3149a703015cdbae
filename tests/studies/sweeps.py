"""Writing small studies, and callbacks that watch or disturb their runs."""

import os
import signal
import time
from collections import Counter
from pathlib import Path

import yaml
from lightning.pytorch import Callback

from tests.processes import EXPERIMENTS

SETTINGS = {
    "trainer.max_steps": 8,
    "validate_every": 4,
    "trainer.accelerator": "cpu",
    "trainer.logger": False,
}
SWEEP = ["sweep", "--config=s.yaml"]
LR = "model.optimizer.lr"


def write(seeds=(1, 2), settings=None, **study):
    shared = {"base": str(EXPERIMENTS / "smoke.yaml"), "settings": SETTINGS | (settings or {})}
    Path("s.yaml").write_text(
        yaml.safe_dump(shared | {"seeds": list(seeds)} | study, sort_keys=False)
    )


def probe(kind, **arguments):
    module = "tests.studies.sweeps" if kind in globals() else "tests.probes"
    return {"trainer.callbacks": [{"class_path": f"{module}.{kind}", "init_args": arguments}]}


def trained(study="s"):
    """When each run last wrote a metric."""
    logs = Path("runs/studies", study).glob("*/*/*/metrics.jsonl")
    return {log.parent: log.stat().st_mtime_ns for log in logs}


def steps_taken():
    """How many steps each run that has a `Puppet` took since the last call."""
    names = Path("steps").read_text().split()
    Path("steps").unlink()
    return Counter(names)


class Puppet(Callback):
    """Notes each step, then obeys the file `NAME.STEP`, so that all variants can have it alike."""

    def __init__(self, api_key: str = ""):
        self.api_key = api_key

    def on_train_batch_end(self, trainer, *_):
        name = Path(trainer.logger.save_dir).parent.name
        with Path("steps").open("a") as file:
            file.write(f"{name}\n")
        if self.api_key:
            Path("key").write_text(self.api_key)
        if not (order := Path(f"{name}.{trainer.global_step}")).exists():
            return
        match order.read_text().split(maxsplit=2):
            case ["crash"]:
                raise RuntimeError("a planned crash")
            case ["die"]:
                os.kill(os.getpid(), signal.SIGKILL)
            case ["append", path, text]:
                Path(path).write_text(Path(path).read_text() + text)
            case ["pause"]:
                self.pause_while(order.exists)

    def pause_while(self, condition):
        """Creates `paused`, and `signalled` once the run has been told to stop."""

        def note(*arguments):
            handler(*arguments)
            Path("signalled").touch()

        handler = signal.signal(signal.SIGINT, note)
        Path("paused").touch()
        while condition():
            time.sleep(0.02)


class Copy(Callback):
    def __init__(self, source: str, target: str):
        self.source, self.target = source, target

    def on_train_end(self, *_):
        Path(self.target).write_bytes(Path(self.source).read_bytes())


class Accuracy(Callback):
    """Logs a val/acc that is the higher the lower the rate is, against the order of the loss."""

    def on_validation_end(self, trainer, _):
        rate = trainer.optimizers[0].defaults["lr"]
        trainer.logger.log_metrics({"val/acc": 1 - rate}, trainer.global_step)
