"""How often `compare`'s intervals on simulated tasks hold, and how often equal variants win.

    python benchmarks/question_statistics.py --studies 2000

A question has a difficulty, and each variant its own gift for it. Each run has its own luck, over
all questions and with each. The truth is a variant's accuracy over all questions and all seeds.
"""

import argparse
from typing import NamedTuple

import numpy as np
from scipy import special

from lilm_lightning.runs.scores import Examples
from lilm_lightning.studies.compare.sampling_error import Scored, as_stretches
from lilm_lightning.studies.compare.statistics import Interval, difference, mean_interval

# The spreads of a run's skill at a question, which it gets right if that is above 0.
DIFFICULTY, GIFT, LUCK = 1.0, 0.4, 0.4
BLOCKS = 64


class Case(NamedTuple):
    questions: int
    seeds: int
    accuracy: float
    #: The spread of skill from run to run. A single run's test leaves it out.
    seed_noise: float


CASES = [
    Case(50, 3, 0.5, 0.03),
    Case(50, 3, 0.95, 0.03),
    Case(1000, 3, 0.5, 0.03),
    Case(1000, 3, 0.5, 0.2),
    Case(200, 10, 0.5, 0.03),
    Case(30, 1, 0.9, 0),
    Case(1000, 1, 0.5, 0),
    Case(1000, 1, 0.5, 0.1),
]


def rates(case: Case, studies: int, *, counts_questions: bool = True) -> tuple[float, float]:
    """Give the share of a mean's intervals that hold, and of studies that have a false winner."""
    random, held, winners = np.random.default_rng(0), 0, 0
    spread = np.linalg.norm([DIFFICULTY, GIFT, LUCK, case.seed_noise])
    for _ in range(studies):
        skill = special.ndtri(case.accuracy) * spread + random.normal(0, DIFFICULTY, case.questions)
        skill = skill + random.normal(0, GIFT, (2, 1, case.questions))
        skill = skill + random.normal(0, case.seed_noise, (2, case.seeds, 1))
        right = (skill + random.normal(0, LUCK, skill.shape) > 0).astype(float)
        ones = [1.0] * case.questions
        one, other = (Scored([Examples(run.tolist(), ones) for run in runs], []) for runs in right)
        own = [error] if counts_questions and (error := one.error()) else []
        paired = one.errors_of_difference(other) if counts_questions else []
        ours, theirs = right.mean(axis=2).tolist()
        held += holds(mean_interval(ours, example_errors=own), case.accuracy)
        winners += difference(dict(enumerate(ours)), dict(enumerate(theirs)), 1, paired).sign != 0
    return held / studies, winners / studies


def false_winners_on_text(correlation: float, studies: int, *, joins: bool = True) -> float:
    """Give that share for two single runs, whose losses differ alike in neighbouring blocks."""
    random, winners = np.random.default_rng(0), 0
    distances = abs(np.subtract.outer(range(BLOCKS), range(BLOCKS)))
    for pair in random.multivariate_normal([3] * BLOCKS, correlation**distances, (studies, 2)):
        blocks = [Examples(losses.tolist(), [1] * BLOCKS) for losses in pair]
        one, other = (Scored([as_stretches(each) if joins else each], []) for each in blocks)
        scores = [{0: float(losses.mean())} for losses in pair]
        winners += difference(scores[0], scores[1], 1, one.errors_of_difference(other)).sign != 0
    return winners / studies


def holds(interval: Interval | None, truth: float) -> bool:
    return interval is not None and interval[0] <= truth <= interval[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=2000)
    studies = parser.parse_args().studies
    for case in CASES:
        both, alone = (rates(case, studies, counts_questions=counts) for counts in (True, False))
        line = f"{case}: {both[0]:.1%} hold, {both[1]:.1%} false winners"
        print(line + f"; over seeds alone {alone[0]:.1%} and {alone[1]:.1%}" * (case.seeds > 1))
    for correlation in (0, 0.4, 0.7):
        joined, apart = (
            false_winners_on_text(correlation, studies, joins=j) for j in (True, False)
        )
        print(f"Text, correlation {correlation}: {joined:.1%} false winners; by block {apart:.1%}")


if __name__ == "__main__":
    main()
