"""The memory of a forward and backward pass, counted from what each operation keeps."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode

from lilm_lightning.model import LilmConfig, LilmModel
from lilm_lightning.model.ngrams import GUESSES
from lilm_lightning.model.rope import rotation_at
from lilm_lightning.model.user_layers import build_on_cpu, first_identical, seeded, trial_tokens
from lilm_lightning.objectives import chunked_loss as loss
from lilm_lightning.plan.devices import Layout

# How many tokens a user's feed-forward network is tried on.
_MLP_TOKENS = 32


class Pass(NamedTuple):
    """Bytes beyond the weights and their gradients."""

    #: Where the backward pass begins.
    peak: float
    #: Where it ends, at the first layer.
    end: float
    largest_block: float


def value_bytes(precision: str) -> tuple[int, int]:
    """The bytes of a value in a weight or the residual stream, and of one in a matrix product."""
    if "16" not in precision:
        return (8, 8) if "64" in precision else (4, 4)
    return (2, 2) if "true" in precision else (4, 2)


def layer_bytes(config: LilmConfig, mixer: float, precision: str, *, compiles: bool) -> float:
    """What a layer keeps of one token for the backward pass, given its mixer's part."""
    wide, narrow = value_bytes(precision)
    width, masks = config.n_embd, 2 * (config.resid_dropout_p > 0)
    if config.has_user_feed_forward and (traced := _traced_mlp(config, narrow < wide)):
        return mixer + traced + (4 * wide + narrow * masks) * width
    if compiles:  # It works the norms and the SiLU out again, and keeps a mask as bytes.
        return mixer + narrow * (3 * config.intermediate_size + width) + (wide + masks) * width
    feed_forward = narrow * (4 * config.intermediate_size + width)
    return mixer + feed_forward + (4 * wide + narrow * masks) * width


def mixer_bytes(
    config: LilmConfig,
    index: int,
    length: int,
    precision: str,
    *,
    compiles: bool,
    isolates: bool = False,
) -> float:
    """What a mixer keeps of one token, its input included."""
    wide, narrow = value_bytes(precision)
    width, kind = config.n_embd, config.layer_kinds[index]
    if kind == "conv":
        # Between documents, each earlier tap has a masked copy of the input, unless they are fused.
        copies = config.kernel_size - 1 if isolates and not compiles else 0
        return narrow * width * (copies + (7 if config.conv_gating else 3))
    if kind != "attention" and (traced := _traced_mix(config, index, length, narrow < wide)):
        return traced
    queries, keys = config.attention_width, config.kv_heads * config.head_dim
    norms = (narrow if compiles else 2 * wide) * (queries + keys) if config.qk_norm else 0
    return norms + narrow * (
        width + (2 + compiles) * queries + 2 * (keys if config.use_native_gqa else queries)
    )


def lookup_bytes(config: LilmConfig, precision: str) -> int:
    """What the guesses keep of a token: its first and last state, and three vectors for each."""
    return (
        (2 + 3 * GUESSES) * config.n_embd * value_bytes(precision)[0] if config.match_length else 0
    )


def _traced_mix(config: LilmConfig, index: int, length: int, is_mixed: bool) -> float | None:
    """The bytes that a user's mixer saves of a token, or None if it needs real values."""
    layer = build_on_cpu(config, index, seed=index)[0]

    def mix(x: Tensor) -> None:
        rotation = rotation_at(torch.arange(length), config)
        layer.mix(x, rotation, **layer.tokens_for("mix", trial_tokens(x.detach(), config)))

    # Unlike the meta device, fake tensors take autocast and the fused attention.
    with FakeTensorMode(allow_non_fake_inputs=True):
        return _saved_per_token(mix, length, config.n_embd, is_mixed)


def _traced_mlp(config: LilmConfig, is_mixed: bool) -> float | None:
    """The bytes that a user's feed-forward network saves of a token, or None if it needs a GPU.

    It is run on real values, by which a router chooses its experts.
    """
    mlp = build_on_cpu(config, 0, seed=0)[0].mlp
    with seeded(0):
        return _saved_per_token(mlp, _MLP_TOKENS, config.n_embd, is_mixed)


def _saved_per_token(
    run: Callable[[Tensor], object], length: int, width: int, is_mixed: bool
) -> float | None:
    def saved_bytes(rows: int) -> int:
        saved: list[Tensor] = []
        with (
            torch.autocast("cpu", enabled=is_mixed, cache_enabled=False),
            torch.autograd.graph.saved_tensors_hooks(saved.append, lambda x: x),
        ):
            dtype = torch.bfloat16 if is_mixed else torch.float32
            run(torch.randn(1, length, width, dtype=dtype).repeat(rows, 1, 1).requires_grad_())
        return sum(storage.nbytes() for storage in {t.untyped_storage() for t in saved})

    try:
        return (saved_bytes(2) - saved_bytes(1)) / length  # That leaves out weights and masks.
    except Exception:  # Any real fault is named when `fit` checks the layer.
        return None


def pass_bytes(
    model: LilmModel,
    config: LilmConfig,
    shape: tuple[int, int],
    layout: Layout,
    *,
    compiles: bool,
    isolates: bool = False,
) -> Pass:
    """The memory of a pass over a micro-batch of (rows, length)."""
    precision = layout.precision
    wide, narrow = value_bytes(precision)
    tokens, width = shape[0] * shape[1], config.n_embd
    firsts = first_identical(config)
    mixers = {
        index: mixer_bytes(config, index, shape[1], precision, compiles=compiles, isolates=isolates)
        for index in set(firsts)
    }
    beside_mixer = layer_bytes(config, 0, precision, compiles=compiles)
    kept = [mixers[index] + beside_mixer for index in firsts]
    depth = config.n_layer - model.frozen_depth  # The layers before these keep nothing.
    head = config.vocab_size * width
    chunk = loss.CPU_CHUNK_LOGITS if layout.accelerator == "cpu" else loss.GPU_CHUNK_LOGITS
    logits = min(tokens * config.vocab_size, chunk)
    # A chunk of logits, its widened copy and its gradient; the head's gradient; the final norm.
    scoring = logits * (narrow + 8 if narrow < 4 else 2 * narrow)
    head_gradient = head if model.head.weight.requires_grad else 0
    scoring += head_gradient * max(wide, 4)
    scoring += tokens * width * 2 * (wide + narrow)
    going_back = tokens * 3 * narrow * config.intermediate_size
    one_layer = going_back + round(tokens * max(kept))
    if config.activation_checkpointing:
        held = tokens * depth * width * wide
        going_back = one_layer
    else:
        held = round(tokens * sum(kept[model.frozen_depth :]))
    held += tokens * lookup_bytes(config, precision)
    if layout.shards == 1 and narrow < wide:  # Autocast keeps a copy of each matrix.
        hidden = set(model.parameter_roles()["hidden"])
        weights = model.layers[model.frozen_depth :].parameters()
        held += narrow * sum(weight.numel() for weight in weights if weight in hidden)
        scoring += narrow * head
    return Pass(held + max(scoring, going_back), one_layer, 4 * max(logits, head_gradient))
