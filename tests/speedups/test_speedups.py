"""Each change to the step is held to the reference's gradients, and to a run without it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters

from lilm_lightning import LilmModule, hardware
from lilm_lightning.objectives import NextToken
from lilm_lightning.speedups import Float8Head, Speedups, micro_batch
from tests import documents, golden
from tests.ideas import EXPERTS, save_ideas
from tests.processes import EXACT, QUICK, REPOSITORY, SMOKE, callback, fit, fit_on, lightning
from tests.records import assert_agree, assert_identical, checkpoints, curve, load, only_run
from tests.speedups import speedups
from tests.training.test_module import CONFIG, data, trainer

IN_TORCH = ("cast_once", "fused_sums")
KERNELS = ("conv_kernel", "gate_kernel")
FLOAT8_HEAD = "--model.objective=lilm_lightning.speedups.Float8Head"


def changed(model, *names):
    if set(names) & set(KERNELS):
        pytest.importorskip("triton")
    Speedups(**dict.fromkeys(names, True)).apply(model)
    return model.train()


def reference_model(*names):
    return changed(golden.model(attn_dropout_p=0, resid_dropout_p=0), *names)


def accumulate(model, objective=None, *, is_mixed=False):
    """Find the gradients of the reference's batch, one row at a time. Gives their worst error."""
    for inputs, targets in zip(golden.INPUTS[:, None], golden.TARGETS[:, None], strict=True):
        with torch.autocast("cpu", enabled=is_mixed):
            terms = (objective or NextToken()).loss(model, {"inputs": inputs, "targets": targets})
        (terms["loss"] / golden.TARGETS.numel()).backward()
    weights = model.named_parameters()
    return max(golden.error(p.grad, golden.TENSORS[f"grad/{name}"]) for name, p in weights)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize("names", [*zip(IN_TORCH + KERNELS), IN_TORCH + KERNELS], ids="+".join)
def test_float32_gradients_are_the_references(names, backend):
    model = reference_model(*names)
    torch.compiler.reset()
    counters.clear()
    for module in (*model.blocks, model.final_norm) if backend else ():
        module.compile(backend=backend, fullgraph=True, dynamic=False)
    assert accumulate(model) < 1e-5
    # Each kind of layer and the final norm. With fused sums, the first layer has its own.
    assert counters["stats"]["unique_graphs"] == (3 + ("fused_sums" in names) if backend else 0)
    assert list(model.state_dict()) == list(golden.model().state_dict())


def test_a_bf16_stream_adds_little_to_the_error_of_bf16():
    usual = accumulate(reference_model(), is_mixed=True)
    model, types = reference_model("bf16_stream"), set()
    for block in model.blocks:
        block.register_forward_hook(lambda _, inputs, out: types.add(out.dtype))
    assert accumulate(model, is_mixed=True) < 1.5 * usual
    assert types == {torch.bfloat16}


def test_cast_once_rounds_no_worse_than_autocast():
    usual = accumulate(reference_model(), is_mixed=True)
    assert accumulate(reference_model("cast_once"), is_mixed=True) < 1.05 * usual


@pytest.mark.parametrize(("names", "objective"), [(["fp8_feed_forward"], None), ([], Float8Head())])
def test_fp8_gradients_point_the_references_way(names, objective):
    usual = accumulate(reference_model(), is_mixed=True)
    assert usual < accumulate(reference_model(*names), objective, is_mixed=True) < 0.4


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize("recomputes", [False, True])
def test_dropout_documents_and_two_passes_before_one_backward_pass(recomputes, backend):
    options = {"resid_dropout_p": 0.2, "activation_checkpointing": recomputes, "bigram_rows": 31}
    results = []
    for names in ((), IN_TORCH + KERNELS):
        model = changed(documents.build(**options), *names)
        torch.compiler.reset()
        for module in (model.blocks[0], model.final_norm) if backend else ():
            module.compile(backend=backend, fullgraph=True, dynamic=False)
        torch.manual_seed(0)
        batches = [documents.batch(seed, length=12) for seed in range(2)]
        losses = [F.cross_entropy(model(ids, documents=docs).mT, ids) for ids, docs in batches]
        sum(losses).backward()
        results.append([*losses, *(weight.grad for weight in model.parameters())])
    documents.assert_same(*results)


def test_validation_and_sampling_compute_as_without_the_changes():
    model = reference_model(*IN_TORCH, "bf16_stream", "fp8_feed_forward")
    accumulate(model, is_mixed=True)
    expected = golden.model()(golden.INPUTS)
    with torch.no_grad():
        torch.testing.assert_close(model(golden.INPUTS), expected)
    assert torch.equal(model.eval()(golden.INPUTS), expected)


@pytest.mark.parametrize(("strategy", "ranks"), [("auto", 1), ("ddp", 2), ("fsdp", 2)])
def test_a_float32_run_has_the_same_losses_on_every_layout(strategy, ranks):
    same = [*EXACT, "--trainer.max_steps=8", "--validate_every=4", "--data.micro_batch_size=2"]
    fit(*same)
    fit_on(strategy, ranks, *same, speedups(*IN_TORCH), "--name=fast")
    assert_agree(only_run("fast"), only_run(), 1e-5)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_the_kernels_train_on_two_ranks(strategy):
    pytest.importorskip("triton")
    same = [*EXACT, "--trainer.max_steps=3", "--data.batch_size=4", "--data.seq_len=16"]
    fit(*same)
    fast = [speedups(*IN_TORCH, *KERNELS), "--data.micro_batch_size=1", "--name=fast"]
    fit_on(strategy, 2, *same, *fast)
    assert_agree(only_run("fast"), only_run(), 1e-5)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_bf16_and_fp8_track_float32_resume_exactly_and_save_a_plain_checkpoint(strategy):
    same = [*EXACT, "--trainer.max_steps=6", "--data.micro_batch_size=3"]
    fit(*same)
    same += [speedups(*IN_TORCH, "bf16_stream", "fp8_feed_forward"), FLOAT8_HEAD]
    same += ["--trainer.precision=bf16-mixed"]
    fit_on(strategy, 2, *same, "--name=whole")
    assert_agree(only_run("whole"), only_run(), 0.02)
    fit_on(strategy, 2, *same, "--name=stopped", callback("Signal", step=3), code=143)
    fit_on(strategy, 2, *same, "--name=stopped", "--ckpt_path=last")
    assert_identical(only_run("stopped"), only_run("whole"))
    fast, plain = (load(checkpoints(only_run(n))[-1])["state_dict"] for n in ("whole", "smoke"))
    torch.testing.assert_close(fast, plain, rtol=0, atol=0.2)  # Keys, shapes and types.
    lightning("generate", "--ckpt_path", only_run("whole"), "--prompt=a", "--max_new_tokens=2")


@pytest.mark.slow
def test_a_compiled_bf16_run_tracks_float32_under_ddp():
    same = [*EXACT, "--trainer.max_steps=6", "--data.micro_batch_size=3", "--data.val_fraction=0"]
    fit(*same)
    fast = [speedups(*IN_TORCH, "bf16_stream"), "--trainer.precision=bf16-mixed"]
    fit_on("ddp", 2, *same, *fast, "--model.compile=true", "--name=fast")
    assert_agree(only_run("fast"), only_run(), 0.02)


@pytest.mark.parametrize(
    ("gigabytes", "most_tokens", "rows"), [(100, 2**16, 12), (100, 64, 4), (0.1, 2**16, 1)]
)
def test_the_micro_batch_follows_the_devices_memory(monkeypatch, gigabytes, most_tokens, rows):
    monkeypatch.setattr(hardware, "host_memory", lambda: gigabytes * 1e9)
    monkeypatch.setattr(micro_batch, "MOST_TOKENS", most_tokens)
    module, seen = LilmModule(CONFIG), set()
    module.model.register_forward_pre_hook(lambda _, inputs: seen.add(len(inputs[0])))
    fitted = trainer(max_steps=1, limit_val_batches=0, callbacks=[Speedups(fit_micro_batch=True)])
    fitted.fit(module, data(batch_size=12, micro_batch_size=2))
    assert seen == {rows}


def test_the_micro_batch_is_the_one_that_plan_advises(command, monkeypatch):
    sizes = ["--data.batch_size=1024", "--data.val_fraction=0", "--trainer.precision=32-true"]
    plan = command("plan", *QUICK, *sizes, "--memory_gb=1.2", "--format=json").out
    advised = json.loads(plan)["stages"][0]["advised_micro_batch_size"]
    assert 1 < advised < 1024
    monkeypatch.setattr(hardware, "host_memory", lambda: 1.2e9)
    for name, flag in [
        ("a", speedups("fit_micro_batch")),
        ("b", f"--data.micro_batch_size={advised}"),
    ]:
        command("fit", *QUICK, *sizes, "--trainer.max_steps=1", flag, f"--name={name}")
    assert curve(only_run("a")) == curve(only_run("b"))  # Another size would draw other masks.


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([speedups("bf16_stream"), "--trainer.precision=32-true"], "need bf16"),
        ([speedups("gate_kernel", "fp8_feed_forward")], "Drop one"),
        ([speedups("fused_sums"), EXPERTS], "only lilm's own layers"),
        ([speedups("conv_kernel"), "--model.config.kernel_size=5"], "at most 4"),
        ([speedups("gate_kernel"), "--model.config.intermediate_size=60"], "multiples of 8"),
    ],
)
def test_what_cannot_work_is_refused(flags, message):
    save_ideas()
    assert message in fit(*flags, code=1).stderr


def test_the_kernels_are_refused_on_a_cpu():
    refused = fit(speedups("conv_kernel"), env={"TRITON_INTERPRET": "0"}, code=1)
    assert "need CUDA" in refused.stderr


@pytest.mark.slow
def test_the_gpu_benchmark_can_be_rehearsed_on_a_cpu():
    command = [sys.executable, REPOSITORY / "benchmarks" / "gpu_step.py", "--device=cpu", *SMOKE]
    command += ["--only", "today", "bf16_stream+cast_once", "gate_kernel+fp8_feed_forward"]
    command += ["--loss-steps=8", "--data.micro_batch_size=6", "--model.compile=false"]
    done = subprocess.run(command, capture_output=True, text=True)
    lines = Path("gpu-step/table.md").read_text().splitlines()
    rows = {line.split()[1]: line for line in lines if line.startswith("| ")}
    assert "±" in rows["bf16_stream+cast_once"] and "fail" not in rows["bf16_stream+cast_once"]
    assert "failed" in rows["gate_kernel+fp8_feed_forward"] and done.returncode == 1
