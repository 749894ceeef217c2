"""Seeing from a program's ops what it predicts, and which input holds the right answers."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from ... import ops
from ...framework import Data, Program, Variable
from ...framework.context import Role, building_with
from ...framework.errors import ArgumentError, Location
from ...framework.liveness import dependents, needed_ops
from ...framework.program import predictions, program_guard
from ...framework.types.dims import product
from ...framework.types.dtypes import computing_dtype, is_float

CLASSIFY, REGRESS = "classify", "regress"
_RESHAPING = ("identity", "cast", "reshape", "flatten", "squeeze", "unsqueeze")
_MIXING = ("cast", "clip", "minimum", "maximum", "mean", "sum", "add", "multiply", "divide")
_LEAST = 1e-30  # stands for a probability of 0
_KINDS = {
    **dict.fromkeys(["cross_entropy", "nll_loss"], CLASSIFY),
    **dict.fromkeys(["binary_cross_entropy", "binary_cross_entropy_with_logits"], CLASSIFY),
    **dict.fromkeys(["mse_loss", "l1_loss", "huber_loss", "smooth_l1_loss"], REGRESS),
}


@dataclass(frozen=True)
class Task:
    kind: str
    scores: Variable  # For a classifier these are logits. One for each row is that of class 1.
    target: Variable  # the labels, as the loss takes them
    label: Data
    loss: Variable


def task_of(program: Program) -> Task | None:
    """That of its one usual loss against an input, if it has just one."""
    found = []
    for op in program.global_block().ops:
        kind = _KINDS.get(op.type) if op.role is Role.FORWARD else None
        if kind and isinstance(label := origin_of(op.inputs[1]), Data):
            scores = logits_of(op.inputs[0]) if kind == CLASSIFY else op.inputs[0]
            is_bare = op.type == "binary_cross_entropy" and scores is op.inputs[0]
            if not (op.type.startswith("binary") and (is_bare or width_of(scores) != 1)):
                found.append(Task(kind, scores, op.inputs[1], label, op.outputs[0]))
    return (
        found[0] if len(found) == 1 and found[0].label not in inputs_for(found[0].scores) else None
    )


def kind_of(program: Program) -> str:
    """Empty if that is not known."""
    return task.kind if (task := task_of(program)) else program.feeding.task


def labels_of(program: Program) -> list[Data]:
    """The inputs that only the loss reads."""
    if task := task_of(program):
        return [task.label]
    with suppress(ArgumentError):
        if program.objectives:
            needed = inputs_for(*predictions(program))
            read = inputs_for(*(x.loss for x in program.objectives)) - needed
            return [x for x in program.inputs() if x.ndim and x in read]
    return []


def inputs_for(*values: Variable) -> set[Variable]:
    pure = [op for op in values[0].block.ops if not op.writes_state]
    read = {*values, *(x for op in needed_ops(pure, values) for x in op.inputs)}
    return {x for x in read if isinstance(x, Data)}


def scores_of(program: Program, kind: str) -> Variable:
    """What a program predicts: its last output that has a vector of floats for each row.

    A classifier's are logits. If it gives only probabilities, ops are added to make logits.
    """
    if program.feeding.scores in program.global_block().vars:
        return program.var(program.feeding.scores)
    if (task := task_of(program)) and task.kind == kind:
        return task.scores
    outputs = predictions(program)
    if not (found := [x for x in outputs if is_float(x.dtype) and width_of(x)]):
        told = ", ".join(map(repr, outputs))
        raise ArgumentError(f"no output has one vector of floats for each row; they are {told}")
    found.sort(key=lambda x: (x.name == "logits", x.serial))
    scores = logits_of(found[-1]) if kind == CLASSIFY else found[-1]
    if kind != CLASSIFY or not _is_probability(
        scores, dependents(scores.block.ops, program.inputs())
    ):
        return scores
    with building_in(program):
        chances = ops.cast(scores, computing_dtype(scores.dtype))
        logits = ops.log(ops.maximum(chances, _LEAST))
        return (
            logits - ops.log(ops.maximum(1 - chances, _LEAST)) if width_of(scores) == 1 else logits
        )


@contextmanager
def building_in(program: Program, scope: str = "") -> Iterator[None]:
    location = Location("opgraph train", 1)
    with program_guard(program), building_with(location=location, name_scope=scope):
        yield


def width_of(x: Variable) -> int | None:
    """How many numbers it has for each row, if those lie along one axis."""
    row = [size for size in x.shape[1:] if size != 1]
    width = product(row)
    return width if x.ndim and len(row) <= 1 and isinstance(width, int) else None


def origin_of(x: Variable, through: Collection[str] = _RESHAPING) -> Variable:
    """What ops of those types made it of. By default, what it is a reshaped or cast copy of."""
    while x.op and len(x.op.inputs) == 1 and x.op.type in through:
        x = x.op.inputs[0]
    return x


def logits_of(x: Variable) -> Variable:
    """What it is the probabilities of, or else itself."""
    op, width = origin_of(x).op, width_of(x)
    if op is None or width is None or width_of(op.inputs[0] if op.inputs else x) != width:
        return x
    if op.type in ("softmax", "log_softmax"):
        return op.inputs[0] if op.inputs[0].shape[op.attributes["axis"]] == width else x
    powers = origin_of(op.inputs[0]).op if op.type == "divide" else None
    if powers and powers.type == "exp" and powers in needed_ops(x.block.ops, op.inputs[1:]):
        return powers.inputs[0]  # a softmax that is spelled out
    return op.inputs[0] if op.type == "sigmoid" else x


def _is_probability(x: Variable, varying: Collection[Variable]) -> bool:
    """Whether it only picks, clips or averages what a softmax or a sigmoid gives."""
    if (op := x.op) is None or op.type == "log_softmax":
        return False
    if op.type in ("softmax", "sigmoid") or (op.type == "divide" and logits_of(x) is not x):
        return True
    if op.type == "exp":
        return bool((inner := origin_of(op.inputs[0]).op) and inner.type == "log_softmax")
    read = [y for y in op.inputs if y in varying and is_float(y.dtype)]
    is_mild = op.only_moves or op.type in _MIXING
    return is_mild and bool(read) and all(_is_probability(y, varying) for y in read)
