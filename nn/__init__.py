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
