"""The parts that every layer has, whatever mixes its tokens. docs/mixers.md shows their use."""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .cache import LayerCache, in_order
from .config import LilmConfig
from .cpu_products import is_faster_in_onednn, linear_in_onednn
from .documents import Documents
from .importing import import_class
from .rope import Rotation, rotation_at

INIT_STD = 0.02
# Below this many weights, waking the other threads costs more than they save.
_WORTH_SHARING = 1 << 17
#: Extra loss terms by name, each a mean over tokens.
Terms = dict[str, Tensor]


class Tokens:
    """What a layer may read beside the stream. A plain class, which FSDP hands on as it is.

    Attributes:
        ids: (B, T), the token ids.
        embedding: (B, T, n_embd), the stream as it entered the first layer.
    """

    def __init__(self, ids: Tensor, embedding: Tensor) -> None:
        self.ids = ids
        self.embedding = embedding


def split_terms(output: Tensor | tuple[Tensor, Terms]) -> tuple[Tensor, Terms]:
    """The output of a feed-forward network or a layer, and its loss terms if it has any."""
    return output if isinstance(output, tuple) else (output, {})


class RMSNorm(nn.RMSNorm):
    def __init__(self, width: int, eps: float = LilmConfig.norm_eps) -> None:
        super().__init__(width, eps=eps)

    def forward(self, x: Tensor) -> Tensor:
        x = super().forward(x.to(self.weight.dtype))
        # Autocast would otherwise make, and keep, one copy for each projection that follows.
        if x.device.type != "meta" and torch.is_autocast_enabled(x.device.type):
            return x.to(torch.get_autocast_dtype(x.device.type))
        return x


def project(x: Tensor, weight: Tensor) -> Tensor:
    """`F.linear`, by a CPU's fastest way. torch may run a single row on only one thread."""
    is_one_row = x.numel() == x.size(-1) and not torch.is_grad_enabled()
    if not is_one_row and is_faster_in_onednn(x, weight):
        return linear_in_onednn(x, weight)
    is_large = weight.is_cpu and weight.numel() >= _WORTH_SHARING
    if not (is_one_row and is_large and x.dtype == weight.dtype == torch.float32):
        return F.linear(x, weight)
    threads = torch.get_num_threads()
    if not 1 < threads <= len(weight):
        return F.linear(x, weight)
    even = len(weight) // threads * threads
    shares = weight[:even].unflatten(0, (threads, -1))
    out = torch.bmm(x.reshape(1, 1, -1).expand(threads, 1, -1), shares.mT).view(*x.shape[:-1], -1)
    return out if even == len(weight) else torch.cat((out, F.linear(x, weight[even:])), dim=-1)


class Projection(nn.Linear):
    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return project(x, self.weight)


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


#: The classes that `feed_forward` names without an import. An export adds the user's.
FEED_FORWARDS: dict[str, type[nn.Module]] = {"swiglu": SwiGLU}


class Block(nn.Module):
    """A pre-norm layer: a token mixer, then a feed-forward network. Subclasses supply the mixer.

    An `__init__` with a parameter `layer_index` is given the layer's place in the model. A `mix`,
    `mix_after`, `mix_documents` or `forward` with a last parameter `tokens` is given the `Tokens`.
    """

    kinds: ClassVar[dict[str, type["Block"]]] = {}
    is_built_in: ClassVar[bool] = False
    #: Whether `mix_documents` and `mixing_flops` were written for this very mixer.
    knows_documents: ClassVar[bool] = False
    knows_flops: ClassVar[bool] = False
    #: By a parameter's name, `hidden`, `other` or `no_decay`, where its shape would mislead.
    roles: dict[str, str] = {}  # noqa: RUF012 - replaced, never changed
    _methods_with_tokens: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, kind: str | None = None, built_in: bool = False) -> None:
        """Note what the subclass defines. `kind` is a short name for it in `layer_types`."""
        cls.is_built_in = built_in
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
        is_written = cls.mixing_flops is not Block.mixing_flops
        cls.knows_flops = is_written and depth("mixing_flops") <= changed
        cls._methods_with_tokens = tuple(
            name
            for name in ("forward", "mix", "mix_after", "mix_documents")
            # The first three are self, x and rotation, whatever they are called.
            if "tokens" in list(inspect.signature(getattr(cls, name)).parameters)[3:]
        )

    def __init__(self, config: LilmConfig) -> None:
        super().__init__()
        self._mlp_class: Any = feed_forward_class(config.feed_forward_kind)
        self.norm1 = RMSNorm(config.n_embd, config.norm_eps)
        self.norm2 = RMSNorm(config.n_embd, config.norm_eps)
        self.mlp: nn.Module = self._mlp_class(config, **config.feed_forward_arguments)
        self.dropout = nn.Dropout(config.resid_dropout_p)
        self._rope_config = config

    def layer_input(self, x: Tensor, tokens: Tokens | None) -> Tensor:
        """The residual stream as this layer takes it up. Each token must be treated alone."""
        return x

    def mix(self, x: Tensor, rotation: Rotation) -> Tensor:
        """Map (B, T, n_embd) to the same shape, with no position seeing a later one."""
        raise NotImplementedError(f"{type(self).__name__} has no method mix(self, x, rotation).")

    def mixing_flops(self, seq_len: int) -> int:
        """A token's FLOPs, forward and backward, in products that have no `hidden` weight."""
        return 0

    def require_packable(self) -> None:
        """Refuse a layer that cannot be run on packed documents."""
        if type(self).forward is not Block.forward and not self.knows_documents:
            raise ValueError(
                f"{type(self).__name__} has a forward of its own, which could leak between "
                "documents.\nOverride mix in its place, or write mix_documents too."
            )

    def mix_documents(self, x: Tensor, rotation: Rotation, documents: Documents) -> Tensor:
        """`mix` for rows of several documents, each of which must come out as it would alone.

        Without it, `mix` is run on each document in a row of its own, which is slower.
        """
        raise NotImplementedError

    def mix_after(
        self, x: Tensor, rotation: Rotation, cache: LayerCache, tokens: Tokens | None = None
    ) -> Tensor:
        """`mix` for tokens that follow earlier ones, or that have padding among them.

        This keeps every input and mixes them all again, which is right for any mixer. A subclass
        can decode faster by keeping less.
        """
        new = self._mixer_inputs(x, tokens)
        inputs = [cache.extend(name, tensor, dim=1) for name, tensor in new.items()]
        if cache.real is None:
            mixed = self._mix_from_start(*inputs)
        else:
            mixed = in_order(self._mix_from_start, *inputs, later=~cache.real)
        return mixed[:, -x.size(1) :]

    def forward(
        self,
        x: Tensor,
        rotation: Rotation,
        cache: LayerCache | None = None,
        documents: Documents | None = None,
        tokens: Tokens | None = None,
    ) -> Tensor | tuple[Tensor, Terms]:
        """The stream after this layer, with the feed-forward network's loss terms if it has any.

        The terms are outputs, since compiling, recomputing and sharding follow nothing else.
        """
        x = self.layer_input(x, tokens)
        x = x + self.dropout(self._mixed(self.norm1(x), rotation, cache, documents, tokens))
        # A network that a subclass has put in place of the configured one may mix tokens too.
        is_replaced = type(self.mlp) is not self._mlp_class
        if documents is not None and is_replaced and not self.knows_documents:
            output = _apart(documents, self._mlp_without_terms, self.norm2(x))
        else:
            output = self.mlp(self.norm2(x))
        out, terms = split_terms(output)
        x = x + self.dropout(out)
        return (x, terms) if terms else x

    def tokens_for(self, method: str, tokens: Tokens | None) -> dict[str, Any]:
        """The keyword argument `tokens`, if this class's `method` takes it."""
        return {"tokens": tokens} if method in self._methods_with_tokens else {}

    def _mixed(
        self,
        x: Tensor,
        rotation: Rotation,
        cache: LayerCache | None,
        documents: Documents | None,
        tokens: Tokens | None,
    ) -> Tensor:
        if documents is not None and self.knows_documents:
            extra = self.tokens_for("mix_documents", tokens)
            return self.mix_documents(x, rotation, documents, **extra)
        if documents is not None:
            return _apart(documents, self._mix_from_start, *self._mixer_inputs(x, tokens).values())
        if cache is not None:
            return self.mix_after(x, rotation, cache, **self.tokens_for("mix_after", tokens))
        return self.mix(x, rotation, **self.tokens_for("mix", tokens))

    def _mixer_inputs(self, x: Tensor, tokens: Tokens | None) -> dict[str, Tensor]:
        """All that `mix` reads of each token, as (B, T, C) tensors that can be rearranged alike."""
        if tokens is None or "mix" not in self._methods_with_tokens:
            return {"inputs": x}
        return {"inputs": x, "ids": tokens.ids[..., None], "embedding": tokens.embedding}

    def _mix_from_start(
        self, x: Tensor, ids: Tensor | None = None, embedding: Tensor | None = None
    ) -> Tensor:
        """`mix` on `_mixer_inputs` whose rows begin at position 0."""
        rotation = rotation_at(torch.arange(x.size(1), device=x.device), self._rope_config)
        tokens = None if ids is None or embedding is None else Tokens(ids[..., 0], embedding)
        return self.mix(x, rotation, **self.tokens_for("mix", tokens))

    def _mlp_without_terms(self, x: Tensor) -> Tensor:
        out, terms = split_terms(self.mlp(x))
        if terms:  # They would be means over the padding between documents too.
            raise ValueError(
                f"The mlp of {type(self).__name__} gives loss terms on packed documents. Name it "
                "in model.config.feed_forward, or give the layer a mix_documents."
            )
        return out


def _apart(documents: Documents, causal: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """`documents.apart`, never compiled, since its shapes differ from batch to batch."""
    is_compiling = torch.compiler.is_compiling()
    apart = torch.compiler.disable(documents.apart) if is_compiling else documents.apart
    return apart(causal, *inputs)


def layer_class(kind: str) -> type[Block]:
    """The class that `layer_types` names. This may import it, so it must be the user's choice."""
    return Block.kinds.get(kind) or _import_subclass("layer_types", kind, Block)


def feed_forward_class(kind: str) -> type[nn.Module]:
    """The class that `feed_forward` names. This may import it, so it must be the user's choice."""
    return FEED_FORWARDS.get(kind) or _import_subclass("feed_forward", kind, nn.Module)


def _import_subclass(key: str, path: str, base: type) -> type[Any]:
    found = import_class(path) if "." in path else None
    if not (isinstance(found, type) and issubclass(found, base)):
        known = ", ".join(Block.kinds if base is Block else FEED_FORWARDS)
        raise ValueError(
            f"{key} has {path!r}. Give {known} or the path of a subclass of {base.__name__}, "
            "such as mine.Mine."
        )
    return found


def users_prefix(config: LilmConfig, index: int) -> str | None:
    """How the names of the user's parameters in a layer begin. None if it is all ours."""
    if not layer_class(config.layer_kinds[index]).is_built_in:
        return ""
    return "mlp." if config.has_user_feed_forward else None
