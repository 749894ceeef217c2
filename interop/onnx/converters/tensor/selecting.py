"""Picking and ordering elements by their values."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..... import ops
from .....framework import Variable
from .....framework.errors import ShapeError
from .....framework.types.dtypes import INT64
from .....ops.reduce.counting import Unique
from .....ops.tensor.creation import iota
from .....ops.tensor.indexing import Nonzero
from .....ops.tensor.ranges import positions
from ...importer.node import Node, converter


@converter("TopK")
def top_k(node: Node, x: Variable, k: Variable | None = None) -> Sequence[Variable]:
    (count,) = [node["k"]] if k is None else node.sizes(ops.reshape(k, ()))
    return ops.topk(x, count, node["axis"], bool(node.get("largest", 1)))


@converter("NonZero")
def nonzero(node: Node, x: Variable) -> Variable:
    return Nonzero()(x).T


@converter("Compress")
def compress(node: Node, x: Variable, condition: Variable) -> Variable:
    if condition.ndim != 1:
        raise ShapeError(f"its condition must be a vector, not {condition}")
    axis, places = node.get("axis"), ops.flatten(Nonzero()(condition))
    return ops.index_select(ops.flatten(x) if axis is None else x, axis or 0, places)


@converter("ReverseSequence")
def reverse_sequence(node: Node, x: Variable, lengths: Variable) -> Variable:
    time, batch = node.choice("time_axis", 0, 1), node.choice("batch_axis", 1, 0)
    if x.ndim < 2 or time == batch:
        raise ShapeError(f"it needs one axis of {x} for time and another for the batch")
    ends = ops.reshape(lengths, (x.shape[batch],) + (1,) * (x.ndim - 1 - batch))
    steps = positions(x, time)
    sources = ops.where(steps < ends, ends - 1 - steps, steps)
    return ops.gather(x, time, ops.expand(sources, x.shape))


@converter("Unique")
def unique(node: Node, x: Variable) -> Sequence[Variable]:
    axis = node.get("axis")
    x, axis = (ops.flatten(x), 0) if axis is None else (x, axis)
    firsts, inverse, counts = Unique(axis=axis)(x)
    if not node["sorted"]:
        firsts, moves = ops.sort(firsts)
        inverse, counts = ops.argsort(moves)[inverse], counts[moves]
    return ops.index_select(x, axis, firsts), firsts, inverse, counts


def _overlaps(low: Variable, high: Variable, picks: Variable) -> Variable:
    """Intersection over union of all boxes [batch, 1, boxes, 2] with one [batch, classes]."""
    images = iota(low.shape[0])[:, None]
    own_low, own_high = (corner[images, 0, picks][:, :, None] for corner in (low, high))
    shared = ops.prod(ops.relu(ops.minimum(high, own_high) - ops.maximum(low, own_low)), -1)
    return shared / (ops.prod(high - low, -1) + ops.prod(own_high - own_low, -1) - shared)


@converter("NonMaxSuppression")
def suppress(node: Node, boxes: Variable, scores: Variable, *limits: Variable | None) -> Variable:
    """Each turn picks the best box that is left, in every image and class at once."""
    if boxes.ndim != 3 or scores.ndim != 3:
        raise ShapeError(f"{boxes} and {scores} are no boxes and scores of a batch")
    boxes = ops.reshape(boxes, (scores.shape[0], scores.shape[2], 4))
    most, overlap, least = (
        default if x is None else ops.reshape(x, ())
        for x, default in zip(limits, (0, 0.0, -math.inf), strict=True)
    )
    # One more box, which is never picked, spares the loop an empty axis.
    scores = ops.pad(ops.stop_gradient(scores), (0, 1), value=-math.inf)
    first, second = ops.split(ops.pad(ops.stop_gradient(boxes), (0, 0, 0, 1))[:, None], 2, -1)
    if node["center_point_box"]:
        first, second = first - second / 2, first + second / 2
    low, high = ops.minimum(first, second), ops.maximum(first, second)
    never = scores.shape[2]

    def pick(turn: Variable, left: Variable, turns: Variable) -> Sequence[Variable]:
        best = ops.argmax(ops.where(left, scores, -math.inf), 2)
        picked = left & (positions(left, 2) == best[..., None])
        covered = _overlaps(low, high, best) > overlap
        return turn + 1, left & ~picked & ~covered, ops.where(picked, turn, turns)

    start = ops.zeros((), INT64), scores > least, ops.full_like(scores, never, INT64)
    *_, turns = ops.while_loop(lambda turn, left, _: (turn < most) & ops.any(left), pick, start)
    turns, order = ops.sort(turns)
    images, classes, ranks = ops.unbind(Nonzero()(turns < never), 1)
    return ops.stack([images, classes, order[images, classes, ranks]], 1)
