"""Finding and building the mixers that `layer_types` names by their class path."""

import inspect
import math
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from .config import LilmConfig
from .importing import import_class
from .layers import Block


def layer_class(kind: str) -> type[Block]:
    """This imports a class path, so it must be one that the user has chosen."""
    if kind in Block.kinds:
        return Block.kinds[kind]
    if "." not in kind or not all(map(str.isidentifier, kind.split("."))):
        raise ValueError(
            f"layer_types has {kind!r}, which is not among {sorted(Block.kinds)} and is no class "
            "path such as mine.Decay."
        )
    found = import_class(kind)
    if not (isinstance(found, type) and issubclass(found, Block)):
        raise ValueError(f"layer_types has {kind}, which is not a subclass of Block.")
    return found


def is_imported(kind: str) -> bool:
    """Whether `layer_class` would find it without running any code."""
    module, _, name = kind.rpartition(".")
    found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    return kind in Block.kinds or (isinstance(found, type) and issubclass(found, Block))


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """The CPU's global generators, which are left as they were. NumPy's too, if it is in use."""
    numpy = sys.modules.get("numpy")
    pythons, numpys = random.getstate(), numpy and numpy.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            random.seed(seed)
            if numpy:
                numpy.random.seed(seed)
            yield
    finally:
        random.setstate(pythons)
        if numpy:
            numpy.random.set_state(numpys)


def plain_attributes(module: nn.Module) -> dict[str, Any]:
    """What a module holds beside its parameters, buffers and children."""
    torchs = vars(nn.Module())
    return {name: value for name, value in vars(module).items() if name not in torchs}


def contents(value: Any) -> Iterator[Any]:
    """What is in a nest of lists, tuples and dicts."""
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from contents(item)
    else:
        yield value


def built_on_cpu(config: LilmConfig, index: int, seed: int) -> tuple[Block, set[str]]:
    """The layer as its `__init__` leaves it, and the Linear weights that this did not set."""
    kind, arguments = config.layer_kinds[index], config.layer_arguments[index]
    make = layer_class(kind)
    try:
        inspect.signature(make).bind(config, **arguments)
    except TypeError as error:
        raise ValueError(f"The init_args of {kind} in layer_types do not fit: {error}.") from error
    states: dict[Tensor, Tensor] = {}

    def note(module: nn.Module, name: str, parameter: Tensor) -> None:
        if isinstance(module, nn.Linear) and name == "weight":
            states[parameter] = torch.get_rng_state()

    with seeded(seed), torch.device("cpu"), register_module_parameter_registration_hook(note):
        layer = make(config, **arguments)
    _check(layer, kind)
    if "." in kind:
        _require_trainable(layer, kind)
        weights = layer.named_parameters()
        gains = (n for n, w in weights if w not in states and w.squeeze().ndim < 2)
        layer.roles = dict.fromkeys(gains, "no_decay") | layer.roles
    return layer, {
        name
        for name, weight in layer.named_parameters()
        if weight in states and weight.requires_grad and _is_torchs_own(weight, states[weight])
    }


def _is_torchs_own(weight: Tensor, state: Tensor) -> bool:
    """Whether it starts as nn.Linear drew it from this random state. Any later write shows."""
    drawn = torch.empty_like(weight)
    nn.init.kaiming_uniform_(drawn, math.sqrt(5), generator=torch.Generator().set_state(state))
    return torch.equal(drawn, weight)


def _check(layer: Block, kind: str) -> None:
    if not hasattr(layer, "norm1"):
        raise ValueError(f"The __init__ of {kind} must call super().__init__(config).")
    if type(layer).mix is Block.mix and type(layer).forward is Block.forward:
        raise ValueError(f"{kind} has no method mix(self, x, rotation).")
    held = [weight for module in layer.modules() for weight in module.parameters(recurse=False)]
    if len(set(held)) < len(held):
        raise ValueError(
            f"Two modules of {kind} share a parameter, and sharding would part them. Keep it in "
            "one module, and use it twice."
        )
    parameters = dict(layer.named_parameters())
    for name, role in layer.roles.items():
        if name not in parameters:
            raise ValueError(f"The roles of {kind} have {name!r}, which is no parameter of it.")
        if role not in ("other", "no_decay") and (role, parameters[name].ndim) != ("hidden", 2):
            raise ValueError(
                f"The roles of {kind} make {name} {role!r}. A role is other, no_decay, or for a "
                "matrix, hidden."
            )


def _require_trainable(layer: Block, kind: str) -> None:
    names: dict[Tensor, str] = {}
    for name, parameter in layer.named_parameters(remove_duplicate=False):
        if (first := names.setdefault(parameter, name)) != name:
            raise ValueError(
                f"{kind} holds {first} again as {name}, which an export cannot store. Keep its "
                "module under one name, and call it twice."
            )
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
            if any(map(is_out_of_reach, contents(value))):
                raise ValueError(
                    f"{kind} keeps weights in the plain attribute {f'{path}.{name}'.lstrip('.')}, "
                    "where they would be neither trained nor saved. Use nn.Parameter, "
                    "nn.ParameterList or nn.ModuleList."
                )
