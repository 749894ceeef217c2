"""Layers, with PyTorch's class names, arguments and parameter shapes."""

from .attention import *
from .containers import *
from .convolution import *
from .embedding import *
from .linear import *
from .module import Module
from .normalization import *
from .recurrent import *
from .stateless import *

# The classes alone, without the modules above.
__all__ = sorted(name for name, value in globals().items() if isinstance(value, type))  # pyright: ignore[reportUnsupportedDunderAll]


def __dir__() -> list[str]:
    return __all__
