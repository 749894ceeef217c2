"""Arithmetic, logic, comparisons and casts."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from ..... import ops
from .....framework import Variable
from .....framework.types.dtypes import FLOAT64, Array, DType, computing_dtype, is_float
from .....framework.types.shapes import as_axis
from ...importer.node import Node, converter
from ...importer.stacks import Passed
from ...names import BINARY, COMPARISONS, UNARY
from ..precision import cast_all, rounding_once, widest

_NAMESAKES = ("reciprocal", "expm1", "log1p", "tan", "sinh", "cosh")
_INVERSES = ("asin", "acos", "atan", "asinh", "acosh", "atanh")
_UNARY = {
    **{theirs: getattr(ops, ours) for ours, theirs in UNARY.items()},
    **{name.capitalize(): getattr(ops, name) for name in _NAMESAKES + _INVERSES},
    "Erf": lambda x: ops.cast(ops.erf(x), x.dtype),
    "IsNaN": ops.isnan,
    "Sign": lambda x: ops.where(ops.isnan(x), x, ops.sign(x)) if is_float(x.dtype) else ops.sign(x),
    "Not": ops.logical_not,
    "BitwiseNot": ops.bitwise_not,
}
_BINARY: dict[str, Callable[[Variable, Variable], Variable]] = {
    **{theirs: getattr(ops, ours) for ours, theirs in (BINARY | COMPARISONS).items()},
    "Div": lambda x, y: ops.divide(x, y, rounding_mode=None if is_float(x.dtype) else "trunc"),
    "And": ops.logical_and,
    "Or": ops.logical_or,
    "Xor": ops.logical_xor,
    "BitwiseAnd": ops.bitwise_and,
    "BitwiseOr": ops.bitwise_or,
    "BitwiseXor": ops.bitwise_xor,
}


@converter(*_UNARY)
def unary(node: Node, x: Variable) -> Variable:
    return _UNARY[node.op_type](x)


@converter("Identity")
def identity(node: Node, x: Passed) -> list[Passed]:
    model, name = node.graph.model, node.proto.output[0]
    if not node.graph.depth and name in model.roles.copies:
        x = model.stored(name, model.tensors.read(model.roles.copies[name]))
    return [x]


def _broadcast(node: Node, x: Variable, *others: Variable) -> list[Variable]:
    """Before opset 7 an attribute could say at which axis of `x` the second operand starts."""
    if node.get("broadcast") and (axis := node.get("axis")) is not None:
        later = x.ndim - as_axis(axis, x.ndim) - others[0].ndim
        others = (ops.reshape(others[0], others[0].shape + (1,) * later),)
    return node.broadcast(x, *others)


@converter(*_BINARY)
def binary(node: Node, *operands: Variable) -> Variable:
    return functools.reduce(_BINARY[node.op_type], _broadcast(node, *operands))


@converter("Sum", "Mean")
@rounding_once
def total(node: Node, *operands: Variable) -> Variable:
    result = functools.reduce(ops.add, node.broadcast(*operands))
    return result / len(operands) if node.op_type == "Mean" else result


@converter("BitShift")
def bit_shift(node: Node, x: Variable, y: Variable) -> Variable:
    left = node.choice("direction", "LEFT", "RIGHT") == "LEFT"
    return (ops.bitwise_left_shift if left else ops.bitwise_right_shift)(*node.broadcast(x, y))


@converter("Mod")
def mod(node: Node, x: Variable, y: Variable) -> Variable:
    return (ops.fmod if node["fmod"] else ops.remainder)(*node.broadcast(x, y))


@converter("Pow")
def power(node: Node, x: Variable, y: Variable) -> Variable:
    """The exponent has a type of its own, and keeps all its digits: one of them says the sign."""
    is_lone = y.shape in ((), (1,) * min(x.ndim, 1))
    fixed = node.constant(y) if is_float(x.dtype) and is_lone else None
    if fixed is not None and _fits(fixed, computing_dtype(x.dtype)):
        return ops.pow(x, float(fixed.item()))
    dtype = widest(node, x, y) if is_float(x.dtype) == is_float(y.dtype) else FLOAT64
    return ops.cast(ops.pow(*cast_all(dtype, *_broadcast(node, x, y))), x.dtype)


def _fits(number: Array, dtype: DType) -> bool:
    with np.errstate(over="ignore"):
        return number.astype(dtype).item() == number.item()


@converter("Where")
def where(node: Node, condition: Variable, x: Variable, y: Variable) -> Variable:
    return ops.where(*node.broadcast(condition, x, y))


@converter("IsInf")
def is_inf(node: Node, x: Variable) -> Variable:
    positive, negative = bool(node["detect_positive"]), bool(node["detect_negative"])
    return ((x == math.inf) & positive) | ((x == -math.inf) & negative)


@converter("Cast", since=6)
def cast(node: Node, x: Variable) -> Variable:
    return ops.cast(x, node.dtype("to"))


@converter("CastLike")
def cast_like(node: Node, x: Variable, like: Variable) -> Variable:
    return ops.cast(x, like.dtype)


@converter("Clip")
def clip(
    node: Node, x: Variable, low: Variable | None = None, high: Variable | None = None
) -> Variable:
    if node.opset < 11:
        return ops.clip(x, node.get("min", -math.inf), node.get("max", math.inf))
    bounds = [None if bound is None else ops.reshape(bound, ()) for bound in (low, high)]
    return x if low is None and high is None else ops.clip(x, *bounds)
