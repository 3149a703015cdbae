"""Training only once what several runs of a study have in common."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from lilm_lightning.runs.run_folder import RunFolder

#: A run's `Trunks.kept`, by which later runs find its checkpoints when its variant is long gone.
TRUNKS_TAG = "study.trunks"


@dataclass
class Trunks:
    """A run's first so many steps, each under a key that runs share if they train them alike."""

    #: The ends of its own stages, where it keeps a checkpoint.
    kept: dict[int, str] = field(default_factory=dict)
    #: The steps before its last at which any run's stage ends.
    usable: dict[int, str] = field(default_factory=dict)

    @property
    def turn(self) -> float:
        """Short runs go first: a longer one can branch from their stages, but not they from its."""
        return max(self.kept, default=math.inf)

    def checkpoints(self, study: Path, seed: int) -> list[tuple[int, Path]]:
        """Those in the study's folder that the run can branch from."""
        return [
            (step, run.checkpoint_path(step))
            for run, kept in (stored_trunks(study, seed) if self.usable else ())
            for step, key in kept.items()
            if self.usable.get(step) == key and is_ready(run, step)
        ]

    def shared_with(self, leader: "Trunks") -> int:
        """The latest step at which the run can branch from `leader`, or 0."""
        return max((step for step, _ in self.usable.items() & leader.kept.items()), default=0)


def is_ready(run: RunFolder, step: int) -> bool:
    """A branch copies the curves, and a step is validated only after it is saved."""
    return run.checkpoint_path(step).is_file() and any(
        row.step == step and "val/loss" in row.metrics for row in run.metrics.rows()
    )


def stored_trunks(study: Path, seed: int | str = "*") -> Iterable[tuple[RunFolder, dict[int, str]]]:
    for path in sorted(study.glob(f"*/*-seed-{seed}/*/run.json")):
        run = RunFolder(path.parent)
        kept = json.loads(run.info().tags.get(TRUNKS_TAG, "{}"))
        yield run, {int(step): key for step, key in kept.items()}
