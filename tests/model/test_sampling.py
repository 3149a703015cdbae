from itertools import islice

import pytest
import torch

from lilm_lightning.model.sampling import Sampling, next_tokens
from tests import golden

LOGITS = torch.tensor([[0.1, 0.4, 0.2, 0.3]]).log()
PROMPTS = [[5], [1, 2, 3, 4, 5, 6], [7, 8]]


def sample(prompts, vocab_size=golden.CONFIG.vocab_size, **settings):
    steps = next_tokens(golden.model(), prompts, Sampling(**settings), vocab_size)
    return torch.tensor(list(islice(steps, 8))).T.tolist()


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [1, 4, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"temperature": 1e-300}, [0, 1, 0, 0]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"top_k": 2}, [0, 4, 0, 3]),
        ({"top_k": 99}, [1, 4, 2, 3]),
        ({"top_p": 0.75}, [0, 4, 2, 3]),
        ({"top_p": 1e-9}, [0, 1, 0, 0]),
        ({"top_k": 2, "top_p": 0.55}, [0, 1, 0, 0]),
    ],
)
def test_tokens_are_drawn_as_the_settings_say(settings, weights):
    drawn = Sampling(**settings).choose(LOGITS.expand(20_000, -1), torch.Generator().manual_seed(0))
    shares = (drawn.bincount(minlength=4) / len(drawn)).tolist()
    assert shares == pytest.approx([weight / sum(weights) for weight in weights], rel=0.05)


@pytest.mark.parametrize(
    "wrong",
    [{"temperature": -1}, {"temperature": float("nan")}, {"top_k": -1}, {"top_p": 0}, {"seed": -1}],
)
def test_an_impossible_setting_is_named(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        Sampling(**wrong)


def test_a_greedy_batch_matches_full_passes_on_each_prompt():
    model = golden.model()
    for prompt, continuation in zip(PROMPTS, sample(PROMPTS, temperature=0), strict=True):
        logits = model(torch.tensor([prompt + continuation]))[0, len(prompt) - 1 : -1]
        assert logits.argmax(-1).tolist() == continuation


def test_only_the_seed_decides_the_draws():
    assert sample(PROMPTS, seed=1) == sample(PROMPTS, seed=1) != sample(PROMPTS, seed=2)
    torch.manual_seed(0)
    first = sample(PROMPTS)
    torch.manual_seed(0)
    assert sample(PROMPTS) != first


def test_the_global_random_state_is_left_alone():
    steps = next_tokens(golden.model(), PROMPTS, Sampling(), golden.CONFIG.vocab_size)
    before = torch.get_rng_state()
    next(steps)
    assert torch.equal(torch.get_rng_state(), before)
    assert torch.is_grad_enabled()


@pytest.mark.parametrize("temperature", [0, 5])
def test_ids_beyond_the_tokenizer_are_never_chosen(temperature):
    assert max(map(max, sample(PROMPTS, vocab_size=3, temperature=temperature, seed=0))) < 3
