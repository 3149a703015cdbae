"""Refusing, before anything is built or tokenized, a run that this machine cannot hold.

The count is the least that any such run needs, so nothing that could fit is refused.
`lightning plan` estimates what it will really take.
"""

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer

from lilm_lightning.config.flat_settings import flatten
from lilm_lightning.data import LilmDataModule
from lilm_lightning.data.tokens.bpe import requested_size
from lilm_lightning.errors import UserError
from lilm_lightning.training.strategies import FSDP2Strategy

_BYTES_OF_A_PROCESS = 2e8
# Of the optimizer's state, for each weight. Another optimizer may keep none.
_STATES = {"AdamW": 2, "Adam": 2, "Muon": 1, "ScaledMuon": 1}


def require_room(
    settings: dict[str, Any], data: LilmDataModule, trainer: Trainer, *, trains: bool
) -> None:
    flat = flatten(settings)
    device, ranks_here = trainer.strategy.root_device, trainer.num_devices
    if ranks_here * _BYTES_OF_A_PROCESS > (host := _host_bytes()):
        raise UserError(
            f"trainer.devices is {ranks_here}, and so many processes cannot fit this machine's "
            f"{host / 1e9:,.1f} GB of memory.\nGive fewer."
        )
    if device.type == "cuda":
        room = float(torch.cuda.get_device_properties(device).total_memory)
    else:
        room = min(host / ranks_here, _process_limit())
    where = f"but a device here has {room / 1e9:,.1f} GB"

    parameters = _parameters(flat)
    state = _STATES.get(str(flat["model.optimizer"]).rpartition(".")[2], 0)
    width = 2 if "16-true" in str(trainer.precision) else 4
    shards = trainer.world_size if isinstance(trainer.strategy, FSDP2Strategy) else 1
    weights = parameters * width / shards
    if (needed := weights * (2 + state if trains else 1)) > room:
        raise UserError(
            f"A model of over {parameters:,} parameters needs at least {needed / 1e9:,.1f} GB, "
            f"{where}.\nMake model.config smaller, or shard it with trainer.strategy fsdp. "
            "`lightning plan` gives its cost on other machines."
        )

    for stage in data.timeline.stages if trains else data.timeline.stages[:1]:
        rows = stage.micro_batches(trainer.world_size)[0] if trains else 1
        tokens = rows * stage.seq_len
        needed = weights + tokens * _bytes_per_token(flat, str(trainer.precision), trains)
        if needed > room:
            fix = f"Lower {stage.key('data.micro_batch_size')}, which changes no result"
            raise UserError(
                f"A micro-batch of {rows:,} x {stage.seq_len:,} tokens needs at least "
                f"{needed / 1e9:,.1f} GB, {where}.\n"
                f"{fix if rows > 1 else 'Lower ' + stage.key('data.seq_len')}. "
                "`lightning plan` estimates the memory."
            )


def _parameters(flat: dict[str, Any]) -> int:
    """Those that every model has, whatever mixes its tokens."""
    width, layers = flat["model.config.n_embd"], flat["model.config.n_layer"]
    vocabulary = flat["model.config.vocab_size"] or requested_size(flat["data.tokenizer"]) or 1
    tables = 1 if flat["model.config.tie_embeddings"] else 2
    kinds = flat["model.config.layer_types"] or ["conv"]
    mixer = width if all(kind in ("conv", "attention") for kind in kinds) else 0
    per_layer = 3 * flat["model.config.intermediate_size"] + mixer
    rows = tables * vocabulary + flat["model.config.bigram_rows"]
    # Heads of a stated width can outweigh all the rest.
    heads = flat["model.config.n_head"] * (flat["model.config.head_width"] or 0)
    if listed := flat["model.config.layer_types"]:
        attends = layers * listed.count("attention") // len(listed)
    else:
        attends = max(layers - flat["model.config.n_conv_layers"], 0)
    return int(width * (rows + layers * per_layer + attends * heads))


def _bytes_per_token(flat: dict[str, Any], precision: str, trains: bool) -> int:
    """What even a compiled layer keeps for the backward pass."""
    width, layers = flat["model.config.n_embd"], flat["model.config.n_layer"]
    layer = 2 * flat["model.config.intermediate_size"] + 3 * width
    if not trains:
        values = layer
    elif flat["model.config.activation_checkpointing"]:
        values = layers * width + layer
    else:
        values = layers * layer
    return int(values * (2 if "16" in precision else 4))


def _host_bytes() -> float:
    if sys.platform == "win32":
        return float("inf")
    sizes = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    with suppress(OSError, ValueError):  # A container's limit, or the word `max`.
        sizes.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(sizes)


def _process_limit() -> float:
    if sys.platform == "win32":
        return float("inf")
    import resource

    limits = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    return min((n for n in limits if n != resource.RLIM_INFINITY), default=float("inf"))
