"""The network. It needs only torch and imports its files relatively, so it can be copied out."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .config import LilmConfig
from .importing import import_class

if TYPE_CHECKING:
    from .cache import Cache
    from .network import LilmModel

__all__ = ["Cache", "LilmConfig", "LilmModel", "import_class"]

# Imported on first use, so that reading a config does not wait for torch.
_HOMES = {"Cache": ".cache", "LilmModel": ".network"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
