"""Building layers, and the values that a model starts from."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from .config import LilmConfig
from .layers import (
    INIT_STD,
    Block,
    BranchOutput,
    RMSNorm,
    Terms,
    layer_class,
    split_terms,
    users_prefix,
)
from .lookups import Lookups
from .user_layers import build_on_cpu


def build_layer(config: LilmConfig, index: int) -> Block:
    """A layer with its parameters on the meta device, where initialising them costs nothing.

    A user's class keeps its buffers. Their seed is the layer's index alone, since checkpoints
    leave some out, and those must be the same wherever the model is loaded.
    """
    if users_prefix(config, index) is None:
        with torch.device("meta"):
            return layer_class(config.layer_kinds[index])(config)
    layer, _ = build_on_cpu(config, index, seed=index)
    for module in layer.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(parameter.to("meta"), parameter.requires_grad))
    layer.register_forward_hook(_with_every_weight)
    return layer


def _with_every_weight(
    layer: nn.Module, inputs: object, output: Tensor | tuple[Tensor, Terms]
) -> Tensor | tuple[Tensor, Terms]:
    """Add 0, so that a weight which a batch leaves unused gets a gradient of zeros.

    DDP and FSDP need every rank to have the same gradients, whatever it was given to read.
    """
    if not (layer.training and torch.is_grad_enabled()):
        return output
    out, terms = split_terms(output)
    zeros = [weight.flatten()[:0].sum() for weight in layer.parameters() if weight.requires_grad]
    out = out + sum(zero.to(out.dtype) for zero in zeros)
    return (out, terms) if terms else out


def initial_state(
    model: nn.Module, config: LilmConfig, generator: torch.Generator | None
) -> Iterator[tuple[str, Tensor]]:
    """The first state_dict. Of a user's class, only untouched Linear weights are drawn here."""
    users = {
        index: f"layers.{index}.{prefix}"
        for index in range(config.n_layer)
        if (prefix := users_prefix(config, index)) is not None
    }
    unset = {f"layers.{i}.{name}" for i in users for name in build_on_cpu(config, i, seed=i)[1]}
    drawn = set()
    for name, parameter in model.named_parameters():
        path, _, leaf = name.rpartition(".")
        owner = model.get_submodule(path)
        if name.startswith(tuple(users.values())) and name not in unset:
            continue
        weight = torch.zeros(parameter.shape, device="cpu", dtype=torch.float32)
        if isinstance(owner, RMSNorm):
            weight.fill_(1)
        elif isinstance(owner, Lookups) and leaf == "gains":
            weight.copy_(owner.first_gains())
        elif leaf != "bias" and (std := _deviation(path, owner, weight, config)):
            weight.normal_(0, std, generator=generator)
        drawn.add(name)
        yield name, weight
    for index in users:
        seed = int(torch.randint(2**31, (), generator=generator, device="cpu"))
        layer, _ = build_on_cpu(config, index, seed)
        saved = layer.state_dict()
        for name, value in (*layer.named_parameters(), *layer.named_buffers()):
            if name in saved and f"layers.{index}.{name}" not in drawn:
                yield f"layers.{index}.{name}", value.detach()


def _deviation(path: str, owner: nn.Module, weight: Tensor, config: LilmConfig) -> float:
    if path.startswith("lookups"):
        return 0  # So that a bigram that training never meets adds nothing.
    if config.init == "fixed":
        # Two branches a layer add to the residual stream; this keeps its variance level.
        return INIT_STD / math.sqrt(2 * config.n_layer if isinstance(owner, BranchOutput) else 1)
    if isinstance(owner, BranchOutput) or path == "lm_head":
        return 0
    # Every activation starts at a variance of 1, whatever the width.
    return 1 if isinstance(owner, nn.Embedding) else 1 / math.sqrt(weight[0].numel())
