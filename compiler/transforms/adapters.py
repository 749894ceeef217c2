"""The pass that attaches low-rank adapters (LoRA) to a program's dense layers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fnmatch import fnmatchcase
from numbers import Real
from typing import Any

from ... import ops
from ...framework import OperatorWithKernel, Program, State, Variable
from ...framework.clone import empty_clone, give_own_state, join_family
from ...framework.context import building_with
from ...framework.declare import create_parameter
from ...framework.errors import ArgumentError, NotFoundError, ProgramError
from ...framework.hints.calls import checked
from ...framework.program import program_guard, require_program
from ...framework.rewrite import copy_op
from ...framework.types.shapes import as_int
from ...ops.linalg.contraction import Matmul
from .layers import layers_of, rewrite_layers


@checked
def add_adapters(
    program: Program, pattern: str | Sequence[str] = "*", rank: int = 8, alpha: float | None = None
) -> Program:
    """A clone in which only new low-rank adapters are trainable. Build its loss and `minimize`.

    Each dense layer whose weight's name matches a `pattern` gains `alpha / rank * B @ A`. These are
    the parameters `NAME.lora_a` and `NAME.lora_b`. B starts as zeros. `alpha` defaults to `rank`.
    The clone has state of its own.
    """
    require_program(program, "add_adapters")
    if as_int(rank, "rank") < 1:
        raise ArgumentError(f"rank must be at least 1, not {rank}")
    if alpha is not None and not (isinstance(alpha, Real) and math.isfinite(alpha)):
        raise ArgumentError(f"alpha must be a finite number, not {alpha!r}")
    patterns: Any = pattern if isinstance(pattern, (list, tuple)) else [pattern]
    if not all(isinstance(x, str) for x in patterns):
        raise ArgumentError(
            f'pattern must be like "*.q_proj.*", or a list of such, not {pattern!r}'
        )
    if program.objectives:
        raise ProgramError("the program already trains its weights; give a test clone of it")
    source, (adapted, values) = program.global_block(), empty_clone(program)
    dense = [x for x in layers_of(source) if x.is_dense and ".lora_" not in x.name]
    dense = [x for x in dense if x.is_narrow or isinstance(x.weight, State)]
    if not (chosen := [x for x in dense if any(fnmatchcase(x.name, own) for own in patterns)]):
        known = (
            ", ".join([*dict.fromkeys(x.name for x in dense)][:8])
            or "none (adapters come before amp)"
        )
        raise NotFoundError(
            f"no dense layer has a weight named {pattern!r}; the first names are: {known}"
        )
    give_own_state(program, adapted)
    for parameter in adapted.parameters():
        parameter.trainable = False
    places: dict[OperatorWithKernel, int] = {}  # of each one's first adapter

    def rule(
        op: OperatorWithKernel, inputs: list[Variable], adapters: Sequence[Variable]
    ) -> list[Variable]:
        x, (y,), (down, up) = inputs[0], copy_op(op, inputs), adapters[places[op] :][:2]
        return [y + ops.linear(ops.linear(x, down) * (1 if alpha is None else alpha / rank), up)]

    with program_guard(adapted), building_with(name_scope=""):
        adapters, known, free = [], {}, adapted.global_block().free_name
        for layer in chosen:
            taken = layer.op.inputs[1]
            key = (layer.weight, layer.turned) if layer.is_whole else layer.op
            places[layer.op] = known.setdefault(key, len(adapters))
            if places[layer.op] == len(adapters):
                outs, ins = taken.shape[::-1] if isinstance(layer.op, Matmul) else taken.shape
                adapters += [
                    create_parameter([rank, ins], taken.dtype, free(f"{layer.name}.lora_a")),
                    create_parameter([outs, rank], taken.dtype, free(f"{layer.name}.lora_b"), 0),
                ]
        rewrite_layers(source, values, places.__contains__, rule, adapters)
    join_family(program, adapted)
    return adapted
