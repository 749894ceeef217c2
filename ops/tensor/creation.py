"""Ops that make values out of nothing, and those that pass a value on."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
import numpy.typing as npt

from ...framework import Gradients, OperatorWithKernel, Variable, op_function, register
from ...framework.context import dtype_or_default
from ...framework.errors import ArgumentError, DTypeError, ProgramError
from ...framework.lowering import Builder, Value
from ...framework.registry import op_function_named
from ...framework.types import dtypes
from ...framework.types.dims import Dim, Shape, Size
from ...framework.types.dtypes import Array, ArrayModule, DType, DTypeLike, Number, as_dtype
from ...framework.types.shapes import ShapeLike, TensorType, as_shape
from ..families import ViewOp


@register
class Constant(OperatorWithKernel):
    """A fixed array, saved with the graph."""

    type = "constant"
    is_cheap = True
    only_moves = True
    value: Array

    def infer(self) -> TensorType:
        return TensorType(self.value.shape, as_dtype(self.value.dtype))

    def kernel(self, xp: ArrayModule) -> Array:
        return xp.asarray(self.value)

    def lower(self, b: Builder) -> Value:
        return b.literal(self.value)


@op_function
def constant(array: npt.ArrayLike | Dim, dtype: DTypeLike | None = None) -> Variable:
    """A copy of `array` as part of the graph, or the size of a dim as an int64."""
    if isinstance(array, Dim):
        return full((), array, dtype)
    return Constant(value=as_array(array, dtype))()


@register
class Full(OperatorWithKernel):
    """One number, or the size of a dim, in every element."""

    type = "full"
    is_cheap = True
    only_moves = True
    shape: Shape = ()
    value: Number | Dim
    dtype: DType

    def infer(self) -> TensorType:
        if not isinstance(self.value, Dim):
            self.value = as_number(self.value, self.dtype)
        return TensorType(self.shape, self.dtype)

    def kernel(self, xp: ArrayModule) -> Array:
        return xp.broadcast_to(dtypes.converted(xp.asarray(self.value), self.dtype), self.shape)

    def lower(self, b: Builder) -> Value:
        if isinstance(self.value, Dim):
            return b.compute(self.shape, lambda _: b.cast(b.position(self.value), self.dtype))
        number = b.number(self.value, self.dtype)
        return b.compute(self.shape, lambda _: number)


@op_function
def full(
    shape: ShapeLike, fill_value: Number | Dim | Variable, dtype: DTypeLike | None = None
) -> Variable:
    """`fill_value` in every element."""
    if isinstance(fill_value, Variable) and not fill_value.ndim:  # such as `1 / dim`
        number = cast(fill_value, fill_value.dtype if dtype is None else dtype)
        return op_function_named("expand")(number, shape)
    value: Any = fill_value.item() if isinstance(fill_value, np.generic) else fill_value
    if dtype is None:
        dtype = dtype_of_number(value)
    return Full(shape=as_shape(shape), value=value, dtype=as_dtype(dtype))()


@op_function
def zeros(shape: ShapeLike, dtype: DTypeLike | None = None) -> Variable:
    """0 in every element."""
    return full(shape, 0, dtype_or_default(dtype))


@op_function
def ones(shape: ShapeLike, dtype: DTypeLike | None = None) -> Variable:
    """1 in every element."""
    return full(shape, 1, dtype_or_default(dtype))


@op_function
def full_like(
    x: Variable | npt.ArrayLike, fill_value: Number | Dim | Variable, dtype: DTypeLike | None = None
) -> Variable:
    """`fill_value` in the shape and dtype of `x`, whose values are not needed."""
    model = x if isinstance(x, Variable) else as_array(x)
    return full(model.shape, fill_value, model.dtype if dtype is None else dtype)


@op_function
def zeros_like(x: Variable | npt.ArrayLike, dtype: DTypeLike | None = None) -> Variable:
    """0 in the shape and dtype of `x`."""
    return full_like(x, 0, dtype)


@op_function
def ones_like(x: Variable | npt.ArrayLike, dtype: DTypeLike | None = None) -> Variable:
    """1 in the shape and dtype of `x`."""
    return full_like(x, 1, dtype)


@register
class Iota(OperatorWithKernel):
    """The int64 numbers from 0 up to `size`."""

    type = "iota"
    is_cheap = True
    size: Size

    def infer(self) -> TensorType:
        return TensorType((self.size,), dtypes.INT64)

    def kernel(self, xp: ArrayModule) -> Array:
        return xp.arange(self.size, dtype=dtypes.INT64)

    def lower(self, b: Builder) -> Value:
        return b.compute((self.size,), lambda i: b.position(i[0]))


def iota(size: Size) -> Variable:
    return Iota(size=size)()


@register
class Identity(ViewOp):
    type = "identity"
    is_elementwise = True

    def infer(self, x: Variable) -> TensorType:
        return x.type

    def changes_nothing(self) -> bool:
        return True

    def kernel(self, xp: ArrayModule, x: Array) -> Array:
        return x

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return g

    def lower(self, b: Builder, x: Value) -> Value:
        return x


@op_function
def identity(x: Variable) -> Variable:
    """The same value, as a variable of its own."""
    return Identity()(x)


@register
class StopGradient(Identity):
    type = "stop_gradient"

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return None


@op_function
def stop_gradient(x: Variable) -> Variable:
    """The same value, through which no gradient flows."""
    return StopGradient()(x)


@register
class Cast(OperatorWithKernel):
    """Another dtype. A float becomes an integer by truncation.

    What int64 cannot hold, NaN too, becomes its lowest value; narrower integers keep the low bits.
    """

    type = "cast"
    is_cheap = is_elementwise = True
    only_moves = True
    dtype: DType

    def infer(self, x: Variable) -> TensorType:
        between_floats = dtypes.is_float(x.dtype) and dtypes.is_float(self.dtype)
        self.linear_inputs = ((0,),) if between_floats else ()
        return TensorType(x.shape, self.dtype)

    def changes_nothing(self) -> bool:
        return self.inputs[0].dtype == self.dtype

    def kernel(self, xp: ArrayModule, x: Array) -> Array:
        return _cast(xp, x, self.dtype)

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return g

    def lower(self, b: Builder, x: Value) -> Value:
        return b.compute(x.shape, lambda i: b.cast(x[i], self.dtype))


@op_function
def cast(x: Variable | npt.ArrayLike | Dim, dtype: DTypeLike) -> Variable:
    """`x` in another dtype. Floats become integers by truncation."""
    if not isinstance(x, Variable):
        return constant(x, dtype)
    if x.dtype == (dtype := as_dtype(dtype)):
        return x
    return Cast(dtype=dtype)(x if x.exact is None else x.exact)


def _cast(xp: ArrayModule, x: Array, dtype: DType) -> Array:
    if dtypes.is_float(x.dtype) and dtypes.is_integer(dtype):
        x = dtypes.widened(x)
        x = xp.where(xp.abs(x) < 2.0**63, x, -(2.0**63)).astype(dtypes.INT64)
    return dtypes.converted(x, dtype)


def as_number(value: object, dtype: DType) -> Number:
    """The Python number of the kind of `dtype`. An integer dtype must be able to hold it."""
    if not isinstance(value, (bool, int, float)):
        raise ArgumentError(f"the fill value must be a number, not {value!r}")
    if dtype == dtypes.BOOL:
        return bool(value)
    if isinstance(value, int) and abs(value) > sys.float_info.max:
        raise DTypeError(f"no dtype can hold an integer of {value.bit_length()} bits")
    if dtypes.is_float(dtype):
        return float(value)
    least, most = dtypes.extreme(dtype, highest=False), dtypes.extreme(dtype, highest=True)
    if not least - 1 < value < most + 1:
        raise DTypeError(f"{dtype} cannot hold the number {value}; cast first")
    return int(value)


def dtype_of_number(number: Number | Dim) -> DType:
    """The dtype that a number has when nothing else decides it."""
    if isinstance(number, (int, Dim)):
        return dtypes.BOOL if isinstance(number, bool) else dtypes.INT64
    return dtype_or_default()


def as_array(value: Any, dtype: DTypeLike | None = None) -> Array:
    """A read-only copy in a supported dtype. Python's floats get the default one unless told."""
    try:
        array = np.array(np.asarray(value), order="C")
    except ProgramError:
        raise ArgumentError(
            f"{value} is no array of numbers; pick one variable, or join them with og.stack"
        ) from None
    except ValueError as error:
        raise ArgumentError(f"expected a variable, a number or an array: {error}") from None
    if dtypes.kind_of(array.dtype) not in "biuf":
        raise ArgumentError(f"expected a variable, a number or an array of numbers, not {value!r}")
    if dtype is None:
        typed = isinstance(value, (np.ndarray, np.generic))
        dtype = (
            dtype_or_default() if array.dtype == dtypes.FLOAT64 and not typed else _holding(array)
        )
    with np.errstate(all="ignore"):
        array = _cast(np, array, as_dtype(dtype))
    array.flags.writeable = False
    return array


def _holding(array: Array) -> DType:
    """The array's dtype or, for those that only NumPy has, the next that holds its values."""
    if array.dtype.kind == "u" and array.itemsize > 1:
        if array.size and array.max() > dtypes.extreme(dtypes.INT64, highest=True):
            raise DTypeError(f"no dtype can hold the {array.dtype} value {array.max()}")
        return dtypes.INT32 if array.itemsize == 2 else dtypes.INT64
    return array.dtype
