"""The loops: `scan` runs a block a known number of times, `while_loop` as long as a test holds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

from ...framework import Block, State, Variable, op_function, register
from ...framework.autodiff.forward import Tangents
from ...framework.context import (
    building_with,
    current_block,
    default_main_program,
    dtype_or_default,
)
from ...framework.errors import ArgumentError, ProgramError, ShapeError
from ...framework.lowering import Builder, Index, Value
from ...framework.runtime.interpreter import Run
from ...framework.types.dims import Size, evaluate_shape, symbols_of
from ...framework.types.dtypes import FLOAT64, INT64, Array, result_dtype
from ...framework.types.shapes import SizeLike, TensorType, as_int, as_size
from ..math.weak import is_number, weakly_typed
from ..operands import as_variable
from ..tensor.checks import bind_dim
from ..tensor.creation import cast
from ..tensor.state import Assign, chain_assign, pending_value
from .blocks import (
    PREDICATE,
    ControlFlowOp,
    as_predicate,
    as_type,
    bound_in,
    call_back,
    inside,
    read_in,
    remove_inputs,
    set_outputs,
    share_captures,
    trace_tree,
)
from .loop_gradient import active_inputs, scan_gradients
from .recompute import in_chunks
from .tangents import pushed_by, with_tangents
from .trees import layout, leaves, tree_like

T = TypeVar("T")


class LoopOp(ControlFlowOp):
    """The first `carries` outputs of `step` are its first inputs on the next trip."""

    step: Block
    carries: int

    def tangent_step(
        self, tangents: Tangents, wanted: Sequence[bool]
    ) -> tuple[Self, list[bool], list[bool]]:
        """The loop with tangents in its step, and which inputs and outputs have one."""
        takes = active_inputs(self, [t is not None for t in tangents])
        gives = [*takes[: self.carries], *wanted[self.carries :]]
        step = with_tangents(self.step, takes, gives[: len(self.step.outputs)])
        carries = self.carries + sum(takes[: self.carries])
        return self.with_attributes(step=step, carries=carries), takes, gives

    def check_step(self, types: Sequence[TensorType]) -> list[TensorType]:
        """The types of the carries, once `step` is known to take `types` and to keep those."""
        self.check_block(self.step, f"the body of {self.type}", types)
        if not 0 <= as_int(self.carries, "carries") <= min(len(types), len(self.step.outputs)):
            raise ProgramError(f"the body of {self.type} does not have {self.carries} carries")
        for position in range(self.carries):
            before, after = self.step.inputs[position], self.step.outputs[position]
            what = (
                f"loop variable {position} must keep its type, but it starts as {before.type} "
                f"and the body gives {after}"
            )
            self.require_alike(before, after, what)
        return list(types[: self.carries])


@register
class Scan(LoopOp):
    """Runs `step` at each of `length` positions, from the last one down if `reverse`.

    Its inputs are the first carries, `sequences` tensors of which each trip sees one slice, and the
    captured variables. It gives the last carries, then the other outputs stacked by position.

    A trip's draws are keyed on `start` plus its position. With a `span`, each trip stands for so
    many steps, which a scan inside it takes and draws for, and which the gradient takes again.
    """

    type = "scan"
    length: Size
    sequences: int = 0
    reverse: bool = False
    start: Size = 0
    span: Size = 0

    def parts(self, values: Sequence[T]) -> tuple[Sequence[T], Sequence[T], Sequence[T]]:
        """One value for each input, split into carries, sequences and captures."""
        middle = self.carries + self.sequences
        return values[: self.carries], values[self.carries : middle], values[middle:]

    def infer(self, *inputs: Variable) -> tuple[TensorType, ...]:
        counts = as_int(self.carries, "carries"), as_int(self.sequences, "sequences")
        if min(counts) < 0 or sum(counts) > len(inputs):
            raise ProgramError(f"scan has {len(inputs)} inputs, not {counts[0]} + {counts[1]}")
        self.length = as_size(self.length)
        self.require_at_most(0, self.length, "the length of scan cannot be negative")
        carries, xs, captured = self.parts(inputs)
        slices = [_slice_type(x) for x in xs]
        for x in xs:
            self.require_equal(x.shape[0], self.length, f"scan cannot take its steps along {x}")
        kept = self.check_step([*(x.type for x in carries), *slices, *(x.type for x in captured)])
        ys = self.step.outputs[self.carries :]
        return (*kept, *(TensorType((self.length, *y.shape), y.dtype) for y in ys))

    def run(self, run: Run, arrays: Sequence[Array]) -> Sequence[Array]:
        carries, xs, captured = self.parts(arrays)
        ys = [
            run.xp.empty(evaluate_shape(y.shape, run.sizes), y.dtype)
            for y in self.outputs[self.carries :]
        ]
        length, start, span = evaluate_shape((self.length, self.start, self.span), run.sizes)
        positions = range(length)
        for position in reversed(positions) if self.reverse else positions:
            slices = [x[position, ...] for x in xs]
            trip = inside(run, position * span) if span else run.iteration(start + position)
            results = trip.call(self.step, [*carries, *slices, *captured])
            carries = results[: self.carries]
            for y, result in zip(ys, results[self.carries :], strict=True):
                y[position] = result
        return [*carries, *ys]

    def backward(
        self, cotangents: Sequence[Variable | None], wanted: Sequence[bool]
    ) -> Sequence[Variable | None]:
        return scan_gradients(self, cotangents, wanted)

    def push_tangents(self, tangents: Tangents, wanted: Sequence[bool]) -> Tangents:
        loop, takes, gives = self.tangent_step(tangents, wanted)
        loop.sequences += sum(self.parts(takes)[1])
        return pushed_by(loop, tangents, takes, gives)

    def lower(self, b: Builder, *inputs: Value) -> tuple[Value, ...]:
        first, xs, captured = self.parts(inputs)

        def trip(position: Index, carries: list[Value]) -> tuple[list[Value], list[Value]]:
            def sliced(x: Value) -> Value:
                return b.compute(x.shape[1:], lambda i: x[(position, *i)])

            results = b.call(self.step, [*carries, *map(sliced, xs), *captured])
            return results[: self.carries], results[self.carries :]

        last, ys, _ = b.loop(first, trip, self.length, self.reverse, self.start, self.span)
        return (*last, *ys)


@register
class WhileLoop(LoopOp):
    """Runs `step` for as long as `condition` holds. Both take the carries and the captures.

    It gives the last carries, then the number of trips.
    """

    type = "while_loop"
    condition: Block

    def infer(self, *inputs: Variable) -> tuple[TensorType, ...]:
        types = [x.type for x in inputs]
        self.check_block(self.condition, "the condition of while_loop", types)
        if [x.type for x in self.condition.outputs] != [PREDICATE]:
            raise ProgramError(f"the condition gives {self.condition.outputs}, not one bool")
        kept = self.check_step(types)
        if len(self.step.outputs) != self.carries:
            raise ProgramError(f"the body gives {self.step.outputs} for {self.carries} carries")
        return (*kept, TensorType((), INT64))

    def run(self, run: Run, arrays: Sequence[Array]) -> Sequence[Array]:
        trips = 0
        carries, captured = arrays[: self.carries], arrays[self.carries :]
        while run.iteration(trips).call(self.condition, [*carries, *captured])[0]:
            carries = run.iteration(trips).call(self.step, [*carries, *captured])
            trips += 1
        return [*carries, run.xp.asarray(trips, INT64)]

    def backward(
        self, cotangents: Sequence[Variable | None], wanted: Sequence[bool]
    ) -> Sequence[Variable | None]:
        # Once the trips are counted, the same work is a scan, which can stack each trip's values.
        trips = bind_dim(self.outputs[-1], "trips")
        again = Scan(step=self.step, carries=self.carries, length=trips)
        again.inputs = self.inputs
        return again.backward(cotangents[:-1], wanted)

    def push_tangents(self, tangents: Tangents, wanted: Sequence[bool]) -> Tangents:
        loop, takes, gives = self.tangent_step(tangents, wanted)
        loop.condition = with_tangents(self.condition, takes, [False])
        return pushed_by(loop, tangents, takes, gives)

    def lower(self, b: Builder, *inputs: Value) -> tuple[Value, ...]:
        captured = inputs[self.carries :]
        last, _, trips = b.loop(
            inputs[: self.carries],
            lambda _, carries: (b.call(self.step, [*carries, *captured]), []),
            lambda carries: b.call(self.condition, [*carries, *captured])[0],
        )
        return (*last, trips)


def _slice_type(x: Variable) -> TensorType:
    if not x.ndim:
        raise ShapeError(
            f"scan steps along the first axis of each of xs, and {x} has none "
            "(a list is a group of tensors; make a list of numbers an array)"
        )
    return TensorType(x.shape[1:], x.dtype)


class _Carries:
    """The first values of a loop's carries, and the types that they have on every trip.

    A carry that starts as a Python number takes the type that the body gives it. Where the body
    decides nothing, as with a clock `t + 0.1`, it has the default dtype. In a loop that works in
    float64 that would lose digits, so there it is carried as float64, and the user's code gets it
    weakly typed (see `math/weak.py`).

    State that the body writes by `carry_assign` is carried too, after the user's own carries.
    """

    def __init__(self, first: Sequence[Any]) -> None:
        self._first, self._exact = first, set[int]()
        self.values = [as_variable(x) for x in first]
        self._states: list[State] = []

    def shown(self, values: Sequence[Variable]) -> list[Variable]:
        """The carries, and whatever follows them, as the user's code gets them."""
        return [weakly_typed(x) if at in self._exact else x for at, x in enumerate(values)]

    def trace(
        self, step: Callable[..., tuple[Any, Any]], slices: Sequence[TensorType]
    ) -> tuple[Block, Any]:
        """The block of `step(*carries, *slices) -> (carries, y)`, and its `y`.

        When a carry changes its type the body is traced again, unless it creates state, which
        would then exist twice.
        """
        variables, retries = default_main_program().global_block().vars, 2 * len(self._first) + 1
        while True:
            declared = len(variables)
            inputs = [*(("carry", x.type) for x in self.values), *(("x", type) for type in slices)]
            block, (results, y) = trace_tree(
                lambda *values: step(*self.shown(values)), inputs, "the body of a loop"
            )
            if not retries or len(variables) != declared or not self._retype(block, results):
                break
            retries -= 1
        with building_with(block=block):
            results = [cast(x, FLOAT64) if at in self._exact else x for at, x in enumerate(results)]
        results += self._carry_state(block)
        types = [*(x.type for x in self.values), *(None for _ in leaves(y))]
        set_outputs(block, [*results, *leaves(y)], types)
        remove_inputs(block, self._captured_state(block) - read_in(block))
        return block, y

    def finished(self, outputs: Sequence[Variable]) -> list[Variable]:
        """Assign the carried state its last values, and give the user's carries."""
        for state, last in zip(self._states, outputs[len(self._first) :], strict=False):
            chain_assign(state, lambda _, last=last: last)
        return self.shown(outputs[: len(self._first)])

    def _carry_state(self, block: Block) -> list[Variable]:
        """Make carries of the body's writes of carried state, and give their next values."""
        results = []
        for written, op in list(block.writes.items()):
            state = block.origin(written)
            if isinstance(state, State) and state.carried and isinstance(op, Assign) and op.chained:
                first = current_block().resolve(pending_value(state))
                carry = block.resolve(first)
                del block.captures[first]
                block.inputs = [x for x in block.inputs if x is not carry]
                block.inputs.insert(len(self.values), carry)
                block.remove([op])
                self.values.append(first)
                self._states.append(state)
                results.append(op.inputs[1])
        return results

    def _captured_state(self, block: Block) -> set[Variable]:
        return {x for x in block.captures.values() if block.origin(x) in set(self._states)}

    def _retype(self, block: Block, results: Sequence[Any]) -> bool:
        """Give the numbers the types that this trace calls for, and tell whether any changed."""
        numbers = {at: x for at, x in enumerate(self.values) if is_number(self._first[at])}
        if self._exact:
            return False
        types = {
            at: type
            for at, x in numbers.items()
            if (type := _widened(x, results[at], block)) != x.type
        }
        if not types and any(x.dtype == FLOAT64 for x in block.inputs):
            narrow = TensorType((), dtype_or_default())
            self._exact = {
                at for at, x in numbers.items() if x.type == narrow and x.dtype != FLOAT64
            }
            types = dict.fromkeys(self._exact, TensorType((), FLOAT64))
        for at, type in types.items():
            self.values[at] = as_type(self._first[at], type)
        return bool(types)


def _widened(carry: Variable, result: Any, block: Block) -> TensorType:
    """The type of a carry that starts as a number, given what the body makes of it."""
    if not isinstance(result, Variable) or symbols_of(result.shape).intersection(bound_in(block)):
        return carry.type
    return TensorType(carry.shape or result.shape, result_dtype([result.dtype], [carry.dtype]))


def _next_carries(first: Any, returned: Any) -> list[Any]:
    if layout(returned) != layout(first):
        raise ProgramError(
            f"the body must give its loop variables as it gets them, as {layout(first)}, "
            f"but gives {layout(returned)}"
        )
    return leaves(returned)


@op_function
def scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: SizeLike | None = None,
    reverse: bool = False,
    recompute: bool = False,
) -> tuple[Any, Any]:
    """Call `step(carry, x) -> (carry, y)` on each slice of `xs`, and give `(carry, ys)`.

    Each of `init`, `xs` and `y` is a variable, None, or tuples, lists or dicts of those. Without
    `xs`, give `length`. With `reverse` the last slice comes first; `ys` keeps the order of `xs`.
    With `recompute` the gradient keeps about the square root of the steps, and repeats the others.
    """
    if not callable(step):
        raise ArgumentError(f"the step of scan must be a function, not {step!r}")
    first, sequences = leaves(init), [as_variable(x) for x in leaves(xs)]
    slices = [_slice_type(x) for x in sequences]
    if length is None and not sequences:
        raise ArgumentError("scan needs xs or a length, to know how many steps to take")

    def flat_step(*values: Variable) -> tuple[list[Any], Any]:
        arguments = tree_like(init, values), tree_like(xs, values[len(first) :])
        result = call_back(step, arguments, "scan calls step(carry, x)")
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            raise ProgramError(f"the step of scan must give (carry, y), not {result!r}")
        return _next_carries(init, result[0]), result[1]

    carries = _Carries(first)
    block, y = carries.trace(flat_step, slices)
    outputs = Scan(
        step=block,
        carries=len(carries.values),
        sequences=len(sequences),
        length=sequences[0].shape[0] if length is None else as_size(length),
        reverse=bool(reverse),
    )(*carries.values, *sequences, *block.captures)
    if recompute and outputs and (loop := outputs[0].op):
        current_block().remove([loop])
        outputs = in_chunks(loop, loop.inputs)
    return tree_like(init, carries.finished(outputs)), tree_like(y, outputs[len(carries.values) :])


@op_function
def while_loop(
    cond: Callable[..., Any], body: Callable[..., Any], loop_vars: Sequence[Any]
) -> list[Any]:
    """Replace `loop_vars` by `body(*loop_vars)` while `cond(*loop_vars)` holds, and give them."""
    if not callable(cond) or not callable(body):
        raise ArgumentError(f"while_loop takes two functions, not {cond!r} and {body!r}")
    if not isinstance(loop_vars, (tuple, list)) or not leaves(loop_vars):
        raise ArgumentError(f"loop_vars must be a list of at least one value, not {loop_vars!r}")
    first = list(loop_vars)

    def flat_body(*values: Variable) -> tuple[list[Any], None]:
        result = call_back(body, tree_like(first, values), "while_loop calls body(*loop_vars)")
        return _next_carries(first, [result] if layout([result]) == layout(first) else result), None

    def flat_cond(*values: Variable) -> Variable:
        shown = tree_like(first, carries.shown(values))
        result = call_back(cond, shown, "while_loop calls cond(*loop_vars)")
        return as_predicate(result, "the condition of while_loop")

    carries = _Carries(leaves(first))
    step, _ = carries.trace(flat_body, ())
    condition, holds = trace_tree(flat_cond, [("carry", x.type) for x in carries.values], "cond")
    set_outputs(condition, [holds], [None])
    captured = share_captures(step, condition)
    loop = WhileLoop(condition=condition, step=step, carries=len(carries.values))
    return tree_like(first, carries.finished(loop(*carries.values, *captured)))
