"""Copies of a program: exact ones, and ones in test mode."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TypeAlias

from .backward import derive
from .block import Block, GradientRequest, dependents, needed_ops
from .composite import CompositeOp
from .context import Role, building_with, current_block
from .errors import ProgramError
from .operator import OperatorWithKernel
from .program import Objective, Program
from .registry import op_function_named
from .variable import State, Variable

Values: TypeAlias = dict[Variable, Variable]  # a source's variables, and those of its copy


def clone_program(program: Program, for_test: bool) -> Program:
    clone, values = empty_clone(program)
    with building_with(block=clone.global_block()):
        (_copy_for_test if for_test else _copy_exactly)(program.global_block(), values)
    if not for_test:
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
        raise ProgramError("the program is data-parallel; apply data_parallel last of all passes")
    clone = Program(program.seed, program.default_dtype)
    source, target = program.global_block(), clone.global_block()
    clone.scope, clone.family, target.counters = program.scope, program.family, source.counters
    target.ids = replace(source.ids)
    values: Values = {}
    for x in source.vars.values():
        if x.op is None:
            values[x] = copy.copy(x)
            values[x].block = target
            target.declare(values[x])
    return clone, values


def copy_objectives(program: Program, clone: Program, values: Values) -> None:
    for objective in program.objectives:
        pairs = tuple((values[p], values[g]) for p, g in objective.gradients)
        clone.objectives.append(Objective(values[objective.loss], pairs))  # pyright: ignore[reportArgumentType]


def _copy_exactly(source: Block, values: Values) -> None:
    target = current_block()
    for op in source.ops:
        new = op.copy_to(target, [values[x] for x in op.inputs])
        values.update(zip(op.outputs, new.outputs, strict=True))
    target.requests = [_moved(request, values) for request in source.requests]


def _moved(request: GradientRequest, values: Values) -> GradientRequest:
    def move(variables: Sequence[Variable]) -> tuple[Variable, ...]:
        return tuple(values[x] for x in variables if x in values)

    seeds = tuple(None if seed is None else values[seed] for seed in request.seeds)
    return GradientRequest(
        move(request.targets),
        seeds,
        move(request.inputs),
        move(request.results),
        move(request.stopped),
    )


def _copy_for_test(source: Block, values: Values, named: bool = True) -> None:
    """Copy the forward ops in test mode, deriving each gradient again where it stood."""
    pending = {request.results[0]: request for request in source.requests}
    derived = {x for request in source.requests for x in request.results}
    late = dependents(source.ops, [x for op in source.ops if _reads_update(op) for x in op.outputs])
    roots = [x for op in source.ops if op.role is Role.FORWARD for x in op.outputs if x not in late]
    kept = [op for op in source.ops if not op.writes_state or stays_in_test(op.inputs[0])]
    needed = set(needed_ops(kept, [*roots, *source.outputs, *derived]))
    internal = inner_ops(source)
    for op in source.ops:
        if op.outputs and op.outputs[0] in pending:
            derive_again(pending[op.outputs[0]], values, named)
        elif op in needed and op not in internal:
            if lost := [x for x in op.inputs if x not in values]:
                raise ProgramError(
                    f"{op.type} uses {lost[0]}, an inner value of a gradient, which a test clone "
                    "does not have",
                    op.location,
                )
            outputs = _in_test_mode(op, [values[x] for x in op.inputs], named)
            values.update(zip(op.outputs, outputs, strict=True))


def stays_in_test(x: Variable) -> bool:
    """Whether it is state whose `assign` a test clone keeps."""
    return isinstance(x, State) and x.update_in_test


def _reads_update(op: OperatorWithKernel) -> bool:
    return op.reads_update or any(_reads_update(x) for block in op.blocks() for x in block.ops)


def inner_ops(block: Block) -> set[OperatorWithKernel]:
    """The backward ops that lead up to the gradients that were asked for."""
    results = [x for request in block.requests for x in request.results]
    backward = [op for op in block.ops if op.role is Role.BACKWARD and not op.writes_state]
    return set(needed_ops(backward, results))


def derive_again(request: GradientRequest, values: Values, named: bool = True) -> None:
    moved = _moved(request, values)
    first = request.results[0].op
    with building_with(location=first and first.location):
        names = [x.name if named else "gradient" for x in request.results]
        results = derive(moved.targets, moved.seeds, moved.inputs, set(moved.stopped), names)
    values.update(
        (old, new) for old, new in zip(request.results, results, strict=True) if new is not None
    )


def _differs_in_test(op: OperatorWithKernel) -> bool:
    return hasattr(op, "test_form") or any(
        _differs_in_test(inner) for block in op.blocks() for inner in block.ops
    )


def _in_test_mode(
    op: OperatorWithKernel, inputs: list[Variable], named: bool
) -> Sequence[Variable]:
    target = current_block()
    if not _differs_in_test(op):
        return op.copy_to(target, inputs, renamed=not named).outputs
    if not hasattr(op, "test_form") and not isinstance(op, CompositeOp):
        return op.with_blocks(_block_for_test).copy_to(target, inputs, renamed=not named).outputs
    start = len(target.ops)
    with building_with(location=op.location, role=op.role, name_scope=op.name_scope):
        if isinstance(op, CompositeOp) and not hasattr(op, "test_form"):
            inner = dict(zip(op.body.inputs, inputs, strict=True))
            _copy_for_test(op.body, inner, named=False)
            results = [inner[x] for x in op.body.outputs]
        else:
            found = op.test_form(*op.arguments(inputs))
            results = [found] if isinstance(found, Variable) else list(found)
        return _take_place_of(op, results, set(target.ops[start:]), named)


def _take_place_of(
    op: OperatorWithKernel, results: list[Variable], new_ops: set[OperatorWithKernel], named: bool
) -> list[Variable]:
    """Give `results` the names of the op's outputs, so that the same fetches work."""
    outputs: list[Variable] = []
    for old, new in zip(op.outputs, results, strict=True):
        if new.type != old.type:
            raise ProgramError(
                f"the test form of {op.type} gives {new.type} for {old}", op.location
            )
        if new.op not in new_ops or any(new is output for output in outputs):
            new = op_function_named("identity")(new)
        if named:
            new.block.relabel(new, old.name)
        new.stop_gradient = old.stop_gradient
        outputs.append(new)
    return outputs


def _block_for_test(source: Block) -> Block:
    outer = current_block()
    block = Block(outer.program, outer.ids)
    # New names go on from the source's, so that they take none that a later op brings along.
    block.counters = dict(source.counters)
    values = {x: block.add_input(x.name, x.type) for x in source.inputs}
    with building_with(block=block):
        _copy_for_test(source, values)
    block.outputs = [values[x] for x in source.outputs]
    return block
