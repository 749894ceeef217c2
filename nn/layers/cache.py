"""The keys and values that a decoder keeps from one run to the next."""

from __future__ import annotations

from ... import ops
from ...framework import State, Variable
from ...framework.declare import create_global_var
from ...framework.errors import ShapeError
from ...framework.types.dtypes import DTypeLike
from ...ops.language.cache import within_cache
from ...ops.language.positions import per_token
from ...ops.operands import Operand
from ...ops.tensor.state import carry_assign
from ..arguments import count
from .module import Module


class KVCache(Module):
    """Attention over the keys and values of this run and of earlier ones, which it stores.

    It holds `capacity` tokens for each of `batch` texts. To start a new text, start its positions
    from 0 again. Test clones update it too.
    """

    def __init__(
        self,
        num_heads: int,
        head_dim: int,
        capacity: int,
        batch: int = 1,
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.num_heads, self.head_dim = count(num_heads, "num_heads"), count(head_dim, "head_dim")
        self.capacity, self.batch = count(capacity, "capacity"), count(batch, "batch")
        shape = self.batch, self.num_heads, self.capacity, self.head_dim
        self.keys, self.values = (
            create_global_var(shape, 0, dtype, update_in_test=True) for _ in "kv"
        )
        self.keys.persistent = self.values.persistent = False  # No published file has them.

    def forward(
        self,
        query: Variable,
        key: Variable,
        value: Variable,
        positions: Operand,
        scale: float | None = None,
    ) -> Variable:
        """Each token's key and value go to its position, and its query sees all up to there.

        All are [batch, heads, length, head_dim], and the query may have a multiple of the heads.
        `positions` is [length] or [batch, length].
        """
        places = within_cache(per_token(positions, query), self.capacity)
        held = self._written(self.keys, key, places), self._written(self.values, value, places)
        keys, values = (ops.cast(x, query.dtype) for x in held)
        return ops.cached_attention(query, keys, values, places, scale)

    def _written(self, cache: State, rows: Variable, places: Variable) -> Variable:
        if rows.ndim != 4 or (*rows.shape[:2], rows.shape[3]) != (*cache.shape[:2], self.head_dim):
            raise ShapeError(f"{rows} does not fit the cache {cache} in batch, heads or features")
        index = ops.expand(places[:, None, :, None], rows.shape)
        return carry_assign(
            cache, lambda old: ops.scatter(old, 2, index, ops.cast(rows, old.dtype))
        )
