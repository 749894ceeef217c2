"""Layers, with PyTorch's class names, arguments and parameter shapes."""

from .layers.attention import *
from .layers.containers import *
from .layers.convolution import *
from .layers.embedding import *
from .layers.linear import *
from .layers.module import Module
from .layers.normalization import *
from .layers.recurrent import *
from .layers.stateless import *

# The classes alone, without the modules above.
__all__ = sorted(name for name, value in globals().items() if isinstance(value, type))  # pyright: ignore[reportUnsupportedDunderAll]


def __dir__() -> list[str]:
    return __all__
