import pytest

from lilm_lightning.optim import Cosine, WarmupStableDecay


def factors(schedule, total):
    return [schedule.factor(step, total) for step in range(1, total + 1)]


def test_cosine():
    expected = [0.5, 1, 0.1 + 0.9 * 0.75, 0.1 + 0.9 * 0.25, 0.1]
    assert factors(Cosine(warmup_steps=2), 5) == pytest.approx(expected)


def test_warmup_stable_decay():
    schedule = WarmupStableDecay(warmup_steps=2, decay_fraction=0.4)
    assert factors(schedule, 10) == pytest.approx([0.5, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25, 0])


def test_no_decay_keeps_the_peak():
    assert factors(WarmupStableDecay(warmup_steps=0, decay_fraction=0), 3) == [1, 1, 1]


def test_the_default_warmup_is_a_twentieth_of_the_run():
    values = factors(Cosine(), 200)
    assert values.index(max(values)) == 9


@pytest.mark.parametrize("kind", [Cosine, WarmupStableDecay])
def test_runs_as_short_as_the_warmup(kind):
    assert factors(kind(), 1) == [1]
    assert factors(kind(warmup_steps=4), 2) == [0.25, 0.5]
