"""Giving a built model faster methods, with no change to its parameters or their names."""

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import nn


def is_training(module: nn.Module) -> bool:
    return module.training and torch.is_grad_enabled()


def use_in_training(module: nn.Module, name: str, fast: Callable[..., Any]) -> None:
    """Have one module call `fast(self, ...)` in place of its method `name`, while it trains.

    Validation and sampling keep the usual method, so they score the model that is exported.
    """
    usual = getattr(type(module), name)

    def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        chosen = fast if is_training(self) else usual
        return chosen(self, *args, **kwargs)

    setattr(module, name, MethodType(method, module))
