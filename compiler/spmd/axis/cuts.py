"""Finds where to cut a marked axis, so that its parts pass through the ops that follow.

A projection to four heads of 16 features is cut between heads, even on three ranks. If it is three
projections in one, each of the three is cut. For that, axes that an op's labels tie together form
one *class*, and a reshape or a split into equal pieces says of which other classes one is made.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import TypeAlias

from ....framework import Block, CompositeOp, OperatorWithKernel, Variable
from ....framework.types.dims import Size, exact_quotient, product
from ....ops.control.blocks import ControlFlowOp
from ....ops.families import AxisOp
from ....ops.tensor.views import Reshape

Axis: TypeAlias = tuple[Variable, int]
Factor: TypeAlias = Axis | int  # A number stands for so many pieces, which are not to be divided.


def _size(factor: Factor) -> Size:
    return factor if isinstance(factor, int) else factor[0].shape[factor[1]]


class Cuts:
    def __init__(self, graph: Block) -> None:
        from networkx.utils import UnionFind

        self._classes = UnionFind()
        self._factors: list[tuple[Axis, Sequence[Factor]]] = []
        self._needed_whole: list[Axis] = []
        self._visit(graph)
        self._made_of = {self._class(axis): x for axis, x in reversed(self._factors)}
        self._whole = set(map(self._class, self._needed_whole))

    def _class(self, axis: Axis) -> Hashable:
        return self._classes[axis[0].serial, axis[1]]

    def _tie(self, *axes: Axis) -> None:
        alike = [x for x in axes if _size(x) == _size(axes[0])]
        self._classes.union(*((x.serial, axis) for x, axis in alike))

    def _tie_last_axes(self, first: Variable, second: Variable) -> None:
        for back in range(1, 1 + min(first.ndim, second.ndim)):
            self._tie((first, first.ndim - back), (second, second.ndim - back))

    def _visit(self, block: Block) -> None:
        for op in block.ops:
            if isinstance(op, ControlFlowOp | CompositeOp):
                for inner in op.blocks():
                    self._visit(inner)
                    pairs = [*zip(op.inputs[::-1], inner.inputs[::-1], strict=False)]
                    pairs += zip(op.outputs, inner.outputs, strict=False)
                    for pair in pairs:
                        self._tie_last_axes(*pair)
            elif isinstance(op, Reshape):
                self._visit_reshape(op.inputs[0], op.outputs[0])
            elif op.writes_state:
                self._tie_last_axes(*op.inputs)
            elif op.inputs and op.outputs:
                self._visit_labels(op)

    def _visit_labels(self, op: OperatorWithKernel) -> None:
        labels, by_label = op.axis_labels(), dict[Hashable, list[Axis]]()
        sides = [*labels.inputs, *[labels.output] * len(op.outputs)] if labels else []
        for x, own in zip((*op.inputs, *op.outputs), sides, strict=False):
            for axis, label in enumerate(own):
                by_label.setdefault(label, []).append((x, axis))
        unlabelled = by_label.pop(None, [])
        for axes in by_label.values():
            self._tie(*axes)
        if isinstance(op, AxisOp) and op.run_lengths() is not None:
            shortest = min(unlabelled, key=lambda x: _size(x) if isinstance(_size(x), int) else 0)
            self._tie(shortest, *unlabelled)
            for axis in unlabelled:
                pieces = exact_quotient(_size(axis), _size(shortest))
                if isinstance(pieces, int) and pieces > 1:
                    self._factors.append((axis, [pieces, shortest]))
        elif isinstance(op, AxisOp):
            self._needed_whole += unlabelled

    def _visit_reshape(self, x: Variable, out: Variable) -> None:
        for ours, theirs in _matching_runs(x, out):
            if len(ours) == len(theirs) == 1:
                self._tie(*ours, *theirs)
            elif 1 in (len(ours), len(theirs)):
                one, many = sorted((ours, theirs), key=len)
                self._factors.append((one[0], many))

    def cut(self, x: Variable, axis: int) -> tuple[Size, Size]:
        """The number of things that the ranks divide along that axis, and the size of each."""
        return self._cut((x, axis)) or (x.shape[axis], 1)

    def _cut(self, axis: Factor) -> tuple[Size, Size] | None:
        if isinstance(axis, int) or self._class(axis) in self._whole:
            return None
        factors = self._made_of.get(self._class(axis), ())
        for at, factor in enumerate(factors):
            if (found := self._cut(factor)) and found[0] != 1:
                return found[0], found[1] * product(map(_size, factors[at + 1 :]))
        return None if factors else (_size(axis), 1)


def _matching_runs(x: Variable, out: Variable) -> Iterator[tuple[list[Axis], list[Axis]]]:
    """The shortest runs of axes on both sides of a reshape that hold the same elements."""
    left, right = ([(y, at) for at, size in enumerate(y.shape) if size != 1] for y in (x, out))
    while left and right and 0 not in x.shape:
        ours, theirs = [left.pop(0)], [right.pop(0)]
        while (own := product(map(_size, ours))) != (other := product(map(_size, theirs))):
            run, rest = (ours, left) if exact_quotient(other, own) is not None else (theirs, right)
            if not rest:
                return
            run.append(rest.pop(0))
        yield ours, theirs
