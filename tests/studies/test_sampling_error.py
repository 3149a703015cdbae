import math

import numpy as np
import pytest
from scipy import stats

from benchmarks import question_statistics as simulation
from lilm_lightning.runs.scores import Examples
from lilm_lightning.studies.compare.sampling_error import Scored, as_perplexity, as_stretches
from lilm_lightning.studies.compare.statistics import Error, difference


def single(sums, counts=None):
    return Scored([Examples(list(sums), [1] * len(sums) if counts is None else list(counts))], [])


def between(baseline, variant):
    errors = single(variant).errors_of_difference(single(baseline))
    return difference({1: np.mean(baseline)}, {1: np.mean(variant)}, 1, errors)


def test_two_single_runs_get_scipys_paired_test():
    random = np.random.default_rng(0)
    baseline = random.normal(size=20)
    variant = baseline + random.normal(0.1, 0.1, 20)
    found, test = between(baseline, variant), stats.ttest_rel(variant, baseline)
    assert found.p_value == pytest.approx(test.pvalue) and found.is_single
    assert found.interval == pytest.approx(test.confidence_interval(0.96))


@pytest.mark.parametrize("won", [3, 5, 6, 30])
def test_right_or_wrong_answers_get_the_exact_tests_verdict(won):
    for questions in (won, 100):
        found = between([0] * questions, [1] * won + [0] * (questions - won))
        assert found.sign == (stats.binomtest(won, won).pvalue < 0.04)


def test_a_perfect_score_is_not_exact():
    assert single([1] * 30).error().size > 0.03


def test_the_error_of_a_ratio_and_of_its_exponential_are_the_bootstraps():
    random = np.random.default_rng(0)
    counts = random.integers(1, 100, 400)
    sums = counts * random.normal(1 + counts / 50, 0.3)
    draws = random.integers(0, 400, (4000, 400))
    ratios, loss = sums[draws].sum(1) / counts[draws].sum(1), sums.sum() / counts.sum()
    assert single(sums, counts).error().size == pytest.approx(ratios.std(), rel=0.04)
    perplexity = Scored([as_perplexity(Examples(sums, counts), math.exp(loss))], [])
    assert perplexity.error().size == pytest.approx(np.exp(ratios).std(), rel=0.04)


def test_empty_examples_add_no_evidence():
    assert single([2, 0, 5, 0, 9], [2, 0, 3, 0, 4]).error() == single([2, 5, 9], [2, 3, 4]).error()
    assert single([2, 0, 0], [2, 0, 0]).error() is None


def test_examples_that_cannot_be_paired_give_both_errors_or_none():
    three, four, stated = single([1, 2, 4]), single([1, 2, 4, 8]), Scored([None], [0.5])
    assert three.errors_of_difference(four) == [three.error(), four.error()]
    assert three.errors_of_difference(stated) == [three.error(), Error(0.5, math.inf)]
    assert three.errors_of_difference(Scored([None], [None])) == []
    assert Scored([Examples([1, 2], [1, 1]), None], [0.1, 0.3]).error().size == pytest.approx(0.2)


@pytest.mark.parametrize("seed", range(20))
def test_the_p_value_agrees_with_an_interval_of_several_errors(seed):
    random = np.random.default_rng(seed)
    scores = dict.fromkeys(range(3), 0.0), dict(enumerate(random.normal(3, 1, 3)))
    errors = [Error(random.uniform(0.1, 1), 40)]
    found = difference(*scores, 1, errors)
    assert bool(found.sign) == (found.p_value < 0.04)
    # So many comparisons bring the level down to the p-value, where the interval ends at 0.
    assert difference(*scores, 0.04 / found.p_value, errors).interval[0] == pytest.approx(
        0, abs=1e-6
    )


@pytest.mark.parametrize("case", simulation.CASES[:-1], ids=str)
def test_intervals_hold_and_equal_variants_seldom_win(case):
    held, false_winners = simulation.rates(case, 600)
    assert held >= 0.93 and false_winners <= 0.05


def test_the_simulation_catches_an_interval_over_seeds_alone():
    held, false_winners = simulation.rates(simulation.CASES[4], 200, counts_questions=False)
    assert held < 0.6 and false_winners > 0.15


def test_neighbouring_blocks_of_a_text_do_not_count_as_independent():
    assert simulation.false_winners_on_text(0.4, 1000) < 0.06
    assert simulation.false_winners_on_text(0.4, 1000, joins=False) > 0.12
    # One source of conversations among others, as for val/answer_loss.
    joined = as_stretches(Examples([0] * 64 + [3] * 16, [0] * 64 + [2] * 16))
    assert joined == Examples([6] * 8, [4] * 8)
