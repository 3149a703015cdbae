import shlex
import sys
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lilm_lightning.cli.generate import load_and_announce, read_tools
from lilm_lightning.cli.importing import heavy_imports
from lilm_lightning.config.yaml_file import listed_names
from lilm_lightning.errors import UserError
from lilm_lightning.escaping import aligned, printable
from lilm_lightning.redaction import redact

if TYPE_CHECKING:
    from lilm_lightning.release import TrainedModel
    from lilm_lightning.release.evaluation import Scores
    from lilm_lightning.runs.run_folder import RunFolder


def command(
    studies: list[str] | None = None,
    *,
    ckpt_path: str | None = None,
    tasks: str,
    include_path: Path | None = None,
    num_fewshot: int | None = None,
    limit: int | None = None,
    batch_size: int = 16,
    no_template: bool = False,
    tools: Path | None = None,
    chat_template_kwargs: dict[str, Any] | None = None,
    average: int = 1,
    name: str | None = None,
    device: str | None = None,
    mixer: list[str] | None = None,
) -> None:
    """Run lm-evaluation-harness, and add the scores to the run that trained the model.

    Args:
        studies: In place of --ckpt_path: studies or names, whose finished runs are all scored.
        tasks: Tasks, groups, tags or patterns, with commas between them.
        include_path: A folder of your own task YAMLs.
        num_fewshot: Examples in a prompt. By default, as many as the task says.
        limit: Score only this many documents of each task.
        batch_size: Sequences at once.
        no_template: Ask a chat model in plain text, as a base model is asked.
        tools: A JSON file of tools, for each question that has no `tools` of its own.
        chat_template_kwargs: Arguments of the chat template, as in '{"enable_thinking": false}'.
    """
    ranges = ("num_fewshot", num_fewshot, 0), ("limit", limit, 1), ("batch_size", batch_size, 1)
    for flag, value, least in ranges:
        if value is not None and value < least:
            raise UserError(f"--{flag} is {value}, but must be at least {least}.")
    if not (names := listed_names([tasks])):
        raise UserError("--tasks is empty. Give names, such as --tasks hellaswag,arc_easy.")
    if bool(studies) == bool(ckpt_path):
        raise UserError("Give either a study, or one model with --ckpt_path.")

    with heavy_imports():
        from lilm_lightning.release.evaluation import Tasks, of_average

    paths = [ckpt_path] if ckpt_path else _finished_runs(studies or [])
    loaded = cache(lambda: Tasks(names, include_path, num_fewshot))
    said = set[str]()  # A study's runs share a link.

    def score(path: str) -> "Scores":
        trained = load_and_announce(path, name, device, average, mixer)
        # Now, since a run that is still training may delete the checkpoint in the meantime.
        run = trained.run()
        scores = loaded().score(
            trained,
            limit=limit,
            batch_size=batch_size,
            use_template=not no_template,
            tools=read_tools(tools),
            chat_template_kwargs=chat_template_kwargs,
        )
        scores = of_average(scores, trained.average)
        print(_table(scores), flush=True)
        lines = "\n".join(_record(trained, run, scores)).splitlines()
        _say(*(line for line in lines if line not in said))
        said.update(lines)
        return scores

    if ckpt_path:
        score(ckpt_path)
        return
    loaded()  # A fault in a task is not any one run's.
    metrics, failed = list[str](), 0
    for number, path in enumerate(paths, 1):
        print(f"\n[{number}/{len(paths)}] {printable(path)}", flush=True)
        try:
            metrics += [f"eval/{task}/{next(iter(own))}" for task, own in score(path).items()]
        except UserError as error:
            _say(redact(f"error: {error}"))
            failed += 1
    if failed:
        raise UserError(f"{failed} of the {len(paths)} runs could not be scored. See above.")
    words = ["lightning", "compare", *(studies or []), "--metric", ",".join(dict.fromkeys(metrics))]
    _say(f"\nCompare them with: {shlex.join(words)}")


def _finished_runs(targets: list[str]) -> list[str]:
    from lilm_lightning.studies.compare.results import variants_of_runs

    runs = [run for variant in variants_of_runs(targets) for run in variant.runs]
    if not (paths := [str(run.path) for run in runs if run.facts.command in ("fit", None)]):
        raise UserError(f"{', '.join(targets)} has no finished training run.\nTrain it first.")
    return paths


def _record(trained: "TrainedModel", run: "RunFolder | None", scores: "Scores") -> list[str]:
    from lilm_lightning.release import score_record

    step = trained.checkpoint.step
    if trained.checkpoint.kind == "imported":
        run = score_record.run_of_imported(trained)
    if run is None:
        return ["Not recorded: no run folder here holds this checkpoint."]
    notes = score_record.record(run, step, scores)
    return [*notes, f"Recorded at step {step} in {run.metrics.path}", score_record.send(run)]


def _say(*lines: str) -> None:
    print(printable("\n".join(lines), keep_newlines=True), file=sys.stderr)


def _table(scores: "Scores") -> str:
    from lilm_lightning.config.metrics import kind_of

    rows = [("task", "metric", "value", "stderr")]
    for task, metrics in scores.items():
        for metric, (value, stderr, *_) in metrics.items():
            if kind_of(f"eval/{task}/{metric}") == "score":
                rows.append(
                    (task, metric, f"{value:.4f}", "-" if stderr is None else f"{stderr:.4f}")
                )
    return "\n".join(aligned(rows, "<<>>"))
