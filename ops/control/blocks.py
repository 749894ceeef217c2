"""What `cond` and the loops share: ops that run blocks, and the building of those blocks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...framework import Block, OperatorWithKernel, Variable
from ...framework.block import trace
from ...framework.context import building_with
from ...framework.errors import ArgumentError, CallError, DTypeError, ProgramError, ShapeError
from ...framework.hints.calls import was_refused
from ...framework.runtime.interpreter import Run
from ...framework.types.dims import Dim, symbols_of
from ...framework.types.dtypes import BOOL, cast_without_loss, is_float
from ...framework.types.shapes import TensorType
from ..families import require_same_shape
from ..math.weak import is_number
from ..operands import as_variable
from ..tensor.creation import as_array, cast, constant, full
from ..tensor.views import expand, reshape
from .trees import leaves

PREDICATE = TensorType((), BOOL)


class ControlFlowOp(OperatorWithKernel):
    """An op that runs closed blocks. What those read from outside is among its inputs."""

    @property
    def random(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        return any(op.random for block in self.blocks() for op in block.ops)

    @property
    def can_fail(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        return any(op.can_fail for block in self.blocks() for op in block.ops)

    def check_block(self, block: Block, what: str, types: Sequence[TensorType]) -> None:
        """Refuse a block that does not take `types`, writes state, or lets a dim of its own out."""
        if not isinstance(block, Block):
            raise ArgumentError(f"{what} must be a block, not {block!r}")
        if [x.type for x in block.inputs] != list(types):
            given = ", ".join(map(str, types))
            raise ProgramError(f"{what} takes {block.inputs}, but is given [{given}]")
        for state, op in block.writes.items():
            raise ProgramError(
                f"{what} cannot assign {state}: state changes once a run. Make it a loop "
                "variable, and assign its last value after the loop",
                op.location,
            )
        binders = {op.binds: op for op in block.ops if op.binds}
        for x in block.outputs:
            for name in sorted(symbols_of(x.shape) & binders.keys()):
                raise ShapeError(
                    f"{what} cannot give {x}: the dim {name} has a size only inside it. "
                    "Reduce over that axis, or scatter into a fixed size",
                    binders[name].location,
                )

    def require_alike(self, first: Variable, second: Variable, what: str) -> TensorType:
        """Need one dtype and one shape, and give the better known form of it."""
        if first.dtype != second.dtype:
            raise DTypeError(f"{what}; cast one")
        return TensorType(require_same_shape(self, first.shape, second.shape, what), first.dtype)


def inside(run: Run, first_trip: int = 0) -> Run:
    """The run as a block sees it: the dims that the block binds stay its own."""
    return replace(run, sizes=dict(run.sizes), first_trip=first_trip)


def call_back(function: Callable[..., Any], arguments: Sequence[Any], usage: str) -> Any:
    """Call a user's function, and say how it is called if it takes other arguments."""
    try:
        return function(*arguments)
    except TypeError as error:
        if not was_refused(error, function, arguments, {}):
            raise
        raise CallError(f"{usage}, but {error}") from None


def trace_tree(
    function: Callable[..., Any], inputs: Iterable[tuple[str, TensorType]], what: str
) -> tuple[Block, Any]:
    """Trace a user's function into a block without outputs. Gives it, and the tree returned."""
    if not callable(function):
        raise ArgumentError(f"{what} must be a function, not {function!r}")
    returned = []

    def build(*arguments: Variable) -> Sequence[Variable]:
        usage = f"{what} is called with {len(arguments)} arguments"
        returned.append(call_back(function, arguments, usage))
        return ()

    block = trace(build, inputs)
    for leaf in leaves(returned[0]):
        if not isinstance(leaf, (Variable, np.ndarray)) and not is_number(leaf):
            raise ArgumentError(f"{what} must give variables, numbers or arrays, not {leaf!r}")
    return block, returned[0]


def set_outputs(block: Block, values: Sequence[Any], types: Sequence[TensorType | None]) -> None:
    """Make `values` the block's outputs. Numbers and arrays are converted to their `types`."""
    with building_with(block=block):
        block.outputs = [
            block.resolve(as_type(value, type)) for value, type in zip(values, types, strict=True)
        ]


def as_type(value: Any, type: TensorType | None) -> Variable:
    if type is None:
        return as_variable(value)
    if isinstance(value, Variable):
        follows = is_number(value) and is_float(type.dtype)
        return expand(cast(value, type.dtype), type.shape) if follows else value
    if isinstance(value, Dim):
        return full(type.shape, value, None if type.dtype == BOOL else type.dtype)
    array = cast_without_loss(np.asarray(value), type.dtype)
    if array is None:
        return constant(as_array(value))
    return constant(array) if array.ndim else full(type.shape, array.item(), type.dtype)


def as_predicate(value: Any, what: str) -> Variable:
    """One bool, as a 0-d variable."""
    x = as_variable(value)
    if x.dtype != BOOL:
        raise DTypeError(f"{what} must be a bool, not {x}; compare it with something")
    if any(isinstance(size, int) and size != 1 for size in x.shape):
        raise ShapeError(
            f"{what} must be one bool, not {x}; take its og.any or og.all, "
            "or use og.where to choose element by element"
        )
    return reshape(x, ()) if x.ndim else x


def share_captures(*blocks: Block) -> list[Variable]:
    """Make newly traced blocks capture the same variables in the same order, and list those."""
    captured = list(dict.fromkeys(outer for block in blocks for outer in block.captures))
    for block in blocks:
        own = block.inputs[: len(block.inputs) - len(block.captures)]
        block.inputs = own + [block.resolve(outer) for outer in captured]
        block.captures = {outer: block.captures[outer] for outer in captured}
    return captured


def drop_unused(block: Block) -> None:
    """Take out of a newly traced block the ops and captures that its outputs do not need."""
    block.keep_only(block.outputs)
    remove_inputs(block, set(block.captures.values()) - read_in(block))


def read_in(block: Block) -> set[Variable]:
    return {x for op in block.ops for x in op.inputs}.union(block.outputs)


def remove_inputs(block: Block, unread: Iterable[Variable]) -> None:
    """Take inputs out of a block that no op holds yet."""
    doomed = set(unread)
    block.inputs = [x for x in block.inputs if x not in doomed]
    block.captures = {outer: x for outer, x in block.captures.items() if x not in doomed}
    for x in doomed:
        del block.vars[x.name]


def bound_in(block: Block) -> set[str]:
    """The dims that have a size only inside `block`."""
    return {op.binds for op in block.ops if op.binds}
