"""These need a GPU, and skip without one. `make test-cuda` leaves their figures in one file."""

import json
import statistics
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from lilm_lightning.data import IGNORE_INDEX
from lilm_lightning.model.sampling import Sampling
from lilm_lightning.objectives.chunked_loss import LossDetails, summed_loss, token_losses
from lilm_lightning.release import TrainedModel
from lilm_lightning.release.generation import generate
from lilm_lightning.release.likelihood import log_likelihoods
from tests import documents, golden
from tests.dialogues import random_dialogues, write_dialogues
from tests.ideas import EXPERTS, Z_LOSS, save_ideas
from tests.processes import EXACT, REPOSITORY, callback, fit, fit_on, lightning, start_ranks
from tests.records import assert_agree, assert_identical, curve, only_run, saved_steps
from tests.texts import RACE_OPTIONS, tiny_experiment

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs `make test-cuda`")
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
    read_out = partial(summed_loss, targets=golden.TARGETS.cuda(), details=LossDetails(compiled))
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


@pytest.mark.parametrize("compiled", [False, True])
def test_a_padded_vocabulary_changes_no_loss_and_no_gradient(compiled):
    torch.manual_seed(0)
    hidden, head = torch.randn(300, 64).cuda(), torch.randn(50_257, 64).cuda() / 8
    targets = torch.randint(50_257, (300,)).cuda()
    targets[:3] = torch.tensor([0, 50_256, IGNORE_INDEX])
    exact = [tensor.double().requires_grad_() for tensor in (hidden, head)]
    expected = F.cross_entropy(exact[0] @ exact[1].T, targets, reduction="none")
    expected.sum().backward()
    inputs, details = (
        (hidden.requires_grad_(), head.requires_grad_(), targets),
        LossDetails(compiled),
    )
    summed_loss(*inputs, details=details).backward()
    assert golden.error(details.token_losses, expected) < 1e-5
    assert golden.error(token_losses(hidden, head, targets), expected) < 1e-5
    assert golden.error(hidden.grad, exact[0].grad) < 1e-5
    assert golden.error(head.grad, exact[1].grad) < 1e-5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_heads_gradient_adds_up_over_chunks_in_float32(dtype, monkeypatch):
    monkeypatch.setattr("lilm_lightning.objectives.chunked_loss.GPU_CHUNK_LOGITS", 64 * 1000)
    torch.manual_seed(0)
    hidden, head = torch.randn(16_400, 64).to("cuda", dtype), torch.randn(1000, 64).cuda() / 8
    targets = torch.randint(1000, (16_400,)).cuda()
    exact = head.double().requires_grad_()
    F.cross_entropy(hidden.double() @ exact.T, targets, reduction="sum").backward()
    summed_loss(hidden, head.requires_grad_(), targets, LossDetails()).backward()
    assert golden.error(head.grad, exact.grad) < torch.finfo(dtype).eps


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_the_loss_kernel_passes_on_what_is_not_finite(bad):
    from lilm_lightning.objectives.loss_kernel import loss_and_gradient

    logits = torch.randn(2, 20_000, device="cuda", dtype=torch.float16)
    logits[0, 17_000] = bad
    losses, gradient = loss_and_gradient(logits, torch.tensor([3, 4]).cuda())
    assert losses.isfinite().tolist() == [[False], [True]]
    assert gradient.isfinite().all(1).tolist() == [False, True]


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


@pytest.mark.parametrize("precision", [LOW, "16-mixed"])
def test_a_compiled_z_loss_and_experts_track_the_cpu_and_never_wait(precision):
    save_ideas()
    same = [*EXACT, Z_LOSS, EXPERTS, "--trainer.max_steps=8", "--trainer.log_every_n_steps=4"]
    fit(*same)
    fast = [f"--trainer.precision={precision}", "--model.compile=true"]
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


@pytest.mark.parametrize(("name", "code"), [("SIGUSR1", 138), ("SIGXCPU", 152)])
def test_a_schedulers_warning_saves_after_cuda_has_built_its_kernels(name, code):
    fit(*ONE_GPU, callback("Signal", step=8, name=name), code=code)
    assert saved_steps(only_run()) == [8]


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
    own += ["--trainer.max_time=01:00:00:00"]
    fit_on(strategy, min(2, GPUS), *same, *own, "--name=gpu")
    assert_agree(only_run("gpu"), only_run(), tolerance)
    for key in ("grad_norm/layer_0", "weight_norm/head", "update_norm/layer_1", "train/max_logit"):
        assert curve(only_run("gpu"), key) == pytest.approx(
            curve(only_run(), key), rel=5 * tolerance
        )


TEXT_THEN_CHAT = """\
validate_every: 4
sample_prompts: [ab]
stages:
  text:
    steps: 4
    model.schedule: {class_path: WarmupStableDecay, warmup_steps: 1, decay_fraction: 0}
  chat: {steps: 4, data: {train: chats.jsonl, seq_len: 192, batch_size: 4}}
"""


def staged_experiment():
    """With dropout, heads wide enough for the sparse kernel, and a vocabulary that grows."""
    write_dialogues("chats.jsonl", random_dialogues(40))
    return [tiny_experiment(TEXT_THEN_CHAT), "--model.config.n_embd=64", *ONE_GPU]


@pytest.mark.parametrize("options", [[], RACE_OPTIONS], ids=["reference", "race"])
def test_a_deterministic_run_resumes_exactly_into_a_chat_stage(options):
    same = [*staged_experiment(), *options, "--trainer.deterministic=true"]
    same += [f"--trainer.precision={LOW}", f"--model.compile={str(HAS_BF16).lower()}"]
    lightning("fit", *same, "--name=whole")
    lightning("fit", *same, callback("Signal", step=2, name="SIGUSR1"), code=138)
    lightning("fit", *same, "--ckpt_path=last")
    assert_identical(only_run("tiny"), only_run("whole"))


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_compiled_chat_stage_agrees_with_the_cpu_under_nccl(strategy):
    same = [*staged_experiment(), *EXACT]
    lightning("fit", *same, "--trainer.accelerator=cpu", "--name=cpu")
    fast = ["--model.compile=true", "--trainer.precision=bf16-mixed"] if HAS_BF16 else []
    for rank in start_ranks("fit", strategy, min(2, GPUS), *same, *fast):
        rank.wait()
    assert_agree(only_run("tiny"), only_run("cpu"), 0.05)


def test_a_trained_model_writes_and_scores_as_on_the_cpu():
    fit(*ONE_GPU, *RACE_OPTIONS)
    on_cpu, on_gpu = (TrainedModel.load("smoke", device=device) for device in ("cpu", None))
    assert on_gpu.model.head.weight.is_cuda
    greedy = ["def ", "import os"], 20, Sampling(temperature=0)
    assert generate(on_gpu, *greedy) == generate(on_cpu, *greedy)
    seeded = ["def "], 20, Sampling(seed=1)
    assert generate(on_gpu, *seeded) == generate(on_gpu, *seeded)
    requests = [([1, 2, 3], list(range(100))), ([4], [5, 6])]
    found, expected = (dict(log_likelihoods(each, requests, 2)) for each in (on_gpu, on_cpu))
    assert list(found) == pytest.approx(list(expected), rel=1e-5)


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
