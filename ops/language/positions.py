"""The positions of tokens, and their rotary embedding."""

from __future__ import annotations

import numpy as np

from ...framework import Variable, op_function
from ...framework.errors import ArgumentError, ShapeError
from ...framework.types.dtypes import computing_dtype
from ..math.trigonometry import cos, sin
from ..neural.options import as_real, float_inputs
from ..operands import Operand, as_indices, require_dtype
from ..tensor.axes import squeeze, unsqueeze
from ..tensor.creation import cast, constant
from ..tensor.joining import stack
from ..tensor.views import reshape, slice_axis


def per_token(positions: Operand, x: Variable) -> Variable:
    """Positions [length] or [batch, length] as [batch or 1, length], for `x` of four axes."""
    found = as_indices(positions, "positions")
    if x.ndim != 4:
        raise ShapeError(f"{x} must be [batch, heads, length, features]")
    if found.ndim not in (1, 2):
        raise ShapeError(f"the positions must be [length] or [batch, length], not {found}")
    return unsqueeze(found, 0) if found.ndim == 1 else found


@op_function
def rotary_embedding(
    x: Operand, positions: Operand, base: float = 10000.0, interleaved: bool = False
) -> Variable:
    """Turn pair i of the features of `x` by the angle `position * base ** (-2 * i / features)`.

    `x` is [batch, heads, length, features], and `positions` [length] or [batch, length]. A pair is
    a feature of each half, as in Llama, or with `interleaved` two neighbours, as in GPT-J.
    """
    (given,) = float_inputs(x, required=1)
    dtype, places = (
        computing_dtype(require_dtype("rotary_embedding", "f", given)),
        per_token(positions, given),
    )
    *rows, features = given.shape
    if not isinstance(features, int) or features % 2:
        raise ShapeError(f"rotary_embedding needs a fixed, even number of features, not {given}")
    if not as_real(base, "base") > 0:
        raise ArgumentError(f"base must be above 0, not {base}")
    rates = constant((base ** (np.arange(0, features, 2) / -features)).astype(dtype))
    angles = unsqueeze(unsqueeze(cast(places, dtype), 1), 3) * rates
    axis = 4 if interleaved else 3
    sides = (features // 2, 2) if interleaved else (2, features // 2)
    pairs = reshape(cast(given, dtype), (*rows, *sides))
    first, second = (squeeze(slice_axis(pairs, axis, at, 1), axis) for at in (0, 1))
    along, across = cos(angles), sin(angles)
    turned = stack([first * along - second * across, second * along + first * across], axis)
    return cast(reshape(turned, given.shape), given.dtype)
