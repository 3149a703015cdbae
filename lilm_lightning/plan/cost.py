"""What an experiment will cost, worked out without its devices and without allocating it."""

import json
from collections import Counter
from dataclasses import dataclass

import torch

from lilm_lightning.config.checking import check_trainer_for_elsewhere, stated_devices
from lilm_lightning.config.lightning_cli import Experiment
from lilm_lightning.config.trainer_settings import device_type
from lilm_lightning.data.tokens.bpe import requested_size
from lilm_lightning.data.tokens.tokenizer import ByteTokenizer
from lilm_lightning.errors import UserError
from lilm_lightning.model import LilmModel
from lilm_lightning.plan import epochs
from lilm_lightning.plan.activations import weight_bytes
from lilm_lightning.plan.memory import Layout, memory_by_part, state_values
from lilm_lightning.training import hardware
from lilm_lightning.training.step_counting import planned_steps

_USUAL_GPU = "H100"


@dataclass(frozen=True)
class Speed:
    """What the time is worked out from."""

    device: str
    peak_flops: float
    mfu: float


@dataclass
class Cost:
    name: str
    layout: Layout
    parameters: dict[str, int]
    steps: int
    batch_size: int
    seq_len: int
    micro_batch_size: int
    accumulation: int
    tokens: int
    tokens_per_parameter: float
    flops_per_token: int
    flops: int
    epochs: dict[str, float | None]
    #: Whether `epochs` comes from the prepared data, or only from each source's max_tokens.
    epochs_are_exact: bool
    checkpoint_bytes: int
    checkpoints_kept: int
    memory_bytes: dict[str, int]
    speed: Speed
    seconds: float


def estimate(
    experiment: Experiment, *, gpu: str | None, tflops: float | None, mfu: float, prepare: bool
) -> Cost:
    config, data = experiment.config, experiment.datamodule
    check_trainer_for_elsewhere(experiment)
    layout = _layout(experiment, wants_gpu=gpu is not None)
    accumulation = data.accumulation(layout.world_size)
    sources = experiment.settings()["data"]
    counts_epochs = (config.trainer.max_epochs or 0) > 0
    opens_data = prepare or epochs.is_quick_to_prepare(sources)
    if counts_epochs and not opens_data:
        raise UserError("trainer.max_epochs needs the size of the data.\nAdd --prepare.")
    if not opens_data and not experiment.checkpoint:
        _spare_the_tokenizer(experiment)
    module = experiment.build_module()
    if opens_data:
        data.prepare("fit")
    steps = planned_steps(config.trainer.max_steps, config.trainer.max_epochs, data)
    tokens = steps * data.batch_size * data.seq_len
    parameters = parameters_by_part(module.model)
    per_token = hardware.flops_per_token(module.model, data.seq_len)
    rows = -(-data.batch_size // (layout.world_size * accumulation))
    saved = weight_bytes(layout.precision) * (parameters["total"] + state_values(module))
    saves = -(-steps // config.checkpoint_every)
    speed = _speed(layout, gpu, tflops, mfu)
    return Cost(
        name=config.name,
        layout=layout,
        parameters=parameters,
        steps=steps,
        batch_size=data.batch_size,
        seq_len=data.seq_len,
        micro_batch_size=rows,
        accumulation=accumulation,
        tokens=tokens,
        tokens_per_parameter=tokens / parameters["total"],
        flops_per_token=per_token,
        flops=per_token * tokens,
        epochs=dict(
            data.epochs_per_source(steps)
            if opens_data
            else epochs.epochs_from_caps(sources, tokens)
        ),
        epochs_are_exact=opens_data,
        checkpoint_bytes=saved + len(json.dumps(data.tokenizer.state(), default=str)),
        checkpoints_kept=0
        if config.trainer.enable_checkpointing is False
        else min(saves, config.keep_checkpoints + 1),
        memory_bytes=_with_total(
            memory_by_part(module, layout, (rows, data.seq_len), accumulation)
        ),
        speed=speed,
        seconds=per_token * tokens / (speed.peak_flops * mfu * layout.world_size),
    )


def parameters_by_part(model: LilmModel) -> dict[str, int]:
    outer = {"embed_tokens": "embedding", "lm_head": "head", "final_norm": "norms"}
    inner = {"mlp": "feed-forward", "norm1": "norms", "norm2": "norms"}
    parts = Counter[str]()
    for name, parameter in model.named_parameters():
        top, index, *rest = name.split(".")
        part = outer.get(top) or inner.get(rest[0]) or model.config.layer_kinds[int(index)]
        parts[part] += parameter.numel()
    return _with_total(dict(parts.most_common()))


def _with_total(parts: dict[str, int]) -> dict[str, int]:
    return parts | {"total": sum(parts.values())}


def _spare_the_tokenizer(experiment: Experiment) -> None:
    """Only its size matters here. Where that is stated, it is neither fetched nor trained."""
    model, name = experiment.config.model, experiment.config.data.tokenizer
    model.config.vocab_size = model.config.vocab_size or requested_size(name)
    if model.config.vocab_size and not model.init_from:
        experiment.datamodule.use_tokenizer(ByteTokenizer())


def _layout(experiment: Experiment, *, wants_gpu: bool) -> Layout:
    trainer = experiment.config.trainer
    if wants_gpu and trainer.accelerator == "cpu":
        raise UserError("--gpu contradicts trainer.accelerator: cpu.\nDrop one.")
    kind = "cuda" if wants_gpu or trainer.accelerator == "gpu" else device_type(trainer.accelerator)
    is_here = kind != "cuda" or (torch.cuda.is_available() and not wants_gpu)
    devices = stated_devices(trainer.devices)
    if devices is None and kind == "cuda" and is_here:
        devices = torch.cuda.device_count()
    if devices is None and (trainer.num_nodes > 1 or trainer.strategy != "auto"):
        raise UserError(
            f"trainer.devices is {trainer.devices}, which depends on the machine.\n"
            "Give the devices of one node, as in --trainer.devices 8."
        )
    strategy = trainer.strategy
    if not isinstance(strategy, str):
        is_hybrid = strategy.get("init_args.hybrid")
        is_sharded = "FSDP" in strategy.class_path
        strategy = ("fsdp_hybrid" if is_hybrid else "fsdp") if is_sharded else "ddp"
    if strategy == "auto":
        strategy = "ddp" if (devices or 1) * trainer.num_nodes > 1 else "single"
    precision = trainer.precision or (hardware.default_precision(kind) if is_here else "bf16-mixed")
    aliases = {"32": "32-true", "16": "16-mixed", "bf16": "bf16-mixed"}
    precision = aliases.get(str(precision), str(precision))
    return Layout(kind, strategy, devices or 1, trainer.num_nodes, precision)


def _speed(layout: Layout, gpu: str | None, tflops: float | None, mfu: float) -> Speed:
    if tflops:
        return Speed(gpu or "device", tflops * 1e12, mfu)
    if layout.accelerator == "cuda" and "16" not in layout.precision:
        raise UserError(f"No peak rate is known for {layout.precision}.\nGive it with --tflops.")
    if gpu and (peak := hardware.peak_flops(gpu.upper().replace("PCIE", "PCIe"), "16")):
        return Speed(gpu, peak, mfu)
    if gpu:
        raise UserError(f"The peak rate of the GPU {gpu} is not known.\nGive it with --tflops.")
    has_gpu = layout.accelerator == "cuda" and torch.cuda.is_available()
    name = hardware.device_name(torch.device("cuda")) if has_gpu else ""
    name = name if hardware.peak_flops(name, "16") else _USUAL_GPU
    return Speed(name, hardware.peak_flops(name, "16") or 0, mfu)
