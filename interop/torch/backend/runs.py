"""Replacing a run of neighbouring nodes of an FX graph by one call."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx


def read_by(nodes: Sequence[fx.Node]) -> list[fx.Node]:
    """The nodes before the run that it reads."""
    inside = set(nodes)
    return [*dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in inside)]


def read_after(nodes: Sequence[fx.Node]) -> list[fx.Node]:
    """The nodes of the run that are read after it."""
    inside = set(nodes)
    return [node for node in nodes if not inside.issuperset(node.users)]


def replace(
    nodes: Sequence[fx.Node],
    function: Callable[..., Sequence[Any]],
    inputs: Sequence[fx.Node],
    outputs: Sequence[fx.Node],
) -> dict[fx.Node, fx.Node]:
    """Put a call of `function` in the place of `nodes`, and tell what the `outputs` have become."""
    graph = nodes[0].graph

    def compiled(*values: Any) -> Sequence[Any]:  # A graph calls only plain functions.
        return function(*values)

    with graph.inserting_before(nodes[0]):
        call = graph.call_function(compiled, tuple(inputs))
        results = {
            x: graph.call_function(operator.getitem, (call, i)) for i, x in enumerate(outputs)
        }
    for old, new in results.items():
        old.replace_all_uses_with(new, propagate_meta=True)
    for node in reversed(nodes):
        graph.erase_node(node)
    return results
