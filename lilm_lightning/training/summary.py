"""What a command prints when it starts and when it ends."""

import shlex
from collections.abc import Mapping

from lightning.pytorch import Trainer

from lilm_lightning.data import LilmDataModule
from lilm_lightning.runs.run_folder import RunFolder
from lilm_lightning.training import LilmModule


def opening(trainer: Trainer, module: LilmModule, data: LilmDataModule, steps: int) -> list[str]:
    parameters = sum(parameter.numel() for parameter in module.parameters())
    epochs = ", ".join(f"{n:.3g} of {name}" for name, n in data.epochs_per_source(steps).items())
    stages = data.timeline.stages
    lengths = [
        f"{(stage.end or steps) - stage.start:,} steps of {stage.batch_size:,} x {stage.seq_len:,} "
        f"tokens{f' ({stage.name})' if stage.name else ''}"
        for stage in stages
    ]
    return [
        f"{parameters:,} parameters, vocabulary {module.config.vocab_size:,}, "
        f"on {trainer.world_size} x {trainer.strategy.root_device.type} in {trainer.precision}",
        f"{', '.join(lengths)}; epochs: {epochs}",
    ]


def results(metrics: Mapping[str, float]) -> list[str]:
    shown = {
        key: f"{value:,.0f}" if key.endswith(("tokens", "steps")) else f"{value:.4f}"
        for key, value in metrics.items()
        if key in ("train/loss", "train/tokens")
        or key.startswith(("val/", "test/"))
        or (key == "train/skipped_steps" and value)
    }
    width = max(map(len, shown), default=0)
    return [f"  {key:<{width}}  {text}" for key, text in shown.items()]


def whereabouts(run: RunFolder, link: str | None, use_mlflow: bool) -> list[str]:
    saved = run.checkpoints()
    lines = [f"Checkpoint: {saved[max(saved)]}" if saved else f"Run folder: {run.path}"]
    if link:
        lines.append(f"MLflow: {link}")
    elif use_mlflow:
        command = shlex.join(["lightning", "sync", str(run.path)])
        lines.append(f"MLflow does not have the whole run yet. Send it with: {command}")
    return lines
