"""These need a GPU, and skip without one. `make test-cuda` leaves their figures in one file."""

import json
import statistics
from functools import partial
from itertools import islice
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from lilm_lightning.model.sampling import Sampling, next_tokens
from lilm_lightning.training.loss import summed_loss, token_losses
from tests import documents, golden
from tests.processes import EXACT, REPOSITORY, callback, fit, fit_on
from tests.records import assert_agree, curve, only_run

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
CUDA = "--trainer.accelerator=cuda"
ONE_GPU = [CUDA, "--trainer.devices=1"]
GPUS = torch.cuda.device_count()
HAS_BF16 = bool(GPUS) and torch.cuda.is_bf16_supported(including_emulation=False)
LOW = "bf16-mixed" if HAS_BF16 else "16-mixed"
FIGURES = REPOSITORY / "cuda-figures.txt"


def probe(kind, **arguments):
    spec = {"class_path": f"tests.training.step_probes.{kind}", "init_args": arguments}
    return f"--trainer.callbacks+={json.dumps(spec)}"


@pytest.fixture(scope="module")
def note():
    with FIGURES.open("w", buffering=1) as file:
        device = f"{GPUS} x {torch.cuda.get_device_name()}"
        print(f"{device}, torch {torch.__version__}, CUDA {torch.version.cuda}", file=file)
        yield partial(print, file=file)


@pytest.mark.parametrize("compiled", [False, True])
def test_float32_gradients_match_the_reference(compiled):
    model = golden.model().cuda()
    for layer in model.layers if compiled else []:
        layer.compile(fullgraph=True)
    read_out = partial(summed_loss, targets=golden.TARGETS.cuda(), compiled=compiled)
    (model(golden.INPUTS.cuda(), read_out) / golden.TARGETS.numel()).backward()
    golden.assert_gradients_match(model.cpu())


@pytest.mark.parametrize("compiled", [False, True])
def test_packed_documents_match_the_cpu_in_one_graph(compiled):
    model = documents.build(head_width=32, bigram_rows=31, match_length=3)
    batches = [documents.batch(seed) for seed in range(3)]
    expected = [documents.with_gradients(model, *batch) for batch in batches]
    torch.compiler.reset()
    for layer in model.cuda().layers if compiled else []:
        layer.compile(fullgraph=True, dynamic=False)
    for number, (ids, labels) in enumerate(batches):
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            found = documents.with_gradients(model.cuda(), ids.cuda(), labels.cuda())
        documents.assert_same([tensor.cpu() for tensor in found], expected[number], 1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_attention_has_a_fused_kernel_in_one_graph(dtype):
    model = documents.build(head_width=32).to("cuda", dtype)
    for layer in model.layers:
        layer.compile(fullgraph=True, backend="eager")
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        assert model(documents.batch(0)[0].cuda()).isfinite().all()


def test_the_sparse_kernel_drops_attention_weights():
    documents.check_sparse_dropout("cuda")


def test_a_padded_vocabulary_changes_no_loss_and_no_gradient():
    torch.manual_seed(0)
    hidden, head = torch.randn(300, 64).cuda(), torch.randn(50_257, 64).cuda() / 8
    targets = torch.randint(50_257, (300,)).cuda()
    exact = [tensor.double().requires_grad_() for tensor in (hidden, head)]
    expected = F.cross_entropy(exact[0] @ exact[1].T, targets, reduction="none")
    expected.sum().backward()
    summed_loss(hidden.requires_grad_(), head.requires_grad_(), targets).backward()
    assert golden.error(token_losses(hidden, head, targets), expected) < 1e-5
    assert golden.error(hidden.grad, exact[0].grad) < 1e-5
    assert golden.error(head.grad, exact[1].grad) < 1e-5


def test_sampling_builds_no_cudnn_plan():
    model = golden.model().cuda()
    with torch.autocast("cuda", torch.float16), torch.profiler.profile() as profile:
        list(islice(next_tokens(model, [[1, 2, 3]], Sampling(), model.config.vocab_size), 8))
    attention = {event.name for event in profile.events() if "attention" in event.name}
    assert attention and not any("cudnn" in name for name in attention)


@pytest.mark.parametrize(
    ("optimizer", "precision", "compiles"),
    [("AdamW", LOW, HAS_BF16), ("Muon", LOW, False), ("AdamW", "16-mixed", False)],
)
def test_mixed_precision_tracks_the_cpu_and_never_waits(optimizer, precision, compiles):
    same = [*EXACT, "--trainer.max_steps=8", f"--model.optimizer={optimizer}"]
    same += ["--trainer.log_every_n_steps=4", "--data.micro_batch_size=6"]
    fit(*same)
    fast = [f"--trainer.precision={precision}", f"--model.compile={str(compiles).lower()}"]
    fit(*same, *ONE_GPU, *fast, probe("ForbidWaiting", steps=[3, 5, 6, 7]), "--name=gpu")
    assert_agree(only_run("gpu"), only_run(), 0.05)


def test_float16_overflows_are_skipped_across_a_resume():
    same = [*EXACT, *ONE_GPU, "--trainer.precision=16-mixed"]
    same += [callback("Poison", steps=list(range(2, 14)))]
    fit(*same, "--name=whole")
    fit(*same, callback("Signal", step=8), code=143)
    fit(*same, "--ckpt_path=last")
    assert curve(only_run(), "train/skipped_steps")[30] >= 12
    assert_agree(only_run(), only_run("whole"), 0.01)


def test_a_run_moves_from_the_cpu_to_a_gpu_and_skips_a_bad_step_there():
    same = [*EXACT, "--trainer.max_steps=8", callback("Poison", steps=[6])]
    fit(*same, "--name=whole")
    fit(*same, callback("Signal", step=3), code=143)
    fit(*same, *ONE_GPU, "--ckpt_path=last")
    assert curve(only_run(), "train/skipped_steps")[8] == 1
    assert_agree(only_run(), only_run("whole"), 1e-3)


@pytest.mark.parametrize(
    ("strategy", "optimizer", "precision", "tolerance"),
    [
        ("ddp", "AdamW", "32-true", 1e-3),
        ("ddp", "Muon", LOW, 0.05),
        ("fsdp", "AdamW", "32-true", 1e-3),
        ("fsdp", "Muon", "bf16-mixed" if HAS_BF16 else "32-true", 0.05),
    ],
)
def test_nccl_agrees_with_the_cpu_and_never_waits(strategy, optimizer, precision, tolerance):
    same = [*EXACT, "--trainer.max_steps=8", "--data.micro_batch_size=3"]
    same += [f"--model.optimizer={optimizer}", "--trainer.log_every_n_steps=4"]
    fit(*same)
    own = [CUDA, f"--trainer.precision={precision}", probe("ForbidWaiting", steps=[5, 6, 7])]
    fit_on(strategy, min(2, GPUS), *same, *own, "--name=gpu")
    assert_agree(only_run("gpu"), only_run(), tolerance)
    for key in ("grad_norm/layer_0", "weight_norm/head", "update_norm/layer_1", "train/max_logit"):
        assert curve(only_run("gpu"), key) == pytest.approx(
            curve(only_run(), key), rel=5 * tolerance
        )


FULL_SIZE = {
    "vocab_size": 49152, "n_layer": 16, "n_conv_layers": 10, "n_embd": 1024, "n_head": 16,
    "kv_heads": 4, "intermediate_size": 2752, "max_seq_len": 2048,
}  # fmt: skip


@pytest.mark.skipif(not HAS_BF16, reason="needs bf16")
@pytest.mark.parametrize("strategy", ["auto", *(["ddp", "fsdp"] if GPUS > 1 else [])])
def test_the_full_size_model_learns(note, strategy):
    ranks = 1 if strategy == "auto" else GPUS
    settings = [f"--model.config.{key}={value}" for key, value in FULL_SIZE.items()]
    settings += [
        "--data.seq_len=2048",
        f"--data.batch_size={32 * ranks}",
        "--data.micro_batch_size=8",
    ]
    settings += ["--model.compile=true", "--model.optimizer.lr=0.0006", "--validate_every=100"]
    settings += ["--trainer.precision=bf16-mixed", "--trainer.max_steps=31"]
    settings += ["--trainer.log_every_n_steps=5", "--trainer.enable_checkpointing=false"]
    fit_on(
        strategy, ranks, *EXACT, *settings, *(ONE_GPU if ranks == 1 else [CUDA]), probe("TimeSteps")
    )

    run = only_run()
    seconds = json.loads(Path("step-seconds.json").read_text())
    logging = statistics.median(seconds[str(step)] for step in range(10, 31, 5))
    usual = statistics.median(seconds[str(step)] for step in range(8, 31, 5))
    note(f"\nlilm1-200m, {strategy} on {ranks}, 4 micro-batches of 8 x 2,048 tokens on each")
    note(f"  the first step, which compiles: {seconds['1']:.1f} s")
    note(f"  a step: {usual:.4f} s; one that logs: {logging:.4f} s")
    for key in ("perf/tokens_per_second", "perf/mfu", "perf/peak_memory_gb"):
        note(f"  {key}: {curve(run, key).get(30, 'unknown')}")
    assert curve(run)[31] < curve(run)[1] - 3
    assert curve(run, "train/skipped_steps")[31] == 0
