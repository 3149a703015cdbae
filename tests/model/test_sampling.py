from random import Random

import pytest
import torch

from lilm_lightning.model.sampling import Sampling

LOGITS = torch.tensor([[0.1, 0.4, 0.2, 0.3]]).log()


def draws(sampling, logits, count):
    return sampling.choose(logits.expand(count, -1), [Random(seed) for seed in range(count)])


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [1, 4, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"temperature": 1e-300}, [0, 1, 0, 0]),
        ({"temperature": 1e300, "top_k": 2}, [0, 1, 0, 1]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"top_k": 2}, [0, 4, 0, 3]),
        ({"top_k": 99}, [1, 4, 2, 3]),
        ({"top_p": 0.75}, [0, 4, 2, 3]),
        ({"top_p": 1e-9}, [0, 1, 0, 0]),
        ({"top_k": 2, "top_p": 0.55}, [0, 1, 0, 0]),
    ],
)
def test_tokens_are_drawn_as_the_settings_say(settings, weights):
    drawn = draws(Sampling(**settings), LOGITS, 20_000)
    shares = (drawn.bincount(minlength=4) / len(drawn)).tolist()
    assert shares == pytest.approx([weight / sum(weights) for weight in weights], rel=0.05)


@pytest.mark.parametrize(
    "wrong",
    [{"temperature": -1}, {"temperature": float("nan")}, {"top_k": -1}, {"top_p": 0}, {"seed": -1}],
)
def test_an_impossible_setting_is_named(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        Sampling(**wrong)


@pytest.mark.parametrize("top_p", [1, 0.9, 0.3])
def test_a_vocabulary_of_many_blocks_is_drawn_from_exactly(top_p):
    logits = torch.randn(1, 700, generator=torch.Generator().manual_seed(0))
    ranked, order = logits[0].softmax(-1).sort(descending=True)
    is_kept = ranked.cumsum(0) - ranked < top_p
    counts = draws(Sampling(top_p=top_p), logits, 20_000).bincount(minlength=700)[order]
    assert counts[~is_kept].sum() == 0
    expected = 20_000 * ranked[is_kept] / ranked[is_kept].sum()
    chi_square, cells = ((counts[is_kept] - expected) ** 2 / expected).sum(), len(expected)
    assert abs(chi_square - cells) < 4 * (2 * cells) ** 0.5


def test_rounding_hardly_ever_changes_a_draw():
    logits, noise = torch.randn(2, 1, 49152, generator=torch.Generator().manual_seed(0))
    exact, rounded = (draws(Sampling(), each, 300) for each in (logits, logits + 1e-3 * noise))
    assert (exact != rounded).sum() <= 2
