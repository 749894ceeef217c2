"""Copies of a program: exact ones, ones in test mode, and ones that keep only a part."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from .autodiff.derivatives import derive
from .block import Block, GradientRequest, Objective
from .composite import CompositeOp
from .context import Role, building_with, current_block, without_collector
from .errors import ProgramError
from .liveness import all_ops, dependents, needed_ops
from .operator import OperatorWithKernel
from .registry import op_function_named
from .rewrite import Pass, Rule, Values, empty_like, rewrite_ops
from .types.dims import symbols_of
from .variable import Data, State, Variable

if TYPE_CHECKING:
    from .program import Program


@without_collector()
def clone_program(program: Program, for_test: bool, rule: Rule[Variable] | None = None) -> Program:
    """A `rule` is for a copy that is not in test mode."""
    clone, values = empty_clone(program)
    source, target = program.global_block(), clone.global_block()
    if for_test:
        with building_with(block=target):
            _copy_for_test(source, values)
    else:
        rewrite_ops(target, source.ops, values, rule)
        target.requests = [_moved(request, values) for request in source.requests]
        copy_objectives(program, clone, values)
    join_family(program, clone)
    return clone


def keep_one_objective(program: Program, loss: Variable) -> None:
    """Remove the updates that do not belong to a step on `loss`.

    Those are the other optimizers' updates, what is computed from their results, and any other
    assign that needs an input which this loss does not.
    """
    block = program.global_block()
    own = [objective for objective in program.objectives if objective.loss is loss]
    if not own:
        losses = ", ".join(objective.loss.name for objective in program.objectives) or "nothing"
        raise ProgramError(f"no optimizer minimizes {loss}; the program minimizes {losses}")
    readers = [op for op in block.ops if not op.writes_state]

    def read_for(states: Iterable[Variable]) -> set[Variable]:
        values = [block.writes[x].inputs[1] for x in states if x in block.writes]
        return {x for op in needed_ops(readers, values) for x in op.inputs}

    trained = {x for objective in own for x, _ in objective.gradients}
    others = {x for objective in program.objectives for x, _ in objective.gradients} - trained
    needed = read_for(trained)
    foreign = {x for x in read_for(others) - needed if isinstance(x, State)}
    spare = [x for x in program.inputs() if x not in needed]
    lost = dependents(readers, [*spare, *(block.writes[x].inputs[1] for x in others)])
    dropped = others | foreign
    block.remove([op for x, op in block.writes.items() if x in dropped or op.inputs[1] in lost])
    program.objectives = own


def keep_predictions(program: Program, fetches: Sequence[Variable]) -> None:
    """Drop from a test clone every op, input and state that `fetches` do not need."""
    block, roots = program.global_block(), set(fetches)
    requests: list[GradientRequest] = []
    for request in reversed(block.requests):  # A kept gradient must be derivable again.
        made = {x for op in needed_ops(block.ops, roots) for x in op.outputs}
        kept = request.giving([x if x in made else None for x in request.results])
        if kept.results:
            roots.update(kept.targets, kept.inputs, (x for x in kept.seeds if x is not None))
            requests.append(kept)
    block.keep_only(roots)
    used = roots.union(x for op in block.ops for x in op.inputs)
    unbound = {name for op in block.ops for name in op.symbols} - {op.binds for op in block.ops}
    unbound -= symbols_of(size for x in used if isinstance(x, Data) for size in x.shape)
    for x in block.sources():
        sizes = symbols_of(x.shape)
        if x not in used and unbound.isdisjoint(sizes):
            del block.vars[x.name]
        unbound -= sizes
    block.outputs = block.outputs and list(dict.fromkeys(fetches))
    block.requests = [
        replace(request, stopped=tuple(x for x in request.stopped if x.name in block.vars))
        for request in reversed(requests)
    ]


def join_family(program: Program, clone: Program) -> None:
    """Let the program's variables stand for their copies in the finished clone."""
    source, target = program.global_block(), clone.global_block()
    for name in source.vars.keys() & target.vars.keys():
        target.vars[name].lineage = source.vars[name].lineage
    target.outputs = [target.vars[x.name] for x in source.outputs if x.name in target.vars]
    program.family.add(clone)


def empty_clone(program: Program) -> tuple[Program, Values]:
    """A program with the same inputs and state, but no ops. It is yet to join the family."""
    if program.is_part:
        raise ProgramError(
            "the program is parallel; apply data_parallel or parallelize last of all"
        )
    clone = type(program)(program.seed, program.default_dtype)
    source, target = program.global_block(), clone.global_block()
    clone.scope, clone.family, target.counters = program.scope, program.family, source.counters
    clone.feeding, target.ids = program.feeding, replace(source.ids)
    values: Values = {}
    for x in source.vars.values():
        if x.op is None:
            values[x] = copy.copy(x)
            values[x].block = target
            target.declare(values[x])
    return clone, values


def give_own_state(program: Program, clone: Program) -> None:
    """Let a clone from `empty_clone` have a scope of its own, with the present values."""
    clone.scope = type(program.scope)()
    for state in clone.states():
        clone.scope.copy_from(program.scope, state)


def copy_objectives(program: Program, clone: Program, values: Values) -> None:
    for objective in program.objectives:
        pairs = tuple((values[p], values[g]) for p, g in objective.gradients)
        clone.objectives.append(Objective(values[objective.loss], pairs))  # pyright: ignore[reportArgumentType]


def _moved(request: GradientRequest, values: Values) -> GradientRequest:
    def move(variables: Sequence[Variable]) -> tuple[Variable, ...]:
        return tuple(values[x] for x in variables if x in values)

    seeds = tuple(None if seed is None else values[seed] for seed in request.seeds)
    return GradientRequest(
        request.kind,
        move(request.targets),
        seeds,
        move(request.inputs),
        move(request.results),
        move(request.stopped),
    )


def rewrite_and_derive(
    source: Block,
    ops: Iterable[OperatorWithKernel],
    values: Values,
    rule: Rule[Variable],
    nested: Pass | None = None,
    replayed: bool = False,
    after_deriving: Callable[[Sequence[Variable]], None] = lambda results: None,
) -> None:
    """Rewrite `ops` into the current block, but derive each gradient again where it stood.

    That is how a pass that changes the forward ops gets the gradients of the changed ones.
    """
    requests = {request.results[0].op: request for request in source.requests}
    backward = [op for op in source.ops if op.role is Role.BACKWARD and not op.writes_state]
    inner = set(needed_ops(backward, [x for request in source.requests for x in request.results]))

    def derived(op: OperatorWithKernel) -> None:
        request, moved = requests[op], _moved(requests[op], values)
        with building_with(location=op.location, name_scope="", recomputed_in=op.recomputed_in):
            names = ["gradient" if replayed else x.name for x in request.results]
            # A rule that takes a composite apart brings out the stops that were inside it.
            stops = {x for x in current_block().vars.values() if x.stop_gradient}
            stops = stops.difference(values.values()).union(moved.stopped)
            results = derive(moved.kind, moved.targets, moved.seeds, moved.inputs, stops, names)
        values.update(zip(request.results, results, strict=True))  # pyright: ignore[reportArgumentType, reportCallIssue]
        after_deriving(request.results)

    def rewritten() -> Iterator[OperatorWithKernel]:
        for op in ops:
            if op in requests:
                derived(op)
            elif op not in inner:
                for x in (x for x in op.inputs if x not in values):
                    raise ProgramError(
                        f"{op.type} uses {x}, an inner value of a gradient, which a test clone and "
                        "amp derive again",
                        op.location,
                    )
                yield op

    rewrite_ops(current_block(), rewritten(), values, rule, nested, replayed)


def stays_in_test(x: Variable) -> bool:
    """Whether it is state whose `assign` a test clone keeps."""
    return isinstance(x, State) and x.update_in_test


def _copy_for_test(source: Block, values: Values, replayed: bool = False) -> None:
    """Copy the forward ops in test mode, and the gradients that were asked for."""
    marks = [op for op in source.ops if any(x.reads_update for x in all_ops([op]))]
    late = dependents(source.ops, [x for op in marks for x in op.outputs])
    roots = [x for op in source.ops if op.role is Role.FORWARD for x in op.outputs if x not in late]
    roots += [*source.outputs, *(x for request in source.requests for x in request.results)]
    kept = [op for op in source.ops if not op.writes_state or stays_in_test(op.inputs[0])]
    ops = needed_ops(kept, roots)
    rewrite_and_derive(source, ops, values, _in_test_mode, block_for_test, replayed)


def _differs_in_test(ops: Iterable[OperatorWithKernel]) -> bool:
    return any(hasattr(op, "test_form") for op in all_ops(ops))


def _in_test_mode(op: OperatorWithKernel, inputs: list[Variable]) -> list[Variable] | None:
    ops = current_block().ops
    start = len(ops)
    if hasattr(op, "test_form"):
        found = op.test_form(*op.arguments(inputs))
        results = [found] if isinstance(found, Variable) else list(found)
    elif isinstance(op, CompositeOp) and _differs_in_test([op]):
        inner = dict(zip(op.body.inputs, inputs, strict=True))
        _copy_for_test(op.body, inner, replayed=True)
        results = [inner[x] for x in op.body.outputs]
    else:
        return None
    new_ops, outputs = set(ops[start:]), []
    for old, new in zip(op.outputs, results, strict=True):
        if new.type != old.type:
            raise ProgramError(
                f"the test form of {op.type} gives {new.type} for {old}", op.location
            )
        is_own = new.op in new_ops and not (new.stop_gradient or any(new is x for x in outputs))
        outputs.append(new if is_own else op_function_named("identity")(new))  # It needs its name.
    return outputs


def block_for_test(source: Block) -> Block:
    if not _differs_in_test(source.ops):
        return source
    block, values = empty_like(source, ids=current_block().ids)
    with building_with(block=block):
        _copy_for_test(source, values)
    block.outputs = [values[x] for x in source.outputs]
    return block
