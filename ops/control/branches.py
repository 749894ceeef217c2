"""`cond`: running one of two blocks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

from ...framework import Block, OperatorWithKernel, Variable, op_function, register
from ...framework.autodiff.backward import differentiate_block
from ...framework.autodiff.forward import Tangents
from ...framework.context import building_with
from ...framework.errors import ProgramError
from ...framework.liveness import needed_ops
from ...framework.lowering import Builder, Value
from ...framework.runtime.interpreter import Run
from ...framework.types.dtypes import Array
from ...framework.types.shapes import Requirement, TensorType
from ..math.weak import is_number
from ..operands import common_dtype
from ..tensor.creation import as_array
from ..tensor.state import Assign, assign, chain_assign, pending_value
from .blocks import (
    PREDICATE,
    ControlFlowOp,
    as_predicate,
    bound_in,
    drop_unused,
    inside,
    set_outputs,
    share_captures,
    trace_tree,
)
from .tangents import pushed_by, with_tangents
from .trees import layout, leaves, tree_like

_COMPARISONS = {"==": "equal", "<=": "less_equal"}


@register
class Cond(ControlFlowOp):
    """Runs `if_true` or `if_false`, by its first input, on its other inputs."""

    type = "cond"
    if_true: Block
    if_false: Block
    # For each branch, its ops' conditions on sizes. They need to hold only if it is taken.
    guards = ((), ())

    @property
    def can_fail(self) -> bool:
        return any(self.guards) or super().can_fail

    def infer(self, predicate: Variable, *captured: Variable) -> tuple[TensorType, ...]:
        if predicate.type != PREDICATE:
            raise ProgramError(f"cond chooses by one bool, not by {predicate}")
        types = [x.type for x in captured]
        self.check_block(self.if_true, "the true branch of cond", types)
        self.check_block(self.if_false, "the false branch of cond", types)
        ones, others = self.if_true.outputs, self.if_false.outputs
        if len(ones) != len(others):
            raise ProgramError(f"the branches of cond give {len(ones)} and {len(others)} results")
        return tuple(
            self.require_alike(
                one, other, f"the branches must agree, but result {i} is {one} or {other}"
            )
            for i, (one, other) in enumerate(zip(ones, others, strict=True))
        )

    def _gather_dims(self, types: Sequence[TensorType]) -> None:
        own = self.requirements
        super()._gather_dims(types)
        self.requirements = own
        # A pass that rebuilds the op keeps the guards of the composites that it took apart.
        self.guards = tuple(
            tuple(dict.fromkeys([*known, *outer_requirements(block)]))
            for known, block in zip(self.guards, (self.if_true, self.if_false), strict=True)
        )
        self.symbols = self.symbols.union(*(x.symbols for guard in self.guards for x in guard))

    def run(self, run: Run, arrays: Sequence[Array]) -> Sequence[Array]:
        return inside(run).call(self.if_true if arrays[0] else self.if_false, arrays[1:])

    def backward(
        self, cotangents: Sequence[Variable | None], wanted: Sequence[bool]
    ) -> Sequence[Variable | None]:
        predicate, *captured = self.inputs

        def differentiated(branch: Block) -> tuple[Block, list[Variable | None]]:
            return trace_tree(
                lambda: differentiate_block(branch, captured, cotangents, wanted[1:]), (), "cond"
            )

        (if_true, ones), (if_false, others) = map(differentiated, (self.if_true, self.if_false))
        reached = [i for i in range(len(captured)) if leaves([ones[i], others[i]])]
        for block, found in ((if_true, ones), (if_false, others)):
            gradients = [0 if found[i] is None else found[i] for i in reached]
            set_outputs(block, gradients, [captured[i].type for i in reached])
            drop_unused(block)
        results = dict(zip(reached, _choose(predicate, if_true, if_false), strict=True))
        return [None, *map(results.get, range(len(captured)))]

    def push_tangents(self, tangents: Tangents, wanted: Sequence[bool]) -> Tangents:
        takes = [t is not None for t in tangents]
        op = self.with_blocks(lambda branch: with_tangents(branch, takes[1:], wanted))
        return pushed_by(op, tangents, takes, wanted)

    def lower(self, b: Builder, predicate: Value, *captured: Value) -> tuple[Value, ...]:
        if_true, if_false = (
            partial(_lower_branch, b, block, guard, captured)
            for block, guard in zip((self.if_true, self.if_false), self.guards, strict=True)
        )
        return tuple(b.branch(predicate, (if_true, if_false)))


def outer_requirements(block: Block) -> list[Requirement]:
    """The block's conditions on dims that it does not bind itself."""
    local, ops = bound_in(block), needed_ops(block.ops, block.outputs)
    return [x for op in ops for x in op.requirements if x.symbols.isdisjoint(local)]


def _lower_branch(
    b: Builder, block: Block, guard: Sequence[Requirement], inputs: Sequence[Value]
) -> list[Value]:
    """A branch's results. With sizes that it cannot take the run fails, and it reads nothing."""
    if not guard:
        return b.call(block, inputs)
    tests = [
        b.apply(_COMPARISONS[x.relation], b.position(x.left), b.position(x.right)) for x in guard
    ]
    holds = b.compute((), lambda _: reduce(partial(b.apply, "bitwise_and"), tests))

    def zeros(x: Variable) -> Value:
        return b.compute(x.shape, lambda _: b.number(0, x.dtype))

    arms = (lambda: b.call(block, inputs), lambda: [zeros(x) for x in block.outputs])
    return b.branch(b.checked(holds, lambda _: holds[()]), arms)


def _choose(predicate: Variable, if_true: Block, if_false: Block) -> tuple[Variable, ...]:
    captured = share_captures(if_true, if_false)
    return Cond(if_true=if_true, if_false=if_false)(predicate, *captured)


def _common_type(one: Any, other: Any) -> TensorType:
    """The type that numbers and arrays take as one result of the two branches."""
    for x in (one, other):
        if isinstance(x, Variable) and not is_number(x):
            return x.type
    shapes = [as_array(x).shape for x in (one, other) if not is_number(x)]
    return TensorType(shapes[0] if shapes else (), common_dtype(one, other))


def _take_assigns(branch: Block) -> dict[Variable, OperatorWithKernel]:
    """Take a branch's assigns out of it, and give them by the enclosing block's variable."""
    taken = {
        x: branch.writes[inner] for x, inner in branch.captures.items() if inner in branch.writes
    }
    branch.remove(taken.values())
    return taken


def _assign_outside(state: Variable, value: Variable, ops: Sequence[OperatorWithKernel]) -> None:
    """Replace the branches' assigns of `state` by one after the cond, with their source line."""
    with building_with(location=ops[0].location):
        if all(isinstance(op, Assign) and op.chained for op in ops):
            chain_assign(state, lambda _: value)
        else:
            assign(state, value)


@op_function
def cond(pred: Any, true_fn: Callable[[], Any], false_fn: Callable[[], Any] | None = None) -> Any:
    """What `true_fn()` gives if `pred` holds, else what `false_fn()` gives. Only that one runs.

    Both give the same types: a variable, None, or tuples, lists or dicts of those. A branch may
    `assign`; `false_fn` may be left out if `true_fn` does nothing else.
    """
    predicate = as_predicate(pred, "the predicate of cond")
    if_true, ones = trace_tree(true_fn, (), "true_fn")
    if_false, others = trace_tree((lambda: None) if false_fn is None else false_fn, (), "false_fn")
    if layout(ones) != layout(others):
        raise ProgramError(
            f"the branches must agree, but true_fn gives {layout(ones)} "
            f"and false_fn gives {layout(others)}"
        )
    types = [_common_type(*pair) for pair in zip(leaves(ones), leaves(others), strict=True)]
    assigns = [_take_assigns(if_true), _take_assigns(if_false)]
    states = list(assigns[0] | assigns[1])
    for block, results, own in zip((if_true, if_false), (ones, others), assigns, strict=True):
        values = [own[x].inputs[1] if x in own else pending_value(x) for x in states]
        set_outputs(block, [*leaves(results), *values], [*types, *(x.type for x in states)])
    outputs = _choose(predicate, if_true, if_false)
    for state, value in zip(states, outputs[len(types) :], strict=True):
        _assign_outside(state, value, [own[state] for own in assigns if state in own])
    return tree_like(ones, outputs)
