"""Plants faults in the compiler, and sees random programs find each, by the check meant for it."""

import re
from dataclasses import replace

import pytest

import opgraph as og
from fuzz.campaign import Worker
from fuzz.sketch import shrunk, sketch_of
from opgraph.compiler.passes.merging import ValueNumbers
from opgraph.compiler.schedule import buffering
from opgraph.executor import schedule
from opgraph.executor.cpu.codegen import arithmetic, sweeps
from opgraph.executor.cpu.codegen.functions import exponential
from opgraph.executor.cpu.runtime.workspace import Workspace
from opgraph.framework.registry import op_class

MOST_PROGRAMS = 1000
WRONG_VALUE, OTHER_BITS = r"compiled, .* are wrong|is off by", "a saved copy on other threads"


def a_loop_runs_one_element_over(patch):
    segments = sweeps._SweepEmitter._segments

    def longer(self, var, span):
        segments(self, var, replace(span, stop=span.stop + 1) if type(span.stop) is int else span)

    patch(sweeps._SweepEmitter, "_segments", longer)
    return r"(reads outside|writes past the end of) \w+ buffer"


def a_buffer_is_freed_a_step_early(patch):
    right = schedule.lifetimes

    def lifetimes(steps):
        return {b: (born, max(born, dies - 1)) for b, (born, dies) in right(steps).items()}

    patch(schedule, "lifetimes", lifetimes)
    return "nothing has written"


def an_update_sees_another(patch):
    patch(buffering, "_safe_commits", lambda commits, in_loop: commits)
    return WRONG_VALUE


def ops_that_differ_in_a_number_are_merged(patch):
    comparable = ValueNumbers._comparable
    patch(ValueNumbers, "_comparable", lambda self, x: type(x) is float or comparable(self, x))
    return WRONG_VALUE


def maximum_drops_a_nan(patch):
    function = arithmetic._float_function

    def fast(f, name, operands):
        if name in ("maximum", "minimum"):
            return f.intrinsic(f"{name[:3]}num", *operands)
        return function(f, name, operands)

    patch(arithmetic, "_float_function", fast)
    return "for nan"


def exp_is_good_to_only_five_digits(patch):
    patch(exponential, "_EXP", (1, 1, 0.4999, *exponential._EXP[3:]))
    return WRONG_VALUE


def the_setup_goes_stale(patch):
    patch(og.Scope, "changed_since", lambda *_: frozenset())
    return WRONG_VALUE


def threads_lose_the_last_chunk_of_a_product(patch):
    lay_out = Workspace.lay_out

    def short(self, sizes):
        total = lay_out(self, sizes)
        for tiles in self.assembly.sections.by_bound[()].tilings:
            self.slots[tiles.chunks] -= self.threads > 1 and self.slots[tiles.chunks] > 1
        return total

    patch(Workspace, "lay_out", short)
    return OTHER_BITS


def a_gradient_rule_is_wrong(patch):
    patch(op_class("tanh"), "grad", lambda self, g, out, x: g * (1 - out))
    return "differences give"


def a_file_loses_the_seed(patch):
    load = og.load

    def forgetful(path):
        program = load(path)
        program.seed = 0
        return program

    patch(og, "load", forgetful)
    return OTHER_BITS


# With the trait that a program needs to show the fault. Leaving out the others saves time.
FAULTS = {
    a_loop_runs_one_element_over: None,
    a_buffer_is_freed_a_step_early: None,
    an_update_sees_another: "updates",
    ops_that_differ_in_a_number_are_merged: None,
    maximum_drops_a_nan: "specials",
    exp_is_good_to_only_five_digits: None,
    the_setup_goes_stale: None,
    threads_lose_the_last_chunk_of_a_product: "scaled_down",
    a_gradient_rule_is_wrong: "gradients",
    a_file_loses_the_seed: None,
}


@pytest.mark.parametrize("plant", FAULTS)
def test_a_planted_fault_is_found(plant, monkeypatch):
    symptom = plant(monkeypatch.setattr)
    with Worker() as worker:
        for tried, sketch in enumerate(map(sketch_of, range(MOST_PROGRAMS)), 1):
            failure = FAULTS[plant] in (None, *sketch.traits) and worker.attempt(sketch)[1]
            if failure and re.search(symptom, failure):
                print(f"found within {tried} seeds")
                return
    pytest.fail(f"{MOST_PROGRAMS} seeds have not found it")


def test_a_failure_shrinks(monkeypatch):
    a_loop_runs_one_element_over(monkeypatch.setattr)
    with Worker() as worker:
        long = (seed for seed in range(MOST_PROGRAMS) if len(sketch_of(seed).steps) > 4)
        seed = next(seed for seed in long if worker.attempt(sketch_of(seed))[1])
        small = shrunk(seed, lambda sketch: worker.attempt(sketch)[1])
    assert len(small.steps) == 1 and len(small.traits) <= 1
