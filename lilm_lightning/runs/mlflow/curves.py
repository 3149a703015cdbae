"""Making MLflow's curves those of metrics.jsonl, also after a resume has taken steps back.

A point is lost if it was trained before a resume and not since. A database loses it too. A server
cannot delete, so there the newest of the points at a step counts.
"""

import math
import sys
from collections import defaultdict

from mlflow import MlflowClient
from mlflow.entities import Metric, Run

from lilm_lightning.runs.metric_log import MetricLog
from lilm_lightning.runs.mlflow.client import delete_points
from lilm_lightning.runs.mlflow.names import Keys
from lilm_lightning.runs.run_folder import RunInfo

# Benchmark scores come later, from any copy of the folder, and do not make the run any longer.
SCORES = "eval/"
#: `train/tokens` at the validations. To plot one metric against another, MLflow thins each to 320
#: points and keeps the steps that both still have, so `train/tokens` itself would lose most.
VALIDATED_TOKENS = "train/tokens_at_validation"
_ALWAYS_OURS = ("train/", "val/", "perf/")


class Curves:
    """The points that an MLflow run has. They are downloaded once, as a long run has millions."""

    def __init__(self, client: MlflowClient, run: Run, info: RunInfo) -> None:
        self.keys = Keys()
        self.last_trained_at = int(info.created * 1000)
        self._client, self._run_id = client, run.info.run_id
        self._resumed_at = max(info.resumed_at, default=0)
        self._offset = 0
        self._own: defaultdict[str, dict[int, Metric]] = defaultdict(dict)
        self._arrived: defaultdict[str, dict[int, Metric]] = defaultdict(dict)
        for key in run.data.metrics:
            history = client.get_metric_history(self._run_id, key)
            for point in sorted(history, key=lambda point: point.timestamp):
                self._arrived[key][point.step] = point

    def send_scores(self, log: MetricLog) -> None:
        self._send([point for point in self._read_new(log) if point.key.startswith(SCORES)])

    def send_all(self, log: MetricLog, *, has_ended: bool) -> None:
        is_first_time = self._offset == 0
        self._send(self._read_new(log))
        if is_first_time or has_ended:
            for key in list(self._arrived):
                lost = self._lost_steps(key)
                if not self._delete(key, lost) and has_ended:
                    self._repeat_final_value(key, lost)

    def _read_new(self, log: MetricLog) -> list[Metric]:
        """Give the points that the log has gained, the last one of each metric and step."""
        new = {}
        for row, offset in log.rows_from(self._offset):
            self._offset, moment = offset, int(row.time * 1000)
            metrics = row.metrics
            if "val/loss" in metrics and (seen := self._own["train/tokens"].get(row.step)):
                metrics = metrics | {VALIDATED_TOKENS: seen.value}
            for name, value in metrics.items():
                point = Metric(self.keys[name], value, moment, row.step)
                new[point.key, row.step] = self._own[point.key][row.step] = point
                if not name.startswith(SCORES):
                    self.last_trained_at = moment
        # MLflow's Compare page opens on the metric that arrived first.
        return sorted(new.values(), key=lambda point: point.key not in ("val/loss", "test/loss"))

    def _send(self, points: list[Metric]) -> None:
        batch, replaced = [], defaultdict(list)
        for point in points:
            old = self._arrived[point.key].get(point.step)
            if old is None:
                batch.append(point)
            elif not _is_same_value(old.value, point.value):
                # To count, it must be the newer, whatever the clocks say.
                moment = max(point.timestamp, old.timestamp + 1)
                batch.append(Metric(point.key, point.value, moment, point.step))
                replaced[point.key].append(point.step)
        for key, steps in replaced.items():
            self._delete(key, steps)
        self._client.log_batch(self._run_id, metrics=batch)
        for point in batch:
            self._arrived[point.key][point.step] = point

    def _lost_steps(self, key: str) -> list[int]:
        if key.startswith(SCORES) or not (key in self._own or key.startswith(_ALWAYS_OURS)):
            return []
        # What is later than all that this folder knows is not lost: the folder is an old copy.
        known_until, own = max(self._resumed_at, self.last_trained_at), self._own.get(key, {})
        arrived = self._arrived[key].values()
        return [old.step for old in arrived if old.step not in own and old.timestamp < known_until]

    def _delete(self, key: str, steps: list[int]) -> bool:
        if steps and not delete_points(self._client, self._run_id, key, steps):
            return False
        for step in steps:
            del self._arrived[key][step]
        return True

    def _repeat_final_value(self, key: str, lost_steps: list[int]) -> None:
        """Cover the highest step if it is lost, since a server shows its value as the result."""
        own, top = self._own.get(key), max(self._arrived[key])
        if top in lost_steps:
            self._send([Metric(key, own[max(own)].value if own else math.nan, 0, top)])


def _is_same_value(one: float, other: float) -> bool:
    # A database holds an infinity as the largest number.
    limit = sys.float_info.max
    one, other = (max(min(number, limit), -limit) for number in (one, other))
    return one == other or (math.isnan(one) and math.isnan(other))
