"""Activations: as ops of their own, and by name inside recurrent layers and fused products."""

from __future__ import annotations

import math
from collections.abc import Callable

from ..... import ops
from .....framework import Variable
from .....framework.types.dtypes import FLOAT64, INT64, is_float
from .....ops.neural.spatial import per_channel
from ...importer.contributed import contributed
from ...importer.node import Node, converter
from ..precision import rounding_once

# Each activation, with the defaults of the numbers that it takes.
ACTIVATIONS: dict[str, tuple[Callable[..., Variable], tuple[float, ...]]] = {
    "relu": (ops.relu, ()),
    "tanh": (ops.tanh, ()),
    "sigmoid": (ops.sigmoid, ()),
    "softplus": (ops.softplus, ()),
    "hardswish": (ops.hardswish, ()),
    "softsign": (lambda x: x / (1 + abs(x)), ()),
    "leakyrelu": (ops.leaky_relu, (0.01,)),
    "elu": (ops.elu, (1.0,)),
    "thresholdedrelu": (lambda x, alpha: ops.where(x > alpha, x, 0), (1.0,)),
    "clip": (ops.clip, (-math.inf, math.inf)),
    "selu": (lambda x, alpha, gamma: ops.elu(x, alpha) * gamma, (1.67326319, 1.05070102)),
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1.0, 0.0)),
    "scaledtanh": (lambda x, alpha, beta: ops.tanh(x * beta) * alpha, (1.0, 1.0)),
    "parametricsoftplus": (lambda x, alpha, beta: ops.softplus(x * beta) * alpha, (1.0, 1.0)),
    "hardsigmoid": (lambda x, alpha, beta: ops.clip(x * alpha + beta, 0, 1), (0.2, 0.5)),
}


@converter("Relu", "Tanh", "Sigmoid", "Softplus", "HardSwish", "LeakyRelu", "Elu")
def activation(node: Node, x: Variable) -> Variable:
    names = [name for name in ("alpha", "beta", "gamma") if name in node.schema.attributes]
    return ACTIVATIONS[node.op_type.lower()][0](x, *(node[name] for name in names))


@converter("Softsign", "ThresholdedRelu", "Selu", "HardSigmoid")
@contributed("ThresholdedRelu", "x -> y", "", alpha=1.0)
@contributed("Affine", "x -> y", "", alpha=1.0, beta=0.0)
@contributed("ScaledTanh", "x -> y", "", alpha=float, beta=float)
@contributed("ParametricSoftplus", "x -> y", "", alpha=float, beta=float)
@rounding_once
def in_several_steps(node: Node, x: Variable) -> Variable:
    return activation(node, x)


@converter("PRelu")
def prelu(node: Node, x: Variable, slope: Variable) -> Variable:
    if node.opset < 7 and slope.ndim == 1:  # It did not broadcast yet, but went by channels.
        slope = per_channel(slope, x)
    return ops.where(x > 0, x, x * ops.expand(slope, x.shape))


@converter("Shrink")
@rounding_once
def shrink(node: Node, x: Variable) -> Variable:
    """Its function would round the attributes for integers, where only the result should be."""
    real = x if is_float(x.dtype) else ops.cast(x, FLOAT64)
    limit, bias = node["lambd"], node["bias"]
    moved, bias = (x, int(bias)) if x.dtype == INT64 and bias.is_integer() else (real, bias)
    above = ops.where(real > limit, moved - bias, 0)
    return ops.cast(ops.where(real < -limit, moved + bias, above), x.dtype)


@converter("Gelu")
def gelu(node: Node, x: Variable) -> Variable:
    return ops.gelu(x, node.choice("approximate", "none", "tanh"))
