"""Where transformers keeps each weight of a Llama, Qwen or LFM2, in both directions."""

from collections.abc import Iterable, Iterator

from torch import Tensor

from lilm_lightning.model import LilmConfig

#: By `model_type`, the class that transformers loads.
ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "lfm2": "Lfm2ForCausalLM",
}
#: By field of LilmConfig, its key in the `rope_parameters` of the type `llama3`.
LLAMA3_ROPE_KEYS = {
    "rope_factor": "factor",
    "rope_original_len": "original_max_position_embeddings",
    "rope_low_freq_factor": "low_freq_factor",
    "rope_high_freq_factor": "high_freq_factor",
}

# Each module here, in Llama and Qwen, and in LFM2. All but the last three are of a layer.
_MODULES = (
    ("norm1", "input_layernorm", "operator_norm"),
    ("norm2", "post_attention_layernorm", "ffn_norm"),
    ("mlp.w_gate", "mlp.gate_proj", "feed_forward.w1"),
    ("mlp.w_up", "mlp.up_proj", "feed_forward.w3"),
    ("mlp.w_down", "mlp.down_proj", "feed_forward.w2"),
    ("attn.q_proj", "self_attn.q_proj", "self_attn.q_proj"),
    ("attn.k_proj", "self_attn.k_proj", "self_attn.k_proj"),
    ("attn.v_proj", "self_attn.v_proj", "self_attn.v_proj"),
    ("attn.o_proj", "self_attn.o_proj", "self_attn.out_proj"),
    ("attn.q_norm", "self_attn.q_norm", "self_attn.q_layernorm"),
    ("attn.k_norm", "self_attn.k_norm", "self_attn.k_layernorm"),
    ("in_proj", None, "conv.in_proj"),
    ("conv1d.conv", None, "conv.conv"),
    ("conv_proj", None, "conv.out_proj"),
    ("embed_tokens", "model.embed_tokens", "model.embed_tokens"),
    ("final_norm", "model.norm", "model.embedding_norm"),
    ("lm_head", "lm_head", "lm_head"),
)
_ROTATED = ("q_proj", "k_proj", "q_norm", "k_norm")


def transformers_name(name: str, model_type: str) -> str:
    """Translate a key of a LilmModel. One that the architecture lacks is a KeyError."""
    module, _, leaf = name.rpartition(".")
    prefix = ""
    if module.startswith("layers."):
        _, index, module = module.split(".", 2)
        prefix = f"model.layers.{index}."
    for ours, llama, lfm2 in _MODULES:
        if ours == module and (theirs := lfm2 if model_type == "lfm2" else llama):
            return f"{prefix}{theirs}.{leaf}"
    raise KeyError(name)


def to_transformers(
    weights: Iterable[tuple[str, Tensor]], config: LilmConfig, model_type: str
) -> Iterator[tuple[str, Tensor]]:
    """Translate the items of a LilmModel's state_dict for transformers, one at a time."""
    for name, weight in weights:
        yield transformers_name(name, model_type), paired_in_halves(name, weight, config)


def paired_in_halves(name: str, weight: Tensor, config: LilmConfig) -> Tensor:
    """Reorder LilmModel's weight of this name for a RoPE that pairs the two halves of each head."""
    return _reordered(name, weight, config, (-1, 2))


def from_transformers(name: str, weight: Tensor, config: LilmConfig) -> Tensor:
    """Reorder a weight of transformers into the one that LilmModel calls `name`."""
    return _reordered(name, weight, config, (2, -1))


def _reordered(name: str, weight: Tensor, config: LilmConfig, grid: tuple[int, int]) -> Tensor:
    """Transpose each head's channels. RoPE pairs neighbours here, and halves in transformers."""
    if not name.rpartition(".")[0].endswith(_ROTATED):
        return weight
    heads: Tensor = weight.unflatten(0, (-1, config.head_dim)).unflatten(1, grid)
    return heads.transpose(1, 2).reshape(weight.shape).contiguous()
