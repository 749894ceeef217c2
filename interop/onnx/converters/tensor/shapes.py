"""Constants, sizes as values, and the ops that only give a tensor another shape."""

from __future__ import annotations

import numpy as np

from ..... import ops
from .....framework import Variable
from .....framework.errors import ArgumentError, DTypeError, ShapeError
from .....framework.types import dims
from .....framework.types.dims import Shape, format_shape, product
from .....framework.types.dtypes import FLOAT32, FLOAT64, INT64, is_float, widened
from .....framework.types.shapes import as_axes
from .....ops.tensor.checks import check
from .....ops.tensor.creation import iota
from .....ops.tensor.views import Expand
from ...importer.node import Node, attributes_of, converter, run_time_size
from ..precision import rounding_once

_LITERALS = {
    "value_float": FLOAT32,
    "value_floats": FLOAT32,
    "value_int": INT64,
    "value_ints": INT64,
}
_RANK_VARIES = (
    "{} is 1, so a Squeeze without axes would drop it, but a program's ranks are fixed; "
    "export the model with an axis for its squeeze, or with a fixed size there"
)


@converter("Constant")
def constant(node: Node) -> Variable:
    if len(attributes := attributes_of(node.proto)) != 1:
        raise ArgumentError("it needs exactly one value")
    name = attributes[0].name
    if name != "value" and name not in _LITERALS:
        raise DTypeError(f"a {name} is not supported")
    return node.graph.stored(node.proto.output[0], np.asarray(node[name], _LITERALS.get(name)))


@converter("ConstantOfShape")
def constant_of_shape(node: Node, shape: Variable) -> Variable:
    value = node.get("value", np.zeros(1, FLOAT32))
    if value.size != 1:
        raise ShapeError(f"its value has {value.size} elements, not 1")
    return ops.full(node.sizes(shape), widened(value).item(), value.dtype)


def as_tensor(sizes: Shape) -> Variable:
    """Numbers and dims as an int64 vector."""
    if not dims.symbols_of(sizes):
        return ops.constant(np.array(sizes, INT64))
    return ops.concat([ops.full(1, size, INT64) for size in sizes])


@converter("Shape")
def shape_of(node: Node, x: Variable) -> Variable:
    return as_tensor(x.shape[node.get("start") : node.get("end")])


@converter("Size")
def size_of(node: Node, x: Variable) -> Variable:
    return ops.full((), product(x.shape), INT64)


@converter("Range")
@rounding_once
def arange(node: Node, *bounds: Variable) -> Variable:
    start, limit, delta = (ops.reshape(x, ()) for x in bounds)
    if is_float(start.dtype):
        ratio = ops.cast(limit - start, FLOAT64) / ops.cast(delta, FLOAT64)
        span = ops.cast(ops.ceil(ratio), INT64)
    else:
        span = -((ops.cast(start, INT64) - limit) // ops.cast(delta, INT64))
    (count,) = node.sizes(ops.maximum(span, 0))
    steps = ops.cast(iota(count), start.dtype)
    steps = steps if node.constant(delta) == 1 else steps * delta
    return steps if node.constant(start) == 0 else steps + start


@converter("Reshape", since=5)
def reshape(node: Node, x: Variable, shape: Variable) -> Variable:
    sizes, copies = node.known_sizes(shape), not node.get("allowzero")
    if any(size is None for size in sizes):
        sizes = _run_time_shape(x, ops.flatten(shape), sizes, copies)
    if copies and 0 in sizes[x.ndim :]:
        raise ShapeError(f"the shape {format_shape(sizes)} copies a size that {x} does not have")
    wanted = [x.shape[i] if copies and size == 0 else size for i, size in enumerate(sizes)]
    return ops.reshape(x, wanted)  # pyright: ignore[reportArgumentType]


def _run_time_shape(x: Variable, shape: Variable, known: list, copies: bool) -> list:
    """The sizes of a reshape that depend on data, and may turn out to be 0 or -1."""
    if copies:
        shape = ops.where(shape == 0, as_tensor((x.shape + (0,) * len(known))[: len(known)]), shape)
    rest = product(x.shape) // ops.maximum(-ops.prod(shape), 1)
    shape = ops.where(shape == -1, rest, shape)
    return [run_time_size(shape[i]) if size is None else size for i, size in enumerate(known)]


@converter("Flatten")
def flatten(node: Node, x: Variable) -> Variable:
    if abs(axis := node["axis"]) > x.ndim:
        raise ShapeError(f"{x} has no axis {axis}")
    return ops.reshape(x, (product(x.shape[:axis]), product(x.shape[axis:])))


@converter("Squeeze")
def squeeze(node: Node, x: Variable, axes: Variable | None = None) -> Variable:
    if (given := node.ints(axes, "axes")) is None:
        for size in x.shape:
            if isinstance(size, dims.Dim) and not dims.is_at_most(2, size):
                x = check(x, ops.constant(size) != 1, _RANK_VARIES.format(size))
        return ops.squeeze(x)
    dropped = as_axes(given, x.ndim)
    return ops.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


@converter("Unsqueeze")
def unsqueeze(node: Node, x: Variable, axes: Variable | None = None) -> Variable:
    return ops.unsqueeze(x, node["axes"] if axes is None else node.ints(axes) or ())


@converter("Transpose")
def transpose(node: Node, x: Variable) -> Variable:
    return ops.transpose(x, node.get("perm"))


@converter("Expand")
def expand(node: Node, x: Variable, shape: Variable) -> Variable:
    sizes = node.sizes(shape)
    joint = node.joint_shape(x.shape, sizes)
    # A size that lost to the tensor's own must still be 1 or equal to it.
    for size, result in zip(sizes[::-1], joint[::-1], strict=False):
        if size not in (1, result):
            fits = (ops.constant(size) == 1) | (ops.constant(size) == result)
            if not node.constant(fits):
                x = check(x, fits, "cannot expand {0} to {1}", result, size)
    return x if joint == x.shape else Expand(shape=joint)(x)


@converter("Tile", since=6)
def tile(node: Node, x: Variable, repeats: Variable) -> Variable:
    if len(counts := node.sizes(repeats)) != x.ndim:
        raise ShapeError(f"it needs a count for each axis of {x}, not {format_shape(counts)}")
    return ops.tile(x, counts)
