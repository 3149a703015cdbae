"""Which checkpoints a run keeps."""

import math
from bisect import bisect_left
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from lilm_lightning.atomic import explain_write_errors, write_text
from lilm_lightning.config.metrics import fingerprint_of
from lilm_lightning.runs.run_folder import RunFolder
from lilm_lightning.runs.scores import higher_is_better, logged_names


@dataclass(frozen=True)
class Retention:
    """The checkpoints that a run keeps, besides its best and any that another run started from."""

    newest: int
    every: int | None = None
    #: The ends of stages, and the last steps before a decay.
    milestones: Collection[int] = ()
    stage_ends: Sequence[int] = ()
    #: What `keep_best` names.
    metric: str | None = None

    def keeps_for_good(self, step: int) -> bool:
        """Whether a step is never pruned. It is then saved whatever the interval of checkpoints."""
        return step in self.milestones or bool(self.every and step % self.every == 0)

    def prune(self, run: RunFolder) -> None:
        saved = run.saved_steps()
        wanted = {*saved[-self.newest :], *self._best(run, saved)}
        with explain_write_errors(run.path), run.lock("retention"):
            for step in saved:
                if (mark := _mark(run, run.checkpoint_path(step))).exists():
                    continue
                if self.keeps_for_good(step):
                    write_text(mark, "")  # So that it outlasts these settings.
                elif step not in wanted:
                    run.discard_checkpoint(step)
            # What a resume set aside is of no use once its steps are trained and saved again.
            for damaged in run.path.glob("checkpoints/step-*.damaged"):
                if damaged.stem <= run.checkpoint_path(saved[-1]).stem:
                    damaged.unlink()

    def is_best(self, run: RunFolder, step: int) -> bool:
        """Whether a step beats those of its stage that are saved, by `metric`."""
        return step in self._best_by_metric(run, sorted({*run.saved_steps(), step}))

    def _best(self, run: RunFolder, saved: list[int]) -> list[int]:
        """Give the best by `metric`, or else by `val/loss` and in each stage by its answers'."""
        if best := self._best_by_metric(run, saved):
            return best
        by_answers = best_steps(run, "val/answer_loss", saved, self.stage_ends)
        return [*best_steps(run, "val/loss", saved), *by_answers]

    def _best_by_metric(self, run: RunFolder, steps: list[int]) -> list[int]:
        # Stages hold out different conversations, so their scores do not compare.
        names = logged_names(run, self.metric) if self.metric else []
        return [step for name in names for step in best_steps(run, name, steps, self.stage_ends)]


def best_steps(
    run: RunFolder, metric: str, steps: list[int], stage_ends: Sequence[int] = ()
) -> list[int]:
    """Give the best of `steps` in each stage, and anew after a scorer or a task was edited.

    Of equals, that is the first.
    """
    curve, asked = run.metrics.curve(metric), run.metrics.curve(fingerprint_of(metric))
    scored = [step for step in steps if math.isfinite(curve.get(step, math.nan))]
    best = max if higher_is_better(metric, [run]) else min
    stages = groupby(scored, lambda step: (bisect_left(stage_ends, step), asked.get(step)))
    return [best(stage, key=lambda step: curve[step]) for _, stage in stages]


def pin(checkpoint: Path) -> None:
    """Have the run that wrote this checkpoint keep it for good."""
    if run := RunFolder.owning(checkpoint):
        mark = _mark(run, checkpoint.resolve())
        with suppress(OSError), run.lock("retention"):  # Someone else's run may be read-only.
            mark.parent.mkdir(exist_ok=True)
            mark.touch()


def pin_best(run: RunFolder, metric: str) -> None:
    """Keep for good the best checkpoint by a metric that will no longer rank them."""
    for name in logged_names(run, metric):
        for step in best_steps(run, name, run.saved_steps()):
            pin(run.checkpoint_path(step))


def _mark(run: RunFolder, checkpoint: Path) -> Path:
    return run.path / "kept" / checkpoint.stem
