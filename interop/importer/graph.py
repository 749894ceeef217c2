"""The walk over a model's graph, its subgraphs and its functions, which builds the program."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto

from ... import ops
from ...framework.block import needed_ops
from ...framework.context import building_with, current_block, program_guard
from ...framework.declare import create_global_var, create_parameter, data
from ...framework.dims import Size
from ...framework.dtypes import Array
from ...framework.errors import ArgumentError, DTypeError, Error, FileError, Location
from ...framework.limits import MOST_AXES
from ...framework.program import Program
from ...framework.variable import Parameter, Variable
from . import converters as converters
from . import schemas
from .folding import Folder, unwieldy
from .node import Node, Tensors, Value, find_converter, run_time_size
from .reading import TensorReader, dtype_of
from .weights import Roles

_MAX_CONSTANT_BYTES = 1 << 20  # A larger tensor is state, since a saved graph holds 2 GiB at most.
_MAX_CALLED_BYTES = 1 << 28

# What attributes or shapes that no valid model has may do to a converter.
_NONSENSE = (ValueError, TypeError, LookupError, ArithmeticError, RecursionError, MemoryError)


class Imported(NamedTuple):
    program: Program
    outputs: list[Variable]
    folded: set[str]  # the inputs whose given values the program is built for


def import_model(
    proto: onnx.ModelProto, path: Path | None = None, given: Mapping[str, Array] | None = None
) -> Imported:
    """The program of a model, which was read from `path`.

    `given` has values for inputs. One is used only if a shape, an axis or the like depends on it.
    """
    try:
        with program_guard(Program()) as program:
            return Model(proto, path, program).build(given or {})
    except (Error, *_NONSENSE) as error:
        raise FileError(f"cannot load {path or 'the ONNX model'}: {_cause(error)}") from error


def _cause(error: BaseException) -> str:
    return error.message if isinstance(error, Error) else f"it is malformed: {error!r}"


class Model:
    """What all graphs of one model share."""

    def __init__(self, proto: onnx.ModelProto, path: Path | None, program: Program) -> None:
        if not proto.HasField("graph") or not proto.graph.output:
            raise FileError("it is no ONNX model, or its graph has no outputs")
        if proto.ir_version > schemas.NEWEST_IR:
            raise FileError(
                f"it has IR version {proto.ir_version}, "
                f"and the newest that can be read is {schemas.NEWEST_IR}"
            )
        self.proto = proto
        self.roles = Roles(proto)
        self.file = path.name if path else "model.onnx"
        self.tensors = TensorReader(path)
        self.block = program.global_block()
        self.functions = {
            (schemas.domain_of(f.domain), f.name, f.overload): f for f in proto.functions
        }
        self.starts: dict[Variable, Array] = {}  # of state, and of the inputs that are given
        self.constants, self.settings = Folder({}), Folder(self.starts)
        self.joint_sizes: dict[Size, set[Size]] = {}  # a broadcast size, and its parts
        self.named: set[Variable] = set()  # those that have their names from the model
        self.room = _MAX_CALLED_BYTES

    def build(self, given: Mapping[str, Array]) -> Imported:
        proto, opsets = self.proto.graph, schemas.opsets_of(self.proto.opset_import)
        schemas.Survey(self.functions).check(proto, opsets)
        graph, initialized = Graph(self, opsets), {tensor.name for tensor in proto.initializer}
        with building_with(location=Location(self.file, 0)):
            inputs = [declare_input(info) for info in proto.input if info.name not in initialized]
            self.starts.update((x, given[x.name]) for x in inputs if x.name in given)
            self.named.update(inputs)
            graph.values.update((x.name, x) for x in inputs)
            outputs = graph.walk(proto)
        for info, x in zip(proto.output, outputs, strict=True):
            _check_output(info, x)
        self.block.outputs = list(dict.fromkeys(outputs))
        self.block.remove(set(self.block.ops).difference(needed_ops(self.block.ops, outputs)))
        for x in self.settings.used:
            if isinstance(x, Parameter):
                x.trainable = False
        folded = {x.name for x in inputs if x in self.settings.used}
        return Imported(self.block.program, outputs, folded)

    def stored(self, name: str, array: Array) -> Variable:
        """The variable for an initializer or a `Constant` node."""
        is_weight = self.roles.is_weight(name, array)
        if not (is_weight or name in self.roles.statistics or array.nbytes > _MAX_CONSTANT_BYTES):
            return ops.constant(array)
        name = self._vacated(name)
        if is_weight:
            x = create_parameter(array.shape, array.dtype, name, array)
        else:
            x = create_global_var(array.shape, array, array.dtype, name)
        self.starts[x] = array
        self.named.add(x)
        return x

    def with_name(self, x: Variable, name: str) -> Variable:
        """`x` under its name in the model, or a copy if it has one already."""
        if x in self.named and x.name == name:
            return x
        if (holder := self.block.vars.get(name)) in self.named:  # a subgraph's weight
            self.named.discard(holder)
        x = ops.identity(x) if x in self.named or not x.op else x
        if x.name != name:
            self.block.relabel(x, self._vacated(name))
        self.named.add(x)
        return x

    def _vacated(self, name: str) -> str:
        """`name`, taken from a variable that has it only by chance, or else numbered."""
        holder = self.block.vars.get(name)
        if holder is not None and holder not in self.named:
            self.block.rename(holder, self.block.unique_name(holder.op.type if holder.op else name))
        return self.block.free_name(name)


def declare_input(info: onnx.ValueInfoProto) -> Variable:
    what, tensor = f"the input {info.name!r}", info.type.tensor_type
    if not info.type.HasField("tensor_type"):
        raise DTypeError(f"{what} is no tensor; sequences, maps and optionals are not supported")
    if not tensor.HasField("shape") or len(tensor.shape.dim) > MOST_AXES:
        raise FileError(f"{what} needs a declared rank, of at most {MOST_AXES}")
    shape = [
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else (dim.dim_param if dim.dim_param not in ("", "?") else None)
        for dim in tensor.shape.dim
    ]
    try:
        return data(info.name, shape, dtype_of(tensor.elem_type))
    except Error as error:
        raise FileError(f"{what}: {error.message}") from error


def _check_output(info: onnx.ValueInfoProto, x: Variable) -> None:
    """Only its dtype. Exporters often declare the shape that they saw in one run."""
    code = info.type.tensor_type.elem_type
    if code and (declared := dtype_of(code)) != x.dtype:
        raise DTypeError(f"it declares the output {info.name!r} as {declared}, but computes {x}")


@dataclass(frozen=True)
class Graph:
    """One graph or function body while it is walked: the variables of its names."""

    model: Model
    opsets: Mapping[str, int]
    values: ChainMap[str, Value] = field(default_factory=lambda: ChainMap({}))
    references: Mapping[str, AttributeProto] | None = None  # a function call's attributes
    depth: int = 0

    def run(self, proto: GraphProto, inputs: Sequence[Variable]) -> list[Variable]:
        """Build a subgraph, which sees this one's names, in the current block."""
        if len(proto.input) != len(inputs):
            raise ArgumentError(f"its graph takes {len(proto.input)} inputs, not {len(inputs)}")
        given = dict(zip((info.name for info in proto.input), inputs, strict=True))
        inner = replace(self, values=self.values.new_child({**given}), depth=self.depth + 1)
        return inner.walk(proto)

    def walk(self, proto: GraphProto) -> list[Variable]:
        if proto.sparse_initializer:
            raise FileError("sparse initializers are not supported")
        for tensor in proto.initializer:
            array = self.model.tensors.read(tensor)
            self._define(tensor.name, self.stored(tensor.name, array))
        self._add_all(proto.node)
        outputs = [self._read(info.name) for info in proto.output]
        if not all(isinstance(x, Variable) for x in outputs):
            raise FileError("each output of a graph must be a tensor with a name, and no sequence")
        return [x for x in outputs if isinstance(x, Variable)]

    def stored(self, name: str, array: Array) -> Variable:
        """A function's constants are never weights, and each call has its own."""
        if self.references is None:
            return self.model.stored(name, array)
        self.model.room -= array.nbytes
        if self.model.room < 0:
            raise FileError(f"the constants of all calls take more than {_MAX_CALLED_BYTES} bytes")
        return ops.constant(array)

    def _add_all(self, nodes: Sequence[NodeProto]) -> None:
        if self.depth > 2 * schemas.MAX_DEPTH:
            raise FileError("its graphs and functions nest too deep")
        for number, node in enumerate(nodes, 1):
            place = {} if self.depth else {"location": Location(self.model.file, number)}
            try:
                with building_with(**place):
                    self._add(schemas.with_references(node, self.references or {}))
            except (Error, *_NONSENSE) as error:
                label = repr(node.name) if node.name else number
                raise FileError(f"node {label} ({node.op_type}): {_cause(error)}") from error

    def _add(self, node: NodeProto) -> None:
        results = self._converted(node, [self._read(name) for name in node.input])
        for position, name in enumerate(node.output):
            x = results[position] if position < len(results) else None
            if name and x is None:
                raise ArgumentError(f"its output {position}, {name!r}, is not supported")
            if name and x is not None:
                self._define(name, x)

    def _converted(self, node: NodeProto, inputs: list[Value]) -> Sequence[Value]:
        domain, op_type, _ = key = schemas.function_key(node)
        if function := self.model.functions.get(key):
            return self._call(function, node, inputs)
        opset = self.opsets.get(domain, 0)
        if (schema := schemas.schema_of(domain, op_type, opset)) is not None:
            inputs = schemas.checked_inputs(schema, node, inputs)
            if convert := find_converter(domain, op_type, opset):
                result = convert(Node(self, node, schema), *inputs)
                return [result] if isinstance(result, Variable) else result
        tensors = [x for x in inputs if not isinstance(x, tuple)]
        if schema is None or not schemas.has_function(schema) or len(tensors) < len(inputs):
            raise ArgumentError("the op is not supported")
        return self._call(schemas.function_of(schema, node, tensors, opset), node, inputs)

    def _call(
        self, function: FunctionProto, node: NodeProto, inputs: Sequence[Value]
    ) -> list[Value]:
        if any(x is not None for x in inputs[len(function.input) :]):
            raise ArgumentError(f"its function takes only {len(function.input)} inputs")
        values = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        body = Graph(
            self.model,
            {**self.opsets, **schemas.opsets_of(function.opset_import)},
            ChainMap(values),
            {x.name: x for x in (*function.attribute_proto, *node.attribute)},
            self.depth + 1,
        )
        body._add_all(function.node)
        return [body.values.get(name) for name in function.output]

    def _read(self, name: str) -> Value:
        if name and name not in self.values:
            raise FileError(f"{name!r} is read, but is no input and no earlier node makes it")
        return self.values[name] if name else None

    def _define(self, name: str, x: Variable | Tensors) -> None:
        if name in self.values.maps[0]:
            raise FileError(f"{name!r} is defined twice")
        if isinstance(x, tuple):
            self.values[name] = x
            return
        if too_long := unwieldy(x.shape):
            shape = [run_time_size(ops.constant(s)) if s in too_long else s for s in x.shape]
            x = ops.reshape(x, shape)
        is_outermost = not self.depth and current_block() is self.model.block
        self.values[name] = self.model.with_name(x, name) if is_outermost else x
