"""Which checkpoints a run keeps."""

from bisect import bisect_left
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from lilm_lightning.atomic import explain_write_errors, write_text
from lilm_lightning.runs.run_folder import RunFolder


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

    def _best(self, run: RunFolder, saved: list[int]) -> Iterator[int]:
        """Yield the step with the lowest `val/loss`, and each stage's with the best answers."""
        losses, answer_losses = run.metrics.curve("val/loss"), run.metrics.curve("val/answer_loss")
        if scored := [step for step in saved if step in losses]:
            yield min(scored, key=lambda step: losses[step])
        # Stages hold out different conversations, so their losses do not compare.
        answered = [step for step in saved if step in answer_losses]
        for _, steps in groupby(answered, lambda step: bisect_left(self.stage_ends, step)):
            yield min(steps, key=lambda step: answer_losses[step])


def pin(checkpoint: Path) -> None:
    """Have the run that wrote this checkpoint keep it for good."""
    if run := RunFolder.owning(checkpoint):
        mark = _mark(run, checkpoint.resolve())
        with suppress(OSError), run.lock("retention"):  # Someone else's run may be read-only.
            mark.parent.mkdir(exist_ok=True)
            mark.touch()


def _mark(run: RunFolder, checkpoint: Path) -> Path:
    return run.path / "kept" / checkpoint.stem
