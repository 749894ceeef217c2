"""Cuts a graph of ATen ops into segments that run on our kernels, and ops that run in PyTorch."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence, Set

import torch
from torch import fx
from torch._ops import OpOverload
from torch._subclasses import FakeTensorMode

from ..tensors import share_memory
from ..walk import Refusal
from .runs import read_after, read_by, replace
from .segment import Segment


def compile_segments(module: fx.GraphModule, mode: FakeTensorMode) -> list[Refusal]:
    """Put compiled calls into the module, and list the ops that we could not convert."""
    graph, refusals = module.graph, []
    calls = [node for node in graph.nodes if node.op == "call_function"]
    for node in graph.find_nodes(op="get_attr") if calls else ():
        calls[0].prepend(node)
    for node in calls:
        _read_the_written_tensor(node)
    left = set(filter(_changes_a_shape, calls))
    while True:  # Only building a segment shows which of its ops we cannot convert.
        runs = list(_runs(calls, left))
        segments = [_segment(nodes, mode) for nodes in runs]
        if not any(segment.left for segment in segments):
            break
        left.update(node for segment in segments for node in segment.left)
        refusals += [refusal for segment in segments for refusal in segment.refusals]
    for nodes, segment in zip(runs[::-1], segments[::-1], strict=True):
        _install(nodes, segment)
    module.recompile()
    return refusals


def _changes_a_shape(node: fx.Node) -> bool:
    """As `unsqueeze_` does, of a tensor that others may hold."""
    return isinstance(node.target, OpOverload) and torch.Tag.inplace_view in node.target.tags


def _read_the_written_tensor(node: fx.Node) -> None:
    """`add_` gives the tensor that it wrote. Let what follows read that under its first name."""
    if not isinstance(op := node.target, OpOverload) or _changes_a_shape(node):
        return
    if len(returns := op._schema.returns) == 1 and returns[0].is_write:
        for source in node.all_input_nodes:
            if share_memory(source.meta.get("val"), node.meta.get("val")):
                node.replace_all_uses_with(node.kwargs.get("out", node.args[0]))  # pyright: ignore[reportArgumentType]
                return


def _runs(calls: Sequence[fx.Node], left: set[fx.Node]) -> Iterator[list[fx.Node]]:
    """The nodes of each segment.

    To autograd a segment is one op, so it ends before one of the caller's results is used again:
    the caller may ask for a gradient with respect to that result.
    """
    nodes: list[fx.Node] = []
    results: set[fx.Node] = set()
    for node in calls:
        if node.target is operator.getitem and node.args[0] in left:
            left.add(node)
        if nodes and (node in left or not results.isdisjoint(node.all_input_nodes)):
            yield nodes
            nodes, results = [], set()
        if node not in left:
            nodes.append(node)
            if _requires_grad(node) and any(user.op == "output" for user in node.users):
                results.add(node)
    if nodes:
        yield nodes


def _requires_grad(node: fx.Node) -> bool:
    return "tensor_meta" in node.meta and getattr(node.meta["tensor_meta"], "requires_grad", False)


def _is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return _is_view(node.all_input_nodes[0])
    made = node.meta.get("val")
    first = made[0] if isinstance(made, (tuple, list)) and made else made
    return any(share_memory(first, x.meta.get("val")) for x in node.all_input_nodes[:1])


def _views_read_after(nodes: Sequence[fx.Node]) -> Set[fx.Node]:
    """These are taken again in PyTorch. That costs nothing, and they then share memory as due."""
    inside, views = set(nodes), set()
    for node in reversed(nodes):
        if any(user in views or user not in inside for user in node.users) and _is_view(node):
            views.add(node)
    return views


def _segment(nodes: Sequence[fx.Node], mode: FakeTensorMode) -> Segment:
    views = _views_read_after(nodes)
    computed = [node for node in nodes if node not in views]
    after = {*read_after(nodes), *(x for view in views for x in view.all_input_nodes)}
    return Segment(nodes, read_by(nodes), [x for x in computed if x in after], mode)


def _install(nodes: Sequence[fx.Node], segment: Segment) -> None:
    views, graph = _views_read_after(nodes), nodes[0].graph
    if len(views) == len(nodes):
        return
    copies: dict[fx.Node, fx.Node] = {}
    with graph.inserting_before(nodes[-1].next):
        for view in (node for node in nodes if node in views):
            copies[view] = graph.node_copy(view, lambda x: copies.get(x, x))
    inside = set(nodes)
    for view, copy in copies.items():
        view.replace_all_uses_with(copy, lambda user: user not in inside)
    replace(nodes, segment, segment.inputs, segment.outputs)
