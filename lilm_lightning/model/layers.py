"""The parts that every layer has, whatever mixes its tokens."""

from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .cache import LayerCache, in_order
from .config import LilmConfig
from .documents import Documents
from .projection import Projection
from .rope import Rotation, rotation_at

INIT_STD = 0.02


class RMSNorm(nn.RMSNorm):
    def __init__(self, width: int, eps: float = LilmConfig.norm_eps) -> None:
        super().__init__(width, eps=eps)

    def forward(self, x: Tensor) -> Tensor:
        x = super().forward(x.to(self.weight.dtype))
        # Autocast would otherwise make, and keep, one copy for each projection that follows.
        if x.device.type != "meta" and torch.is_autocast_enabled(x.device.type):
            return x.to(torch.get_autocast_dtype(x.device.type))
        return x


class BranchOutput(Projection):
    """The projection that ends a residual branch. It starts smaller than the others."""


class SwiGLU(nn.Module):
    def __init__(self, config: LilmConfig) -> None:
        super().__init__()
        self.w_gate = Projection(config.n_embd, config.intermediate_size)
        self.w_up = Projection(config.n_embd, config.intermediate_size)
        self.w_down = BranchOutput(config.intermediate_size, config.n_embd)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.w_down(F.silu(self.w_gate(x)) * self.w_up(x))
        return out


class Block(nn.Module):
    """A pre-norm layer: a token mixer, then a feed-forward network. Subclasses supply the mixer."""

    kinds: ClassVar[dict[str, type["Block"]]] = {}
    #: Whether `mix_documents` was written for this very mixer.
    knows_documents: ClassVar[bool] = False
    #: By a parameter's name, `hidden`, `other` or `no_decay`, where its shape would mislead.
    roles: dict[str, str] = {}  # noqa: RUF012 - replaced, never changed

    def __init_subclass__(cls, kind: str | None = None) -> None:
        """`kind` is the name by which `layer_types` asks for the subclass. FSDP's have none."""
        if kind:
            Block.kinds[kind] = cls

        def depth(name: str) -> int:
            return next(depth for depth, base in enumerate(cls.__mro__) if name in vars(base))

        # A parent's shortcuts would pass over what the subclass has changed.
        if depth("mix_after") > depth("mix"):
            cls.mix_after = Block.mix_after  # type: ignore[method-assign]
        changed = min(map(depth, ("__init__", "mix", "forward")))
        is_written = cls.mix_documents is not Block.mix_documents
        cls.knows_documents = is_written and depth("mix_documents") <= changed

    def __init__(self, config: LilmConfig) -> None:
        super().__init__()
        self.norm1 = RMSNorm(config.n_embd, config.norm_eps)
        self.norm2 = RMSNorm(config.n_embd, config.norm_eps)
        self.mlp = SwiGLU(config)
        self.dropout = nn.Dropout(config.resid_dropout_p)
        self._rope = (config.head_dim, config.rope_theta)

    def mix(self, x: Tensor, rotation: Rotation) -> Tensor:
        """Map (B, T, n_embd) to the same shape, with no position seeing a later one."""
        raise NotImplementedError

    def mixing_flops(self, seq_len: int) -> int:
        """For a token, forward and backward, in matrix products that have no `hidden` weight."""
        return 0

    def cannot_isolate(self) -> str | None:
        """Why it cannot be run on packed documents, if it cannot."""
        if type(self).forward is Block.forward or self.knows_documents:
            return None
        return (
            f"{type(self).__name__} has a forward of its own, which could leak between documents."
            "\nOverride mix in its place, or write mix_documents too."
        )

    def mix_documents(self, x: Tensor, rotation: Rotation, documents: Documents) -> Tensor:
        """`mix` for rows of several documents, each of which must come out as it would alone.

        Without it, the layer is run on each document in a row of its own, which is slower.
        """
        raise NotImplementedError

    def mix_after(self, x: Tensor, rotation: Rotation, cache: LayerCache) -> Tensor:
        """`mix` for tokens that follow earlier ones, or that have padding among them.

        This keeps every input and mixes them all again, which is right for any mixer. A subclass
        can decode faster by keeping less.
        """
        inputs = cache.extend("inputs", x, dim=1)
        positions = torch.arange(inputs.size(1), device=x.device)

        def mix(tokens: Tensor) -> Tensor:
            return self.mix(tokens, rotation_at(positions, *self._rope))

        mixed = mix(inputs) if cache.real is None else in_order(mix, inputs, later=~cache.real)
        return mixed[:, -x.size(1) :]

    def forward(
        self,
        x: Tensor,
        rotation: Rotation,
        cache: LayerCache | None = None,
        documents: Documents | None = None,
    ) -> Tensor:
        if documents is not None and not self.knows_documents:
            # The shapes differ from batch to batch, and each would be compiled anew.
            is_compiling = torch.compiler.is_compiling()
            apart = torch.compiler.disable(documents.apart) if is_compiling else documents.apart
            return apart(self._alone, x)
        if documents is not None:
            mixed = self.mix_documents(self.norm1(x), rotation, documents)
        elif cache is not None:
            mixed = self.mix_after(self.norm1(x), rotation, cache)
        else:
            mixed = self.mix(self.norm1(x), rotation)
        x = x + self.dropout(mixed)
        out: Tensor = x + self.dropout(self.mlp(self.norm2(x)))
        return out

    def _alone(self, x: Tensor) -> Tensor:
        return self.forward(x, rotation_at(torch.arange(x.size(1), device=x.device), *self._rope))
