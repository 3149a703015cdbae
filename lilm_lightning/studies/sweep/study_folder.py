"""runs/studies/<name>/: a study's runs, its parent run, and which of the runs count today."""

import json
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from lilm_lightning.atomic import read_with_spare, write_with_spare
from lilm_lightning.redaction import redact
from lilm_lightning.runs.facts import RunFacts
from lilm_lightning.runs.run_folder import RunFolder
from lilm_lightning.studies.sweep import migrate
from lilm_lightning.studies.sweep.trial_dir import TrialDir

_LONGEST_NAME = 60


@dataclass
class Entry:
    """A run that the study asks for."""

    seed: int
    #: The path of its `TrialDir`, relative to the study's folder.
    path: str
    #: The facts that its run must have, in their stored form.
    tags: dict[str, str]
    #: The values of the tuned settings.
    choice: dict[str, Any]


@dataclass
class VariantEntries:
    name: str
    #: Empty until the variant is tuned.
    runs: list[Entry] = field(default_factory=list)
    trials: list[Entry] = field(default_factory=list)
    tuning_metric: str = "val/loss"
    notes: list[str] = field(default_factory=list)
    #: Empty in a study without a ladder.
    rung: str = ""


@dataclass
class Index:
    """The content of study.json."""

    variants: list[VariantEntries]
    #: For each folder from format 1, today's version that it has been found to hold, if any.
    format_1_versions: dict[str, str | None]
    #: What it is judged by. Empty for the validation loss.
    metrics: list[str] = field(default_factory=list)


class StudyFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = path.resolve().name
        self._index = path / "study.json"

    def exists(self) -> bool:
        return self._index.is_file()

    def parent_run(self) -> RunFolder | None:
        runs = RunFolder.under(self.path)
        return next((run for run in runs[::-1] if run.facts().command == "sweep"), None)

    def index(self) -> Index:
        advice = "Delete it, and run `lightning sweep` again."
        return read_with_spare(self._index, self._parse, advice) if self.exists() else self._parse()

    def _parse(self, content: bytes = b"null") -> Index:
        fields = migrate.upgrade_index(json.loads(content), self.path)
        variants = [
            VariantEntries(**v | {k: [Entry(**e) for e in v[k]] for k in ("runs", "trials")})
            for v in fields["variants"]
        ]
        return Index(variants, fields["format_1_versions"], fields.get("metrics", []))

    def save(self, index: Index) -> None:
        fields = {"format": migrate.FORMAT, **redact(asdict(index))}
        write_with_spare(self._index, json.dumps(fields, indent=1) + "\n")

    def trial_dir(self, entry: Entry) -> TrialDir:
        return TrialDir(self.path / entry.path, RunFacts.from_tags(entry.tags))

    def trial_path(self, version: str, title: str, seed: int) -> str:
        """The folder of a run, within the study's. A renamed variant keeps its old folders."""
        plain = re.sub(r"[^\w.=+]+", "-", title).encode()[:_LONGEST_NAME].decode(errors="ignore")
        name = f"{plain.strip('.-') or 'variant'}-seed-{seed}"
        # A run that was started by hand may have such a name too, but it has no log.
        logs = sorted((self.path / version).glob(f"*-seed-{seed}/output.log"))
        return f"{version}/{logs[0].parent.name if logs else name}"
