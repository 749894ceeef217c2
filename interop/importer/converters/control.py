"""If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from onnx import GraphProto

from .... import ops
from ....framework import dims
from ....framework.block import Block
from ....framework.context import building_with
from ....framework.dims import Size
from ....framework.dtypes import INT64
from ....framework.errors import ArgumentError
from ....framework.shapes import TensorType
from ....framework.variable import Variable
from ....ops.branches import Cond
from ....ops.control import (
    PREDICATE,
    as_predicate,
    bound_in,
    drop_unused,
    set_outputs,
    share_captures,
    trace_nest,
)
from ....ops.loops import Scan, WhileLoop
from ....ops.trimming import trim
from ....ops.views import pad_axis, slice_axis
from ..folding import Folder
from ..node import Node, converter, run_time_size


def _finish(block: Block, outputs: Sequence[Variable]) -> None:
    set_outputs(block, outputs, [None] * len(outputs))
    drop_unused(block)


def _traced(build: Callable[..., Sequence[Variable]], types: Sequence[TensorType]) -> Block:
    block, outputs = trace_nest(build, [("carry", type) for type in types], "the body")
    _finish(block, outputs)
    return block


@converter("If")
def branch(node: Node, condition: Variable) -> Sequence[Variable]:
    holds, graphs = as_predicate(condition, "its condition"), ("then_branch", "else_branch")
    if (known := node.constant(holds)) is not None:
        return node.graph.run(node[graphs[not known]], [])
    (if_true, ones), (if_false, others) = (
        trace_nest(lambda name=name: node.graph.run(node[name], []), (), "a branch")
        for name in graphs
    )
    if any(one.ndim != other.ndim for one, other in zip(ones, others, strict=False)):
        return node.graph.run(node[graphs[not node.value(holds)]], [])  # No program has both ranks.
    # Where the branches give different sizes, both fill the larger one, and the rest is cut off.
    cuts: list[tuple[int, int, Size]] = []
    local = bound_in(if_true) | bound_in(if_false)
    for i, (one, other) in enumerate(zip(ones, others, strict=False)):
        for axis, sizes in enumerate(zip(one.shape, other.shape, strict=False)):
            if sizes[0] != sizes[1] and local.isdisjoint(dims.symbols_of(sizes)):
                cuts.append((i, axis, run_time_size(ops.where(holds, *sizes))))
                for block, results in ((if_true, ones), (if_false, others)):
                    with building_with(block=block):
                        results[i] = pad_axis(results[i], axis, 0, dims.maximum(*sizes))
    _finish(if_true, ones)
    _finish(if_false, others)
    captured = share_captures(if_true, if_false)
    outputs = list(Cond(if_true=if_true, if_false=if_false)(holds, *captured))
    for i, axis, size in cuts:
        outputs[i] = slice_axis(outputs[i], axis, 0, size)
    return outputs


@converter("Loop")
def loop(
    node: Node, most: Variable | None, condition: Variable | None, *first: Variable
) -> Sequence[Variable]:
    """The trip's number and the condition are two more carries."""
    body: GraphProto = node["body"]
    holds = as_predicate(True if condition is None else condition, "its condition")
    limit = None if most is None else ops.reshape(most, ())
    carries = [ops.zeros((), INT64), holds, *first]
    count, types = len(carries), [x.type for x in carries]

    def trip(*values: Variable) -> list[Variable]:
        ranks = [len(info.type.tensor_type.shape.dim) for info in body.input[:2]]
        scalars = [ops.reshape(x, (1,) * rank) for x, rank in zip(values, ranks, strict=False)]
        goes_on, *results = node.graph.run(body, [*scalars, *values[2:]])
        return [values[0] + 1, as_predicate(goes_on, "its condition"), *results]

    step = _traced(trip, types)
    if len(step.outputs) < count:
        raise ArgumentError(f"its body gives fewer than its {len(first)} loop variables")
    again = Folder({step.inputs[1]: np.array(True)}).value(step.outputs[1])
    length = None
    if limit is not None and again is not None and again.tolist() is True:
        counted = ops.where(holds, ops.maximum(limit, 0), 0)
        if len(step.outputs) > count or node.graph.model.constants.value(counted) is not None:
            (length,) = node.sizes(counted)
    if length is None:
        *last, trips = _while(step, carries, limit)
        if len(step.outputs) == count:
            return last[2:]
        length = run_time_size(trips)  # Once the trips are counted, a scan can stack their values.
    return Scan(step=step, carries=count, length=length)(*carries, *step.captures)[2:]


def _while(step: Block, carries: list[Variable], limit: Variable | None) -> Sequence[Variable]:
    def goes_on(number: Variable, holds: Variable, *_: Variable) -> list[Variable]:
        return [holds if limit is None else holds & (number < limit)]

    condition = _traced(goes_on, [carries[0].type, PREDICATE, *(x.type for x in carries[2:])])
    captured = share_captures(step, condition)
    op = WhileLoop(condition=condition, step=trim(step, range(len(carries))), carries=len(carries))
    return op(*carries, *captured)


@converter("Scan", since=9)
def scan(node: Node, *inputs: Variable) -> Sequence[Variable]:
    count = len(inputs) - node["num_scan_inputs"]
    if not 0 <= count < len(inputs):
        raise ArgumentError(f"it cannot scan {node['num_scan_inputs']} of {len(inputs)} inputs")

    def layouts(side: str, values: Sequence[Variable]) -> list[tuple[Variable, int, int]]:
        lists = [node.get(f"scan_{side}_{x}") or [0] * len(values) for x in ("axes", "directions")]
        if any(len(given) != len(values) for given in lists):
            raise ArgumentError(f"it needs an axis and a direction for each scanned {side}")
        return list(zip(values, *lists, strict=True))

    xs = [
        ops.movedim(ops.flip(x, axis) if backward else x, axis, 0)
        for x, axis, backward in layouts("input", inputs[count:])
    ]
    types = [*(x.type for x in inputs[:count]), *(TensorType(x.shape[1:], x.dtype) for x in xs)]
    step = _traced(lambda *values: node.graph.run(node["body"], values), types)
    op = Scan(step=step, carries=count, sequences=len(xs), length=xs[0].shape[0])
    outputs = op(*inputs[:count], *xs, *step.captures)
    ys = [
        ops.movedim(ops.flip(y, 0) if backward else y, 0, axis)
        for y, axis, backward in layouts("output", outputs[count:])
    ]
    return [*outputs[:count], *ys]
