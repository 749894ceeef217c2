"""Scan, and its form of opset 8, which runs the body for each sequence of a batch."""

from __future__ import annotations

from collections.abc import Sequence

from ..... import ops
from .....framework import Variable
from .....framework.errors import ArgumentError
from .....framework.types import dims
from .....framework.types.shapes import TensorType
from .....ops.control.loops import Scan
from .....ops.tensor.creation import iota
from ...importer.node import Node, converter
from ...importer.stacks import only_tensors
from ..neural.recurrent import checked_lengths
from .trips import guarded, traced

Values = tuple[Variable, ...]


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
    step = traced(lambda *values: only_tensors(node.graph.run(node, "body", values)), types)
    op = Scan(step=step, carries=count, sequences=len(xs), length=xs[0].shape[0])
    starts = None if dims.is_at_most(1, op.length) else ops.constant(op.length) > 0
    outputs = guarded(op, [*inputs[:count], *xs, *step.captures], starts)
    ys = [
        ops.movedim(ops.flip(y, 0) if backward else y, 0, axis)
        for y, axis, backward in layouts("output", outputs[count:])
    ]
    return [*outputs[:count], *ys]


@converter("Scan")
def batched_scan(node: Node, lengths: Variable | None, *inputs: Variable) -> Sequence[Variable]:
    """Past its length a sequence keeps its state, and its outputs are zeros."""
    scanned = node["num_scan_inputs"]
    backward = node.get("directions") or [0] * scanned
    if not 0 < scanned == len(backward) <= len(inputs):
        raise ArgumentError(f"it cannot scan {scanned} of {len(inputs)} inputs in {backward}")
    count, (batch, steps) = len(inputs) - scanned, inputs[-1].shape[:2]
    lengths = ops.full([batch], steps, "int64") if lengths is None else lengths

    def step(state: Values, item: tuple[Variable, Values]) -> tuple[Values, Values]:
        active, xs = item
        results = only_tensors(node.graph.run(node, "body", [*state, *xs]))
        pairs = zip(results[:count], state, strict=True)
        ys = tuple(ops.where(active, y, False) for y in results[count:])
        return tuple(ops.where(active, new, old) for new, old in pairs), ys

    def sequence(_: Values, row: Values) -> tuple[Values, Values]:
        length, *values = row
        mirrored = ops.maximum(length - 1 - iota(steps), 0)
        pairs = zip(values[count:], backward, strict=True)
        xs = tuple(x[mirrored] if reverse else x for x, reverse in pairs)
        last, ys = ops.scan(step, tuple(values[:count]), (iota(steps) < length, xs))
        return (), (*last, *ys)

    return ops.scan(sequence, (), (checked_lengths(lengths, steps), *inputs))[1]
