"""Refusing a command that this machine cannot hold, before any text is tokenized.

Each count is the least that any such run needs, so nothing that could fit is refused.
`lightning plan` estimates what a run will really take.
"""

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import ModelParallelStrategy

from lilm_lightning import hardware
from lilm_lightning.config.parser import blame
from lilm_lightning.data import LilmDataModule
from lilm_lightning.data.tokens.tokenizer import requested_size
from lilm_lightning.errors import UserError
from lilm_lightning.model import LilmConfig, LilmModel
from lilm_lightning.start.request import SCORING, Request

_BYTES_OF_A_PROCESS = 2e8
# The values that an optimizer keeps for each weight. One that is not listed may keep none.
_OPTIMIZER_STATES = {"AdamW": 2, "Adam": 2, "Muon": 1, "ScaledMuon": 1}


def require_memory(request: Request, data: LilmDataModule, trainer: Trainer) -> None:
    """Refuse too many processes, too large a model or too large a micro-batch."""
    settings, trains = request.settings, request.command not in SCORING
    device, ranks_here = trainer.strategy.root_device, trainer.num_devices
    if ranks_here * _BYTES_OF_A_PROCESS > (host := hardware.host_memory()):
        raise UserError(
            f"trainer.devices is {ranks_here}, and so many processes cannot fit this machine's "
            f"{host / 1e9:,.1f} GB of memory.\nGive fewer."
        )
    if device.type == "cuda":
        room = float(torch.cuda.get_device_properties(device).total_memory)
    else:
        room = min(host / ranks_here, hardware.process_memory_limit())
    where = f"but a device here has {room / 1e9:,.1f} GB"

    # Without the tokenizer, which may take a download or a training.
    given = dict(settings.model.config)
    given["vocab_size"] = given["vocab_size"] or requested_size(settings.data["tokenizer"]) or 1
    with blame("model.config"), torch.device("meta"):
        config = LilmConfig(**given)
        model = LilmModel(config)
    if trains:
        with blame("model"):
            model.tune(settings.model.train_only, settings.model.lora)
    parameters = model.count_parameters()
    trained = model.count_trained()
    state = _OPTIMIZER_STATES.get(settings.model.optimizer["class_path"].rpartition(".")[2], 0)
    width = 2 if "16-true" in str(trainer.precision) else 4
    shards = trainer.world_size if isinstance(trainer.strategy, ModelParallelStrategy) else 1
    weights = parameters * width / shards
    updates = trained * (1 + state) * width / shards if trains else 0
    if (needed := weights + updates) > room:
        raise UserError(
            f"A model of at least {parameters:,} parameters needs {needed / 1e9:,.1f} GB or more, "
            f"{where}.\nMake model.config smaller, or shard it over more GPUs with "
            "trainer.strategy fsdp. `lightning plan` gives its cost on other machines."
        )

    for stage in data.timeline.stages if trains else data.timeline.stages[:1]:
        rows = stage.micro_batches(trainer.world_size)[0] if trains else 1
        tokens = rows * stage.seq_len
        needed = weights + tokens * _least_bytes_per_token(model, str(trainer.precision), trains)
        if needed > room:
            fix = f"Lower {stage.key('data.micro_batch_size')}, which changes no result"
            raise UserError(
                f"A micro-batch of {rows:,} x {stage.seq_len:,} tokens needs at least "
                f"{needed / 1e9:,.1f} GB, {where}.\n"
                f"{fix if rows > 1 else 'Lower ' + stage.key('data.seq_len')}. "
                "`lightning plan` estimates the memory."
            )


def _least_bytes_per_token(model: LilmModel, precision: str, trains: bool) -> int:
    """Count what even a compiled layer keeps for the backward pass."""
    config = model.config
    depth = config.n_layer - model.frozen_depth
    layer = 3 * config.n_embd
    if config.feed_forward == "swiglu":
        layer += 2 * config.intermediate_size
    if not trains:
        values = layer
    elif config.activation_checkpointing:
        values = depth * config.n_embd + layer
    else:
        values = max(depth, 1) * layer
    return values * (2 if "16" in precision else 4)
