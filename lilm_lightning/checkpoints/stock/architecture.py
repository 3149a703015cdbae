"""Which of the runtimes' own architectures computes exactly what a config does."""

from dataclasses import asdict
from typing import Literal

from lilm_lightning.config.settings import has_role
from lilm_lightning.errors import UserError
from lilm_lightning.model import LilmConfig

Format = Literal["transformers", "gguf"]
Architecture = Literal["llama", "qwen2", "qwen3", "lfm2", "granite", "qwen35"]

TITLES: dict[Architecture, str] = {
    "llama": "Llama",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "lfm2": "LFM2",
    "granite": "Granite's hybrid",
    "qwen35": "Qwen3.5",
}

#: The widths of convolution that llama.cpp's CUDA back end has. It aborts on any other.
CUDA_KERNEL_SIZES = (3, 4, 5, 9, 15)
# The marker channel is paid for out of n_embd * norm_eps, and Q8_0 cannot hold a smaller one.
_LEAST_EPS_BUDGET = 2.0**-32


class Inexact(UserError):
    """The format has no way to say what the model or its tokenizer does."""

    def __init__(self, format: Format, obstacle: str, why: str) -> None:
        self.obstacle, self.why = obstacle, why
        super().__init__(
            f"--format {format} cannot be exact with {obstacle}: {why}.\n"
            "--format lilm takes any model. `lightning plan` tells the formats before training."
        )


def choose_architecture(config: LilmConfig, format: Format) -> Architecture:
    """Give the plainest architecture that is exact, or raise Inexact with the obstacle."""

    def refusal(option: str, why: str) -> Inexact:
        return Inexact(format, f"model.config.{option}", why)

    if config.has_user_feed_forward:
        kind = config.feed_forward_kind
        raise refusal("feed_forward", f"no stock architecture has the feed-forward {kind!r}")
    defaults = asdict(LilmConfig())
    for name, value in asdict(config).items():
        if not has_role(f"model.config.{name}", "stock") and value != defaults.get(name):
            raise refusal(name, f"it is {value}, which no stock architecture has")
    if others := sorted(set(config.layer_kinds) - {"conv", "attention"}):
        raise refusal("layer_types", f"no stock architecture has the mixer {others[0]!r}")

    is_llama = not (config.n_conv_layers or config.qk_norm or config.qkv_bias)
    if format == "gguf" and config.rope_factor != 1 and not is_llama:
        raise refusal("rope_factor", "it needs Llama, with no conv layers, qk_norm or qkv_bias")
    if config.qkv_bias:
        if config.n_conv_layers or config.qk_norm:
            raise refusal("qkv_bias", "Qwen2, which has it, has no conv layers and no qk_norm")
        if format == "gguf" and config.attention_width != config.n_embd:
            raise refusal("head_width", "llama.cpp's Qwen2 needs it to be n_embd / n_head")
        return "qwen2"
    has_attention = config.n_attn_layers > 0
    if not config.n_conv_layers:
        if format == "transformers" and not config.qk_norm and config.n_embd % config.n_head:
            raise refusal("n_head", "transformers' Llama needs it to divide n_embd")
        return "qwen3" if config.qk_norm else "llama"
    if config.conv_gating:
        if has_attention and not config.qk_norm:
            raise refusal("conv_gating", "LFM2, which has the gated conv, needs qk_norm: true")
        if format == "gguf" and config.conv_bias:
            raise refusal("conv_bias", "llama.cpp's gated conv needs conv_bias: false")
        return "lfm2"
    if format == "gguf" and config.n_embd * config.norm_eps < _LEAST_EPS_BUDGET:
        least = _LEAST_EPS_BUDGET / config.n_embd
        raise refusal("norm_eps", f"with the SiLU conv it must be above {least:.1e}")
    if not (config.qk_norm and has_attention):
        return "granite"
    if format == "transformers" or config.conv_bias or not attention_interval(config):
        ways = "conv_gating: true"
        if format == "gguf":
            ways = f"conv_bias: false, and either {ways} or attention at every n-th layer"
        raise refusal("qk_norm", f"beside conv layers it needs {ways}")
    return "qwen35"


def cuda_warning(config: LilmConfig) -> str | None:
    """Say why the model's GGUF does not run on CUDA, if it does not."""
    if config.n_conv_layers and config.kernel_size > CUDA_KERNEL_SIZES[-1]:
        return f"llama.cpp aborts on CUDA with a kernel_size above {CUDA_KERNEL_SIZES[-1]}"
    return None


def attention_interval(config: LilmConfig) -> int | None:
    """Give the n for which every n-th layer is attention and no other is, if there is one."""
    places = [place for place, kind in enumerate(config.layer_kinds, 1) if kind == "attention"]
    return places[0] if places == list(range(places[0], config.n_layer + 1, places[0])) else None
