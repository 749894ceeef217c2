"""Layers, with PyTorch's class names, arguments and parameter shapes."""

from .linear import *
from .module import Module
