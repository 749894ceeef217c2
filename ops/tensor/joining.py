"""Joining tensors along an axis, and cutting one apart."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise

from ...framework import CompositeOp, Gradients, Variable, op_function, register
from ...framework.errors import ArgumentError, ShapeError
from ...framework.lowering import Builder, Value
from ...framework.types import dims, shapes
from ...framework.types.dims import Shape, Size
from ...framework.types.dtypes import Array, ArrayModule
from ...framework.types.shapes import ShapeLike, TensorType, as_axis, replaced
from ..families import AxisOp, ViewOp, require_same_shape
from ..operands import Operand, as_variable, promoted, require_dtype
from .creation import zeros
from .views import reshape


@register
class Concat(AxisOp):
    """The inputs one after another along an axis."""

    type = "concat"
    is_cheap = True
    only_moves = True

    def run_lengths(self) -> Sequence[str]:
        return ()

    def infer(self, first: Variable, *others: Variable) -> TensorType:
        self.linear_inputs = (tuple(range(1 + len(others))),)
        self.axis, shape = as_axis(self.axis, first.ndim), list(first.shape)
        for x in others:
            what = f"concat cannot join {first} and {x} along axis {self.axis}"
            if x.ndim != first.ndim:
                raise ShapeError(f"{what}: their ranks differ")
            for axis, size in enumerate(x.shape):
                if axis == self.axis:
                    shape[axis] += size
                else:
                    shape[axis] = self.require_equal(shape[axis], size, what)
        return TensorType(tuple(shape), require_dtype(self.type, "bif", first, *others))

    def kernel(self, xp: ArrayModule, *parts: Array) -> Array:
        return xp.concatenate(parts, self.axis)

    def grad(self, g: Variable, out: Variable, *parts: Variable) -> Gradients:
        return split_axis(g, self.axis, [x.shape[self.axis] for x in parts])

    def lower(self, b: Builder, *parts: Value) -> Value:
        return b.concatenate(self.outputs[0].shape, parts, self.axis)


def _tensors(op_type: str, tensors: Sequence[Operand]) -> list[Variable]:
    if not isinstance(tensors, (list, tuple)) or not tensors:
        raise ArgumentError(
            f"{op_type} needs a list of at least one tensor, as in {op_type}([x, y])"
        )
    return promoted(*tensors)


@op_function
def concat(tensors: Sequence[Operand], axis: int = 0) -> Variable:
    """The tensors one after another along `axis`."""
    return Concat(axis=axis)(*_tensors("concat", tensors))


@register
class Split(AxisOp, ViewOp):
    """The adjoint of `concat`: parts of the given sizes along an axis."""

    type = "split"
    sizes: Shape

    def run_lengths(self) -> Sequence[str]:
        return ("sizes",)

    def infer(self, x: Variable) -> tuple[TensorType, ...]:
        self.axis = as_axis(self.axis, x.ndim)
        what = f"split cannot cut axis {self.axis} of {x} into {list(self.sizes)}"
        if not self.sizes:
            raise ShapeError(what)
        self.require_equal(sum(self.sizes), x.shape[self.axis], what)
        return tuple(TensorType(replaced(x.shape, self.axis, size), x.dtype) for size in self.sizes)

    def kernel(self, xp: ArrayModule, x: Array) -> tuple[Array, ...]:
        return tuple(xp.split(x, list(accumulate(self.sizes[:-1])), self.axis))

    def grad(
        self, gs: Sequence[Variable | None], outs: Sequence[Variable], x: Variable
    ) -> Gradients:
        parts = [zeros(o.shape, o.dtype) if g is None else g for g, o in zip(gs, outs, strict=True)]
        return concat(parts, self.axis)

    def lower(self, b: Builder, x: Value) -> tuple[Value, ...]:
        def part(shape: Shape, start: Size) -> Value:
            return b.compute(shape, lambda i: x[replaced(i, self.axis, i[self.axis] + start)])

        starts = accumulate(self.sizes[:-1], initial=0)
        return tuple(map(part, [out.shape for out in self.outputs], starts))


def split_axis(x: Variable, axis: int, sizes: Sequence[Size]) -> tuple[Variable, ...]:
    return Split(axis=axis, sizes=tuple(sizes))(x)


def _parts(x: Variable, axis: int, size: Size, count: int) -> tuple[Variable, ...]:
    total = x.shape[axis]
    starts = [0, *(dims.minimum(size * part, total) for part in range(1, count)), total]
    return split_axis(x, axis, [stop - start for start, stop in pairwise(starts)])


@op_function
def split(x: Operand, split_size_or_sections: ShapeLike, axis: int = 0) -> tuple[Variable, ...]:
    """Parts along `axis`: of each size in a list, or of one size, with a smaller last part."""
    x, given = as_variable(x), split_size_or_sections
    if isinstance(given, (list, tuple)):
        return split_axis(x, axis, shapes.as_shape(given))
    size, total = shapes.as_size(given), x.shape[as_axis(axis, x.ndim)]
    if total != 0 and isinstance(size, int) and size < 1:
        raise ArgumentError(f"split needs a size of at least 1, not {size}")
    if not isinstance(count := dims.ceil_divide(total, size), int):
        count = dims.exact_quotient(total, size)
    if not isinstance(count, int):
        raise ShapeError(
            f"split cannot tell how many parts of size {size} axis {axis} of {x} has; "
            "list the sizes, or use og.chunk"
        )
    return _parts(x, axis, size, max(count, 1))


@op_function
def chunk(x: Operand, chunks: int, axis: int = 0) -> tuple[Variable, ...]:
    """`chunks` parts along `axis`, of which the last may be smaller.

    As in PyTorch, a short axis gives fewer parts; a named dim always gives `chunks`.
    """
    x = as_variable(x)
    if shapes.as_int(chunks, "chunks") < 1:
        raise ArgumentError(f"chunk needs at least 1 chunk, not {chunks}")
    total = x.shape[as_axis(axis, x.ndim)]
    size = dims.ceil_divide(total, chunks)
    if isinstance(total, int) and total:
        return split(x, size, axis)
    return _parts(x, axis, size, chunks)


@register
class Stack(CompositeOp):
    """Inputs of one shape, side by side along a new axis."""

    type = "stack"
    axis: int = 0

    def decompose(self, first: Variable, *others: Variable) -> Variable:
        axis = as_axis(self.axis, first.ndim + 1)
        for x in others:
            what = f"stack needs one shape, but got {first} and {x}"
            require_same_shape(self, first.shape, x.shape, what)
        shape = (*first.shape[:axis], 1, *first.shape[axis:])
        return concat([reshape(x, shape) for x in (first, *others)], axis)


@op_function
def stack(tensors: Sequence[Operand], axis: int = 0) -> Variable:
    """Tensors of one shape, side by side along a new `axis`."""
    return Stack(axis=axis)(*_tensors("stack", tensors))


@register
class Unbind(CompositeOp):
    """The inverse of `stack`: every slice along an axis of fixed size."""

    type = "unbind"
    axis: int = 0

    def decompose(self, x: Variable) -> list[Variable]:
        axis = as_axis(self.axis, x.ndim)
        if not isinstance(count := x.shape[axis], int):
            raise ShapeError(f"unbind needs a fixed size on axis {axis} of {x}; use og.scan")
        parts = split_axis(x, axis, [1] * count) if count else ()
        return [reshape(part, replaced(x.shape, axis)) for part in parts]


@op_function
def unbind(x: Operand, axis: int = 0) -> tuple[Variable, ...]:
    """Every slice along `axis`, which must have a fixed size."""
    return Unbind(axis=axis)(as_variable(x))
