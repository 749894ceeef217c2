"""Builds a program from a `ProgramDesc`, trusting nothing in it.

Each op is added as if it were being built, so its own rules check it and infer its outputs again.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from ...proto import framework_pb2 as pb
from ..block import Block, Derivative, GradientRequest, Objective
from ..composite import CompositeOp
from ..context import Role, building_with, without_collector
from ..declare import checked_default
from ..errors import Error, FileError, Location
from ..operator import OUR_MODULES, OperatorWithKernel
from ..registry import op_class
from ..types import dims
from ..types.dims import Size, format_shape
from ..types.dtypes import BOOL, Array, as_dtype, is_float
from ..types.limits import check_depth, check_ops, check_size, normal_type
from ..types.shapes import TensorType, as_size
from ..variable import Data, Parameter, State, Variable
from .attributes import check_attributes
from .desc_writer import FORMAT_VERSION, KINDS
from .feeding import Column, Encoding, Feeding

if TYPE_CHECKING:
    from ..program import Program

_CLASSES = {kind: cls for cls, kind in KINDS.items()}
_LONGEST_REPEATED = 1024  # in bytes. A large constant is not kept twice to find its repeats.
_VALUE = pb.VarDesc.VALUE  # protobuf looks its constants up slowly
_FUNCTIONS = {"sum": operator.add, "product": operator.mul, **dims.CALLS}


def check_version(version: int) -> None:
    if version > FORMAT_VERSION:
        raise FileError(
            f"it has format version {version}, and this opgraph reads up to {FORMAT_VERSION}; "
            "upgrade opgraph"
        )
    if version < 1:
        raise FileError("it has no format version, so it is cut short or is no opgraph program")


@without_collector()
def rebuild(cls: type[Program], desc: pb.ProgramDesc) -> Program:
    """The program of a message, which is used up."""
    check_version(desc.format_version)
    with _reading("it is too large"):
        check_ops(max((len(block.ops) for block in desc.blocks), default=0))
    with _reading("its default dtype"):
        program = cls(desc.seed, desc.default_dtype or "float32")
    reader, block = _Reader(desc, program), program.global_block()
    for position, expression in enumerate(desc.expressions):
        with _reading(f"size expression {position}"):
            reader.expressions.append(reader.expression(expression))
    reader.fill(block, 0)
    with _reading("an objective"):
        program.objectives = [_objective(objective, block) for objective in desc.objectives]
    with _reading("how it was fed"):
        fed = desc.feeding
        encodings = tuple(map(_encoding, fed.encodings))
        program.feeding = Feeding(
            encodings, fed.task, fed.label, fed.scores, fed.batch_size, fed.checksum
        )
    block.ids.count = desc.op_ids_taken
    return program


def _encoding(desc: pb.FeedingDesc.Encoding) -> Encoding:
    columns = tuple(
        Column(x.name, x.position, tuple(x.categories), x.typical, x.shift, x.scale)
        for x in desc.columns
    )
    size = tuple(desc.image_size)
    if not (columns and all(size) and len(size) in (0, 2)):
        raise FileError(f"{desc.input!r} has no columns, or an impossible size of images")
    if not size and max(x.position for x in columns) >= desc.table_width:
        raise FileError(f"{desc.input!r} has a column outside of its table")
    return Encoding(
        desc.input, columns, desc.selection, desc.table_width, desc.one_hot, desc.missing, size
    )


@contextmanager
def _reading(what: str) -> Iterator[None]:
    """Say where the fault is. An op's rules may raise anything on values that no function makes."""
    try:
        yield
    except RecursionError:
        raise
    except Error as error:
        raise FileError(f"{what}: {error.message}", error.location) from None
    except Exception as error:
        raise FileError(f"{what}: its values make no sense ({error!r})") from error


class _Reader:
    """Reads blocks when they are first referred to, and each only once."""

    def __init__(self, desc: pb.ProgramDesc, program: Program) -> None:
        self.desc, self.program = desc, program
        self.expressions: list[Size] = []
        self.blocks: dict[int, Block] = {}
        self.unfinished: set[int] = set()
        self.ops: dict[Hashable, OperatorWithKernel] = {}

    def block(self, index: int) -> Block:
        if index in self.unfinished:
            raise FileError(f"block {index} contains itself")
        if index not in self.blocks:
            check_depth(len(self.unfinished))
            self.blocks[index] = Block(self.program, self.program.global_block().ids)
            self.fill(self.blocks[index], index)
        return self.blocks[index]

    def fill(self, block: Block, index: int) -> None:
        if index >= len(self.desc.blocks):
            raise FileError(f"there is no block {index}")
        desc = self.desc.blocks[index]
        self.unfinished.add(index)
        saved, types = _by_name(desc), {}
        self.declare_sources(block, desc, saved)
        for position, op in enumerate(desc.ops):
            try:
                self.compare_outputs(self.add_op(block, op), saved, types)
            except Exception:
                where = f" of block {index}" if index else ""
                with _reading(f"op {position} ({op.type}){where}"):
                    raise
        for name in saved:
            if name not in block.vars:
                raise FileError(f"no op makes the variable {name!r}")
        with _reading(f"block {index}"):
            block.outputs = [_find(block, name) for name in desc.outputs]
            block.requests = [_request(request, block) for request in desc.requests]
        self.unfinished.remove(index)

    def declare_sources(
        self, block: Block, desc: pb.BlockDesc, saved: dict[str, pb.VarDesc]
    ) -> None:
        """Declare the variables that no op makes."""
        is_global, inputs = block is self.program.global_block(), set(desc.inputs)
        if is_global and desc.inputs:
            raise FileError("the global block cannot have inputs of its own")
        if len(inputs) != len(desc.inputs):
            raise FileError("a block lists one of its inputs twice")
        for name, var in saved.items():
            if var.kind == _VALUE and name not in inputs:
                continue
            with _reading(f"the variable {name!r}"):
                if var.kind not in _CLASSES or (var.kind != _VALUE and not is_global):
                    raise FileError("its kind is unknown, or belongs in the global block")
                x = _CLASSES[var.kind](block, name, self.tensor_type(var))
                x.stop_gradient, x.declared_at = var.stop_gradient, _location(var)
                x.shards = _shards(var)
                block.declare(x)
                if isinstance(x, State):
                    self.set_up_state(x, var)
                elif isinstance(x, Data) and var.HasField("default"):
                    x.default = checked_default(x, _array(var.default))
        block.inputs = [_find(block, name) for name in desc.inputs]

    def set_up_state(self, state: State, var: pb.VarDesc) -> None:
        if dims.symbols_of(state.shape):
            raise FileError(f"state needs fixed sizes, not {format_shape(state.shape)}")
        if isinstance(state, Parameter):
            if not is_float(state.dtype):
                raise FileError(f"a parameter must be a float, not {state.dtype}")
            state.trainable = not var.frozen
        state.feedable, state.update_in_test = var.feedable, var.update_in_test
        state.aliases = tuple(var.aliases)
        state.persistent = var.persistent if var.HasField("persistent") else None
        if var.HasField("initializer"):
            block = state.initializer = self.block(var.initializer)
            if block.inputs or [x.type for x in block.outputs] != [state.type]:
                raise FileError(f"its initializer does not give one {state.type} from nothing")
        self.program.scope.declare(state)

    def add_op(self, block: Block, desc: pb.OpDesc) -> OperatorWithKernel:
        """Most ops repeat an earlier one on other variables of the same types. Those are copied."""
        op_id, names, outputs = desc.id, desc.inputs[:], desc.outputs[:]
        name_scope, desc.id, desc.name_scope = desc.name_scope, 0, ""
        desc.ClearField("inputs")
        desc.ClearField("outputs")
        given = [_find(block, name) if name else None for name in names]
        key = desc.SerializeToString(), *[None if x is None else id(x.type) for x in given]
        if (op := self.ops.get(key)) and len(op.outputs) == len(outputs):
            inputs = tuple([x for x in given if x is not None])
            op = op.with_attributes(id=op_id, inputs=inputs, name_scope=name_scope)
            try:
                block.append(op, [x.type for x in op.outputs], outputs)
            except Error as error:
                op.blame(error)
                raise
            return op
        op = self.op(desc)
        op.id, op.name_scope = op_id, name_scope
        with building_with(
            block=block, role=op.role, name_scope=op.name_scope, location=op.location
        ):
            op.attach(block, given, outputs)
        if len(op.outputs) != len(outputs):
            raise FileError(f"it has {len(op.outputs)} outputs, not {len(outputs)}")
        if _can_be_copied(op) and len(key[0]) <= _LONGEST_REPEATED:
            self.ops[key] = op
        return op

    def op(self, desc: pb.OpDesc) -> OperatorWithKernel:
        cls = op_class(desc.type)
        attributes = {item.name: self.value(item.value) for item in desc.attributes[:]}
        if len(attributes) != len(desc.attributes):
            raise FileError("it has one attribute twice")
        op = cls(**attributes)
        check_attributes(op)
        op.role = Role[pb.OpDesc.Role.Name(desc.role)]
        op.location, op.recomputed_in = _location(desc), tuple(desc.recomputed_in)
        op.pipeline_stage = desc.stage if desc.HasField("stage") else None
        return op

    def compare_outputs(
        self, op: OperatorWithKernel, saved: dict[str, pb.VarDesc], types: dict[int, TensorType]
    ) -> None:
        """`types` remembers what each of the `saved` messages declares."""
        for x in op.outputs:
            if (var := saved.get(x.name)) is None:
                raise FileError(f"its output {x.name!r} is not declared")
            if (declared := types.get(id(var))) is None:
                declared = types[id(var)] = self.tensor_type(var)
            if declared is not x.type and declared != x.type:
                raise FileError(f"it gives {x}, which is declared as {declared}", op.location)
            if var.stop_gradient:
                x.stop_gradient = True
            if var.shards:
                x.shards = _shards(var)

    def tensor_type(self, var: pb.VarDesc) -> TensorType:
        shape, dtype = tuple(map(self.size, var.shape)), as_dtype(var.dtype)
        if any(isinstance(size, int) and size < 0 for size in shape):
            raise FileError(f"no tensor has the shape {format_shape(shape)}")
        return normal_type(TensorType(shape, dtype))

    def value(self, desc: pb.ValueDesc) -> object:
        match kind := desc.WhichOneof("kind"):
            case None:
                return None
            case "big_integer":
                return int(desc.big_integer)
            case "dtype":
                return as_dtype(desc.dtype)
            case "dim":
                return self.size(desc.dim)
            case "tuple":
                return tuple(map(self.value, desc.tuple.items[:]))
            case "array":
                return _array(desc.array)
            case "block":
                return self.block(desc.block)
            case _:
                return getattr(desc, kind)

    def size(self, desc: pb.SizeDesc) -> Size:
        match desc.WhichOneof("kind"):
            case "number":
                return desc.number
            case "name":
                return as_size(desc.name)
            case "expression" if desc.expression < len(self.expressions):
                return self.expressions[desc.expression]
        raise FileError("a size is empty, or names an expression that does not come before it")

    def expression(self, desc: pb.ExpressionDesc) -> Size:
        function = _FUNCTIONS[pb.ExpressionDesc.Function.Name(desc.function).lower()]

        def combine(left: Size, right: Size) -> Size:
            check_size(size := function(left, right))
            return size

        return functools.reduce(combine, map(self.size, desc.operands))


def _by_name(desc: pb.BlockDesc) -> dict[str, pb.VarDesc]:
    """Values that differ only in their names, as most do, share one message."""
    saved: dict[str, pb.VarDesc] = {}
    alike: dict[bytes, pb.VarDesc] = {}
    for var in desc.vars:
        if (name := var.name) in saved:
            raise FileError(f"the variable {name!r} is declared twice")
        var.name = ""
        saved[name] = alike.setdefault(var.SerializeToString(), var) if var.kind == _VALUE else var
    return saved


def _can_be_copied(op: OperatorWithKernel) -> bool:
    """Copies of a composite share its body, so no message may come from that, and no draw."""
    if not isinstance(op, CompositeOp):
        return op.follows_from_types
    is_ours = type(op).__module__.startswith(OUR_MODULES)
    is_quiet = not (op.can_fail or op.random or op.requirements)
    return is_ours and is_quiet and all(map(_can_be_copied, op.body.ops))


def _shards(var: pb.VarDesc) -> tuple[tuple[str, int], ...]:
    found = {x.along: x.axis for x in var.shards}
    if len(found) < len(var.shards) or any(axis >= len(var.shape) for axis in found.values()):
        raise FileError(f"{var.name!r} is split twice along one axis, or on one that it lacks")
    return tuple(found.items())


def _location(desc: pb.OpDesc | pb.VarDesc) -> Location | None:
    return Location(desc.file, desc.line) if desc.file else None


def _find(block: Block, name: str) -> Variable:
    if name not in block.vars:
        raise FileError(f"{name!r} is used, but nothing before that makes it")
    return block.vars[name]


def _array(desc: pb.ArrayDesc) -> Array:
    dtype, shape, data = as_dtype(desc.dtype), tuple(desc.shape), desc.data
    if math.prod(shape) * dtype.itemsize != len(data):
        raise FileError(f"{len(data)} bytes are no array of {TensorType(shape, dtype)}")
    stored = np.dtype("u1") if dtype == BOOL else dtype.newbyteorder("<")
    array = np.frombuffer(data, stored).astype(dtype, copy=False).reshape(shape)
    array.flags.writeable = False
    return array


def _request(desc: pb.GradientRequestDesc, block: Block) -> GradientRequest:
    targets, inputs, results, stopped = (
        tuple(_find(block, name) for name in names)
        for names in (desc.targets, desc.inputs, desc.results, desc.stopped)
    )
    seeds = tuple(_find(block, name) if name else None for name in desc.seeds)
    kind = Derivative[pb.GradientRequestDesc.Kind.Name(desc.kind)]
    request = GradientRequest(kind, targets, seeds, inputs, results, stopped)
    types = [x.type for x in request.subjects]
    if kind is Derivative.JACOBIAN:
        types = [TensorType(y.shape + x.shape, x.dtype) for y in targets for x in inputs]
    paired = len(seeds) == len(request.seeded) and types == [x.type for x in results]
    paired &= kind is not Derivative.JACOBIAN or len(results) == 1
    if not paired or not results or any(g.op is None for g in results):
        raise FileError(f"the gradients of {', '.join(desc.targets)} do not fit their inputs")
    return request


def _objective(desc: pb.ObjectiveDesc, block: Block) -> Objective:
    pairs: list[tuple[Parameter, Variable]] = []
    for names in zip(desc.parameters, desc.gradients, strict=True):
        parameter, gradient = (_find(block, name) for name in names)
        if not isinstance(parameter, Parameter) or gradient.type != parameter.type:
            raise FileError(f"{parameter} and {gradient} are no parameter and its gradient")
        pairs.append((parameter, gradient))
    return Objective(_find(block, desc.loss), tuple(pairs))
