"""Ops through which a run's values decide whether it fails, or how large a dim is."""

from __future__ import annotations

from collections.abc import Sequence

from ...framework import Gradients, OperatorWithKernel, Variable, op_function, register
from ...framework.context import current_block
from ...framework.errors import RunError, ShapeError
from ...framework.lowering import Builder, Value
from ...framework.runtime.interpreter import Run
from ...framework.types import dims
from ...framework.types.dims import Dim, Shape, Size
from ...framework.types.dtypes import INT64, Array, ArrayModule, is_integer
from ...framework.types.shapes import TensorType, as_size
from ..math.elementwise import broadcast_read
from ..operands import require_dtype
from .creation import cast
from .views import in_shape


@register
class Check(OperatorWithKernel):
    """The first input, but the run fails where the second is false.

    In `message`, `{value}` stands for the first such element, and `{0}`, `{1}`... for `sizes`.
    A run in which the size `zero` is not 0 is refused before it starts, with the same message.
    """

    type = "check"
    is_elementwise = True
    linear_inputs = ((0,),)
    only_moves = True
    can_fail = True
    error = RunError  # what it raises. It is not saved, so only a run's own copies may change it.
    message: str
    sizes: Shape = ()
    zero: Size = 0

    def infer(self, x: Variable, valid: Variable) -> TensorType:
        require_dtype(self.type, "b", valid)
        self.require_equal(as_size(self.zero), 0, self.message)
        return TensorType(self.broadcast(x, valid), x.dtype)

    def kernel(self, xp: ArrayModule, x: Array, valid: Array) -> Array:
        x, valid = xp.broadcast_arrays(x, valid)
        if not valid.all():
            raise self.error(self.message_for(x[~valid][0]))
        return x

    def message_for(self, value: object) -> str:
        message = self.message.replace("{value}", str(value))
        for position, size in enumerate(self.sizes):
            message = message.replace(f"{{{position}}}", str(size))
        return message

    def grad(self, g: Variable, out: Variable, x: Variable, valid: Variable) -> Gradients:
        return g, None

    def lower(self, b: Builder, x: Value, valid: Value) -> Value:
        whole = b.compute(self.outputs[0].shape, lambda i: broadcast_read(x, i))
        return b.checked(whole, lambda i: broadcast_read(valid, i))


@register
class BindDim(OperatorWithKernel):
    """Gives the dim `name` the size that its input holds. Ops that use the dim run after it."""

    type = "bind_dim"
    can_fail = True
    name: str

    @property
    def binds(self) -> str:
        return self.name

    def infer(self, size: Variable) -> tuple[TensorType, ...]:
        as_size(self.name)
        if size.type != TensorType((), INT64):
            raise ShapeError(f"bind_dim takes one int64, not {size}")
        return ()

    def run(self, run: Run, arrays: Sequence[Array]) -> Sequence[Array]:
        if arrays[0] < 0:
            raise RunError(f"the dim {self.name} cannot have the size {arrays[0]}")
        run.sizes[self.name] = int(arrays[0])
        return ()

    def lower(self, b: Builder, size: Value) -> tuple[Value, ...]:
        b.bind(self.name, size)
        return ()


def bind_dim(size: Variable, prefix: str) -> Dim:
    """A new dim, whose size is the value of `size`."""
    name = f"{prefix}.{current_block().ids.take() % 10**9}"
    BindDim(name=name)(size)
    return dims.symbol(name)


def one_integer(x: Variable, what: str) -> Variable:
    """`x` as a 0-d int64."""
    if not is_integer(x.dtype) or any(size != 1 for size in x.shape):
        raise ShapeError(f"{what} is one integer, not {x}")
    return in_shape(cast(x, INT64), ())


@op_function
def size_from(x: Variable) -> Dim:
    """What a variable means where an op takes a size: a dim that the run binds to its value."""
    return bind_dim(one_integer(x, "a size"), "size")


def check(x: Variable, valid: Variable, message: str, *sizes: Size) -> Variable:
    return Check(message=message, sizes=sizes)(x, valid)
