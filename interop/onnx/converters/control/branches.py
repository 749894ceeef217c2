"""If."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from ..... import ops
from .....framework import Variable
from .....framework.errors import ArgumentError, FileError
from .....framework.types.dims import Size
from .....ops.control.blocks import as_predicate
from .....ops.control.trees import tree_like
from ...importer.node import Node, converter, root_of, run_time_size
from ...importer.stacks import EmptySequence, Passed, resized
from .bodies import Body

_BRANCHES = {True: "then_branch", False: "else_branch"}


@converter("If")
def branch(node: Node, condition: Variable) -> Sequence[Passed]:
    holds = as_predicate(condition, "its condition")
    if (known := node.constant(holds)) is not None:
        return node.graph.run(node, _BRANCHES[bool(known)], [])
    bodies = _buildable_branches(node)
    if len(bodies) == 1:
        ((taken, body),) = bodies.items()
        why = f"the {_BRANCHES[not taken]} of an If reads from an empty sequence"
        return _assumed(node, holds, taken, body, why)
    one, other = bodies[True], bodies[False]
    if len(one.results) != len(other.results):
        raise ArgumentError(
            f"its branches give {len(one.results)} and {len(other.results)} results"
        )
    one.generalize(other.results, other.local)
    other.generalize(one.results, one.local)
    for x, y in zip(one.outputs, other.outputs, strict=False):
        if x.ndim != y.ndim:
            taken = _side_of_fork(node, holds, x.ndim < y.ndim)
            why = (
                f"an If gives {x.type} or {y.type}, as a squeeze of a dynamic axis does, but a "
                f"program's ranks are fixed. It was imported for {(x if taken else y).type}, and "
                "this run needs the other; export the model with a fixed size on that axis"
            )
            return _assumed(node, holds, taken, bodies[taken], why)
    return tree_like(one.results, _either(holds, one, other))


def _buildable_branches(node: Node) -> dict[bool, Body]:
    """Both, unless one reads from a sequence that is still empty, as on a loop's first trip."""
    bodies: dict[bool, Body] = {}
    for taken, name in _BRANCHES.items():
        try:
            bodies[taken] = Body.of(partial(node.graph.run, node, name, []))
        except FileError as error:
            if not isinstance(root_of(error), EmptySequence) or not (taken or bodies):
                raise
    return bodies


def _side_of_fork(node: Node, holds: Variable, lower: bool) -> bool:
    """The condition's value to build for, if `lower` is the one that gives the lower rank."""
    model = node.graph.model
    known = model.settings.value(holds)
    if known is not None and known.dtype != object:
        return bool(known)
    return lower != model.attempt.takes_higher(node.graph.path)


def _assumed(node: Node, holds: Variable, taken: bool, body: Body, why: str) -> list[Passed]:
    """The results of one branch, and a check that refuses a run which takes the other."""
    node.graph.assume(holds if taken else ops.logical_not(holds), why)
    return node.graph.checked(body.call(body.results))


def _either(holds: Variable, *bodies: Body) -> Sequence[Variable]:
    """A `cond`. A size that the branches do not share is found first, as a new dim."""
    sizes: dict[tuple[int, int], Size] = {}
    for position, pair in enumerate(zip(*(body.outputs for body in bodies), strict=True)):
        for axis, both in enumerate(zip(*(x.shape for x in pair), strict=True)):
            if any(map(Body.is_local, bodies, both)):
                builders = (partial(Body.call, *side) for side in zip(bodies, both, strict=True))
                sizes[position, axis] = run_time_size(ops.cond(holds, *builders))
            elif both[0] != both[1]:
                sizes[position, axis] = run_time_size(ops.where(holds, *both))

    def fitted(body: Body) -> list[Variable]:
        outputs = body.call(body.outputs)
        for (position, axis), size in sizes.items():
            outputs[position] = resized(outputs[position], axis, size)
        return outputs

    return ops.cond(holds, *(partial(fitted, body) for body in bodies))
