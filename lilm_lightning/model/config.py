"""The settings of the network."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

_SIZES = (
    "vocab_size",
    "n_layer",
    "n_embd",
    "n_head",
    "kv_heads",
    "intermediate_size",
    "kernel_size",
    "max_seq_len",
    "rope_original_len",
)
_Plain = bool | int | float | str | None
#: `class_path` and `init_args`. Not of `Any`, in which the parser would import what a value names.
ClassWithArguments = dict[str, str | dict[str, _Plain | list[_Plain]]]


@dataclass
class LilmConfig:
    """The shape of a lilm model. The defaults are lilm1-200m.

    Args:
        vocab_size: Rows of the embedding and of the output head.
        n_layer: Layers of both kinds together.
        n_embd: Width of the residual stream.
        n_head: Query heads.
        kv_heads: Key and value heads. A group of query heads shares each.
        intermediate_size: Hidden width of SwiGLU.
        kernel_size: Tokens that a convolution sees. The current one counts.
        attn_dropout_p: Dropout on attention weights.
        resid_dropout_p: Dropout on each branch. It comes before the residual stream.
        n_conv_layers: Convolutions at the start. The other layers are attention.
        max_seq_len: The longest sequence accepted.
        rope_theta: Base of RoPE's frequencies.
        use_native_gqa: Share keys and values in the kernel. Otherwise they are copied.
        activation_checkpointing: Recompute to save memory. The backward pass runs each layer again.
        layer_types: Each layer's kind: `conv`, `attention` or your class. Name a Block of your own
            as `mine.Decay`, or with `class_path` and `init_args`. A shorter list repeats. It takes
            the place of `n_conv_layers`, which then counts its convolutions.
        qk_norm: Normalise each head's queries and keys.
        tie_embeddings: Use the embedding as the output head.
        conv_gating: Gate the convolution, as LFM2 does. Gates on its input and output take the
            place of its SiLU.
        conv_bias: Give the convolution's filter a bias.
        head_width: Channels in each attention head. By default, n_embd / n_head.
        norm_eps: What each RMSNorm adds to the mean square.
        init: The first weights: `fixed` or `scaled`. The one draws them all at about 0.02. The
            other follows the width, and goes with the optimizer ScaledMuon.
        bigram_rows: Rows of a hashed table of bigrams. It adds to each token a vector for it and
            the one before.
        match_length: The longest n-gram to look up in the context. The tokens that followed the
            latest ones earlier on are offered as guesses.
        feed_forward: Each layer's feed-forward network: `swiglu` or your class. Name an nn.Module
            of your own as `mine.Experts`, or with `class_path` and `init_args`.
        qkv_bias: Give queries, keys and values a bias, as Qwen2 does.
        rope_factor: Slow RoPE's long waves so many times. This is the scaling of Llama 3.1 and
            later, and 1 is none.
        rope_original_len: The context length before that scaling.
        rope_low_freq_factor: The most turns in that length of a wave slowed in full.
        rope_high_freq_factor: The fewest turns in it of a wave that is not slowed.
    """

    # The marks say what a setting affects, and how large it may be. See config/settings.py.
    vocab_size: Annotated[int, "stock", ("limit", 2**24)] = 49152
    n_layer: Annotated[int, "stock", ("limit", 2**10)] = 16
    n_embd: Annotated[int, "stock", ("limit", 2**17)] = 1024
    n_head: Annotated[int, "stock", ("limit", 2**12)] = 16
    kv_heads: Annotated[int, "stock"] = 4
    intermediate_size: Annotated[int, "stock", ("limit", 2**20)] = 2752
    kernel_size: Annotated[int, "stock", ("limit", 2**12)] = 4
    attn_dropout_p: Annotated[float, "stage", "same_weights", "stock"] = 0.1
    resid_dropout_p: Annotated[float, "stage", "same_weights", "stock"] = 0.05
    n_conv_layers: Annotated[int, "stock"] = 10
    max_seq_len: Annotated[int, "stage", "same_weights", "stock", ("limit", 2**24)] = 2048
    rope_theta: Annotated[float, "stage", "same_weights", "stock"] = 10_000.0
    use_native_gqa: Annotated[bool, "speed", "same_weights", "stock"] = True
    activation_checkpointing: Annotated[bool, "speed", "same_weights", "stock"] = False
    layer_types: Annotated[list[str | ClassWithArguments] | None, "stock"] = None
    qk_norm: Annotated[bool, "stock"] = False
    tie_embeddings: Annotated[bool, "stock"] = False
    conv_gating: Annotated[bool, "stock"] = False
    conv_bias: Annotated[bool, "stock"] = True
    head_width: Annotated[int | None, "stock", ("limit", 2**17)] = None
    norm_eps: Annotated[float, "stock"] = 1e-6
    init: Annotated[str, "same_weights", "stock"] = "fixed"
    bigram_rows: Annotated[int, ("limit", 2**26)] = 0
    match_length: Annotated[int, ("limit", 64)] = 0
    feed_forward: str | ClassWithArguments = "swiglu"
    qkv_bias: Annotated[bool, "stock"] = False
    rope_factor: Annotated[float, "same_weights", "stock"] = 1.0
    rope_original_len: Annotated[int, "same_weights", "stock", ("limit", 2**24)] = 8192
    rope_low_freq_factor: Annotated[float, "same_weights", "stock"] = 1.0
    rope_high_freq_factor: Annotated[float, "same_weights", "stock"] = 4.0

    def __post_init__(self) -> None:
        for name in _SIZES:
            size = getattr(self, name)
            self._require(name, type(size) is int and size >= 1, "a whole number of at least 1")
        for name in ("attn_dropout_p", "resid_dropout_p"):
            self._require(name, 0 <= getattr(self, name) < 1, "at least 0 and below 1")
        for name in ("rope_theta", "rope_factor", "rope_low_freq_factor", "norm_eps"):
            self._require(name, 0 < getattr(self, name) < math.inf, "a positive number")
        self._require(
            "rope_high_freq_factor",
            self.rope_low_freq_factor < self.rope_high_freq_factor < math.inf,
            f"a number above rope_low_freq_factor ({self.rope_low_freq_factor})",
        )
        for name in ("bigram_rows", "match_length"):
            size = getattr(self, name)
            self._require(name, type(size) is int and size >= 0, "a whole number, or 0 for none")
        self._require("init", self.init in ("fixed", "scaled"), "fixed or scaled")
        self._require(
            "tie_embeddings",
            not (self.tie_embeddings and self.init == "scaled"),
            "false with `init: scaled`, which gives the embedding and the head different sizes",
        )
        if (width := self.head_width) is not None:
            is_even = type(width) is int and width >= 2 and width % 2 == 0
            self._require("head_width", is_even, "even and positive, as RoPE turns pairs")
        if self.layer_types is not None:
            fills_layers = bool(self.layer_types) and self.n_layer % len(self.layer_types) == 0
            rule = f"a list whose length divides n_layer ({self.n_layer})"
            self._require("layer_types", fills_layers, rule)
            self.layer_types = [_shortest_form("layer_types", entry) for entry in self.layer_types]
            self.n_conv_layers = self.layer_kinds.count("conv")
        self.feed_forward = _shortest_form("feed_forward", self.feed_forward)
        self._require(
            "n_conv_layers",
            self.n_conv_layers in range(self.n_layer + 1),
            f"between 0 and n_layer ({self.n_layer})",
        )
        if self.n_attn_layers:
            self._require(
                "n_embd",
                bool(self.head_width) or self.n_embd % (2 * self.n_head) == 0,
                f"a multiple of twice n_head ({self.n_head}), as RoPE turns pairs of channels",
            )
            self._require(
                "kv_heads", self.n_head % self.kv_heads == 0, f"a divisor of n_head ({self.n_head})"
            )

    def _require(self, name: str, holds: bool, rule: str) -> None:
        if not holds:
            raise ValueError(f"{name} is {getattr(self, name)!r}, but must be {rule}.")

    @property
    def head_dim(self) -> int:
        return self.head_width or self.n_embd // self.n_head

    @property
    def attention_width(self) -> int:
        """The channels of all the query heads together."""
        return self.n_head * self.head_dim

    @property
    def layer_kinds(self) -> list[str]:
        """The name or class path of each layer."""
        return [_name(entry) for entry in self._layers()]

    @property
    def layer_arguments(self) -> list[dict[str, Any]]:
        """What each layer's class takes beside the config."""
        return [_arguments(entry) for entry in self._layers()]

    def _layers(self) -> Sequence[str | ClassWithArguments]:
        if self.layer_types:
            return self.layer_types * (self.n_layer // len(self.layer_types))
        return ["conv"] * self.n_conv_layers + ["attention"] * (self.n_layer - self.n_conv_layers)

    @property
    def feed_forward_kind(self) -> str:
        """The name or class path of the feed-forward network."""
        return _name(self.feed_forward)

    @property
    def feed_forward_arguments(self) -> dict[str, Any]:
        return _arguments(self.feed_forward)

    @property
    def n_attn_layers(self) -> int:
        return self.layer_kinds.count("attention")

    @property
    def has_user_feed_forward(self) -> bool:
        return self.feed_forward != "swiglu"

    @property
    def has_user_layers(self) -> bool:
        """Whether any layer has a class of the user's in it."""
        has_user_mixer = not {"conv", "attention"}.issuperset(self.layer_kinds)
        return has_user_mixer or self.has_user_feed_forward


def _name(entry: str | ClassWithArguments) -> str:
    return entry if isinstance(entry, str) else str(entry["class_path"])


def _arguments(entry: Any) -> dict[str, Any]:
    return {} if isinstance(entry, str) else entry.get("init_args") or {}


def _shortest_form(key: str, entry: Any) -> str | ClassWithArguments:
    """Check an entry. A class without arguments becomes its name, so equal configs are equal."""
    if isinstance(entry, str):
        return entry
    is_class = isinstance(entry, dict) and entry.keys() - {"init_args"} == {"class_path"}
    if not (is_class and isinstance(_arguments(entry), dict)):
        raise ValueError(f"{key} has {entry!r}. Give a name, or a class_path and its init_args.")
    if _arguments(entry) and _name(entry) in ("conv", "attention", "swiglu"):
        raise ValueError(f"{key} has {entry!r}, but {_name(entry)} takes no init_args.")
    return dict(entry) if _arguments(entry) else _name(entry)
