"""What is known of a run that is to be repeated, whether from its folder or from MLflow."""

from dataclasses import dataclass
from typing import Any, Self

from lilm_lightning.runs.facts import RunFacts
from lilm_lightning.runs.identity import Experiment
from lilm_lightning.runs.recipe import KeptStart, Recipe, kept_starts
from lilm_lightning.runs.run_folder import RunFolder

#: By metric and step, the value.
Curves = dict[str, dict[int, float]]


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
        curves: Curves = {}
        for row in run.metrics.rows():
            for metric, value in row.metrics.items():
                if is_result(metric):
                    curves.setdefault(metric, {})[row.step] = value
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
    """Whether a metric says how good the model is, and is not a count or another's restatement."""
    is_score = metric.startswith(("val/", "eval/"))
    return metric == "train/loss" or (
        is_score and not metric.endswith(("tokens", "perplexity", "overlap", "stderr"))
    )
