"""The attention mixer."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .cache import LayerCache
from .config import LilmConfig
from .cpu_attention import attend_in_blocks, is_faster_in_blocks
from .documents import Documents
from .layers import Block, BranchOutput, Projection, RMSNorm, Tokens
from .rope import Rotation, rotate
from .sparse_attention import attend_sparsely

_WIDEST_FLASH_HEAD = 192  # That every GPU from Ampere on can train with dropout.


class GroupedQueryAttention(nn.Module):
    def __init__(self, config: LilmConfig) -> None:
        super().__init__()
        self.head_dim = config.head_dim
        self.group_size = config.n_head // config.kv_heads
        self.dropout_p = config.attn_dropout_p
        self.native_gqa = config.use_native_gqa
        kv_width = config.kv_heads * config.head_dim
        # The faster products of a Projection, here and in speedups/, know of no bias.
        linear = nn.Linear if config.qkv_bias else Projection
        self.q_proj = linear(config.n_embd, config.attention_width)
        self.k_proj = linear(config.n_embd, kv_width)
        self.v_proj = linear(config.n_embd, kv_width)
        self.o_proj = BranchOutput(config.attention_width, config.n_embd)
        self.q_norm = RMSNorm(config.head_dim, config.norm_eps) if config.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(config.head_dim, config.norm_eps) if config.qk_norm else nn.Identity()

    def _heads(self, x: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor, Tensor]:
        heads = (-1, self.head_dim)
        q = self.q_norm(self.q_proj(x).unflatten(-1, heads))  # (B, T, n_head, head_dim)
        k = self.k_norm(self.k_proj(x).unflatten(-1, heads))  # (B, T, kv_heads, head_dim)
        return rotate(q, rotation), rotate(k, rotation), self.v_proj(x).unflatten(-1, heads)

    def forward(
        self,
        x: Tensor,
        rotation: Rotation,
        documents: Documents | None = None,
        extra_values: Tensor | None = None,
    ) -> Tensor:
        q, k, v = self._heads(x, rotation)
        v = _with_extra(v, extra_values)
        p = self.dropout_p if self.training else 0.0
        if documents is not None and documents.block_mask is not None:
            return self._out(attend_sparsely(q, k, v, documents.block_mask, p))
        if documents is not None and q.is_cpu:
            return self._out(attend_in_blocks(q, k, v, p, documents.starts))
        if self.training and is_faster_in_blocks(q, p):
            return self._out(attend_in_blocks(q, k, v, p))
        # The fused kernel that takes a mask cannot share keys.
        shares_keys = self.native_gqa and documents is None and can_share_keys(v)
        if not shares_keys:
            k = k.repeat_interleave(self.group_size, dim=2)
            v = v.repeat_interleave(self.group_size, dim=2)
        mixed = F.scaled_dot_product_attention(
            q.transpose(1, 2),
            k.transpose(1, 2),
            v.transpose(1, 2),
            attn_mask=None if documents is None else documents.visible()[:, None],
            dropout_p=p,
            is_causal=documents is None,
            enable_gqa=shares_keys,
        )
        return self._out(mixed.transpose(1, 2))

    def _out(self, heads: Tensor) -> Tensor:
        out: Tensor = self.o_proj(heads.flatten(2))
        return out

    def after(
        self, x: Tensor, rotation: Rotation, cache: LayerCache, extra_values: Tensor | None = None
    ) -> Tensor:
        """Attend to the kept keys and values too, and to no padding."""
        q, k, v = self._heads(x, rotation)
        q, k, v = (heads.transpose(1, 2) for heads in (q, k, _with_extra(v, extra_values)))
        k, v = cache.extend("keys", k, dim=2), cache.extend("values", v, dim=2)
        new, total = q.size(2), k.size(2)
        is_causal = cache.real is None and 1 < new == total
        if new == 1:
            # A group's queries pose as one head's sequence, so each key is read only once.
            q = q.reshape(len(q), -1, self.group_size, self.head_dim)
        else:
            k, v = (heads.repeat_interleave(self.group_size, dim=1) for heads in (k, v))
        mixed = F.scaled_dot_product_attention(
            q,
            k,
            v,
            attn_mask=None if is_causal else _visible(new, total, cache, x.device),
            dropout_p=self.dropout_p if self.training else 0.0,
            is_causal=is_causal,
        )
        return self._out(mixed.flatten(1)[:, None] if new == 1 else mixed.transpose(1, 2))


def _with_extra(values: Tensor, extra: Tensor | None) -> Tensor:
    return values if extra is None else values + extra.reshape(values.shape).type_as(values)


def can_share_keys(v: Tensor) -> bool:
    """Whether the kernel can share keys among heads. On CUDA only flash attention can.

    Asked to anyway, torch would keep every score in memory.
    """
    if not v.is_cuda:
        return True
    is_16_bit = v.dtype in (torch.bfloat16, torch.float16)
    # Unlike get_device_capability, this is a constant to torch.compile.
    is_ampere = torch.cuda.get_device_properties(v.device).major >= 8
    return is_16_bit and is_ampere and v.size(-1) <= _WIDEST_FLASH_HEAD


def _visible(new: int, total: int, cache: LayerCache, device: torch.device) -> Tensor | None:
    """Which of all the tokens each of the last `new` may see. None if that is every one."""
    real = cache.real
    if new == 1 and not cache.has_new_padding:
        return None if real is None else real[:, None, None]
    keys = torch.arange(total, device=device)
    queries = keys[-new:, None]
    if real is None:
        return keys <= queries
    # Padding sees itself, as some kernels give NaN for a row with nothing to see.
    return ((keys < queries) & real[:, None, None]) | (keys == queries)


class AttentionBlock(Block, kind="attention", built_in=True):
    def __init__(self, config: LilmConfig) -> None:
        super().__init__(config)
        self.attn = GroupedQueryAttention(config)
        self._width = config.attention_width

    def extra_values(self, x: Tensor, tokens: Tokens | None) -> Tensor | None:
        """What a subclass adds to each token's values: (B, T, kv_heads * head_dim), or None."""
        return None

    def mix(self, x: Tensor, rotation: Rotation, tokens: Tokens | None = None) -> Tensor:
        out: Tensor = self.attn(x, rotation, **self._extras(x, tokens))
        return out

    def mixing_flops(self, seq_len: int) -> int:
        return 12 * self._width * seq_len

    def mix_documents(
        self, x: Tensor, rotation: Rotation, documents: Documents, tokens: Tokens | None = None
    ) -> Tensor:
        out: Tensor = self.attn(x, rotation, documents, **self._extras(x, tokens))
        return out

    def mix_after(
        self, x: Tensor, rotation: Rotation, cache: LayerCache, tokens: Tokens | None = None
    ) -> Tensor:
        return self.attn.after(x, rotation, cache, **self._extras(x, tokens))

    def _extras(self, x: Tensor, tokens: Tokens | None) -> dict[str, Any]:
        """Keyword arguments for `attn`. A subclass's own `attn` need not take any."""
        extra = self.extra_values(x, tokens)
        return {} if extra is None else {"extra_values": extra}
