"""The folder of one version of a variant under one seed, and what has become of its run."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from lilm_lightning.atomic import explain_write_errors, write_text
from lilm_lightning.runs.run_folder import RunFolder

State = Literal["pending", "running", "interrupted", "finished", "pruned", "diverged", "crashed"]

#: Another attempt would end the same way.
SETTLED = ("finished", "pruned", "diverged")
FAILED = ("diverged", "crashed")

_LOG_TAIL_BYTES = 8192


@dataclass
class TrialDir:
    #: What `fit` knows as the folder of a name.
    path: Path
    #: The fingerprints that its run must have.
    data: dict[str, dict[str, str]]

    @property
    def log(self) -> Path:
        """The output of the latest attempt."""
        return self.path / "output.log"

    def run(self) -> RunFolder | None:
        """The newest run, unless the corpus was edited between the check and its start."""
        if (run := RunFolder.find(self.path)) is None:
            return None
        tags = run.info().tags
        used = {split: json.loads(tags[f"data.{split}.fingerprint"]) for split in self.data}
        return run if used == self.data else None

    def state(self) -> State:
        if (self.path / "pruned").exists():
            return "pruned"
        run = self.run()
        status = run.status() if run else None
        if status in ("FINISHED", "RUNNING"):
            return "finished" if status == "FINISHED" else "running"
        if (problem := self.problem()) or status == "FAILED":
            return "diverged" if problem.startswith("Training diverged") else "crashed"
        return "interrupted" if run else "pending"

    def problem(self) -> str:
        """The error that the latest attempt ended with, if any."""
        if not self.log.exists():
            return ""
        with self.log.open("rb") as file:
            file.seek(max(0, self.log.stat().st_size - _LOG_TAIL_BYTES))
            tail = file.read().decode(errors="replace")
        found = re.findall(r"^(?:error: (.+)|([\w.]*(?:Error|Exception)\b.*))", tail, re.MULTILINE)
        return "".join(found[-1])[:300] if found else ""

    def note_problem(self, problem: str) -> None:
        with explain_write_errors(self.log):
            self.path.mkdir(parents=True, exist_ok=True)
            with self.log.open("a", encoding="utf-8") as file:
                file.write(f"\nerror: {problem}\n")

    def mark_pruned(self) -> None:
        write_text(self.path / "pruned", "The search stopped this run, as it was behind.\n")

    def curve(self, metric: str) -> dict[int, float]:
        rows = run.metrics.rows() if (run := self.run()) else ()
        return {row.step: row.metrics[metric] for row in rows if metric in row.metrics}
