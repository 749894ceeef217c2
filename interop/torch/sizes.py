"""PyTorch's symbolic sizes as dims, and its arithmetic on them."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch.utils._sympy import functions

from ... import ops
from ...framework import Variable
from ...framework.types import dims
from ...framework.types.dims import Dim, Size
from ...framework.types.dtypes import FLOAT64, INT64, is_float
from ...ops.math.weak import weakly_typed

_FOLDS: dict[Any, Callable[..., Size]] = {
    sympy.Add: operator.add,
    sympy.Mul: operator.mul,
    functions.FloorDiv: dims.floor_divide,
    functions.CleanDiv: dims.floor_divide,
    functions.Mod: operator.mod,
    functions.PythonMod: operator.mod,
    functions.Max: dims.maximum,
    functions.Min: dims.minimum,
}


class Symbols(dict[sympy.Expr, Size]):
    """The dims that stand for PyTorch's symbols."""

    def size(self, size: int | torch.SymInt | sympy.Expr) -> Size | None:
        """A size of PyTorch's as ours, or None if it uses a symbol or a function that we lack."""
        expression: Any = size.node.expr if isinstance(size, torch.SymInt) else size
        if isinstance(expression, (int, sympy.Integer)):
            return int(expression)
        if expression in self:
            return self[expression]
        parts: list[Any] = [self.size(part) for part in expression.args]
        if any(part is None for part in parts):
            return None
        if expression.is_Pow and isinstance(parts[1], int) and parts[1] > 0:
            return dims.product(parts[:1] * parts[1])
        fold = _FOLDS.get(expression.func)
        return fold and functools.reduce(fold, parts)

    def declare(self, size: int | torch.SymInt) -> Size:
        """`size`, as a new named dim if the known ones do not give it."""
        if (known := self.size(size)) is not None:
            return known
        assert isinstance(size, torch.SymInt)
        return self.setdefault(size.node.expr, dims.symbol(f"size_{len(self)}"))

    def excess(self, condition: Any) -> Size | None:
        """A size that is 0 just where a comparison of sizes holds."""
        if isinstance(condition, (sympy.And, sympy.Or)):
            parts: list[Any] = [self.excess(part) for part in condition.args]
            fold = dims.maximum if isinstance(condition, sympy.And) else dims.minimum
            return None if any(x is None for x in parts) else functools.reduce(fold, parts)
        is_comparison = getattr(condition, "is_Relational", False)
        if not is_comparison or (gap := self.size(condition.lhs - condition.rhs)) is None:
            return None
        distance = dims.maximum(gap, -gap)
        excesses = {"<=": gap, "<": gap + 1, ">=": -gap, ">": 1 - gap}
        excesses |= {"==": distance, "!=": 1 - distance}
        return dims.maximum(excesses[condition.rel_op], 0)


def as_number(x: Variable) -> Variable:
    """The one element of `x`, as a variable that acts like a Python number."""
    element = ops.reshape(x, ())
    if is_float(x.dtype):
        return weakly_typed(ops.stop_gradient(ops.cast(element, FLOAT64)))
    return weakly_typed(element if x.dtype == bool else ops.cast(element, INT64))


def _exact(x: Any) -> Variable:
    return ops.cast(x, FLOAT64)


def _whole(rounding: Callable[[Variable], Variable]) -> Callable[[Any], Variable]:
    return lambda x: as_number(ops.cast(rounding(_exact(x)), INT64))


def _extreme(
    of_sizes: Callable[..., Size], of_values: Callable[..., Variable]
) -> Callable[..., Any]:
    return lambda *xs: (of_sizes if all(isinstance(x, (int, Dim)) for x in xs) else of_values)(*xs)


def _power(x: Any, y: Any) -> Any:
    return dims.product([x] * y) if isinstance(x, Dim) and type(y) is int and y >= 0 else x**y


_OPERATORS = ("add", "sub", "mul", "floordiv", "mod", "truediv", "neg", "pos", "and_", "or_")
_TESTS = ("eq", "ne", "lt", "le", "gt", "ge")
_FUNCTIONS = ("sqrt", "sin", "cos", "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan", "log2")

# What a graph may call on numbers. Sizes stay sizes where they can, and else become variables.
ARITHMETIC: dict[Any, Callable[..., Any]] = {
    **{getattr(operator, name): getattr(operator, name) for name in _OPERATORS},
    **{getattr(operator, name): getattr(ops, name) for name in (*_TESTS, "abs")},
    **{getattr(torch, f"_sym_{name}"): getattr(ops, name) for name in _FUNCTIONS},
    operator.pow: _power,
    operator.lshift: ops.bitwise_left_shift,
    operator.rshift: ops.bitwise_right_shift,
    math.floor: _whole(ops.floor),
    math.ceil: _whole(ops.ceil),
    math.trunc: _whole(ops.trunc),
    round: _whole(ops.round),
    torch.sym_int: _whole(ops.trunc),
    torch.sym_float: lambda x: as_number(_exact(x)),
    torch.sym_not: ops.logical_not,
    torch.sym_ite: ops.where,
    torch.sym_sum: sum,
    torch.sym_max: _extreme(dims.maximum, ops.maximum),
    torch.sym_min: _extreme(dims.minimum, ops.minimum),
}
