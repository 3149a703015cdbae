"""What is known of a run that is to be repeated, whether from its folder or from MLflow."""

from dataclasses import dataclass
from typing import Any, Self

from lilm_lightning.config.metrics import kind_of
from lilm_lightning.runs.facts import RunFacts
from lilm_lightning.runs.identity import Experiment
from lilm_lightning.runs.metric_log import Curves
from lilm_lightning.runs.recipe import KeptStart, Recipe, kept_starts
from lilm_lightning.runs.run_folder import RunFolder


@dataclass
class Original:
    #: How a command names it: its folder, or runs:/ID.
    shown: str
    #: The id of its folder.
    id: str
    status: str
    #: As in config.yaml, so those of its first start.
    settings: dict[str, Any]
    facts: RunFacts
    starts: list[KeptStart]
    curves: Curves
    folder: RunFolder | None = None
    #: Known if it was read from MLflow, or if its folder was fetched from there.
    mlflow_run_id: str | None = None

    @classmethod
    def of_folder(cls, run: RunFolder) -> Self:
        info = run.info()
        curves = {key: curve for key, curve in run.metrics.curves().items() if is_result(key)}
        record = run.status(), run.settings(), info.facts, kept_starts(run.artifacts), curves
        return cls(str(run.path), info.id, *record, run, info.mlflow_run_id)

    @property
    def experiment(self) -> Experiment:
        return Experiment.stored(self.settings, self.facts)

    @property
    def first_start(self) -> KeptStart | None:
        """None for a run that an earlier release began."""
        return next((start for start in self.starts if start.number == 0), None)

    @property
    def recipe(self) -> Recipe | None:
        return self.first_start.recipe if self.first_start else None


def is_result(metric: str) -> bool:
    """Whether a metric says how good the model is, or what it was asked."""
    is_score = kind_of(metric) == "score" or metric.endswith(("/bits_per_byte", "fingerprint"))
    return is_score or metric == "train/loss"
