"""Changing the updates of a program whose optimizer is gone, as that of a saved one is."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from ... import ops
from ...framework import OperatorWithKernel, Parameter, Program, Variable
from ...framework.clone import clone_program
from ...framework.context import Role
from ...framework.errors import ProgramError
from ...framework.rewrite import copy_op
from ...framework.types.dtypes import is_float
from ...ops.tensor.creation import Full
from ..arguments import number

_OUR_SCOPE = re.compile(r"(.*\.)?(sgd|adam|adamw|adagrad|rmsprop)_\d+\.")


def with_rate(program: Program, lr: float) -> Program:
    """A clone whose optimizers have the constant learning rate `lr`, in place of any schedule."""
    lr, scheduled = number(lr, "lr", 0), scheduled_rates(program)
    found = [triple for op in _updates(program) for triple in _rate_constants(op, lr)]
    constants, reached = {op: value for _, op, value in found}, {x for x, _, _ in found}
    scopes = {op.name_scope for op in scheduled}
    for x, write in program.global_block().writes.items():
        if isinstance(x, Parameter) and x not in reached and write.name_scope not in scopes:
            raise ProgramError(f"no optimizer of opgraph updates {x}, so it has no rate to set")

    def rule(op: OperatorWithKernel, inputs: list[Variable]) -> Sequence[Variable] | None:
        if op in scheduled:
            return [ops.full([], lr, op.outputs[0].dtype)]
        return copy_op(op, inputs, value=constants[op]) if op in constants else None

    return clone_program(program, False, rule)


def scheduled_rates(program: Program) -> list[OperatorWithKernel]:
    """The ops that give an optimizer a rate which is no constant."""
    named = (x for x in _updates(program) if x.outputs and x.outputs[0].name == f"{x.name_scope}lr")
    return [op for op in named if not isinstance(op, Full)]


def _updates(program: Program) -> Iterator[OperatorWithKernel]:
    found = program.global_block().ops
    return (op for op in found if op.role is Role.UPDATE and _OUR_SCOPE.fullmatch(op.name_scope))


def _rate_constants(
    op: OperatorWithKernel, lr: float
) -> Iterator[tuple[Variable, OperatorWithKernel, float]]:
    """If `op` moves a parameter, that one with each constant of its rate, and its value for `lr`.

    Every rule ends in `weight - rate * ...`, where AdamW has `weight * (1 - rate * decay)` for the
    weight. Plain descent on a table adds `rows * -rate` instead.
    """
    if op.type == "scatter" and isinstance(op.inputs[0], Parameter):
        change = _first_operand(op.inputs[2], ("cast",)).op
        if change and change.type == "multiply" and isinstance(rate := change.inputs[1].op, Full):
            yield op.inputs[0], rate, -lr
    if op.type != "subtract":
        return
    weight = _first_operand(op.inputs[0], ("multiply", "cast", "gather"))
    rate = _first_operand(op.inputs[1], ("multiply", "divide", "cast")).op
    if isinstance(weight, Parameter) and isinstance(rate, Full):
        yield weight, rate, lr
        decayed = op.inputs[0].op
        kept = decayed.inputs[1].op if decayed and decayed.type == "multiply" else None
        if isinstance(kept, Full) and lr != rate.value:
            if not rate.value:
                raise ProgramError("this AdamW has a rate of 0, which hides its weight decay")
            yield weight, kept, 1 - (1 - kept.value) * lr / rate.value


def _first_operand(x: Variable, through: Collection[str]) -> Variable:
    while x.op and x.op.type in through:
        x = x.op.inputs[0]
    return x


def with_frozen(program: Program, names: Collection[str]) -> Program:
    """A clone in which those parameters and their moments stay as they are.

    Their gradients become zeros, so that nothing computes them, and no clipping counts them.
    """
    pairs = (pair for objective in program.objectives for pair in objective.gradients)
    gradients = {gradient.name for x, gradient in pairs if x.name in names}

    def rule(op: OperatorWithKernel, inputs: list[Variable]) -> Sequence[Variable] | None:
        if op.writes_state:
            name = op.inputs[0].name
            owner = name.removeprefix(op.name_scope).rpartition(".")[0]
            is_moment = _OUR_SCOPE.fullmatch(op.name_scope) and owner in names
            return () if name in names or is_moment else None
        # A sparse gradient has parts, such as `table@GRAD.rows`.
        own = (x for x in op.outputs if {x.name, x.name.rpartition(".")[0]} & gradients)
        if len(op.outputs) == 1 and any(is_float(x.dtype) for x in own):
            return [ops.zeros(op.outputs[0].shape, op.outputs[0].dtype)]
        return None

    clone = clone_program(program, False, rule)
    clone.objectives = [
        replace(x, gradients=tuple(pair for pair in x.gradients if pair[0].name not in names))
        for x in clone.objectives
    ]
    for x in clone.parameters():
        x.trainable = x.trainable and x.name not in names
    return clone
