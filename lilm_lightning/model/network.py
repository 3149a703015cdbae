"""The whole model, and what training asks of it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import fields, replace
from functools import partial
from typing import Any, Self, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .attention import AttentionBlock  # noqa: F401 - it defines the kind `attention`
from .cache import Cache
from .config import LilmConfig
from .convolution import ConvBlock  # noqa: F401 - it defines the kind `conv`
from .counted_flops import layer_flops
from .documents import Documents
from .initialisation import build_layer, initial_state
from .layers import Block, RMSNorm, Terms, Tokens, feed_forward_class, layer_class, split_terms
from .lookups import Lookups
from .lora import adapted_layers, add_adapters, freeze_all_but, is_adapter
from .rope import rotation_at
from .sparse_attention import block_mask, has_kernel
from .user_layers import leaves, plain_attributes

RECONFIGURABLE = tuple(
    field.name for field in fields(LilmConfig) if "stage" in getattr(field.type, "__metadata__", ())
)
_SETTINGS = (bool, int, float, str, type(None), Tensor, LilmConfig)


class LilmModel(nn.Module):
    """The language model: convolution layers, then attention layers, or as `layer_types` says.

    Attributes:
        head_rows: If set, only so many rows of the head are used, so the logits have that many
            columns. Rows that are kept for later tokens then play no part.
        is_compiled: Whether training has compiled the layers, so that a loss may do likewise.
        tuning: The arguments that `tune` was given. Empty if the whole model trains.
    """

    def __init__(self, config: LilmConfig) -> None:
        super().__init__()
        self.config = config
        self.head_rows: int | None = None
        self.is_compiled = False
        self.tuning: dict[str, Any] = {}
        self._terms: Terms | None = None
        with torch.device("cpu"):  # For the tensors at the top of a file that this imports.
            feed_forward_class(config.feed_forward_kind)
            for kind in config.layer_kinds:
                layer_class(kind)
        device = torch.get_default_device()
        # Built without storage, so that torch's own initialisation costs nothing.
        with torch.device("meta"):
            self.embed_tokens: nn.Embedding = nn.Embedding.from_pretrained(
                torch.empty(config.vocab_size, config.n_embd), freeze=False
            )
            self.lookups = Lookups(config) if config.bigram_rows or config.match_length else None
            self.layers = nn.ModuleList(build_layer(config, i) for i in range(config.n_layer))
            self.final_norm = RMSNorm(config.n_embd, config.norm_eps)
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
    def blocks(self) -> list[Block]:
        """The units that are compiled and sharded one by one."""
        return cast(list[Block], list(self.layers))

    @property
    def embedding(self) -> nn.Module:
        """The module that runs first."""
        return self.embed_tokens

    @property
    def head(self) -> nn.Linear | nn.Embedding:
        """The module whose weight turns hidden states into logits."""
        return self.embed_tokens if self.lm_head is None else self.lm_head

    @property
    def frozen_depth(self) -> int:
        """How many layers come before the first weight that trains. They need no backward pass."""
        ahead = [self.embed_tokens, *([self.lookups] if self.lookups else [])]
        for depth, block in enumerate(self.blocks):
            if any(w.requires_grad for part in (*ahead, block) for w in part.parameters()):
                return depth
        return len(self.layers)

    def count_parameters(self) -> int:
        """Count the parameters of the model that checkpoints hold, in which adapters are merged."""
        return sum(w.numel() for name, w in self.named_parameters() if not is_adapter(name))

    def count_trained(self) -> int:
        """Count the parameters that train, adapters included."""
        return sum(weight.numel() for weight in self.parameters() if weight.requires_grad)

    def tune(
        self, train_only: Sequence[str] | None = None, lora: Mapping[str, Any] | None = None
    ) -> None:
        """Train only the weights that match, and any adapters. Call it on the meta device."""
        if train_only or lora:
            self.tuning = {"train_only": list(train_only or ()), "lora": dict(lora or {})}
            freeze_all_but(self, train_only or ())
        if lora:
            add_adapters(self.layers, **lora)

    def parts(self) -> dict[str, nn.Module]:
        """Modules that share no parameter and together hold them all, as metrics name them."""
        digits = len(str(len(self.layers) - 1))
        return {
            "embedding": self.embed_tokens,
            **({} if self.lookups is None else {"lookups": self.lookups}),
            **{f"layer_{index:0{digits}}": layer for index, layer in enumerate(self.layers)},
            "final_norm": self.final_norm,
            **({} if self.lm_head is None else {"head": self.lm_head}),
        }

    def parameter_roles(self) -> dict[str, list[nn.Parameter]]:
        """The parameters, grouped by how an optimizer should treat them.

        `hidden` has the matrices inside the layers. `other` has the tables, the head and the
        convolution filters. `no_decay` has the norms and biases.
        """
        roles: dict[str, list[nn.Parameter]] = {"hidden": [], "other": [], "no_decay": []}
        stated = {
            block.get_parameter(name): role
            for block in self.blocks
            for name, role in block.roles.items()
        }
        for name, parameter in self.named_parameters():
            owner = self.get_submodule(name.rpartition(".")[0])
            is_hidden = isinstance(owner, nn.Linear) and owner is not self.head
            role = "no_decay" if parameter.ndim < 2 else "hidden" if is_hidden else "other"
            roles[stated.get(parameter, role)].append(parameter)
        return roles

    def finer_role(self, parameter: nn.Parameter) -> str:
        """What a parameter of the role `other` is: the `head`, an `embedding` table or a `gain`."""
        if parameter is self.head.weight:
            return "head"
        tables = (self.embed_tokens, self.lookups.bigrams if self.lookups else None)
        is_table = any(table and parameter is table.weight for table in tables)
        return "embedding" if is_table else "gain"

    def flops_per_token(self, seq_len: int) -> int:
        """A token's FLOPs in matrix products, forward and backward, in rows of `seq_len`."""
        config, hidden = self.config, set(self.parameter_roles()["hidden"])
        products = 3 if self.head.weight.requires_grad else 2
        head = 2 * products * (self.head_rows or config.vocab_size) * config.n_embd
        layers, depth = layer_flops(self.blocks, hidden, config, seq_len), self.frozen_depth
        return head + sum(forward for forward, _ in layers) + sum(b for _, b in layers[depth:])

    @contextmanager
    def collect_terms(self) -> Iterator[Terms]:
        """Gather the feed-forward networks' extra loss terms, by name, in the dict that this gives.

        Each is a mean over tokens, summed over the layers and over the forward passes that are
        made with gradients enabled inside the block.
        """
        outer, self._terms = self._terms, {}
        try:
            yield self._terms
        finally:
            self._terms = outer

    def initial_weights(
        self, generator: torch.Generator | None = None
    ) -> Iterator[tuple[str, Tensor]]:
        """The state_dict, drawn whole and on the CPU, so that every device layout starts alike."""
        return initial_state(self, self.config, generator)

    @torch.no_grad()
    def merged(self, state: dict[str, Tensor], prefix: str = "") -> dict[str, Tensor]:
        """Turn a whole state_dict of this model into one that a plain `LilmModel(config)` loads.

        A matrix with an adapter becomes a new tensor. All others are those of `state`.
        `prefix` is what the keys have before the model's own names.
        """
        plain = dict(state)
        for path, layer in adapted_layers(self).items():
            name = prefix + path
            a, b = plain.pop(f"{name}.lora_a"), plain.pop(f"{name}.lora_b")
            # The product that works in place is the one that autocast does not round.
            weight = state[f"{name}.weight"].clone()
            plain[f"{name}.weight"] = weight.addmm_(b, a, alpha=layer.scale)
        return plain

    def reset_parameters(self) -> None:
        state = self.state_dict()
        for name, weight in self.initial_weights():
            state[name].copy_(weight)

    def to_empty(self, *, device: Any, recurse: bool = True) -> Self:
        """Allocate the parameters. Buffers keep their values, since a state_dict may lack some."""
        buffers = dict(self.named_buffers())
        super().to_empty(device=device, recurse=recurse)
        for name, buffer in buffers.items():
            if not buffer.is_meta:
                self.get_buffer(name).copy_(buffer)
        return self

    def reconfigure(self, config: LilmConfig) -> None:
        """Take on another dropout, `rope_theta` or `max_seq_len`, in place and between steps."""
        if config != replace(self.config, **{key: getattr(config, key) for key in RECONFIGURABLE}):
            raise ValueError(f"Only {', '.join(RECONFIGURABLE)} can change in a built model.")
        if config != self.config:
            self.rebuild_unsaved(config)
        self.config = config

    def rebuild_unsaved(self, config: LilmConfig) -> None:
        """Make anew whatever the layers derive from `config` and a state_dict leaves out."""
        for index, layer in enumerate(self.layers):
            rebuilt = build_layer(config, index)
            saved, current = rebuilt.state_dict(), layer.state_dict()
            if changed := [name for name in saved if saved[name].shape != current[name].shape]:
                raise ValueError(
                    f"The layer {type(rebuilt).__name__} would change the shape of {changed[0]}, "
                    "which checkpoints hold. If it is a buffer, register it with persistent=False."
                )
            for name, buffer in rebuilt.named_buffers():
                if name not in saved:
                    path, _, leaf = name.rpartition(".")
                    setattr(layer.get_submodule(path), leaf, buffer.to(layer.get_buffer(name)))
            for path, module in rebuilt.named_modules():
                for key, value in plain_attributes(module).items():
                    if all(type(item) in _SETTINGS for item in leaves(value)):
                        setattr(layer.get_submodule(path), key, value)

    def gradient_checkpointing_enable(self) -> None:
        self.config.activation_checkpointing = True

    def forward(
        self,
        input_ids: Tensor,
        read_out: Callable[[Tensor, Tensor], Any] = F.linear,
        *,
        cache: Cache | None = None,
        mask: Tensor | None = None,
        documents: Tensor | None = None,
    ) -> Any:
        """Map (B, T) token ids to (B, T, vocab_size) logits.

        Args:
            input_ids: The tokens.
            read_out: Takes the final hidden states and the head's weight, and gives the result.
                A loss goes here to avoid the full logits, and finds a sharded head gathered.
            cache: What came before these tokens. They are added to it.
            mask: (B, T), False for padding, which then has no effect on the other tokens.
            documents: (B, T) integers. Each run of equal values in a row is a document, which
                comes out as it would alone. Padding is a run like any other.
        """
        config = self.config
        length = input_ids.size(1) + (cache.length if cache else 0)
        if length > config.max_seq_len:
            raise ValueError(f"{length} tokens are more than max_seq_len ({config.max_seq_len}).")
        # A second pass through a layer would add to the cache twice.
        recomputes = config.activation_checkpointing and self.training and cache is None
        packed = None
        if documents is not None:
            if cache is not None or mask is not None:
                raise ValueError("documents cannot be given together with a cache or a mask.")
            packed = self._packed(documents, input_ids)
            positions = packed.positions
        elif cache is None and mask is None:
            positions = torch.arange(length, device=input_ids.device)
        else:
            cache = cache or Cache(keeps=False)
            positions = cache.advance(input_ids, mask)
        rotation = rotation_at(positions, config)
        if self.lookups is None:
            x = self.embed_tokens(input_ids)
        else:
            kept = cache.for_layer(len(self.layers)) if cache else None
            found = self.lookups.find(input_ids, packed.is_first if packed else None, kept)
            x = self.lookups.embed(input_ids, found, self.embed_tokens)
        tokens = Tokens(input_ids, x)
        avoids_cudnn = cache is not None and not torch.compiler.is_compiling()
        with _without_cudnn_attention() if avoids_cudnn else nullcontext():
            for index, layer in enumerate(self.blocks):
                # A user's own `forward` need not take documents or tokens.
                rest = (None, packed) if packed else (cache.for_layer(index) if cache else None,)
                run = partial(checkpoint, layer, use_reentrant=False) if recomputes else layer
                output = run(x, rotation, *rest, **layer.tokens_for("forward", tokens))
                x, terms = split_terms(output)
                self._add_terms(terms)
        hidden = self.final_norm(x)
        if self.lookups is not None:
            hidden = self.lookups.boost(hidden, found, self.head.weight)
        head = self.head.weight
        return read_out(hidden, head if self.head_rows is None else head[: self.head_rows])

    def _add_terms(self, terms: Terms) -> None:
        if self._terms is not None and torch.is_grad_enabled():
            for name, term in terms.items():
                self._terms[name] = self._terms.get(name, 0) + term.float()

    def _packed(self, labels: Tensor, input_ids: Tensor) -> Documents:
        if labels.shape != input_ids.shape:
            shapes = tuple(labels.shape), tuple(input_ids.shape)
            raise ValueError(f"documents has the shape {shapes[0]}, and input_ids {shapes[1]}.")
        for block in self.blocks:
            block.require_packable()
        documents = Documents(labels)
        if self.config.n_attn_layers and has_kernel(self.final_norm.weight, self.config.head_dim):
            documents.block_mask = block_mask(documents.starts)
        return documents


@contextmanager
def _without_cudnn_attention() -> Iterator[None]:
    """Turn off cuDNN's attention, which would build a new plan for each decoded token."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)
