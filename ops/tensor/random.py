"""Random draws. Each element is a hash of the run's key, the op's id and its position."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from ...framework import OperatorWithKernel, Variable, op_function, register
from ...framework.context import dtype_or_default
from ...framework.errors import DTypeError
from ...framework.lowering import Builder, Index, Indices, Scalar, Value
from ...framework.runtime.interpreter import Run
from ...framework.runtime.random import mix, signed
from ...framework.types import dtypes
from ...framework.types.dims import Shape, Size, evaluate_shape
from ...framework.types.dtypes import FLOAT32, INT32, Array, DType, DTypeLike
from ...framework.types.shapes import ShapeLike, TensorType, as_shape
from ..families import on_all_rows
from .views import flat_index

# The shifts and multipliers of a 32-bit mixer that Wellons' hash prospector found. It runs twice,
# each time after one half of the key went in, and needs only what vector units do quickly.
WORD_ROUNDS = ((16, 0x21F0AAAD), (15, 0x735A2D97), (15, 1))
_PIECE = 1 << 18  # elements hashed at once, which takes seven times their memory


@register
class Rand(OperatorWithKernel):
    """Uniform draws from [0, 1)."""

    type = "rand"
    random = True
    # The bits that each of an element's 32-bit words gives to the mantissa.
    bits: ClassVar[dict[str, tuple[int, ...]]] = {
        "bfloat16": (8,),
        "float16": (11,),
        "float32": (24,),
        "float64": (27, 26),
    }
    shape: Shape
    dtype: DType = FLOAT32

    def infer(self) -> TensorType:
        if not dtypes.is_float(self.dtype):
            raise DTypeError(f"rand draws floats, not {self.dtype}; use randint")
        return TensorType(self.shape, self.dtype)

    def with_rows(self, rows: Size) -> Sequence[Variable]:
        return on_all_rows(self, rows, [], shape=(rows, *self.shape))

    def run(self, run: Run, arrays: Sequence[Array]) -> Sequence[Array]:
        result = run.xp.empty(evaluate_shape(self.shape, run.sizes), self.dtype)
        for start in range(0, result.size, _PIECE):
            stop = min(start + _PIECE, result.size)
            result.reshape(-1)[start:stop] = self._drawn(run, start, stop)
        return (result,)

    def _drawn(self, run: Run, start: int, stop: int) -> Array:
        xp, key = run.xp, mix(run.key, self.id)
        bits, wide = self.bits[self.dtype.name], dtypes.computing_dtype(self.dtype)
        positions = xp.arange(start * len(bits), stop * len(bits), dtype=xp.uint64)
        words = xp.zeros(positions.shape, xp.uint32)
        for shift in (0, 32):
            words ^= (positions >> shift).astype(xp.uint32) + xp.uint32(key >> shift & 0xFFFFFFFF)
            for distance, multiplier in WORD_ROUNDS:
                words = (words ^ (words >> distance)) * xp.uint32(multiplier)
        result, used = xp.zeros(stop - start, wide), 0
        for word, count in enumerate(bits):
            used += count
            top = words[word :: len(bits)] >> (32 - count)
            result += top.astype(wide) * 2.0**-used
        return dtypes.converted(result, self.dtype)

    def lower(self, b: Builder) -> Value:
        key, bits = b.random_key(self.id), self.bits[self.dtype.name]

        def shifted(x: Scalar, distance: int) -> Scalar:
            return b.apply("shift_right_logical", x, b.number(distance, x.dtype))

        def hashed(index: Index) -> Scalar:
            word = b.number(0, INT32)
            for shift in (0, 32):
                halves = [b.cast(shifted(x, shift), INT32) for x in (b.position(index), key)]
                word = b.apply("bitwise_xor", word, b.apply("add", *halves))
                for distance, multiplier in WORD_ROUNDS:
                    word = b.apply("bitwise_xor", word, shifted(word, distance))
                    word = b.apply("multiply", word, b.number(signed(multiplier, 32), INT32))
            return word

        def element(i: Indices) -> Scalar:
            result, used = None, 0
            for word, count in enumerate(bits):
                used += count
                top = shifted(hashed(flat_index(i, self.shape) * len(bits) + word), 32 - count)
                part = b.apply(
                    "multiply", b.cast(top, self.dtype), b.number(2.0**-used, self.dtype)
                )
                result = part if result is None else b.apply("add", result, part)
            return result

        return b.compute(self.shape, element)


@op_function
def rand(shape: ShapeLike, dtype: DTypeLike | None = None) -> Variable:
    """Uniform draws from [0, 1), new in each run."""
    return Rand(shape=as_shape(shape), dtype=dtype_or_default(dtype))()
