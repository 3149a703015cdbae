"""Copying a run's settings, tags, metrics and status to MLflow. Repeating it does no harm."""

import re

from mlflow.entities import Param, RunTag

from lilm_lightning.redaction import redact
from lilm_lightning.runs.curve_upload import CurveUpload
from lilm_lightning.runs.destination import Destination
from lilm_lightning.runs.flat_settings import flatten
from lilm_lightning.runs.mlflow_names import Keys, in_parts
from lilm_lightning.runs.run_folder import RunFolder, RunInfo
from lilm_lightning.runs.tracked_run import (
    FOLDER_TAG,
    RESUMES_TAG,
    UPLOADED_TAG,
    TrackedRun,
    identifying_tags,
)

# MLflow's limits.
_PARAM_LENGTH = 6000
_TAG_LENGTH = 8000
# Tags that hold the id of another run's folder, and the tags that get its MLflow id.
_LINKS = {"parent.run": "parent.mlflow_run_id", "study.run": "mlflow.parentRunId"}


class Upload:
    """One connection's progress. After a failure, make a new one: it asks what has arrived."""

    def __init__(self, folder: RunFolder, destination: Destination) -> None:
        self.tracked = TrackedRun(folder, destination)
        self.run_id = self.tracked.id
        self._folder = folder
        self._status = self.tracked.run.info.status
        self._tags = dict(self.tracked.run.data.tags)
        self._params = set(self.tracked.run.data.params)
        self._curves: CurveUpload | None = None
        self._resumes: list[int] = []

    def send_news(self) -> None:
        # Read first, so that no run shows as ended before its last point has arrived.
        status, info = self._folder.status(), self._folder.info()
        is_first = self._curves is None
        # A resume rewrites metrics.jsonl.
        if self._curves is None or info.resumed_at != self._resumes:
            self._curves, self._resumes = CurveUpload(self.tracked, info), info.resumed_at
        if not self.tracked.speaks_for_the_run(info):
            self._curves.send_scores()
            return
        self._send_tags(info)
        if is_first:
            self._send_params()
        self._curves.send_all(has_ended=status != "RUNNING")
        if self.tracked.notes:
            self._set_tags({"lilm.notes": "\n".join(self.tracked.notes)[:_TAG_LENGTH]})
        if status != "RUNNING":
            self.tracked.client.set_terminated(self.run_id, status, self._curves.last_trained_at)
        elif self._status != status:
            self.tracked.client.update_run(self.run_id, status)
        self._status = status

    def _send_params(self) -> None:
        """MLflow cannot change a param, so what a resume changes is in its tag."""
        keys = Keys()
        params = {
            name: [Param(*part) for part in in_parts(keys[name], value, _PARAM_LENGTH).items()]
            for name, value in flatten(redact(self._folder.settings())).items()
        }
        # By the last part, as a failure may have come between two.
        missing = {name: ps for name, ps in params.items() if ps[-1].key not in self._params}
        self.tracked.log("params", missing)

    def _send_tags(self, info: RunInfo) -> None:
        own = identifying_tags(info) | {FOLDER_TAG: str(self._folder.path.resolve())}
        experiment = self.tracked.run.info.experiment_id
        for name, link in _LINKS.items():
            # The other run may arrive later than this one.
            if name in info.tags and link not in self._tags:
                for linked in self.tracked.search(experiment, str(info.tags[name]))[:1]:
                    own[link] = linked.info.run_id
        keys = Keys(also_allowed=":")
        keys |= {f"ours {key}": key for key in (*own, RESUMES_TAG, UPLOADED_TAG)}
        # Names that need no change get their key first.
        for name in sorted(info.tags, key=lambda name: Keys(":")[name] != name):
            if keys[name] != name:
                self.tracked.note(f"In MLflow the tag {name!r} is called {keys[name]!r}.")
        self._set_tags(own | {keys[name]: text for name, text in info.tags.items()})

    def _set_tags(self, tags: dict[str, str]) -> None:
        parts = {k: v for key in tags for k, v in in_parts(key, tags[key], _TAG_LENGTH).items()}
        changed = {key: text for key, text in parts.items() if self._tags.get(key) != text}
        self.tracked.log("tags", {key: [RunTag(key, text)] for key, text in changed.items()})
        self._tags |= changed
        for key in self._tags.keys() - parts.keys():
            if re.sub(r"\.part\d+$", "", key) in tags:  # Of a value that was longer before.
                self.tracked.client.delete_tag(self.run_id, key)
                del self._tags[key]
