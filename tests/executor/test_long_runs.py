"""What a process that serves or trains for a long time relies on. benchmarks/limits.py has more."""

import contextlib
import ctypes
import gc
import itertools
import sys
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import opgraph as og
from opgraph.executor.cpu.host import host_target
from opgraph.executor.cpu.runtime import jit


def model(scale):
    """A program whose weights are yet to be initialized, and which gives 256 * scale * x."""
    with og.program_guard(og.Program()) as program:
        weights = og.create_parameter([256, 256], initializer=scale)
        (og.data("x", ["n", 256]) @ weights).named("y")
    return program


def test_threads_share_an_executor_from_the_first_run_of_their_programs(exe):
    programs, start = [model(scale) for scale in (1, 2, 3)], threading.Barrier(6)

    def work(number):
        start.wait()
        for turn in range(30):
            scale, rows = 1 + (number // 2 + turn) % 3, 1 + (number * turn) % 40
            feed = {"x": np.full((rows, 256), number, np.float32)}
            (found,) = exe.run(programs[scale - 1], feed, ["y"])
            np.testing.assert_array_equal(found, np.full((rows, 256), 256 * scale * number))

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(work, range(6)))


def test_no_thread_sees_state_that_is_half_initialized(monkeypatch):
    """The other thread comes just when the first has its memory, and has not yet filled it."""
    program, seen, allocate = model(5), [], og.framework.runtime.scope.aligned_empty
    (weights,) = program.parameters()

    def allocate_and_meet(*arguments):
        monkeypatch.undo()
        seen.append(program.scope.storage(weights))
        return allocate(*arguments)

    monkeypatch.setattr(og.framework.runtime.scope, "aligned_empty", allocate_and_meet)
    assert program.scope.storage(weights) is seen[0] and np.all(seen[0] == 5)


def test_steps_leave_nothing_behind(program, exe):
    x = og.data("x", ["n", 8])
    og.optimizer.Adam(1e-3).minimize(loss := og.sum(og.dropout(og.nn.Linear(8, 2)(x), 0.5)))

    def held_after(steps):
        for step in range(steps):
            exe.run(program, {"x": np.ones((1 + step % 5, 8), np.float32)}, [loss])
        gc.collect()
        sys._clear_type_cache()  # It keeps some thousand names alive.
        return tracemalloc.get_traced_memory()[0]

    held_after(5)
    tracemalloc.start()
    try:
        before, after = held_after(5), held_after(500 if exe.compile else 40)
    finally:
        tracemalloc.stop()
    assert after - before < 4000


def test_a_dropped_program_frees_its_state_and_its_code(exe, monkeypatch):
    libraries, load = [], jit.load.__wrapped__

    def load_and_note(*arguments):
        libraries.append(weakref.ref(library := load(*arguments)))
        return library

    exe.run(model(1), {"x": np.ones((1, 256))}, ["y"])
    monkeypatch.setattr(jit, "load", load_and_note)
    exe.run(program := model(2), {"x": np.ones((1, 256))}, ["y"])
    held = [weakref.ref(x) for x in (program, program.scope.storage(*program.parameters()))]
    del program
    gc.collect()
    assert bool(libraries) == exe.compile
    assert [reference() for reference in (*held, *libraries)] == [None] * (2 + len(libraries))


def test_an_engine_goes_with_the_last_of_its_code(monkeypatch):
    engines, create = [], jit.llvm.create_lljit_compiler

    def create_and_note(**options):
        engines.append(weakref.ref(engine := create(**options)))
        return engine

    monkeypatch.setattr(jit.llvm, "create_lljit_compiler", create_and_note)
    text = "define i64 @kernel() {\n  ret i64 7\n}"
    libraries = [jit.load.__wrapped__(text, host_target()) for _ in range(200)]
    kept = libraries[100]
    del libraries
    gc.collect()
    assert len(engines) >= 3 and sum(engine() is not None for engine in engines) == 2
    assert ctypes.CFUNCTYPE(ctypes.c_int64)(kept.address("kernel"))() == 7


def test_an_interrupt_at_any_line_leaves_all_updates_or_none(program, exe):
    first, second = og.create_global_var([], 0), og.create_global_var([], 0)
    og.assign(first, first + 1)
    og.assign(second, second + 1)
    exe.run(program)
    tracer, lines, interrupted = sys.gettrace(), 0, 0

    def interrupt(frame, event, _):
        nonlocal lines
        if event == "line" and frame.f_code.co_name == "run" and (lines := lines - 1) < 0:
            raise KeyboardInterrupt
        return interrupt

    for lines in range(150):  # noqa: B007
        sys.settrace(interrupt)
        try:
            exe.run(program)
        except KeyboardInterrupt:
            interrupted += 1
        finally:
            sys.settrace(tracer)
        assert program.scope[first] == program.scope[second] == program.scope.step
    assert 10 < interrupted < 150


@pytest.mark.parametrize(("size", "fewest", "most"), [(1, 2, 5), (2**21, 200, 201)])
def test_python_gets_a_turn_after_each_long_trip_of_a_loop(
    program, monkeypatch, size, fewest, most
):
    _, h = og.while_loop(lambda i, _: i < 200, lambda i, h: [i + 1, h + 1], [0, og.zeros([size])])
    exe, turns = og.Executor(), []
    assert exe.run(program, {}, [h])[0][-1] == 200
    (plan,) = program.plans.values()
    drive = plan.assembly.runtime.drive
    monkeypatch.setattr(
        plan.assembly.runtime, "drive", lambda *words: turns.append(1) or drive(*words)
    )
    exe.run(program, {}, [h])
    assert fewest <= len(turns) <= most


@pytest.mark.parametrize("index", [1, 99], ids=["sound", "failing"])
def test_an_interrupt_at_any_line_does_not_spoil_the_next_run(program, index):
    x, at = og.data("x", [4]), og.data("at", [], "int64")
    y = x[at] + og.sum(og.masked_select(x, x > 0) * og.masked_select(x, x < 0))
    exe, tracer, lines = og.Executor(), sys.gettrace(), 0

    def run(values, index=0):
        return exe.run(program, {"x": np.float32(values), "at": np.array(index)}, [y])

    def interrupt(frame, event, _):
        nonlocal lines
        if event == "line" and (lines := lines - 1) == 0:
            raise KeyboardInterrupt
        return interrupt if Path(frame.f_code.co_filename).stem in walking else None

    walking = ("plan", "execution", "workspace")
    for delay in itertools.count(1):
        assert run([1, -2, 3, -4]) == [-13]
        lines = delay
        sys.settrace(interrupt)
        with contextlib.suppress(KeyboardInterrupt, og.RunError):
            run([1, -2, 3, -4], index)
        sys.settrace(tracer)
        assert run([1, -2, 0, 0]) == [-1]
        if lines > 0:  # The run was over before the interrupt came.
            break
    assert delay > 50
