"""What ONNX says of its ops: which the importer can take, their signatures, and their functions."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import onnx
from onnx import AttributeProto, FunctionProto, NodeProto, helper
from onnx.defs import OpSchema

from ....framework import Variable
from ....framework.errors import ArgumentError, DTypeError, FileError
from ....framework.types.dims import Dim
from .contributed import SCHEMAS
from .node import Value, attributes_of, find_converter, qualified

NEWEST_OPSET, NEWEST_IR = 29, 14
MAX_DEPTH = 24  # of subgraphs and function calls
MAX_EXPANSION = 50_000  # nodes that function calls may add to a model
_NCHWC = (
    ". onnxruntime laid those of com.microsoft.nchwc out for one processor. Import the original "
    "model, or optimize it with ORT_ENABLE_EXTENDED in place of ORT_ENABLE_ALL"
)

FunctionKey: TypeAlias = tuple[str, str, str]


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    opsets = {domain_of(entry.domain): entry.version for entry in imports}
    newest = min(NEWEST_OPSET, onnx.defs.onnx_opset_version())
    if not 0 < opsets.get("", 1) <= newest:
        raise FileError(f"it has opset {opsets['']}, and the newest that can be read is {newest}")
    return opsets


def function_key(node: NodeProto) -> FunctionKey:
    return domain_of(node.domain), node.op_type, node.overload


@functools.lru_cache(maxsize=1024)
def schema_of(domain: str, op_type: str, opset: int) -> OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, opset, domain)
    except (onnx.defs.SchemaError, TypeError):
        return SCHEMAS.get(qualified(domain, op_type))


def subgraphs(node: NodeProto) -> Iterator[onnx.GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.HasField("g"))


class Survey:
    """Finds, before anything is built, every op that cannot be, and calls that never end."""

    def __init__(self, functions: Mapping[FunctionKey, FunctionProto]) -> None:
        self.functions = functions
        self.missing: Counter[str] = Counter()
        self._sizes: dict[FunctionKey, int] = {}
        self._written = 0

    def check(self, graph: onnx.GraphProto, opsets: Mapping[str, int]) -> None:
        size = self._size(graph.node, opsets, 0)
        if self.missing:
            found = sorted(self.missing.items())
            names = (name + f" ({count} nodes)" * (count > 1) for name, count in found)
            remedy = _NCHWC * any(name.startswith("com.microsoft.nchwc.") for name in self.missing)
            raise FileError(f"it has ops that are not supported: {', '.join(names)}{remedy}")
        if size > self._written + MAX_EXPANSION:
            raise FileError(f"its functions expand to {size} nodes, which is too many")

    def _size(self, nodes: Sequence[NodeProto], opsets: Mapping[str, int], depth: int) -> int:
        """How many nodes there are once functions are expanded."""
        if depth > MAX_DEPTH:
            raise FileError(f"a function calls itself, or graphs nest more than {MAX_DEPTH} deep")
        total = len(nodes)
        self._written += total
        for node in nodes:
            total += sum(self._size(graph.node, opsets, depth + 1) for graph in subgraphs(node))
            domain, op_type, _ = key = function_key(node)
            if function := self.functions.get(key):
                if key not in self._sizes:
                    inner = {**opsets, **opsets_of(function.opset_import)}
                    self._sizes[key] = self._size(function.node, inner, depth + 1)
                total += self._sizes[key]
            elif name := _unsupported(domain, op_type, opsets.get(domain, 0)):
                self.missing[name] += 1
        return total


def _unsupported(domain: str, op_type: str, opset: int) -> str | None:
    """The name under which to list an op that has no converter and no function to expand."""
    schema = schema_of(domain, op_type, opset)
    if schema and (find_converter(domain, op_type, opset) or has_function(schema)):
        return None
    if not domain and (schema is None or find_converter(domain, op_type, NEWEST_OPSET)):
        return f"{op_type} of opset {opset}"
    return qualified(domain, op_type)


def has_function(schema: Any) -> bool:
    return schema.has_function or schema.has_context_dependent_function


def function_of(schema: Any, node: NodeProto, inputs: Sequence[Value], opset: int) -> FunctionProto:
    """The body that ONNX gives an op, for these attributes and inputs."""
    dependent = schema.context_dependent_function_opset_versions
    versions = [*schema.function_opset_versions, *dependent]
    version = max((v for v in versions if v <= opset), default=min(versions))
    if version in dependent:
        types = [_type_proto(x).SerializeToString() for x in inputs[: len(node.input)]]
        build = schema.get_context_dependent_function_with_opset_version
        try:
            content = build(version, node.SerializeToString(), types)
        except (onnx.shape_inference.InferenceError, RuntimeError) as error:
            raise ArgumentError(f"ONNX refuses its attributes: {error}") from None
    else:
        content = schema.get_function_with_opset_version(version)
    function = FunctionProto.FromString(content)
    if not function.node:
        raise ArgumentError("ONNX does not define it for these attributes and inputs")
    defaults = (attribute.default_value for attribute in schema.attributes.values())
    function.attribute_proto.extend(value for value in defaults if value.type)
    return function


def _type_proto(x: Value) -> onnx.TypeProto:
    if not isinstance(x, Variable):
        return onnx.TypeProto() if x is None else helper.make_sequence_type_proto(onnx.TypeProto())
    shape = [str(size) if isinstance(size, Dim) else size for size in x.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), shape)


def with_references(node: NodeProto, attributes: Mapping[str, AttributeProto]) -> NodeProto:
    """A node of a function's body, with the attributes that it takes from the call."""
    if not any(attribute.ref_attr_name for attribute in node.attribute):
        return node
    bound = NodeProto()
    bound.CopyFrom(node)
    del bound.attribute[:]
    for attribute in node.attribute:
        source = attributes.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute
        if source is not None and source is not attribute and source.HasField("g"):
            raise ArgumentError("a function cannot take a graph as an attribute")
        if source is not None:
            bound.attribute.append(source)
            bound.attribute[-1].name = attribute.name
    return bound


def checked_inputs(schema: Any, node: NodeProto, inputs: Sequence[Value]) -> list[Value]:
    """One input or None for each of the schema's, once the node is known to fit it."""
    for attribute in attributes_of(node):
        declared = schema.attributes.get(attribute.name)
        if declared is None or attribute.type != int(declared.type):
            raise ArgumentError(f"the op has no attribute {attribute.name!r} of that type")
    if not schema.min_input <= len(inputs) <= schema.max_input:
        raise ArgumentError(f"the op does not take {len(inputs)} inputs")
    if not schema.min_output <= len(node.output) <= schema.max_output:
        raise ArgumentError(f"the op does not give {len(node.output)} outputs")
    formal, option, first = schema.inputs, OpSchema.FormalParameterOption, {}
    fixed = sum(parameter.option != option.Variadic for parameter in formal)
    padded = [*inputs, *[None] * (fixed - len(inputs))]
    for position, x in enumerate(padded):
        parameter = formal[min(position, len(formal) - 1)]
        if x is None and parameter.option != option.Optional:
            raise ArgumentError(f"it lacks its input {parameter.name}")
        is_tensor = isinstance(x, Variable)
        if x is not None and all(name.startswith("seq(") == is_tensor for name in parameter.types):
            kind = "a sequence" if is_tensor else "a tensor; sequences cannot pass through it"
            raise DTypeError(f"its input {parameter.name} must be {kind}")
        if isinstance(x, Variable) and parameter.is_homogeneous and "(" not in parameter.type_str:
            other = first.setdefault(parameter.type_str, x)
            if other.dtype != x.dtype:
                raise DTypeError(f"it needs one type for {other} and {x}")
    return padded
