"""Copying a run folder's record to MLflow. Repeating it, from any point, does no harm."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from mlflow.entities import Metric, Param, Run, RunTag

from lilm_lightning.runs.destination import Destination
from lilm_lightning.runs.flat_settings import flatten
from lilm_lightning.runs.mlflow_store import connect, experiment_id
from lilm_lightning.runs.run_folder import RunFolder

# MLflow's limits.
_PARAM_LENGTH = 6000
_METRICS_A_BATCH = 1000
# Tags that hold the id of another run's folder, and the tags that get its MLflow id.
_LINKS = {"parent.run": "parent.mlflow_run_id", "study.run": "mlflow.parentRunId"}


class Upload:
    """One connection's progress. After a failure, make a new one: it asks what has arrived."""

    def __init__(self, folder: RunFolder, destination: Destination) -> None:
        self._folder = folder
        self._client = connect(destination)
        self.experiment_id = experiment_id(self._client, destination)
        info = folder.info()
        run = self._find(info.id) or self._client.create_run(
            self.experiment_id,
            start_time=int(info.created * 1000),
            tags={"lilm.run": info.id},
            run_name=info.name,
        )
        self.run_id: str = run.info.run_id
        self._status = run.info.status
        self._tags = dict(run.data.tags)
        self._offset = 0
        self._artifact_versions: dict[Path, int] = {}
        self._last_time = info.created
        # MLflow cannot replace a point, so steps that a resume takes again are not sent again.
        self._arrived = {
            key: {point.step for point in self._client.get_metric_history(self.run_id, key)}
            for key in run.data.metrics
        }
        if "name" not in run.data.params:
            self._send_settings()

    def _find(self, folder_id: str) -> Run | None:
        # By tag, so that neither a lost reply nor another store leads to a second copy.
        if not re.fullmatch(r"[\w-]+", folder_id):
            raise ValueError(f"{folder_id!r} is not the id of a run.")
        query = f"tags.`lilm.run` = '{folder_id}'"
        return next(iter(self._client.search_runs([self.experiment_id], query)), None)

    def _send_settings(self) -> None:
        self._client.log_artifact(self.run_id, str(self._folder.config_path))
        settings = flatten(self._folder.settings())
        params = [part for key, value in settings.items() for part in _params(key, value)]
        # `name` goes last, as the sign that everything has arrived.
        params.sort(key=lambda param: param.key == "name")
        self._client.log_batch(self.run_id, params=params)

    def send_news(self) -> None:
        # Read first, so that no run shows as ended before its last point has arrived.
        status = self._folder.status()
        tags = self._folder.info().tags | {"lilm.folder": str(self._folder.path.resolve())}
        for own_tag, mlflow_tag in _LINKS.items():
            # The other run may arrive later than this one.
            is_missing = own_tag in tags and mlflow_tag not in self._tags
            if is_missing and (linked := self._find(tags[own_tag])):
                tags[mlflow_tag] = linked.info.run_id
        changed = [RunTag(key, text) for key, text in tags.items() if self._tags.get(key) != text]
        if changed:
            self._client.log_batch(self.run_id, tags=changed)
            self._tags |= tags
        points = self._new_points()
        while batch := list(islice(points, _METRICS_A_BATCH)):
            self._client.log_batch(self.run_id, metrics=batch)
        self._send_artifacts()
        if status == "RUNNING" and self._status != status:
            self._client.update_run(self.run_id, status)
        elif status != "RUNNING":
            self._client.set_terminated(self.run_id, status, int(self._last_time * 1000))
        self._status = status

    def _send_artifacts(self) -> None:
        root = self._folder.artifacts
        for path in root.rglob("[!.]*"):
            version = path.stat().st_mtime_ns
            if path.is_file() and self._artifact_versions.get(path) != version:
                inside = "/".join(path.parent.relative_to(root).parts)
                self._client.log_artifact(self.run_id, str(path), inside or None)
                self._artifact_versions[path] = version

    def _new_points(self) -> Iterator[Metric]:
        for row, offset in self._folder.metrics.rows_from(self._offset):
            self._offset = offset
            # Benchmark scores come later, and do not make the run any longer.
            if not all(name.startswith("eval/") for name in row.metrics):
                self._last_time = row.time
            for name, value in row.metrics.items():
                key = _key(name)
                steps = self._arrived.setdefault(key, set())
                if row.step not in steps:
                    steps.add(row.step)
                    yield Metric(key, value, int(row.time * 1000), row.step)


def _key(name: str) -> str:
    """One name that MLflow refuses would hold back the whole batch."""
    return "/".join(part for part in re.sub(r"[^\w./ -]", "_", name).split("/") if part.strip("."))


def _params(key: str, value: Any) -> Iterator[Param]:
    """A value over MLflow's limit goes on under numbered keys, so that nothing is cut."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    for index, start in enumerate(range(0, max(len(text), 1), _PARAM_LENGTH)):
        suffix = f".part{index + 1}" if index else ""
        yield Param(_key(key) + suffix, text[start : start + _PARAM_LENGTH])
