"""The steps that a random program is made of. Each takes the generator, and gives new values."""

from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np

import opgraph as og
from opgraph.framework.types import dims
from opgraph.framework.types.dtypes import FLOAT32, is_float
from opgraph.framework.types.shapes import replaced
from opgraph.ops.linalg.narrow import Dequantize, UnpackNibbles

RECIPES, WEIGHTS = {}, {}  # by name


class Unfit(Exception):
    """The program has no value that a recipe could use."""


@dataclass(frozen=True, eq=False)
class Value:
    x: og.Variable
    # Whole numbers are exact, so they keep a check sharp, and a jump at them is no matter of luck.
    whole: bool

    @property
    def shape(self):
        return self.x.shape

    @property
    def is_float(self):
        return is_float(self.x.dtype)


def recipe(weight):
    def register(function):
        RECIPES[function.__name__], WEIGHTS[function.__name__] = function, weight
        return function

    return register


def _with_axis(g, test=lambda value: True):
    value = g.operand(lambda value: value.shape and test(value))
    return value, g.pick(range(len(value.shape)))


def _is_whole(value):
    return value.whole


def _is_float(value):
    return value.is_float


# Elementwise


@recipe(5)
def smooth(g):
    function = g.pick([
        og.tanh, og.sigmoid, og.erf, og.gelu, og.silu, lambda x: og.exp(og.tanh(x)),
        lambda x: og.log1p(x * x), lambda x: og.rsqrt(x * x + 1), lambda x: x / 3, lambda x: x / 4,
    ])  # fmt: skip
    return Value(function(g.operand(_is_float).x), False)


@recipe(4)
def kinked(g):
    function = g.pick([
        og.relu, og.abs, og.sign, og.negative, og.isnan, lambda x: og.clip(x, -1, 2),
        lambda x: x % 3, lambda x: x // 2, lambda x: x > 0, lambda x: x * 2, og.tril,
    ])  # fmt: skip
    return Value(function(g.operand(_is_whole).x), True)


@recipe(10)
def arithmetic(g):
    a = g.operand()
    a, b = g.random.sample([a, g.partner(a.shape)], 2)
    return Value(g.pick([og.add, og.subtract, og.multiply])(a.x, b.x), a.whole and b.whole)


@recipe(3)
def choose(g):
    a = g.operand(_is_whole)
    b = g.partner(a.shape, whole=True)
    if g.chance(0.5):
        return Value(g.pick([og.maximum, og.minimum, og.less, og.equal])(a.x, b.x), True)
    c = g.partner(a.shape)
    return Value(og.where(a.x > b.x, c.x, a.x), c.whole)


@recipe(2)
def convert(g):
    if g.chance(0.5):
        dtype = g.pick(["bool", "uint8", "int8", "int16", "int32", "int64"])
        return Value(og.cast(og.nan_to_num(g.operand(_is_whole).x, 0, 1, -1), dtype), True)
    a = g.operand()
    return Value(og.cast(a.x, g.float_dtype()), a.whole)


@recipe(1)
def make(g):
    a, axis = _with_axis(g)
    if g.chance(0.5):
        return Value(a.x * (og.rand(a.shape) < 0.5), a.whole)
    ramp = og.reshape(og.arange(a.shape[axis]), [a.shape[axis]] + [1] * (len(a.shape) - axis - 1))
    return Value(a.x + ramp % 5, a.whole)


# Views


@recipe(5)
def transpose(g):
    a = g.operand(lambda value: len(value.shape) > 1)
    return Value(og.transpose(a.x, g.random.sample(range(len(a.shape)), len(a.shape))), a.whole)


@recipe(6)
def reshape(g):
    a, factors = g.operand(), []
    for size in a.shape:
        divisors = [d for d in range(2, 17) if dims.exact_quotient(size, d) is not None]
        divisor = g.pick(divisors) if divisors and g.chance(0.6) else 1
        factors += g.random.sample([divisor, dims.exact_quotient(size, divisor)], 2)
    if g.chance(0.3):
        g.random.shuffle(factors)
    shape = [1] * g.pick([1, 2, 2, 3, 4])
    axes = sorted(g.pick(range(len(shape))) for _ in factors)
    for axis, factor in zip(axes, factors, strict=True):
        shape[axis] *= factor
    return Value(og.reshape(a.x, shape), a.whole)


@recipe(4)
def part(g):
    a, axis = _with_axis(g)
    ends = [None, None, 1, 2, -1, -3]
    key = slice(g.pick(ends), g.pick(ends), g.pick([1, 1, 2, 3, -1, -2]))
    x = a.x[(slice(None),) * axis + (g.pick([0, -1]) if g.chance(0.15) else key,)]
    if 0 in x.shape and g.chance(0.9):
        raise Unfit
    return Value(x, a.whole)


@recipe(2)
def expand(g):
    a = g.operand(lambda value: len(value.shape) < 4)
    x = og.unsqueeze(a.x, g.pick(range(len(a.shape) + 1)))
    return Value(og.expand(x, [g.size() if size == 1 else size for size in x.shape]), a.whole)


@og.register
class FlipOnHost(og.OperatorWithKernel):
    """It has only a reference kernel, so a plan leaves native code for it."""

    type = "flip_on_host"
    only_moves = True
    axis: int

    def infer(self, x):
        return x.type

    def kernel(self, xp, x):
        return xp.flip(x, self.axis)

    def grad(self, g, out, x):
        return self(g)


@recipe(3)
def rearrange(g):
    a, axis = _with_axis(g)
    function = g.pick([
        lambda: og.flip(a.x, axis),
        lambda: og.roll(a.x, g.pick([1, -2, 5]), axis),
        lambda: og.tile(a.x, replaced((1,) * len(a.shape), axis, 2)),
        lambda: og.repeat_interleave(a.x, 3, axis),
        lambda: og.unfold(a.x, axis, g.pick([2, 3, 11]), g.pick([1, 2, 3]), g.pick([1, 1, 2])),
        lambda: og.diagonal(a.x, g.pick([0, 1, -1])),
        lambda: FlipOnHost(axis=axis)(a.x),
    ])  # fmt: skip
    return Value(function(), a.whole)


@recipe(3)
def pad(g):
    a, axis = _with_axis(g)
    widths = [g.pick([0, 1, 1, 2, 5, -1]) for _ in range(2 * (len(a.shape) - axis))]
    if g.chance(0.25):
        return Value(og.pad(a.x, widths[:2], g.pick(["reflect", "replicate"])), a.whole)
    return Value(og.pad(a.x, widths, value=g.pick([0, 1])), a.whole)


@recipe(3)
def concat(g):
    a, axis = _with_axis(g)
    sizes = [g.pick([a.shape[axis], g.size()]) for _ in range(g.pick([1, 1, 2]))]
    parts = [a, *(g.shaped(replaced(a.shape, axis, size)) for size in sizes)]
    g.random.shuffle(parts)
    return Value(og.concat([p.x for p in parts], axis), all(p.whole for p in parts))


@recipe(2)
def split(g):
    a, axis = _with_axis(g)
    first = g.pick([1, a.shape[axis] // 2])
    return [Value(x, a.whole) for x in og.split(a.x, [first, a.shape[axis] - first], axis)]


# Reductions


@recipe(8)
def reduce(g):
    a, axis = _with_axis(g)
    axes = sorted({axis, *(g.some(range(len(a.shape))) if g.chance(0.5) else [])})
    functions = (
        [og.sum, og.sum, og.sum, og.max, og.min] + [og.any] * a.whole + [og.mean] * a.is_float
    )
    function = g.pick(functions)
    found = Value(function(a.x, axes, keepdims=True), a.whole and function is not og.mean)
    if g.chance(0.4):
        return [found, Value(g.pick([og.add, og.multiply])(a.x, found.x), found.whole)]
    return Value(og.squeeze(found.x, axes), found.whole)


@recipe(3)
def normalize(g):
    a, axis = _with_axis(g, _is_float)
    function = g.pick([
        lambda x: og.softmax(x, axis), lambda x: og.log_softmax(x, axis), lambda x: og.glu(x, axis),
        lambda x: og.layer_norm(x, x.shape[axis:], eps=0.1), lambda x: og.logsumexp(x, axis),
        lambda x: og.var(x, axis, correction=0),
    ])  # fmt: skip
    return Value(function(a.x), False)


@recipe(2)
def accumulate(g):
    a, axis = _with_axis(g)
    if a.whole and g.chance(0.3):
        return Value(g.pick([og.cumprod, og.prod])(og.where(a.x > 0, 1, -1), axis), True)
    return Value(og.cumsum(a.x, axis), a.whole)


@recipe(2)
def order(g):
    a, axis = _with_axis(g, _is_whole)
    if g.chance(0.4):
        return Value(g.pick([og.argmax, og.argmin])(a.x, axis), True)
    found = og.topk(a.x, 2, axis) if g.chance(0.3) else og.sort(a.x, axis, g.chance(0.5))
    return [Value(x, True) for x in found]


# Contractions and windows


def _product(g, a, equation, b, work):
    if g.count(work) > 100 * g.most_elements:
        raise Unfit
    return Value(og.einsum(equation, a.x, og.cast(b.x, a.x.dtype)), a.whole and b.whole)


@recipe(7)
def contract(g):
    a, axis = _with_axis(g, _is_float)
    first = "abcdefgh"[: len(a.shape)]
    summed = {first[axis], *(g.some(first) if g.chance(0.25) else [])}
    batch = [label for label in g.some(first) if label not in summed] if g.chance(0.3) else []
    own = dict(zip("yz", g.shape(g.pick([0, 1, 1, 1, 1, 2])), strict=False))
    second = [*batch, *sorted(summed), *own]
    result = [label for label in [*first, *own] if label not in summed]
    for labels in (second, result):
        if g.chance(0.3):
            g.random.shuffle(labels)
    sizes = dict(zip(first, a.shape, strict=False)) | own
    b = g.weights([sizes[label] for label in second])
    return _product(g, a, f"{first},{''.join(second)}->{''.join(result)}", b, sizes.values())


@recipe(3)
def square_product(g):
    """Keeps the shape, so that carries and state come to be either operand."""
    a = g.operand(lambda value: value.is_float and len(value.shape) == 2)
    axis = g.pick([0, 1])
    b = g.weights([a.shape[axis]] * 2)
    return _product(g, a, ["ab,ca->cb", "ab,bc->ac"][axis], b, [*a.shape, a.shape[axis]])


def _coded(g, shape, kind):
    """What codes stand for. The scales are whole, and finite as they must be."""
    shape, dtype = list(shape), g.pick(["int8", "int8", "uint8", "uint8", "int16"])
    in_pairs = dtype != "int16" and isinstance(shape[-1], int) and g.chance(0.25)
    codes = g.codes(
        replaced(shape, len(shape) - 1, (shape[-1] + 1) // 2) if in_pairs else shape, dtype, kind
    )
    codes = UnpackNibbles()(codes)[..., : shape[-1]] if in_pairs else codes
    axis, block = g.pick([0, 0, 1, *range(len(shape))]) % len(shape), g.pick([0, 0, 0, 3, 8, 32])
    sizes = replaced([1] * len(shape), axis, dims.ceil_divide(shape[axis], block or 1))
    sizes = sizes if g.chance(0.4 if kind == "data" else 0.8) else []
    scales = og.cast(
        g.codes(sizes, "int8", kind) % 5 - 2, g.pick(["float32", "float32", "bfloat16"])
    )
    zeros = g.pick([None, None, None, np.iinfo(dtype).min, 8, 127, 128 * (dtype == "uint8"), "any"])
    if zeros is not None:
        zeros = g.codes(sizes, dtype, kind) if zeros == "any" else og.full([], zeros, dtype)
    return Value(Dequantize(dtype=FLOAT32, axis=axis, block=block)(codes, scales, zeros), True)


@recipe(5)
def narrow(g):
    """A dense layer or a convolution with narrow weights, on codes or on floats."""
    length, outputs = g.pick([g.size(), 32, 64, 96]), g.pick([g.size(), 9, 33])
    window = [g.pick([1, 2, 3]) for _ in range(g.pick([0, 0, 0, 1, 2]))]
    shape = [g.size(), length, *(g.pick(range(3, 8)) for _ in window)]
    a = _coded(g, shape, "data") if g.chance(0.65) else g.shaped(shape)
    turned = not window and g.chance(0.4)
    shape = [length, outputs] if turned else [outputs, length, *window]
    b = _coded(g, shape, g.pick(["frozen", "frozen", "constant", "data"]))
    if g.count([*a.shape, outputs, *window]) > 50 * g.most_elements:
        raise Unfit
    convolution = partial(
        [og.conv1d, og.conv2d][len(window) - 1], padding=g.pick([0, 1]), stride=g.pick([1, 2])
    )
    function = convolution if window else og.matmul if turned else og.linear
    return Value(function(og.cast(a.x, "float32"), b.x), a.whole)


def _image(g):
    if g.chance(0.6) and any(v.is_float and len(v.shape) == 4 for v in g.pool):
        return g.operand(lambda value: value.is_float and len(value.shape) == 4)
    sides = [g.size() if g.chance(0.3) else g.pick(range(3, 15)) for _ in range(2)]
    return g.leaf([g.size(), g.pick([1, 2, 3, 4, 8, 18]), *sides])


@recipe(4)
def convolve(g):
    a = _image(g)
    if not isinstance(channels := a.shape[1], int):
        raise Unfit
    groups = g.pick([n for n in (1, 1, 1, 2, channels) if n and channels % n == 0])
    window, stride = ([g.pick([1, 2, 3]) for _ in range(2)] for _ in range(2))
    outputs = g.pick([1, 2, 5, 16, 20])
    if g.count([*a.shape, outputs, *window]) > 20 * g.most_elements:
        raise Unfit
    options = {"stride": stride, "padding": g.pick([0, 1]), "dilation": g.pick([1, 1, 2])}
    if g.chance(0.35):  # the usual layer, which has a method of its own
        w = g.weights([outputs, channels, 3, 3])
        bias = g.weights([outputs]) if g.chance(0.5) else None
        others = (v and og.cast(v.x, a.x.dtype) for v in (w, bias))
        x = og.conv2d(a.x, *others, padding=g.pick([0, 1, 1, 2]))
        return Value(x, all(v.whole for v in (a, w, bias) if v))
    if g.chance(0.25):
        w, function = g.weights([channels, outputs, *window]), og.conv_transpose2d
    else:
        w, function = g.weights([outputs * groups, channels // groups, *window]), og.conv2d
    x = function(a.x, og.cast(w.x, a.x.dtype), groups=groups, **options)
    return Value(x, a.whole and w.whole)


@recipe(2)
def pool(g):
    a = _image(g)
    function = og.max_pool2d if g.chance(0.5) else og.avg_pool2d
    window, stride = g.pick([2, 2, 3, 4]), g.pick([None, None, 1, 2])
    x = function(a.x, window, stride, g.pick([0, 0, 1]), ceil_mode=g.chance(0.3))
    return Value(x, a.whole and function is og.max_pool2d)


# Indexing by values


@recipe(3)
def gather(g):
    a, axis = _with_axis(g)
    if g.chance(0.5):
        return Value(og.index_select(a.x, axis, g.indices([g.size()], a.shape[axis])), a.whole)
    index = g.indices(replaced(a.shape, axis, g.size()), a.shape[axis])
    return Value(og.gather(a.x, axis, index), a.whole)


@recipe(3)
def scatter(g):
    a, axis = _with_axis(g)
    shape = replaced(a.shape, axis, g.pick([a.shape[axis], g.size()]))
    b = g.shaped(shape)
    if not (b.whole or a.is_float):
        raise Unfit
    function = g.pick([og.scatter, og.scatter_add, og.index_add])
    index = g.indices([shape[axis]] if function is og.index_add else shape, a.shape[axis])
    return Value(function(a.x, axis, index, og.cast(b.x, a.x.dtype)), a.whole and b.whole)


@recipe(1)
def select(g):
    a = g.operand(lambda value: value.whole and value.shape)
    return Value(og.nonzero(a.x) if g.chance(0.3) else og.masked_select(a.x, a.x > 0), True)


# Control flow


@contextmanager
def _body(g, values):
    """A body takes the sketch's next steps. What it makes is out of reach after it."""
    if g.depth == 2:
        raise Unfit
    outer, g.pool, g.depth = g.pool, [*g.pool, *values], g.depth + 1
    try:
        g.grow(g.pick([1, 1, 2, 3]))
        yield
    finally:
        g.pool, g.depth = outer, g.depth - 1


def _carries(g):
    values = [g.operand() for _ in range(g.pick([1, 1, 2, 3]))]
    return [Value(v.x, v.whole and (g.chance(0.6) or not v.is_float)) for v in values]


def _like(variables, values):
    return [Value(x, value.whole) for x, value in zip(variables, values, strict=True)]


@recipe(2)
def branch(g):
    values, test = _carries(g), g.operand(_is_whole)

    def arm():
        with _body(g, values):
            return [g.successor(value) for value in values]

    return _like(og.cond(og.sum(test.x) > 0, arm, arm), values)


@recipe(3)
def scan(g):
    values, stacked = _carries(g), []
    xs = g.operand(lambda value: value.shape and g.count(value.shape[:1]) <= 17)

    def step(carry, x):
        with _body(g, [Value(x, xs.whole), *(inner := _like(carry, values))]):
            stacked.append(g.operand())
            return [g.successor(value) for value in inner], stacked[-1].x

    carry, ys = og.scan(step, [value.x for value in values], xs.x, reverse=g.chance(0.3))
    return [Value(ys, stacked[-1].whole), *_like(carry, values)]


@recipe(2)
def repeat(g):
    values, trips = _carries(g), g.indices([], 4)

    def step(trip, *carry):
        with _body(g, [Value(trip, True), *(inner := _like(carry, values))]):
            return [trip + 1, *(g.successor(value) for value in inner)]

    start = [og.zeros([], "int64"), *(value.x for value in values)]
    return _like(og.while_loop(lambda trip, *_: trip < trips, step, start)[1:], values)
