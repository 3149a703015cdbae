"""Which metric to rank by, which way is up, and whether the runs were scored alike."""

from collections.abc import Sequence

from lilm_lightning.config.metrics import fingerprint_of
from lilm_lightning.config.yaml_file import suggestion
from lilm_lightning.errors import UserError
from lilm_lightning.runs import scores
from lilm_lightning.studies.compare.results import Run
from lilm_lightning.studies.eval_set import OF_TEXT, EvalSet, is_per_token


def default_metric(runs: Sequence[Run]) -> str:
    ranked_by, *others = {run.facts.ranked_by for run in runs} or {None}
    if ranked_by and not others and any(run.final(ranked_by) is not None for run in runs):
        return ranked_by
    only_tested = runs and all(run.facts.command == "test" for run in runs)
    unit = "loss" if len(_tokenizers(runs)) <= 1 else "bits_per_byte"
    return f"{'test' if only_tested else 'val'}/{unit}"


def is_higher_better(runs: Sequence[Run], metric: str) -> bool:
    answer = scores.higher_is_better(metric, (run.folder for run in runs))
    # Until a run has ended, a scorer has not said so, and there is nothing to judge.
    if answer is None and runs:
        raise UserError(
            f"It is not known whether more {metric} is better.\n"
            "Add --better, with higher or lower for each metric."
        )
    return answer is not False


def is_answer_score(runs: Sequence[Run], metric: str) -> bool:
    """Whether it is a scorer's metric, such as val/exact_match."""
    has_answers = any(f"{metric.partition('/')[0]}/answers" in run.curves for run in runs)
    return has_answers and metric.rpartition("/")[2] not in OF_TEXT


def asks_questions(runs: Sequence[Run], metric: str) -> bool:
    """Whether it is a task's or a scorer's, whose questions are a sample of those that matter."""
    return metric.startswith("eval/") or is_answer_score(runs, metric)


def logged_metric(runs: Sequence[Run], metric: str) -> str:
    """Give the name under which the runs have a metric. A task's may have endings, as in -5shot."""
    known = {key for run in runs for key in run.curves}
    names = sorted(scores.with_endings(metric, known))
    final = [name for name in names if any(run.final(name) is not None for run in runs)]
    if len(final) > 1 and metric not in final:
        raise UserError(
            f"The runs have {metric} as {' and as '.join(final)}, which are asked differently.\n"
            "Give --metric one of these."
        )
    if runs and not names:
        hint = suggestion(metric, known) or f"They have {', '.join(sorted(known))}."
        if metric.startswith("eval/") and not any(key.startswith("eval/") for key in known):
            hint = "Run `lightning evaluate` on them, or on their study, first."
        raise UserError(f"None of the runs has the metric {metric}.\n{hint}")
    return metric if metric in final or not final else final[0]


def require_same_eval_set(runs: Sequence[Run], metric: str) -> None:
    split, *source, unit = metric.split("/") if "/" in metric else ("", metric)
    task, is_of_answers = "/".join(source), unit == "answer_loss"
    if split == "eval" and len({run.final(fingerprint_of(metric)) for run in runs}) > 1:
        raise UserError(
            f"The task {task} had other questions for some of the runs, so {metric} cannot "
            "rank them.\nEvaluate all of them on one version, under a new name for the task."
        )
    is_marked = split != "eval" and any(fingerprint_of(metric) in run.curves for run in runs)
    if is_marked or is_answer_score(runs, metric):
        for run in runs[1:]:
            if run.final(fingerprint_of(metric)) != runs[0].final(fingerprint_of(metric)):
                what = "conversations, or with other columns or code for the scorer"
                raise _scored_otherwise(what, metric, runs[0], run)
    if split not in ("train", "val", "test") or unit not in OF_TEXT:
        return
    if is_per_token(metric) and len(_tokenizers(runs)) > 1:
        scored = "val" if split == "train" else metric.rpartition("/")[0]
        choice = f"{split}/SOURCE/bits_per_byte" if is_of_answers else f"{scored}/bits_per_byte"
        raise UserError(
            f"The runs have different tokenizers, so {metric}, which is per token, cannot rank "
            f"them.\nUse --metric {choice}."
        )
    for run in runs[1:]:
        if not _is_same_text(runs[0], run, split, source, is_of_answers):
            raise _scored_otherwise("text", metric, runs[0], run)


def _scored_otherwise(what: str, metric: str, one: Run, other: Run) -> UserError:
    return UserError(
        f"These runs were scored on different {what}, so {metric} cannot rank them:\n"
        f"  {one.path}\n  {other.path}\n"
        "Give all variants the same data.val, or score their checkpoints on one text with "
        "`lightning test` and give `compare` the folders that it prints."
    )


def can_rank(runs: Sequence[Run], metric: str) -> bool:
    try:
        require_same_eval_set(runs, metric)
    except UserError:
        return False
    return True


def _tokenizers(runs: Sequence[Run]) -> set[str | None]:
    return {run.facts.tokenizer_fingerprint for run in runs}


def _is_same_text(one: Run, other: Run, split: str, source: list[str], answers: bool) -> bool:
    part = "answers" if answers and split == "val" else split
    limit = f"trainer.limit_{split}_batches"
    ours, theirs = (
        EvalSet.of(run.facts, part, run.settings.get(limit), "/".join(source))
        for run in (one, other)
    )
    # Under one limit, batches of another size still reach another length of the text.
    count = "/".join([split, *source, "answer_" * answers + "tokens"])
    is_counted = split != "train" and ours.tokenizer == theirs.tokenizer
    return ours.matches(theirs) and not (is_counted and one.final(count) != other.final(count))
