"""The walk over a model's graph, its subgraphs and its functions, which builds the program."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, TypeGuard

from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto
from onnx.defs import OpSchema

from .... import ops
from ....framework import Variable
from ....framework.context import building_with, current_block
from ....framework.errors import ArgumentError, Error, FileError, Location, ShapeError
from ....framework.liveness import needed_ops
from ....framework.types.dtypes import Array
from ....ops.control.trees import leaves, tree_like
from ....ops.tensor.checks import Check, check
from .. import converters as converters
from . import schemas
from .known_values import unwieldy
from .node import Node, Value, find_converter, run_time_size
from .ordering import in_order, label_of, scope_of
from .stacks import Passed, resized

if TYPE_CHECKING:
    from .model import Model

_MAX_CALLED_BYTES = 1 << 28
_MAX_NESTED_NODES = 1 << 18  # A loop's body is built more than once, so nested loops multiply.

# What attributes or shapes that no valid model has may do to a converter.
NONSENSE = (ValueError, TypeError, LookupError, ArithmeticError, RecursionError, MemoryError)


def cause(error: BaseException) -> str:
    return error.message if isinstance(error, Error) else f"it is malformed: {error!r}"


@dataclass(frozen=True)
class Graph:
    """One graph or function body while it is walked: the variables of its names."""

    model: Model
    opsets: Mapping[str, int]
    values: ChainMap[str, Value] = field(default_factory=lambda: ChainMap({}))
    references: Mapping[str, AttributeProto] | None = None  # a function call's attributes
    depth: int = 0
    path: tuple[int | str, ...] = ()  # the numbers of the nodes, and the attributes, that lead here

    def run(self, node: Node, attribute: str, inputs: Sequence[Passed]) -> list[Passed]:
        """Build a subgraph of `node`, which sees this graph's names, in the current block."""
        proto: GraphProto = node[attribute]
        if len(proto.input) != len(inputs):
            raise ArgumentError(f"its graph takes {len(proto.input)} inputs, not {len(inputs)}")
        given = dict(zip((info.name for info in proto.input), inputs, strict=True))
        values, path = self.values.new_child({**given}), (*self.path, attribute)
        return replace(self, values=values, depth=self.depth + 1, path=path).walk(proto)

    def walk(self, proto: GraphProto) -> list[Passed]:
        if proto.sparse_initializer:
            raise FileError("sparse initializers are not supported")
        for tensor in proto.initializer:
            if self.references is None:
                self._define(tensor.name, self.model.initializer(tensor, self.path))
            else:
                self._define(tensor.name, self.stored(tensor.name, self.model.tensors.read(tensor)))
        self._add_all(proto.node)
        outputs = [self._read(info.name) for info in proto.output]
        if any(x is None for x in outputs):
            raise FileError("each output of a graph must have a name and a value")
        return self.checked([x for x in outputs if x is not None])

    def assume(self, valid: Variable, why: str) -> None:
        """Build what follows only for the runs in which `valid` holds, and refuse the others."""
        # If sizes decide it, that happens before the run, ahead of the conditions of later ops.
        known = self.model.constants.value(valid)
        refusal = Check(message=why, zero=0 if known is None else 1 - known.item())
        self.model.assumptions[current_block()].append(refusal(valid, valid))

    def checked(self, values: Sequence[Passed]) -> list[Passed]:
        """The values behind what this block assumes, on which even their shapes may rest."""
        block, tensors = current_block(), leaves(values)
        for position, x in enumerate(tensors if self.model.assumptions[block] else ()):
            needed = set(needed_ops(block.ops, [x]))
            for valid in self.model.assumptions[block]:
                if x.op and valid.op not in needed:
                    tensors[position] = x = check(x, valid, "the import assumed otherwise")
        return tree_like(values, tensors)

    def stored(self, name: str, array: Array) -> Variable:
        """A function's constants are never weights, and each call has its own."""
        if self.references is None:
            return self.model.stored(name, array, self.path)
        self.model.called_bytes += array.nbytes
        if self.model.called_bytes > _MAX_CALLED_BYTES:
            raise FileError(f"the constants of all calls take more than {_MAX_CALLED_BYTES} bytes")
        return ops.constant(array)

    def _add_all(self, nodes: Sequence[NodeProto]) -> None:
        self.model.nested_nodes += len(nodes) * (current_block() is not self.model.block)
        if self.depth > 2 * schemas.MAX_DEPTH or self.model.nested_nodes > _MAX_NESTED_NODES:
            raise FileError("its graphs and functions nest too deep")
        for number, node in in_order(nodes, self.values):
            place = {} if self.depth else {"location": Location(self.model.file, number)}
            here, built = replace(self, path=(*self.path, number)), current_block().ops
            start = len(built)
            try:
                with building_with(**place):
                    here._add(schemas.with_references(node, self.references or {}))
            except (Error, *NONSENSE) as error:
                raise FileError(f"{label_of(node, number)}: {cause(error)}") from error
            if scope := scope_of(node):  # Only afterwards, so that it is no part of any name.
                for op in built[start:]:
                    op.name_scope = scope
            self.model.attempt.nodes += 1

    def _add(self, node: NodeProto) -> None:
        inputs = [self._read(name) for name in node.input]
        try:
            results = self._converted(node, inputs)
        except (ShapeError, ArgumentError):
            # A branch or a body may never run, so only a run may refuse an empty tensor there.
            if current_block() is self.model.block or not any(map(_is_empty, inputs)):
                raise
            results = self._converted(node, [_blurred(x) if _is_empty(x) else x for x in inputs])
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
        return self.expand(schema, node, inputs)

    def expand(
        self, schema: OpSchema | None, node: NodeProto, inputs: Sequence[Value]
    ) -> list[Value]:
        """Build an op from the function that the standard gives it."""
        if schema is None or not schemas.has_function(schema):
            raise ArgumentError("the op is not supported")
        function = schemas.function_of(schema, node, inputs, self.opsets[schema.domain])
        return self._call(function, node, inputs)

    def _call(
        self, function: FunctionProto, node: NodeProto, inputs: Sequence[Value]
    ) -> list[Value]:
        if any(x is not None for x in inputs[len(function.input) :]):
            raise ArgumentError(f"its function takes only {len(function.input)} inputs")
        values = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        body = Graph(
            self.model,
            {**self.opsets, **schemas.opsets_of(function.opset_import)},
            self.values.new_child(values) if any(schemas.subgraphs(node)) else ChainMap(values),
            {x.name: x for x in (*function.attribute_proto, *node.attribute)},
            self.depth + 1,
            self.path,
        )
        body._add_all(function.node)
        return [body.values.get(name) for name in function.output]

    def _read(self, name: str) -> Value:
        if name and name not in self.values:
            raise FileError(f"{name!r} is read, but is no input and no node makes it")
        return self.values[name] if name else None

    def _define(self, name: str, x: Passed) -> None:
        if name in self.values.maps[0]:
            raise FileError(f"{name!r} is defined twice")
        if not isinstance(x, Variable):
            self.values[name] = x
            return
        if too_long := unwieldy(x.shape):
            shape = [run_time_size(ops.constant(s)) if s in too_long else s for s in x.shape]
            x = ops.reshape(x, shape)
        is_outermost = not self.depth and current_block() is self.model.block
        self.values[name] = self.model.with_name(x, name) if is_outermost else x


def _is_empty(value: Value) -> TypeGuard[Passed]:
    return value is not None and any(0 in x.shape for x in leaves(value))


def _blurred(value: Passed) -> Passed:
    """The value with a dim that the run binds in place of each size of 0."""
    zero, tensors = run_time_size(ops.constant(0)), leaves(value)
    for position, x in enumerate(tensors):
        for axis in (axis for axis, size in enumerate(x.shape) if size == 0):
            tensors[position] = resized(tensors[position], axis, zero)
    return tree_like(value, tensors)
