"""Losses. Each arrives whole, as one composite."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .... import ops
from ....framework import Variable
from ..table import convert_each, converts
from .neural import alike

REDUCTIONS = ("none", "mean", "sum")  # by ATen's number


def _comparing(function: Callable[..., Variable], *names: str) -> Callable[..., Variable]:
    """PyTorch broadcasts the target, which we do only when told."""

    def convert(x: Variable, target: Variable, reduction: int, *options: Any) -> Variable:
        x, target = alike(*ops.broadcast_tensors(x, target))
        return function(
            x, target, reduction=REDUCTIONS[reduction], **dict(zip(names, options, strict=True))
        )

    return convert


@converts("cross_entropy_loss")
def cross_entropy(
    x: Variable,
    target: Variable,
    weight: Variable | None,
    reduction: int,
    ignored: int,
    smoothing: float,
) -> Variable:
    return ops.cross_entropy(
        x,
        target,
        weight,
        ignore_index=ignored,
        reduction=REDUCTIONS[reduction],
        label_smoothing=smoothing,
    )


@converts("nll_loss", "nll_loss2d", "nll_loss_nd")
def nll_loss(
    x: Variable, target: Variable, weight: Variable | None, reduction: int, ignored: int
) -> Variable:
    return ops.nll_loss(x, target, weight, ignore_index=ignored, reduction=REDUCTIONS[reduction])


@converts("binary_cross_entropy")
def binary_cross_entropy(
    x: Variable, target: Variable, weight: Variable | None, reduction: int
) -> Variable:
    return ops.binary_cross_entropy(*alike(x, target, weight), reduction=REDUCTIONS[reduction])


@converts("binary_cross_entropy_with_logits")
def binary_cross_entropy_with_logits(
    x: Variable,
    target: Variable,
    weight: Variable | None,
    positive: Variable | None,
    reduction: int,
) -> Variable:
    *inputs, positive = alike(x, target, weight, positive)
    return ops.binary_cross_entropy_with_logits(
        *inputs, reduction=REDUCTIONS[reduction], pos_weight=positive
    )


@converts("kl_div")
def kl_div(x: Variable, target: Variable, reduction: int, *, log_target: bool) -> Variable:
    return _comparing(ops.kl_div, "log_target")(x, target, reduction, log_target)


convert_each(
    {
        "mse_loss": _comparing(ops.mse_loss),
        "l1_loss": _comparing(ops.l1_loss),
        "smooth_l1_loss": _comparing(ops.smooth_l1_loss, "beta"),
        "huber_loss": _comparing(ops.huber_loss, "delta"),
    }
)
