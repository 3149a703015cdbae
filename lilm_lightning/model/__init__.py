"""The network. It needs only torch and imports its files relatively, so it can be copied out."""

from .cache import Cache
from .config import LilmConfig
from .importing import import_class
from .network import LilmModel

__all__ = ["Cache", "LilmConfig", "LilmModel", "import_class"]
