"""Finding and building the mixers that `layer_types` names by their class path."""

import inspect
import math
import pkgutil
import sys
from importlib import invalidate_caches
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from .config import LilmConfig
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
    try:
        _look_in_working_folder(kind.partition(".")[0])
        found = pkgutil.resolve_name(":".join(kind.rsplit(".", 1)))
    except (ImportError, AttributeError, SyntaxError) as error:
        raise ValueError(
            f"layer_types has {kind}, which cannot be imported: {error}. Its file must be in the "
            "working folder or on PYTHONPATH."
        ) from error
    if not (isinstance(found, type) and issubclass(found, Block)):
        raise ValueError(f"layer_types has {kind}, which is not a subclass of Block.")
    return found


def _look_in_working_folder(module: str) -> None:
    if module not in sys.modules and find_spec(module) is None:
        invalidate_caches()
        if Path(module).is_dir() or Path(f"{module}.py").is_file():
            sys.path.append(str(Path.cwd()))  # Last, so that it hides no installed package.


def is_imported(kind: str) -> bool:
    """Whether `layer_class` would find it without running any code."""
    module, _, name = kind.rpartition(".")
    found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    return kind in Block.kinds or (isinstance(found, type) and issubclass(found, Block))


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

    with (
        torch.random.fork_rng(devices=[]),
        torch.device("cpu"),
        register_module_parameter_registration_hook(note),
    ):
        torch.default_generator.manual_seed(seed)
        layer = make(config, **arguments)
    _check(layer, kind)
    if "." in kind:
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
