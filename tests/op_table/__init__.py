"""The op table: the rows that drive every op test.

Each module here that has a list `ROWS` of `Case`s and `Refusal`s is found automatically.
tests/ops/test_table.py runs the rows, and tests/peers/test_ops.py checks them against PyTorch.
"""

import importlib
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

import opgraph as og

NAN, INF = float("nan"), float("inf")
SPECIAL = np.array([NAN, INF, -INF, 0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 1.5, 2.0, -2.5, 30.0])


@dataclass(frozen=True)
class Case:
    """One use of an op. Its float64 inputs are fed as float32 too; others keep their dtype."""

    name: str
    build: Callable  # (*variables) -> a variable, or a tuple or list of them
    inputs: Sequence  # arrays, or what np.asarray takes
    # (*arrays) -> the value, without opgraph. It gets float64, and float64 results stand for the
    # dtype under test. Results of any other dtype must have exactly the op's.
    reference: Callable | None
    torch: Callable | None = None  # (the torch module, *tensors) -> the value
    named: Sequence[int] = ()  # the inputs whose leading dim may be declared as the one name "n"
    # More lists of inputs (NaN, infinities, ties, kinks, empty), for everything but finite
    # differences and the reference. With `named`, those that differ only in "n" share a plan.
    edges: Sequence[Sequence] = ()
    smooth: bool = True  # whether it has a float output for which finite differences hold
    fixed: Sequence[int] = ()  # float inputs whose gradient is not taken
    gradients: Sequence | None = None  # of the sum of the outputs, for each differentiated input
    verify: Callable | None = None  # (outputs, inputs) asserts what a random op has no value for
    covers: Sequence[str] = ()  # ops that the row tests inside a composite, a body or a gradient
    runs: int = 1  # the value is that of the last run; each evaluation starts from fresh state


@dataclass(frozen=True)
class Refusal:
    """A bad use: building or running it must raise an `og.Error` that holds all of `words`."""

    name: str
    build: Callable
    inputs: Sequence  # float64 is fed as float32
    words: Sequence[str]
    named: Sequence[int] = ()


def alike(name, expression, inputs, reference=None, **options):
    """The case of `expression(module, *inputs)`, which reads the same in opgraph and in PyTorch.

    Without a `reference`, it reads the same in NumPy too.
    """
    reference = reference or partial(expression, np)
    return Case(name, partial(expression, og), inputs, reference, expression, **options)


def same_name(name, inputs, reference=None, **options):
    """The case of the function `name` on `inputs`, by `alike`."""
    return alike(name, lambda m, *xs: getattr(m, name)(*xs), inputs, reference, **options)


def normal(*shape, seed=0):
    """Normal values that float32 holds exactly. Equal shapes need other seeds to differ."""
    values = np.random.default_rng([seed, *shape]).standard_normal(shape)
    return values.astype("float32").astype("float64")


def uniform(low, high, *shape, seed=0):
    values = np.random.default_rng([seed, 1, *shape]).uniform(low, high, shape)
    return values.astype("float32").astype("float64")


def positive(*shape, seed=0):
    return uniform(0.3, 3, *shape, seed=seed)


def integers(low, high, *shape, seed=0, dtype="int64"):
    """Integers from `low` up to but not including `high`."""
    return np.random.default_rng([seed, 2, *shape]).integers(low, high, shape).astype(dtype)


def booleans(*shape, seed=0):
    return integers(0, 2, *shape, seed=seed, dtype="bool")


def all_pairs(values=SPECIAL):
    """Two vectors that pair each of `values` with each."""
    return [np.repeat(values, len(values)), np.tile(values, len(values))]


def rows(kind):
    """The rows of all families that are of the class `kind`, by "family.name"."""
    found = {}
    for module in pkgutil.iter_modules(__path__):
        for row in getattr(importlib.import_module(f"{__name__}.{module.name}"), "ROWS", ()):
            if isinstance(row, kind):
                key = f"{module.name}.{row.name}"
                assert key not in found, f"two rows are named {key}"
                found[key] = row
    return found
