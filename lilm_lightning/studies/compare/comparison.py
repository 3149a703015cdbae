"""Judging each variant against the baseline, on each metric."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Literal

from lilm_lightning.config.yaml_file import suggestion
from lilm_lightning.errors import UserError
from lilm_lightning.studies.compare import fairness, statistics
from lilm_lightning.studies.compare.differing_settings import differing_settings
from lilm_lightning.studies.compare.results import MissingRun, Run, VariantRuns
from lilm_lightning.studies.compare.sampling_error import Scored
from lilm_lightning.studies.compare.statistics import Difference, Error, Interval
from lilm_lightning.studies.eval_set import OF_TEXT
from lilm_lightning.studies.sweep.study import Settings

Verdict = Literal["baseline", "better", "worse", "unclear"]

# Budgets within this share of each other count as equal, as steps are whole.
_EQUAL_BUDGET = 0.01


@dataclass
class Row:
    """One variant's line in a comparison."""

    variant: VariantRuns
    scores: dict[int, float]
    missing: list[MissingRun]
    #: Its values of the settings in which any two variants differ.
    settings: Settings = field(default_factory=dict)
    #: That of its mean.
    interval: Interval | None = None
    #: What the draw of the questions adds to that.
    example_errors: list[Error] = field(default_factory=list)
    difference: Difference | None = None
    verdict: Verdict = "unclear"
    notes: list[str] = field(default_factory=list)

    @property
    def mean(self) -> float | None:
        return _mean(self.scores.values())

    @property
    def parameters(self) -> int | None:
        return self.variant.runs[0].facts.parameters if self.variant.runs else None

    @property
    def tokens(self) -> int | None:
        tokens = self.average("train/tokens")
        return None if tokens is None else round(tokens)

    @property
    def flops(self) -> int | None:
        flops = self.average("train/flops")
        return None if flops is None else round(flops)

    def average(self, metric: str) -> float | None:
        return _mean(run.final(metric) for run in self.variant.runs)

    def scored(self, metric: str) -> Scored:
        runs = [run for run in self.variant.runs if run.seed in self.scores]
        stated = [run.final(f"{metric}_stderr") for run in runs]
        return Scored([run.examples(metric) for run in runs], stated)


@dataclass
class Comparison:
    """The variants on one metric. A table has one for each of its metrics, with rows alike."""

    title: str
    metric: str
    higher_is_better: bool
    #: From the smallest, each with its baseline first. Without a ladder there is one, named "".
    rungs: dict[str, list[Row]]
    #: The number of differences in the whole table, which share one chance of a false winner.
    tests: int
    #: The baseline's FLOPs to extrapolate to, if the user has chosen them.
    target_flops: float | None = None

    @property
    def rows(self) -> list[Row]:
        return [row for rows in self.rungs.values() for row in rows]

    @property
    def is_ladder(self) -> bool:
        return any(self.rungs)

    @property
    def asks_questions(self) -> bool:
        return fairness.asks_questions(self.runs, self.metric)

    def overlap(self, row: Row) -> float | None:
        """The share of the metric's text that the variant was trained on, if that was recorded."""
        prefix, _, unit = self.metric.rpartition("/")
        if fairness.is_answer_score(row.variant.runs, self.metric):
            names = ["answer_overlap", "overlap"]  # A source by itself has only the second.
        elif unit in OF_TEXT:
            names = ["answer_overlap" if unit == "answer_loss" else "overlap"]
        else:
            return None
        shares = (row.average(f"{prefix}/{name}") for name in names)
        return next((share for share in shares if share is not None), None)

    @property
    def runs(self) -> list[Run]:
        return [run for row in self.rows for run in row.variant.runs]


def compare(
    title: str,
    variants: Sequence[VariantRuns],
    metrics: Sequence[str] = (),
    baseline: str | None = None,
    higher_is_better: Sequence[bool] = (),
    target_flops: float | None = None,
) -> list[Comparison]:
    """Give a comparison for each metric. `higher_is_better` is empty, or has an entry for each."""
    names = list(dict.fromkeys(variant.name for variant in variants))
    if baseline is not None and baseline not in names:
        hint = suggestion(baseline, names) or f"They are: {'; '.join(names)}."
        raise UserError(f"No variant is called {baseline}.\n{hint}")
    variants = sorted(variants, key=lambda variant: variant.name != baseline)
    runs = [run for variant in variants for run in variant.runs]
    metrics = [fairness.logged_metric(runs, m) for m in metrics or [fairness.default_metric(runs)]]
    if len(higher_is_better) not in (0, len(metrics)):
        raise UserError(f"--better needs one word for each of {', '.join(metrics)}, in that order.")
    for metric in metrics:
        if scored := [run for run in runs if run.final(metric) is not None]:
            fairness.require_same_eval_set(scored, metric)
    directions = higher_is_better or [fairness.is_higher_better(runs, m) for m in metrics]
    tests = len(metrics) * (len(variants) - len({variant.rung for variant in variants}))
    comparisons = [
        Comparison(title, metric, direction, _rungs(variants, metric), tests, target_flops)
        for metric, direction in zip(metrics, directions, strict=True)
    ]
    for comparison in comparisons:
        for rows in comparison.rungs.values():
            _fill_in_rung(rows, comparison)
    return comparisons


def _rungs(variants: Sequence[VariantRuns], metric: str) -> dict[str, list[Row]]:
    rungs: dict[str, list[Row]] = {}
    for variant in variants:
        rungs.setdefault(variant.rung, []).append(_row(variant, metric))
    return _ascending(rungs)


def _fill_in_rung(rows: Sequence[Row], comparison: Comparison) -> None:
    with_runs = [row for row in rows if row.variant.runs]
    found = differing_settings([row.variant.runs for row in with_runs])
    for row, settings in zip(with_runs, found, strict=True):
        row.settings = settings
    for row in rows:
        _fill_in_interval(row, comparison)
        if overlap := comparison.overlap(row):
            row.notes.append(
                f"overlap: it was trained on {overlap:.1%} of the text that is scored."
            )
    first, *others = rows
    first.verdict = "baseline"
    for row in others:
        _judge(row, first, comparison)
        row.notes += _budget_notes(row, first)


def _fill_in_interval(row: Row, comparison: Comparison) -> None:
    if row.scores and comparison.asks_questions:
        error = row.scored(comparison.metric).error()
        if error and error.size:
            row.example_errors.append(error)
        else:
            row.notes.append(f"the sampling error of its {comparison.metric} is not known.")
    scores = list(row.scores.values())
    row.interval = statistics.mean_interval(scores, example_errors=row.example_errors)


def _ascending(rungs: dict[str, list[Row]]) -> dict[str, list[Row]]:
    """Sort the rungs by parameters, and then by FLOPs. Those without runs go last."""
    known = [rows[0] for rows in rungs.values() if rows[0].flops]
    known.sort(key=lambda row: (row.parameters or 0, row.flops))
    return {row.variant.rung: rungs[row.variant.rung] for row in known} | rungs


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def _row(variant: VariantRuns, metric: str) -> Row:
    row = Row(variant, {}, list(variant.missing), notes=list(variant.notes))
    for run in variant.runs:
        if (score := run.final(metric)) is None:
            row.missing.append(MissingRun(run.seed, "not scored", f"It ends without {metric}."))
        elif not math.isfinite(score):
            row.missing.append(MissingRun(run.seed, "diverged", f"Its {metric} is {score}."))
        else:
            row.scores[run.seed] = score
    seeds_by_cause: dict[tuple[str, str], list[str]] = {}
    for missing in row.missing:
        seeds_by_cause.setdefault((missing.state, missing.problem), []).append(str(missing.seed))
    for (state, problem), seeds in seeds_by_cause.items():
        subject = f"seed{'s' * (len(seeds) > 1)} {', '.join(seeds)}"
        row.notes.append(f"{subject} {state}. {problem}".strip())
    split, name = metric.partition("/")[0], metric.rpartition("/")[2]
    if errors := sum(run.final(f"{split}/{name}_errors") or 0 for run in variant.runs):
        row.notes.append(f"the scorer {name} failed on {errors:,.0f} of its answers.")
    if len(precisions := {str(run.settings.get("trainer.precision")) for run in variant.runs}) > 1:
        row.notes.append(f"its seeds ran in {' and '.join(sorted(precisions))}.")
    return row


def _judge(row: Row, baseline: Row, comparison: Comparison) -> None:
    if not (row.scores and baseline.scores):
        return
    metric, errors = comparison.metric, []
    # With several seeds, a loss is judged as the loss on this very text.
    if comparison.asks_questions or min(len(row.scores), len(baseline.scores)) == 1:
        errors = row.scored(metric).errors_of_difference(baseline.scored(metric))
    gap = row.difference = statistics.difference(
        baseline.scores, row.scores, comparison.tests, errors
    )
    if gap.sign:
        row.verdict = "better" if (gap.sign > 0) == comparison.higher_is_better else "worse"
        winner = row if row.verdict == "better" else baseline
        if any(run.is_failure for run in winner.missing):
            # The seeds that failed may be just those on which it does badly.
            row.notes.append(
                f"{row.verdict} in {metric} on the seeds that finished, "
                f"but runs of {winner.variant.name} failed."
            )
            row.verdict = "unclear"
    if gap.is_single and gap.interval:
        row.notes.append("with one run, the test is over examples and leaves out the seeds.")
    elif gap.is_single:
        row.notes.append("one seed cannot tell a difference from noise. Run at least 3.")
    elif gap.interval and not gap.pairs:
        row.notes.append("it shares too few seeds with the baseline, so the test is unpaired.")


def _budget_notes(row: Row, baseline: Row) -> list[str]:
    budgets = (("tokens", row.tokens, baseline.tokens), ("FLOPs", row.flops, baseline.flops))
    ratios = {unit: ours / theirs for unit, ours, theirs in budgets if ours and theirs}
    unequal = {unit: ratio for unit, ratio in ratios.items() if abs(ratio - 1) > _EQUAL_BUDGET}
    if not unequal:
        return []
    text = " and ".join(f"{ratio:.3g} times the {unit}" for unit, ratio in unequal.items())
    equal = "".join(f", at equal {unit}" for unit in ratios if unit not in unequal)
    return [f"unequal budget: {text} of the baseline{equal}."]
