import threading
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from lilm_lightning.callbacks.stop_vote import StopVote
from lilm_lightning.checkpoints.background_writer import BackgroundWriter, HostCopy

NEEDS_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
DEVICES = ["cpu", pytest.param("cuda", marks=NEEDS_CUDA)]


@pytest.mark.parametrize("device", DEVICES)
def test_a_host_copy_shares_nothing_keeps_ties_and_reuses_its_buffers(device):
    weight, seen, host = torch.ones(3, device=device), [1], HostCopy()
    checkpoint = {"embedding": weight.detach(), "head": weight.detach(), "callback": seen}
    first = host.of(checkpoint)
    weight += 1
    seen.append(2)
    assert first["head"].tolist() == [1, 1, 1] and first["callback"] == [1]
    assert first["head"] is first["embedding"]
    assert device == "cpu" or first["head"].is_pinned()
    host.restart()
    second = host.of(checkpoint)
    assert second["head"] is first["head"] and second["head"].tolist() == [2, 2, 2]


def test_a_tensor_that_was_gathered_into_a_buffer_is_not_copied_again():
    host = HostCopy()
    gathered = host.of_tensor(torch.ones(2))
    assert host.of({"weight": gathered})["weight"] is gathered


def test_the_writer_keeps_its_order_and_does_nothing_after_a_failure():
    writer, done, gate = BackgroundWriter(), [], threading.Event()
    for job in (gate.wait, lambda: done.append(1), lambda: 1 / 0, lambda: done.append(2)):
        writer.submit(job)
    assert not done
    gate.set()
    with pytest.raises(ZeroDivisionError):
        writer.finish()
    assert done == [1]


@pytest.mark.parametrize("device", DEVICES)
def test_a_vote_is_read_at_once_on_the_cpu_and_a_step_late_on_cuda(device):
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, rank=0, world_size=1, store=dist.HashStore())
    strategy = SimpleNamespace(root_device=torch.device(device))
    trainer = SimpleNamespace(should_stop=False, world_size=2, strategy=strategy)
    vote, agreed = StopVote(iter([0, 15, 15]).__next__), []
    try:
        for _ in range(3):
            vote.on_train_batch_end(trainer, None)
            agreed.append(vote.signal)
    finally:
        dist.destroy_process_group()
    assert agreed == [0, 15 if device == "cpu" else 0, 15]
