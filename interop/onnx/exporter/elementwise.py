"""Rules for the primitives that work element by element."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from .... import ops
from ....framework import OperatorWithKernel as Op
from ....framework import Variable
from ....framework.types.dtypes import BOOL, FLOAT32, FLOAT64, INT64, is_float, is_half, is_integer
from ....ops import cast, exp, log, log1p, sqrt, where
from ....ops.tensor.creation import Cast
from ..names import BINARY, COMPARISONS, UNARY
from .rules import known_number, node, result, rule, widened

_SAME = UNARY | BINARY | {"divide": "Div", "log": "Log", "tanh": "Tanh"}


@rule(*_SAME)
def _same(op: Op, *inputs: Variable) -> Variable:
    return result(op, _SAME[op.type], *inputs)


@rule(*COMPARISONS)
def _compare(op: Op, x: Variable, y: Variable) -> Variable:
    return result(op, COMPARISONS[op.type], x, y, dtype=BOOL)


@rule("not_equal")
def _not_equal(op: Op, x: Variable, y: Variable) -> Variable:
    return ~(x == y)


@rule("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not", widens=False)
def _bitwise(op: Op, *inputs: Variable) -> Variable:
    kind = op.type.removeprefix("bitwise_").title()
    return result(op, kind if inputs[0].dtype == BOOL else f"Bitwise{kind}", *inputs)


@rule("where", widens=False)
def _where(op: Op, condition: Variable, x: Variable, y: Variable) -> Variable:
    x, y = widened(x), widened(y)
    return result(op, "Where", condition, x, y, dtype=x.dtype)


@rule("cast", widens=False)
def _cast(op: Cast, x: Variable) -> Variable:
    if is_float(x.dtype) and is_integer(op.dtype):  # What is too large wraps around.
        x = node("Cast", widened(x), dtype=INT64, to=INT64)
    elif x.dtype != FLOAT32 and (is_half(x.dtype) or is_half(op.dtype)):
        x = node("Cast", x, dtype=FLOAT32, to=FLOAT32)
    return x if x.dtype == op.dtype else node("Cast", x, dtype=op.dtype, to=op.dtype)


# Division and powers


@rule("trunc")
def _trunc(op: Op, x: Variable) -> Variable:
    return where(x > 0, ops.floor(x), ops.ceil(x))


def _divisor(op: Op, y: Variable) -> Variable:
    """Integers with 1 for 0, which ONNX refuses, and for -1, by which a quotient may overflow."""
    return y if (known_number(op.inputs[1]) or 0) > 0 else where((y == 0) | (y == -1), 1, y)


def _rounded_up(rest: Variable, y: Variable) -> Variable:
    """Where a division that rounds towards 0, and leaves `rest`, does not round down."""
    return (rest != 0) & ((rest < 0) ^ (y < 0))


@rule("remainder")
def _remainder(op: Op, x: Variable, y: Variable) -> Variable:
    if is_integer(x.dtype):
        return result(op, "Mod", x, _divisor(op, y))
    rest = result(op, "Mod", x, y, fmod=1)
    return where(_rounded_up(rest, y), rest + y, rest)


@rule("floor_divide")
def _floor_divide(op: Op, x: Variable, y: Variable) -> Variable:
    if is_integer(x.dtype):
        divisor = _divisor(op, y)
        quotient = result(op, "Div", x, divisor)
        quotient = quotient - cast(_rounded_up(x - quotient * divisor, y), x.dtype)
        return quotient if divisor is y else where(divisor == y, quotient, x * y)
    rest = result(op, "Mod", x, y, fmod=1)
    quotient = (x - rest) / y - cast(_rounded_up(rest, y), x.dtype)
    whole = ops.floor(quotient)
    return where(y == 0, x / y, where(quotient - whole > 0.5, whole + 1, whole))


@rule("pow")
def _pow(op: Op, x: Variable, y: Variable) -> Variable:
    if is_float(x.dtype):
        return result(op, "Pow", x, y)

    # onnxruntime takes integers through float64, so square and multiply.
    def step(power: Variable, base: Variable, rest: Variable) -> list[Variable]:
        return [where(rest & 1 == 1, power * base, power), base * base, rest // 2]

    first = [ops.ones(op.outputs[0].shape, x.dtype), x, where(y < 0, y & 1, y)]
    power, _, _ = ops.while_loop(lambda _, __, rest: ops.any(rest > 0), step, first)
    return where((y < 0) & (ops.abs(x) != 1), 0, power)


@rule("bitwise_left_shift", "bitwise_right_shift")
def _shift(op: Op, x: Variable, y: Variable) -> Variable:
    """By powers of 2, since ONNX shifts only unsigned integers."""
    x, left = cast(x, INT64), op.type == "bitwise_left_shift"
    within = (y >= 0) & (y < (64 if left else 63))
    power = ops.index_select(1 << np.arange(64, dtype=INT64), 0, where(within, y, 0))
    if left:
        return where(within, x * power, 0)
    return where(within, result(op, "Div", x & -power, power), -cast(x < 0, INT64))


# Functions that ONNX lacks


@rule("expm1")
def _expm1(op: Op, x: Variable) -> Variable:
    return ops.tanh(x / 2) * (exp(x) + 1)


@rule("log1p")
def _log1p(op: Op, x: Variable) -> Variable:
    """The quotient makes up for the rounding of `1 + x`."""
    total = 1 + x
    return where((total > 1) & (x < math.inf) | (total < 1), log(total) * (x / (total - 1)), x)


@rule("atan2")
def _atan2(op: Op, y: Variable, x: Variable) -> Variable:
    def is_negative(value: Variable) -> Variable:
        return (value < 0) | (1 / value < 0)

    rise, run = ops.abs(y), ops.abs(x)
    angle = ops.atan(where(rise == run, cast(rise > 0, x.dtype), rise / run))
    angle = where(is_negative(x), math.pi - angle, angle)
    return angle * cast(where(is_negative(y), -1, 1), x.dtype)


@rule("erfc")
def _erfc(op: Op, x: Variable) -> Variable:
    x = cast(x, FLOAT64)
    tail = _erfc_tail(ops.abs(x))
    return where(ops.abs(x) < 0.5, 1 - _erf_series(x), where(x < 0, 2 - tail, tail))


def _erf_series(x: Variable) -> Variable:
    """Taylor's, for `x` from -0.5 to 0.5."""
    total, square = 0.0, -x * x
    for n in reversed(range(13)):
        total = square * total + 2 / math.sqrt(math.pi) / (math.factorial(n) * (2 * n + 1))
    return x * total


def _erfc_tail(x: Variable) -> Variable:
    """From 0.5 up: the trapezoid rule, in steps of 1/2, on the integral of exp(-t²) / (t² + x²)."""
    x, squares = ops.minimum(x, 28), (np.arange(-13, 14) / 2) ** 2
    total = ops.sum(np.exp(-squares) / (ops.unsqueeze(x * x, -1) + squares), -1)
    pole = where(x < 2 * math.pi, 2 / (1 - exp(4 * math.pi * x)), 0)
    return exp(-x * x) * (x * total / (2 * math.pi)) + pole


# Functions that onnxruntime has for float32 alone


def _erf(x: Variable) -> Variable:
    return where(ops.abs(x) >= 0.5, ops.sign(x) * (1 - _erfc_tail(ops.abs(x))), _erf_series(x))


def _atan(x: Variable) -> Variable:
    """The float32 value, and the small angle that is left."""
    steep = ops.abs(x) > 1
    slope = where(steep, 1 / x, x)
    rough = cast(ops.atan(cast(slope, FLOAT32)), FLOAT64)
    sine, cosine = ops.sin(rough), ops.cos(rough)
    angle = rough + (slope * cosine - sine) / (cosine + slope * sine)
    return where(steep, ops.sign(x) * (math.pi / 2) - angle, angle)


def _cosh(x: Variable) -> Variable:
    root = exp(ops.abs(x) / 2)  # The whole power would overflow too early.
    return root / 2 * root + 0.5 / root / root


def _asinh(x: Variable) -> Variable:
    size = ops.abs(x)
    moderate = log1p(size + x * x / (1 + sqrt(1 + x * x)))
    return ops.sign(x) * where(size > 1e9, log(size) + math.log(2), moderate)


def _acosh(x: Variable) -> Variable:
    return where(x > 1e9, log(x) + math.log(2), log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1)))


_IN_FLOAT64: dict[str, Callable[[Variable], Variable]] = {
    "erf": _erf,
    "tan": lambda x: ops.sin(x) / ops.cos(x),
    "asin": lambda x: _atan(x / sqrt((1 - x) * (1 + x))),
    "acos": lambda x: 2 * _atan(sqrt((1 - x) / (1 + x))),
    "atan": _atan,
    "sinh": lambda x: ops.tanh(x) * _cosh(x),
    "cosh": _cosh,
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": lambda x: (log1p(x) - log1p(-x)) / 2,
}


@rule(*_IN_FLOAT64)
def _function(op: Op, x: Variable) -> Variable:
    return node(op.type.title(), x) if x.dtype == FLOAT32 else _IN_FLOAT64[op.type](x)
