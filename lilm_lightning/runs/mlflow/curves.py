"""Making MLflow's curves those of metrics.jsonl, also after a resume has taken steps back."""

import math
import sys
from collections import defaultdict
from typing import NamedTuple

from mlflow.entities import Metric, Run

from lilm_lightning.runs.mlflow.client import delete_points
from lilm_lightning.runs.mlflow.names import Keys
from lilm_lightning.runs.mlflow.tracked_run import TrackedRun
from lilm_lightning.runs.run_folder import RunInfo

# Benchmark scores come later, from any copy of the folder, and do not make the run any longer.
_SCORES = "eval/"
_ALWAYS_OURS = ("train/", "val/", "perf/")


class Point(NamedTuple):
    value: float
    milliseconds: int

    def has_value(self, value: float) -> bool:
        # A database holds an infinity as the largest number.
        limit = sys.float_info.max
        ours, theirs = (max(min(number, limit), -limit) for number in (self.value, value))
        return ours == theirs or (math.isnan(ours) and math.isnan(theirs))


Curves = defaultdict[str, dict[int, Point]]


class CurveUpload:
    def __init__(self, tracked: TrackedRun, info: RunInfo, arrived: Run) -> None:
        self.tracked = tracked
        self.resumed_at = max(info.resumed_at, default=0)
        self._keys = Keys()
        self._offset = 0
        self._own: Curves = defaultdict(dict)
        self._arrived: Curves = defaultdict(dict)
        self._lost_steps: dict[str, list[int]] | None = None
        self.last_trained_at = int(info.created * 1000)
        for key in arrived.data.metrics:
            history = tracked.client.get_metric_history(tracked.id, key)
            # Of several points at a step, the newest counts.
            for point in sorted(history, key=lambda point: point.timestamp):
                self._arrived[key][point.step] = Point(point.value, point.timestamp)

    def send_scores(self) -> None:
        news = self._read_news()
        self._send({key: points for key, points in news.items() if key.startswith(_SCORES)})

    def send_all(self, *, has_ended: bool) -> None:
        news = self._read_news()
        if self._lost_steps is None:
            lost = {key: self._steps_lost_of(key) for key in self._arrived}
            self._lost_steps = {key: at for key, at in lost.items() if not self._delete(key, at)}
        self._send(news)
        if has_ended:
            for key, steps in self._lost_steps.items():
                self._correct_final_value(key, steps)

    def _read_news(self) -> Curves:
        news: Curves = defaultdict(dict)
        for row, offset in self.tracked.folder.metrics.rows_from(self._offset):
            self._offset, moment = offset, int(row.time * 1000)
            for name, value in row.metrics.items():
                if (key := self._keys[name]) != name:
                    self.tracked.note(f"In MLflow the metric {name!r} is called {key!r}.")
                news[key][row.step] = self._own[key][row.step] = Point(value, moment)
                if not name.startswith(_SCORES):
                    self.last_trained_at = moment
        return news

    def _steps_lost_of(self, key: str) -> list[int]:
        """Give the steps of one of our metrics that were trained before a resume and not since."""
        if key.startswith(_SCORES) or not (key in self._own or key.startswith(_ALWAYS_OURS)):
            return []
        # What is later than all that this folder knows is not lost: the folder is an old copy.
        known_until, own = max(self.resumed_at, self.last_trained_at), self._own.get(key, {})
        arrived = self._arrived[key].items()
        return [step for step, at in arrived if step not in own and at.milliseconds < known_until]

    def _delete(self, key: str, steps: list[int]) -> bool:
        if steps and not delete_points(self.tracked.client, self.tracked.id, key, steps):
            return False
        for step in steps:
            del self._arrived[key][step]
        return True

    def _correct_final_value(self, key: str, lost_steps: list[int]) -> None:
        """Repeat the final value at the highest lost step, which a server shows as the result."""
        own, top = self._own.get(key), max(self._arrived[key])
        if top in lost_steps and not (own and top in own):
            final = own[max(own)].value if own else math.nan
            self._send({key: {top: Point(final, 0)}})
            self.tracked.note(
                "A kill lost steps that the run has not reached again. MLflow's server cannot "
                "delete them, so the last point of such a curve repeats the run's final value."
            )

    def _send(self, curves: dict[str, dict[int, Point]]) -> None:
        batch: dict[str, list[Metric]] = defaultdict(list)
        for key, points in curves.items():
            arrived = self._arrived[key]
            fresh = {
                step: point
                for step, point in points.items()
                if step not in arrived or not arrived[step].has_value(point.value)
            }
            self._delete(key, [step for step in fresh if step in arrived])
            for step, (value, moment) in fresh.items():
                if step in arrived:  # To count, it must be the newer, whatever the clocks say.
                    moment = max(moment, arrived[step].milliseconds + 1)
                arrived[step] = Point(value, moment)
                batch[key].append(Metric(key, value, moment, step))
        self.tracked.log("metrics", batch)
