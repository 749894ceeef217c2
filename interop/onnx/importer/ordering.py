"""Where nodes stand: in which layer, and in an order that can run, which not every tool writes."""

from __future__ import annotations

import graphlib
import re
from collections.abc import Container, Sequence

from onnx import NodeProto

from ....framework.errors import FileError
from .schemas import subgraphs

_MOST_LISTED = 8


def label_of(node: NodeProto, number: int) -> str:
    return f"node {repr(node.name) if node.name else number} ({node.op_type})"


def in_order(nodes: Sequence[NodeProto], known: Container[str]) -> list[tuple[int, NodeProto]]:
    """Each node with its number in the file, after those that make what it reads.

    `known` has the names that exist already. An order that works is kept.
    """
    numbered = dict(enumerate(nodes, 1))
    makers = {
        name: number
        for number, node in reversed(numbered.items())
        for name in node.output
        if name and name not in known
    }
    sources = {
        number: sorted(makers[name] for name in reads(node) if name in makers)
        for number, node in numbered.items()
    }
    if all(source < number for number, found in sources.items() for source in found):
        return list(numbered.items())
    try:
        return [(n, numbered[n]) for n in graphlib.TopologicalSorter(sources).static_order()]
    except graphlib.CycleError as error:
        cycle = [label_of(numbered[number], number) for number in error.args[1]]
        listed = " feeds ".join(cycle[:_MOST_LISTED]) + " feeds ..." * (len(cycle) > _MOST_LISTED)
        raise FileError(f"its nodes form a cycle: {listed}") from None


def reads(node: NodeProto) -> set[str]:
    """The node's inputs, and the names that its subgraphs take from outside."""
    names = set(node.input)
    for graph in subgraphs(node):
        own = {x.name for x in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        names |= {x.name for x in graph.output}.union(*map(reads, graph.node)) - own
    return names


def scope_of(node: NodeProto) -> str:
    """The path of the layer that made a node, such as `layer1.0.conv1.`, if its exporter tells."""
    for entry in node.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes":  # a list, which ends with the node itself
            return "".join(f"{x}." for x in re.findall("'([^']*)'", entry.value)[-2:-1] if x)
    path = ""
    for part in filter(None, node.name.partition(";")[0].split("/")[:-1]):
        # In `/layer1/layer1.0/conv1/Conv`, an item of a list repeats the name of the list.
        head, _, tail = part.rpartition(".")
        path += f"{tail if head and f'.{path}'.endswith(f'.{head}.') else part}."
    return path
