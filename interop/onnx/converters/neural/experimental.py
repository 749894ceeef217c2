"""Ops that the standard had on trial up to opset 9. Files of that time hold them, as YOLO's do."""

from __future__ import annotations

from ..... import ops
from .....framework.errors import ShapeError
from .....framework.variable import Variable
from .....ops.neural.spatial import per_channel
from .....ops.tensor.views import slice_axis
from ...importer.contributed import contributed
from ...importer.node import Node
from ..math.elementwise import thresholded_relu
from ..precision import rounding_once
from ..tensor.slicing import sliced

contributed("ThresholdedRelu", "x -> y", "", alpha=1.0)(thresholded_relu)


@contributed("Affine", "x -> y", "", alpha=1.0, beta=0.0)
@rounding_once
def affine(node: Node, x: Variable) -> Variable:
    return x * node["alpha"] + node["beta"]


@contributed("Scale", "x -> y", "", scale=1.0)
@contributed("ImageScaler", "x -> y", "", scale=1.0, bias=list[float])
@rounding_once
def scale(node: Node, x: Variable) -> Variable:
    y, bias = x * node["scale"], node.get("bias")
    return y + per_channel(ops.cast(bias, x.dtype), x) if bias else y


@contributed("ScaledTanh", "x -> y", "", alpha=float, beta=float)
@contributed("ParametricSoftplus", "x -> y", "", alpha=float, beta=float)
@rounding_once
def scaled_activation(node: Node, x: Variable) -> Variable:
    function = ops.tanh if node.op_type == "ScaledTanh" else ops.softplus
    return function(x * node["beta"]) * node["alpha"]


@contributed("MeanVarianceNormalization", "x -> y", "", across_channels=0, normalize_variance=1)
@rounding_once
def standardize(node: Node, x: Variable) -> Variable:
    axes = [axis for axis in range(x.ndim) if axis != 1 or node["across_channels"]]
    y = x - ops.mean(x, axes, keepdims=True)
    return y / ops.std(x, axes, keepdims=True, correction=0) if node["normalize_variance"] else y


@contributed("Crop", "x -> y", "", border=list[int], scale=list[int])
def crop(node: Node, x: Variable) -> Variable:
    if x.ndim != 4:
        raise ShapeError(f"it needs images, not {x}")
    left, top, right, bottom = node["border"]
    height, width = node.get("scale") or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    return slice_axis(slice_axis(x, 2, top, height), 3, left, width)


@contributed("DynamicSlice", "x starts:int ends:int axes:int? -> y", "")
def dynamic_slice(node: Node, x: Variable, *bounds: Variable | None) -> Variable:
    return sliced(node, x, *bounds, None)
