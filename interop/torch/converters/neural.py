"""Activations, norms, attention and embeddings. Each arrives whole, as one composite."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from .... import ops
from ....framework import Variable
from ....framework.types.dims import Size
from ....framework.types.dtypes import promote
from ....ops.neural.normalization import BatchNorm, InstanceNorm, RunningNormOp
from ..cells import Cell
from ..table import convert_each, converts

_SAME_NAME = "gelu glu hardsigmoid hardswish leaky_relu relu sigmoid silu softplus"
STATISTICS = ("running_mean", "running_var")


def alike(*inputs: Variable | None) -> list[Any]:
    """In one dtype. PyTorch's layers mix halves with float32 weights, under autocast say."""
    dtype = functools.reduce(promote, [x.dtype for x in inputs if x is not None])
    return [None if x is None else ops.cast(x, dtype) for x in inputs]


@converts("hardtanh")
def hardtanh(x: Variable, low: float, high: float) -> Variable:
    """Unlike `clip`, it has no gradient at its bounds."""
    return ops.where(
        x <= low, ops.full((), low, x.dtype), ops.where(x >= high, ops.full((), high, x.dtype), x)
    )


@converts("elu")
def elu(x: Variable, alpha: float, scale: float = 1, input_scale: float = 1) -> Variable:
    if scale == input_scale == 1:
        return ops.elu(x, alpha)
    return ops.elu(x * input_scale, alpha * input_scale) * (scale / input_scale)


@converts("layer_norm")
def layer_norm(
    x: Variable, shape: Sequence[Size], weight: Variable | None, bias: Variable | None, eps: float
) -> Variable:
    x, weight, bias = alike(x, weight, bias)
    return ops.layer_norm(x, shape, weight, bias, eps)


@converts("rms_norm")
def rms_norm(
    x: Variable, shape: Sequence[Size], weight: Variable | None, eps: float | None
) -> Variable:
    x, weight = alike(x, weight)
    return ops.rms_norm(x, shape, weight, eps)


@converts("group_norm")
def group_norm(
    x: Variable, groups: int, weight: Variable | None, bias: Variable | None, eps: float
) -> Variable:
    x, weight, bias = alike(x, weight, bias)
    return ops.group_norm(x, groups, weight, bias, eps)


def _running_norm(kind: type[RunningNormOp]) -> Any:
    def convert(
        x: Variable,
        weight: Variable | None,
        bias: Variable | None,
        mean: Cell | None,
        variance: Cell | None,
        training: bool,
        momentum: float,
        eps: float,
    ) -> Variable:
        op, cells = kind(eps=eps, training=training), [mean, variance]
        # In training only a test clone reads them, which does not move them from call to call.
        running = [cell and (cell.first if training else cell.read()) for cell in cells]
        x, *others = alike(x, *running, weight, bias)
        if training and mean and variance:
            for cell, move in zip(
                (mean, variance), op.moves(ops.stop_gradient(x), momentum), strict=True
            ):
                cell.write(ops.cast(move(cell.read()), cell.first.dtype))
        return op(x, *others)

    return convert


batch_norm = converts("batch_norm", cells=STATISTICS)(_running_norm(BatchNorm))
converts("instance_norm", cells=STATISTICS)(_running_norm(InstanceNorm))


@converts("scaled_dot_product_attention")
def attention(
    query: Variable,
    key: Variable,
    value: Variable,
    mask: Variable | None,
    dropout: float,
    is_causal: bool,
    *,
    scale: float | None,
    enable_gqa: bool,
) -> Variable:
    query, key, value = alike(query, key, value)
    return ops.scaled_dot_product_attention(
        query, key, value, mask, dropout, is_causal, scale, enable_gqa
    )


@converts("embedding")
def embedding(
    weight: Variable, ids: Variable, padding: int, by_frequency: bool, sparse: bool
) -> Variable:
    return ops.embedding(
        ids, weight, None if padding < 0 else padding, scale_grad_by_freq=by_frequency
    )


convert_each(
    {
        **{name: getattr(ops, name) for name in _SAME_NAME.split()},
        "log_sigmoid": ops.logsigmoid,
        "relu6": lambda x: hardtanh(x, 0, 6),
        "mish": lambda x: x * ops.tanh(ops.softplus(x)),
        "softmax special_softmax": ops.softmax,
        "log_softmax special_log_softmax": ops.log_softmax,
        "_softmax": lambda x, axis, widens, *, result: ops.softmax(x, axis, result.dtype),
        "_log_softmax": lambda x, axis, widens, *, result: ops.log_softmax(x, axis, result.dtype),
    }
)
