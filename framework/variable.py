"""Variables: the named values of a program, and Python's operators on them."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from .context import user_location
from .errors import CallError, Location, ProgramError, ShapeError
from .hints import habits
from .hints.calls import checks_calls
from .hints.public import shows
from .registry import op_function_named
from .types.dims import Shape
from .types.dtypes import Array, DType
from .types.shapes import TensorType

if TYPE_CHECKING:
    from .block import Block
    from .operator import OperatorWithKernel
    from .program import Program

_serials = itertools.count()


def _unary(name: str) -> Callable[[Variable], Variable]:
    return lambda self: op_function_named(name)(self)


def _binary(name: str) -> Callable[[Variable, Any], Variable]:
    return lambda self, other: op_function_named(name)(self, other)


def _reflected(name: str) -> Callable[[Variable, Any], Variable]:
    return lambda self, other: op_function_named(name)(other, self)


@checks_calls
@shows("name", "shape", "dtype", "ndim", "T", "program", "stop_gradient", "named")
@habits.explains("a variable", habits.VARIABLE)
class Variable:
    """A tensor in a program: the output of one op, or an input. It has no value until a run."""

    __array_ufunc__ = None
    is_set_aside = False  # It is state that has left its program until it is used again.
    exact: Variable | None = None  # If it is weakly typed, as `1 / dim` is: its unrounded value.
    op: OperatorWithKernel | None = None
    stop_gradient = False
    shards: tuple[tuple[str, int], ...] = ()  # each axis of a mesh, with its own that that splits
    declared_at: Location | None = None  # for an input or state, which no op makes

    def __init__(self, block: Block, name: str, type: TensorType) -> None:
        self.block = block
        self._name = name  # Its block files it under that, so only the block changes it.
        self.type = type
        self.serial = next(_serials)  # orders variables by age, whatever they are renamed to
        self.lineage = self.serial  # the same for the variables that stand for it in clones

    @property
    def ndim(self) -> int:
        return len(self.type.shape)

    @property
    def program(self) -> Program:
        return self.block.program

    @property
    def T(self) -> Variable:
        """The axes in reverse order."""
        return op_function_named("transpose")(self)

    def named(self, name: str) -> Variable:
        """Rename the variable, here and in the program's clones, and return it."""
        self.block.rename(self, name)
        return self

    if TYPE_CHECKING:
        name: str
        shape: Shape
        dtype: DType
    else:  # These are read so often that they are properties without Python code.
        shape = property(operator.attrgetter("type.shape"))
        dtype = property(operator.attrgetter("type.dtype"))
        name = property(operator.attrgetter("_name"), named)

    def __repr__(self) -> str:
        return f"{self.name} {self.type}"

    def __bool__(self) -> bool:
        raise ProgramError(
            f"{self} has no value while the program is built, so Python cannot branch on it; "
            "use og.cond(pred, true_fn, false_fn), or og.where to choose element by element",
            user_location(),
        )

    def __array__(self, *_: object, **__: object) -> Array:
        raise ProgramError(f"{self} has no value until a run; fetch it with Executor.run")

    def __float__(self) -> float:
        raise ProgramError(
            f"{self} has no value until a run; fetch it with Executor.run, or compute with og's ops"
        )

    __int__ = __float__

    def __round__(self, digits: int | None = None) -> float:
        return float(self)

    def __format__(self, spec: str) -> str:
        is_for_numbers = spec.endswith(tuple("defgEFG%"))
        return format(float(self) if is_for_numbers else repr(self), spec)

    def __index__(self) -> int:
        raise CallError(
            f"{self} has no value until a run, so Python cannot count or index with it; "
            "use og.while_loop to repeat, and og.constant(values)[x] to index"
        )

    def __len__(self) -> int:
        raise CallError(f"{self} has no len; use x.shape[0], which ops take as a size or a number")

    def __iter__(self) -> Iterator[Variable]:
        if not self.shape or not isinstance(length := self.shape[0], int):
            is_extreme = self.op and self.op.type in ("max", "min")
            remedy = "og.argmax and og.argmin give the indices" if is_extreme else "use og.scan"
            raise ShapeError(f"cannot iterate over {self}: it has no fixed first dim; {remedy}")
        return (self[position] for position in range(length))

    def __setitem__(self, key: object, value: object) -> None:
        raise ProgramError(f"{self} cannot be changed in place; use og.where or og.scatter")

    def __eq__(self, other: object) -> Variable:  # pyright: ignore[reportIncompatibleMethodOverride]
        return NotImplemented if _is_no_operand(other) else op_function_named("equal")(self, other)

    def __ne__(self, other: object) -> Variable:  # pyright: ignore[reportIncompatibleMethodOverride]
        if _is_no_operand(other):
            return NotImplemented
        return op_function_named("not_equal")(self, other)

    __hash__ = object.__hash__
    __getitem__ = _binary("getitem")
    __neg__, __abs__, __invert__ = _unary("negative"), _unary("abs"), _unary("bitwise_not")
    __lt__, __le__ = _binary("less"), _binary("less_equal")
    __gt__, __ge__ = _binary("greater"), _binary("greater_equal")
    __add__, __radd__ = _binary("add"), _reflected("add")
    __sub__, __rsub__ = _binary("subtract"), _reflected("subtract")
    __mul__, __rmul__ = _binary("multiply"), _reflected("multiply")
    __truediv__, __rtruediv__ = _binary("divide"), _reflected("divide")
    __floordiv__, __rfloordiv__ = _binary("floor_divide"), _reflected("floor_divide")
    __mod__, __rmod__ = _binary("remainder"), _reflected("remainder")
    __pow__, __rpow__ = _binary("pow"), _reflected("pow")
    __matmul__, __rmatmul__ = _binary("matmul"), _reflected("matmul")
    __and__, __rand__ = _binary("bitwise_and"), _reflected("bitwise_and")
    __or__, __ror__ = _binary("bitwise_or"), _reflected("bitwise_or")
    __xor__, __rxor__ = _binary("bitwise_xor"), _reflected("bitwise_xor")
    __lshift__, __rlshift__ = _binary("bitwise_left_shift"), _reflected("bitwise_left_shift")
    __rshift__, __rrshift__ = _binary("bitwise_right_shift"), _reflected("bitwise_right_shift")

    def __pos__(self) -> Variable:
        return self


def _is_no_operand(value: object) -> bool:
    return value is None or isinstance(value, str)


class Data(Variable):
    """An input that a run is fed."""

    default: Array | None = None  # its value in a run that does not feed it


@shows("update_in_test")
class State(Variable):
    """A value that lives in a scope from run to run, and changes only by `assign`.

    Set `update_in_test` for a test clone to keep that `assign`, as a decoder's cache needs.
    """

    update_in_test = False
    carried = False  # whether a loop that writes it passes it on from trip to trip
    feedable = False  # A feed of its name stands in for its value, in that run alone.
    aliases: tuple[str, ...] = ()  # the other names of a tied weight, which a file may use
    persistent: bool | None = None  # False for a cache, and what PyTorch's `state_dict` lacks

    # A block without inputs that computes the first value, that value itself, or a function that
    # reads it from a file. It is None where the value was an array and the file holds no state.
    initializer: Block | Array | Callable[[State], Array] | None = None


@shows("trainable")
class Parameter(State):
    """State that training changes. Set `trainable` to False to freeze it."""

    _trainable = True

    @property
    def trainable(self) -> bool:
        return self._trainable

    @trainable.setter
    def trainable(self, value: bool) -> None:
        if not value:
            self.check_freezable()
        self._trainable = bool(value)

    def check_freezable(self) -> None:
        write = self.block.writes.get(self)
        if write and self._trainable and f"{self.name}@GRAD" in self.block.vars:
            raise ProgramError(
                f"{self} already has its update (built at {write.location}); "
                "freeze it before minimize"
            )
