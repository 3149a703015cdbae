import math
from collections import Counter

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare, spearmanr

from lilm_lightning.data.batches.history import Cursor, Mixture, shuffled


class WindowOrder:
    """The sources and windows of a new run."""

    def __init__(self, windows, weights, seed):
        self.mixture = Mixture(weights)
        self.cursors = [Cursor(count, place, [[0, seed]]) for place, count in enumerate(windows)]
        self.draws = self.mixture.draws

    def __getitem__(self, position):
        source, turn = self.mixture[position]
        return source, self.cursors[source].window(turn)


seeded = settings(
    max_examples=50,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
seeds = st.integers(0, 2**32 - 1)


@seeded
@given(st.lists(st.integers(1, 80), min_size=1, max_size=5), seeds, st.integers(0, 10**12))
def test_each_epoch_visits_every_window_once(windows, seed, epoch):
    order, total = WindowOrder(windows, windows, seed), sum(windows)
    visited = sorted(order[epoch * total + position] for position in range(total))
    assert visited == [(s, window) for s, count in enumerate(windows) for window in range(count)]


@seeded
@given(st.lists(st.floats(0.001, 100), min_size=1, max_size=9), seeds)
def test_shares_hold_at_every_position(weights, seed):
    order, drawn = WindowOrder([7] * len(weights), weights, seed), [[] for _ in weights]
    slack = math.ceil(math.log2(len(weights))) / 2 + 1e-9
    for position in range(1, 200):
        source, window = order[position - 1]
        drawn[source].append(window)
        assert order.draws(position) == [len(windows) for windows in drawn]
        for weight, windows in zip(weights, drawn, strict=True):
            assert abs(len(windows) - position * weight / sum(weights)) <= slack
    for windows in drawn:  # each source goes through epochs of its own
        for start in range(0, len(windows) - 6, 7):
            assert sorted(windows[start : start + 7]) == list(range(7))


def test_seeds_and_epochs_give_unrelated_orders():
    def epoch(seed, number):
        order = WindowOrder([2000], [1], seed)
        return [order[2000 * number + position][1] for position in range(2000)]

    assert epoch(0, 0) == epoch(0, 0)
    for other in range(2000), epoch(1, 0), epoch(0, 1), epoch(0, 0)[1:] + epoch(0, 0)[:1]:
        assert abs(spearmanr(epoch(0, 0), other).statistic) < 0.1


def test_any_window_is_as_likely_to_come_first():
    firsts = Counter(shuffled(0, 21, key) for key in range(6300))
    assert chisquare([firsts[window] for window in range(21)]).pvalue > 0.001


def test_the_order_is_the_same_in_every_release():
    # A checkpoint holds only counts, so a changed order would change resumed runs.
    order = WindowOrder([10**9, 50], [0.7, 0.3], seed=1)
    assert [order[position] for position in (0, 1, 2, 10**15)] == [
        (0, 467842804),
        (1, 26),
        (0, 726669395),
        (0, 388592229),
    ]


@seeded
@given(st.integers(1, 60), st.lists(st.tuples(st.integers(0, 70), seeds), max_size=5))
def test_a_new_seed_in_mid_pass_repeats_and_skips_nothing(windows, legs):
    cursor, read = Cursor(windows, 0, [[0, 0]]), []
    for count, seed in [*legs, (2 * windows, 1)]:
        cursor = cursor.seeded(seed)
        read += [cursor.window(cursor.drawn + turn) for turn in range(count)]
        cursor = cursor.advanced(count)
    for start in range(0, len(read) - windows + 1, windows):
        assert sorted(read[start : start + windows]) == list(range(windows))


def test_a_new_seed_gives_the_rest_of_the_pass_another_order():
    cursor = Cursor(100, 0, [[0, 0]], drawn=30)
    same, other = ([c.window(n) for n in range(30, 100)] for c in (cursor, cursor.seeded(1)))
    assert same != other and sorted(same) == sorted(other)
