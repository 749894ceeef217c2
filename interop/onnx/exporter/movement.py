"""Rules for the primitives that make, move and pick elements."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .... import ops
from ....framework import OperatorWithKernel as Op
from ....framework import Variable
from ....framework.errors import ProgramError
from ....framework.runtime.job import current_job
from ....framework.types import dims
from ....framework.types.dims import Dim, Shape
from ....framework.types.dtypes import INT64, converted, is_float, is_half
from ....framework.types.shapes import replaced
from ....ops import cast, expand, full, reshape
from ....ops.tensor.creation import Constant, Full, Iota, iota
from ....ops.tensor.indexed import Gather, Scatter
from ....ops.tensor.joining import Concat, Split
from ....ops.tensor.views import PadAxis, Slice, Transpose, pad_axis
from ....ops.tensor.windows import Fold, Unfold, WindowOp
from ..names import SCATTER_MODES
from .rules import node, nodes, result, rule, widened


def backwards(axis: int) -> list[Shape]:
    """The starts, ends, axes and steps of a Slice that flips an axis."""
    return [(-1,), (-(2**63),), (axis,), (-1,)]


@rule("identity", "stop_gradient", "scale_gradient", "check", widens=False)
def _same(op: Op, x: Variable, *_: Variable) -> Variable:
    """A check only passes its value on here: `conditions.py` keeps those that it can."""
    return expand(x, op.outputs[0].shape)


@rule("all_reduce", "all_gather", "reduce_scatter", "broadcast", widens=False)
def _collective(op: Op, x: Variable) -> Variable:
    if current_job().size > 1 or x.type != op.outputs[0].type or op.attributes.get("src"):
        raise ProgramError(f"ONNX cannot hold {op.type}, which needs other ranks", op.location)
    return x


@rule("constant")
def _constant(op: Constant) -> Variable:
    return nodes("Constant", (), [op.outputs[0].type], value=op.value)[0]


@rule("full")
def _full(op: Full) -> Variable:
    if isinstance(op.value, Dim):
        number = node("Squeeze", (op.value,), (0,), shape=(), dtype=INT64)
        return expand(cast(number, op.dtype), op.shape)
    with np.errstate(over="ignore"):
        value = converted(np.asarray(op.value), op.dtype)
    if op.shape:
        return result(op, "ConstantOfShape", op.shape, dtype=op.dtype, value=value.reshape(1))
    return Constant(value=value)()


@rule("iota")
def _iota(op: Iota) -> Variable:
    return result(op, "Range", *(full((), size, INT64) for size in (0, op.size, 1)))


@rule("reshape", widens=False)
def _reshape(op: Op, x: Variable) -> Variable:
    shape = op.outputs[0].shape
    if shape == x.shape:
        return x
    for kind, short, long in (("Unsqueeze", x.shape, shape), ("Squeeze", shape, x.shape)):
        if axes := _added_axes(short, long):
            return result(op, kind, x, axes)
    # A constant shape is easier on runtimes: 0 keeps a size, and -1 takes what is left.
    kept = tuple(
        0 if isinstance(size, Dim) and (size,) == x.shape[axis : axis + 1] else size
        for axis, size in enumerate(shape)
    )
    if 0 not in shape and not dims.symbols_of(kept):
        return result(op, "Reshape", x, kept)
    if 0 not in shape and sum(isinstance(size, Dim) for size in shape) == 1:
        return result(op, "Reshape", x, tuple(-1 if isinstance(s, Dim) else s for s in shape))
    return result(op, "Reshape", x, shape, allowzero=1)


def _added_axes(short: Shape, long: Shape) -> tuple[int, ...]:
    """The axes of size 1 that make `long` of `short`, if there are such."""
    axes: list[int] = []
    for axis, size in enumerate(long):
        if short[axis - len(axes) :][:1] != (size,):
            axes.append(axis)
    fits = len(short) + len(axes) == len(long) and all(long[axis] == 1 for axis in axes)
    return tuple(axes) if fits else ()


@rule("transpose", widens=False)
def _transpose(op: Transpose, x: Variable) -> Variable:
    return x if list(op.perm) == sorted(op.perm) else result(op, "Transpose", x, perm=op.perm)


@rule("expand", widens=False)
def _expand(op: Op, x: Variable) -> Variable:
    shape = op.outputs[0].shape
    if shape == x.shape:
        return x
    return result(op, "Expand", widened(x) if is_half(x.dtype) else x, shape)


@rule("concat", widens=False)
def _concat(op: Concat, first: Variable, *others: Variable) -> Variable:
    return result(op, "Concat", first, *others, axis=op.axis) if others else first


@rule("split", widens=False)
def _split(op: Split, x: Variable) -> Sequence[Variable]:
    return nodes("Split", [x, op.sizes], [y.type for y in op.outputs], axis=op.axis)


@rule("slice", widens=False)
def _slice(op: Slice, x: Variable) -> Variable:
    start, step, length = op.start, abs(op.step), x.shape[op.axis]
    if op.step < 0:  # ONNX clamps the ends of a slice that goes backwards, even of an empty one.
        x, start = node("Slice", x, *backwards(op.axis)), length - 1 - start
    if (start, op.size) == (0, length):
        return x
    return result(op, "Slice", x, (start,), (start + op.size * step,), (op.axis,), (step,))


@rule("pad_axis")
def _pad_axis(op: PadAxis, x: Variable) -> Variable:
    count, fill = x.shape[op.axis], cast(np.asarray(op.value).astype(op.inputs[0].dtype), x.dtype)
    if op.step == -1:
        flipped = ops.flip(x, op.axis)
        return pad_axis(flipped, op.axis, op.start - count + 1, op.size, value=op.value)
    if op.step != 1:
        places = op.start + iota(count) * op.step
        return Scatter(axis=op.axis, whole=True)(expand(fill, op.outputs[0].shape), places, x)
    before = op.start
    if not dims.is_at_most(1, count):  # Nothing may start anywhere.
        before = dims.minimum(dims.maximum(before, 0), op.size)
    # Without the input `axes`, with which onnxruntime moves a Transpose past a Pad wrongly.
    after = op.size - before - count
    befores, afters = (replaced((0,) * x.ndim, op.axis, n) for n in (before, after))
    return result(op, "Pad", x, befores + afters, fill)


@rule("gather", widens=False)
def _gather(op: Gather, x: Variable, index: Variable) -> Variable:
    return result(op, "Gather" if op.whole else "GatherElements", x, index, axis=op.axis)


@rule("scatter")
def _scatter(op: Scatter, x: Variable, index: Variable, updates: Variable) -> Variable:
    """Not by ScatterND: onnxruntime shares that among threads, which race on a repeated index."""
    if op.whole:
        shape = replaced(x.shape, op.axis, count := dims.product(index.shape))
        index = expand(reshape(index, replaced((1,) * x.ndim, op.axis, count)), shape)
        updates = reshape(updates, shape)

    def scattered(x: Variable, updates: Variable, reduction: str) -> Variable:
        return node("ScatterElements", x, index, updates, axis=op.axis, reduction=reduction)

    found = scattered(x, updates, SCATTER_MODES[op.mode])
    if op.mode in ("maximum", "minimum") and is_float(x.dtype):  # NaN must win.
        sizes = scattered(ops.abs(x), ops.abs(updates), "add")
        return ops.where(ops.isnan(sizes), sizes, found)
    return found


def _taps(op: WindowOp, windows: Variable) -> Variable:
    """The position of each element of each window."""
    starts = ops.unsqueeze(iota(windows.shape[op.axis]) * op.step, 1)
    return starts + iota(windows.shape[-1]) * op.dilation


@rule("unfold", widens=False)
def _unfold(op: Unfold, x: Variable) -> Variable:
    return ops.movedim(ops.index_select(x, op.axis, _taps(op, op.outputs[0])), op.axis + 1, -1)


@rule("fold")
def _fold(op: Fold, x: Variable) -> Variable:
    blank = ops.zeros(op.outputs[0].shape, x.dtype)
    return ops.index_add(blank, op.axis, _taps(op, x), ops.movedim(x, -1, op.axis + 1))
