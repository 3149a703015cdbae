"""A model's config.json and weights for a class that transformers ships."""

import math
from typing import Any

import torch
from torch import Tensor

from lilm_lightning.checkpoints.hub.layout import (
    ARCHITECTURES,
    LLAMA3_ROPE_KEYS,
    paired_in_halves,
    to_transformers,
    transformers_name,
)
from lilm_lightning.checkpoints.stock.architecture import Architecture, Inexact
from lilm_lightning.checkpoints.stock.blueprint import CONV_BIAS, Blueprint, Tensors, padded
from lilm_lightning.checkpoints.stock.gguf_vocabulary import is_like_qwen
from lilm_lightning.checkpoints.stock.mamba import Mamba
from lilm_lightning.data import Tokenizer
from lilm_lightning.model import LilmConfig

# So large that the gate is linear, and that what a fine-tune adds to it is lost in it.
_GATE = 2.0**10


def require_same_splitting(architecture: Architecture, tokenizer: Tokenizer) -> None:
    """Refuse a tokenizer that AutoTokenizer would not load as its files describe it."""
    if architecture == "qwen2" and not is_like_qwen(tokenizer):
        why = "transformers splits the text of any Qwen2, which qkv_bias needs, as Qwen's does"
        raise Inexact("transformers", "data.tokenizer", why)


def stock_config(blueprint: Blueprint) -> dict[str, Any]:
    config, kind = blueprint.config, blueprint.architecture
    shared = {
        "vocab_size": config.vocab_size,
        "hidden_size": config.n_embd,
        "intermediate_size": config.intermediate_size,
        "num_hidden_layers": config.n_layer,
        "num_attention_heads": config.n_head,
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.head_dim,
        "rope_parameters": _rope_parameters(config),
        "tie_word_embeddings": config.tie_embeddings,
        "norm_eps" if kind == "lfm2" else "rms_norm_eps": float(config.norm_eps),
    }
    if kind == "granite":
        return _granite_config(config) | shared
    named = {"model_type": kind, "architectures": [ARCHITECTURES[kind]], **shared}
    if kind != "lfm2":
        return named | {"hidden_act": "silu"}
    return named | {
        "layer_types": _layer_types(config, conv="conv"),
        "conv_L_cache": config.kernel_size,
        "conv_bias": config.conv_bias,
        "block_auto_adjust_ff_dim": False,
        # The names under which vLLM looks for the width.
        "conv_dim": config.n_embd,
        "block_dim": config.n_embd,
    }


def stock_weights(blueprint: Blueprint) -> Tensors:
    config, kind = blueprint.config, blueprint.architecture
    if kind == "granite":
        yield from to_transformers(blueprint.outside_layers().items(), config, "llama")
        for index in range(config.n_layer):
            layer = _granite_layer(blueprint.layer(index), config)
            yield from ((f"model.layers.{index}.{name}", weight) for name, weight in layer)
        return
    yield from to_transformers(blueprint.weights.items(), config, kind)
    # LFM2 has one switch for the biases of the conv and of the projections around it.
    for layer_name in (k.removesuffix(CONV_BIAS) for k in blueprint.weights if CONV_BIAS in k):
        for part, rows in (("in_proj", 3 * config.n_embd), ("conv_proj", config.n_embd)):
            yield transformers_name(f"{layer_name}{part}.bias", kind), torch.zeros(rows)


def _rope_parameters(config: LilmConfig) -> dict[str, Any]:
    plain = {"rope_type": "default", "rope_theta": float(config.rope_theta)}
    if config.rope_factor == 1:
        return plain
    scaling = {theirs: getattr(config, ours) for ours, theirs in LLAMA3_ROPE_KEYS.items()}
    return plain | {"rope_type": "llama3", **scaling}


def _layer_types(config: LilmConfig, conv: str) -> list[str]:
    return [conv if kind == "conv" else "full_attention" for kind in config.layer_kinds]


def _mamba(config: LilmConfig) -> Mamba:
    inner = 2 * config.n_embd
    # The ballast is the largest power of two that float16 holds, unless the weights need more.
    return Mamba(config.n_embd, 16, inner // math.gcd(inner, 64), least_ballast=2.0**15)


def _granite_config(config: LilmConfig) -> dict[str, Any]:
    mamba = _mamba(config)
    return {
        "model_type": "granitemoehybrid",
        "architectures": ["GraniteMoeHybridForCausalLM"],
        "layer_types": _layer_types(config, conv="linear_attention"),
        "hidden_act": "silu",
        "position_embedding_type": "rope",
        "attention_multiplier": config.head_dim**-0.5,
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "shared_intermediate_size": config.intermediate_size,
        "mamba_expand": mamba.inner // mamba.width,
        "mamba_n_heads": mamba.heads,
        "mamba_d_head": mamba.inner // mamba.heads,
        "mamba_d_state": mamba.state,
        "mamba_d_conv": config.kernel_size,
        "mamba_chunk_size": 32,
        "mamba_proj_bias": True,
    }


def _granite_layer(layer: dict[str, Tensor], config: LilmConfig) -> Tensors:
    if "conv_proj.weight" in layer:
        mamba = _mamba(config)
        mixer = mamba.weights(layer)
        gate = torch.full((mamba.inner,), _GATE)
        mixer |= {
            "in_proj.bias": padded(gate, len(mixer["in_proj.weight"])),
            "conv1d.weight": mixer["conv1d.weight"][:, None],
            "A_log": torch.zeros(mamba.heads),
            "out_proj.bias": torch.zeros(mamba.width),
        }
        yield from ((f"mamba.{name}", weight) for name, weight in mixer.items())
    halves = layer.pop("mlp.w_gate.weight"), layer.pop("mlp.w_up.weight")
    yield "shared_mlp.input_linear.weight", torch.cat(halves)
    yield "shared_mlp.output_linear.weight", layer.pop("mlp.w_down.weight")
    for name, weight in layer.items():
        if not name.startswith("conv"):
            theirs = transformers_name(f"layers.0.{name}", "llama").removeprefix("model.layers.0.")
            yield theirs, paired_in_halves(name, weight, config)
