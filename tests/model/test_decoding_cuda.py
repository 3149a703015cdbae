"""Decoding on a GPU. These skip without one."""

import pytest
import torch

from lilm_lightning.model.decoding import generate
from lilm_lightning.model.sampling import Sampling
from lilm_lightning.model.steps import can_replay
from tests import golden
from tests.decoding import assert_log_probs_match, count_reads
from tests.model.test_cache import model  # noqa: F401 - a fixture
from tests.model.test_decoding import LIMITS, PROMPTS, WARM, tokens_of

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs `make test-cuda`")


@pytest.mark.parametrize("cuda_graph", [False, True])
@pytest.mark.parametrize("sampling", [WARM, Sampling(1.5, top_k=9, top_p=0.9, seed=2)])
def test_a_seed_gives_the_cpus_sample(model, sampling, cuda_graph):  # noqa: F811
    expected = tokens_of(generate(model, PROMPTS, LIMITS, sampling))
    reads = count_reads(model.cuda())
    written = generate(model, PROMPTS, LIMITS, sampling, cuda_graph=cuda_graph)
    if cuda_graph and can_replay(model):
        assert len(reads) == 4  # The shared start, the prompts, the first step and the capture.
    assert tokens_of(written) == expected
    assert_log_probs_match(model, PROMPTS, written, sampling.temperature, 1e-3)


@pytest.mark.parametrize("cuda_graph", [False, True])
def test_under_autocast_in_several_batches(cuda_graph):
    built = golden.model().cuda()
    with torch.autocast("cuda", torch.float16):
        written = generate(built, PROMPTS, LIMITS, WARM, batch_size=2, cuda_graph=cuda_graph)
    assert_log_probs_match(built, PROMPTS, written, WARM.temperature, 0.05)


def test_no_cudnn_plan_is_built():
    built = golden.model().cuda()
    with torch.autocast("cuda", torch.float16), torch.profiler.profile() as profile:
        generate(built, [[1, 2, 3]], 8, Sampling())
    attention = {event.name for event in profile.events() if "attention" in event.name}
    assert attention and not any("cudnn" in name for name in attention)
