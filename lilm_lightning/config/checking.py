"""Opening an experiment from layers of settings, without training or allocating it."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from lilm_lightning.config.lightning_cli import Experiment


@contextmanager
def config_file(settings: dict[str, Any]) -> Iterator[Path]:
    """Private and short-lived, since the URL of a source may hold a password."""
    with tempfile.TemporaryDirectory(prefix="lilm-") as folder:
        path = Path(folder, "experiment.yaml")
        path.write_text(yaml.safe_dump(settings, sort_keys=False), encoding="utf-8")
        yield path


def open_experiment(settings: dict[str, Any]) -> Experiment:
    with config_file(settings) as path:
        return Experiment("fit", ["--config", str(path)])


def check_trainer_for_elsewhere(experiment: Experiment) -> None:
    """Check every trainer setting but those that need the devices to be here."""
    given = experiment.config.trainer
    stand_in = experiment.config.trainer = given.clone()
    stand_in.accelerator, stand_in.devices, stand_in.num_nodes = "cpu", 1, 1
    # Lightning warns that a CPU has no float16.
    if given.precision == "16-mixed" and "fsdp" not in str(given.strategy).lower():
        stand_in.precision = None
    try:
        experiment.build_trainer([], [])
    finally:
        experiment.config.trainer = given


def stated_devices(devices: Any) -> int | None:
    """The count that `trainer.devices` gives, or None if it takes whatever is there."""
    if isinstance(devices, list):
        return len(devices)
    if "," in str(devices):
        return len([index for index in devices.split(",") if index.strip()])
    return int(devices) if str(devices).isdigit() else None
