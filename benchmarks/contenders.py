"""The training steps that training_step.py times. Each runs in a process of its own."""

import importlib.util
import json
import os
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable
from contextlib import chdir, redirect_stdout
from dataclasses import fields
from typing import Any

import torch
import torch.nn.functional as F
from lightning.pytorch import Callback, Trainer
from torch import Tensor, nn

from lilm_lightning import LilmConfig, LilmModule, hardware
from lilm_lightning.cli.main import main
from lilm_lightning.objectives import cross_entropy
from lilm_lightning.optim import Muon, parameter_groups
from lilm_lightning.training.build import build_data, build_module, read_request

LossOf = Callable[[Tensor, Tensor], Tensor]
_ticks: list[float] = []


def _tick(device: torch.device) -> None:
    torch.get_device_module(device).synchronize()
    _ticks.append(time.perf_counter())


class StepClock(Callback):
    def __init__(self, warmup: int) -> None:
        self.warmup = warmup

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step in (self.warmup, trainer.max_steps):
            _tick(trainer.strategy.root_device)


def _flags(options: Namespace) -> list[str]:
    settings = {
        "config": options.config,
        "data.train": "python-stdlib",
        "data.tokenizer": "bytes",
        "data.val_fraction": 0,
        "data.batch_size": options.batch_size,
        "data.micro_batch_size": options.batch_size,
        "trainer.accelerator": options.device,
        "trainer.devices": 1,
        "trainer.precision": options.precision,
        "trainer.max_steps": options.warmup + options.steps,
        "trainer.enable_checkpointing": "false",
    }
    if options.seq_len:
        settings["data.seq_len"] = options.seq_len
    if not options.dropout:
        settings |= {"model.config.attn_dropout_p": 0, "model.config.resid_dropout_p": 0}
    return [f"--{key}={value}" for key, value in settings.items()]


def _fit(options: Namespace) -> None:
    clock = {"class_path": f"{__name__}.StepClock", "init_args": {"warmup": options.warmup}}
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        if main(["fit", *_flags(options), f"--trainer.callbacks+={json.dumps(clock)}"]):
            raise RuntimeError("fit failed")


def _ours(module: LilmModule) -> tuple[nn.Module, LossOf]:
    module.configure_model()

    def loss_of(inputs: Tensor, targets: Tensor) -> Tensor:
        return cross_entropy(module.model, {"inputs": inputs, "targets": targets}) / targets.numel()

    return module.model, loss_of


def build_reference(path: str, config: LilmConfig, compiled: bool) -> tuple[nn.Module, LossOf]:
    spec = importlib.util.spec_from_file_location("lilm_reference", path)
    source = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(source)
    shape = {field.name: getattr(config, field.name) for field in fields(source.LilmConfig)}
    model = source.LilmModel(source.LilmConfig(**shape))

    def loss_of(inputs: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())

    return model, torch.compile(loss_of) if compiled else loss_of


def _transformers(kind: str, config: LilmConfig) -> tuple[nn.Module, LossOf]:
    from transformers import AutoConfig, AutoModelForCausalLM

    shape = {
        "vocab_size": config.vocab_size,
        "hidden_size": config.n_embd,
        "intermediate_size": config.intermediate_size,
        "num_hidden_layers": config.n_layer,
        "num_attention_heads": config.n_head,
        "num_key_value_heads": config.kv_heads,
        "tie_word_embeddings": False,
        "use_cache": False,
    }
    if kind == "lfm2":
        layers = ["conv" if layer == "conv" else "full_attention" for layer in config.layer_kinds]
        shape |= {"layer_types": layers, "conv_L_cache": config.kernel_size}
        shape |= {"block_auto_adjust_ff_dim": False}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **shape))
    return model, lambda x, y: F.cross_entropy(model(x).logits.flatten(0, 1), y.flatten())


def build_nanochat(
    options: Namespace, config: LilmConfig, flops: int
) -> tuple[nn.Module, LossOf, int]:
    """At our width and with full attention, as deep as brings its FLOPs nearest to ours."""
    os.environ["NANOCHAT_DTYPE"] = "bfloat16" if "bf16" in options.precision else "float32"
    sys.path.insert(0, options.nanochat)
    from nanochat.gpt import GPT, GPTConfig

    def build(depth: int) -> Any:
        heads = max(1, config.n_embd // 128)
        shape = options.seq_len, config.vocab_size, depth, heads, heads, config.n_embd, "L"
        with torch.device("meta"):
            return GPT(GPTConfig(*shape))

    models = map(build, range(1, 2 * config.n_layer))
    model = min(models, key=lambda model: abs(model.estimate_flops() - flops))
    model.to_empty(device=options.device).init_weights()
    return model, torch.compile(model, dynamic=False), model.estimate_flops()


def _litgpt(options: Namespace, config: LilmConfig) -> tuple[nn.Module, LossOf]:
    """A Llama of our width and depth, compiled and scored as its pretraining does."""
    sys.path.insert(0, options.litgpt)
    from litgpt import GPT, Config
    from litgpt.utils import chunked_cross_entropy

    llama = {"rotary_percentage": 1.0, "parallel_residual": False, "bias": False}
    llama |= {"norm_class_name": "RMSNorm", "mlp_class_name": "LLaMAMLP"}
    shape = {name: getattr(config, name) for name in ("n_layer", "n_embd", "n_head")}
    shape |= {"n_query_groups": config.kv_heads, "intermediate_size": config.intermediate_size}
    shape |= {"block_size": options.seq_len, "padded_vocab_size": config.vocab_size}
    model = GPT(Config(**llama, **shape))
    compiled = torch.compile(model)
    return model, lambda inputs, targets: chunked_cross_entropy(compiled(inputs), targets)


def _print_profile(step: Callable[[], object]) -> None:
    with torch.profiler.profile() as profile:
        step()
    order = "self_device_time_total" if torch.cuda.is_available() else "self_cpu_time_total"
    print(profile.key_averages().table(sort_by=order, row_limit=15))


def _muon_alone(module: LilmModule, options: Namespace, device: torch.device) -> None:
    module.configure_model()
    model = module.model.to(device)
    optimizer = Muon(parameter_groups(model))
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    # On a CPU one step takes long, and it has nothing to compile.
    _time(optimizer.step, 1, options.steps, device)


def _time(step: Callable[[], object], warmup: int, steps: int, device: torch.device) -> None:
    for count in (warmup, steps):
        for _ in range(count):
            step()
        _tick(device)


def measure(name: str, options: Namespace) -> dict[str, float]:
    """Seconds and FLOPs of one step, its tokens, and the process's peak memory."""
    device = torch.device(options.device)
    if device.type == "cpu":
        hardware.keep_freed_memory()
    request = read_request("fit", _flags(options))
    data = build_data(request)
    module, length = build_module(request, data), data.seq_len
    options.seq_len = length
    config, flops = module.config, module.model.flops_per_token(length)
    with redirect_stdout(sys.stderr):
        if name == "fit":
            _fit(options)
        elif name == "muon-alone":
            _muon_alone(module, options, device)
        else:
            if name == "bare-loop":
                model, loss_of = _ours(module)
            elif name.startswith("reference"):
                model, loss_of = build_reference(options.reference, config, name != "reference")
            elif name == "nanochat":
                model, loss_of, flops = build_nanochat(options, config, flops)
            else:
                is_litgpt = name == "litgpt"
                model, loss_of = (
                    _litgpt(options, config) if is_litgpt else _transformers(name, config)
                )
                weights = sum(m.weight.numel() for m in model.modules() if type(m) is nn.Linear)
                attending = config.n_attn_layers if name == "lfm2" else config.n_layer
                flops = 6 * weights + 12 * attending * config.n_embd * length
            model.to(device).train()
            optimizer = (
                module.make_optimizer(parameter_groups(model))
                if name == "bare-loop"
                else torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
            )
            ids = torch.randint(config.vocab_size, (2, options.batch_size, length), device=device)

            def step() -> None:
                # nanochat casts for itself.
                casts = "bf16" in options.precision and name != "nanochat"
                with torch.autocast(device.type, torch.bfloat16, casts):
                    loss = loss_of(*ids)
                loss.backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()

            _time(step, options.warmup, options.steps, device)
            if options.profile:
                _print_profile(step)
    tokens = options.batch_size * length
    return {
        "seconds": (_ticks[1] - _ticks[0]) / options.steps,
        "tokens": tokens,
        "flops": flops * tokens,
        "peak_gb": hardware.peak_memory_gb(device) or float("nan"),
    }
