"""The ops that PyTorch's decompositions lead to, and that few models call themselves."""

from . import norms, prims, strides
