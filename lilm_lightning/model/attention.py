"""The attention mixer."""

import torch.nn.functional as F
from torch import Tensor, nn

from .config import LilmConfig
from .layers import Block, BranchOutput, RMSNorm
from .rope import Rotation, rotate


class GroupedQueryAttention(nn.Module):
    def __init__(self, config: LilmConfig) -> None:
        super().__init__()
        self.head_dim = config.head_dim
        self.group_size = config.n_head // config.kv_heads
        self.dropout_p = config.attn_dropout_p
        self.native_gqa = config.use_native_gqa
        kv_width = config.kv_heads * config.head_dim
        self.q_proj = nn.Linear(config.n_embd, config.n_embd, bias=False)
        self.k_proj = nn.Linear(config.n_embd, kv_width, bias=False)
        self.v_proj = nn.Linear(config.n_embd, kv_width, bias=False)
        self.o_proj = BranchOutput(config.n_embd, config.n_embd)
        self.q_norm = RMSNorm(config.head_dim) if config.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(config.head_dim) if config.qk_norm else nn.Identity()

    def forward(self, x: Tensor, rotation: Rotation) -> Tensor:
        heads = (-1, self.head_dim)
        q = self.q_norm(self.q_proj(x).unflatten(-1, heads))  # (B, T, n_head, head_dim)
        k = self.k_norm(self.k_proj(x).unflatten(-1, heads))  # (B, T, kv_heads, head_dim)
        q, k = rotate(q, rotation), rotate(k, rotation)
        v = self.v_proj(x).unflatten(-1, heads)
        if not self.native_gqa:
            k = k.repeat_interleave(self.group_size, dim=2)
            v = v.repeat_interleave(self.group_size, dim=2)
        mixed = F.scaled_dot_product_attention(
            q.transpose(1, 2),
            k.transpose(1, 2),
            v.transpose(1, 2),
            dropout_p=self.dropout_p if self.training else 0.0,
            is_causal=True,
            enable_gqa=self.native_gqa,
        )
        out: Tensor = self.o_proj(mixed.transpose(1, 2).flatten(2))
        return out


class AttentionBlock(Block, kind="attention"):
    def __init__(self, config: LilmConfig) -> None:
        super().__init__(config)
        self.attn = GroupedQueryAttention(config)

    def mix(self, x: Tensor, rotation: Rotation) -> Tensor:
        out: Tensor = self.attn(x, rotation)
        return out
