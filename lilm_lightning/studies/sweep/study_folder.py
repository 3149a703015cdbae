"""runs/studies/<name>/: a study's runs, its parent run, and which of the runs count today."""

import json
import re
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from lilm_lightning.atomic import write_text
from lilm_lightning.errors import UserError
from lilm_lightning.redaction import redact
from lilm_lightning.runs.run_folder import RunFolder
from lilm_lightning.studies.sweep import format_1
from lilm_lightning.studies.sweep.trial_dir import TrialDir

FORMAT = 2
_LONGEST_NAME = 60


@dataclass
class Entry:
    """A run that the study asks for."""

    seed: int
    #: Of its `TrialDir`, from the study's folder.
    path: str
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


class StudyFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = path.resolve().name
        self._index = path / "study.json"

    def exists(self) -> bool:
        return self._index.is_file()

    def parent_run(self) -> RunFolder | None:
        runs = RunFolder.named(self.path.parent, self.path.name)
        return next((run for run in runs[::-1] if run.info().tags.get("command") == "sweep"), None)

    def variants(self) -> list[VariantEntries]:
        try:
            index = json.loads(self._index.read_bytes())
            if index["format"] > FORMAT:
                raise UserError(f"{self.path} is from a newer lilm_lightning. Upgrade to open it.")
            if index["format"] == 1:
                format_1.upgrade_entries(index["variants"])
                with suppress(UserError):  # Someone else's study can still be read.
                    format_1.record_failures(self.path)
            for variant in index["variants"]:
                for kind in ("runs", "trials"):
                    variant[kind] = [Entry(**entry) for entry in variant[kind]]
            return [VariantEntries(**variant) for variant in index["variants"]]
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(
                f"{self._index} is damaged ({error}).\nDelete it, and run `lightning sweep` again."
            ) from error

    def save(self, variants: list[VariantEntries]) -> None:
        index = {"format": FORMAT, "variants": [asdict(variant) for variant in variants]}
        write_text(self._index, json.dumps(redact(index), indent=1) + "\n")

    def slot(self, entry: Entry) -> TrialDir:
        return TrialDir(self.path / entry.path, entry.tags)

    def place(self, version: str, title: str, seed: int) -> str:
        """Where a run belongs. A renamed variant finds its runs under their old name."""
        plain = re.sub(r"[^\w.=+]+", "-", title).encode()[:_LONGEST_NAME].decode(errors="ignore")
        name = f"{plain.strip('.-') or 'variant'}-seed-{seed}"
        # A run that was started by hand may have such a name too, but it has no log.
        logs = sorted((self.path / version).glob(f"*-seed-{seed}/output.log"))
        return f"{version}/{logs[0].parent.name if logs else name}"
