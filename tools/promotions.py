"""Finding values that were rounded to float32, and then go into work in float64."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from ..framework import Block, CompositeOp, Variable
from ..framework import OperatorWithKernel as Op
from ..framework.context import Role
from ..framework.errors import Error
from ..framework.operator import is_ours
from ..framework.types.dtypes import FLOAT32, FLOAT64, Array, is_float
from ..interop.onnx.importer.known_values import KnownValues
from ..ops.control.blocks import ControlFlowOp
from ..ops.tensor.creation import Cast, Full

_GIVE_WHOLE = {"floor", "ceil", "round", "trunc", "sign"}
_KEEP_WHOLE = {"add", "subtract", "multiply", "sum", "cumsum"}
_KEEP_EXACT = {"negative", "abs", "maximum", "minimum", "max", "min", "where"}


class _Digits(enum.IntEnum):
    WHOLE = 0  # Sums and products of such numbers are exact too.
    EXACT = 1  # as it was fed or stored
    ROUNDED = 2


class Promotions:
    """`found` has each cast that promotes a rounded value, with the op whose block it is in."""

    def __init__(self, block: Block) -> None:
        self.found: list[tuple[Op, Op]] = []
        self._digits: dict[Variable, _Digits] = {}
        self._known = KnownValues({})
        for op in block.ops:
            if op.role is Role.FORWARD:
                self._follow(op)
        self._search(block, None)

    def _digits_of(self, x: Variable) -> _Digits:
        return self._digits.get(x, _Digits.EXACT) if is_float(x.dtype) else _Digits.WHOLE

    def _follow(self, op: Op) -> None:
        for block in op.blocks():
            given = op.inputs[len(op.inputs) - len(block.inputs) :]
            self._digits.update(zip(block.inputs, map(self._digits_of, given), strict=True))
            carries = block.inputs[: getattr(op, "carries", 0)]
            self._digits.update(dict.fromkeys(carries, _Digits.ROUNDED))
            for inner in block.ops:
                self._follow(inner)
        for at, y in enumerate(op.outputs):
            self._digits[y] = self._rule(op, at)
            with suppress(Error):  # A constant is exact or not by its values.
                known = None if isinstance(op, Full) else self._known.value(y)
                if known is not None and known.dtype != object:
                    self._digits[y] = _digits_in(known)

    def _rule(self, op: Op, at: int) -> _Digits:
        worst = max(map(self._digits_of, op.inputs), default=_Digits.WHOLE)
        if blocks := list(op.blocks()):
            results = (b.outputs[at] for b in blocks if at < len(b.outputs))
            return max(map(self._digits_of, results), default=_Digits.WHOLE)
        if isinstance(op, Full):
            return _digits_of_number(op.value, op.outputs[0])
        if op.type in _GIVE_WHOLE or (op.type in _KEEP_WHOLE and worst is _Digits.WHOLE):
            return _Digits.WHOLE
        if isinstance(op, Cast):
            narrows = op.dtype.itemsize < op.inputs[0].dtype.itemsize
            return _Digits.ROUNDED if narrows and worst is not _Digits.WHOLE else worst
        return worst if op.only_moves or op.type in _KEEP_EXACT else _Digits.ROUNDED

    def _search(self, block: Block, outer: Op | None) -> None:
        """A cast promotes if its result meets float64, or leaves a loop's body or a branch."""
        meeting = set(block.outputs if isinstance(outer, ControlFlowOp) else ())
        for op in (op for op in block.ops if op.role is not Role.BACKWARD):
            meeting.update(x for x in op.inputs if _meets_float64(x, op.inputs))
        for op in (op for op in block.ops if op.role is Role.FORWARD):
            if isinstance(op, Cast) and op.dtype == FLOAT64 and op.outputs[0] in meeting:
                (x,) = op.inputs
                if x.dtype != FLOAT64 and self._digits_of(x) is _Digits.ROUNDED:
                    self.found.append((op, outer or op))
            elif not _widens_by_itself(op):
                for inner in op.blocks():
                    self._search(inner, op)


def _widens_by_itself(op: Op) -> bool:
    """One of our composites that is given no float64 uses it only to be more exact."""
    is_given = any(x.dtype == FLOAT64 for x in op.inputs)
    return isinstance(op, CompositeOp) and is_ours(type(op)) and not is_given


def _meets_float64(x: Variable, operands: Sequence[Variable]) -> bool:
    """A mere number does not count, since it would have followed a float32 tensor."""
    others = (y for y in operands if y is not x and y.dtype == FLOAT64)
    return any(y.ndim or not x.ndim or not isinstance(y.op, Full) for y in others)


def _digits_of_number(value: object, x: Variable) -> _Digits:
    if not isinstance(value, float) or value.is_integer() or not np.isfinite(value):
        return _Digits.WHOLE
    with np.errstate(over="ignore"):
        return _Digits.EXACT if float(x.dtype.type(value)) == value else _Digits.ROUNDED


def _digits_in(values: Array) -> _Digits:
    """A float32 whose last 8 bits are 0 is taken for exact, as 0.375 is and 0.1 is not."""
    values = values[np.isfinite(values)]
    if (values == np.floor(values.astype(FLOAT64))).all():
        return _Digits.WHOLE
    is_exact = values.dtype != FLOAT32 or not (values.view(np.uint32) & 0xFF).any()
    return _Digits.EXACT if is_exact else _Digits.ROUNDED
