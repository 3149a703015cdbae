"""The `trainer` section: the arguments of Lightning's Trainer, with our defaults and roles.

They are declared here because Lightning takes seconds to import, and the help, `compare` and a
mistyped key need only this much. The parser checks values against the Trainer's own signature,
and a test holds this file to that signature.
"""

from dataclasses import dataclass
from typing import Annotated

STRATEGIES = ("auto", "ddp", "fsdp", "fsdp_hybrid")
ACCELERATORS = ("auto", "cpu", "cuda", "gpu", "mps")

#: The keys that must stay at their defaults, each with the advice.
REFUSED_KEYS = {
    "accumulate_grad_batches": "Set data.batch_size and data.micro_batch_size.",
    "val_check_interval": "Set validate_every, in optimizer steps.",
    "check_val_every_n_epoch": "Set validate_every, in optimizer steps.",
    "limit_train_batches": "Set trainer.max_steps, or a source's max_tokens.",
    "overfit_batches": "Give a source a small max_tokens.",
    "min_epochs": "Set trainer.min_steps.",
    "reload_dataloaders_every_n_epochs": "Each epoch has a new order already.",
    "use_distributed_sampler": "Each rank takes its own share already.",
    "barebones": "Set trainer.logger, enable_checkpointing and enable_progress_bar.",
    "limit_predict_batches": "It has no effect, as nothing runs Trainer.predict.",
    "sync_batchnorm": "The model has no batch norm.",
    "enable_autolog_hparams": "A run always records its settings.",
    "model_registry": "Use `lightning export --register NAME`.",
}

#: Stands for a type that only the parser needs to know, such as a Callback.
_Other = object


@dataclass
class TrainerSettings:
    """The marks say what a setting affects, and how large it may be. See config/settings.py."""

    accelerator: Annotated[str | _Other, "placement", "local", "scoring"] = "auto"
    strategy: Annotated[str | _Other, "placement", "local", "scoring"] = "auto"
    devices: Annotated[str | _Other, "placement", "local", "scoring", ("limit", 2**10)] = "auto"
    num_nodes: Annotated[int, "placement", "local", "scoring", ("limit", 2**16)] = 1
    precision: Annotated[_Other | None, "condition", "scoring"] = None
    logger: Annotated[_Other | None, "label", "local", "scoring"] = None
    callbacks: Annotated[_Other | None, "condition", "local"] = None
    fast_dev_run: Annotated[int | bool, "record", "local"] = False
    max_epochs: Annotated[int | None, "piecewise", ("limit", 10**9)] = None
    min_epochs: Annotated[int | None, "record", "local"] = None
    max_steps: Annotated[int, "piecewise", ("limit", 10**12)] = -1
    min_steps: Annotated[int | None, "piecewise"] = None
    max_time: Annotated[str | _Other | None, "piecewise"] = None
    limit_train_batches: Annotated[int | float | None, "record", "local"] = None
    limit_val_batches: Annotated[int | float | None, "piecewise"] = None
    limit_test_batches: Annotated[int | float | None, "record", "local"] = None
    limit_predict_batches: Annotated[int | float | None, "record", "local"] = None
    overfit_batches: Annotated[int | float, "record", "local"] = 0.0
    val_check_interval: Annotated[str | _Other | None, "record", "local"] = None
    check_val_every_n_epoch: Annotated[int | None, "record", "local"] = 1
    num_sanity_val_steps: Annotated[int | None, "record"] = 0
    log_every_n_steps: Annotated[int | None, "record"] = 10
    enable_checkpointing: Annotated[bool | None, "record"] = None
    enable_progress_bar: Annotated[bool | None, "record"] = None
    enable_model_summary: Annotated[bool | None, "record", "local"] = False
    accumulate_grad_batches: Annotated[int, "record", "local"] = 1
    gradient_clip_val: int | float | None = 1.0
    gradient_clip_algorithm: str | None = None
    deterministic: Annotated[_Other | None, "record"] = None
    benchmark: Annotated[bool | None, "record", "local"] = None
    # Tensors made in inference mode break FSDP's gathering.
    inference_mode: Annotated[bool, "record", "local"] = False
    use_distributed_sampler: Annotated[bool, "record", "local"] = True
    profiler: Annotated[str | _Other | None, "record", "local"] = None
    detect_anomaly: Annotated[bool, "record", "local"] = False
    barebones: Annotated[bool, "record", "local"] = False
    plugins: Annotated[_Other | None, "record", "local"] = None
    sync_batchnorm: Annotated[bool, "record", "local"] = False
    reload_dataloaders_every_n_epochs: Annotated[int, "record", "local"] = 0
    default_root_dir: Annotated[str | _Other | None, "label", "local", "scoring"] = "runs"
    enable_autolog_hparams: Annotated[bool, "record", "local"] = True
    model_registry: Annotated[str | None, "record", "local"] = None
