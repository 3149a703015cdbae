import numpy as np
import pytest
from scipy import stats

from lilm_lightning.studies.compare.statistics import difference, mean_interval

NOISE = {
    "normal": lambda random, shape: random.normal(size=shape),
    "skewed": lambda random, shape: random.exponential(size=shape),
    "outliers": lambda random, shape: random.standard_t(3, shape),
}


def by_seed(values, first=0):
    return dict(enumerate(values, first))


@pytest.fixture
def without_power_analysis(monkeypatch):
    """It takes most of a comparison's time, and has no part in the verdict."""
    monkeypatch.setattr("lilm_lightning.studies.compare.statistics._seeds_needed", lambda *_: None)


@pytest.mark.slow
@pytest.mark.parametrize("noise", list(NOISE))
@pytest.mark.parametrize(("variants", "seeds"), [(2, 3), (4, 3), (3, 6)])
def test_equal_variants_seldom_get_a_winner(without_power_analysis, noise, variants, seeds):
    random, studies = np.random.default_rng(0), 3000
    # A seed has an effect of its own, which all variants share.
    scores = NOISE[noise](random, (studies, variants, seeds))
    scores += random.normal(size=(studies, 1, seeds))
    winners = sum(
        any(difference(by_seed(baseline), by_seed(other), variants - 1).sign for other in others)
        for baseline, *others in scores
    )
    print(f"{noise}, {variants} variants, {seeds} seeds: {winners / studies:.1%}")
    assert 0.01 < winners / studies <= 0.05


def test_pairing_finds_a_gap_far_below_the_spread_of_the_seeds():
    baseline, variant = [1.0, 2.0, 3.0], [0.90, 1.91, 2.89]
    paired = difference(by_seed(baseline), by_seed(variant), 1)
    assert (paired.sign, paired.pairs) == (-1, 3)
    assert paired.p_value == pytest.approx(stats.ttest_rel(variant, baseline).pvalue)
    unpaired = difference(by_seed(baseline), by_seed(variant, first=10), 1)
    assert (unpaired.sign, unpaired.pairs) == (0, 0)


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("is_paired", [True, False])
def test_the_t_tests_and_their_power_are_scipys(seed, is_paired):
    random = np.random.default_rng(seed)
    baseline = random.normal(size=random.integers(2, 9))
    size = len(baseline) if is_paired else random.integers(2, 9)
    variant = random.normal(random.normal(), random.uniform(0.1, 3), size)
    found = difference(by_seed(baseline), by_seed(variant, first=0 if is_paired else 100), 1)
    if is_paired:
        test = stats.ttest_rel(variant, baseline)
    else:
        test = stats.ttest_ind(variant, baseline, equal_var=False)
    assert found.p_value == pytest.approx(test.pvalue)
    assert found.interval == pytest.approx(test.confidence_interval(0.96))
    if is_paired and found.seeds_needed:
        effect = abs(found.mean) / np.std(variant - baseline, ddof=1)
        seeds = np.arange(size + 1, found.seeds_needed + 1)
        power = stats.nct.sf(stats.t.isf(0.02, seeds - 1), seeds - 1, effect * np.sqrt(seeds))
        assert (power[:-1] < 0.8).all()
        assert power[-1] >= 0.8


def test_more_comparisons_ask_for_more_evidence():
    scores = by_seed([1.0, 1.0, 1.0]), by_seed([1.10, 1.13, 1.07])
    alone, among_five = difference(*scores, 1), difference(*scores, 5)
    assert (alone.sign, among_five.sign) == (1, 0)
    assert among_five.p_value == pytest.approx(5 * alone.p_value)


def test_the_seeds_asked_for_find_the_gap_four_times_in_five():
    gaps = np.array([0.3, -0.05, 0.2])
    needed = difference(by_seed([0, 0, 0]), by_seed(gaps), 1).seeds_needed
    studies = np.random.default_rng(0).normal(gaps.mean(), gaps.std(ddof=1), (5000, needed))
    assert 0.78 < (stats.ttest_1samp(studies, 0, axis=1).pvalue < 0.04).mean() < 0.85


@pytest.mark.parametrize(
    ("baseline", "variant"), [([1.0], [5.0]), ([0.1, 0.2, 0.3], [0.2, 0.3, 0.4]), ([1, 1], [1, 1])]
)
def test_no_verdict_without_a_measure_of_the_noise(baseline, variant):
    gap = difference(by_seed(baseline), by_seed(variant), 1)
    assert (gap.sign, gap.interval) == (0, None)


def test_the_interval_of_a_mean():
    assert mean_interval([1, 2, 3]) == pytest.approx((2 - 2.4841, 2 + 2.4841), abs=1e-4)
    assert mean_interval([1]) is None
