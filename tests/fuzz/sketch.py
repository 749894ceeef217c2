"""The hypothesis strategy. It draws sketches: short descriptions, each of one program."""

import hashlib
import random
from dataclasses import dataclass
from unittest import mock

import hypothesis
from hypothesis import strategies as st
from hypothesis.internal.conjecture import providers

from .recipes import WEIGHTS
from .rows import ROWS

# Around the widths of vectors, tiles, chunks and blocks.
SMALL = (2, 2, 3, 3, 1, 4, 4, 5, 6, 7, 8, 9, 10, 12)
MEDIUM = (13, 15, 16, 17, 24, 31, 32, 33, 48, 63, 64, 65, 96, 127, 128, 130)
LARGE = (191, 193, 256, 383, 385, 513, 770, 1025, 2048, 2049, 4100, 9000, 40000)
FLOATS = ["float32"] * 8 + ["float64", "float32 float64", "float32 float16", "float32 bfloat16"]
MACHINES = ("host", "avx2", "sse4", "avx512", "amx", "neon")
TRAITS = {  # with their chances, in tenths
    "named": 5,  # Some sizes are named dims.
    "aliases": 2,  # Some dims are equal, but only the run shows it.
    "empty": 1,
    "specials": 2,  # NaN and the infinities
    "gradients": 5,
    "updates": 4,
    "refetches": 2,  # The last run has another fetch list.
    "scaled_down": 5,  # The compiler cuts small programs up as it otherwise does large ones.
}


@dataclass(frozen=True)
class Sketch:
    """A step names a recipe or a row of the op table, and seeds its choice of operands and options.

    Any list of steps makes a well-typed program, so a failing sketch can be shrunk freely.
    """

    steps: tuple[tuple[str, int], ...]
    sizes: tuple[int, ...] = (2, 3)
    floats: str = "float32"
    traits: tuple[str, ...] = ()
    machine: str = "host"
    seed: int = 0  # of the first inputs, the gradients, the updates, the fetches and the feeds


def _step_name(number):
    """One in four is a row. A new row in the table changes next to no sketch."""
    if number % 4 == 3:
        return max(ROWS, key=lambda name: hashlib.sha1(f"{number} {name}".encode()).digest())
    return random.Random(number).choices(list(WEIGHTS), list(WEIGHTS.values()))[0]


# Hypothesis favours the start of a long range, but draws a short one evenly.
_DIGITS = st.sampled_from(range(128))
_SEEDS = st.builds(lambda high, low: 128 * high + low, _DIGITS, _DIGITS)
_STEP = st.tuples(_SEEDS.map(_step_name), _SEEDS)
_STEPS = st.lists(_STEP, min_size=1, max_size=7)
_SIZES = st.one_of(
    st.lists(st.sampled_from(sizes), min_size=2, max_size=5)
    for sizes in (SMALL, SMALL + MEDIUM, SMALL + MEDIUM, SMALL + LARGE)
)
_TENTHS = st.sampled_from(range(10, 0, -1))


@st.composite
def sketches(draw):
    steps = draw(_STEPS)
    # A program that repeats a few kinds of step meets their combinations much sooner.
    again = draw(st.lists(_SEEDS, max_size=4)) if draw(_TENTHS) <= 3 else []
    return Sketch(
        steps=(*steps, *((steps[seed % len(steps)][0], seed) for seed in again)),
        sizes=tuple(draw(_SIZES)),
        floats=draw(st.sampled_from(FLOATS)),
        traits=tuple(name for name, chance in TRAITS.items() if draw(_TENTHS) <= chance),
        machine=draw(st.sampled_from(MACHINES)),
        seed=draw(_SEEDS),
    )


def _search(seed, condition, phases):
    """Hypothesis begins with the simplest sketch of all. The one after that is the seed's."""
    settings = hypothesis.settings(
        max_examples=2,
        phases=phases,
        database=None,
        deadline=None,
        derandomize=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    # It would mix in the numbers of whatever modules are imported, and so give another sketch.
    with mock.patch.object(providers, "_get_local_constants", providers.Constants):
        return hypothesis.find(sketches(), condition, settings=settings, random=random.Random(seed))


def sketch_of(seed):
    simplest = {}
    return _search(
        seed, lambda x: x != simplest.setdefault("sketch", x), [hypothesis.Phase.generate]
    )


def shrunk(seed, fails):
    """The smallest sketch that hypothesis finds from the seed's, on which `fails` still holds."""
    return _search(seed, fails, [hypothesis.Phase.generate, hypothesis.Phase.shrink])
