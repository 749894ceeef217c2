"""Pooling to a given size: window i of n covers floor(i * length / n) to ceil((i + 1) * ...)."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from ...framework import CompositeOp, Variable, op_function, register
from ...framework.errors import ShapeError
from ...framework.types import dims
from ...framework.types.dims import Shape, Size, product
from ...framework.types.dtypes import INT64
from ...framework.types.shapes import SizeLike, as_size
from ..math.arithmetic import minimum
from ..math.elementwise import where
from ..operands import Operand, as_variable, require_dtype
from ..reduce.reduction import mean, sum
from ..tensor.creation import cast, iota
from ..tensor.indexed import gather, index_select
from ..tensor.views import along, reshape
from .options import each_axis
from .pooling import AvgPool, MaxPool, first_maximum, places_in
from .spatial import batched

OutputSize: TypeAlias = "SizeLike | Sequence[SizeLike | None] | None"


def _uneven_windows(length: Size, count: Size) -> tuple[Variable, Variable]:
    """Each window's indices as a row, padded with its last one, and a mask of the unpadded."""
    numbers = reshape(iota(count), (count, 1))
    ends = ((numbers + 1) * length + (count - 1)) // count
    taps = length if count == 1 else dims.ceil_divide(length, count) + 1
    indices = numbers * length // count + iota(taps)
    return minimum(indices, ends - 1), indices < ends


class AdaptivePoolOp(CompositeOp):
    output_size: Shape

    def validate(self, x: Variable) -> None:
        require_dtype(self.type, "f", x)
        if not 0 < len(self.output_size) == x.ndim - 2:
            raise ShapeError(f"{self.type} cannot pool {x} to {list(self.output_size)}")
        for size in (*x.shape[2:], *self.output_size):
            what = f"{self.type} of {x} to {list(self.output_size)} needs sizes of at least 1"
            self.require_at_most(1, size, what)

    def even_windows(self, x: Variable) -> dict[str, Any] | None:
        """The options of a plain pooling that does the same, if there is one."""
        kernel = tuple(map(dims.exact_quotient, x.shape[2:], self.output_size))
        if not all(isinstance(size, int) for size in kernel):
            return None
        zeros, ones = (0,) * len(kernel), (1,) * len(kernel)
        return {"kernel_size": kernel, "stride": kernel, "padding": zeros, "dilation": ones}


@register
class AdaptiveAvgPool(AdaptivePoolOp):
    """The means of as many windows as `output_size` says."""

    type = "adaptive_avg_pool"

    def decompose(self, x: Variable) -> Variable:
        self.validate(x)
        if all(count == 1 for count in self.output_size):
            return mean(x, range(2, x.ndim), keepdims=True)
        if options := self.even_windows(x):
            return AvgPool(**options)(x)
        for axis, count in enumerate(self.output_size, 2):
            indices, real = _uneven_windows(x.shape[axis], count)
            real = along(real, x, axis)
            totals = sum(where(real, index_select(x, axis, indices), 0), axis + 1)
            x = totals / cast(sum(real, 1), x.dtype)
        return x


def _pool(op: Callable[..., AdaptivePoolOp], rank: int, x: Operand, output_size: OutputSize) -> Any:
    def build(x: Variable) -> Any:
        wanted = zip(each_axis(output_size, rank, "output_size"), x.shape[2:], strict=True)
        return op(output_size=[own if size is None else as_size(size) for size, own in wanted])(x)

    return batched(as_variable(x), rank, build)


@op_function
def adaptive_avg_pool1d(x: Operand, output_size: OutputSize) -> Variable:
    """The means of `output_size` windows that cover `x` [batch, channels, length]."""
    return _pool(AdaptiveAvgPool, 1, x, output_size)


@op_function
def adaptive_avg_pool2d(x: Operand, output_size: OutputSize) -> Variable:
    """Average `x` [batch, channels, height, width] to `output_size`, where None keeps a size."""
    return _pool(AdaptiveAvgPool, 2, x, output_size)


@op_function
def adaptive_avg_pool3d(x: Operand, output_size: OutputSize) -> Variable:
    """As `adaptive_avg_pool2d`, for `x` [batch, channels, depth, height, width]."""
    return _pool(AdaptiveAvgPool, 3, x, output_size)


@register
class AdaptiveMaxPool(AdaptivePoolOp):
    """The maxima of as many windows as `output_size` says, and their flat places."""

    type = "adaptive_max_pool"

    def decompose(self, x: Variable) -> tuple[Variable, Variable]:
        self.validate(x)
        if options := self.even_windows(x):
            return MaxPool(**options, return_indices=True)(x)
        values, places = x, places_in(x.shape[2:])
        for axis, count in reversed(list(enumerate(self.output_size))):
            indices, _ = _uneven_windows(x.shape[2 + axis], count)
            values = index_select(values, 2 + axis, indices)
            places = index_select(places, axis, indices)
        winners = cast(first_maximum(values, places, list(range(3, values.ndim, 2))), INT64)
        flat = reshape(x, (*x.shape[:2], product(x.shape[2:])))
        highest = gather(flat, 2, reshape(winners, (*x.shape[:2], product(self.output_size))))
        shape = (*x.shape[:2], *self.output_size)
        return reshape(highest, shape), reshape(winners, shape)


@op_function
def adaptive_max_pool1d(x: Operand, output_size: OutputSize, return_indices: bool = False) -> Any:
    """The maxima of the windows of `adaptive_avg_pool1d`, and if asked their places too."""
    found = _pool(AdaptiveMaxPool, 1, x, output_size)
    return found if return_indices else found[0]


@op_function
def adaptive_max_pool2d(x: Operand, output_size: OutputSize, return_indices: bool = False) -> Any:
    """The maxima of the windows of `adaptive_avg_pool2d`, and if asked their flat places too."""
    found = _pool(AdaptiveMaxPool, 2, x, output_size)
    return found if return_indices else found[0]


@op_function
def adaptive_max_pool3d(x: Operand, output_size: OutputSize, return_indices: bool = False) -> Any:
    """The maxima of the windows of `adaptive_avg_pool3d`, and if asked their flat places too."""
    found = _pool(AdaptiveMaxPool, 3, x, output_size)
    return found if return_indices else found[0]
