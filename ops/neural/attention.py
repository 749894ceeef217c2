"""Scaled dot-product attention."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ...framework import CompositeOp, Variable, op_function, register
from ...framework.autodiff.backward import differentiate_block
from ...framework.context import current_block
from ...framework.errors import ShapeError
from ...framework.labels import AxisLabels, Labels
from ...framework.rewrite import rebuild_op
from ...framework.runtime.random import signed
from ...framework.types.dims import Dim, Size
from ...framework.types.dtypes import BOOL, INT32, DType, computing_dtype, is_float
from ..families import rows_before, with_rows
from ..linalg.contraction import batched_contract
from ..math.elementwise import where
from ..math.exponential import sqrt
from ..operands import Operand, require_dtype
from ..tensor.creation import as_array, cast, iota
from ..tensor.views import reshape
from .dropout import Dropout, dropout
from .options import as_real, float_inputs, given, require_broadcast, require_shape
from .softmax import Softmax


class AttentionOp(CompositeOp):
    """The options that attention shares with its adjoints."""

    is_product = True
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False
    dropout_id: int | None = None  # of a dropout op that it stands for, whose draws it repeats

    @property
    def options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in AttentionOp.attribute_names}

    def axis_labels(self) -> AxisLabels | None:
        """Those of its batch and heads. For draws or a mask's adjoint, it is taken apart."""
        shapes = [x.shape for x in (*self.inputs[:3], *self.outputs)]
        if self.random or len(self.outputs) > 3 or len(set(map(len, shapes))) > 1:
            return None
        columns = list(zip(*shapes, strict=True))[:-2]
        labels = [*(at if len(set(x)) == 1 else None for at, x in enumerate(columns)), None, None]

        def own(x: Variable) -> Labels:
            sizes = enumerate(x.shape, len(labels) - x.ndim)
            return [labels[at] if size == shapes[0][at] else None for at, size in sizes]

        return AxisLabels(list(map(own, self.inputs)), labels)

    def with_rows(self, rows: Size, *inputs: Variable | None) -> Sequence[Variable] | None:
        """They are one more axis of its batch, unless it draws or broadcasts to another rank."""
        if self.random or len({x.ndim for x in (*self.inputs[:3], *self.outputs)}) > 1:
            return None
        pairs = zip(given(*inputs), self.inputs, strict=True)
        found = [with_rows(x, single, rows) for x, single in pairs]
        return rebuild_op(self, [rows_before(x, self.inputs[0].ndim) for x in found])


@register
class Attention(AttentionOp):
    """`softmax(query @ key.T * scale + mask) @ value`. A query that may see no key gives zeros."""

    type = "scaled_dot_product_attention"

    def decompose(
        self, query: Variable, key: Variable, value: Variable, mask: Variable | None
    ) -> Variable:
        require_dtype(self.type, "f", query, key, value)
        for x in (query, key, value):
            if x.ndim < 2 + self.enable_gqa:
                heads = "heads, " * self.enable_gqa
                raise ShapeError(f"attention takes [..., {heads}length, features], not {x}")
        what = f"the query {query} and the key {key} differ in their features"
        self.require_equal(query.shape[-1], key.shape[-1], what)
        what = f"the key {key} and the value {value} differ in length"
        self.require_equal(key.shape[-2], value.shape[-2], what)
        # Scores in half precision would overflow, and exp would magnify their rounding.
        scores = self._product(query, key, ("qe", "ke", "qk"), unrounded=True)
        scores = scores * self._scale(query.shape[-1], scores.dtype)
        weights = Softmax(axis=-1, masked=True)(self._masked(scores, mask))
        weights = cast(self._dropped(weights), value.dtype)
        return self._product(weights, value, ("qk", "kv", "qv"))

    def backward(
        self, cotangents: Sequence[Variable | None], wanted: Sequence[bool]
    ) -> Sequence[Variable | None]:
        op = AttentionAdjoints(**self.options, draws=signed(self.id), of_mask=any(wanted[3:]))
        return [*op(*self.arguments(self.inputs), *cotangents), None][: len(wanted)]

    def test_form(self, *inputs: Variable | None) -> Variable:
        options: dict[str, Any] = self.options | {"dropout_p": 0.0}
        return Attention(**options)(*inputs)

    def _dropped(self, weights: Variable) -> Variable:
        if self.dropout_id is None or not self.dropout_p:
            return dropout(weights, self.dropout_p)
        op = Dropout(p=self.dropout_p).with_attributes(id=self.dropout_id % 2**64)
        op.attach(current_block(), [weights])
        return op.outputs[0]

    def _scale(self, features: Size, dtype: DType) -> Variable | float:
        if self.scale is not None:
            return as_real(self.scale, "scale")
        if isinstance(features, Dim):
            return 1 / sqrt(cast(features, dtype))
        return 1 / math.sqrt(max(features, 1))

    def _masked(self, scores: Variable, mask: Variable | None) -> Variable:
        if mask is not None:
            require_broadcast(self, mask, scores.shape, "mask")
            if mask.dtype == BOOL:
                scores = where(mask, scores, -math.inf)
            else:
                require_dtype("an attention mask that is not of bools", "f", mask)
                scores = scores + cast(mask, scores.dtype)
        if self.is_causal:
            queries, keys = (cast(iota(size), INT32) for size in scores.shape[-2:])
            scores = where(reshape(queries, (*queries.shape, 1)) >= keys, scores, -math.inf)
        return scores

    def _product(
        self, x: Variable, y: Variable, labels: tuple[str, str, str], unrounded: bool = False
    ) -> Variable:
        """A product of matrices by their labels. Heads of `x` may share one of `y`."""
        mismatch = f"{y} differs from the query in batch or heads (for fewer, pass enable_gqa)"
        if not self.enable_gqa or y.shape[-3] in (1, x.shape[-3]):
            return batched_contract(self, x, y, labels, mismatch, unrounded)
        heads, groups = x.shape[-3], y.shape[-3]
        what = f"the {heads} heads of the query do not divide among the {groups} of {y}"
        self.require_equal(heads, heads // groups * groups, what)
        x = reshape(x, (*x.shape[:-3], groups, heads // groups, *x.shape[-2:]))
        grouped = f"r{labels[0]}", labels[1], f"r{labels[2]}"
        found = batched_contract(self, x, y, grouped, mismatch, unrounded)
        return reshape(found, (*found.shape[:-4], heads, *found.shape[-2:]))


@register
class AttentionAdjoints(AttentionOp):
    """The adjoints of attention in its query, key and value, and with `of_mask` in its mask.

    `draws` is the id of the attention, which decides its dropout.
    """

    type = "attention_adjoints"
    draws: int = 0
    of_mask: bool = False

    def decompose(
        self, query: Variable, key: Variable, value: Variable, mask: Variable | None, g: Variable
    ) -> list[Variable]:
        # Its ops are repeated here, and the compiler merges them with the originals.
        forward = Attention(**self.options).with_attributes(id=self.draws % 2**64)
        forward.attach(current_block(), [query, key, value, mask])
        current_block().remove([forward])
        require_shape(self, g, forward.outputs[0].shape, "a cotangent")
        require_dtype(self.type, "f", query, g)
        wanted = [True, True, True, self.of_mask][: len(forward.inputs)]
        found = differentiate_block(forward.body, forward.inputs, [g], wanted)
        return [x for x in found if x is not None]


@op_function
def scaled_dot_product_attention(
    query: Operand,
    key: Operand,
    value: Operand,
    attn_mask: Operand | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Variable:
    """`softmax(query @ key.T * scale + mask) @ value`, on [..., heads, length, features].

    A mask of bools is True where a query may see a key; one of floats is added to the scores. With
    `is_causal`, query i sees only keys up to i. A query that may see no key gives zeros. `scale` is
    `1 / sqrt(features)` by default. With `enable_gqa`, keys and values may have fewer heads.
    """
    inputs = float_inputs(query, key, value, required=3)
    if attn_mask is not None and not isinstance(attn_mask, Variable):
        is_added = is_float(as_array(attn_mask).dtype)
        attn_mask = as_array(attn_mask, computing_dtype(inputs[0].dtype) if is_added else None)
    op = Attention(
        dropout_p=dropout_p, is_causal=bool(is_causal), scale=scale, enable_gqa=bool(enable_gqa)
    )
    return op(*inputs, attn_mask)
