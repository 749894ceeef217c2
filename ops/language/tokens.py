"""Draws the next token from a model's logits."""

from __future__ import annotations

import math

import numpy as np

from ...framework import Variable, op_function
from ...framework.errors import ArgumentError, ShapeError
from ...framework.types.dims import minimum
from ...framework.types.dtypes import computing_dtype
from ...framework.types.shapes import as_int
from ..math.arithmetic import maximum
from ..math.elementwise import where
from ..neural.options import as_real
from ..neural.softmax import softmax
from ..operands import Operand, as_variable, require_dtype
from ..reduce import reduction
from ..reduce.cumulative import cumsum
from ..reduce.ordering import argmax, topk
from ..tensor.axes import squeeze
from ..tensor.checks import check
from ..tensor.creation import cast, iota
from ..tensor.distributions import Multinomial
from ..tensor.indexed import gather


@op_function
def sample_token(
    logits: Operand,
    temperature: float | Variable = 1.0,
    top_k: int | None = None,
    top_p: float | Variable | None = None,
) -> Variable:
    """Draw a position along the last axis, by the softmax of `logits / temperature`.

    `top_k` keeps only so many of the likeliest. Of those, `top_p` keeps the fewest that have that
    chance together. A temperature of 0 gives the first of the likeliest.
    """
    scores = as_variable(logits)
    scores = cast(scores, computing_dtype(require_dtype("sample_token", "f", scores)))
    if not scores.ndim:
        raise ShapeError(f"sample_token needs an axis of logits, not {scores}")
    if top_k is not None and as_int(top_k, "top_k") < 1:
        raise ArgumentError(f"top_k must be at least 1, not {top_k}")
    heat = _setting(temperature, "temperature", math.inf, scores)
    share = None if top_p is None else _setting(top_p, "top_p", 1, scores)
    if not isinstance(temperature, Variable) and temperature == 0:
        return argmax(scores, -1)
    likeliest, tokens = argmax(scores, -1), None
    if top_k is not None or share is not None:
        size = scores.shape[-1]
        scores, tokens = topk(scores, size if top_k is None else minimum(size, top_k))
    below_peak = scores - reduction.max(scores, -1, keepdims=True)
    chances = softmax(below_peak / maximum(heat, float(np.finfo(scores.dtype).tiny)))
    if share is not None:
        is_needed = (cumsum(chances, -1) - chances < share) | (iota(chances.shape[-1]) == 0)
        chances = where(is_needed, chances, 0)
    drawn = Multinomial(count=1, replacement=True, searches=True)(chances)
    drawn = squeeze(drawn if tokens is None else gather(tokens, -1, drawn), -1)
    return where(heat > 0, drawn, likeliest) if isinstance(temperature, Variable) else drawn


def _setting(value: float | Variable, name: str, most: float, like: Variable) -> Variable:
    if not isinstance(value, Variable):
        return cast(as_real(value, name, 0, most), like.dtype)
    if value.ndim:
        raise ShapeError(f"{name} must be a single number, not {value}")
    found = cast(value, like.dtype)
    return check(found, (found >= 0) & (found <= most), f"{name} cannot be {{value}}")
