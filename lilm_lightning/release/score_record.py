"""Adding benchmark scores to the run that trained the model."""

import math
import shlex
import sys
from itertools import count

from lilm_lightning.atomic import explain_write_errors
from lilm_lightning.checkpoints.checkpoint import RUNS
from lilm_lightning.errors import UserError
from lilm_lightning.release.evaluation import Score, Scores
from lilm_lightning.release.trained import TrainedModel
from lilm_lightning.runs.facts import RunFacts
from lilm_lightning.runs.identity import Experiment, identity
from lilm_lightning.runs.mlflow import waiting
from lilm_lightning.runs.run_folder import RunFolder, RunInfo
from lilm_lightning.runs.scores import write_directions, write_examples


def run_of_imported(trained: TrainedModel) -> RunFolder:
    """Find or create the run that holds an imported model's scores, for `compare` to read."""
    checkpoint = trained.checkpoint
    name = f"{checkpoint.settings['name']}-evaluate"
    settings = checkpoint.settings | {"seed_everything": 0, "trainer": {"logger": None}}
    facts = RunFacts(
        command="evaluate",
        parameters=sum(weight.numel() for weight in trained.model.parameters()),
        tokenizer_fingerprint=trained.tokenizer.fingerprint,
        init_from_fingerprint=checkpoint.fingerprint(),
        imported_model_type=checkpoint.facts.imported_model_type,
    )
    facts.experiment_id = identity(Experiment(settings, facts))
    for run in RunFolder.under(RUNS / name):
        if run.facts().experiment_id == facts.experiment_id:
            return run
    run = RunFolder.create(RUNS, RunInfo(name, status="FINISHED", tags=facts.to_tags()), settings)
    run.release()
    return run


def record(run: RunFolder, step: int, scores: Scores) -> list[str]:
    """Append what is new to metrics.jsonl, and give a line for each task that needs explaining.

    MLflow cannot replace a point, so a task that now scores differently gets a numbered name.
    """
    if run.metrics.path.is_symlink():  # In someone else's run, it could lead to any file.
        raise UserError(
            f"{run.metrics.path} is a link, so the scores are not recorded.\n"
            "Replace it by a copy of the file that it leads to."
        )
    notes = []
    with explain_write_errors(run.path), run.lock("evaluate"):
        rows = [row.metrics for row in run.metrics.rows() if row.step == step]
        earlier = {key: value for metrics in rows for key, value in metrics.items()}
        named = {}
        for task, metrics in scores.items():
            name = _free_name(task, metrics, earlier)
            named[name] = metrics
            if name != task:
                notes.append(f"{task} scored differently before, so this is eval/{name}.")
        record_details(run, step, named)
        if news := {key: value for key, value in points(named).items() if key not in earlier}:
            _drop_torn_line(run)
            run.metrics.append(step, news)
    return notes


def points(scores: Scores) -> dict[str, float]:
    """Give the scores and their standard errors as metrics."""
    metrics = {}
    for key, score in _by_key(scores).items():
        metrics[key] = score.value
        if score.stderr is not None:
            metrics[f"{key}_stderr"] = score.stderr
    return metrics


def record_details(run: RunFolder, step: int, scores: Scores) -> None:
    """Record each question's score, and which way is better."""
    by_key = _by_key(scores).items()
    write_examples(run, step, {key: score.examples for key, score in by_key if score.examples})
    write_directions(
        run, {key: s.higher_is_better for key, s in by_key if s.higher_is_better is not None}
    )


def _by_key(scores: Scores) -> dict[str, Score]:
    return {f"eval/{task}/{name}": s for task, own in scores.items() for name, s in own.items()}


def _free_name(task: str, metrics: dict[str, Score], earlier: dict[str, float]) -> str:
    def agrees(name: str) -> bool:
        pairs = ((earlier.get(f"eval/{name}/{m}", s.value), s.value) for m, s in metrics.items())
        # Another batch size or device rounds differently.
        return all(math.isclose(*pair, rel_tol=1e-5) or math.isnan(pair[1]) for pair in pairs)

    names = (f"{task}-v{number}" if number > 1 else task for number in count(1))
    return next(filter(agrees, names))


def _drop_torn_line(run: RunFolder) -> None:
    """Remove the half line that a killed run can leave, which a new one would be glued to."""
    path = run.metrics.path
    if run.status() == "RUNNING" or not path.exists() or path.read_bytes().endswith(b"\n"):
        return
    run.claim()
    try:
        run.metrics.rewind(sys.maxsize)
    finally:
        run.release()


def send(run: RunFolder) -> str:
    """Bring MLflow up to date, and say how that went. The folder has the scores in any case."""
    advice = f"Send them with: {shlex.join(['lightning', 'sync', str(run.path)])}"
    *_, changed = {}, *run.facts().resumes.values()  # By the latest resume.
    if changed.get("trainer.logger", run.settings()["trainer"]["logger"]) is False:
        return f"The run was trained without MLflow, so the scores are not there. {advice}"
    if run.status() == "RUNNING":
        return "The run is still training, and takes the scores to MLflow itself."
    if waiting.must_wait():
        waiting.add_mark(run)
        return f"{waiting.REASON} {advice}"
    from lilm_lightning.runs.mlflow.sync import sync

    try:
        receipt = sync(run)
    except UserError as error:
        return f"The scores are not in MLflow. {str(error).splitlines()[0]}\n{advice}"
    return "\n".join([f"MLflow: {receipt.link}", *receipt.notes])
