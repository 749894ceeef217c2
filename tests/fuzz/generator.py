"""Builds the program that a sketch stands for."""

import math
import random
import warnings
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

import opgraph as og
from opgraph.framework.types import dims
from opgraph.framework.types.dtypes import as_dtype, converted, is_float

from .recipes import RECIPES, Unfit, Value
from .rows import ROWS, use_row

INTEGERS = ("bool", "uint8", "int8", "int16", "int32", "int64")
ATTEMPTS = 5  # at a step, before it is left out


@dataclass(frozen=True)
class Input:
    shape: tuple
    dtype: object
    whole: bool
    below: object = None  # of indices: the size that they stay under
    sample: object = None  # an array whose values it repeats


@dataclass(frozen=True)
class Derivative:
    loss: og.Variable
    gradients: dict  # by variable


class Generator:
    """Holds the program, what it needs fed, and its fetch lists. Recipes call its methods."""

    def __init__(self, sketch):
        self.sketch, self.random, self._steps = (
            sketch,
            random.Random(sketch.seed),
            deque(sketch.steps),
        )
        self.program, self.pool, self.states = og.Program(seed=sketch.seed), [], []
        self.inputs, self.stored = {}, {}  # the `Input` of each fed variable and of each state
        self.derivatives, self.is_smooth = [], True  # Not if an op's gradient is no derivative.
        self.depth, self._aliases, self._results = 0, {}, []
        self.most_elements = 300_000 if max(sketch.sizes) > 1000 else 40_000
        names = "nm"[: self.pick([1, 2]) * self.has("named")]
        self.dims = {name: max(self.pick(sketch.sizes), 2) for name in names}  # at their largest
        with og.program_guard(self.program), warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore", og.NoGradientWarning)
            self._build()

    def has(self, trait):
        return trait in self.sketch.traits

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, options):
        if not (options := list(options)):
            raise Unfit
        return self.random.choice(options)

    def some(self, options):
        return [option for option in options if self.chance(0.5)]

    def size(self):
        if self.has("empty") and self.chance(0.15):
            return 0
        if self.dims and self.chance(0.35):
            return dims.symbol(self.pick(self.dims))
        return self.pick(self.sketch.sizes if self.chance(0.8) else (1, 2, 3))

    def count(self, shape):
        """At most how many elements. A dim that the run binds is taken to be long."""
        shape = [dims.substitute(size, self._aliases) for size in shape]
        sizes = dict.fromkeys(dims.symbols_of(shape), 2000) | self.dims
        return math.prod(max(dims.evaluate(size, sizes), 1) for size in shape)

    def shape(self, rank=None):
        rank = self.pick([0, 1, 1, 2, 2, 2, 2, 3, 3, 3, 4]) if rank is None else rank
        shape = [self.size() for _ in range(rank)]
        while self.count(shape) > self.most_elements:
            shape[self.random.randrange(rank)] = self.pick([1, 2, 3, 5, 8])
        return tuple(shape)

    def float_dtype(self):
        return as_dtype(self.pick(self.sketch.floats.split()))

    def _data(self, spec):
        shape = tuple(dims.substitute(size, self._aliases) for size in spec.shape)
        spec = replace(spec, shape=shape, below=dims.substitute(spec.below, self._aliases))
        unknown = dims.symbols_of([*shape, spec.below]) - set(self.dims)
        if unknown or self.count(shape) > self.most_elements:
            raise Unfit
        name = f"input{len(self.inputs)}"
        self.inputs[name] = spec
        return og.data(name, [self._declared(size) for size in spec.shape], spec.dtype)

    def _declared(self, size):
        """Now and then a dim of its own, which only the run shows to equal `size`."""
        if not self.has("aliases") or size == 1 or self.chance(0.7):
            return size
        self._aliases[name := f"alias{len(self._aliases)}"] = size
        return name

    def indices(self, shape, size):
        return self._data(Input(tuple(shape), self.pick(["int64", "int64", "int32"]), True, size))

    def like(self, sample, shape):
        return self._data(Input(tuple(shape), sample.dtype, False, sample=sample))

    def codes(self, shape, dtype, kind):
        """Integers from all of their range, or mostly near its lowest."""
        ends, generator = np.iinfo(dtype), np.random.default_rng(self.pick(range(999)))
        spread = generator.random(997) ** self.pick([1, 1, 30]) * (ends.max + 1 - ends.min)
        sample = (spread.astype(int) + ends.min).astype(dtype)
        if kind == "data" or dims.symbols_of(shape) or self.count(shape) > self.most_elements:
            return self.like(sample, shape)
        array = np.resize(sample, shape)
        return og.constant(array) if kind == "constant" else _global_var(shape, dtype, array)

    def weights(self, shape):
        """Often a parameter that is never updated, with arithmetic on it that the setup can do."""
        if dims.symbols_of(shape) or self.chance(0.55):
            return self.shaped(shape)
        w = self.leaf(shape, kind="frozen")
        if self.chance(0.5):
            return w
        other = self.leaf([self.pick([1, size]) for size in shape], kind="frozen")
        return Value(self.pick([og.add, og.multiply])(w.x, other.x), w.whole and other.whole)

    def leaf(self, shape, dtype=None, kind=None):
        """A new input, constant or parameter. Some lie in memory with their axes permuted."""
        order = list(range(len(shape)))
        if self.chance(0.2):
            self.random.shuffle(order)
        spec = Input(tuple(shape[a] for a in order), dtype or self.float_dtype(), self.chance(0.75))
        kind = kind or self.pick(["data"] * 4 + ["state"] * 2 + ["frozen", "constant"])
        generator = np.random.default_rng(self.pick(range(999)))
        if kind == "data" or dims.symbols_of(shape) or self.count(shape) > self.most_elements:
            x = self._data(spec)
        elif kind == "constant":
            x = og.constant(draw(generator, spec, {}), spec.dtype)
        else:
            make = og.create_parameter if is_float(as_dtype(spec.dtype)) else _global_var
            x = make(spec.shape, spec.dtype, initializer=draw(generator, spec, {}))
            self.stored[x.name] = spec
        value = Value(x, spec.whole or not is_float(x.dtype))
        self.states += [value] * (kind == "state" and x.name in self.stored)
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

    def grow(self, count):
        """Take the sketch's next steps. Each draws by itself, so that any can be left out."""
        outer = self.random
        while self._steps and (count := count - 1) >= 0:
            name, seed = self._steps.popleft()
            self.random = random.Random(f"{name} {seed}")
            self._attempt(RECIPES.get(name) or partial(use_row, case=ROWS[name]))
        self.random = outer

    def _attempt(self, recipe):
        for _ in range(ATTEMPTS):
            try:
                made = recipe(self)
            except Unfit:
                self.leaf(self.shape())
                continue
            except (og.ShapeError, og.DTypeError, og.ArgumentError, og.ProgramError):
                continue
            made = [made] if isinstance(made, Value) else made
            if all(self.count(value.shape) <= self.most_elements for value in made):
                self.pool += made
                self._results += made * (not self.depth)
                return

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
        if (last := self.pool[-1]) is not new and self.chance(0.8 if self.depth else 0.3):
            if last.whole:  # So a body's work counts, whatever its shape.
                x = x + og.sum(last.x) % 3
            elif last.is_float and not old.whole:
                x = x + og.tanh(og.mean(last.x))
        return og.cast(x, old.x.dtype)

    def _build(self):
        self.leaf(self.shape(), self.pick(INTEGERS) if self.chance(0.12) else None)
        self.grow(len(self._steps))
        read = {x for op in self.program.global_block().ops for x in op.inputs}
        ends = [value for value in self._results if value.x not in read][-4:] or self.pool[-1:]
        fetches = [value.x for value in ends]
        for _ in range(self.pick([1, 1, 2]) * self.has("gradients")):
            fetches += self._differentiate()
        if self.has("updates") and self.derivatives and self.chance(0.5):
            self._train()
        for state in self.states if self.has("updates") else ():
            if state.x not in self.program.global_block().writes and self.chance(0.8):
                with suppress(Unfit):
                    self._update(state)
        others = self.random.sample(self.pool, min(len(self.pool), 4))
        self.fetch_lists = [fetches, [*(value.x for value in others), *self.some(fetches)]]

    def _train(self):
        loss, gradients = self.derivatives[0].loss, self.derivatives[0].gradients
        optimizer = self.pick([
            og.optimizer.SGD(0.5), og.optimizer.SGD(0.25, momentum=0.5), og.optimizer.Adam(0.1),
        ])  # fmt: skip
        if trained := [v.x for v in self.states if gradients.get(v.x) is not None]:
            optimizer.minimize(loss, trained)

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
        """Gives a few gradients. A second call mostly differentiates those of the first."""
        try:
            y = self.operand(lambda value: value.is_float)
            loss = og.sum(y.x * self.partner(y.shape).x)
        except Unfit:
            return []
        inputs = [v.x for v in self.pool if v.is_float and (not v.x.op or self.chance(0.3))]
        pairs = zip(inputs, og.gradients([loss], inputs) if inputs else [], strict=True)
        self.derivatives.append(Derivative(loss, dict(pairs)))
        found = [x for x in self.derivatives[-1].gradients.values() if x is not None]
        found = self.random.sample(found, min(len(found), 3))
        self.pool += [Value(x, False) for x in found]
        return found


def _global_var(shape, dtype, initializer):
    return og.create_global_var(shape, initializer, dtype)


def draw(generator, spec, sizes, specials=False):
    """An array for an input. Its values fit float32, and whole ones make most arithmetic exact."""
    shape = [max(size, 0) for size in dims.evaluate_shape(spec.shape, sizes)]
    if spec.sample is not None:
        array = np.resize(spec.sample, shape)
    elif spec.below is not None:
        array = generator.integers(0, max(dims.evaluate(spec.below, sizes), 1), shape)
    elif spec.whole or not is_float(as_dtype(spec.dtype)):
        array = generator.integers(-3, 4, shape)
    else:
        array = generator.standard_normal(shape, np.float32)
    array = converted(np.array(array), as_dtype(spec.dtype))
    if specials and is_float(array.dtype) and array.size and generator.random() < 0.5:
        array.flat[generator.integers(array.size)] = generator.choice([np.nan, np.inf, -np.inf])
    return array
