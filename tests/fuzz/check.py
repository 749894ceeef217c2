"""Runs a seed's program on both paths, and compares."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np

import opgraph as og
from opgraph.compiler.graph import prune, verify
from opgraph.compiler.pipeline import GRAPH_PASSES
from opgraph.executor.plan import Plan

from .generator import Generator, draw
from .memory import fenced_copy, strict_memory

# With these limits, small programs are cut up in the ways that otherwise only large ones are.
SCALED_DOWN = {
    "compiler.groups.CHUNK_WORK": 100,
    "compiler.groups.FEWEST_ROWS": 2,
    "compiler.nests.ENOUGH_ROWS": 2,
    "compiler.nests.SMALL": 4,
    "compiler.products.LEAST_PER_PART": 8,
    "compiler.transposes.FEWEST_ELEMENTS": 16,
    "executor.cpu.contraction.CHUNK_WORK": 100,
    "executor.cpu.contraction.DEEPEST": 8,
    "executor.cpu.contraction.FIRST_CACHE": 0,
}


class Runner:
    """One way of running a program, with state of its own."""

    def __init__(self, made, **options):
        self._made, self._exe, self._scope = made, og.Executor(**options), og.Scope()

    def run(self, number, feed, fetches):
        """The fetches and the state afterwards, by name; or the refusal."""
        made, self._made.program.runs = self._made, number
        fetch_list = made.fetch_lists[fetches]
        try:
            results = self._exe.run(made.program, feed, fetch_list, self._scope)
        except og.Error as error:
            return error
        states = {f"state {s.x.name}": self._scope.storage(s.x).copy() for s in made.states}
        return {f"fetch {at}, {fetch_list[at].name}": x for at, x in enumerate(results)} | states


def check_seed(seed):
    """Gives the number of runs that were compared by value, and not refused."""
    made, compared = Generator(seed), 0
    _verify_passes(made)
    reference, wide = Runner(made, compile=False), Runner(Generator(seed, True), compile=False)
    alone, shared = Runner(made, threads=1), Runner(made, threads=2 + seed % 2)
    for number, (feed, fetches) in enumerate(runs_of(made, seed)):
        expected, exact = reference.run(number, feed, fetches), wide.run(number, feed, fetches)
        with strict_memory(), _limits(scaled_down=seed % 4 >= 2):
            found, again = alone.run(number, feed, fetches), shared.run(number, feed, fetches)
        where = f"seed {seed}, run {number}"
        if isinstance(expected, og.Error) or isinstance(found, og.Error):
            assert type(found) is type(expected), f"{where}: {found!r:.300} for {expected!r:.300}"
            continue
        for name, precise in zip(expected, exact.values(), strict=True):
            assert_as_close(found[name], expected[name], precise, f"{where}, {name}")
            same = np.array_equal(found[name], again[name], equal_nan=True)
            assert same, f"{where}: {name} depends on the threads"
        compared += 1
    return compared


@contextmanager
def _limits(scaled_down):
    with ExitStack() as stack:
        for name, value in SCALED_DOWN.items() if scaled_down else ():
            stack.enter_context(mock.patch(f"opgraph.{name}", value))
        yield


def runs_of(made, seed):
    """Feeds for three runs, each with the number of its fetch list."""
    generator = np.random.default_rng(seed)
    for number in range(3):
        sizes = {
            name: int(generator.choice([0, 1, most, generator.integers(1, most + 1)]))
            for name, most in made.dims.items()
        }
        sizes = sizes if number else made.dims
        feed = {
            name: fenced_copy(draw(generator, spec, sizes, made.has_specials), number != 1)
            for name, spec in made.inputs.items()
        }
        yield feed, (seed + (number == 2 and seed % 3 == 0)) % 2


def _verify_passes(made):
    plan = Plan(made.program, made.fetch_lists[0])
    graph = prune(made.program.global_block(), [*plan.inputs, *plan.states], plan.fetches)
    for graph_pass in GRAPH_PASSES:
        verify(graph := graph_pass(graph))


def assert_as_close(found, expected, exact, what):
    """`found` must be about as close to the float64 run as the uncompiled one is."""
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape), what
    found, expected, exact = (x.astype(np.float64).ravel() for x in (found, expected, exact))
    if found.shape != exact.shape:
        exact = expected
    finite = np.isfinite(expected) & np.isfinite(exact)
    with np.errstate(invalid="ignore"):
        rounding = np.abs(expected - exact)[finite].max(initial=0)
        bound = 30 * rounding + 2e-5 * np.abs(exact[finite]).max(initial=1)
        wrong = finite & ~(np.abs(found - exact) <= bound)
    for kind in (np.isnan, np.isposinf, np.isneginf):
        wrong |= kind(expected) & kind(exact) & ~kind(found)
    at = np.flatnonzero(wrong)[:4]
    assert not wrong.any(), (
        f"{what}: {wrong.sum()} of {wrong.size} are wrong; at {at}, {found[at]} for {exact[at]}"
    )
