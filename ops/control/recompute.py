"""Asking that values be computed again for the gradient, in place of being kept."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from typing import TYPE_CHECKING, Any, TypeVar

from ...framework import Variable, op_function
from ...framework.block import trace
from ...framework.context import building, building_with, current_block, without_op_ids
from ...framework.errors import ArgumentError
from ...framework.types import dims
from ...framework.types.dims import Size
from ...framework.types.shapes import TensorType
from ..tensor.joining import concat, split_axis
from ..tensor.views import reshape
from .blocks import call_back
from .residuals import described

if TYPE_CHECKING:
    from .loops import Scan

T = TypeVar("T")


@op_function
def recompute(fn: Callable[..., T], *args: Any) -> T:
    """`fn(*args)`, whose inner values a compiled run drops, and computes again for the gradient.

    It saves memory, at the cost of running `fn` twice. No result changes, nor any random draw.
    """
    if not callable(fn):
        raise ArgumentError(f"recompute takes a function and then its arguments, not {fn!r}")
    call = replace(current_block().ids).take()  # the id of its first op
    with building_with(recomputed_in=(*building.recomputed_in, call)):
        return call_back(fn, args, f"recompute calls fn with {len(args)} arguments")


def _chunk_length(length: Size) -> Size:
    """About the square root. For a named dim, that is the lowest of a few of its tangents."""
    if not isinstance(length, int):
        return reduce(dims.minimum, [length // 4 ** (k + 1) + 4**k for k in range(6)])
    root = max(math.isqrt(length), 1)
    return next((n for n in range(root, root // 2, -1) if not length % n), root)


def in_chunks(loop: Scan, inputs: Sequence[Variable]) -> list[Variable]:
    """What `loop` gives, from a scan over chunks of its steps, and one over those that are left.

    The gradient then keeps the carries at the start of each chunk, and the values of one chunk.
    """
    carries, xs, captured = loop.parts(inputs)
    count, span = loop.carries, _chunk_length(loop.length)
    chunks = loop.length // span
    lengths = [chunks * span, left] if (left := loop.length - chunks * span) != 0 else [loop.length]

    def over_chunks(carries: Sequence[Variable], xs: Sequence[Variable]) -> list[Variable]:
        slices = [(x.name, TensorType((span, *x.shape[1:]), x.dtype)) for x in xs]
        taken = [*described(carries), *slices, *described(captured)]
        step = trace(loop.with_attributes(length=span), taken, current_block().ids)
        xs = [reshape(x, (chunks, span, *x.shape[1:])) for x in xs]
        found = loop.with_attributes(step=step, length=chunks, span=span)(*carries, *xs, *captured)
        return [*found[:count], *(reshape(y, (lengths[0], *y.shape[2:])) for y in found[count:])]

    def over_rest(carries: Sequence[Variable], xs: Sequence[Variable]) -> list[Variable]:
        return loop.with_attributes(length=left, start=lengths[0])(*carries, *xs, *captured)

    with without_op_ids():
        parts, stacks = [split_axis(x, 0, lengths) for x in xs], {}
        for at in range(len(lengths))[:: -1 if loop.reverse else 1]:
            found = (over_chunks, over_rest)[at](carries, [x[at] for x in parts])
            carries, stacks[at] = found[:count], found[count:]
        pieces = zip(*(stacks[at] for at in sorted(stacks)), strict=True)
        ys = [reduce(lambda *pair: concat(pair), y) for y in pieces]
    return [*carries, *ys]
