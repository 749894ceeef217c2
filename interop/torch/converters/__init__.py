"""The converters of ATen ops, one file a family. Importing this registers them all.

`../table.py` says how a converter is called. An op that has none is taken apart by PyTorch's own
decomposition, so only those are here that are common, that must arrive whole, or that have none.
"""

from . import (
    convolution,
    creation,
    draws,
    elementwise,
    experts,
    indexing,
    losses,
    lowered,
    neural,
    products,
    recurrent,
    reductions,
    sampling,
    shapes,
    special,
    statistics,
)
