"""The registry of converters, and what a converter sees of its ONNX node."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import onnx
from onnx import AttributeProto, helper

from .... import ops
from ....framework import Variable
from ....framework.errors import ArgumentError, DTypeError, Error
from ....framework.types import dims
from ....framework.types.dims import Dim, Shape, Size
from ....framework.types.dtypes import INT64, Array, DType, is_integer, widened
from ....framework.types.limits import MOST_AXES
from ....ops.tensor.checks import bind_dim
from .known_values import unwieldy
from .reading import dtype_of
from .stacks import Passed

if TYPE_CHECKING:
    from .graph import Graph

Value: TypeAlias = "Passed | None"
Converter: TypeAlias = Callable[..., "Variable | Sequence[Value]"]
C = TypeVar("C", bound=Converter)

CONVERTERS: dict[str, dict[int, Converter]] = {}
MAX_SIZES = 4096  # in one list, such as that of a Split


class ValueNeeded(Error):
    """An input that only a run knows, where a converter needs its value to build anything."""


def root_of(error: BaseException) -> BaseException:
    """What a converter raised, before each enclosing node and the file added their names."""
    return root_of(error.__cause__) if error.__cause__ else error


def converter(*op_types: str, since: int = 1) -> Callable[[C], C]:
    """Decorator: register `convert(node, *inputs)` for these ops, from the opset `since` on.

    It gets a variable for each input of the op's schema, or None for one that is left out. It gives
    one for each output; those that the node does not want may be None or missing. It refuses by
    raising an `Error`, to which the file and the node are added.
    """

    def add(function: C) -> C:
        for op_type in op_types:
            CONVERTERS.setdefault(op_type, {})[since] = function
        return function

    return add


def qualified(domain: str, op_type: str) -> str:
    return f"{domain}.{op_type}" if domain else op_type


def find_converter(domain: str, op_type: str, opset: int) -> Converter | None:
    versions = CONVERTERS.get(qualified(domain, op_type), {})
    return versions.get(max((since for since in versions if since <= opset), default=0))


def attributes_of(node: onnx.NodeProto) -> list[AttributeProto]:
    """Without those that start with `__`, which ONNX leaves to tools for their notes."""
    return [attribute for attribute in node.attribute if not attribute.name.startswith("__")]


class Node:
    """One node, whose attributes and types fit its schema."""

    def __init__(self, graph: Graph, proto: onnx.NodeProto, schema: onnx.defs.OpSchema) -> None:
        self.graph = graph
        self.proto = proto
        self.schema = schema
        self.op_type: str = proto.op_type
        self.opset: int = graph.opsets.get(schema.domain, 0)
        self._attributes = {attribute.name: attribute for attribute in attributes_of(proto)}

    def wants(self, output: int) -> bool:
        return output < len(self.proto.output) and bool(self.proto.output[output])

    def get(self, name: str, default: Any = None) -> Any:
        """An attribute, or else its default in this opset's schema, or else `default`.

        Strings come as `str`, tensors as arrays, and graphs as they are, for `graph.run`.
        """
        attribute = self._attributes.get(name)
        if attribute is None and name in self.schema.attributes:
            attribute = self.schema.attributes[name].default_value
        if attribute is None or attribute.type == AttributeProto.UNDEFINED:
            return default
        value: Any = helper.get_attribute_value(attribute)
        if attribute.type == AttributeProto.TENSOR:
            return self.graph.model.tensors.read(value)
        if attribute.type == AttributeProto.STRINGS:
            return [text.decode(errors="replace") for text in value]
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def __getitem__(self, name: str) -> Any:
        if (value := self.get(name)) is None:
            raise ArgumentError(f"it needs the attribute {name}")
        return value

    def choice(self, name: str, *allowed: Any) -> Any:
        """An attribute that must be one of `allowed`, by default the first."""
        if (value := self.get(name, allowed[0])) not in allowed:
            raise ArgumentError(f"its {name} is {value!r}, not one of {list(allowed)}")
        return value

    def dtype(self, name: str, default: DType | None = None) -> DType:
        """The dtype that an attribute names. Without a `default` it must be given."""
        return dtype_of(self[name]) if default is None or self.get(name) else default

    # The values of inputs

    def constant(self, x: Variable | None) -> Array | None:
        """The value of `x` if no run and no training can change it, for a better conversion."""
        known = None if x is None else self.graph.model.constants.value(x)
        return None if known is None or known.dtype == object else known

    def value(self, x: Variable) -> Array:
        """The value of an input without which the op cannot be built, or else `ValueNeeded`."""
        known = self._known(x)
        if known is None or known.dtype == object:
            raise ValueNeeded(f"it needs the value of {x} to be built, but only a run has that")
        return widened(known)

    def ints(self, x: Variable | None, attribute: str = "") -> list[int] | None:
        """The `value` of an input or, where that is left out, the attribute of earlier opsets."""
        return self.get(attribute) if x is None else self.value(_integers(x)).ravel().tolist()

    def sizes(self, x: Variable, signed: bool = False) -> Shape:
        """The elements of `x` as numbers and dims. One that depends on data is a new dim."""
        known = self.known_sizes(x)
        return tuple(
            run_time_size(ops.flatten(x)[position], signed) if size is None else size
            for position, size in enumerate(known)
        )

    def known_sizes(self, x: Variable) -> list[Size | None]:
        """The elements of `x` as numbers and dims, with None for those that depend on data."""
        count = dims.product(_integers(x).shape)
        if isinstance(count, Dim) or count > MAX_SIZES:
            raise ValueNeeded(f"it needs a short list of a fixed length, not {x}")
        known = self._known(x)
        sizes: list[Any] = [None] * count if known is None else known.ravel().tolist()
        too_long = unwieldy(sizes)
        sizes = [None if size in too_long else size for size in sizes]
        if sizes.count(None) > 2 * MOST_AXES:
            raise ValueNeeded(f"it needs the value of {x} to be built, but only a run has that")
        return sizes

    def _known(self, x: Variable) -> Array | None:
        known = self.graph.model.constants.value(x)
        if known is None or any(size is None for size in known.flat if known.dtype == object):
            return self.graph.model.settings.value(x)
        return known

    # ONNX broadcasts any size that turns out to be 1, but an op only a literal 1.

    def broadcast(self, *operands: Variable, keep: int = 0) -> list[Variable]:
        """The operands, expanded where a dim may stretch. Their last `keep` axes are left alone."""
        shapes = [x.shape[: max(x.ndim - keep, 0)] for x in operands]
        joint, results = self.joint_shape(*shapes), []
        for x, shape in zip(operands, shapes, strict=True):
            pairs = zip(shape, joint[len(joint) - len(shape) :], strict=True)
            wanted = [to if _stretches(size, to) else size for size, to in pairs]
            results.append(ops.expand(x, (*wanted, *x.shape[len(shape) :])))
        return results

    def joint_shape(self, *shapes: Shape) -> Shape:
        """What the shapes broadcast to, if they do."""
        columns = itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
        return tuple(functools.reduce(self._joint_size, sizes) for sizes in columns)[::-1]

    def _joint_size(self, first: Size, second: Size) -> Size:
        if first == 1 or (second != 1 and isinstance(second, int)):
            return second
        if second in (1, first) or isinstance(first, int):
            return first
        rising, falling = _stretches(first, second), _stretches(second, first)
        if not (rising and falling):
            plainer = second if len(str(second)) < len(str(first)) else first
            return second if rising else first if falling else plainer
        # Remembering the parts keeps the expression from growing with each layer.
        parts = self.graph.model.joint_sizes
        sizes = parts.get(first, {first}) | parts.get(second, {second})
        joint = functools.reduce(dims.maximum, sorted(sizes, key=str))
        parts[joint] = sizes
        return joint


@functools.lru_cache(maxsize=1024)
def _stretches(size: Size, other: Size) -> bool:
    """Whether the dim `size` may be 1 where `other` is more. A false no only refuses such a run."""
    if isinstance(size, int) or size == other or dims.is_at_most(2, size):
        return False
    if size.symbols != dims.symbols_of([other]) or len(size.symbols) > 1:
        return other != 1
    samples = (dict.fromkeys(size.symbols, n) for n in range(1, 65))
    return any(dims.evaluate(size, at) == 1 < dims.evaluate(other, at) for at in samples)


def _integers(x: Variable) -> Variable:
    if not is_integer(x.dtype):
        raise DTypeError(f"it needs integers, not {x}")
    return x


def run_time_size(x: Variable, signed: bool = False) -> Size:
    """A dim that the run binds to the one element of `x`. Unless `signed`, a negative one fails."""
    x = ops.reshape(ops.cast(x, INT64), ())
    if not signed:
        return bind_dim(x, "computed")
    x = ops.clip(x, -(2**31), 2**31)  # "To the end" is written as the largest int64.
    return bind_dim(ops.maximum(x, 0), "computed") - bind_dim(ops.maximum(-x, 0), "computed")
