"""Convolutions, pooling and resizing, in one to three dimensions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from .... import ops
from ....framework import Variable
from ..table import convert_each, converts
from .neural import alike


def _plain(arguments: Sequence[Any]) -> list[Any]:
    """A list of one size stands for every axis, and an empty stride for the kernel's size."""
    return [(x[0] if len(x) == 1 else x or None) if isinstance(x, list) else x for x in arguments]


def _convolving(function: Callable[..., Variable]) -> Callable[..., Variable]:
    return lambda x, weight, bias, *options: function(*alike(x, weight, bias), *_plain(options))


def _pooling(function: Callable[..., Any], **fixed: bool) -> Callable[..., Any]:
    return lambda x, *options: function(x, *_plain(options), **fixed)


@converts("convolution")
def convolution(
    x: Variable,
    weight: Variable,
    bias: Variable | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: int,
) -> Variable:
    name = f"conv{'_transpose' * transposed}{weight.ndim - 2}d"
    options = (output_padding, groups, dilation) if transposed else (dilation, groups)
    return _convolving(getattr(ops, name))(x, weight, bias, stride, padding, *options)


def _nearest(mode: str) -> Callable[..., Variable]:
    return lambda x, size, factors: ops.interpolate(x, size, factors, mode)


def _blending(mode: str, **options: bool) -> Callable[..., Variable]:
    return lambda x, size, aligned, factors: ops.interpolate(
        x, size, factors, mode, aligned, **options
    )


for _rank in (1, 2, 3):
    _ours = {
        name: getattr(ops, f"{name}{_rank}d")
        for name in (
            "conv",
            "conv_transpose",
            "max_pool",
            "avg_pool",
            "adaptive_avg_pool",
            "adaptive_max_pool",
        )
    }
    convert_each(
        {
            f"conv{_rank}d": _convolving(_ours["conv"]),
            f"conv_transpose{_rank}d": _convolving(_ours["conv_transpose"]),
            f"max_pool{_rank}d": _pooling(_ours["max_pool"]),
            f"max_pool{_rank}d_with_indices": _pooling(_ours["max_pool"], return_indices=True),
            f"avg_pool{_rank}d": _pooling(_ours["avg_pool"]),
            f"adaptive_avg_pool{_rank}d _adaptive_avg_pool{_rank}d": _pooling(
                _ours["adaptive_avg_pool"]
            ),
            f"adaptive_max_pool{_rank}d": _pooling(_ours["adaptive_max_pool"], return_indices=True),
            f"upsample_nearest{_rank}d.vec": _nearest("nearest"),
            f"_upsample_nearest_exact{_rank}d.vec": _nearest("nearest-exact"),
        }
    )

convert_each(
    {
        "upsample_linear1d.vec": _blending("linear"),
        "upsample_bilinear2d.vec": _blending("bilinear"),
        "upsample_trilinear3d.vec": _blending("trilinear"),
        "upsample_bicubic2d.vec": _blending("bicubic"),
        "_upsample_bilinear2d_aa.vec": _blending("bilinear", antialias=True),
        "_upsample_bicubic2d_aa.vec": _blending("bicubic", antialias=True),
    }
)
