"""The LilmConfig that computes what transformers computes from a config.json, if there is one."""

import json
from collections.abc import Iterator
from typing import Any

from lilm_lightning.checkpoints.hub.layout import ARCHITECTURES, LLAMA3_ROPE_KEYS
from lilm_lightning.config.settings import limit
from lilm_lightning.model import LilmConfig

# What transformers takes for a key that the file leaves out.
_QWEN_DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "qwen2": _QWEN_DEFAULTS,
    "qwen3": _QWEN_DEFAULTS | {"head_dim": 128},
    "lfm2": {
        "max_position_embeddings": 128_000,
        "num_key_value_heads": 8,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
        "conv_L_cache": 3,
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1.0,
        "block_multiple_of": 256,
    },
}


def lilm_config(published: dict[str, Any]) -> LilmConfig:
    """Translate a config.json into a LilmConfig without dropout, or say why not in a ValueError."""
    if (kind := published.get("model_type")) not in ARCHITECTURES:
        raise ValueError(f"its model_type is {kind!r}")
    given = _DEFAULTS[kind] | published
    try:
        if options := list(_unsupported(given)):
            raise ValueError(f"it has {', and '.join(options)}")
        width, heads, rope = given["hidden_size"], given["num_attention_heads"], _rope(given)
        shape = {
            "vocab_size": given["vocab_size"],
            "n_layer": given["num_hidden_layers"],
            "n_embd": width,
            "n_head": heads,
            "kv_heads": given.get("num_key_value_heads") or heads,
            "head_width": given.get("head_dim") or width // heads,
            "max_seq_len": given["max_position_embeddings"],
            "rope_theta": float(rope["rope_theta"]),
            "qk_norm": kind in ("qwen3", "lfm2"),
            "qkv_bias": kind == "qwen2",
            "tie_embeddings": bool(given.get("tie_word_embeddings")),
            "n_conv_layers": 0,
        }
        if shape["head_width"] * heads == width:
            shape["head_width"] = None
        if rope["rope_type"] == "llama3":
            shape |= {ours: rope[theirs] for ours, theirs in LLAMA3_ROPE_KEYS.items()}
        if kind == "lfm2":
            shape |= _lfm2(given)
        else:
            shape["intermediate_size"] = given["intermediate_size"]
            shape["norm_eps"] = float(given.get("rms_norm_eps", 1e-6))
        return LilmConfig(**shape, attn_dropout_p=0.0, resid_dropout_p=0.0)
    except (KeyError, TypeError, AttributeError, ArithmeticError) as error:
        raise ValueError(f"its config.json is faulty ({error!r})") from error


def _unsupported(given: dict[str, Any]) -> Iterator[str]:
    """Name each option that lilm would compute differently."""

    def shown(key: str, value: Any) -> str:
        return f"{key}: {json.dumps(value)[:80]}"

    kind, rope = given["model_type"], _rope(given)
    if (most := limit("model.config.n_layer")) and given["num_hidden_layers"] > most:
        yield f"more than {most:,} layers"
    # Early checkpoints spell it LLaMA or LFM2.
    classes = given.get("architectures")
    if classes and ARCHITECTURES[kind].lower() not in map(str.lower, classes):
        yield shown("architectures", classes)
    if (given.get("auto_map") or {}).keys() & {"AutoConfig", "AutoModelForCausalLM"}:
        yield "code of its own (auto_map), which is never run"
    if quantisation := given.get("quantization_config") or given.get("quantization"):
        yield f"quantised weights (quantization_config: {quantisation.get('quant_method', 'set')})"
    if (scaling := rope["rope_type"]) not in ("default", "llama3"):
        yield f"RoPE scaling ({shown('rope_type', scaling)})"
    part = rope.get("partial_rotary_factor", given.get("partial_rotary_factor"))
    if part not in (None, 1):
        yield shown("partial_rotary_factor", part)
    if any(isinstance(value, dict) for value in rope.values()):
        yield "rope_parameters for each kind of layer"
    if given.get("is_causal") is False:
        yield shown("is_causal", False)
    for key in ("attention_bias", "mlp_bias", "conv_bias", "per_layer_config"):
        if given.get(key):
            yield shown(key, given[key])
    if (activation := given.get("hidden_act", "silu")) not in ("silu", "swish"):
        yield shown("hidden_act", activation)
    kinds = set(given.get("layer_types") or ())
    is_sliding = given.get("use_sliding_window") and given.get("sliding_window")
    if is_sliding and not kinds and given.get("max_window_layers", 0) < given["num_hidden_layers"]:
        yield f"a sliding window ({shown('use_sliding_window', True)})"
    if others := kinds - {"full_attention", *(["conv"] if kind == "lfm2" else [])}:
        yield shown("layer_types", sorted(others))


def _rope(given: dict[str, Any]) -> dict[str, Any]:
    """Gather RoPE's settings, which transformers 5 keeps in another place than earlier versions."""
    inner = given.get("rope_scaling") or given.get("rope_parameters") or {}
    rope = {"rope_theta": given.get("rope_theta", 10_000.0), **inner}
    rope.setdefault("rope_type", inner.get("type", "default"))
    # For this key alone, transformers puts the outer value first.
    key = "original_max_position_embeddings"
    return rope | {key: given.get(key, inner.get(key, given["max_position_embeddings"]))}


def _lfm2(given: dict[str, Any]) -> dict[str, Any]:
    layers = range(given["num_hidden_layers"])
    attends = given.get("full_attn_idxs")
    kinds = given.get("layer_types") or [
        "full_attention" if attends is None or index in attends else "conv" for index in layers
    ]
    if len(kinds) != len(layers):
        raise ValueError(f"layer_types has {len(kinds)} entries for {len(layers)} layers")
    hidden = given.get("block_ff_dim") or given["intermediate_size"]
    if given["block_auto_adjust_ff_dim"]:
        hidden = int(2 * hidden / 3)
        if (factor := given["block_ffn_dim_multiplier"]) is not None:
            unit = given["block_multiple_of"]
            hidden = -(-int(factor * hidden) // unit) * unit
    return {
        "layer_types": ["conv" if kind == "conv" else "attention" for kind in kinds],
        "intermediate_size": hidden,
        "kernel_size": given["conv_L_cache"],
        "conv_gating": True,
        "conv_bias": False,
        "norm_eps": float(given.get("norm_eps", 1e-5)),
        "tie_embeddings": bool(given.get("tie_embedding", given["tie_word_embeddings"])),
    }
