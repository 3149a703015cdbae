"""Writing a run's record as it goes."""

import warnings
from argparse import Namespace
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import Logger

from lilm_lightning.checkpoints.retention import Retention
from lilm_lightning.config.yaml_file import flatten
from lilm_lightning.errors import UserError
from lilm_lightning.hardware import hardware_tags
from lilm_lightning.redaction import redact
from lilm_lightning.runs.facts import RunFacts
from lilm_lightning.runs.mlflow.background import BackgroundSync
from lilm_lightning.runs.provenance import software_tags
from lilm_lightning.runs.recipe import Recipe, keep
from lilm_lightning.runs.run_folder import RunFolder, RunInfo, Status
from lilm_lightning.runs.trust import mark_as_own, mark_recipe_as_own


@dataclass
class RunPlan:
    """The run to write to: a new one under `root`, or the one that `continues` names."""

    root: Path
    name: str
    #: For config.yaml.
    settings: dict[str, Any]
    #: For run.json. A run that continues keeps its own, and adds these.
    facts: RunFacts = field(default_factory=RunFacts)
    #: For artifacts/recipe/.
    recipe: Recipe = field(default_factory=Recipe)
    #: What each checkpoint keeps, for a later command to compare with.
    checkpoint_settings: dict[str, Any] = field(default_factory=dict)
    checkpoint_facts: RunFacts = field(default_factory=RunFacts)
    #: Gives the hashes of the settings that lead to a step, which its checkpoint keeps too.
    hashes_at: Callable[[int], list[str]] | None = None
    retention: Retention = field(default_factory=lambda: Retention(3))
    continues: RunFolder | None = None
    #: The parent whose curves up to `first_step` a new run begins with.
    curves_from: RunFolder | None = None
    first_step: int = 0
    use_mlflow: bool = True


class Recorder(Callback):
    """Writes the run folder, and starts its sync to MLflow.

    It opens the run only once everything is set up, so that a refused command leaves no trace.
    """

    def __init__(self) -> None:
        self.plan: RunPlan | None = None
        self.run: RunFolder | None = None
        self._run_id = ""
        self._sync: BackgroundSync | None = None
        self._trainer: Trainer | None = None
        self._info: RunInfo | None = None
        self._is_scoring_batches = False
        # A resume may repeat the validation of its first step.
        self._recorded: set[tuple[int, str]] = set()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if (plan := self.plan) is None:
            return
        self._info = info = trainer.strategy.broadcast(RunInfo(plan.name))
        folder = plan.continues.path if plan.continues else plan.root / info.name / info.id
        for callback in trainer.checkpoint_callbacks:
            if isinstance(callback, ModelCheckpoint) and callback.dirpath is None:
                # Apart from ours, where a file named like a step would be pruned or resumed.
                callback.dirpath = str(folder.resolve() / "model-checkpoints")
                if plan.continues:
                    warnings.filterwarnings("ignore", "Checkpoint directory .* is not empty")

    def open(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._trainer = trainer
        if self.plan is None or self.run is not None:
            return
        plan = self.plan
        mine = plan.first_step, plan.checkpoint_facts.fingerprints
        if trainer.strategy.broadcast(mine) != mine:
            raise UserError(
                f"Rank {trainer.global_rank} sees another checkpoint or other data than rank 0.\n"
                "Keep the runs folder and the data on a file system that all nodes share."
            )
        opened = self._open(plan, trainer) if trainer.is_global_zero else None
        path = trainer.strategy.broadcast(opened)
        assert path is not None
        self.run = self.run or RunFolder(path)
        profiler = trainer.profiler  # type: ignore[attr-defined]
        profiler.dirpath = profiler.dirpath or path / "profile"

    on_fit_start = on_validation_start = on_test_start = open

    def _open(self, plan: RunPlan, trainer: Trainer) -> Path:
        device = trainer.strategy.root_device
        context = hardware_tags(device, trainer.world_size, trainer.num_nodes) | software_tags()
        if run := plan.continues:
            _record_resume(run, plan, context)
            rows = [row for row in run.metrics.rows() if row.step == plan.first_step]
            self._recorded = {(row.step, key) for row in rows for key in row.metrics}
        else:
            assert self._info is not None
            info = replace(self._info, tags=plan.facts.to_tags() | context)
            run = RunFolder.create(plan.root, info, plan.settings)
            # Not on a resume, where config.yaml may be someone else's.
            mark_recipe_as_own(info.id, run.settings(), plan.recipe.code)
            if plan.curves_from:
                _copy_curves(plan.curves_from, run, plan.first_step)
        self.run, self._run_id = run, run.info().id
        threads = {"hardware.threads": str(torch.get_num_threads())}  # They change the rounding.
        resume = len(run.facts().resumes) if plan.continues else 0
        keep(run, plan.recipe, resume, context | threads)
        if plan.checkpoint_settings:
            mark_as_own(self._run_id, plan.checkpoint_settings)
        if plan.use_mlflow:
            self._sync = BackgroundSync(run)
        for logger in trainer.loggers:
            logger.log_hyperparams(flatten(redact(plan.settings)))
        return run.path

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if not (self.plan and self.run):
            return
        plan = self.plan
        saved = {"settings": plan.checkpoint_settings, "tags": plan.checkpoint_facts.to_tags()}
        checkpoint["experiment"] = {"run": self._run_id, **redact(saved)}
        if plan.hashes_at:
            checkpoint["experiment"]["course"] = plan.hashes_at(trainer.global_step)

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        self._is_scoring_batches = True

    def on_validation_epoch_end(self, *_: Any) -> None:
        self._is_scoring_batches = False

    def record(self, step: int, metrics: Mapping[str, float]) -> None:
        if not (self.run and self._trainer and self._trainer.is_global_zero):
            return
        if self._is_scoring_batches:  # Lightning would count those.
            step = self._trainer.global_step
        if news := {key: v for key, v in metrics.items() if (step, key) not in self._recorded}:
            self.run.metrics.append(step, news)

    def close(self, status: Status, error: BaseException | None = None) -> list[str]:
        """End the run on rank 0, and give a line on MLflow if the run goes there."""
        assert self.run is not None
        try:
            self.run.update(status, error=error)
        finally:
            self.run.release()
            lines = [self._sync.finish(hurry=status != "FINISHED")] if self._sync else []
        return lines


def _record_resume(run: RunFolder, plan: RunPlan, context: dict[str, str]) -> None:
    """Rewind the run, and note what the resume changes, since MLflow's params are fixed."""
    run.rewind(plan.first_step)
    facts = run.facts()
    before = facts.labels | flatten(run.settings())
    now = context | flatten(redact(plan.settings))
    changed = {key: value for key, value in now.items() if before.get(key) != value}
    code = plan.checkpoint_facts.code  # A callback's may change in mid-run.
    changed |= {f"code.{key}": now for key, now in code.items() if facts.code.get(key, now) != now}
    resume = {str(len(facts.resumes) + 1): {"step": plan.first_step, **changed}}
    run.update("RUNNING", replace(plan.facts, resumes=resume))


def _copy_curves(parent: RunFolder, child: RunFolder, last_step: int) -> None:
    """Copy the parent's metrics, since a staged run is one curve whoever took its first steps."""
    left_out = ("eval/",) if child.facts().validates_like(parent.facts()) else ("eval/", "val/")
    for row in parent.metrics.rows():
        if row.step <= last_step and not any(key.startswith(left_out) for key in row.metrics):
            child.metrics.append(row.step, row.metrics)


class RecordLogger(Logger):
    """Puts what is logged, by a user's callbacks too, into metrics.jsonl."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    @property
    def name(self) -> str:
        return "lilm"

    @property
    def version(self) -> str:
        return ""

    @property
    def save_dir(self) -> str | None:
        return str(self._recorder.run.path) if self._recorder.run else None

    def log_hyperparams(self, params: dict[str, Any] | Namespace, *args: Any, **kw: Any) -> None:
        """Do nothing, since config.yaml holds the settings."""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        self._recorder.record(step or 0, metrics)
