"""Recognises GELU and the norms, however their products and sums are bracketed."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from ....framework import Variable
from ....framework.types.dtypes import FLOAT32, FLOAT64
from ....ops.math.arithmetic import Add, Divide, Multiply, Subtract
from ....ops.math.exponential import Erf, Sqrt
from ....ops.math.powers import FixedPow, Reciprocal, Rsqrt
from ....ops.math.trigonometry import Tanh
from ....ops.neural.activations import GELU_CUBIC, gelu
from ....ops.neural.normalization import layer_norm, rms_norm
from ....ops.reduce.reduction import Mean
from ....ops.reduce.statistics import Var
from ....ops.tensor.creation import Constant, Full

DEEPEST = 5  # in ops, of a polynomial

# Each product of variables, in any order, with its coefficient.
Polynomial: TypeAlias = Mapping[tuple[Variable, ...], float]


@dataclass(frozen=True)
class Match:
    """`build()` makes from `leaves` what the pieces make."""

    leaves: Sequence[Variable]
    core: Variable  # the costly piece. If others still need it, nothing would be gained.
    build: Callable[[], Variable]
    # It checks an assumption about values. A run in which that fails is repeated with the pieces.
    assumes: bool = False


def _number(x: Variable) -> float | None:
    value = x.op.value if isinstance(x.op, (Constant, Full)) and not x.op.symbols else None
    return None if value is None or math.prod(x.shape) != 1 else float(np.asarray(value).item())


def _sorted(factors: Sequence[Variable]) -> tuple[Variable, ...]:
    return tuple(sorted(factors, key=id))


def _expanded(y: Variable, unknown: Variable | None, depth: int = DEEPEST) -> Polynomial:
    """`y` with its sums and products multiplied out, as far as the `unknown`."""
    if (value := _number(y)) is not None:
        return {(): value}
    match op := None if y is unknown or not depth else y.op:
        case Divide() if divisor := _number(op.inputs[1]):
            parts = [_expanded(op.inputs[0], unknown, depth - 1), {(): 1 / divisor}]
        case FixedPow(exponent=2 | 3):
            parts = [_expanded(op.inputs[0], unknown, 0)] * int(op.exponent)
        case Add() | Multiply():
            parts = [_expanded(x, unknown, depth - 1) for x in op.inputs]
        case _:
            return {(y,): 1}
    found: dict[tuple[Variable, ...], float] = defaultdict(float)
    if isinstance(op, Add):
        for term, coefficient in itertools.chain(*(part.items() for part in parts)):
            found[term] += coefficient
    else:
        for choice in itertools.product(*(part.items() for part in parts)):
            terms, coefficients = zip(*choice, strict=True)
            found[_sorted(sum(terms, ()))] += math.prod(coefficients)
    return found


def _equals(y: Variable, unknown: Variable, polynomial: Polynomial) -> bool:
    """To the rounding of its constants."""
    found, tolerance = _expanded(y, unknown), 2 * float(np.finfo(y.dtype).eps)
    return len(found) == len(polynomial) and all(
        math.isclose(found.get(_sorted(term), 0), coefficient, rel_tol=tolerance)
        for term, coefficient in polynomial.items()
    )


def _factors(y: Variable, depth: int = 2) -> Iterator[Variable]:
    """All that its products multiply, and the products among those."""
    for x in y.op.inputs if depth and isinstance(y.op, (Multiply, Divide)) else ():
        yield x
        yield from _factors(x, depth - 1)


def match_gelu(y: Variable) -> Match | None:
    if y.dtype not in (FLOAT32, FLOAT64):
        return None
    factors = list(_factors(y))
    terms = (x for total in factors if isinstance(total.op, Add) for x in total.op.inputs)
    for gate in (x for term in terms for x in (term, *_factors(term, 1))):
        for x in factors if isinstance(gate.op, (Erf, Tanh)) else ():
            assert gate.op is not None
            slope, is_exact = math.sqrt(2 / math.pi), isinstance(gate.op, Erf)
            inner = {(x,): 0.5**0.5} if is_exact else {(x,): slope, (x,) * 3: slope * GELU_CUBIC}
            outer = {(x,): 0.5, (x, gate): 0.5}
            if x.type == y.type and _equals(y, x, outer) and _equals(gate.op.inputs[0], x, inner):
                return Match([x], gate, lambda x=x, e=is_exact: gelu(x, "none" if e else "tanh"))
    return None


def _over_a_root(y: Variable) -> Iterator[tuple[Variable, Variable]]:
    """Each `x` and `square` for which it is `x / sqrt(square)`."""
    if isinstance(y.op, Divide) and isinstance(root := y.op.inputs[1].op, Sqrt):
        yield y.op.inputs[0], root.inputs[0]
    for x, factor in itertools.permutations(y.op.inputs if isinstance(y.op, Multiply) else (), 2):
        match op := factor.op:
            case Rsqrt() | FixedPow(exponent=-0.5):
                yield x, op.inputs[0]
            case Reciprocal() | Divide() if isinstance(root := op.inputs[-1].op, Sqrt):
                if isinstance(op, Reciprocal) or _number(op.inputs[0]) == 1:
                    yield x, root.inputs[0]


def match_norm(y: Variable) -> Match | None:
    """The weight and the bias stay ops of their own."""
    for x, square in _over_a_root(y) if y.dtype in (FLOAT32, FLOAT64) else ():
        terms = square.op.inputs if isinstance(square.op, Add) else ()
        for moment, small in itertools.permutations(terms, 2):
            op, eps = moment.op, _number(small)
            if not isinstance(op, (Mean, Var)) or eps is None or not 0 <= eps < math.inf:
                continue
            first = x.ndim - len(op.axes)
            if not (op.axes == tuple(range(first, x.ndim)) != () and op.keepdims):
                continue
            raw = _before_centering(x, op.axes)
            if isinstance(op, Var):
                fits = op.inputs[0] is raw and op.correction == 0
            else:
                fits = _equals(op.inputs[0], x, {(x, x): 1})
            if fits and x.type == y.type and x.shape == op.inputs[0].shape:
                return _norm(x if raw is None else raw, raw is not None, first, eps, moment)
    return None


def _norm(x: Variable, centers: bool, first_axis: int, eps: float, moment: Variable) -> Match:
    norm = layer_norm if centers else rms_norm
    return Match([x], moment, lambda: norm(x, x.shape[first_axis:], eps=eps))


def _before_centering(x: Variable, axes: tuple[int, ...]) -> Variable | None:
    if not (isinstance(x.op, Subtract) and isinstance(mean := x.op.inputs[1].op, Mean)):
        return None
    raw = x.op.inputs[0]
    return raw if mean.inputs[0] is raw and mean.axes == axes and mean.keepdims else None
