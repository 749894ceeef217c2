"""The Scan of opset 8, which runs its body for each sequence of a batch."""

from __future__ import annotations

from collections.abc import Sequence

from ..... import ops
from .....framework.errors import ArgumentError
from .....framework.variable import Variable
from .....ops.tensor.checks import check
from .....ops.tensor.creation import iota
from ...importer.node import Node, converter
from ...importer.stacks import only_tensors

Values = tuple[Variable, ...]


@converter("Scan")
def batched_scan(node: Node, lengths: Variable | None, *inputs: Variable) -> Sequence[Variable]:
    """Past its length a sequence keeps its state, and its outputs are zeros."""
    scanned = node["num_scan_inputs"]
    backward = node.get("directions") or [0] * scanned
    if not 0 < scanned == len(backward) <= len(inputs):
        raise ArgumentError(f"it cannot scan {scanned} of {len(inputs)} inputs in {backward}")
    count, (batch, steps) = len(inputs) - scanned, inputs[-1].shape[:2]
    lengths = ops.full([batch], steps, "int64") if lengths is None else lengths
    what = "a sequence's length is {value}, but there are {0} steps"
    lengths = check(lengths, (lengths >= 0) & (lengths <= steps), what, steps)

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

    return ops.scan(sequence, (), (lengths, *inputs))[1]
