"""`opgraph check`: finds what is legal in a program, but probably not meant."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import click

from ...framework import Block, OperatorWithKernel, Program, Variable
from ...framework.context import Role
from ...framework.io.text import printable
from ...framework.types.dims import Shape, Size, format_shape, substitute, symbols_of
from ...framework.types.dtypes import is_float
from ...ops.math.elementwise import ElementwiseOp
from ...ops.tensor.creation import StopGradient
from ..model import load_model
from ..options import json_option, model_parameters
from ..promotions import Promotions
from ..terminal import counted, say, say_json

# The names that og.data and the exporters of ONNX make up for a dim that was given none.
_UNNAMED = re.compile(r".*(?:\.|unk__|_dynamic_axes_|_dim_)\d+|s\d+")


@dataclass(frozen=True)
class Finding:
    kind: str
    variable: str
    location: str | None
    message: str


@click.command()
@model_parameters
@json_option
def check(model: Path, plugins: tuple[str, ...], as_json: bool) -> None:
    """Find parameters with no gradient, unused inputs, odd broadcasts and lost precision.

    MODEL is a .opg, .onnx, .pb or .pbtxt file. Nothing is run. The exit status is 1 if there is a
    finding.

    \b
    Examples:
      opgraph check digits.opg
      opgraph check custom.pbtxt --plugin my_ops --json
    """
    program = load_model(model, plugins)
    found = [*_without_gradient(program), *_unused_inputs(program), *_broadcasts(program)]
    found += dict.fromkeys(_promotions(program))
    if as_json:
        say_json({"findings": [asdict(finding) for finding in found]})
    else:
        for finding in found:
            say(printable(f"{finding.location or model}: {finding.kind}: {finding.message}"))
        say(counted(len(found), "finding") if found else "No findings")
    if found:
        raise click.exceptions.Exit(1)


def _line(ops: Sequence[OperatorWithKernel]) -> str | None:
    return next((str(op.location) for op in ops if op.location), None)


def _declared(x: Variable) -> str | None:
    return str(x.declared_at) if x.declared_at else None


def _readers(block: Block) -> dict[Variable, list[OperatorWithKernel]]:
    readers: dict[Variable, list[OperatorWithKernel]] = {}
    for op in block.ops:
        for x in op.inputs:
            readers.setdefault(x, []).append(op)
    return readers


def _without_gradient(program: Program) -> Iterator[Finding]:
    """A program that derives no gradients yet is judged by what its parameters could get."""
    block = program.global_block()
    readers, parameters = _readers(block), program.parameters()
    reached = {x for request in block.requests for x in request.inputs}.intersection(parameters)
    reached = reached or _differentiable(program)
    for x in parameters:
        if not x.trainable or x.stop_gradient or x in reached or x in block.writes:
            continue
        if x not in readers:
            yield Finding("no-gradient", x.name, _declared(x), f"no op reads the parameter {x}")
        else:
            message = (
                f"the parameter {x} gets no gradient: no loss depends on it, or only through "
                "stop_gradient or integers, or parameter_list leaves it out; set trainable = False "
                "if that is meant"
            )
            yield Finding("no-gradient", x.name, _line(readers[x]), message)


def _differentiable(program: Program) -> set[Variable]:
    """What reaches an output through floats alone."""
    found = {x for x in program.outputs() if is_float(x.dtype) and not x.stop_gradient}
    for op in reversed(program.global_block().ops):
        if not found.isdisjoint(op.outputs) and not isinstance(op, StopGradient):
            found.update(x for x in op.inputs if is_float(x.dtype) and not x.stop_gradient)
    return found


def _unused_inputs(program: Program) -> Iterator[Finding]:
    block = program.global_block()
    readers = _readers(block)
    sizes = {name for op in block.ops for name in op.symbols}
    sizes -= symbols_of(size for x in program.inputs() if x in readers for size in x.shape)
    for x in program.inputs():
        if x not in readers and sizes.isdisjoint(symbols_of(x.shape)):
            yield Finding("unused-input", x.name, _declared(x), f"no op reads the input {x}")


def _broadcasts(program: Program) -> Iterator[Finding]:
    for op in program.global_block().ops:
        if op.role is Role.FORWARD and (inner := _crossing(op, frozenset())):
            operands = " with ".join(str(x) for x in inner.inputs if x.ndim)
            message = (
                f"{op.type} broadcasts {operands} to {format_shape(inner.outputs[0].shape)}, "
                "pairing every row with every other; squeeze the axis of size 1, or give both "
                "operands as many axes if that is meant"
            )
            name = (op.outputs or inner.outputs)[0].name
            yield Finding("broadcast", name, _line([inner, op]), message)


def _crossing(op: OperatorWithKernel, spread: frozenset[Shape]) -> OperatorWithKernel | None:
    """The op, or one inside it, that meets a column with a row that may have its length.

    `spread` has the shapes of columns that the user made of rows, as for an outer product.
    """
    spread |= {x.shape for x in op.inputs if _was_made_a_column(x)}
    if not isinstance(op, ElementwiseOp):
        inner = (_crossing(part, spread) for block in op.blocks() for part in block.ops)
        return next(filter(None, inner), None)
    shapes, inputs = [x.shape for x in op.inputs], op.inputs[0].program.inputs
    crosses = any(
        row == column[:-1] or (column not in spread and _may_be_equal(row, column[:-1], inputs()))
        for column in shapes
        if len(column) > 1 and column[-1] == 1 != column[-2]
        for row in shapes
        if len(row) == len(column) - 1 and row[-1] != 1
    )
    is_mask = not any(is_float(x.dtype) for x in op.inputs) and not any(map(_is_fed, op.inputs))
    return op if crosses and not is_mask else None


def _was_made_a_column(x: Variable) -> bool:
    while x.op and x.op.inputs and x.shape[-1:] == (1,):
        sources = [y for y in x.op.inputs if y.shape == x.shape]
        if not sources:
            return x.op.only_moves and x.op.inputs[0].ndim < x.ndim
        x = sources[0]
    return False


def _may_be_equal(first: Shape, second: Shape, inputs: Sequence[Variable]) -> bool:
    """Whether they are, if an input's unnamed dim has the size of its counterpart in another.

    The counterpart is the same axis, counting either all axes or only those of no fixed size.
    """
    shapes = [x.shape for x in inputs]
    shapes += [tuple(size for size in shape if not isinstance(size, int)) for shape in shapes]
    for model in shapes:
        sizes: dict[str, Size] = {
            name: size
            for shape in shapes
            for own, size in zip(shape, model, strict=False)
            if (name := getattr(own, "name", None)) and _UNNAMED.fullmatch(name)
        }
        if [substitute(s, sizes) for s in first] == [substitute(s, sizes) for s in second]:
            return True
    return False


def _is_fed(x: Variable) -> bool:
    return x.op is None and x.block is x.program.global_block()


def _promotions(program: Program) -> Iterator[Finding]:
    for cast, outer in Promotions(program.global_block()).found:
        (x,) = cast.inputs
        made_at = f", made at {x.op.location}," if x.op and x.op.location else ""
        message = (
            f"{x}{made_at} is promoted to float64, but has been rounded to {x.dtype} already; give "
            'dtype="float64" where its computation starts, or use Program(default_dtype="float64")'
        )
        yield Finding("precision", x.name, _line([cast, outer]), message)
