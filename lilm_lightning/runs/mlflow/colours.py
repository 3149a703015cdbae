"""One colour for the runs of a variant, and another for each other variant of the same list."""

from collections import Counter

from mlflow import MlflowClient
from mlflow.entities import Run

from lilm_lightning.runs.mlflow.tags import facts_of

_TAG = "mlflow.runColor"
# Matplotlib's, as in the study's plot, and then their lighter shades.
_PALETTE = (
    *("#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd"),
    *("#8c564b", "#e377c2", "#7f7f7f", "#bcbd22", "#17becf"),
    *("#aec7e8", "#ffbb78", "#98df8a", "#ff9896", "#c5b0d5"),
    *("#c49c94", "#f7b6d2", "#c7c7c7", "#dbdb8d", "#9edae5"),
)


def colour_runs(client: MlflowClient, runs: list[Run]) -> None:
    """Colour a list's runs. A colour that someone has picked in MLflow stays.

    Runs that start together can take the same colour for two variants. The next call mends that.
    """
    ours = [run for run in runs if run.data.tags.get(_TAG) in (None, *_PALETTE)]
    variants: dict[str, list[Run]] = {}
    for run in sorted(ours, key=lambda run: run.info.start_time):
        facts = facts_of(run)
        variant = facts.study_variant or facts.experiment_id or run.info.run_id
        variants.setdefault(variant, []).append(run)
    uses = Counter[str]()
    for alike in variants.values():
        # Of the least used colours, the one that it has already, or else the first.
        present = alike[0].data.tags.get(_TAG)
        colour = min(_PALETTE, key=lambda each: (uses[each], each != present))
        uses[colour] += 1
        for run in alike:
            if run.data.tags.get(_TAG) != colour:
                client.set_tag(run.info.run_id, _TAG, colour)
