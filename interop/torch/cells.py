"""Tensors that change in place, in a program whose variables never change.

A *cell* stands for one PyTorch tensor, and holds the variable that is its present value. The cell
of a view remembers how it was taken from its base. A write to the view gives the base a new value,
and the base's other views are then taken again when they are next read.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ... import ops
from ...framework import Variable
from ...framework.context import current_block
from ...framework.types.dims import product
from ...framework.types.dtypes import BOOL, is_float
from ...ops.tensor.axes import Flatten, Squeeze, Unsqueeze
from ...ops.tensor.creation import Identity, StopGradient, iota
from ...ops.tensor.views import Reshape, Slice, Transpose, pad_axis

View = Callable[[Variable], Variable]


class Cell:
    def __init__(self, value: Variable) -> None:
        self.first = self._value = value
        self.views: list[ViewCell] = []

    @property
    def was_written(self) -> bool:
        return self._value is not self.first

    def read(self) -> Variable:
        return self._value

    def write(self, value: Variable) -> None:
        self._value = value
        self._outdate_views()

    def _outdate_views(self) -> None:
        for view in self.views:
            if view.is_alias():
                view.is_stale = True
                view._outdate_views()


class ViewCell(Cell):
    """`is_alias` tells a view from a copy, which `reshape` may give. Only a write asks it."""

    def __init__(
        self, value: Variable, base: Cell, view: View, is_alias: Callable[[], bool]
    ) -> None:
        super().__init__(value)
        self._base, self._view, self.is_alias = base, view, functools.cache(is_alias)
        self.is_stale = False
        base.views.append(self)

    def read(self) -> Variable:
        if self.is_stale:
            self._value, self.is_stale = self._view(self._base.read()), False
        return self._value

    def write(self, value: Variable) -> None:
        if self.is_alias():
            self._base.write(written_through(self._base.read(), self._view, value))
        super().write(value)
        self.is_stale = False


def values_in(tree: Any) -> Any:
    """`tree`, with lists for its sequences and present values for its cells."""
    if isinstance(tree, (tuple, list)):
        return [values_in(x) for x in tree]
    return tree.read() if isinstance(tree, Cell) else tree


def unrecorded(old: Variable, new: Variable) -> Variable:
    """The value `new` with the gradient of `old`, as after a write that autograd does not see."""
    if not is_float(old.dtype):
        return new
    return ops.stop_gradient(new) - ops.where(ops.isfinite(old), ops.stop_gradient(old) - old, 0)


def written_through(base: Variable, view: View, value: Variable) -> Variable:
    """`base`, with `value` in the elements that `view` takes of it.

    The usual views are undone one op at a time, which leaves the compiler plain index arithmetic.
    """
    base = current_block().resolve(base)
    part, whole = view(base), value
    while part is not base and (op := part.op):
        source = op.inputs[0]
        if isinstance(op, StopGradient):
            whole = unrecorded(source, whole)
        elif isinstance(op, (Reshape, Identity, Squeeze, Unsqueeze, Flatten)):
            whole = ops.reshape(whole, source.shape)
        elif isinstance(op, Transpose):
            whole = ops.transpose(whole, [op.perm.index(axis) for axis in range(source.ndim)])
        elif isinstance(op, Slice):
            place = op.axis, op.start, source.shape[op.axis], op.step
            inside = pad_axis(ops.ones(part.shape, BOOL), *place)
            whole = ops.where(inside, pad_axis(whole, *place), source)
        else:
            positions = ops.flatten(view(ops.reshape(iota(product(base.shape)), base.shape)))
            return ops.reshape(
                ops.scatter(ops.flatten(base), 0, positions, ops.flatten(value)), base.shape
            )
        part = source
    return whole
