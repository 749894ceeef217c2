"""Describes a program as a `ProgramDesc`. Nothing in it depends on the process that built it."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Iterable
from dataclasses import asdict
from typing import TYPE_CHECKING

import numpy as np

from ...proto import framework_pb2 as pb
from ..block import Block, GradientRequest
from ..context import without_collector
from ..errors import ArgumentError, Error, Location
from ..operator import OperatorWithKernel
from ..types.dims import Dim, Factor, Monomial, Size
from ..types.dtypes import Array, is_supported
from ..variable import Data, Parameter, State, Variable
from .attributes import check_attributes
from .feeding import Feeding

if TYPE_CHECKING:
    from ..program import Program

FORMAT_VERSION = 2
_NAME = operator.attrgetter("name")
MAX_TUPLE_DEPTH = 32  # each level is two messages, and parsers stop at 100

KINDS: dict[type[Variable], pb.VarDesc.Kind.ValueType] = {
    Variable: pb.VarDesc.VALUE,
    Data: pb.VarDesc.DATA,
    State: pb.VarDesc.STATE,
    Parameter: pb.VarDesc.PARAMETER,
}


@without_collector()
def describe(program: Program) -> pb.ProgramDesc:
    writer = _Writer()
    desc, block = writer.desc, program.global_block()
    desc.format_version, desc.seed = FORMAT_VERSION, program.seed
    desc.op_ids_taken, desc.default_dtype = block.ids.count, program.default_dtype.name
    writer.block(block)
    if program.feeding != Feeding():
        desc.feeding.CopyFrom(pb.FeedingDesc(**asdict(program.feeding)))
    for objective in program.objectives:
        desc.objectives.add(
            loss=objective.loss.name,
            parameters=[parameter.name for parameter, _ in objective.gradients],
            gradients=[gradient.name for _, gradient in objective.gradients],
        )
    return desc


def _note_location(desc: pb.OpDesc | pb.VarDesc, location: Location | None) -> None:
    if location:
        desc.file, desc.line = location.file.encode(errors="replace").decode(), location.line


def _array(array: Array) -> pb.ArrayDesc:
    data = array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()
    return pb.ArrayDesc(dtype=array.dtype.name, shape=array.shape, data=data)


def _identity(value: object) -> Hashable:
    """Equal only for values that are saved alike, unlike 1 and True, or 0.0 and -0.0."""
    if isinstance(value, tuple):
        return tuple(map(_identity, value))
    return value.hex() if type(value) is float else id(value)


def _names(variables: Iterable[Variable | None]) -> list[str]:
    return ["" if x is None else x.name for x in variables]


class _Writer:
    """Fills a message, numbering blocks and expressions as it meets them."""

    def __init__(self) -> None:
        self.desc = pb.ProgramDesc()
        self.blocks: dict[Block, int] = {}
        self.expressions: dict[bytes, int] = {}
        self.sizes: dict[Size, pb.SizeDesc] = {}
        # Most variables and ops differ from an earlier one only in their names and their id.
        self.outputs: dict[Hashable, pb.VarDesc] = {}
        self.ops: dict[Hashable, pb.OpDesc] = {}

    def block(self, block: Block) -> int:
        if block not in self.blocks:
            self.blocks[block] = len(self.blocks)
            desc = self.desc.blocks.add(inputs=_names(block.inputs), outputs=_names(block.outputs))
            desc.vars.extend([self.variable(x) for x in block.sources()])
            add_variable, add_op = desc.vars.add, desc.ops.add
            for x in [x for op in block.ops for x in op.outputs]:
                key = id(x.type), not x.stop_gradient, x.shards
                if (alike := self.outputs.get(key)) is None:
                    alike = self.outputs[key] = self.variable(x)
                (var := add_variable()).CopyFrom(alike)
                var.name = x.name
            for op in block.ops:
                self.op(op, add_op())
            desc.requests.extend(self.request(request, block) for request in block.requests)
        return self.blocks[block]

    def variable(self, x: Variable) -> pb.VarDesc:
        initializer = x.initializer if isinstance(x, State) else None
        desc = pb.VarDesc(
            name=x.name,
            kind=KINDS[type(x)],
            dtype=x.dtype.name,
            shape=map(self.size, x.shape),
            stop_gradient=bool(x.stop_gradient),
            shards=[pb.ShardDesc(along=along, axis=axis) for along, axis in x.shards],
            frozen=isinstance(x, Parameter) and not x.trainable,
            initializer=self.block(initializer) if isinstance(initializer, Block) else None,
            persistent=x.persistent if isinstance(x, State) else None,
        )
        if isinstance(x, State):
            desc.feedable, desc.update_in_test = x.feedable, bool(x.update_in_test)
            desc.aliases.extend(x.aliases)
        elif isinstance(x, Data) and x.default is not None:
            desc.default.CopyFrom(_array(x.default))
        _note_location(desc, x.declared_at)
        return desc

    def op(self, op: OperatorWithKernel, desc: pb.OpDesc) -> None:
        key = type(op), id(op.role), op.name_scope, id(op.location), op.recomputed_in
        key += (op.pipeline_stage,)
        if op.attribute_names:
            key += tuple([_identity(getattr(op, name)) for name in op.attribute_names])
        if (alike := self.ops.get(key)) is None:
            self.op_alone(op, alike := self.ops.setdefault(key, pb.OpDesc()))
        desc.CopyFrom(alike)
        desc.id = op.id
        desc.inputs.extend(_names(op.arguments(op.inputs)) if op.absent else map(_NAME, op.inputs))
        desc.outputs.extend(map(_NAME, op.outputs))

    def op_alone(self, op: OperatorWithKernel, desc: pb.OpDesc) -> None:
        desc.type, desc.name_scope = op.type, op.name_scope
        desc.role = pb.OpDesc.Role.Value(op.role.name)
        desc.recomputed_in.extend(op.recomputed_in)
        if op.pipeline_stage is not None:
            desc.stage = op.pipeline_stage
        _note_location(desc, op.location)
        try:
            for name, value in op.attributes.items():
                desc.attributes.add(name=name, value=self.value(value, f"{op.type}'s {name}"))
            check_attributes(op)  # as loading will
        except Error as error:
            op.blame(error)
            raise

    def request(self, request: GradientRequest, block: Block) -> pb.GradientRequestDesc:
        return pb.GradientRequestDesc(
            kind=pb.GradientRequestDesc.Kind.Value(request.kind.name),
            targets=_names(request.targets),
            seeds=_names(request.seeds),
            inputs=_names(request.inputs),
            results=_names(request.results),
            stopped=_names(x for x in request.stopped if block.vars.get(x.name) is x),
        )

    def value(self, value: object, what: str, depth: int = 0) -> pb.ValueDesc:
        match value:
            case None:
                return pb.ValueDesc()
            case bool():
                return pb.ValueDesc(boolean=value)
            case int() if -(2**63) <= value < 2**63:
                return pb.ValueDesc(integer=value)
            case int():
                return pb.ValueDesc(big_integer=str(value))
            case float():  # The text format has one NaN, whatever its sign and payload.
                return pb.ValueDesc(real=value if value == value else float("nan"))
            case str():
                return pb.ValueDesc(text=value)
            case np.dtype() if is_supported(value):
                return pb.ValueDesc(dtype=value.name)
            case Dim():
                return pb.ValueDesc(dim=self.size(value))
            case tuple() if depth < MAX_TUPLE_DEPTH:
                items = [self.value(item, what, depth + 1) for item in value]
                return pb.ValueDesc(tuple=pb.ValueDesc.Items(items=items))
            case np.ndarray() if is_supported(value.dtype.newbyteorder("=")):
                return pb.ValueDesc(array=_array(value))
            case Block():
                return pb.ValueDesc(block=self.block(value))
        raise ArgumentError(
            f"{what} is a {type(value).__name__} that cannot be saved; an attribute may be None, a "
            "bool, a number, a string, a dim, a supported dtype or an array of one, a block, or "
            f"tuples of these up to {MAX_TUPLE_DEPTH} deep"
        )

    def size(self, size: Size) -> pb.SizeDesc:
        if size not in self.sizes:
            if not isinstance(size, Dim):
                self.sizes[size] = pb.SizeDesc(number=size)
            elif size.name:
                self.sizes[size] = pb.SizeDesc(name=size.name)
            else:
                self.sizes[size] = self.expression("sum", [self.term(*t) for t in size.terms])
        return self.sizes[size]

    def term(self, monomial: Monomial, coefficient: int) -> pb.SizeDesc:
        scale = [self.size(coefficient)] if coefficient != 1 or not monomial else []
        return self.expression("product", [*scale, *map(self.factor, monomial)])

    def factor(self, factor: Factor) -> pb.SizeDesc:
        if isinstance(factor, str):
            return pb.SizeDesc(name=factor)
        return self.expression(factor.function, [self.size(factor.left), self.size(factor.right)])

    def expression(self, function: str, operands: list[pb.SizeDesc]) -> pb.SizeDesc:
        if len(operands) == 1:
            return operands[0]
        number = pb.ExpressionDesc.Function.Value(function.upper())
        desc = pb.ExpressionDesc(function=number, operands=operands)
        position = self.expressions.setdefault(desc.SerializeToString(), len(self.expressions))
        if position == len(self.desc.expressions):
            self.desc.expressions.append(desc)
        return pb.SizeDesc(expression=position)
