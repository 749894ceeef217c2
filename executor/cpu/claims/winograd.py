"""Computes 3 x 3 convolutions by Winograd's F(2 x 2, 3 x 3).

A tile of 2 x 2 results takes 16 multiplications for each pair of channels, and not 36. Larger tiles
would save more, but only with this one does each result depend on its own window alone, and do
small integers stay exact.

Differences of inputs turn an infinity into NaN. So a result that is not finite fails the run, which
the executor then repeats with plain convolutions.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from ....compiler.ir import expr
from ....compiler.ir.builder import StageBuilder
from ....compiler.ir.expr import Expr, apply, number
from ....compiler.ir.index import Index
from ....compiler.ir.sizes import typical
from ....compiler.ir.stages import Stage
from ....compiler.target import Claim
from ....compiler.transforms.layers import Layer
from ....framework.lowering import Indices
from ....framework.types.dims import ceil_divide, is_at_most, product
from ....framework.types.dtypes import FLOAT32, INT64
from ....framework.types.shapes import replaced
from ....ops.neural.convolution import Conv, ConvOp, ConvTranspose
from ....ops.tensor.views import reshaped

FEWEST_CHANNELS = 32  # With fewer, the transforms cost as much as the products save.
SHORTEST_SIDE = 4  # Smaller images are mostly padding, and wait for the larger weights to load.
FEWEST_PIXELS = 512  # in a batch, to pay for transforming the weight in every run

# What each of the four points takes of a weight's three taps.
_TAPS = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [-0.5, 0.5, -0.5], [0, 0, 1]], FLOAT32)


def _refusal(op: ConvOp, is_fixed: bool) -> str | None:
    weight, (result,) = op.inputs[1], op.outputs
    if (weight.shape[2:], op.stride, op.dilation) != ((3, 3), (1, 1), (1, 1)):
        return "it is for 3 x 3 windows, with no stride or dilation"
    if result.dtype != FLOAT32:
        return "it is for float32"
    if Layer(op, weight).traced().is_narrow:
        return "it would widen the weight in memory"
    fewest = FEWEST_CHANNELS * (1 if is_fixed else 2)
    if not all(
        is_at_most(fewest, size) for size in (weight.shape[0] // op.groups, weight.shape[1])
    ):
        return f"it needs {fewest} channels on each side of a group"
    batch, _, *sides = result.shape
    if 0 in (*op.inputs[0].shape, *result.shape) or min(map(typical, sides)) < SHORTEST_SIDE:
        return "the image is too small"
    if not is_fixed and typical(product([batch, *sides])) < FEWEST_PIXELS:
        return f"the weight changes from run to run, and serves under {FEWEST_PIXELS} pixels"
    return None


class Winograd(Claim):
    name, op, place = "winograd", Conv, "cpu"
    retries = True

    def refusal(self, op: Conv, fixed: Sequence[bool]) -> str | None:
        return _refusal(op, fixed[1])

    def lower(
        self, b: StageBuilder, op: Conv, x: Stage, weight: Stage, bias: Stage | None
    ) -> Stage:
        return _convolved(b, op, x, weight, bias, [pads[0] for pads in op.padding])


class TransposedWinograd(Claim):
    """That is a convolution with the mirrored weight. It serves the gradient of an input too.

    In training it does not pay: every update would wait for its check, with its gradient stored.
    """

    name, op, place = "winograd", ConvTranspose, "cpu"
    retries = True

    def refusal(self, op: ConvTranspose, fixed: Sequence[bool]) -> str | None:
        return _refusal(op, True) if fixed[1] else "the weight changes from run to run"

    def lower(
        self, b: StageBuilder, op: ConvTranspose, x: Stage, weight: Stage, bias: Stage | None
    ) -> Stage:
        ins, outs = weight.shape[0] // op.groups, weight.shape[1]
        mirrored = b.compute(
            (op.groups * outs, ins, 3, 3),
            lambda i: weight[i[0] // outs * ins + i[1], i[0] % outs, 2 - i[2], 2 - i[3]],
        )
        return _convolved(b, op, x, mirrored, bias, [2 - pads[0] for pads in op.padding])


def _convolved(
    b: StageBuilder, op: ConvOp, x: Stage, weight: Stage, bias: Stage | None, before: list[int]
) -> Stage:
    """`before` is the padding above and to the left."""
    batch, _, *sides = shape = op.outputs[0].shape
    ins, outs = weight.shape[1], weight.shape[0] // op.groups  # of a group
    down, across = (ceil_divide(side, 2) for side in sides)
    image = b.copy(b.compute((batch, *x.shape[2:], x.shape[1]), lambda i: x[i[0], i[3], *i[1:3]]))

    def tile(i: Indices) -> Expr:
        n, tile_row, p, q, tile_column, channel = i

        def pixel(row: Index, column: Index) -> Expr:
            row, column = row + tile_row * 2 - before[0], column + tile_column * 2 - before[1]
            bounds = [(row, image.shape[1]), (column, image.shape[2])]
            return b.within(bounds, image[n, row, column, channel], number(0, FLOAT32))

        return _point(p, lambda row: _point(q, lambda column: pixel(row, column)))

    tiles = b.copy(b.compute((batch, down, 4, 4, across, x.shape[1]), tile))
    tiles = reshaped(b, tiles, (*tiles.shape[:-1], op.groups, ins))
    points = reshaped(b, _points(b, weight), (ins, 4, 4, op.groups, outs))
    labels = "nypqxgi", "ipqgo", "pqgnyxo"
    sums = b.contract(tiles, points, labels, (4, 4, op.groups, batch, down, across, outs))

    def element(i: Indices) -> Expr:
        n, channel, row, column = i
        at = channel // outs, n, row // 2, column // 2, channel % outs
        y = _result(row % 2, lambda p: _result(column % 2, lambda q: sums[p, q, *at]))
        y = expr.checked(apply("less", apply("abs", y), number(math.inf, FLOAT32)), y)
        return apply("add", y, bias[(channel,)]) if bias else y

    return b.compute(shape, element)


def _points(b: StageBuilder, weight: Stage) -> Stage:
    """The weight at the 4 x 4 points, as [in, 4, 4, out]."""
    shares, (outs, ins) = b.literal(_TAPS), weight.shape[:2]

    def along(axis: int, taps: Stage) -> Stage:
        def term(i: Indices, tap: Indices) -> Expr:
            return apply("multiply", shares[i[axis], *tap], taps[replaced(i, axis, *tap)])

        return b.copy(b.reduce("add", replaced(taps.shape, axis, 4), (3,), term))

    return along(2, along(1, b.copy(b.compute((ins, 3, 3, outs), lambda i: weight[i[3], *i[:3]]))))


def _point(point: Index, value: Callable[[Index], Expr]) -> Expr:
    """Of four neighbours: d0 - d2, d1 + d2, d1 - d2 or d1 - d3."""
    return apply("multiply_add", _plus_at(point, 1), value(point // 3 + 2), value((point + 2) // 3))


def _result(position: Index, value: Callable[[Index], Expr]) -> Expr:
    """Of four points: m0 + m1 + m2, or m1 - m2 - m3."""
    others = apply("add", value(position + 1), value(position + 2))
    return apply("multiply_add", _plus_at(position, 0), others, value(position))


def _plus_at(index: Index, place: int) -> Expr:
    """1 where `index` is `place`, and -1 elsewhere."""
    there = apply("equal", expr.position(index), number(place, INT64))
    return apply("where", there, number(1, FLOAT32), number(-1, FLOAT32))
