"""The metrics that a study is judged by: which they are, and whether its runs can be."""

from collections.abc import Sequence

from lilm_lightning.config.layers import given_keys
from lilm_lightning.config.metrics import (
    is_of_a_scorer,
    ranking_metric,
    require_direction,
    require_logged,
)
from lilm_lightning.config.settings import Settings
from lilm_lightning.errors import UserError
from lilm_lightning.runs.facts import RunFacts
from lilm_lightning.studies.eval_set import EvalSet, is_per_token
from lilm_lightning.studies.sweep.study import Study


def metrics_of(study: Study) -> list[str]:
    """Give the metrics that the study names, or else its `keep_best`. The first ranks and tunes."""
    keep_best = given_keys(study.layers).get("keep_best")
    return study.metrics or ([str(keep_best)] if keep_best else [])


def shared_ranking(runs: Sequence[Settings]) -> list[str]:
    """Give the metric that all the runs are ranked by, if any, such as their objective's."""
    metric, *others = set(map(ranking_metric, runs))
    return [metric] if metric and not others else []


def require_scored(settings: Settings, metrics: Sequence[str]) -> None:
    """Refuse a metric that a run would not log, or of which nothing says whether more is better."""
    for metric in metrics:
        require_logged(settings, metric, "the study's metric")
        require_direction(settings, metric, "the study's metric")


def require_scored_alike(runs: Sequence[tuple[Settings, RunFacts]], metrics: Sequence[str]) -> None:
    """Refuse a metric by which `compare` would not rank these runs, before they are trained."""
    (settings, _), *_ = runs
    asked = [EvalSet.of(facts, "answers", limit=None) for _, facts in runs]
    limits = {own.evaluate.limit for own, _ in runs}
    for metric in metrics:
        if is_per_token(metric) and len({each.tokenizer for each in asked}) > 1:
            raise UserError(
                f"The study's runs have different tokenizers, so {metric}, which is per token, "
                "cannot rank them.\nGive the study `metric: val/bits_per_byte`."
            )
        is_scorers = is_of_a_scorer(settings, metric)
        is_of_answers = is_scorers or metric == "val/answer_loss"
        has_other_text = is_of_answers and not all(map(asked[0].matches, asked))
        if has_other_text or (is_scorers and len(limits) > 1):
            raise UserError(
                f"The variants would be scored on different conversations, so {metric} cannot "
                "rank them.\nGive them one data.val and one evaluate.limit, under `settings`."
            )
