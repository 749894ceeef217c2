"""Attention over a cache of keys and values, of which only a first part is filled."""

from __future__ import annotations

from ...framework import CompositeOp, Variable, op_function, register
from ...framework.errors import ShapeError
from ...framework.types.dims import Size
from ..math.elementwise import where
from ..neural.attention import Attention
from ..neural.options import float_inputs
from ..operands import Operand, require_dtype
from ..reduce import statistics
from ..tensor.axes import unsqueeze
from ..tensor.checks import check
from ..tensor.creation import iota
from .positions import per_token


def within_cache(positions: Variable, capacity: Size) -> Variable:
    message = "the position {value} lies outside a cache of {0} tokens"
    return check(positions, (positions >= 0) & (positions < capacity), message, capacity)


@register
class CachedAttention(CompositeOp):
    """Attention in which each query sees the keys up to its position, and none later is read."""

    type = "cached_attention"
    is_product = True
    scale: float | None = None

    def decompose(
        self, query: Variable, keys: Variable, values: Variable, positions: Variable
    ) -> Variable:
        if not (query.ndim == keys.ndim == values.ndim == 4 and positions.ndim == 2):
            raise ShapeError(
                f"{query}, {keys} and {values} must be [batch, heads, length, features]"
            )
        for size, other in zip(keys.shape[:3], values.shape, strict=False):
            self.require_equal(size, other, f"the keys {keys} and the values {values} differ")
        self.require_equal(query.shape[0], keys.shape[0], f"{query} and {keys} differ in batch")
        what = f"{positions} must have a position for each token of {query}"
        self.require_equal(positions.shape[1], query.shape[2], what)
        require_dtype("the positions", "i", positions)
        last = unsqueeze(unsqueeze(within_cache(positions, keys.shape[2]), 1), 3)
        visible = iota(keys.shape[2]) <= last
        filled = unsqueeze(statistics.any(visible, 2), 3)
        op = Attention(scale=self.scale, enable_gqa=True)
        return op(query, where(filled, keys, 0), where(filled, values, 0), visible)

    def test_form(self, *inputs: Variable) -> Variable:
        """It stays whole, so that a back end can still claim it."""
        return CachedAttention(scale=self.scale)(*inputs)


@op_function
def cached_attention(
    query: Operand, keys: Operand, values: Operand, positions: Operand, scale: float | None = None
) -> Variable:
    """Attention of each query over the keys up to its position in a cache. See `nn.KVCache`.

    All are [batch, heads, length, features], and the cache may have fewer heads. `positions` is
    [length] or [batch, length]. What lies after an example's highest position has no effect.
    """
    inputs = float_inputs(query, keys, values, required=3)
    return CachedAttention(scale=scale)(*inputs, per_token(positions, inputs[0]))
