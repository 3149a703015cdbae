"""Building a layer that has a user's mixer or feed-forward network in it.

Such a layer is built for real on the CPU, so that it keeps the values that its `__init__` gives it.
What training, sharding or saving could not handle is refused here, with the remedy.
"""

import inspect
import math
import random
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from .config import LilmConfig
from .layers import Block, Tokens, feed_forward_class, layer_class, users_prefix


def first_identical(config: LilmConfig) -> list[int]:
    """For each layer, the index of the first that is built from the same class and arguments."""
    layers = [(kind, _arguments(config, i)) for i, kind in enumerate(config.layer_kinds)]
    return [layers.index(layer) for layer in layers]


def _arguments(config: LilmConfig, index: int) -> dict[str, Any]:
    parameters = inspect.signature(layer_class(config.layer_kinds[index])).parameters
    place = {"layer_index": index} if "layer_index" in parameters else {}
    return place | config.layer_arguments[index]


def trial_tokens(x: Tensor, config: LilmConfig) -> Tokens:
    """Tokens for trying a layer on the random stream `x`. Each changes only if its own x does."""
    return Tokens((x[..., 0].abs() * 1e6).long() % config.vocab_size, x.flip(-1))


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators of torch's CPU, Python and NumPy, and restore them afterwards."""
    numpy = sys.modules.get("numpy")
    python_state, numpy_state = random.getstate(), numpy and numpy.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            random.seed(seed)
            if numpy:
                numpy.random.seed(seed)
            yield
    finally:
        random.setstate(python_state)
        if numpy:
            numpy.random.set_state(numpy_state)


def plain_attributes(module: nn.Module) -> dict[str, Any]:
    """What a module holds beside its parameters, buffers and children."""
    of_any_module = vars(nn.Module())
    return {name: value for name, value in vars(module).items() if name not in of_any_module}


def leaves(value: Any) -> Iterator[Any]:
    """The leaves of a nest of lists, tuples and dicts."""
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value


def build_on_cpu(config: LilmConfig, index: int, seed: int) -> tuple[Block, set[str]]:
    """The layer as its `__init__` leaves it, and the Linear weights that this did not set."""
    kind, arguments = config.layer_kinds[index], _arguments(config, index)
    make, described = layer_class(kind), describe_layer(config, index)
    mlp_class = feed_forward_class(config.feed_forward_kind)
    try:
        inspect.signature(make).bind(config, **arguments)
        inspect.signature(mlp_class).bind(config, **config.feed_forward_arguments)
    except TypeError as error:
        raise ValueError(f"The init_args of {described} do not fit: {error}.") from error
    states: dict[Tensor, Tensor] = {}

    def note(module: nn.Module, name: str, parameter: Tensor) -> None:
        if isinstance(module, nn.Linear) and name == "weight":
            states[parameter] = torch.get_rng_state()

    with seeded(seed), torch.device("cpu"), register_module_parameter_registration_hook(note):
        layer = make(config, **arguments)
    # A class that goes by a short `kind` keeps the older and looser rules, as its runs have them.
    is_by_path = "." in kind or config.has_user_feed_forward
    _require_unshared(layer, described, allows_alias=not is_by_path)
    if is_by_path:
        _require_trainable(layer, described)
        layer.roles = _roles_by_shape(layer, config, index, states.keys()) | layer.roles
    _require_known_roles(layer, described)
    return layer, {
        name
        for name, weight in layer.named_parameters()
        if weight in states and weight.requires_grad and _has_default_init(weight, states[weight])
    }


def describe_layer(config: LilmConfig, index: int) -> str:
    """The user's classes in a layer, for a message."""
    kind = config.layer_kinds[index]
    if not config.has_user_feed_forward:
        return kind
    if layer_class(kind).is_built_in:
        return config.feed_forward_kind
    return f"{kind} with {config.feed_forward_kind}"


def _roles_by_shape(
    layer: Block, config: LilmConfig, index: int, linear_weights: Collection[Tensor]
) -> dict[str, str]:
    """The roles of the user's parameters that the model's own rule would get wrong."""
    prefix = users_prefix(config, index) or ""
    roles = {
        name: "no_decay"
        for name, weight in layer.named_parameters()
        if name.startswith(prefix) and weight not in linear_weights and weight.squeeze().ndim < 2
    }
    if not config.has_user_feed_forward:
        return roles
    for name, weight in layer.mlp.named_parameters("mlp"):
        is_filter = isinstance(layer.get_submodule(name.rpartition(".")[0]), nn.Conv1d)
        if weight.ndim == 3 and not is_filter:  # A matrix for each expert, or a bias for each.
            roles[name] = "hidden" if min(weight.shape[1:]) > 1 else "no_decay"
    return roles | {f"mlp.{name}": role for name, role in getattr(layer.mlp, "roles", {}).items()}


def _has_default_init(weight: Tensor, state: Tensor) -> bool:
    """Whether a weight is still as nn.Linear drew it from this random state."""
    drawn = torch.empty_like(weight)
    nn.init.kaiming_uniform_(drawn, math.sqrt(5), generator=torch.Generator().set_state(state))
    return torch.equal(drawn, weight)


def _require_unshared(layer: Block, kind: str, *, allows_alias: bool) -> None:
    """Refuse a parameter with two names. `allows_alias` lets a whole module have two."""
    names: dict[Tensor, str] = {}
    for path, module in layer.named_modules(remove_duplicate=allows_alias):
        for name, parameter in module.named_parameters(path, False, remove_duplicate=allows_alias):
            if (first := names.setdefault(parameter, name)) != name:
                raise ValueError(
                    f"{kind} holds {first} again as {name}, which sharding and exports cannot "
                    "follow. Keep it under one name, and use it twice."
                )


def _require_known_roles(layer: Block, kind: str) -> None:
    parameters = dict(layer.named_parameters())
    for name, role in layer.roles.items():
        is_matrices = name in parameters and parameters[name].ndim in (2, 3)
        allowed = ("hidden", "other", "no_decay") if is_matrices else ("other", "no_decay")
        if name not in parameters or role not in allowed:
            raise ValueError(
                f"The roles of {kind} make {name!r} {role!r}. Name a parameter of it, and give "
                "other, no_decay, or for a matrix or a stack of them, hidden."
            )


def _require_trainable(layer: Block, kind: str) -> None:
    for name, parameter in layer.named_parameters():
        if parameter.is_complex():
            raise ValueError(
                f"The parameter {name} of {kind} is complex, which the optimizers cannot train. "
                "Keep torch.view_as_real of it, and use torch.view_as_complex in mix."
            )
    children = set(layer.modules())

    def is_out_of_reach(item: Any) -> bool:
        if isinstance(item, nn.Module):
            return item not in children and any(w.requires_grad for w in item.parameters())
        # Placing and sharding replace each parameter, and this would stay the old one.
        return isinstance(item, Tensor) and item.requires_grad

    for path, module in layer.named_modules():
        # These renew such attributes at each call, as the older weight_norm does.
        if isinstance(module, nn.RNNBase) or vars(module).get("_forward_pre_hooks"):
            continue
        for name, value in plain_attributes(module).items():
            if any(map(is_out_of_reach, leaves(value))):
                raise ValueError(
                    f"{kind} keeps weights in the plain attribute {f'{path}.{name}'.lstrip('.')}, "
                    "where they would be neither trained nor saved. Use nn.Parameter, "
                    "nn.ParameterList or nn.ModuleList."
                )
