"""An ONNX graph while it is built: equal nodes are merged, and dims become arithmetic on shapes."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import groupby
from typing import Any

import numpy as np

from ....framework.errors import ProgramError, ShapeError
from ....framework.types import dims
from ....framework.types.dims import Dim, Factor, Shape, Size
from ....framework.types.dtypes import INT64, Array
from ....framework.types.shapes import TensorType

DEEPEST = 30  # Protobuf reads 100 levels of messages, and a graph inside another takes three.
SMALL = 4096  # bytes. Constants up to this size are compared by value.


@dataclass(eq=False)
class Value:
    """A tensor. Only the inputs and outputs of a graph need a type."""

    name: str = ""  # a wish, until the model is written
    type: TensorType | None = None


@dataclass(frozen=True, eq=False)
class Node:
    kind: str
    inputs: tuple[Value | None, ...]
    outputs: tuple[Value, ...]
    attributes: Mapping[str, Any]


class Graph:
    """Nodes in an order in which they can run. It sees the values and dims of its `parent`."""

    def __init__(self, parent: Graph | None = None) -> None:
        self.inputs: list[Value] = []
        self.outputs: list[Value] = []
        self.nodes: list[Node] = []
        self.depth: int = parent.depth + 1 if parent else 0
        # For each named dim: a tensor and its axis that has the size, or a vector that holds it.
        self.dims: dict[str, tuple[Value, int | None]] = dict(parent.dims) if parent else {}
        # Vectors of one bool that must be true, and what is wrong if not. The first map is its own.
        self.conditions: ChainMap[Value, str] = (
            parent.conditions.new_child() if parent else ChainMap()
        )
        self.least_sizes: dict[str, int] = dict(parent.least_sizes) if parent else {}  # by those
        self._known: ChainMap[Hashable, Node] = parent._known.new_child() if parent else ChainMap()
        self._made: set[Value] = set()
        if self.depth > DEEPEST:
            raise ProgramError(f"ONNX cannot nest loops and branches more than {DEEPEST} deep")

    def add_input(self, name: str, type: TensorType) -> Value:
        self.inputs.append(Value(name, type))
        return self.inputs[-1]

    def add_output(self, value: Value, name: str, type: TensorType) -> None:
        """An output must be made in its own graph, and be no other output too."""
        if value.type is None and value in self._made:
            value.name, value.type = name, type
            self.outputs.append(value)
        else:
            self.outputs.append(Value(name, type))
            self.nodes.append(Node("Identity", (value,), (self.outputs[-1],), {}))

    def add_node(
        self, kind: str, inputs: Sequence[Value | None], count: int, attributes: Mapping[str, Any]
    ) -> tuple[Value, ...]:
        key = (kind, tuple(inputs), count, tuple((k, _key(v)) for k, v in attributes.items()))
        if key not in self._known:
            outputs = tuple(Value() for _ in range(count))
            self._known[key] = Node(kind, tuple(inputs), outputs, attributes)
            self.nodes.append(self._known[key])
            self._made.update(outputs)
        return self._known[key].outputs

    def add(self, kind: str, *inputs: Value | None, **attributes: Any) -> Value:
        return self.add_node(kind, inputs, 1, attributes)[0]

    def constant(self, value: Array | int | bool) -> Value:
        return self.add("Constant", value=np.asarray(value))

    def scalar(self, size: Size) -> Value:
        if isinstance(size, Dim):
            return self.add("Squeeze", self.vector((size,)), self.vector((0,)))
        return self.constant(size)

    def vector(self, sizes: Shape) -> Value:
        """The sizes as int64."""
        parts: list[Value] = []
        for are_dims, group in groupby(sizes, lambda size: isinstance(size, Dim)):
            if are_dims:
                parts += [self._polynomial(size) for size in group if isinstance(size, Dim)]
            else:
                parts.append(self.constant(np.array(list(group), INT64)))
        if len(parts) > 1:
            return self.add("Concat", *parts, axis=0)
        return parts[0] if parts else self.constant(np.zeros(0, INT64))

    def axis_size(self, value: Value, axis: int) -> Value:
        return self.add("Shape", value, start=axis, end=axis + 1)

    def _polynomial(self, size: Dim) -> Value:
        terms = []
        for monomial, coefficient in size.terms:
            factors = [self._factor(factor) for factor in monomial]
            if coefficient != 1 or not factors:
                factors.append(self.vector((coefficient,)))
            terms.append(reduce(partial(self.add, "Mul"), factors))
        return reduce(partial(self.add, "Add"), terms)

    def _factor(self, factor: Factor) -> Value:
        if not isinstance(factor, str):
            if factor.function == "floordiv":
                return self._quotient(factor.left, factor.right)
            sides = self.vector((factor.left,)), self.vector((factor.right,))
            return self.add(factor.function.title(), *sides)
        if factor not in self.dims:
            raise ShapeError(f"no input of the program has the dim {factor}, so it has no size")
        source, axis = self.dims[factor]
        return source if axis is None else self.axis_size(source, axis)

    def _quotient(self, left: Size, right: Size) -> Value:
        """ONNX's Div rounds towards 0 and refuses 0, where a dim's rounds down and gives 0."""
        top, bottom = self.vector((left,)), self.vector((right,))
        if not dims.is_at_most(1, right):
            zero = self.vector((0,))
            by_zero = self.add("Equal", bottom, zero)
            top = self.add("Where", by_zero, zero, top)
            bottom = self.add("Where", by_zero, self.vector((1,)), bottom)
        if not (dims.is_at_most(0, left) and dims.is_at_most(0, right)):
            top = self.add("Sub", top, self.add("Mod", top, bottom))
        return self.add("Div", top, bottom)

    def needed_by(self, values: Sequence[Value]) -> tuple[list[Node], set[Value | None]]:
        """The nodes that `values` need, and all the values that are read."""
        live: set[Value | None] = set(values)
        kept = []
        for node in reversed(self.nodes):
            if not live.isdisjoint(node.outputs):
                kept.append(node)
                live.update(node.inputs)
                for inner in node.attributes.values():
                    if isinstance(inner, Graph):
                        live.update(inner.drop_dead_nodes())
        return kept[::-1], live

    def drop_dead_nodes(self) -> set[Value | None]:
        """Keep what the outputs need, and give all the values that are read."""
        self.nodes, live = self.needed_by(self.outputs)
        return live


def _key(attribute: object) -> Hashable:
    if isinstance(attribute, np.ndarray) and attribute.nbytes <= SMALL:
        return attribute.dtype, attribute.shape, attribute.tobytes()
    return id(attribute) if isinstance(attribute, (np.ndarray, Graph)) else repr(attribute)
