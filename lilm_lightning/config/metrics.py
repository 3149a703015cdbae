"""Which metrics a run will log, and which way is better, as far as its settings tell."""

import inspect
import re
from collections.abc import Callable
from typing import Any, Literal

from lilm_lightning.config.layers import class_paths
from lilm_lightning.config.settings import Settings
from lilm_lightning.config.yaml_file import suggestion
from lilm_lightning.errors import UserError
from lilm_lightning.model import import_class

OUR_SCORERS = ("exact_match", "json_match")
Kind = Literal["score", "context", "count", "label"]
# By the last part of a metric's name.
_KINDS: dict[Kind, str] = {
    "label": r".*_stderr|(.*_)?fingerprint|averaged_from_step",
    "count": r"(answer_)?tokens|answers|.*_errors",
    "context": r"perplexity|bits_per_byte|(answer_)?overlap",
}
# The losses, and the columns in a table of answers.
_TAKEN = r"(answer_)?loss|record|question|expected|answer|finish_reason|with_reasoning|.*_error"
_LOWER = r"loss|perplexity|ppl|bits_per_byte|bpb|peak_memory_gb|brier_score|ter"
_HIGHER = r"acc|accuracy|exact_match|json_match|em|f1|mcc|bleu|chrf|rouge\w*|pass"
_HIGHER += r"|tokens_per_second|mfu|reward|margin"
_ALWAYS = re.compile(
    r"val/(.+/|answer_)?(loss|tokens)|val/(.+/)?(perplexity|bits_per_byte)|(train|perf)/.+|step"
)


def kind_of(metric: str) -> Kind | None:
    """Say what a metric of a validation, a test or a task is. Any other gives None."""
    group, leaf = metric.partition("/")[0], metric.rpartition("/")[2]
    if group not in ("val", "test", "eval"):
        return None
    for kind, names in _KINDS.items():
        # A task has no loss for its perplexity to restate.
        if re.fullmatch(names, leaf) and (kind == "label" or group != "eval"):
            return kind
    return "score"


def fingerprint_of(metric: str) -> str:
    """Name the number that is logged beside a task's or a scorer's metric, to say what it asked."""
    is_of_task = metric.startswith("eval/")
    return f"{metric.rpartition('/')[0]}/fingerprint" if is_of_task else f"{metric}_fingerprint"


def scorer_name(path: str) -> str:
    return path.rpartition(".")[2]


def scorer_path(name: str) -> str:
    return f"lilm_lightning.evaluation.scorers.{name}" if name in OUR_SCORERS else name


def load_scorer(name: str) -> Callable[..., Any]:
    """Import a scorer or a reward, or raise a ValueError that says why it cannot be called."""
    if "." not in scorer_path(name):
        hint = suggestion(name, OUR_SCORERS) or "Give exact_match, json_match or mine.score."
        raise ValueError(f"there is no scorer {name}.\n{hint}")
    scorer: Callable[..., Any] = import_class(scorer_path(name))
    try:
        inspect.signature(scorer).bind("answer", {})
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"cannot call {name}: {error}.\n"
            "Write it as `def score(answer: str, record: dict) -> float`."
        ) from error
    return scorer


def check_scorers(names: list[str]) -> None:
    """Refuse a scorer that cannot be called, or whose name is another metric's."""
    for name in names:
        try:
            load_scorer(name)
        except ValueError as error:
            raise UserError(f"In evaluate.answers: {error}") from error
    logged = [scorer_name(name) for name in names]
    for name in logged:
        if (
            logged.count(name) > 1
            or re.fullmatch(_TAKEN, name)
            or kind_of(f"val/{name}") != "score"
        ):
            raise UserError(
                f"A scorer is logged under its function's name, and {name} is taken.\nRename it."
            )


def is_higher_by_name(metric: str) -> bool | None:
    """Say whether more is better, if the metric's name tells."""
    leaf = metric.rpartition("/")[2]
    for words, answer in ((_LOWER, False), (_HIGHER, True)):
        if re.search(rf"(?<![a-z])(?:{words})(?![a-z])", leaf) and "stderr" not in leaf:
            return answer
    return None


def is_of_a_scorer(settings: Settings, metric: str) -> bool:
    names = map(scorer_name, settings.evaluate.answers)
    return metric.startswith("val/") and metric.rpartition("/")[2] in names


def objectives_of(settings: Settings) -> list[Any]:
    """List the classes of a run's objectives, in the order of its stages."""
    staged = (stage.get("model.objective") for stage in settings.stages.values())
    return [
        import_class(spec["class_path"]) for spec in (settings.model.objective, *staged) if spec
    ]


def ranking_metric(settings: Settings) -> str | None:
    """Give the metric that ranks a run's checkpoints, unless that is the loss."""
    by_objective: str | None = objectives_of(settings)[-1].ranked_by
    return settings.keep_best or by_objective


def may_be_logged(settings: Settings, metric: str) -> bool:
    """Say whether `fit` may log a metric. A task's are not known until it is loaded."""
    # Neither is what a user's own class logs.
    if any(not path.startswith("lightning.") for path in class_paths(settings.trainer)):
        return True
    if metric.startswith("val/") and any(kind.ranked_by for kind in objectives_of(settings)):
        return True
    if metric.startswith("eval/"):
        return bool(settings.evaluate.tasks) and metric.count("/") > 1
    return bool(_ALWAYS.fullmatch(metric)) or is_of_a_scorer(settings, metric)


def require_logged(settings: Settings, metric: str, key: str) -> None:
    """Refuse a metric that the setting `key` names, if `fit` will never log it."""
    if may_be_logged(settings, metric):
        return
    known = ["val/loss", "val/answer_loss", "val/bits_per_byte"]
    known += [f"val/{scorer_name(path)}" for path in settings.evaluate.answers]
    known += [f"eval/{task}/METRIC" for task in settings.evaluate.tasks]
    hint = suggestion(metric, known) or f"Name one of {', '.join(known)}."
    raise UserError(
        f"{key} is {metric}, which the run does not log.\n"
        f"{hint} evaluate.answers and evaluate.tasks add metrics."
    )


def require_direction(settings: Settings, metric: str, key: str) -> None:
    """Refuse a metric to rank by, unless its scorer, its task or its name says which way."""
    is_stated = metric.startswith("eval/") or is_of_a_scorer(settings, metric)
    if not is_stated and is_higher_by_name(metric) is None:
        raise UserError(
            f"{key} is {metric}, and it is not known whether more of that is better.\n"
            "Log it under a name that ends in _loss or _accuracy, or use `compare --better`."
        )
