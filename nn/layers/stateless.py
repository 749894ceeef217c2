"""Layers without weights: activations, dropout, pooling and losses, each one op with its options.

`inplace` is taken for PyTorch's sake and changes nothing, since the compiler manages all memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, ClassVar, dataclass_transform

from ... import ops
from ...framework import Variable
from ...framework.registry import op_function_named
from ...ops.operands import Operand
from ..arguments import count, counts, number, one_of
from .convolution import Sizes
from .module import Module


@dataclass_transform(eq_default=False)
class _OneOp(Module):
    """Calls the op `function`. A subclass's fields are its arguments, and that op's keywords."""

    _function: ClassVar[str]

    def __init_subclass__(cls, function: str | None = None) -> None:
        if function is not None:
            cls._function = function
        if cls.__module__ == __name__:  # A user's subclass keeps its own __init__.
            dataclass(cls, eq=False, repr=False)

    def _options(self) -> dict[str, Any]:
        names = (field.name for field in fields(self) if field.name != "inplace")  # pyright: ignore[reportArgumentType]
        return {name: getattr(self, name) for name in names}

    def forward(self, *inputs: Operand, **named: Operand) -> Variable:
        return op_function_named(self._function)(*inputs, **(self._options() | named))

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in self._options().items())
        return f"{type(self).__name__}({options})"


class Identity(Module):
    """Gives its input. It takes any arguments, so that it can stand in for any layer."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def forward(self, x: Any) -> Any:
        return x


class Flatten(_OneOp):
    """Joins the axes from `start_dim` to `end_dim`: by default, all but the batch."""

    start_dim: int = 1
    end_dim: int = -1

    def forward(self, x: Variable) -> Variable:  # pyright: ignore[reportIncompatibleMethodOverride]
        return ops.flatten(x, self.start_dim, self.end_dim)


# Activations


class ReLU(_OneOp, function="relu"):
    inplace: bool = False


class LeakyReLU(_OneOp, function="leaky_relu"):
    negative_slope: float = 0.01
    inplace: bool = False


class ELU(_OneOp, function="elu"):
    alpha: float = 1.0
    inplace: bool = False


class GELU(_OneOp, function="gelu"):
    approximate: str = "none"

    def __post_init__(self) -> None:
        one_of(self.approximate, "approximate", ("none", "tanh"))


class SiLU(_OneOp, function="silu"):
    inplace: bool = False


class Hardswish(_OneOp, function="hardswish"):
    inplace: bool = False


class Softplus(_OneOp, function="softplus"):
    beta: float = 1.0
    threshold: float = 20.0


class Sigmoid(_OneOp, function="sigmoid"):
    """`1 / (1 + exp(-x))`."""


class Tanh(_OneOp, function="tanh"):
    """The hyperbolic tangent."""


class _AlongAxis(_OneOp):
    """The axis is `axis`, as in the ops, or `dim`, as in PyTorch."""

    axis: int = -1
    _: KW_ONLY
    dim: int | None = None

    def _options(self) -> dict[str, Any]:
        return {"axis": self.axis if self.dim is None else self.dim}


class Softmax(_AlongAxis, function="softmax"):
    """`exp(x)`, scaled to sum to 1 along the axis."""


class LogSoftmax(_AlongAxis, function="log_softmax"):
    """The logarithm of the softmax along the axis."""


class GLU(_AlongAxis, function="glu"):
    """The first half along the axis, times the sigmoid of the second."""


# Dropout


class Dropout(_OneOp, function="dropout"):
    """Zeroes each element with probability `p`, and scales the rest. A test clone leaves it out."""

    p: float = 0.5
    inplace: bool = False

    def __post_init__(self) -> None:
        number(self.p, "the probability p", 0, 1)

    def forward(self, x: Variable) -> Variable:  # pyright: ignore[reportIncompatibleMethodOverride]
        return ops.dropout(x, self.p, self.training)


class Dropout2d(Dropout):
    """Dropout of whole channels of `[batch, channels, height, width]`."""

    def forward(self, x: Variable) -> Variable:
        return x * super().forward(ops.ones([*x.shape[:2], *[1] * (x.ndim - 2)], x.dtype))


# Pooling and resizing


class _Pool(_OneOp):
    _rank: ClassVar[int]
    kernel_size: Sizes
    stride: Sizes | None = None
    padding: Sizes = 0

    def __post_init__(self) -> None:
        counts(self.kernel_size, self._rank, "kernel_size")
        counts(self.kernel_size if self.stride is None else self.stride, self._rank, "stride")
        counts(self.padding, self._rank, "padding", 0)


class _MaxPool(_Pool):
    dilation: Sizes = 1
    return_indices: bool = False
    ceil_mode: bool = False


class MaxPool1d(_MaxPool, function="max_pool1d"):
    _rank = 1


class MaxPool2d(_MaxPool, function="max_pool2d"):
    _rank = 2


class MaxPool3d(_MaxPool, function="max_pool3d"):
    _rank = 3


class _AvgPool(_Pool):
    ceil_mode: bool = False
    count_include_pad: bool = True


class AvgPool1d(_AvgPool, function="avg_pool1d"):
    _rank = 1


class AvgPool2d(_AvgPool, function="avg_pool2d"):
    _rank = 2
    divisor_override: int | None = None


class AvgPool3d(_AvgPool, function="avg_pool3d"):
    _rank = 3
    divisor_override: int | None = None


class _AdaptivePool(_OneOp):
    output_size: int | Sequence[int | None]

    def __post_init__(self) -> None:
        sizes = self.output_size
        for size in sizes if isinstance(sizes, (list, tuple)) else [sizes]:
            if size is not None:
                count(size, "output_size", 0)


class AdaptiveAvgPool1d(_AdaptivePool, function="adaptive_avg_pool1d"):
    """Averages `[batch, channels, length]` down to `output_size`."""


class AdaptiveAvgPool2d(_AdaptivePool, function="adaptive_avg_pool2d"):
    """Averages `[batch, channels, height, width]` down to `output_size`."""


class AdaptiveAvgPool3d(_AdaptivePool, function="adaptive_avg_pool3d"):
    """Averages `[batch, channels, depth, height, width]` down to `output_size`."""


class AdaptiveMaxPool1d(_AdaptivePool, function="adaptive_max_pool1d"):
    return_indices: bool = False


class AdaptiveMaxPool2d(_AdaptivePool, function="adaptive_max_pool2d"):
    return_indices: bool = False


class AdaptiveMaxPool3d(_AdaptivePool, function="adaptive_max_pool3d"):
    return_indices: bool = False


class Upsample(_OneOp, function="interpolate"):
    size: Sizes | None = None
    scale_factor: float | Sequence[float] | None = None
    mode: str = "nearest"
    align_corners: bool | None = None
    recompute_scale_factor: bool | None = None


class PixelShuffle(_OneOp, function="pixel_shuffle"):
    upscale_factor: int


class PixelUnshuffle(_OneOp, function="pixel_unshuffle"):
    downscale_factor: int


# Losses: each is called with a prediction and a target.


class _Loss(_OneOp):
    _: KW_ONLY
    reduction: str = "mean"


class MSELoss(_Loss, function="mse_loss"):
    """The squared error."""


class L1Loss(_Loss, function="l1_loss"):
    """The absolute error."""


class HuberLoss(_OneOp, function="huber_loss"):
    reduction: str = "mean"
    delta: float = 1.0


class KLDivLoss(_Loss, function="kl_div"):
    _: KW_ONLY
    log_target: bool = False


class NLLLoss(_Loss, function="nll_loss"):
    weight: Operand | None = None
    _: KW_ONLY
    ignore_index: int = -100


class CrossEntropyLoss(_Loss, function="cross_entropy"):
    weight: Operand | None = None
    _: KW_ONLY
    ignore_index: int = -100
    label_smoothing: float = 0.0


class BCEWithLogitsLoss(_Loss, function="binary_cross_entropy_with_logits"):
    weight: Operand | None = None
    _: KW_ONLY
    pos_weight: Operand | None = None


class CTCLoss(_OneOp, function="ctc_loss"):
    """It is called with log-probabilities, targets, and the lengths of both."""

    blank: int = 0
    reduction: str = "mean"
    zero_infinity: bool = False
