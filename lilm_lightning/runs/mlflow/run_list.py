"""The list that a run is shown in: which runs it has, what ranks them, and how they differ.

A study has a list of its own. Any other run is listed with the others of its command.
"""

import os
import re
from dataclasses import dataclass
from itertools import pairwise, product
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Run

from lilm_lightning.config.metrics import kind_of
from lilm_lightning.config.settings import decides_result, has_role
from lilm_lightning.runs.mlflow.curves import SCORES
from lilm_lightning.runs.mlflow.names import Keys
from lilm_lightning.runs.mlflow.params import applies
from lilm_lightning.runs.mlflow.tags import HIDDEN, facts_of
from lilm_lightning.runs.mlflow.tracked_run import FOLDER_TAG
from lilm_lightning.runs.run_folder import RunFolder, RunInfo
from lilm_lightning.runs.scores import higher_is_better, with_endings

LIST_TAG = f"{HIDDEN}list"
# Only so many of the newest runs choose the columns, which bounds the cost of a sync.
_MOST_RUNS = 200
_MOST_METRICS = 8
_MOST_SETTINGS = 12
_SEED = "seed_everything"
_TELLING_TAGS = ("study.rung", "study.stage")


@dataclass
class RunList:
    name: str
    #: Newest first.
    runs: list[Run]
    #: The first one orders the list.
    metrics: list[str]
    is_higher_better: bool
    #: The params and the tags whose values differ among the runs, the most telling first.
    params: list[str]
    tags: list[str]


def list_name(info: RunInfo) -> str:
    """Name the list of a run, or of the study that it stands for. It is safe in a query."""
    facts = info.facts
    study = info.id if facts.command == "sweep" else facts.study_run
    return as_word(f"study-{study}" if study else facts.command or "fit")


def as_word(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "-", text)[:100]


def query(name: str) -> str:
    return f"tags.`{LIST_TAG}` = '{name}'"


def read_list(client: MlflowClient, experiment: str, folder: RunFolder) -> RunList:
    name = list_name(folder.info())
    runs = list(client.search_runs([experiment], query(name), max_results=_MOST_RUNS))
    metrics, is_higher_better = _ranking(runs, folder)
    tags = [tag for tag in _TELLING_TAGS if len({run.data.tags.get(tag) for run in runs}) > 1]
    return RunList(name, runs, metrics, is_higher_better, _differing_params(runs), tags)


def _ranking(runs: list[Run], folder: RunFolder) -> tuple[list[str], bool]:
    """Choose the metrics to show, and say whether more of the first one is better."""
    own, facts = folder.facts(), [facts_of(run) for run in runs]
    ranked_by = own.ranked_by
    if facts and (own.command == "sweep" or own.study_run):
        ranked_by = facts[0].ranked_by  # The newest run knows what the study asks for today.
    split = "test" if own.command == "test" else "val"
    logged = dict.fromkeys(key for run in runs for key in run.data.metrics)
    wanted = (with_endings(ranked_by, logged) or [ranked_by]) if ranked_by else []
    if len({each.tokenizer_fingerprint for each in facts} - {None}) > 1:
        wanted.append(f"{split}/bits_per_byte")  # A loss per token would favour short tokens.
    scores = [key for key in logged if _is_score(key, split)]
    if not (own.command == "evaluate" and scores):
        wanted.append(f"{split}/loss")

    # A scorer or a task tells the folders of the runs that it has scored which way is better.
    paths = [run.data.tags.get(FOLDER_TAG, "") for run in runs]
    folders = [folder, *(RunFolder(Path(path)) for path in paths if os.access(path, os.X_OK))]
    directions: dict[str, bool | None] = {}
    for name in list(dict.fromkeys([*wanted, *scores]))[:_MOST_METRICS]:
        directions.setdefault(Keys()[name], higher_is_better(name, folders))
    can_order = [key for key in directions if key in logged and directions[key] is not None]
    first = next(iter(can_order or directions))
    return list(dict.fromkeys([first, *directions])), bool(directions[first])


def _is_score(metric: str, split: str) -> bool:
    """Whether it is a task's result, or a score of the whole split."""
    is_whole = metric.startswith(SCORES) or metric.rpartition("/")[0] == split
    return is_whole and kind_of(metric) == "score"


def _differing_params(runs: list[Run]) -> list[str]:
    settings = [{k: v for k, v in run.data.params.items() if applies(k, v)} for run in runs]
    values = {key: [each.get(key) for each in settings] for each in settings for key in each}
    differing = {key for key in values if len(set(values[key])) > 1}

    def only_follows(key: str) -> bool:
        """Whether it comes and goes with a class or a source, whose own column shows that."""
        owners = [other for other in differing if key.startswith(f"{other}.")]
        return bool(owners) and len(set(values[key]) - {None}) == 1

    telling = [
        key
        for key in values
        if key in differing and not only_follows(key)
        if key == "ckpt_path" or not has_role(key, "label")
    ]
    # One unrelated run differs in dozens. What sets similar runs apart must not give way to that.
    fewest = dict.fromkeys(telling, len(telling))
    for one, other in (*pairwise(settings), *product(settings[:1], settings)):
        changed = [key for key in telling if one.get(key) != other.get(key)]
        for key in changed:
            fewest[key] = min(fewest[key], len(set(changed) - {_SEED}))
    telling.sort(key=lambda key: (fewest[key], not decides_result(key)))
    return sorted(telling[:_MOST_SETTINGS], key=lambda key: key == _SEED)
