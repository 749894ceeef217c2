"""Multi-head attention."""

from __future__ import annotations

import functools
import math
import operator

from ... import ops
from ...framework import Parameter, Variable
from ...framework.declare import create_parameter
from ...framework.errors import DTypeError, ShapeError
from ...framework.types.dims import Size
from ...framework.types.dtypes import BOOL, DType, DTypeLike, is_float
from ...ops.operands import Operand, as_variable
from ...ops.tensor.creation import iota
from ..arguments import count, number, require_multiple
from ..initializer import XavierNormal, XavierUniform
from .linear import Linear
from .module import Module


class MultiHeadAttention(Module):
    """Attention with projections, over `[length, batch, embed_dim]` unless `batch_first`."""

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.embed_dim = width = count(embed_dim, "embed_dim")
        self.num_heads = count(num_heads, "num_heads")
        require_multiple(width, "embed_dim", num_heads, "num_heads")
        self.head_dim = width // self.num_heads
        self.kdim = width if kdim is None else count(kdim, "kdim")
        self.vdim = width if vdim is None else count(vdim, "vdim")
        self.dropout = number(dropout, "dropout", 0, 1)
        self.add_zero_attn = bool(add_zero_attn)
        self.batch_first = bool(batch_first)

        def weight(rows: int, columns: int) -> Parameter:
            return create_parameter([rows, columns], dtype, initializer=XavierUniform())

        self.in_proj_weight = None
        if self.kdim == self.vdim == width:
            self.in_proj_weight = weight(3 * width, width)
        else:
            self.q_proj_weight = weight(width, width)
            self.k_proj_weight = weight(width, self.kdim)
            self.v_proj_weight = weight(width, self.vdim)
        self.in_proj_bias = create_parameter([3 * width], dtype, initializer=0) if bias else None
        self.bias_k = self.bias_v = None
        if add_bias_kv:
            self.bias_k = create_parameter([1, 1, width], dtype, initializer=XavierNormal())
            self.bias_v = create_parameter([1, 1, width], dtype, initializer=XavierNormal())
        self.out_proj = Linear(width, width, bias, dtype=dtype, bias_initializer=0)

    def forward(
        self,
        query: Variable,
        key: Variable | None = None,
        value: Variable | None = None,
        key_padding_mask: Operand | None = None,
        need_weights: bool = True,
        attn_mask: Operand | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Variable, Variable | None]:
        """The result and the attention weights. `key` defaults to `query`, and `value` to `key`.

        A mask is true where attention is not allowed, or is a float that is added to the scores.
        """
        key = query if key is None else key
        value = key if value is None else value
        if query.ndim not in (2, 3) or not query.ndim == key.ndim == value.ndim:
            raise ShapeError(f"attention takes 3 axes, or 2 with no batch: {query}, {key}, {value}")
        q, k, v = map(self._heads, self._project(query, key, value))
        keys = k.shape[2]
        k, v = self._extended(k, self.bias_k), self._extended(v, self.bias_v)
        dropout = self.dropout if self.training else 0.0
        built_in = is_causal and not need_weights and k.shape[2] == keys
        built_in = built_in and attn_mask is None and key_padding_mask is None
        mask = self._mask(q, keys, attn_mask, key_padding_mask, is_causal and not built_in)
        if mask is not None and k.shape[2] != keys:
            mask = ops.pad(mask, [0, int(k.shape[2] - keys)])
        if not need_weights:
            mixed = ops.scaled_dot_product_attention(q, k, v, mask, dropout, built_in)
            return self.out_proj(self._joined(mixed, query.ndim)), None
        scores = (q * self.head_dim**-0.5) @ ops.transpose(k, [0, 1, 3, 2])
        weights = ops.softmax(scores if mask is None else scores + mask, -1)
        weights = ops.dropout(weights, dropout) if dropout else weights
        result = self.out_proj(self._joined(weights @ v, query.ndim))
        weights = ops.mean(weights, 1) if average_attn_weights else weights
        return result, weights if query.ndim == 3 else ops.squeeze(weights, 0)

    def _project(self, query: Variable, key: Variable, value: Variable) -> list[Variable]:
        packed, bias = self.in_proj_weight, self.in_proj_bias
        if packed is not None and query is key is value:
            return list(ops.chunk(ops.linear(query, packed, bias), 3, -1))
        if packed is None:
            weights = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        else:
            weights = ops.chunk(packed, 3, 0)
        biases = [None] * 3 if bias is None else ops.chunk(bias, 3, 0)
        return list(map(ops.linear, (query, key, value), weights, biases))

    def _heads(self, x: Variable) -> Variable:
        """As `[batch, heads, length, head_dim]`."""
        leading = x.shape[:2] if x.ndim == 3 else (1, x.shape[0])
        order = [0, 2, 1, 3] if self.batch_first or x.ndim == 2 else [1, 2, 0, 3]
        return ops.transpose(ops.reshape(x, [*leading, self.num_heads, self.head_dim]), order)

    def _joined(self, x: Variable, rank: int) -> Variable:
        """The inverse of `_heads`."""
        x = ops.transpose(x, [0, 2, 1, 3] if self.batch_first or rank == 2 else [2, 0, 1, 3])
        return ops.reshape(x, [*x.shape[3 - rank : 2], self.embed_dim])

    def _extended(self, x: Variable, learned: Variable | None) -> Variable:
        """Keys or values with the learned one and the zero one after them."""
        shape, parts = [x.shape[0], self.num_heads, 1, self.head_dim], [x]
        if learned is not None:
            parts.append(ops.expand(ops.reshape(learned, [1, *shape[1:]]), shape))
        if self.add_zero_attn:
            parts.append(ops.zeros(shape, x.dtype))
        return ops.concat(parts, 2) if len(parts) > 1 else x

    def _mask(
        self, q: Variable, keys: Size, given: Operand | None, padding: Operand | None, causal: bool
    ) -> Variable | None:
        """What is added to the scores, which are `[batch, heads, queries, keys]`."""
        batch, heads, queries, _ = q.shape
        masks = []
        if causal:
            masks.append(iota(keys) > ops.reshape(iota(queries), [queries, 1]))
        if given is not None:
            mask = _of_rank(given, "attn_mask", 2, 3)
            masks.append(
                ops.reshape(mask, [batch, heads, *mask.shape[1:]]) if mask.ndim == 3 else mask
            )
        if padding is not None:
            mask = _of_rank(padding, "key_padding_mask", 1 if batch == 1 else 2, 2)
            masks.append(ops.reshape(mask, [*mask.shape[:-1], 1, 1, mask.shape[-1]]))
        terms = [_additive(mask, q.dtype) for mask in masks]
        return functools.reduce(operator.add, terms) if terms else None


MultiheadAttention = MultiHeadAttention


def _of_rank(mask: Operand, what: str, low: int, high: int) -> Variable:
    mask = as_variable(mask)
    if not low <= mask.ndim <= high:
        allowed = low if low == high else f"{low} or {high}"
        raise ShapeError(f"{what} must have {allowed} axes, not {mask}")
    if mask.dtype != BOOL and not is_float(mask.dtype):
        raise DTypeError(f"{what} must hold bools or floats, not {mask}")
    return mask


def _additive(mask: Variable, dtype: DType) -> Variable:
    if mask.dtype == BOOL:
        return ops.where(mask, -math.inf, ops.zeros([], dtype))
    return ops.cast(mask, dtype)
