"""Fits products to cuBLAS: with a layer's epilogue, and with sizes that suit tensor cores."""

from __future__ import annotations

from collections.abc import Sequence

from ....compiler.ir.builder import StageBuilder
from ....compiler.ir.contracting import THIN, dense
from ....compiler.ir.expr import Expr
from ....compiler.ir.sizes import typical
from ....compiler.ir.stages import Stage
from ....compiler.target import Claim
from ....framework.lowering import Indices
from ....framework.types.dims import Shape, Size, product
from ....framework.types.dtypes import is_half
from ....ops.linalg.contraction import Contract
from ....ops.linalg.dense import Linear

ALIGNMENT, PADDED = 8, 64  # An axis whose size is no multiple of the first is padded to the second.
SHORTEST_PADDED, LEAST_WORK = 512, 1 << 30


def _padded(size: Size) -> Size:
    is_odd = isinstance(size, int) and size >= SHORTEST_PADDED and size % ALIGNMENT
    return size + -size % PADDED if is_odd else size


class WithEpilogue(Claim):
    name, op, place = "cuBLAS's epilogue", Linear, "cuda"
    activates = True

    def refusal(self, op: Linear, fixed: Sequence[bool]) -> str | None:
        x, weight, *bias = op.inputs
        if not is_half(x.dtype) or not bias or bias[0].ndim != 1:
            return "it is for halves with a bias"
        if not all(isinstance(n, int) and n and not n % ALIGNMENT for n in weight.shape):
            return f"it needs multiples of {ALIGNMENT} features"
        if typical(product(x.shape[:-1])) <= THIN:
            return "with so few rows a generated kernel is quicker"
        return None

    def lower(
        self, b: StageBuilder, op: Linear, x: Stage, weight: Stage, bias: Stage, activation: str
    ) -> Stage:
        return dense(b, x, weight, bias, activation)


class PaddedProduct(Claim):
    """With a vocabulary of 50,257, rows are not aligned, and cuBLAS takes several times as long."""

    name, op, place = "padding", Contract, "cuda"

    def refusal(self, op: Contract, fixed: Sequence[bool]) -> str | None:
        x, y = op.inputs
        sizes = dict(zip("".join(op.labels[:2]), x.shape + y.shape, strict=True)).values()
        if not is_half(x.dtype) or typical(product(sizes)) < LEAST_WORK:
            return "it is for large products of halves"
        return "its sizes are even" if all(_padded(size) == size for size in sizes) else None

    def lower(self, b: StageBuilder, op: Contract, x: Stage, y: Stage) -> Stage:
        (out,), x = op.outputs, _pad(b, x)
        first = b.converted(x, out.dtype)
        whole = b.contract(first, _pad(b, y), op.labels, _all_padded(out.shape))
        return b.compute(out.shape, whole.__getitem__)


def _all_padded(shape: Shape) -> Shape:
    return tuple(map(_padded, shape))


def _pad(b: StageBuilder, x: Stage) -> Stage:
    def element(i: Indices) -> Expr:
        return b.within(list(zip(i, x.shape, strict=True)), x[i], b.number(0, x.dtype))

    return b.shared(("padded", x), lambda: b.compute(_all_padded(x.shape), element))
