"""Makes a model fail where the program would refuse its sizes.

ONNX has no op that fails on purpose, but a Gather past the end must. So a condition is a Gather
from `[0]`, at 0 if it holds and at 1 if not. Each reads the result of the one before. The last
result picks element 0 of one tensor's new first axis, so that no runtime drops the chain as dead.
That copies the tensor, so the smallest is taken. A graph without conditions gets no node.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import lru_cache

from ....framework import Variable
from ....framework.types import dims
from ....framework.types.dims import Call, Dim, Shape, Size
from ....framework.types.dtypes import INT64
from ....framework.types.shapes import Requirement
from .graph import Graph, Value

_USUAL_SIZE = 64  # of a named dim, when tensors are compared


def require(graph: Graph, requirements: Iterable[Requirement]) -> None:
    """The highest bound on a dim goes first, since it settles the lower ones."""
    for requirement in sorted(requirements, key=lambda x: -(_lower_bound(x) or ("", 0))[1]):
        _require(graph, requirement)


def _require(graph: Graph, requirement: Requirement) -> None:
    left, right = requirement.left, requirement.right
    if bound := _lower_bound(requirement):
        name, least = bound
        if least <= graph.least_sizes.get(name, 0):
            return
        graph.least_sizes[name] = least
        left, right = least, dims.symbol(name)
    sides = graph.vector((left,)), graph.vector((right,))
    holds = graph.add("Equal" if requirement.relation == "==" else "LessOrEqual", *sides)
    graph.conditions.setdefault(holds, requirement.what)


@lru_cache(1024)
def _lower_bound(requirement: Requirement) -> tuple[str, int] | None:
    """A dim and its least size, if that is all that is required. So it is for a window to fit."""
    room = requirement.right - requirement.left
    if requirement.relation != "<=" or len(requirement.symbols) != 1 or not _never_falls(room):
        return None
    (name,) = requirement.symbols
    return name, bisect_left(range(2**62), 0, key=lambda n: dims.evaluate(room, {name: n}))


def _never_falls(size: Size) -> bool:
    """Whether it is a sum of named dims, and of quotients of such sums by numbers."""
    for monomial, coefficient in size.terms if isinstance(size, Dim) else ():
        match monomial:
            case ():
                continue
            case (str(),) if coefficient > 0:
                continue
            case (Call("floordiv", top, int(bottom)),) if coefficient > 0 and bottom > 0:
                if _never_falls(top):
                    continue
        return False
    return True


def require_declared_shape(graph: Graph, value: Value, x: Variable) -> None:
    """Runtimes check an input's fixed sizes, but not that a named dim has one size throughout."""
    for axis, size in enumerate(x.shape):
        if isinstance(size, Dim) and size.symbols <= graph.dims.keys():
            fed, declared = graph.axis_size(value, axis), graph.vector((size,))
            if fed is not declared:
                what = f"axis {axis} of the input {x} does not fit the other inputs"
                graph.conditions.setdefault(graph.add("Equal", fed, declared), what)


def require_true(graph: Graph, valid: Value, shape: Shape, what: str) -> None:
    """A check that one bool decides. It passes if what it checks, of that `shape`, is empty."""
    holds = graph.add("Reshape", valid, graph.vector((1,)))
    if not dims.is_at_most(1, count := dims.product(shape)):
        is_empty = graph.add("Equal", graph.vector((count,)), graph.vector((0,)))
        holds = graph.add("Or", holds, is_empty)
    graph.conditions.setdefault(holds, what)


def smallest(variables: Sequence[Variable]) -> int:
    """The position of the one that is cheapest to copy."""
    sizes = dict.fromkeys(dims.symbols_of(s for x in variables for s in x.shape), _USUAL_SIZE)
    return min(range(len(variables)), key=lambda at: variables[at].type.count_bytes(sizes))


def guarded(graph: Graph, value: Value, conditions: Sequence[Value]) -> Value:
    """`value`, unless one of the graph's `conditions` is false."""
    if not conditions:
        return value
    zero = first_axis = graph.vector((0,))
    for holds in conditions:
        zero = graph.add("Gather", zero, graph.add("Cast", graph.add("Not", holds), to=INT64))
        zero.name = graph.conditions[holds]  # A runtime's error names the node.
    stacked = graph.add("Unsqueeze", value, first_axis)
    return graph.add("Gather", stacked, graph.add("Squeeze", zero, first_axis))


def add_outputs(graph: Graph, results: Sequence[Value], variables: Sequence[Variable]) -> None:
    """Add a graph's outputs, of which one takes on the conditions that none needs yet."""
    results = list(results)
    if results and (own := graph.conditions.maps[0]):
        _, live = graph.needed_by(results)
        at = smallest(variables)
        results[at] = guarded(graph, results[at], [holds for holds in own if holds not in live])
    for value, x in zip(results, variables, strict=True):
        graph.add_output(value, x.name, x.type)
