"""GELUs, and products and convolutions together with what follows them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..... import ops
from .....framework import Variable
from .....framework.errors import ArgumentError, ShapeError
from ...importer.contributed import contributed
from ...importer.node import Node
from ..math.matrices import gemm, matmul, plus
from ..neural.activations import ACTIVATIONS
from ..neural.windows import conv
from ..precision import upcast

_PRODUCT: dict[str, Any] = {"alpha": 1.0, "transA": 0, "transB": 0}
WINDOWS: dict[str, Any] = {
    **dict.fromkeys(["kernel_shape", "strides", "dilations", "pads"], list[int]),
    "auto_pad": "NOTSET",
    "group": 1,
}


@contributed("Gelu", "X -> Y")
@contributed("BiasGelu", "A B -> C")
@contributed("FastGelu", "X bias? -> Y")
def gelu(node: Node, x: Variable, bias: Variable | None = None) -> Variable:
    return ops.gelu(plus(x, bias), "tanh" if "Fast" in node.op_type else "none")


@contributed("GemmFastGelu", "X W bias? -> Y")
def gemm_fast_gelu(node: Node, x: Variable, weight: Variable, bias: Variable | None) -> Variable:
    return gelu(node, x @ weight, bias)


@contributed("QuickGelu", "X -> Y", alpha=1.702)
def quick_gelu(node: Node, x: Variable) -> Variable:
    return ops.silu(x) if node["alpha"] == 1 else x * ops.sigmoid(x * node["alpha"])


@contributed("BiasSplitGelu", "X bias -> Y")
def bias_split_gelu(node: Node, x: Variable, bias: Variable) -> Variable:
    value, gate = ops.split(plus(x, bias), [x.shape[-1] // 2] * 2, -1)
    return value * ops.gelu(gate)


@contributed("BiasAdd", "X bias skip -> Y")
def bias_add(node: Node, x: Variable, bias: Variable, skip: Variable) -> Variable:
    return plus(x, bias, skip)


@contributed("MemcpyFromHost", "X:any -> Y:any", domain="")
@contributed("MemcpyToHost", "X:any -> Y:any", domain="")
def copy(node: Node, x: Variable) -> Variable:
    return x


@contributed("FusedMatMul", "A B -> Y", transBatchA=0, transBatchB=0, **_PRODUCT)
@contributed("TransposeMatMul", "A B -> Y", **_PRODUCT)
def fused_matmul(node: Node, a: Variable, b: Variable) -> Variable:
    operands = _transposed(node, a, "A"), _transposed(node, b, "B")
    if node["alpha"] == 1:
        return matmul(node, *operands)
    # A product of halves may fit their range only once it is scaled.
    return ops.cast(matmul(node, *map(upcast, operands)) * node["alpha"], a.dtype)


def _transposed(node: Node, x: Variable, which: str) -> Variable:
    if node.get(f"transBatch{which}"):
        if x.ndim < 3:
            raise ShapeError(f"with transBatch{which} it needs a batch of matrices, not {x}")
        x = ops.movedim(x, 0, -2)
    return ops.swapaxes(x, -1, -2) if node[f"trans{which}"] and x.ndim > 1 else x


@contributed(
    "FusedGemm",
    "A B C? -> Y",
    beta=1.0,
    activation=str,
    activation_alpha=float,
    activation_beta=float,
    activation_gamma=float,
    **_PRODUCT,
)
def fused_gemm(node: Node, a: Variable, b: Variable, bias: Variable | None) -> Variable:
    settings = (node.get(f"activation_{name}") for name in ("alpha", "beta", "gamma"))
    return _activated(node, gemm(node, a, b, bias), [x for x in settings if x is not None])


@contributed(
    "FusedConv", "X W B? Z? -> Y", activation=str, activation_params=list[float], **WINDOWS
)
def fused_conv(
    node: Node, x: Variable, weight: Variable, bias: Variable | None, skip: Variable | None
) -> Variable:
    y = plus(conv(node, x, weight, bias), skip)
    return _activated(node, y, node.get("activation_params", []))


@contributed("NhwcConv", "X W B? -> Y", **WINDOWS)
def channels_last_conv(
    node: Node, x: Variable, weight: Variable, bias: Variable | None
) -> Variable:
    y = conv(node, ops.movedim(x, -1, 1), ops.movedim(weight, -1, 1), bias)
    return ops.movedim(y, 1, -1)


def _activated(node: Node, x: Variable, settings: Sequence[float]) -> Variable:
    if not (name := node.get("activation")):
        return x
    if name.lower() not in ACTIVATIONS:
        raise ArgumentError(f"its activation {name!r} is not supported")
    function, wanted = ACTIVATIONS[name.lower()]
    if len(settings) != len(wanted):
        raise ArgumentError(f"its activation {name} takes {len(wanted)} numbers, not {settings}")
    return function(x, *settings)
