"""These need a GPU, and skip without one. `make test-cuda` runs them with the benchmark."""

from functools import partial

import pytest
import torch

from lilm_lightning.training.loss import summed_loss
from tests import golden
from tests.processes import EXACT, callback, fit, fit_on
from tests.records import assert_agree, curve, only_run

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
CUDA = "--trainer.accelerator=cuda"
ONE_GPU = [CUDA, "--trainer.devices=1"]


@pytest.mark.parametrize("compiled", [False, True])
def test_float32_gradients_match_the_reference(compiled):
    model = golden.model().cuda()
    for layer in model.layers if compiled else []:
        layer.compile(fullgraph=True)
    read_out = partial(summed_loss, targets=golden.TARGETS.cuda(), compiled=compiled)
    (model(golden.INPUTS.cuda(), read_out) / golden.TARGETS.numel()).backward()
    golden.assert_gradients_match(model.cpu())


@pytest.mark.parametrize("optimizer", ["AdamW", "Muon"])
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_a_compiled_mixed_precision_run_tracks_the_cpu(optimizer, precision):
    same = [*EXACT, "--trainer.max_steps=8", f"--model.optimizer={optimizer}"]
    fit(*same)
    fit(*same, *ONE_GPU, f"--trainer.precision={precision}", "--model.compile=true", "--name=gpu")
    assert_agree(only_run("gpu"), only_run(), 0.05)


def test_a_run_moves_from_the_cpu_to_a_gpu_and_skips_a_bad_step_there():
    same = [*EXACT, "--trainer.max_steps=8", callback("Poison", steps=[6])]
    fit(*same, "--name=whole")
    fit(*same, callback("Signal", step=3), code=143)
    fit(*same, *ONE_GPU, "--ckpt_path=last")
    assert curve(only_run(), "train/skipped_steps")[8] == 1
    assert_agree(only_run(), only_run("whole"), 1e-3)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_nccl_agrees_with_the_cpu(strategy):
    same = [*EXACT, "--trainer.max_steps=8", "--data.micro_batch_size=3"]
    fit(*same)
    fit_on(strategy, min(2, torch.cuda.device_count()), *same, CUDA, "--name=gpu")
    assert_agree(only_run("gpu"), only_run(), 1e-3)
