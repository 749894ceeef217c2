"""Builds the random program that a seed stands for."""

import math
import random
import warnings
from dataclasses import dataclass

import numpy as np

import opgraph as og
from opgraph.framework import dims

from .recipes import RECIPES, Unfit, Value

# Around the widths of vectors, tiles, chunks and blocks.
SMALL = (1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 9, 10, 12)
MEDIUM = (13, 15, 16, 17, 24, 31, 32, 33, 48, 63, 64, 65, 96, 127, 128, 130)
LARGE = (191, 193, 256, 383, 385, 513, 770, 1025, 2048, 2049, 4100, 9000, 40000)
INTEGERS = ("bool", "uint8", "int8", "int16", "int32", "int64")
MOST_ELEMENTS = 400_000


@dataclass(frozen=True)
class Input:
    shape: tuple
    dtype: str
    whole: bool
    below: object = None  # of indices: the size that they stay under


class Generator:
    """With `wide`, it builds the same program with float64 in place of float32."""

    def __init__(self, seed, wide=False):
        self.random = random.Random(seed)
        self.program, self.inputs, self.pool, self.states = og.Program(seed=seed), {}, [], []
        self.depth, self._wide = 0, wide
        self._sizes = self.pick([SMALL, SMALL + MEDIUM, SMALL + MEDIUM, SMALL + MEDIUM + LARGE])
        self._empty, self._has_aliases, self._aliases = self.chance(0.06), self.chance(0.2), {}
        self._floats = self.pick([["float32"]] * 4 + [["float64"], ["float32", "float64"]])
        self.has_specials = self.chance(0.12)
        names = "nm"[: self.pick([0, 0, 1, 2])]
        self.dims = {name: max(self.pick(self._sizes), 2) for name in names}  # at their largest
        self._favourites = [self.pick(self._sizes) for _ in range(2)]
        # A program that repeats a few kinds of step meets their combinations much sooner.
        kinds = self.random.sample(list(RECIPES), self.pick([3, 5, 8, len(RECIPES)]))
        self._weights = [weight + 40 * (kind in kinds) for kind, weight in RECIPES.items()]
        with og.program_guard(self.program), warnings.catch_warnings():
            warnings.simplefilter("ignore", og.NoGradientWarning)
            self._build()

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, options):
        if not (options := list(options)):
            raise Unfit
        return self.random.choice(options)

    def some(self, options):
        return [option for option in options if self.chance(0.5)]

    def size(self):
        if self._empty and self.chance(0.15):
            return 0
        if self.dims and self.chance(0.35):
            return dims.symbol(self.pick(self.dims))
        return self.pick(self._favourites if self.chance(0.4) else self._sizes)

    def count(self, shape):
        """At most how many elements. A dim that the run binds is taken to be long."""
        shape = [dims.substitute(size, self._aliases) for size in shape]
        sizes = dict.fromkeys(dims.symbols_of(shape), 2000) | self.dims
        return math.prod(max(dims.evaluate(size, sizes), 1) for size in shape)

    def shape(self, rank=None):
        rank = self.pick([0, 1, 1, 2, 2, 2, 2, 3, 3, 3, 4]) if rank is None else rank
        shape = [self.size() for _ in range(rank)]
        while self.count(shape) > MOST_ELEMENTS:
            shape[self.random.randrange(rank)] = self.pick(SMALL)
        return tuple(shape)

    def float_dtype(self):
        dtype = self.pick(self._floats)
        return "float64" if self._wide else dtype

    def _data(self, spec):
        shape = tuple(dims.substitute(size, self._aliases) for size in spec.shape)
        spec = Input(shape, spec.dtype, spec.whole, dims.substitute(spec.below, self._aliases))
        unknown = dims.symbols_of([*shape, spec.below]) - set(self.dims)
        if unknown or self.count(shape) > MOST_ELEMENTS:
            raise Unfit
        name = f"input{len(self.inputs)}"
        self.inputs[name] = spec
        return og.data(name, [self._declared(size) for size in spec.shape], spec.dtype)

    def _declared(self, size):
        """Now and then a dim of its own, which only the run shows to equal `size`."""
        if not self._has_aliases or size == 1 or self.chance(0.7):
            return size
        self._aliases[name := f"alias{len(self._aliases)}"] = size
        return name

    def indices(self, shape, size):
        return self._data(Input(tuple(shape), self.pick(["int64", "int64", "int32"]), True, size))

    def leaf(self, shape, dtype=None):
        """A new input, constant or parameter. Some lie in memory with their axes permuted."""
        order = list(range(len(shape)))
        if self.chance(0.2):
            self.random.shuffle(order)
        spec = Input(tuple(shape[a] for a in order), dtype or self.float_dtype(), self.chance(0.75))
        kind, seed = self.pick(["data"] * 4 + ["state"] * 2 + ["constant"]), self.pick(range(999))
        if kind == "data" or dims.symbols_of(shape) or self.count(shape) > MOST_ELEMENTS:
            x = self._data(spec)
        elif kind == "constant":
            x = og.constant(draw(np.random.default_rng(seed), spec, {}))
        else:
            array = draw(np.random.default_rng(seed), spec, {})
            make = og.create_parameter if spec.dtype not in INTEGERS else _global_var
            x = make(spec.shape, spec.dtype, initializer=array)
            self.states.append(Value(x, spec.whole and self.chance(0.5)))
            spec = Input(spec.shape, spec.dtype, self.states[-1].whole)
        value = Value(x, spec.whole or spec.dtype in INTEGERS)
        self.pool.insert(0, value)
        if order == sorted(order):
            return value
        return Value(og.transpose(x, np.argsort(order).tolist()), value.whole)

    def operand(self, test=lambda value: True):
        """Mostly a recent value, which makes chains; else an older one, which makes fan-out."""
        fitting = [value for value in self.pool if test(value)]
        return self.pick(fitting[-2:] if self.chance(0.65) else fitting)

    def partner(self, shape, whole=False):
        """A value that broadcasts to `shape`."""

        def fits(value):
            pairs = zip(value.shape[::-1], shape[::-1], strict=False)
            aligned = len(value.shape) <= len(shape) and all(a in (1, b) for a, b in pairs)
            return aligned and (value.whole or not whole)

        if self.chance(0.6) and (fitting := [value for value in self.pool if fits(value)]):
            return self.pick(fitting)
        kept = shape[self.pick([0, 0, *range(len(shape) + 1)]) :]
        value = self.leaf([1 if self.chance(0.2) else size for size in kept])
        if not fits(value):
            raise Unfit
        return value

    def shaped(self, shape):
        """A float value of just this shape."""
        fitting = [value for value in self.pool if value.shape == tuple(shape) and value.is_float]
        return self.pick(fitting) if fitting and self.chance(0.6) else self.leaf(shape)

    def grow(self, steps):
        for _ in range(20 * steps):
            try:
                made = self.random.choices(list(RECIPES), self._weights)[0](self)
            except (Unfit, og.ShapeError, og.DTypeError, og.ArgumentError):
                continue
            made = [made] if isinstance(made, Value) else made
            if all(self.count(value.shape) <= MOST_ELEMENTS for value in made):
                self.pool += made
                if not (steps := steps - 1):
                    break

    def successor(self, old):
        """A next value for state or a carry. It is whole if that was, and it stays bounded."""
        fitting = [value for value in (old, *self.pool) if value.shape == old.shape]
        new = self.pick(fitting[-2:] if self.chance(0.7) else fitting)
        x = new.x
        if len(old.shape) == 2 and old.shape[0] == old.shape[1] and self.chance(0.3):
            x = og.transpose(x, [1, 0])
        elif old.shape and self.chance(0.15):
            x = og.flip(x, self.pick(range(len(old.shape))))
        if old.whole and not new.whole:
            x = og.roll(old.x, 1) if old.shape else old.x
        elif self.chance(0.5) and new.is_float:
            x = og.clip(x, -3, 3) if old.whole else og.tanh(x)
        elif self.chance(0.3) and old.is_float and not old.whole:
            x = old.x + og.tanh(og.mean(og.cast(self.operand().x, old.x.dtype)))
        return og.cast(x, old.x.dtype)

    def _build(self):
        for _ in range(self.pick([1, 1, 2])):
            self.leaf(self.shape(), self.pick(INTEGERS) if self.chance(0.12) else None)
        self.grow(self.pick([2, 3, 4, 6, 8, 12]))
        last = self.pool[-1:]
        for _ in range(self.pick([0, 0, 1, 1, 2])):
            self._differentiate()
        if self.chance(0.6):
            for state in self.states:
                if self.chance(0.8):
                    self._update(state)
        self.fetch_lists = [
            [value.x for value in (*last, *self.pool[-3:])],
            [value.x for value in self.some(self.pool) + self.pool[-1:]],
        ]

    def _update(self, state):
        new = self.successor(state)
        if state.shape and state.shape[0] and self.chance(0.3):
            rows = self.indices([self.pick([1, 3, state.shape[0]])], state.shape[0])
            new = og.index_add(state.x, 0, rows, og.index_select(new, 0, og.flip(rows, 0)))
        tests = [value.x for value in self.pool if value.whole]
        if tests and self.chance(0.15):
            og.cond(og.sum(self.pick(tests)) > 0, lambda: og.assign(state.x, new), lambda: new)
        else:
            og.assign(state.x, new)

    def _differentiate(self):
        try:
            y = self.operand(lambda value: value.is_float)
            weights = self.partner(y.shape)
        except Unfit:
            return
        inputs = [value.x for value in self.pool if value.is_float and self.chance(0.6)]
        found = og.gradients([og.sum(y.x * weights.x)], inputs) if inputs else []
        self.pool += [Value(x, False) for x in found if x is not None]


def _global_var(shape, dtype, initializer):
    return og.create_global_var(shape, initializer, dtype)


def draw(generator, spec, sizes, specials=False):
    """An array for an input. Its values fit float32, and whole ones make most arithmetic exact."""
    shape = [max(size, 0) for size in dims.evaluate_shape(spec.shape, sizes)]
    if spec.below is not None:
        array = generator.integers(0, max(dims.evaluate(spec.below, sizes), 1), shape)
    elif spec.whole or spec.dtype in INTEGERS:
        array = generator.integers(-3, 4, shape)
    else:
        array = generator.standard_normal(shape, np.float32)
    array = np.asarray(array).astype(spec.dtype)
    if specials and spec.dtype not in INTEGERS and array.size and generator.random() < 0.5:
        array.flat[generator.integers(array.size)] = generator.choice([np.nan, np.inf, -np.inf])
    return array
