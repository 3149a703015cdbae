import sys
from pathlib import Path

from lilm_lightning.errors import UserError
from lilm_lightning.release import score_record
from lilm_lightning.release.arguments import load_model, model_parser
from lilm_lightning.release.evaluation import FINGERPRINT, Scores, evaluate, require_harness


def run(arguments: list[str]) -> int:
    description = "Run lm-evaluation-harness, and add the scores to the run that trained the model."
    parser = model_parser("evaluate", description, computes=True)
    add = parser.add_argument
    add("--tasks", required=True, metavar="A,B", help="Tasks, groups, tags or patterns.")
    add("--include_path", type=Path, metavar="DIR", help="A folder of your own task YAMLs.")
    add("--num_fewshot", type=int, metavar="N", help="Examples in a prompt. Default: the task's.")
    add("--limit", type=int, metavar="N", help="Score only the first N documents of each task.")
    add("--batch_size", type=int, default=16, metavar="N", help="Sequences at once. Default: 16.")
    options = parser.parse_args(arguments)
    settings = {name: getattr(options, name) for name in ("num_fewshot", "limit", "batch_size")}
    for name, value in settings.items():
        if value is not None and value < (least := 0 if name == "num_fewshot" else 1):
            raise UserError(f"--{name} is {value}, but must be at least {least}.")
    if not (tasks := options.tasks.replace(",", " ").split()):
        raise UserError("--tasks is empty. Give names, such as --tasks hellaswag,arc_easy.")

    require_harness()
    trained = load_model(options)
    scores = evaluate(trained, tasks, options.include_path, **settings)
    print(_table(scores), flush=True)
    if folder := trained.run():
        notes = score_record.record(folder, trained.origin.step, scores)
        notes.append(f"Recorded at step {trained.origin.step} in {folder.metrics.path}")
        print(*notes, score_record.send(folder), sep="\n", file=sys.stderr)
    else:
        print("Not recorded: the checkpoint's run folder is not here.", file=sys.stderr)
    return 0


def _table(scores: Scores) -> str:
    rows = [("task", "metric", "value", "stderr")]
    for task, metrics in scores.items():
        for metric, (value, stderr) in metrics.items():
            error = "-" if stderr is None else f"{stderr:.4f}"
            if metric != FINGERPRINT:
                rows.append((task, metric, f"{value:.4f}", error))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    layout = "{{:<{}}}  {{:<{}}}  {{:>{}}}  {{:>{}}}".format(*widths)
    return "\n".join(layout.format(*row) for row in rows)
