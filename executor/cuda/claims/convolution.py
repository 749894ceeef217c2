"""Gives convolutions and their two adjoints to cuDNN, with all arrays channels-last."""

from __future__ import annotations

from collections.abc import Sequence

from ....compiler.ir.builder import StageBuilder
from ....compiler.ir.expr import apply
from ....compiler.ir.index import Index, Var
from ....compiler.ir.loops import Strided
from ....compiler.ir.sizes import typical
from ....compiler.ir.stages import Stage
from ....compiler.target import Claim
from ....framework.types.dims import Shape, product
from ....framework.types.dtypes import FLOAT32, is_half
from ....ops.neural.convolution import Conv, ConvOp, ConvTranspose, ConvWeight
from ..codegen.neural import CudnnCall
from ..runtime.calls import Convolving

# Without tensor cores, copying the windows for cuBLAS is quicker than cuDNN, but takes memory.
MOST_WINDOW_BYTES = 256 << 20

# Which of the image, the weight and the result are an op's two inputs, and which is its output.
_ROLES = {
    Conv: ("image", "weight", "result"),
    ConvTranspose: ("result", "weight", "image"),
    ConvWeight: ("image", "result", "weight"),
}


def _shapes(op: ConvOp) -> dict[str, Shape]:
    return {
        role: x.shape
        for role, x in zip(_ROLES[type(op)], (*op.inputs[:2], *op.outputs), strict=True)
    }


class CudnnConv(Claim):
    name, op, place = "cuDNN", Conv, "cuda"

    def refusal(self, op: ConvOp, fixed: Sequence[bool]) -> str | None:
        shapes, dtype = _shapes(op), op.outputs[0].dtype
        _, ins, *kernel = shapes["weight"]
        if not (is_half(dtype) or dtype == FLOAT32) or len(kernel) > 3:
            return "it is for float32 and halves, along up to three axes"
        if op.groups > 1 and ins == 1:
            return "a depthwise convolution has no sum over channels, and fuses with its neighbours"
        windows = op.windows([int(size) for size in kernel])
        if not all(0 <= pad < w.span for w in windows for pad in (w.before, w.after)):
            return "its padding crops the image, or fills whole windows"
        if any(0 in shape for shape in shapes.values()):
            return "an array is empty"
        batch, _, *pixels = shapes["result"]
        copied = typical(product([batch, *pixels, op.groups, ins, *kernel])) * dtype.itemsize
        is_small = dtype == FLOAT32 and copied <= MOST_WINDOW_BYTES
        return "in float32 a product is quicker, and its windows are few" if is_small else None

    def lower(
        self, b: StageBuilder, op: ConvOp, x: Stage, y: Stage, bias: Stage | None = None
    ) -> Stage:
        (*given, wanted), shapes = _ROLES[type(op)], _shapes(op)
        flat = len(op.stride) == 1  # cuDNN needs two axes.
        axes = {role: tuple(map(Var, (*shape, *[1] * flat))) for role, shape in shapes.items()}
        orders = {role: (first, *rest, second) for role, (first, second, *rest) in axes.items()}
        geometry = Convolving(
            op.stride + (1,) * flat, op.padding + ((0, 0),) * flat, op.dilation + (1,) * flat
        )
        terms = product(shapes["weight"][1:])
        extents = product(shapes["result"][2:]) * shapes["result"][0], shapes["result"][1], terms
        call = CudnnCall(geometry, axes, orders, extents, 2 * product(extents))

        def at(stage: Stage, role: str) -> list[Index]:
            return [var.index for var in axes[role][: len(stage.shape)]]

        out = b.empty(shapes[wanted], x.dtype, order=(0, *range(2, len(x.shape)), 1))
        operands = {role: stage[at(stage, role)] for role, stage in zip(given, (x, y), strict=True)}
        strided = {role: Strided(orders[role]) for role in given}
        b.kernel(call, operands, {wanted: out[at(out, wanted)]}, strided)
        return b.compute(
            out.shape, lambda i: apply("add", out[i], bias[i[1:2]]) if bias else out[i]
        )


class CudnnConvTranspose(CudnnConv):
    op = ConvTranspose


class CudnnConvWeight(CudnnConv):
    op = ConvWeight
