"""The memory of a forward and backward pass, counted from what each operation keeps."""

import copy
from collections import Counter

import torch
from torch import Tensor, nn

from lilm_lightning.model import LilmConfig, LilmModel
from lilm_lightning.model.ngrams import GUESSES
from lilm_lightning.model.rope import rotation_at
from lilm_lightning.training import loss


def value_bytes(precision: str) -> tuple[int, int]:
    """Of a weight or the residual stream, and of what a matrix product takes and gives."""
    if "16" not in precision:
        return (8, 8) if "64" in precision else (4, 4)
    return (2, 2) if "true" in precision else (4, 2)


def layer_bytes(config: LilmConfig, mixer: float, precision: str, *, compiles: bool) -> float:
    """What a layer keeps of one token for the backward pass, given its mixer's part."""
    wide, narrow = value_bytes(precision)
    width, masks = config.n_embd, 2 * (config.resid_dropout_p > 0)
    if compiles:  # It works the norms and the SiLU out again, and keeps a mask as bytes.
        return mixer + narrow * (3 * config.intermediate_size + width) + (wide + masks) * width
    feed_forward = narrow * (4 * config.intermediate_size + width)
    return mixer + feed_forward + (4 * wide + narrow * masks) * width


def mixer_bytes(
    config: LilmConfig,
    kind: str,
    layer: nn.Module,
    length: int,
    precision: str,
    *,
    compiles: bool,
    isolates: bool = False,
) -> float:
    """What a mixer keeps of one token, its input included."""
    wide, narrow = value_bytes(precision)
    width = config.n_embd
    if kind == "conv":
        # Between documents, each earlier tap has a masked copy of the input, unless they are fused.
        copies = config.kernel_size - 1 if isolates and not compiles else 0
        return narrow * width * (copies + (7 if config.conv_gating else 3))
    if kind != "attention" and (traced := _kept_by_mix(config, layer, length)):
        return narrow * traced / length
    queries, keys = config.attention_width, config.kv_heads * config.head_dim
    norms = (narrow if compiles else 2 * wide) * (queries + keys) if config.qk_norm else 0
    return norms + narrow * (
        width + (2 + compiles) * queries + 2 * (keys if config.use_native_gqa else queries)
    )


def lookup_bytes(config: LilmConfig, precision: str) -> int:
    """Of one token: its embedding and final state, and each guess's embedding, gains and row."""
    return (
        (2 + 3 * GUESSES) * config.n_embd * value_bytes(precision)[0] if config.match_length else 0
    )


def _kept_by_mix(config: LilmConfig, layer: nn.Module, length: int) -> int | None:
    """The numbers that a user's mixer saves of a sequence, or None if it needs real values."""
    layer, saved = copy.deepcopy(layer).to("meta"), list[Tensor]()
    with torch.device("meta"), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda x: x):
        x = torch.empty(1, length, config.n_embd, requires_grad=True)
        try:
            layer.mix(x, rotation_at(torch.arange(length), config.head_dim, config.rope_theta))  # type: ignore[operator]
        except (RuntimeError, NotImplementedError):
            return None
    sizes = {(s := t.untyped_storage()): s.nbytes() // t.element_size() for t in saved}
    weights = {weight.untyped_storage() for weight in layer.state_dict().values()}
    return sum(size for storage, size in sizes.items() if storage not in weights)


def pass_bytes(
    model: LilmModel,
    config: LilmConfig,
    shape: tuple[int, int],
    precision: str,
    *,
    is_cpu: bool,
    compiles: bool,
    casts_weights: bool,
    isolates: bool = False,
) -> float:
    """The peak, beyond weights and gradients, for a micro-batch of (rows, length)."""
    wide, narrow = value_bytes(precision)
    tokens, width, counts = shape[0] * shape[1], config.n_embd, Counter(config.layer_kinds)
    layers = dict(zip(config.layer_kinds, model.layers, strict=True))
    kept = {
        kind: layer_bytes(
            config,
            mixer_bytes(
                config, kind, layer, shape[1], precision, compiles=compiles, isolates=isolates
            ),
            precision,
            compiles=compiles,
        )
        for kind, layer in layers.items()
    }
    head = config.vocab_size * width
    logits = min(
        tokens * config.vocab_size, loss.CPU_CHUNK_LOGITS if is_cpu else loss.GPU_CHUNK_LOGITS
    )
    # A chunk of logits, its widened copy and its gradient; the head's gradient; the final norm.
    scoring = logits * (narrow + 8 if narrow < 4 else 2 * narrow) + head * max(wide, 4)
    scoring += tokens * width * 2 * (wide + narrow)
    going_back = tokens * 3 * narrow * config.intermediate_size
    if config.activation_checkpointing:
        held = tokens * config.n_layer * width * wide
        going_back += round(tokens * max(kept.values()))
    else:
        held = round(tokens * sum(kept[kind] * count for kind, count in counts.items()))
    held += tokens * lookup_bytes(config, precision)
    if casts_weights and narrow < wide:  # Autocast keeps a copy of each matrix.
        held += narrow * sum(weight.numel() for weight in model.parameter_roles()["hidden"])
        scoring += narrow * head
    return held + max(scoring, going_back)
