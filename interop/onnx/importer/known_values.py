"""The values that are known while a model is imported: constants, and arithmetic on shapes.

Converters build ordinary ops for everything. When one needs a value, such as the shape for a
reshape, the ops that lead to it are evaluated here, and what nothing else reads is dropped later.
An array of dtype object holds whole numbers, dims, and None for an element that only a run knows.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from ....framework import Block, CompositeOp, OperatorWithKernel, Variable
from ....framework.io.stored import StoredArray
from ....framework.operator import is_ours
from ....framework.runtime.interpreter import Run
from ....framework.types import dims
from ....framework.types.dims import Dim, Size
from ....framework.types.dtypes import BOOL, Array, DType, is_float, widened
from ....ops.control.blocks import ControlFlowOp

Known: TypeAlias = "Array | None"

_MAX_ELEMENTS = 1 << 16  # of a constant that is computed
_MAX_HELD = 1 << 24  # elements of all those together
_MAX_SYMBOLIC = 256  # elements of an array that holds dims
_MAX_TEXT = 1000  # the length of a dim's expression, which a few products can double and double


def _less(x: Size, y: Size) -> Size:
    """1 or 0, which for dims is an expression unless their signs decide it."""
    if dims.is_at_most(y, x) or dims.is_at_most(x + 1, y):
        return int(not dims.is_at_most(y, x))
    return dims.minimum(dims.maximum(y - x, 0), 1)


def _not_equal(x: Size, y: Size) -> Size:
    return _less(x, y) + _less(y, x)


def _trunc_divide(x: Size, y: Size) -> Size | None:
    if y == 0 or not dims.is_at_most(0, y):
        return None
    if dims.is_at_most(0, x) or dims.exact_quotient(x, y) is not None:
        return x // y
    return dims.maximum(x, 0) // y - dims.maximum(-x, 0) // y


# What an op does to one element of each input. Bools are 0 and 1.
_RULES: dict[str, Callable[..., Size | None]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": dims.exact_quotient,
    "negative": lambda x: -x,
    "abs": lambda x: dims.maximum(x, -x),
    "maximum": dims.maximum,
    "minimum": dims.minimum,
    "trunc_divide": _trunc_divide,
    "floor_divide": lambda x, y: None if y == 0 else x // y,
    "remainder": lambda x, y: None if y == 0 else x % y,
    "less": _less,
    "greater": lambda x, y: _less(y, x),
    "less_equal": lambda x, y: 1 - _less(y, x),
    "greater_equal": lambda x, y: 1 - _less(x, y),
    "equal": lambda x, y: 1 - _not_equal(x, y),
    "not_equal": _not_equal,
    "logical_not": lambda x: 1 - x,
    "logical_and": dims.minimum,
    "logical_or": dims.maximum,
    "where": lambda holds, x, y: y + holds * (x - y),
    **dict.fromkeys(("floor", "ceil", "round", "trunc", "check"), lambda x, *_: x),
}
_COMBINERS = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}


def unwieldy(sizes: Sequence[Size | None]) -> set[Dim]:
    """The dims of a shape whose expressions, or whose product, would soon be too long to handle."""
    found = [size for size in sizes if isinstance(size, Dim)]
    crowded = math.prod(len(size.terms) for size in found) > _MAX_SYMBOLIC
    return {
        s for s in found if (crowded and s.terms[1:]) or (not s.name and len(str(s)) > _MAX_TEXT)
    }


class KnownValues:
    """Evaluates variables. `given` has values for some that no op makes."""

    def __init__(self, given: Mapping[Variable, Array | StoredArray]) -> None:
        self.given = given
        self.used: set[Variable] = set()  # all that the values which were handed out rest on
        self._values: dict[Variable, Known] = {}
        self._room = _MAX_HELD

    def value(self, wanted: Variable) -> Known:
        values, stack = self._values, [wanted]
        while stack:
            if (x := stack[-1]) in values:
                stack.pop()
            elif pending := [y for y in _sources(x) if y not in values]:
                stack.extend(pending)
            elif x.op:
                values.update(zip(x.op.outputs, self._results(x.op), strict=True))
            else:
                given = as_array(self.given[x], x) if x in self.given else None
                values[x] = next((values[y] for y in _sources(x)), given)
        stack = [wanted]
        while stack:
            if (x := stack.pop()) not in self.used and values[x] is not None:
                self.used.add(x)
                stack.extend(_sources(x))
        return values[wanted]

    def _results(self, op: OperatorWithKernel) -> Sequence[Known]:
        cost = sum(map(_count, op.outputs)) if op.type != "constant" else 0
        if not _is_evaluable(op) or cost > max(self._room, _MAX_SYMBOLIC):
            return [None] * len(op.outputs)
        results = _apply(op, [self._values[x] for x in op.inputs])
        self._room -= sum(x.size for x in results if x is not None and cost)
        return results


def as_array(value: Array | StoredArray, x: Variable) -> Array:
    return value(x) if isinstance(value, StoredArray) else value


def _sources(x: Variable) -> Sequence[Variable]:
    """What `x` is computed from, or the variable of an enclosing block that it stands for."""
    if x.op:
        return x.op.inputs if _is_evaluable(x.op) else ()
    return [] if (origin := x.block.origin(x)) is x else [origin]


def _count(x: Variable) -> float:
    return math.inf if dims.symbols_of(x.shape) else math.prod(map(int, x.shape))


def _is_evaluable(op: OperatorWithKernel) -> bool:
    """Whether evaluating it is cheap, and gives the same in every run and every mode."""
    if op.random or op.communicates or isinstance(op, ControlFlowOp) or not is_ours(type(op)):
        return False
    return op.type == "constant" or all(_count(x) <= _MAX_ELEMENTS for x in op.outputs)


def _apply(op: OperatorWithKernel, inputs: Sequence[Known]) -> Sequence[Known]:
    arrays = [x for x in inputs if x is not None and x.dtype != object]
    plain = len(arrays) == len(inputs) and not op.symbols
    if isinstance(op, CompositeOp) and (plain or op.type not in _RULES):
        return _call(op.body, inputs)
    if plain:
        return Run().apply(op, arrays)
    is_large = any(_count(x) > _MAX_SYMBOLIC for x in (*op.inputs, *op.outputs))
    is_hopeless = is_large or (inputs and all(x is None for x in inputs))
    if is_hopeless or not (results := _symbolic(op, list(map(_as_objects, op.inputs, inputs)))):
        return [None] * len(op.outputs)
    return [_settled(np.asarray(r, object), x) for r, x in zip(results, op.outputs, strict=True)]


def _call(body: Block, inputs: Sequence[Known]) -> list[Known]:
    values = dict(zip(body.inputs, inputs, strict=True))
    for op in body.ops:
        found = _apply(op, [values[x] for x in op.inputs]) if _is_evaluable(op) else ()
        values.update(zip(op.outputs, found or [None] * len(op.outputs), strict=True))
    return [values[x] for x in body.outputs]


def _symbolic(op: Any, inputs: list[Array]) -> Sequence[Any] | None:
    """The results of an op on arrays of objects, or None if it has no rule for them."""
    if op.type == "full":
        return [np.full(op.shape, op.value, object)]
    if op.type == "gather":
        if not all(isinstance(index, int) for index in inputs[1].flat):
            return None
        inputs[1] = inputs[1].astype(np.int64)
    if (op.is_view or op.type in ("concat", "gather")) and not op.symbols:
        result = op.kernel(np, *inputs)
        return result if op.gives_tuple else [result]
    if op.type in _COMBINERS and inputs[0].size:
        combine = _elementwise(_RULES[_COMBINERS[op.type]], 2)
        reduce = functools.partial(combine.reduce, keepdims=True)
        return [functools.reduce(reduce, op.axes, inputs[0]).reshape(op.outputs[0].shape)]
    rule = _cast_rule(op.dtype) if op.type == "cast" else _RULES.get(op.type)
    return rule and [_elementwise(rule, len(inputs))(*inputs)]


def _cast_rule(dtype: DType) -> Callable[[Size], Size | None] | None:
    """A size is taken to survive in 32 bits."""
    if dtype == BOOL:
        return lambda x: _not_equal(x, 0)
    return (lambda x: x) if dtype.itemsize >= 4 else None


def _elementwise(rule: Callable[..., Size | None], count: int) -> np.ufunc:
    def apply(*elements: Any) -> Size | None:
        result = None if any(x is None for x in elements) else rule(*elements)
        return None if isinstance(result, Dim) and len(str(result)) > _MAX_TEXT else result

    return np.frompyfunc(apply, count, 1)


def _as_objects(x: Variable, known: Known) -> Array:
    """A float counts only if it is whole."""
    if known is None:
        return np.full(tuple(map(int, x.shape)), None, object)
    if known.dtype == object:
        return known
    numbers = widened(known).ravel().tolist()
    whole = [int(n) if math.isfinite(n) and n == int(n) else None for n in numbers]
    return np.array(whole, object).reshape(known.shape)


def _settled(array: Array, x: Variable) -> Known:
    """An array of objects in its plainest form."""
    if all(element is None for element in array.flat) and array.size:
        return None
    if any(isinstance(n, int) and not -(2**63) <= n < 2**63 for n in array.flat):
        return None
    if all(isinstance(element, int) for element in array.flat):
        return array.astype(np.float64 if is_float(x.dtype) else np.int64).astype(x.dtype)
    return array
