"""Trying a user's optimizer on a few small weights, to refuse it before it costs a run."""

import inspect
import io
import pickle
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.optim import Optimizer

from lilm_lightning.checkpoints import optimizer_state
from lilm_lightning.errors import UserError
from lilm_lightning.hardware import seed_device
from lilm_lightning.optim import ParameterGroups
from lilm_lightning.optim.averaged_weights import AveragedWeights
from lilm_lightning.optim.shards import is_sharded, shard_like, whole

MakeOptimizer = Callable[[ParameterGroups], Optimizer]
_STEPS = 4
_OTHER_DIMENSIONS = {0: (), 1: (), 2: (8,), 3: (1, 4)}
_WANTS_CLOSURE = (
    "it computes the loss itself through a closure, and a step here has one pass over its batch"
)


def check_optimizer(
    make: MakeOptimizer, groups: list[dict[str, Any]], device: torch.device, shards: int = 1
) -> None:
    """Raise unless it trains, resumes exactly and, if `groups` are sharded, works on shards.

    On sharded groups, every rank must call this.
    """
    is_fsdp = any(is_sharded(param) for group in groups for param in group["params"])

    def attempt(
        failure: str, advice: str, like: Tensor | None, within: float, **how: bool
    ) -> Tensor:
        try:
            moved = _movement(make, groups, device, shards, **how)
            # A rate that overflows leaves nothing to compare, and the run says that it diverged.
            if like is None or not like.norm().isfinite():
                return moved
            if not (moved - like).norm() <= within * like.norm():
                raise ValueError("in a trial on small weights, it took other steps than it should")
        except Exception as error:  # It is someone else's code, and may raise anything.
            reason = str(error).strip().partition("\n")[0][:300].rstrip(".") or type(error).__name__
            raise UserError(f"model.optimizer cannot {failure}: {reason}.\n{advice}") from error
        return moved

    another = "Use another, such as lilm's AdamW or Muon."
    devices = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(devices, device_type=device.type), redirect_stdout(io.StringIO()):
        plain = attempt("train this model", another, None, 0)
        advice = "Have it keep all its state in `state` or `param_groups`, or use another."
        attempt("resume from a checkpoint", advice, plain, 1e-4, resumes=True)
        if is_fsdp:
            advice = "Use trainer.strategy ddp."
            failure = "run under FSDP, which gives it each weight in shards"
            attempt(failure, advice, plain, 0.02, sharded=True, resumes=True)


def _movement(
    make: MakeOptimizer,
    groups: list[dict[str, Any]],
    device: torch.device,
    shards: int,
    sharded: bool = False,
    resumes: bool = False,
) -> Tensor:
    generator = torch.Generator().manual_seed(0)

    def drawn(like: Tensor) -> Tensor:
        # A number of rows that the ranks cannot share evenly, as with many vocabularies.
        shape = (3 * shards + 2, *_OTHER_DIMENSIONS.get(like.ndim, (2,) * (like.ndim - 1)))
        value = (
            torch.randn(shape, generator=generator, device="cpu").mul(0.02).to(device, like.dtype)
        )
        return shard_like(value, like) if sharded else value

    small = [
        [nn.Parameter(drawn(p)) for p in {p.ndim: p for p in g["params"]}.values()] for g in groups
    ]
    model = nn.ParameterList(weight for weights in small for weight in weights)

    def flat() -> Tensor:
        return torch.cat([whole(weight.detach()).flatten() for weight in model]).float()

    def build() -> tuple[Optimizer, list[dict[str, Any]]]:
        optimizer = make([{**g, "params": list(w)} for g, w in zip(groups, small, strict=True)])
        return optimizer, [dict(group) for group in optimizer.param_groups]

    passes = 0

    def backward() -> Any:
        nonlocal passes
        passes += 1
        for weight in model:
            weight.grad = drawn(weight)
        return torch.ones((), device=device)

    start, (optimizer, built) = flat(), build()
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure and closure.default is closure.empty:
        raise ValueError(_WANTS_CLOSURE)
    if not {param for group in built for param in group["params"]} <= set(model):
        return start  # A function that picks the model's own weights, which must not be touched.
    for step in range(_STEPS):
        if resumes and step == _STEPS // 2:
            state = apply_to_collection(optimizer.state_dict(), Tensor, whole)
            saved = _through_a_file(optimizer_state.by_name(state, optimizer, model, built))
            optimizer, built = build()
            optimizer_state.restore(saved, optimizer, model)
        seed_device(device, step)
        AveragedWeights(optimizer)
        optimizer.step(closure=backward)
    if passes != _STEPS:
        raise ValueError(_WANTS_CLOSURE if passes else "its step never calls the closure")
    return flat() - start


def _through_a_file(state: dict[str, Any]) -> Any:
    file = io.BytesIO()
    torch.save(state, file)
    try:
        return torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    except pickle.UnpicklingError:
        raise ValueError("its state holds more than tensors and plain values") from None
