"""Rules for the composites that ONNX has an op for. Where its meaning differs, they give None."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from .... import ops
from ....framework import OperatorWithKernel as Op
from ....framework import Variable
from ....framework.types import dims
from ....framework.types.dtypes import BOOL, FLOAT32, INT64, is_float
from ....framework.types.shapes import replaced
from ....ops import cast, reshape
from ....ops.neural import activations, convolution, normalization, pooling, sampling
from ....ops.neural.interpolation import Interpolate, PixelShuffle
from ....ops.neural.softmax import LogSoftmax, Softmax, peak_along
from ....ops.neural.spatial import Window, pad_or_crop, per_channel
from ....ops.reduce import ordering
from ....ops.reduce.reduction import Mean, reduced_axes
from ....ops.tensor.checks import BindDim
from ....ops.tensor.padding import Pad, Tile
from ....ops.tensor.ranges import TriangleOp
from ....ops.tensor.views import slice_axis
from ..names import PAD_MODES
from .reductions import is_short, top
from .rules import known_number, node, result, rule

Maybe = Variable | None
float32_rule = partial(rule, only_float32=True)


# Element by element

_ACTIVATIONS = {  # ONNX's name, and the attributes in its words
    "relu": ("Relu", lambda op: {}),
    "sigmoid": ("Sigmoid", lambda op: {}),
    "reciprocal": ("Reciprocal", lambda op: {}),
    "hardswish": ("HardSwish", lambda op: {}),
    "hardsigmoid": ("HardSigmoid", lambda op: {"alpha": 1 / 6}),
    "gelu": ("Gelu", lambda op: {"approximate": op.approximate}),
    "elu": ("Elu", lambda op: {"alpha": float(op.alpha)}),
    "leaky_relu": ("LeakyRelu", lambda op: {"alpha": float(op.negative_slope)}),
}


@float32_rule(*_ACTIVATIONS)
def _activation(op: Op, x: Variable) -> Variable:
    kind, options = _ACTIVATIONS[op.type]
    return node(kind, x, **options(op))


@float32_rule("prelu")
def _prelu(op: activations.Prelu, x: Variable, weight: Variable) -> Variable:
    return node("PRelu", x, op.slopes(x, weight))


@float32_rule("softplus")
def _softplus(op: activations.Softplus, x: Variable) -> Maybe:
    return node("Softplus", x) if op.beta == 1 and op.threshold >= 20 else None


@float32_rule("clip")
def _clip(op: Op, x: Variable, low: Maybe, high: Maybe) -> Maybe:
    """Clip ignores a bound that is NaN, and takes the largest finite number for a missing one."""
    numbers = [None if bound.ndim else known_number(bound) for bound in op.inputs[1:]]
    if len(numbers) < 2 or any(number is None or math.isnan(number) for number in numbers):
        return None
    return node("Clip", x, low, high)


@rule("isnan", "isinf")
def _classify(op: Op, x: Variable) -> Maybe:
    kind = "IsNaN" if op.type == "isnan" else "IsInf"
    return node(kind, x, dtype=BOOL) if is_float(x.dtype) else None


@rule("fmod")
def _fmod(op: Op, x: Variable, y: Variable) -> Maybe:
    return result(op, "Mod", x, y, fmod=1) if is_float(x.dtype) else None


# Along axes


@float32_rule("softmax")
def _softmax(op: Softmax, x: Variable) -> Maybe:
    if not x.ndim:
        return None
    chances = node("Softmax", x, axis=op.axis)
    return ops.where(peak_along(x, op.axis) == -math.inf, 0, chances) if op.masked else chances


@float32_rule("log_softmax")
def _log_softmax(op: LogSoftmax, x: Variable) -> Maybe:
    return node("LogSoftmax", x, axis=op.axis) if x.ndim else None


@float32_rule("mean")
def _mean(op: Mean, x: Variable) -> Maybe:
    axes = reduced_axes(x, op.axes)[: x.ndim]
    if not axes or not is_short(x, axes):
        return None
    return result(op, "ReduceMean", x, axes, keepdims=int(op.keepdims))


@rule("argmax", "argmin")
def _arg_extreme(op: ordering.ArgExtremeOp, x: Variable) -> Variable:
    x, axis = (ops.flatten(x), 0) if op.axis is None or not x.ndim else (x, op.axis % x.ndim)

    def first(kind: str, x: Variable) -> Variable:
        return node(kind, x, shape=replaced(x.shape, axis), dtype=INT64, axis=axis, keepdims=0)

    found = first("ArgMax" if op.type == "argmax" else "ArgMin", x)
    if is_float(x.dtype):  # NaN must win.
        marks = cast(ops.isnan(x), "int32")
        found = ops.where(ops.max(marks, axis) > 0, first("ArgMax", marks), found)
    return reshape(found, op.outputs[0].shape)


@rule("sort", "topk")
def _sort(op: ordering.Sort | ordering.Topk, x: Variable) -> Sequence[Variable] | None:
    if not x.ndim:
        return None
    largest = op.descending if isinstance(op, ordering.Sort) else op.largest
    return top(x, op.axis % x.ndim, op.outputs[0].shape[op.axis], largest)


@rule("nonzero", widens=False)
def _nonzero(op: Op, x: Variable) -> Maybe:
    if not x.ndim or not op.binds:
        return None
    found = node("NonZero", cast(x, BOOL), shape=op.outputs[0].shape[::-1], dtype=INT64)
    BindDim(name=op.binds)(reshape(node("Shape", found, shape=(1,), start=1), ()))
    return ops.transpose(found)


@rule("tril", "triu")
def _triangle(op: TriangleOp, x: Variable) -> Variable:
    diagonal = ops.full((), op.diagonal, INT64)
    x = cast(x, INT64) if x.dtype.kind == "i" else x
    return node("Trilu", x, diagonal, upper=int(op.type == "triu"))


@rule("tile")
def _tile(op: Tile, x: Variable) -> Maybe:
    return result(op, "Tile", x, op.counts) if 0 < x.ndim == len(op.counts) else None


@float32_rule("pad")
def _pad(op: Pad, x: Variable) -> Maybe:
    if not op.amounts or not all(dims.is_at_most(0, amount) for amount in op.amounts):
        return None
    if op.mode == "circular" and dims.symbols_of(x.shape):  # onnxruntime wraps nothing empty.
        return None
    pairs = (0,) * (2 * x.ndim - len(op.amounts)) + op.amounts[::-1]
    fill = ops.full((), op.value, x.dtype)
    return result(op, "Pad", x, pairs[1::2] + pairs[::2], fill, mode=PAD_MODES[op.mode])


# Layers


@float32_rule("linear")
def _linear(op: Op, x: Variable, weight: Variable, bias: Maybe) -> Maybe:
    return result(op, "Gemm", x, weight, bias, transB=1) if x.ndim == weight.ndim == 2 else None


def _or_filled(x: Maybe, shape: dims.Shape, number: float) -> Variable:
    return ops.full(shape, number, FLOAT32) if x is None else x


@float32_rule("layer_norm")
def _layer_norm(op: normalization.LayerNorm, x: Variable, weight: Maybe, bias: Maybe) -> Maybe:
    shape = op.normalized_shape
    if dims.symbols_of(shape):  # It may be empty.
        return None
    weight = _or_filled(weight, shape, 1)
    return node("LayerNormalization", x, weight, bias, axis=-len(shape), epsilon=float(op.eps))


@float32_rule("batch_norm", "instance_norm")
def _running_norm(op: normalization.RunningNormOp, x: Variable, *vectors: Maybe) -> Maybe:
    mean, variance, weight, bias = vectors
    affine = _or_filled(weight, x.shape[1:2], 1), _or_filled(bias, x.shape[1:2], 0)
    if not op.training:
        return node("BatchNormalization", x, *affine, mean, variance, epsilon=float(op.eps))
    if op.type == "instance_norm" and x.ndim > 2:
        return node("InstanceNormalization", x, *affine, epsilon=float(op.eps))
    return None


@float32_rule("group_norm")
def _group_norm(op: normalization.GroupNorm, x: Variable, weight: Maybe, bias: Maybe) -> Maybe:
    groups, count = (op.num_groups,), op.count(x)
    if not isinstance(x.shape[1], int):
        return None
    grouped, plain = reshape(x, (x.shape[0], *groups, count)), (ops.ones(groups), ops.zeros(groups))
    y = reshape(node("InstanceNormalization", grouped, *plain, epsilon=float(op.eps)), x.shape)
    y = y if weight is None else y * per_channel(weight, y)
    return y if bias is None else y + per_channel(bias, y)


def _geometry(windows: Sequence[Window]) -> dict[str, Any]:
    return {
        "kernel_shape": [w.size for w in windows],
        "strides": [w.stride for w in windows],
        "dilations": [w.dilation for w in windows],
        "pads": [max(w.before, 0) for w in windows] + [max(w.after, 0) for w in windows],
    }


def _kernel_size(weight: Variable) -> list[int]:
    return [int(size) for size in weight.shape[2:]]


@float32_rule("conv")
def _conv(op: convolution.Conv, x: Variable, weight: Variable, bias: Maybe) -> Variable:
    windows = op.windows(_kernel_size(weight))
    for axis, w in enumerate(windows, 2):
        x = pad_or_crop(x, axis, min(w.before, 0), min(w.after, 0))
    return result(op, "Conv", x, weight, bias, group=op.groups, **_geometry(windows))


@float32_rule("conv_transpose")
def _conv_transpose(
    op: convolution.ConvTranspose, x: Variable, weight: Variable, bias: Maybe
) -> Variable:
    windows = op.windows(_kernel_size(weight))
    whole = [(count - 1) * w.stride + w.span for count, w in zip(x.shape[2:], windows, strict=True)]
    cuts = [size - w.before - n for size, w, n in zip(whole, windows, op.lengths, strict=True)]
    pads = [*(w.before for w in windows), *cuts]
    options: dict[str, Any] = _geometry(windows) | {"group": op.groups}
    if all(isinstance(pad, int) and pad >= 0 for pad in pads):
        return result(op, "ConvTranspose", x, weight, bias, **options | {"pads": pads})
    # The result reaches past the last window, or only the run knows where it ends.
    shape = (*op.outputs[0].shape[:2], *whole)
    options["pads"] = [0] * len(pads)
    y = node("ConvTranspose", x, weight, shape=shape, **options)
    for axis, (w, length) in enumerate(zip(windows, op.lengths, strict=True), 2):
        y = pad_or_crop(y, axis, max(-w.before, 0), w.stride + max(-w.after, 0))
        y = slice_axis(y, axis, max(w.before, 0), length)
    return op.biased(y, bias)


def _can_pool(op: pooling.PoolOp, x: Variable) -> bool:
    """onnxruntime needs a channel, and padding below the size, even with what `ceil_mode` adds."""
    fits = all(w.after < w.size for w in op.windows())
    return fits and x.ndim <= 5 and dims.is_at_most(1, x.shape[1])


@float32_rule("max_pool")
def _max_pool(op: pooling.MaxPool, x: Variable) -> Maybe:
    if op.return_indices or not _can_pool(op, x):
        return None
    # onnxruntime's MaxPool skips NaN, and stops at the lowest finite number. So divide it by 1,
    # by NaN where a window has one, and by 0 where a window has nothing but -inf.
    options = _geometry(op.windows())
    marks = node("HardSigmoid", x, alpha=2.0**-64, beta=2.0**65)
    divisor = node("Sign", result(op, "AveragePool", marks, **options))
    return result(op, "MaxPool", x, **options) / divisor


@float32_rule("avg_pool")
def _avg_pool(op: pooling.AvgPool, x: Variable) -> Maybe:
    if op.divisor_override is not None or not _can_pool(op, x):
        return None
    options, counts_all = _geometry(op.windows()), op.count_include_pad
    if counts_all and op.ceil_mode:  # The padding counts, and what overhangs it does not.
        x = ops.pad(x, [amount for amount in op.padding[::-1] for _ in range(2)])
        options["pads"] = [n - p for n, p in zip(options["pads"], op.padding * 2, strict=True)]
        counts_all = False
    return result(op, "AveragePool", x, count_include_pad=int(counts_all), **options)


@float32_rule("interpolate")
def _interpolate(op: Interpolate, x: Variable) -> Maybe:
    """Only by whole factors, and even ones to blend: else Resize picks other neighbours."""
    factors = [dims.exact_quotient(*pair) for pair in zip(op.size, x.shape[2:], strict=True)]
    whole = [factor for factor in factors if isinstance(factor, int)]
    if whole != factors or list(op.scales or whole) != whole:
        return None
    resize = partial(result, op, "Resize", x, None, ops.constant([1, 1, *whole], FLOAT32))
    if op.mode == "nearest":
        return resize(coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    blends = op.mode == "bilinear" and not op.align_corners and not any(n % 2 for n in whole)
    return resize(mode="linear") if blends else None


@float32_rule("pixel_shuffle")
def _pixel_shuffle(op: PixelShuffle, x: Variable) -> Maybe:
    return result(op, "DepthToSpace", x, blocksize=op.factor, mode="CRD") if x.ndim == 4 else None


@float32_rule("grid_sample")
def _grid_sample(op: sampling.GridSample, x: Variable, grid: Variable) -> Maybe:
    """Only in the default modes. In others, onnxruntime differs at ties or at infinities."""
    if (op.mode, op.padding_mode) != ("bilinear", "zeros") or x.ndim not in (4, 5):
        return None
    near = ops.clip(grid, -3, 3)  # Still outside, but onnxruntime's indices do not overflow.
    y = result(op, "GridSample", x, near, align_corners=int(op.align_corners))
    return y + ops.sum(grid * 0, -1)[:, None]  # A point that is not finite gives NaN.
