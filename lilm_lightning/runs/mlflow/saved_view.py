"""A list of runs as a saved view: the experiment's tag that sets MLflow's columns and charts.

The keys are those of the state that MLflow's own "Save view" writes.
"""

import json
from itertools import islice
from typing import Any

from mlflow import MlflowClient

from lilm_lightning.runs.facts import RunFacts
from lilm_lightning.runs.mlflow.curves import VALIDATED_TOKENS
from lilm_lightning.runs.mlflow.run_list import RunList, as_word, query

_TAG = "mlflow.sharedViewState."
_PIXELS_A_LETTER = 7
_WIDEST_COLUMN = 260


def save_view(client: MlflowClient, experiment: str, listed: RunList, facts: RunFacts) -> str:
    """Write the view for a run that has these facts, and give the page that opens it."""
    key, text = f"lilm-{listed.name}", json.dumps(_state(listed), separators=(",", ":"))
    # Only a view with a name is in the Views menu, where 40 of them leave users no room.
    if facts.command != "sweep" and not facts.study_run:
        name = f"lightning {listed.name}"
        if facts.ranked_by:
            key, name = f"{key}-by-{as_word(facts.ranked_by)}", f"{name}, by {facts.ranked_by}"
        created = min((run.info.start_time for run in listed.runs), default=0)
        text = json.dumps({"name": name, "createdAt": created, "state": text})
    client.set_experiment_tag(experiment, _TAG + key, text)
    # Without the type, a first visit gets the menu for tracing agents.
    return f"experiments/{experiment}/runs?viewStateShareKey={key}&workflowType=machine_learning"


def _state(listed: RunList) -> dict[str, Any]:
    scores = {f"metrics.`{key}`": _width(key, "0.12345678") for key in listed.metrics}
    widths = dict(islice(scores.items(), 2))  # The others would push the settings off the screen.
    for kind, keys in ("tags", listed.tags), ("params", listed.params):
        for key in keys:
            values = (getattr(run.data, kind).get(key, "") for run in listed.runs)
            widths[f"{kind}.`{key}`"] = _width(key, *values)
    widths |= scores
    if any("train/tokens" in run.data.metrics for run in listed.runs):
        widths["metrics.`train/tokens`"] = _width("train/tokens")  # How far each run has come.
    widths |= {
        "attributes.`Dataset`": _WIDEST_COLUMN,
        "attributes.`Source`": _width("lightning fit"),
    }
    columns = list(widths)
    section = {"uuid": "results", "name": "Results", "display": True}
    section |= {"columns": min(len(listed.metrics), 2), "cardHeight": 480}
    return {
        "searchFilter": query(listed.name),
        "orderByKey": columns[0],
        "orderByAsc": not listed.is_higher_better,
        "selectedColumns": columns,
        "columnOrder": columns,
        "columnWidths": widths,
        "runsHiddenMode": "SHOW_ALL",
        "compareRunCharts": [_chart(metric, listed) for metric in listed.metrics],
        "compareRunSections": [section],
        # MLflow adds a section for each other group of metrics. This keeps ours the first.
        "isAccordionReordered": True,
    }


def _width(*texts: str) -> int:
    return min(50 + _PIXELS_A_LETTER * max(map(len, texts)), _WIDEST_COLUMN)


def _chart(metric: str, listed: RunList) -> dict[str, Any]:
    chart = {"uuid": metric, "metricSectionId": "results", "metricKey": metric}
    has_curves = any(VALIDATED_TOKENS in run.data.metrics for run in listed.runs)
    if not (has_curves and metric.startswith("val/")):
        # MLflow turns a generated chart into a line by step, which suits only training runs.
        return chart | {"type": "BAR", "isGenerated": has_curves}
    return chart | {
        "type": "LINE",
        "xAxisKey": "metric",
        "selectedXAxisMetricKey": VALIDATED_TOKENS,
        "useGlobalXaxisKey": False,
        "lineSmoothness": 0,
    }
