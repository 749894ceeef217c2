"""Arithmetic, logic, comparisons, casts and activations."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from .... import ops
from ....framework.dtypes import FLOAT64, computing_dtype, is_float
from ....framework.variable import Variable
from ..node import Node, converter
from ..reading import dtype_of
from ..stacks import Passed

_UNARY = {
    **{
        name.capitalize(): getattr(ops, name)
        for names in (
            "abs neg reciprocal sqrt exp floor ceil round erf relu sigmoid",
            "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh expm1 log1p",
        )
        for name in names.split()
    },
    "IsNaN": ops.isnan,
    "Sign": lambda x: ops.where(ops.isnan(x), x, ops.sign(x)) if is_float(x.dtype) else ops.sign(x),
    "Not": ops.logical_not,
    "BitwiseNot": ops.bitwise_not,
    "HardSwish": ops.hardswish,
    "Softplus": ops.softplus,
    "Softsign": lambda x: x / (1 + abs(x)),
}
_BINARY: dict[str, Callable[[Variable, Variable], Variable]] = {
    "Add": ops.add,
    "Sum": ops.add,
    "Sub": ops.subtract,
    "Mul": ops.multiply,
    "Div": lambda x, y: ops.divide(x, y, rounding_mode=None if is_float(x.dtype) else "trunc"),
    "Max": ops.maximum,
    "Min": ops.minimum,
    "And": ops.logical_and,
    "Or": ops.logical_or,
    "Xor": ops.logical_xor,
    "BitwiseAnd": ops.bitwise_and,
    "BitwiseOr": ops.bitwise_or,
    "BitwiseXor": ops.bitwise_xor,
    "Equal": ops.equal,
    "Less": ops.less,
    "LessOrEqual": ops.less_equal,
    "Greater": ops.greater,
    "GreaterOrEqual": ops.greater_equal,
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


@converter(*_BINARY)
def binary(node: Node, *operands: Variable) -> Variable:
    return functools.reduce(_BINARY[node.op_type], node.broadcast(*operands))


@converter("Mean")
def mean(node: Node, *operands: Variable) -> Variable:
    return functools.reduce(ops.add, node.broadcast(*operands)) / len(operands)


@converter("BitShift")
def bit_shift(node: Node, x: Variable, y: Variable) -> Variable:
    left = node.choice("direction", "LEFT", "RIGHT") == "LEFT"
    return (ops.bitwise_left_shift if left else ops.bitwise_right_shift)(*node.broadcast(x, y))


@converter("Mod")
def mod(node: Node, x: Variable, y: Variable) -> Variable:
    return (ops.fmod if node["fmod"] else ops.remainder)(*node.broadcast(x, y))


@converter("Pow")
def power(node: Node, x: Variable, y: Variable) -> Variable:
    is_lone = y.shape in ((), (1,) * min(x.ndim, 1))
    if is_float(x.dtype) and is_lone and (fixed := node.constant(y)) is not None:
        return ops.pow(x, float(fixed.item()))
    dtype = x.dtype if is_float(x.dtype) or not is_float(y.dtype) else FLOAT64
    base, exponent = (ops.cast(v, computing_dtype(dtype)) for v in node.broadcast(x, y))
    return ops.cast(ops.pow(base, exponent), x.dtype)


@converter("Where")
def where(node: Node, condition: Variable, x: Variable, y: Variable) -> Variable:
    return ops.where(*node.broadcast(condition, x, y))


@converter("IsInf")
def is_inf(node: Node, x: Variable) -> Variable:
    positive, negative = bool(node["detect_positive"]), bool(node["detect_negative"])
    return ((x == math.inf) & positive) | ((x == -math.inf) & negative)


@converter("Cast")
def cast(node: Node, x: Variable) -> Variable:
    return ops.cast(x, dtype_of(node["to"]))


@converter("CastLike")
def cast_like(node: Node, x: Variable, like: Variable) -> Variable:
    return ops.cast(x, like.dtype)


@converter("Clip")
def clip(
    node: Node, x: Variable, low: Variable | None = None, high: Variable | None = None
) -> Variable:
    if node.opset < 11:
        return ops.clip(x, node.get("min"), node.get("max"))
    bounds = [None if bound is None else ops.reshape(bound, ()) for bound in (low, high)]
    return x if low is None and high is None else ops.clip(x, *bounds)


@converter("LeakyRelu")
def leaky_relu(node: Node, x: Variable) -> Variable:
    return ops.leaky_relu(x, node["alpha"])


@converter("PRelu")
def prelu(node: Node, x: Variable, slope: Variable) -> Variable:
    return ops.where(x > 0, x, x * ops.expand(slope, x.shape))


@converter("Elu")
def elu(node: Node, x: Variable) -> Variable:
    return ops.elu(x, node["alpha"])


@converter("Selu")
def selu(node: Node, x: Variable) -> Variable:
    return ops.elu(x, node["alpha"]) * node["gamma"]


@converter("HardSigmoid")
def hard_sigmoid(node: Node, x: Variable) -> Variable:
    return ops.clip(x * node["alpha"] + node["beta"], 0, 1)


@converter("Shrink")
def shrink(node: Node, x: Variable) -> Variable:
    """Its function would round the attributes for integers, where only the result should be."""
    real = x if is_float(x.dtype) else ops.cast(x, FLOAT64)
    limit, bias = node["lambd"], node["bias"]
    above = ops.where(real > limit, real - bias, 0)
    return ops.cast(ops.where(real < -limit, real + bias, above), x.dtype)


@converter("Gelu")
def gelu(node: Node, x: Variable) -> Variable:
    return ops.gelu(x, node.choice("approximate", "none", "tanh"))
