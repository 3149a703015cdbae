"""The folder of one version of a variant under one seed, and what has become of its run."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from lilm_lightning.atomic import explain_write_errors, write_text
from lilm_lightning.data.token_cache import read_record
from lilm_lightning.redaction import redact
from lilm_lightning.runs.facts import RunFacts
from lilm_lightning.runs.run_folder import RunFolder
from lilm_lightning.runs.scores import logged_names

State = Literal["pending", "running", "interrupted", "finished", "pruned", "diverged", "crashed"]

#: Another attempt would end the same way.
FINAL_STATES = ("finished", "pruned", "diverged")
FAILED = ("diverged", "crashed")
_SELF_EXPLAINING = ("UserError", "SharedFailure", "Diverged", "ChangedDuringSweep")


@dataclass
class TrialDir:
    #: What `fit` knows as the folder of a name, so runs that are started by hand land here too.
    path: Path
    #: A run of another experiment or on other data is not the one that was asked for.
    expected: RunFacts = field(default_factory=RunFacts)

    @property
    def log(self) -> Path:
        """The output of the latest attempt."""
        return self.path / "output.log"

    @property
    def _failure_path(self) -> Path:
        return self.path / "failure.json"

    def run(self) -> RunFolder | None:
        """The newest of the runs that a sweep started."""
        runs = RunFolder.under(self.path)
        return next((run for run in reversed(runs) if self._counts(run.facts())), None)

    def _counts(self, facts: RunFacts) -> bool:
        # Neither a checkpoint nor a config.yaml passes `study_run` on to a run started by hand.
        if facts.study_run is None:
            return False
        # A sweep of format 1, which had no trunks, made a child only out of such a run, by mistake.
        if facts.study_trunks is None and facts.parent_checkpoint:
            return False
        ids = {facts.experiment_id, self.expected.experiment_id} - {None}
        texts = self.expected.fingerprints.items()
        return len(ids) < 2 and all(facts.fingerprints.get(k, text) == text for k, text in texts)

    def state(self) -> State:
        if (self.path / "pruned").exists():
            return "pruned"
        run = self.run()
        status = run.status() if run else None
        if status in ("FINISHED", "RUNNING"):
            return "finished" if status == "FINISHED" else "running"
        if (failure := self.failure()) or status == "FAILED":
            return "diverged" if failure.get("kind") == "Diverged" else "crashed"
        return "interrupted" if run else "pending"

    def failure(self) -> dict[str, str]:
        """The `kind` and `message` of the error that the latest attempt ended with, if any."""
        failure = (run.info().failure if (run := self.run()) else None) or {}
        if failure.get("kind") != "Diverged":
            failure = read_record(self._failure_path) or failure
        return failure

    def problem(self) -> str:
        """The failure in one line."""
        if not (failure := self.failure()):
            return ""
        kind, line = failure["kind"], failure["message"].strip().partition("\n")[0][:300]
        return line if kind in _SELF_EXPLAINING else f"{kind}: {line}"

    def record_failure(self, message: str, kind: str = "UserError") -> None:
        """Record a failure that no run.json tells. The first rank to fail has the cause."""
        if not self._failure_path.exists():
            write_text(self._failure_path, json.dumps({"kind": kind, "message": redact(message)}))

    def begin_attempt(self) -> None:
        with explain_write_errors(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            self._failure_path.unlink(missing_ok=True)
            self.log.write_bytes(b"")

    def mark_pruned(self) -> None:
        write_text(self.path / "pruned", "The search stopped this run, as it was behind.\n")

    def curve(self, metric: str) -> dict[int, float]:
        """A metric by step. A task's name may change on the way, as when a chat stage begins."""
        if not (run := self.run()):
            return {}
        curves = map(run.metrics.curve, reversed(logged_names(run, metric)))
        return dict(sorted({step: v for curve in curves for step, v in curve.items()}.items()))

    def score(self, metric: str) -> float | None:
        """The value at a finished run's last step. A score of earlier weights is not the run's."""
        curve = self.curve(metric) if self.state() == "finished" else None
        return curve.get(max(self.curve("train/tokens") or curve)) if curve else None
