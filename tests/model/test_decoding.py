"""The one decoding loop, against plain forward passes."""

import random
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from lilm_lightning.model import Cache, LilmModel, steps
from lilm_lightning.model.decoding import TokenRow, decode, generate
from lilm_lightning.model.layers import Block
from lilm_lightning.model.sampling import Sampling
from tests import golden
from tests.decoding import assert_log_probs_match, count_reads, greedy
from tests.model.test_cache import model  # noqa: F401 - a fixture

GREEDY, WARM = Sampling(temperature=0), Sampling(temperature=1.5, seed=1)
SYSTEM = [9, 8, 7]
PROMPTS = [[*SYSTEM, *rest] for rest in ([5], [1, 2, 3, 4], [], [5], [1, 2], [6, 6])]
LIMITS = [7, 2, 6, 1, 4, 7]


def tokens_of(completions):
    return [completion.tokens for completion in completions]


def with_mixer(mixer):
    torch.manual_seed(0)
    built = LilmModel(replace(golden.CONFIG, layer_types=[mixer, "attention"])).eval()
    for parameter in built.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return built


class Gru(Block):
    """Its state has the batch second, as torch gives it."""

    def __init__(self, config):
        super().__init__(config)
        self.gru = nn.GRU(config.n_embd, config.n_embd, num_layers=2, batch_first=True)

    def mix(self, x, rotation):
        return self.gru(x)[0]

    def mix_after(self, x, rotation, cache):
        out, state = self.gru(x, cache.recall("state"))
        cache.keep("state", state)
        return out


class Recent(Block):
    """It keeps only the end of what it extends, and is right only with the padding first."""

    def mix(self, x, rotation):
        return sum(nn.functional.pad(x, (0, 0, by, 0))[:, : x.size(1)] for by in range(3))

    def mix_after(self, x, rotation, cache):
        if cache.real is not None:
            x = x * cache.real[:, -x.size(1) :, None]
        whole = cache.extend("inputs", x, dim=1)
        cache.keep("inputs", whole[:, -2:])
        return self.mix(whole, rotation)[:, -x.size(1) :]


@pytest.mark.parametrize("cuda_graph", [False, True])
def test_each_architecture_writes_what_plain_passes_give(model, cuda_graph):  # noqa: F811
    written = generate(model, PROMPTS, LIMITS, GREEDY, cuda_graph=cuda_graph)
    assert tokens_of(written) == [
        greedy(model, *pair) for pair in zip(PROMPTS, LIMITS, strict=True)
    ]
    assert_log_probs_match(model, PROMPTS, written)


@pytest.mark.parametrize(
    "mixer", [f"{__name__}.Gru", f"{__name__}.Recent", "experiments.recurrence.GatedRecurrence"]
)
def test_a_users_own_way_to_decode_stays_right(mixer):
    built = with_mixer(mixer)
    written = generate(built, PROMPTS, LIMITS, WARM, cuda_graph=True)
    assert_log_probs_match(built, PROMPTS, written, WARM.temperature)


@pytest.mark.parametrize("sampling", [WARM, Sampling(0.8, top_k=9, top_p=0.9)])
def test_a_sample_depends_on_its_own_seed_alone(sampling):
    built, draw = golden.model(), random.Random(0)
    cases = [(draw.choice(PROMPTS), draw.randint(1, 8), seed) for seed in range(20)]

    def sampled(cases, **options):
        prompts, limits, seeds = zip(*cases, strict=True)
        return tokens_of(generate(built, prompts, limits, sampling, seeds=seeds, **options))

    alone = [sampled([case])[0] for case in cases]
    assert len({tuple(tokens) for tokens in alone}) > 15
    assert sampled(cases) == sampled(cases[::-1])[::-1] == alone
    assert sampled(cases, batch_size=3) == sampled(cases, cuda_graph=True) == alone


def test_one_seed_gives_each_prompt_its_own_and_repeats_differ():
    def sampled(prompts, sampling=WARM):
        return tokens_of(generate(golden.model(), prompts, 8, sampling))

    first, other, again = sampled([[1], [2, 3], [1]])
    assert first != again
    assert sampled([[4], [2, 3], [1]])[1:] == [other, first]
    assert sampled([[1]], replace(WARM, seed=2)) not in ([first], [again])
    unseeded = []
    for _ in range(2):
        torch.manual_seed(0)
        random.seed(0)
        unseeded.append(sampled(PROMPTS, Sampling()))
    assert unseeded[0] != unseeded[1]


def test_log_probs_are_at_the_temperature_and_before_the_cuts():
    built = golden.model()
    written = generate(built, PROMPTS, 5, Sampling(0.5, top_k=3, top_p=0.8, seed=0))
    assert_log_probs_match(built, PROMPTS, written, 0.5)


def test_shared_tokens_are_read_once_and_finished_rows_leave():
    built = golden.model()
    reads = count_reads(built)
    generate(built, [[*SYSTEM, 1, 2], [*SYSTEM, 3], [*SYSTEM, 1, 2]], [2, 4, 3], WARM)
    assert reads == [(1, 3), (2, 2), (3, 1), (2, 1), (1, 1)]


def test_a_row_ends_with_its_stop_token():
    built = golden.model()
    endless = tokens_of(generate(built, PROMPTS, 8, WARM))
    stop = endless[0][2]
    expected = [row[: row.index(stop) + 1] if stop in row else row for row in endless]
    assert tokens_of(generate(built, PROMPTS, 8, WARM, stop_ids=[stop])) == expected


def test_batches_are_of_like_lengths_and_bounded():
    built, prompts = golden.model(), [[n] * (1 + 7 * (n % 2)) for n in range(20)]
    reads = count_reads(built)
    generate(built, prompts, 3, GREEDY, batch_size=8, batch_tokens=50)
    assert reads[::3] == [(5, 8), (5, 8), (8, 1), (2, 1)]


def test_the_cache_is_allocated_once():
    cache, row = Cache(), TokenRow([1, 2, 3], 9)
    places = {
        cache.for_layer(golden.CONFIG.n_layer - 1).recall("keys").data_ptr()
        for _ in decode(golden.model(), [row], GREEDY, cache=cache)
    }
    assert len(places) == 1 and cache.length == len(row.ids) - 1 == 11


def test_a_long_neighbour_takes_no_room_from_a_row():
    built, prompts, limits = golden.model(max_seq_len=10), [[1] * 9, [2]], [2, 10]
    written = generate(built, prompts, limits, WARM)
    assert written[1].tokens == generate(built, [[2]], 10, WARM)[0].tokens
    assert_log_probs_match(built, prompts, written, WARM.temperature)
    with pytest.raises(ValueError, match="max_seq_len"):
        generate(built, prompts, 3, WARM)


def test_a_row_that_outgrows_the_window_loses_its_start():
    built, row = golden.model(), TokenRow([1, 2, 3, 4, 5], 5)
    list(decode(built, [TokenRow([6], 20), row], GREEDY, window=6))
    ids = [1, 2, 3, 4, 5, *greedy(built, [1, 2, 3, 4, 5], 2)]
    assert row.ids == ids + greedy(built, ids[-4:], 3)


def test_training_goes_on_as_it_was():
    built = golden.model(attn_dropout_p=0.5, resid_dropout_p=0.5)
    expected = generate(built, PROMPTS, 4, WARM)
    built.train().layers[0].eval()
    before = torch.get_rng_state(), random.getstate()
    assert generate(built, PROMPTS, 4, WARM) == expected
    assert built.training and built.layers[1].training and not built.layers[0].training
    assert torch.equal(torch.get_rng_state(), before[0]) and random.getstate() == before[1]
    next(decode(built.eval(), [TokenRow([1], 4)], Sampling()))
    assert torch.is_grad_enabled()


@pytest.mark.parametrize("temperature", [0, 5])
def test_ids_beyond_the_tokenizer_are_never_chosen(temperature):
    written = generate(golden.model(), PROMPTS, 8, Sampling(temperature, seed=0), vocab_size=3)
    assert max(map(max, tokens_of(written))) < 3


def test_what_cannot_be_continued_is_refused():
    built = golden.model()
    assert generate(built, [], 3, WARM) == []
    with pytest.raises(ValueError, match="at least one token"):
        generate(built, [[1], []], 3, WARM)
    with pytest.raises(ValueError, match="one seed for each prompt: 2, and not 1"):
        generate(built, [[1], [2]], 3, WARM, seeds=[0])
    with pytest.raises(TypeError, match="Expected a LilmModel"):
        generate(torch.nn.Sequential(built), [[1]], 3, WARM)
    built.final_norm.weight.data[0] = torch.nan
    with pytest.raises(FloatingPointError):
        generate(built, [[1]], 3, WARM)


def test_a_recording_of_the_static_step_replays_it(model, monkeypatch):  # noqa: F811
    """As a CUDA graph would: the same operations on the same tensors, with no Python between."""
    recordings = []

    def run_and_record(step, device):
        results = []
        # Tracing refuses a step that reads a tensor's value.
        recording = make_fx(lambda: results.append(step()) or results[0])()
        recordings.append(recording)
        return results[0], recording

    monkeypatch.setattr(steps, "run_and_record", run_and_record)
    written = generate(model, PROMPTS, LIMITS, WARM, cuda_graph=True)
    assert len(recordings) == steps.can_replay(model)
    assert tokens_of(written) == tokens_of(generate(model, PROMPTS, LIMITS, WARM))
    assert_log_probs_match(model, PROMPTS, written, WARM.temperature)
    # A tensor made from Python's numbers would be copied from the host, which a capture forbids.
    assert not any("lift_fresh" in recording.code for recording in recordings)
