"""Recognises attention: a product, scales and masks in any order, a softmax, dropout, a product.

The pieces and the op agree only on ordinary values. They differ where a query sees no key, where a
score is not finite, or where a mask writes a number that is too high to hide a key. So the op comes
with a check of its inputs, and a run that fails this is repeated with the pieces.
"""

from __future__ import annotations

import math
import string
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from .... import ops
from ....framework import OperatorWithKernel, Variable
from ....framework.runtime.random import signed
from ....framework.types.dtypes import FLOAT32
from ....ops.linalg.contraction import Contract, Matmul
from ....ops.linalg.einsum import Einsum, parsed_equation
from ....ops.math.arithmetic import Add, Divide, Multiply
from ....ops.math.elementwise import Where
from ....ops.math.piecewise import IsNan, MaskedFill
from ....ops.neural.attention import Attention
from ....ops.neural.dropout import Dropout
from ....ops.neural.softmax import Softmax
from ....ops.reduce.reduction import Max
from ....ops.tensor.checks import Check
from .patterns import Match

MOST_STEPS = 6  # between the first product and the softmax
HIGHEST_SCORE = 1e30
VANISHING = 104  # A score this far below the highest gets a weight of exactly 0.
ASSUMPTION = "attention has met values that only its pieces define"


def is_assumption(op: OperatorWithKernel) -> bool:
    return isinstance(op, Check) and op.message == ASSUMPTION


@dataclass(frozen=True)
class _Labelled:
    x: Variable
    labels: str

    def can_be(self, order: str) -> bool:
        """Leading axes may be missing, since those broadcast."""
        return len(self.labels) > 1 and sorted(self.labels) == sorted(order[-len(self.labels) :])

    def in_order(self, order: str) -> Variable:
        return ops.transpose(self.x, [*map(self.labels.index, order[-len(self.labels) :])])


@dataclass(frozen=True)
class _Step:
    """Something done to the scores. A fill writes `operand` where `condition` is `hides`."""

    kind: Literal["multiply", "divide", "add", "fill"]
    operand: Variable
    condition: Variable | None = None
    hides: bool = True


def _products(y: Variable) -> Iterator[tuple[_Labelled, _Labelled, str]]:
    """Its two operands, each way round, and its own labels."""
    match op := y.op:
        case Contract():
            *labels, result = op.labels
        case Einsum() if len(op.inputs) == 2:
            labels, result = parsed_equation(op.equation, op.inputs)
        case Matmul() if min(x.ndim for x in op.inputs) > 1:
            batch = string.ascii_uppercase[: y.ndim - 2]
            labels = [
                (batch + own)[-x.ndim :] for x, own in zip(op.inputs, ("mk", "kn"), strict=True)
            ]
            result = batch + "mn"
        case _:
            return
    first, second = map(_Labelled, op.inputs, map("".join, labels))
    yield from ((first, second, "".join(result)), (second, first, "".join(result)))


def _unchanged(x: Variable) -> Variable:
    while x.op and x.op.changes_nothing():
        x = x.op.inputs[0]
    return x


def _steps_to(y: Variable, most: int = MOST_STEPS) -> Iterator[tuple[Variable, list[_Step]]]:
    """Each earlier array of its type, with the steps that make it of that."""
    yield (y := _unchanged(y)), []
    match op := y.op if most else None:
        case Add():
            ways = [(x, _Step("add", other)) for x, other in (op.inputs, op.inputs[::-1])]
        case Multiply():
            ways = [(x, _Step("multiply", other)) for x, other in (op.inputs, op.inputs[::-1])]
        case Divide():
            ways = [(op.inputs[0], _Step("divide", op.inputs[1]))]
        case Where():
            condition, x, other = op.inputs
            ways = [
                (x, _Step("fill", other, condition, False)),
                (other, _Step("fill", x, condition)),
            ]
        case MaskedFill():
            ways = [(op.inputs[0], _Step("fill", op.inputs[2], op.inputs[1]))]
        case _:
            return
    for x, step in ways:
        alike_for_all_keys = step.operand.shape[-1:] in ((), (1,))
        if x.type == y.type and (step.kind == "add" or alike_for_all_keys):
            yield from ((start, [*steps, step]) for start, steps in _steps_to(x, most - 1))


def _before_dropout(weights: Variable) -> tuple[Variable, Dropout | None]:
    op = (weights := _unchanged(weights)).op
    return (_unchanged(op.inputs[0]), op) if isinstance(op, Dropout) else (weights, None)


def _softmax_of(weights: Variable) -> tuple[Variable, Variable | None]:
    """What may be a softmax, and what has replaced its NaNs. PyTorch's exporter writes zeros."""
    if isinstance(weights.op, Where) and isinstance(test := weights.op.inputs[0].op, IsNan):
        _, instead, kept = weights.op.inputs
        if test.inputs[0] is kept and kept.type == weights.type:
            return kept, instead
    return weights, None


def match_attention(y: Variable) -> Match | None:
    for weights, value, result in _products(y) if y.dtype == FLOAT32 else ():
        whole, dropout = _before_dropout(weights.x)
        softmax, instead = _softmax_of(whole)
        op, rank = softmax.op, softmax.ndim
        if not isinstance(op, Softmax) or op.masked or rank < 2 or op.axis % rank != rank - 1:
            continue
        batch, (query, key) = weights.labels[:-2], weights.labels[-2:]
        feature = "".join(set(result) - set(weights.labels))
        if sorted(result) != sorted(batch + query + feature) or len(feature) != 1:
            continue
        if len(set(weights.labels)) != rank or not value.can_be(batch + key + feature):
            continue
        for scores, steps in _steps_to(op.inputs[0]):
            if sides := _query_and_key(scores):
                order = [*map((batch + query + feature).index, result)]
                operands = [*sides, (value, batch + key + feature)]
                pieces = _Pieces(operands, steps, instead, dropout, order)
                return Match(pieces.leaves, softmax, pieces.joined, assumes=True)
    return None


def _query_and_key(scores: Variable) -> list[tuple[_Labelled, str]]:
    """Each with the order of axes that attention wants."""
    for query, key, result in _products(scores):
        summed = "".join(set(query.labels) - set(result))
        sides = [(query, result[:-1] + summed), (key, result[:-2] + result[-1] + summed)]
        if len(summed) == 1 and all(x.can_be(order) for x, order in sides):
            return sides
    return []


def _highest(x: Variable, axis: int | None = None) -> Variable:
    axes = tuple(range(x.ndim)) if axis is None else (axis % x.ndim,)
    return Max(axes=axes, keepdims=False, allow_empty=True)(x) if axes else x


@dataclass(frozen=True)
class _Pieces:
    operands: Sequence[tuple[_Labelled, str]]  # the query, the key and the value
    steps: Sequence[_Step]
    instead_of_nan: Variable | None
    dropout: Dropout | None
    order: Sequence[int]  # of the result's axes

    @property
    def leaves(self) -> list[Variable]:
        used = (x for step in self.steps for x in (step.operand, step.condition))
        found = [*(side.x for side, _ in self.operands), *used, self.instead_of_nan]
        return list(dict.fromkeys(x for x in found if x is not None))

    def joined(self) -> Variable:
        """Scales go into the query, and masks into one bias."""
        query, key, value = (side.in_order(order) for side, order in self.operands)
        bias = hidden = None
        for step in self.steps:
            if step.kind == "add":
                bias = step.operand if bias is None else bias + step.operand
            elif step.condition is not None:
                here = step.condition if step.hides else ~step.condition
                bias = ops.where(here, step.operand, 0 if bias is None else bias)
                hidden = here if hidden is None else hidden | here
            else:
                scale = getattr(ops, step.kind)
                query = scale(query, step.operand)
                bias = None if bias is None else scale(bias, step.operand)
        valid = self._is_ordinary(query, key, bias, hidden)
        query = Check(message=ASSUMPTION)(query, valid)
        op = Attention(scale=1.0)
        if self.dropout:
            op = op.with_attributes(dropout_p=self.dropout.p, dropout_id=signed(self.dropout.id))
        return ops.transpose(op(query, key, value, bias), self.order)

    def _is_ordinary(
        self, query: Variable, key: Variable, bias: Variable | None, hidden: Variable | None
    ) -> Variable:
        bound = _highest(abs(query)) * _highest(abs(key)) * ops.cast(query.shape[-1], FLOAT32)
        valid = bound < HIGHEST_SCORE
        if self.instead_of_nan is not None:
            valid &= ops.all(self.instead_of_nan == 0)
        if bias is None:
            return valid
        top = _highest(bias := bias if bias.ndim else ops.unsqueeze(bias, 0), -1)
        valid &= _highest(abs(top) if self.instead_of_nan is None else top) < math.inf
        if hidden is not None:  # The op adds the score to a fill, which must not make it count.
            overtakes = _highest(_highest(ops.where(hidden, bias, -math.inf), -1) - top)
            valid &= overtakes + 2 * bound < -VANISHING
        return valid
