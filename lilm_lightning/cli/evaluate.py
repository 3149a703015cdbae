import sys
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lilm_lightning.cli.generate import load_and_announce, read_tools
from lilm_lightning.cli.importing import heavy_imports
from lilm_lightning.errors import UserError
from lilm_lightning.escaping import printable

if TYPE_CHECKING:
    from lilm_lightning.release.evaluation import Scores


def command(
    *,
    ckpt_path: str,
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
    if not (names := tasks.replace(",", " ").split()):
        raise UserError("--tasks is empty. Give names, such as --tasks hellaswag,arc_easy.")

    with heavy_imports():
        from lilm_lightning.release import score_record
        from lilm_lightning.release.evaluation import LABELS, evaluate

    trained = load_and_announce(ckpt_path, name, device, average, mixer)
    # Now, since a run that is still training may delete the checkpoint in the meantime.
    run, step = trained.run(), trained.checkpoint.step
    scores = evaluate(
        trained,
        names,
        include_path,
        limit=limit,
        num_fewshot=num_fewshot,
        batch_size=batch_size,
        use_template=not no_template,
        tools=read_tools(tools),
        chat_template_kwargs=chat_template_kwargs,
    )
    print(_table(scores, LABELS), flush=True)
    if trained.checkpoint.kind == "imported":
        run = score_record.run_of_imported(trained)
    if run:
        notes = score_record.record(run, step, scores)
        notes += [f"Recorded at step {step} in {run.metrics.path}", score_record.send(run)]
    else:
        notes = ["Not recorded: no run folder here holds this checkpoint."]
    print(printable("\n".join(notes), keep_newlines=True), file=sys.stderr)


def _table(scores: "Scores", left_out: Collection[str]) -> str:
    rows = [("task", "metric", "value", "stderr")]
    for task, metrics in scores.items():
        for metric, (value, stderr) in metrics.items():
            error = "-" if stderr is None else f"{stderr:.4f}"
            if metric not in left_out:
                rows.append((printable(task), printable(metric), f"{value:.4f}", error))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    layout = "{{:<{}}}  {{:<{}}}  {{:>{}}}  {{:>{}}}".format(*widths)
    return "\n".join(layout.format(*row) for row in rows)
