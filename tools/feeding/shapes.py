"""Giving the rows of a table or an array the shape of an input."""

from __future__ import annotations

import math

from ...framework.types.dims import Shape
from ...framework.types.dtypes import Array


def shape_for(declared: Shape, rows: int, columns: int) -> tuple[int, ...] | None:
    """The one in which a table fits an input, if there is one."""
    if rows == 1 and (declared == (columns,) or (columns == 1 and not declared)):
        return (columns,) * len(declared)
    row = _row_shape(declared[1:], columns) if declared else None
    return None if row is None else (rows, *row)


def _row_shape(declared: Shape, count: int) -> tuple[int, ...] | None:
    """The one shape of `count` elements that fits, if there is one."""
    fixed = [size for size in declared if isinstance(size, int)]
    if len(declared) - len(fixed) > 1 or 0 in fixed:
        return None
    shape = tuple(s if isinstance(s, int) else count // math.prod(fixed) for s in declared)
    return shape if math.prod(shape) == count else None


def reshaped(array: Array, declared: Shape) -> Array:
    """Flatten or unflatten each row. Any other shape stays: its axes may be in another order."""
    if array.ndim in (0, len(declared)) or not declared:
        return array
    shape = _row_shape(declared[1:], math.prod(array.shape[1:]))
    if shape is None or not all(isinstance(size, int) for size in declared[1:]):
        return array
    given, wanted = ([size for size in sizes if size != 1] for sizes in (array.shape[1:], shape))
    is_plain = given == wanted or min(len(given), len(wanted)) == 1
    return array.reshape(len(array), *shape) if is_plain else array
