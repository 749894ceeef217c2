"""Random draws: the hash of ops/tensor/random.py, in ONNX's integer ops."""

from __future__ import annotations

from functools import reduce

from ....framework import Variable
from ....framework.runtime.random import INCREMENT, ROUNDS, signed
from ....framework.types.dims import product
from ....framework.types.dtypes import INT32, INT64, computing_dtype
from ....framework.types.shapes import TensorType
from ....ops import add, cast, full, reshape
from ....ops.tensor.creation import iota
from ....ops.tensor.random import WORD_ROUNDS, Rand
from .rules import RANDOM_KEY, node, nodes, rule


def _shifted(x: Variable, distance: int) -> Variable:
    """Shifted right, with zeros coming in. ONNX shifts only unsigned integers."""
    quotient = node("Div", x & -(1 << distance), full((), 1 << distance, x.dtype))
    return quotient & ((1 << 8 * x.dtype.itemsize - distance) - 1)


def _scrambled(x: Variable, rounds: tuple[tuple[int, int], ...]) -> Variable:
    for distance, multiplier in rounds:
        x = (x ^ _shifted(x, distance)) * signed(multiplier, 8 * x.dtype.itemsize)
    return x


def mixed(key: Variable, value: Variable) -> Variable:
    return _scrambled(key + (value + 1) * signed(INCREMENT), ROUNDS)


@rule("rand")
def _rand(op: Rand) -> Variable:
    (key,) = nodes(RANDOM_KEY, (), [TensorType((), INT64)])
    key, bits = mixed(key, full((), signed(op.id))), op.bits[op.dtype.name]
    parts, used = [], 0
    for number, count in enumerate(bits):
        positions = iota(product(op.shape)) * len(bits) + number
        low, high = (
            cast(x, INT32) + cast(y, INT32)
            for x, y in ((positions, key), (_shifted(positions, 32), _shifted(key, 32)))
        )
        word = _scrambled(_scrambled(low, WORD_ROUNDS) ^ high, WORD_ROUNDS)
        used += count
        parts.append(cast(_shifted(word, 32 - count), computing_dtype(op.dtype)) * 2.0**-used)
    return reshape(reduce(add, parts), op.shape)
