"""What gpu_step.py does with one variant of the step. A variant's jobs share one process.

`check` compiles the variant on a model of three layers. All layers of a kind share a graph, so the
later jobs compile nothing, and several variants can compile at once in one GPU's memory.
"""

import gc
import json
import os
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import lilm_lightning  # noqa: F401 - sets OpenMP's waiting, ahead of torch

# isort: split
import torch
import torch.nn.functional as F
from contenders import build_nanochat, build_reference
from lightning.pytorch import Callback, Trainer
from torch.nn.attention import SDPBackend, sdpa_kernel

from lilm_lightning import LilmModel, LilmModule, hardware
from lilm_lightning.cli.main import main
from lilm_lightning.speedups.micro_batch import MOST_TOKENS
from lilm_lightning.training.build import build_data, build_module, read_request

PEERS = ("nanochat", "reference")
ATTENTION = {
    "flash_attention": SDPBackend.FLASH_ATTENTION,
    "cudnn_attention": SDPBackend.CUDNN_ATTENTION,
}
_NOT_IN_THE_CALLBACK = {"today", "fp8_head", "no_mix_order", *ATTENTION}
#: What a job's callback has found.
_found: dict[str, Any] = {}
#: A peer is built and compiled once, for all its jobs.
_peers: dict[str, tuple[Any, ...]] = {}


def run(job: Callable[..., None], variant: str, options: Namespace, *more: Any) -> dict[str, Any]:
    """Do a job, with its output in the variant's log, and then give the GPU's memory back."""
    with (options.out / f"{variant}.log").open("a") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    _found.clear()
    try:
        job(variant, options, *more)
    finally:
        gc.collect()
        torch.cuda.empty_cache()
    return dict(_found)


def _now(device: torch.device) -> float:
    torch.get_device_module(device).synchronize()
    return time.perf_counter()


def _flags(options: Namespace) -> list[str]:
    settings = {
        "config": options.config,
        "data.train": "python-stdlib",
        "data.tokenizer": "bytes",
        "data.val_fraction": 0,
        "model.config.attn_dropout_p": 0,
        "model.config.resid_dropout_p": 0,
        "trainer.accelerator": options.device,
        "trainer.devices": 1,
        "trainer.precision": "bf16-mixed",
        "trainer.logger": "false",
        "trainer.enable_checkpointing": "false",
        "trainer.enable_progress_bar": "false",
    }
    return [f"--{key}={value}" for key, value in settings.items()] + options.fit_flags


def recipe(options: Namespace) -> Namespace:
    """The model's config and FLOPs, and the sizes of a step."""
    request = read_request("fit", _flags(options))
    data = build_data(request)
    model, stage = build_module(request, data).model, data.timeline.stages[0]
    sizes = {"length": stage.seq_len, "batch": stage.batch_size, "rows": stage.micro_batches(1)[0]}
    return Namespace(config=model.config, flops=model.flops_per_token(stage.seq_len), **sizes)


def _rows(variant: str, step: Namespace) -> int:
    """The rows of a micro-batch, if memory sets no limit."""
    most = min(MOST_TOKENS // step.length, step.batch)
    return most if "fit_micro_batch" in variant else step.rows


def _fit(variant: str, options: Namespace, probe: dict[str, Any], *flags: str) -> None:
    changes = set(variant.split("+"))
    speedups = {
        "class_path": "lilm_lightning.speedups.Speedups",
        "init_args": dict.fromkeys(changes - _NOT_IN_THE_CALLBACK, True),
    }
    flags += (f"--trainer.callbacks={json.dumps([speedups, probe])}",)
    if "fp8_head" in changes:
        flags += ("--model.objective=lilm_lightning.speedups.Float8Head",)
    if "no_mix_order" in changes:
        from torch._inductor import config

        config.triton.mix_order_reduction = False
    backends = [ATTENTION[name] for name in changes & ATTENTION.keys()]
    # The second serves the check in float32.
    attention = [*backends, SDPBackend.MATH]
    with (
        tempfile.TemporaryDirectory() as runs,
        sdpa_kernel(attention, set_priority=True) if backends else nullcontext(),
    ):
        if main(["fit", *_flags(options), *flags, f"--trainer.default_root_dir={runs}"]):
            raise RuntimeError("fit failed")


def _probe(kind: type, **arguments: Any) -> dict[str, Any]:
    return {"class_path": f"{__name__}.{kind.__name__}", "init_args": arguments}


class GradientError(Callback):
    """Finds the last step's gradients again in plain float32, and notes the worst distance."""

    def on_train_batch_start(
        self, trainer: Trainer, module: LilmModule, batch: Any, _: int
    ) -> None:
        self.batch = batch

    def on_before_optimizer_step(self, trainer: Trainer, module: LilmModule, _: Any) -> None:
        if trainer.global_step + 1 < trainer.max_steps:
            return
        with torch.device("meta"):
            plain = LilmModel(replace(module.config))
        plain.to_empty(device=module.device).load_state_dict(module.model.state_dict())
        inputs, targets = self.batch["inputs"], self.batch["targets"]
        for row, wanted in zip(inputs, targets, strict=True):
            (F.cross_entropy(plain(row[None])[0], wanted) / len(inputs)).backward()
        pairs = zip(module.model.parameters(), plain.parameters(), strict=True)
        errors = [(ours.grad - exact.grad).norm() / exact.grad.norm() for ours, exact in pairs]
        _found["error"] = torch.stack(errors).max().item()


def check(variant: str, options: Namespace) -> None:
    step = recipe(options)
    if variant.startswith(PEERS):
        return _peer(variant, options, step)[1]()
    flags = ["--model.config.n_layer=3", "--model.config.n_conv_layers=2", "--trainer.max_steps=2"]
    flags.append(f"--data.batch_size={2 * _rows(variant, step)}")
    _fit(variant, options, _probe(GradientError), *flags)


class Clock(Callback):
    """Times all steps but the first and the last, and profiles one micro-batch of the last."""

    def __init__(self, profile_path: str) -> None:
        self.path, self.passes = Path(profile_path), 0

    def on_train_batch_end(self, trainer: Trainer, module: LilmModule, *_: Any) -> None:
        if trainer.global_step == 1:
            self.started = _now(module.device)
        elif trainer.global_step == trainer.max_steps - 1:
            _found["seconds"] = (_now(module.device) - self.started) / (trainer.global_step - 1)
            _found["rows"] = module.stage.micro_batches(1)[0]
            _found["peak_gb"] = hardware.peak_memory_gb(module.device)

    def on_after_backward(self, trainer: Trainer, module: LilmModule) -> None:
        self.passes += "seconds" in _found
        if self.passes == 1:
            _now(module.device)
            self.profile = torch.profiler.profile()
            self.profile.start()
        elif self.passes == 2:
            _now(module.device)
            self.profile.stop()
            events = self.profile.key_averages()
            kernels = [event for event in events if event.device_type.name == "CUDA"]
            kernels = [event for event in kernels if not event.is_user_annotation]
            _found["kernel_seconds"] = sum(each.self_device_time_total for each in kernels) / 1e6
            table = events.table("self_device_time_total", row_limit=60, max_name_column_width=120)
            self.path.write_text(table)


def time_steps(variant: str, options: Namespace) -> None:
    step = recipe(options)
    _found.update(flops=step.flops, batch=step.batch, tokens=step.batch * step.length)
    if options.device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    if variant.startswith(PEERS):
        return _time_peer(variant, options, step)
    clock = _probe(Clock, profile_path=str(options.out / f"{variant}.profile.txt"))
    _fit(variant, options, clock, f"--trainer.max_steps={options.steps + 2}")


def _peer(
    variant: str, options: Namespace, step: Namespace
) -> tuple[torch.nn.Module, Callable[[], None]]:
    """A peer's model, and a function that takes one micro-batch through it and back."""
    is_nanochat = variant.startswith("nanochat")
    if variant not in _peers:
        if is_nanochat:
            wanted = Namespace(**vars(options), precision="bf16-mixed", seq_len=step.length)
            _peers[variant] = build_nanochat(wanted, step.config, step.flops)
        else:
            _peers[variant] = *build_reference(options.reference, step.config, True), step.flops
    model, loss_of, _found["flops"] = _peers[variant]
    model.to(options.device).train()
    shape = 2, _rows(variant, step), step.length
    ids = torch.randint(step.config.vocab_size, shape, device=options.device)

    def one_pass() -> None:
        # nanochat casts for itself.
        with torch.autocast(options.device, torch.bfloat16, enabled=not is_nanochat):
            loss = loss_of(*ids)
        (loss * ids.size(1) / step.batch).backward()

    return model, one_pass


def _time_peer(variant: str, options: Namespace, step: Namespace) -> None:
    model, one_pass = _peer(variant, options, step)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    device, rows, ends = torch.device(options.device), _rows(variant, step), []
    for _ in range(options.steps + 1):
        for _ in range(step.batch // rows):
            one_pass()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        ends.append(_now(device))
    _found.update(seconds=(ends[-1] - ends[0]) / options.steps, rows=rows)
    _found.update(
        peak_gb=hardware.peak_memory_gb(device), tokens=step.batch // rows * rows * step.length
    )
    model.cpu()


class Losses(Callback):
    def on_train_batch_end(self, trainer: Trainer, module: LilmModule, *_: Any) -> None:
        _found.setdefault("losses", []).append(module.totals.terms["loss"].item())


def train(variant: str, options: Namespace, warmup: int) -> None:
    """Train the whole model on one micro-batch a step, and note each step's loss."""
    flags = [
        f"--trainer.max_steps={options.loss_steps}",
        f"--data.batch_size={recipe(options).rows}",
    ]
    _fit(variant, options, _probe(Losses), *flags, f"--model.schedule.warmup_steps={warmup}")
