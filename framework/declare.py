"""Declaring the variables that no op makes: inputs, parameters and other state."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

import numpy as np
import numpy.typing as npt

from .block import Block, OpIds, trace
from .context import (
    Role,
    building,
    building_with,
    current_block,
    default_main_program,
    dtype_or_default,
    user_location,
)
from .errors import ArgumentError, DTypeError, ProgramError, ShapeError
from .op_functions import builds_ops, variables_in
from .registry import op_function_named
from .runtime.scope import given_array
from .types.dims import Dim, Shape, format_shape, symbol
from .types.dtypes import Array, DType, DTypeLike, cast_without_loss, computing_dtype, is_float
from .types.shapes import ShapeLike, SizeLike, TensorType, as_shape, as_size
from .variable import Data, Parameter, State, Variable

# An initializer builds the ops that compute a first value of the given shape and dtype.
Initializer: TypeAlias = Callable[[Shape, DType], Variable]
S = TypeVar("S", bound=State)


@builds_ops
def data(
    name: str,
    shape: Sequence[SizeLike | None],
    dtype: DTypeLike | None = None,
    *,
    default: npt.ArrayLike | None = None,
) -> Variable:
    """An input. A dim is a number, a name, or None or -1 for a name of its own.

    With a `default`, a run need not feed it.
    """
    block = default_main_program().global_block()
    if isinstance(shape, str) or not isinstance(shape, Sequence):
        given = "an array, which a run is fed" if isinstance(shape, np.ndarray) else repr(shape)
        raise ShapeError(
            f"the shape of {name!r} is a list of dims, not {given}; "
            'write og.data("x", ["batch", 64], "float32")'
        )
    for x in variables_in(shape):
        raise ShapeError(f"the shape of {name!r} cannot depend on {x}; give that dim a name")
    sizes = tuple(
        symbol(f"{name}.{axis}") if size is None or size == -1 else as_size(size)
        for axis, size in enumerate(shape)
    )
    if any(isinstance(size, int) and size < 0 for size in sizes):
        raise ShapeError(f"the shape {format_shape(shape)} of {name!r} has a negative size")
    variable = Data(block, name, TensorType(sizes, dtype_or_default(dtype)))
    variable.declared_at = user_location()
    if default is not None:
        variable.default = checked_default(variable, given_array(default, "default", variable))
    block.declare(variable)
    return variable


def checked_default(x: Data, given: Array) -> Array:
    """A read-only copy of an input's default, in the input's dtype."""
    pairs = zip(x.shape, given.shape, strict=False)
    if given.ndim != x.ndim or any(isinstance(a, int) and a != b for a, b in pairs):
        raise ShapeError(f"{x} cannot have a default of shape {format_shape(given.shape)}")
    if (array := cast_without_loss(np.array(given, order="C"), x.dtype)) is None:
        raise DTypeError(f"{x} cannot hold its default, of {given.dtype}, without changing it")
    array.flags.writeable = False
    return array


@builds_ops
def create_parameter(
    shape: ShapeLike,
    dtype: DTypeLike | None = None,
    name: str | None = None,
    initializer: Initializer | npt.ArrayLike | None = None,
) -> Parameter:
    """Trainable state. `initializer` is an initializer, a number or an array.

    By default a matrix or higher starts from Xavier's uniform distribution, and others from 0.
    """
    if isinstance(shape, np.ndarray) and is_float(shape.dtype):
        raise ShapeError("to start from an array, write create_parameter(a.shape, initializer=a)")
    if not is_float(dtype_or_default(dtype)):
        raise DTypeError(f"a parameter must be a float, not {dtype}; use create_global_var")
    value = _default_initializer if initializer is None else initializer
    return _create(Parameter, "parameter", shape, dtype, name, value)


@builds_ops
def create_global_var(
    shape: ShapeLike,
    value: Initializer | npt.ArrayLike,
    dtype: DTypeLike | None = None,
    name: str | None = None,
    *,
    update_in_test: bool = False,
) -> State:
    """State that is not trained, such as a counter. It starts as `value`.

    A test clone drops its `assign`, unless it is made with `update_in_test`, as a cache should be.
    """
    state = _create(State, "state", shape, dtype, name, value)
    state.update_in_test = bool(update_in_test)
    return state


def initialize_again(state: State, value: Initializer | npt.ArrayLike) -> None:
    """Give state another initializer, in place of the value that it may have by now."""
    state.initializer = _initializer_of(state, value)
    state.program.scope.forget(state)


def _default_initializer(shape: Shape, dtype: DType) -> Variable:
    if len(shape) < 2:
        return op_function_named("full")(shape, 0, dtype)
    rows, columns, *window = (int(size) for size in shape)
    bound = (6 / max((rows + columns) * int(np.prod(window)), 1)) ** 0.5
    return op_function_named("rand")(shape, dtype) * (2 * bound) - bound


def _create(
    cls: type[S],
    prefix: str,
    shape: ShapeLike,
    dtype: DTypeLike | None,
    name: str | None,
    value: Initializer | npt.ArrayLike,
) -> S:
    program, outermost = default_main_program(), current_block()
    while outermost.parent:
        outermost = outermost.parent
    block = program.global_block()
    if outermost is not block:
        raise ProgramError("state cannot be created inside an op; create it first and pass it in")
    type = TensorType(as_shape(shape), dtype_or_default(dtype))
    if any(isinstance(size, Dim) or size < 0 for size in type.shape):
        raise ShapeError(f"state needs fixed sizes, not {format_shape(type.shape)}")
    name = block.unique_name(building.name_scope + prefix) if name is None else name
    state = cls(block, name, type)
    sharers = (relative for relative in program.family if relative.scope is program.scope)
    if any(state.name in relative.global_block().vars for relative in sharers):
        raise ProgramError(f"the name {state.name!r} is taken, in this program or a clone of it")
    state.initializer = _initializer_of(state, value)
    state.declared_at = user_location()
    block.declare(state)
    program.scope.declare(state)
    return state


def _initializer_of(state: State, value: Initializer | npt.ArrayLike) -> Block | Array:
    if isinstance(value, (str, type)):
        raise ArgumentError(
            f"an initializer is an object, as og.initializer.Normal() is, not {value!r}"
        )
    if callable(value):
        build = value
    else:
        try:
            given = np.asarray(value)
        except ValueError as error:
            raise ArgumentError(f"the first value of {state} is no array: {error}") from None
        if given.ndim and given.shape != state.shape:
            raise ShapeError(
                f"{state} cannot start from an array of shape {format_shape(given.shape)}"
            )
        array = cast_without_loss(given, state.dtype)
        if array is None:
            raise DTypeError(
                f"{state} cannot hold these {given.dtype} values without changing them"
            )
        if array.ndim:
            return np.array(array, order="C")

        def build(shape: Shape, dtype: DType, /) -> Variable:
            return op_function_named("full")(shape, array.item(), dtype)

    def outputs() -> list[Variable]:
        wide = computing_dtype(state.dtype)  # A half starts as the float32 value, rounded.
        if not isinstance(result := build(state.shape, wide), Variable):
            raise ArgumentError(
                f"the initializer of {state} must build a variable, not {type(result).__name__}; "
                "pass an array itself as the initializer"
            )
        return [op_function_named("cast")(result, state.dtype) if result.dtype == wide else result]

    with building_with(role=Role.FORWARD, name_scope="", stage=None):
        block = trace(outputs, [], OpIds())
    if block.outputs[0].type != state.type:
        raise ShapeError(f"the initializer of {state} gives {block.outputs[0].type}")
    return block
