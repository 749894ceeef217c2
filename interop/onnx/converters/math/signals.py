"""Windows, and Fourier transforms as products with a matrix of phases, at n * n work."""

from __future__ import annotations

import math

from ..... import ops
from .....framework import Variable
from .....framework.errors import ShapeError
from .....framework.types.dims import Size
from .....framework.types.dtypes import FLOAT64
from .....framework.types.shapes import as_axis
from .....ops.tensor.creation import iota
from ...importer.node import Node, converter
from ..precision import rounding_once

# The factors of cos(0), cos(angle) and cos(2 * angle).
_WINDOWS = {
    "HannWindow": (0.5, -0.5),
    "HammingWindow": (25 / 46, -21 / 46),
    "BlackmanWindow": (0.42, -0.5, 0.08),
}


def _transformed(x: Variable, length: Size, count: Size, inverse: bool = False) -> Variable:
    """The first `count` terms for [..., samples, 1 or 2], cut or padded with zeros to `length`."""
    if x.shape[-1] not in (1, 2):
        raise ShapeError(f"the last axis of {x} must hold real values, or pairs for complex ones")
    x = ops.cast(x[..., :length, :], FLOAT64)  # In float32 a term that cancels would be noise.
    turns = ops.cast(iota(x.shape[-2])[:, None] * iota(count) % length, FLOAT64) / length
    angles = turns * (math.tau if inverse else -math.tau)
    cos, sin = ops.cos(angles), ops.sin(angles)
    phases = [ops.stack([cos, sin], -1), ops.stack([-sin, cos], -1)][: x.shape[-1]]
    terms = ops.einsum("...np,npkq->...kq", x, ops.stack(phases, 1))
    return terms / length if inverse else terms


def _length(node: Node, given: Variable | None, default: Size) -> Size:
    return default if given is None else node.sizes(ops.reshape(given, ()))[0]


@converter("DFT")
@rounding_once
def dft(node: Node, x: Variable, length: Variable | None, axis: Variable | None = None) -> Variable:
    along = as_axis(node.get("axis", -2) if axis is None else node.value(axis).item(), x.ndim)
    if along == x.ndim - 1:
        raise ShapeError(f"the last axis of {x} holds real and imaginary parts, and is no signal")
    signal, inverse, half = ops.movedim(x, along, -2), bool(node["inverse"]), node["onesided"]
    if inverse and half:  # Each term that has a mirror image stands for that too.
        size = _length(node, length, 2 * (x.shape[along] - 1))
        signal = signal[..., : size // 2 + 1, :]
        numbers = iota(signal.shape[-2])[:, None]
        signal = ops.where((numbers > 0) & (2 * numbers < size), 2 * signal, signal)
        terms = _transformed(signal, size, size, inverse)[..., :1]
    else:
        size = _length(node, length, x.shape[along])
        terms = _transformed(signal, size, size // 2 + 1 if half else size, inverse)
    return ops.cast(ops.movedim(terms, -2, along), x.dtype)


@converter(*_WINDOWS)
def cosine_window(node: Node, size: Variable) -> Variable:
    """Their functions compute in float32, whatever type is asked for."""
    count = _length(node, size, 0)
    angles = ops.cast(iota(count), FLOAT64) * math.tau / (count if node["periodic"] else count - 1)
    alpha = node.get("alpha")
    factors = _WINDOWS[node.op_type] if alpha is None else (alpha, -node["beta"])
    terms = (factor * ops.cos(n * angles) for n, factor in enumerate(factors))
    return ops.cast(sum(terms), node.dtype("output_datatype"))


@converter("STFT")
@rounding_once
def stft(
    node: Node, x: Variable, step: Variable, window: Variable | None, length: Variable | None
) -> Variable:
    x = x[..., None] if x.ndim == 2 else x  # as PyTorch exports a real signal
    size = _length(node, length, x.shape[1] if window is None else window.shape[0])
    apart = _length(node, step, 1)
    frames = x[:, iota((x.shape[1] - size) // apart + 1)[:, None] * apart + iota(size)]
    if window is not None:
        frames = frames * ops.reshape(window, (size, 1))
    count = size // 2 + 1 if node["onesided"] else size
    return ops.cast(_transformed(frames, size, count), x.dtype)
