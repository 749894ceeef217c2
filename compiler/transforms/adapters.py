"""The pass that attaches low-rank adapters (LoRA) to a program's dense layers."""

from __future__ import annotations

from collections.abc import Sequence
from fnmatch import fnmatchcase

from ... import ops
from ...framework import OperatorWithKernel, Parameter, Program, State, Variable
from ...framework.clone import empty_clone, join_family, rewrite_and_derive
from ...framework.context import building_with
from ...framework.declare import create_parameter
from ...framework.errors import ArgumentError, NotFoundError, ProgramError
from ...framework.hints.calls import checked
from ...framework.program import program_guard, require_program
from ...framework.rewrite import copy_op
from ...framework.types.shapes import as_int
from ...ops.linalg.contraction import Matmul
from ...ops.linalg.dense import Linear
from ...ops.linalg.narrow import NarrowLinear


@checked
def add_adapters(
    program: Program, pattern: str = "*", rank: int = 8, alpha: float | None = None
) -> Program:
    """A clone in which only new low-rank adapters are trainable. Build its loss and `minimize`.

    Each dense layer whose weight's name matches `pattern` gains `alpha / rank * B @ A`. These are
    the parameters `NAME.lora_a` and `NAME.lora_b`. B starts as zeros. `alpha` defaults to `rank`.
    """
    require_program(program, "add_adapters")
    if as_int(rank, "rank") < 1:
        raise ArgumentError(f"rank must be at least 1, not {rank}")
    if program.objectives:
        raise ProgramError("the program already trains its weights; give a test clone of it")
    source, (adapted, values) = program.global_block(), empty_clone(program)
    names = {op: name for op in source.ops if (name := _weight_name(op))}
    chosen = {op: name for op, name in names.items() if fnmatchcase(name, pattern)}
    if not chosen:
        known = ", ".join([*dict.fromkeys(names.values())][:8]) or "none"
        raise NotFoundError(
            f"no dense layer outside loops and branches has a weight named {pattern!r}; "
            f"the first names are: {known}"
        )
    for parameter in adapted.parameters():
        parameter.trainable = False
    adapters: dict[str, tuple[Parameter, Parameter]] = {}

    def rule(op: OperatorWithKernel, inputs: list[Variable]) -> Sequence[Variable] | None:
        if not (name := chosen.get(op)):
            return None
        x, (y,) = inputs[0], copy_op(op, inputs)
        if name not in adapters:
            adapters[name] = (
                create_parameter([rank, x.shape[-1]], x.dtype, f"{name}.lora_a"),
                create_parameter([y.shape[-1], rank], x.dtype, f"{name}.lora_b", 0),
            )
        down, up = adapters[name]
        return [y + ops.linear(ops.linear(x, down) * (1 if alpha is None else alpha / rank), up)]

    with program_guard(adapted), building_with(name_scope=""):
        rewrite_and_derive(source, source.ops, values, rule)
    join_family(program, adapted)
    return adapted


def _weight_name(op: OperatorWithKernel) -> str | None:
    """A quantized weight goes by the name that it had before."""
    if isinstance(op, NarrowLinear):
        return op.inputs[1].name.removesuffix(".codes")
    is_dense = isinstance(op, (Linear, Matmul)) and op.inputs[1].ndim == 2
    return op.inputs[1].name if is_dense and isinstance(op.inputs[1], State) else None
