"""The whole model and its initial weights."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .attention import AttentionBlock  # noqa: F401 - registers its kind
from .cache import Cache
from .config import LilmConfig
from .convolution import ConvBlock  # noqa: F401 - registers its kind
from .layers import Block, BranchOutput, RMSNorm
from .rope import rotation_at

_INIT_STD = 0.02
RECONFIGURABLE = ("attn_dropout_p", "resid_dropout_p", "rope_theta", "max_seq_len")


class LilmModel(nn.Module):
    """Causal convolution layers, then grouped-query attention layers, or as `layer_types` says."""

    def __init__(self, config: LilmConfig) -> None:
        super().__init__()
        self.config = config
        if unknown := set(config.layer_kinds) - set(Block.kinds):
            raise ValueError(f"layer_types has {sorted(unknown)}, not among {sorted(Block.kinds)}.")
        device = torch.get_default_device()
        # Built without storage, so that torch's own initialisation costs nothing.
        with torch.device("meta"):
            self.embed_tokens = nn.Embedding.from_pretrained(
                torch.empty(config.vocab_size, config.n_embd), freeze=False
            )
            self.layers = nn.ModuleList(Block.kinds[kind](config) for kind in config.layer_kinds)
            self.final_norm = RMSNorm(config.n_embd)
            # Tied, there is no second parameter that sharding or saving could separate.
            self.lm_head = (
                None
                if config.tie_embeddings
                else nn.Linear(config.n_embd, config.vocab_size, bias=False)
            )
        if device.type != "meta":
            self.to_empty(device=device)
            self.reset_parameters()

    @property
    def head(self) -> nn.Linear | nn.Embedding:
        """The module whose weight turns hidden states into logits."""
        return self.embed_tokens if self.lm_head is None else self.lm_head

    def initial_weights(
        self, generator: torch.Generator | None = None
    ) -> Iterator[tuple[str, Tensor]]:
        """Draw each parameter whole and on the CPU, so that every device layout starts alike."""
        for name, parameter in self.named_parameters():
            owner = self.get_submodule(name.rpartition(".")[0])
            weight = torch.zeros(parameter.shape, device="cpu", dtype=torch.float32)
            if isinstance(owner, RMSNorm):
                weight.fill_(1)
            elif isinstance(owner, BranchOutput):
                # Two branches a layer add to the residual stream; this keeps its variance level.
                weight.normal_(0, _INIT_STD / math.sqrt(2 * len(self.layers)), generator=generator)
            elif not name.endswith(".bias"):
                weight.normal_(0, _INIT_STD, generator=generator)
            yield name, weight

    @torch.no_grad()
    def reset_parameters(self) -> None:
        for name, weight in self.initial_weights():
            self.get_parameter(name).copy_(weight)

    def reconfigure(self, config: LilmConfig) -> None:
        """Take on another dropout, `rope_theta` or `max_seq_len`, in place and between steps."""
        if config != replace(self.config, **{key: getattr(config, key) for key in RECONFIGURABLE}):
            raise ValueError(f"Only {', '.join(RECONFIGURABLE)} can change in a built model.")
        for layer, kind in zip(self.layers, config.layer_kinds, strict=True):
            # Building it again finds whatever a user's mixer made of these settings.
            with torch.device("meta"):
                rebuilt = Block.kinds[kind](config)
            for name, module in rebuilt.named_modules():
                for key, value in vars(module).items():
                    if type(value) in (int, float, tuple, LilmConfig):
                        setattr(layer.get_submodule(name), key, value)
        self.config = config

    def gradient_checkpointing_enable(self) -> None:
        self.config.activation_checkpointing = True

    def forward(
        self,
        input_ids: Tensor,
        read_out: Callable[[Tensor, Tensor], Tensor] = F.linear,
        *,
        cache: Cache | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        """Map (B, T) token ids to (B, T, vocab_size) logits.

        Args:
            input_ids: The tokens.
            read_out: Takes the final hidden states and the head's weight, and gives the result.
                A loss goes here to avoid the full logits, and finds a sharded head gathered.
            cache: What came before these tokens. They are added to it.
            mask: (B, T), False for padding, which then has no effect on the other tokens.
        """
        config = self.config
        length = input_ids.size(1) + (cache.length if cache else 0)
        if length > config.max_seq_len:
            raise ValueError(f"{length} tokens are more than max_seq_len ({config.max_seq_len}).")
        # A second pass through a layer would add to the cache twice.
        recomputes = config.activation_checkpointing and self.training and cache is None
        if cache is None and mask is None:
            positions = torch.arange(length, device=input_ids.device)
        else:
            cache = cache or Cache(keeps=False)
            positions = cache.advance(input_ids, mask)
        rotation = rotation_at(positions, config.head_dim, config.rope_theta)
        x = self.embed_tokens(input_ids)
        for index, layer in enumerate(self.layers):
            layer_cache = cache.for_layer(index) if cache else None
            if recomputes:
                x = checkpoint(layer, x, rotation, layer_cache, use_reentrant=False)
            else:
                x = layer(x, rotation, layer_cache)
        return read_out(self.final_norm(x), self.head.weight)
