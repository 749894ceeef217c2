"""Convolution and pooling, over any number of spatial axes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..... import ops
from .....framework import Variable
from .....framework.errors import ArgumentError, ShapeError
from .....framework.types import dims
from .....framework.types.dims import Shape, Size, product
from .....framework.types.dtypes import INT64, Number, extreme
from .....ops.neural.convolution import Conv, ConvTranspose
from .....ops.neural.pooling import NOWHERE, AvgPool, MaxPool, first_maximum, places_in
from .....ops.neural.spatial import Window, per_channel, to_windows
from .....ops.tensor.ranges import positions
from ...importer.node import Node, converter
from ..precision import rounding_once

Pads = list[tuple[Size, Size]]


def _per_axis(node: Node, name: str, count: int, default: int) -> list[int]:
    values = node.get(name) or [default] * count
    if len(values) != count:
        raise ArgumentError(f"it needs {count} {name}, not {values}")
    return values


def windows_of(node: Node, x: Variable, kernel: Shape) -> list[Window]:
    """The windows with the padding that `pads` gives."""
    sizes = [size for size in kernel if isinstance(size, int)]
    if not 0 < len(sizes) == len(kernel) == x.ndim - 2 or node.get("kernel_shape", sizes) != sizes:
        raise ShapeError(f"the kernel {list(kernel)} does not fit {x}, or its kernel_shape")
    return windows_for(node, sizes)


def windows_for(node: Node, sizes: Sequence[int]) -> list[Window]:
    rank = len(sizes)
    strides, dilations = (_per_axis(node, name, rank, 1) for name in ("strides", "dilations"))
    pads = _per_axis(node, "pads", 2 * rank, 0)
    if node.choice("auto_pad", "NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER") == "VALID":
        pads = [0] * 2 * rank
    return list(map(Window, sizes, strides, pads[:rank], pads[rank:], dilations))


def _halves(node: Node, total: Size) -> tuple[Size, Size]:
    low, high = total // 2, total - total // 2
    return (low, high) if node.get("auto_pad") == "SAME_UPPER" else (high, low)


def _is_same(node: Node) -> bool:
    return node.get("auto_pad", "").startswith("SAME")


def pads_of(node: Node, x: Variable, windows: Sequence[Window]) -> Pads:
    """With `auto_pad` and a stride, the padding depends on the size of the image."""
    if not _is_same(node):
        return [(window.before, window.after) for window in windows]
    totals = (
        (dims.ceil_divide(length, w.stride) - 1) * w.stride + w.span - length
        for w, length in zip(windows, x.shape[2:], strict=True)
    )
    return [_halves(node, dims.maximum(total, 0)) for total in totals]


def _padded(x: Variable, pads: Pads, fill: Number = 0) -> Variable:
    widths = [size for pair in reversed(pads) for size in pair]
    return ops.pad(x, widths, value=fill) if any(widths) else x


def _geometry(windows: Sequence[Window]) -> dict[str, Any]:
    return {"stride": [w.stride for w in windows], "dilation": [w.dilation for w in windows]}


@converter("Conv")
def conv(node: Node, x: Variable, weight: Variable, bias: Variable | None) -> Variable:
    windows = windows_of(node, x, weight.shape[2:])
    pads: Any = pads_of(node, x, windows)
    if dims.symbols_of(size for pair in pads for size in pair):
        x, pads = _padded(x, pads), [(0, 0)] * len(pads)
    return Conv(padding=pads, groups=node["group"], **_geometry(windows))(x, weight, bias)


@converter("ConvTranspose")
def conv_transpose(node: Node, x: Variable, weight: Variable, bias: Variable | None) -> Variable:
    windows = windows_of(node, x, weight.shape[2:])
    extras, wanted = _per_axis(node, "output_padding", len(windows), 0), node.get("output_shape")
    pads: Any = []
    wholes = []
    for axis, (w, count, extra) in enumerate(zip(windows, x.shape[2:], extras, strict=True)):
        whole, before, after = (count - 1) * w.stride + w.span + extra, w.before, w.after
        if wanted or _is_same(node):
            total = whole - (wanted[axis - len(windows)] if wanted else count * w.stride)
            before = _halves(node, dims.maximum(total, 0))[0]
            after = total - before
        pads.append((before, after))
        wholes.append(whole)

    def transposed(pads: Pads, bias: Variable | None) -> Variable:
        padding = [(low, high - extra) for (low, high), extra in zip(pads, extras, strict=True)]
        lengths = [whole - low - high for (low, high), whole in zip(pads, wholes, strict=True)]
        options: Any = {"padding": padding, "lengths": lengths, **_geometry(windows)}
        return ConvTranspose(groups=node["group"], **options)(x, weight, bias)

    if not dims.symbols_of(size for pair in pads for size in pair):
        return transposed(pads, bias)
    y = _padded(transposed([(0, 0)] * len(pads), None), [(-low, -high) for low, high in pads])
    return y if bias is None else y + per_channel(bias, y)


class Pooling:
    """A pool's windows, without padding, and the two kinds of padding that they slide over."""

    def __init__(self, node: Node, x: Variable) -> None:
        given = windows_of(node, x, node["kernel_shape"])
        self.windows = [replace(window, before=0, after=0) for window in given]
        self.pads = pads_of(node, x, given)
        self.ceil_mode = bool(node.get("ceil_mode")) and node.get("auto_pad") in ("NOTSET", "")
        self.overhang: Pads = []
        for w, (before, after), length in zip(given, self.pads, x.shape[2:], strict=True):
            # A last window may overhang, if it starts before the input ends.
            room = dims.maximum(dims.minimum(w.stride - 1, w.span - 1 - after), 0)
            needed = (w.span - length - before - after) % w.stride
            self.overhang.append((0, dims.minimum(room, needed) if self.ceil_mode else 0))
        self.taps = list(range(-len(given), 0))

    @property
    def options(self) -> dict[str, Any] | None:
        """The attributes of our own pools, if those can have this padding."""
        for window, (before, after) in zip(self.windows, self.pads, strict=True):
            if before != after or not isinstance(before, int) or before > window.size // 2:
                return None
        return {
            "kernel_size": [window.size for window in self.windows],
            "padding": [before for before, _ in self.pads],
            "ceil_mode": self.ceil_mode,
            **_geometry(self.windows),
        }

    def padded(self, x: Variable, fill: Number = 0, beyond: Number | None = None) -> Variable:
        x = _padded(x, self.pads, fill)
        return _padded(x, self.overhang, fill if beyond is None else beyond)

    def taken(self, x: Variable, fill: Number = 0, beyond: Number | None = None) -> Variable:
        """[..., *lengths] as [..., *positions, *taps]."""
        return to_windows(self.padded(x, fill, beyond), self.windows)


@converter("MaxPool")
def max_pool(node: Node, x: Variable) -> Sequence[Variable]:
    pool, lowest = Pooling(node, x), extreme(x.dtype, highest=False)
    if options := pool.options:
        highest = MaxPool(**options)(x)
    else:
        bare: Any = {"kernel_size": node["kernel_shape"], "padding": [0] * len(pool.taps)}
        highest = MaxPool(**bare, **_geometry(pool.windows))(pool.padded(x, lowest))
    if not node.wants(1):
        return [highest]
    lengths = x.shape[2:]
    found = first_maximum(pool.taken(x, lowest), pool.taken(places_in(lengths), NOWHERE), pool.taps)
    places = ops.cast(ops.reshape(found, highest.shape), INT64)
    if node.get("storage_order"):
        places = ops.flatten(ops.cast(places_in(lengths[::-1]), INT64).T)[places]
    return highest, places + (positions(x, 0) * x.shape[1] + positions(x, 1)) * product(lengths)


@converter("AveragePool")
@rounding_once
def average_pool(node: Node, x: Variable) -> Variable:
    pool, counted = Pooling(node, x), bool(node.get("count_include_pad"))
    axes = zip(pool.windows, pool.overhang, strict=True)
    if counted and any(window.dilation > 1 and extra != 0 for window, (_, extra) in axes):
        raise ArgumentError(
            "with dilations, ceil_mode and count_include_pad together, "
            "ONNX and onnxruntime disagree on the divisor of the last window"
        )
    if options := pool.options:
        return AvgPool(count_include_pad=counted, **options)(x)
    counts = ops.sum(pool.taken(ops.ones(x.shape[2:], x.dtype), int(counted), 0), pool.taps)
    return ops.sum(pool.taken(x), pool.taps) / counts


@converter("LpPool")
def lp_pool(node: Node, x: Variable) -> Variable:
    pool = Pooling(node, x)
    return ops.norm(pool.taken(x), node["p"], pool.taps)


@converter("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def global_pool(node: Node, x: Variable) -> Variable:
    if node.op_type == "GlobalLpPool":
        return ops.norm(x, node["p"], range(2, x.ndim), keepdims=True)
    reduce = ops.mean if node.op_type == "GlobalAveragePool" else ops.max
    return reduce(x, range(2, x.ndim), keepdims=True)
