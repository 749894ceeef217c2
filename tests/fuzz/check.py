"""Runs a sketch's program in every way, and compares. Each check tallies what it has looked at."""

import os
import tempfile
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np
from instructions import modelled, with_unit
from op_table.harness import op_types
from verifying import plans_of, verify_every_pass

import opgraph as og
from opgraph.executor.cpu import host
from opgraph.executor.cpu.host import host_target
from opgraph.executor.cuda.target import cuda_target

from .fences import fenced_copy, strict_memory
from .generator import Generator, draw
from .values import Step, check_gradients, check_values

SCALED_DOWN = {
    "compiler.schedule.groups.SHORTEST_CHUNK": 2,
    "compiler.schedule.nests.ENOUGH_ROWS": 2,
    "compiler.schedule.nests.SMALL": 4,
    "compiler.schedule.products.LEAST_PER_PART": 8,
    "compiler.schedule.transposes.FEWEST_ELEMENTS": 16,
    "compiler.schedule.transposes.FEWEST_IN_TILES": 16,
    "compiler.schedule.transposes.SHORTEST_SIDE": 2,
    "executor.cpu.claims.winograd.FEWEST_CHANNELS": 1,
    "executor.cpu.claims.winograd.SHORTEST_SIDE": 1,
    "executor.cpu.codegen.products.contraction.CHUNK_WORK": 100,
    "executor.cpu.codegen.products.routine.DEEPEST": 8,
    "compiler.ir.contracting.THIN": 2,
    "compiler.schedule.scatters.FEW_STEPS": 1,
    "compiler.schedule.scatters.PIECE": 3,
    "compiler.schedule.splitting.LONG_ROW": 4,
    "compiler.schedule.splitting.LONGEST_ROW": 8,
    "compiler.schedule.splitting.MANY_ELEMENTS": 16,
    "compiler.schedule.splitting.SHORTEST_OWN": 2,
    "compiler.schedule.splitting.SHORTEST_SHARED": 4,
    "executor.cuda.claims.scans.SHORT": 2,
    "executor.cuda.claims.selection.SMALLEST_GROUP": 1,
    "executor.cuda.codegen.elements.ENOUGH_THREADS": 1,
    "executor.cuda.codegen.elements.MOST_BLOCKS": 3,
    "executor.cuda.codegen.teams.MANY_ROWS": 4,
}
SCALED_DOWN_TARGET = {"chunk_work": 100, "fewest_rows": 2, "first_cache": 0, "shared_memory": 342}


def check(sketch, gpu=None):
    """Raises at a fault, and else gives the tally. With an executor for a `gpu`, checks that."""
    verify_every_pass()
    made = Generator(sketch)
    tally = Counter({"programs" if gpu else f"programs for {sketch.machine}": 1})
    with settings_of(sketch), np.errstate(all="ignore"):
        main = Runner(made.program, gpu or og.Executor(threads=1), _debug_mode)
        twin = gpu is None and Runner(
            _saved_copy(made.program), og.Executor(threads=2 + sketch.seed % 2), strict_memory
        )
        for number, (feed, fetches, changes) in enumerate(runs_of(made)):
            for runner in filter(None, (main, twin)):
                runner.change(changes, by_program=(number, sketch.seed % 3) == (2, 0))
            step = Step(made.program, feed, fetches, number)
            found = main.run(step)
            if twin:
                _assert_same_bits(found, twin.run(step))
                tally["runs with the same bits, saved and on other threads"] += 1
            check_values(step, found, tally)
            if not (number or gpu or isinstance(found, og.Error)):
                tally.update(f"op {name}" for name in op_types(step.plan.ops))
                check_gradients(step, made.derivatives * made.is_smooth, tally)
    plans = [plan for plan in plans_of(made.program) if hasattr(plan, "loops")]
    tally["programs with a setup"] = int(any(plan.loops.setup for plan in plans))
    tally["programs with Winograd's method"] = int(
        any(x.name == "winograd" for plan in plans for x in plan.claims)
    )
    return tally


class Runner:
    def __init__(self, program, executor, context):
        self._program, self._executor, self._context = program, executor, context

    def run(self, step):
        with self._context():
            return step.outcome(self._executor, self._program, self._program.scope)

    def change(self, arrays, by_program):
        """New values for state, of which a plan may keep what its setup computed."""
        if not by_program:
            self._program.scope.update(arrays)
            return
        with og.program_guard(other := og.Program()):
            for name, array in arrays.items():
                og.assign(og.create_global_var(array.shape, 0, array.dtype, name), array)
        self._executor.run(other, scope=self._program.scope)


def runs_of(made):
    """For three runs: the feed, the fetches, and what is set in the scope beforehand."""
    generator, specials = np.random.default_rng(made.sketch.seed), made.has("specials")
    for number in range(3):
        sizes = {
            name: int(generator.choice([0, 1, most - 1, *generator.integers(1, most, 2)]))
            for name, most in made.dims.items()
        }
        feed = {
            name: draw(generator, spec, sizes if number else made.dims, specials and number)
            for name, spec in made.inputs.items()
        }
        changes = {
            name: draw(generator, spec, {}, specials)
            for name, spec in made.stored.items()
            if number and generator.random() < 0.4
        }
        feed = {name: fenced_copy(array, at_end=number != 1) for name, array in feed.items()}
        yield feed, made.fetch_lists[number == 2 and made.has("refetches")], changes


def machine_for(name):
    """That instruction set, or if the host lacks it, the host's with its vectors and tiles."""
    try:
        return (
            host.host_target()
            if name == "host"
            else replace(host._target(name), claims=host_target().claims)
        )
    except og.DeviceError:
        return with_unit(host.host_target(), name)


@contextmanager
def settings_of(sketch):
    changes = SCALED_DOWN_TARGET if "scaled_down" in sketch.traits else {}
    machine, gpu = (replace(x, **changes) for x in (machine_for(sketch.machine), cuda_target()))
    with ExitStack() as stack:
        if machine.features and sketch.machine != "host":  # It is the host in another's place.
            stack.enter_context(modelled())
        stack.enter_context(mock.patch.object(host, "host_target", lambda: machine))
        stack.enter_context(mock.patch("opgraph.executor.cuda.target.cuda_target", lambda _: gpu))
        for name, value in SCALED_DOWN.items() if "scaled_down" in sketch.traits else ():
            stack.enter_context(mock.patch(f"opgraph.{name}", value))
        yield


def _debug_mode():
    return mock.patch.dict(os.environ, OPGRAPH_DEBUG_MEMORY="1")


def _saved_copy(program):
    with tempfile.TemporaryDirectory() as folder:
        og.save(program, f"{folder}/program.opg")
        return og.load(f"{folder}/program.opg")


def _assert_same_bits(found, again):
    what = "a saved copy on other threads differs"
    if isinstance(found, og.Error) or isinstance(again, og.Error):
        assert str(found) == str(again), f"{what}: {again!r:.300} for {found!r:.300}"
        return
    for name, array in found.items():
        assert array.tobytes() == again[name].tobytes(), f"{what} in {name}"
