"""The debug mode names the buffer of each kind of stray access, planted here in the compiler."""

import numpy as np
import pytest

import opgraph as og
from opgraph.executor import schedule
from opgraph.executor.cpu.codegen.emitter import Emitter


@pytest.fixture(autouse=True)
def debug_mode(monkeypatch):
    monkeypatch.setenv("OPGRAPH_DEBUG_MEMORY", "1")


def shift(monkeypatch, name, distance):
    """Kernels miss the buffers whose names start with `name` by `distance` elements."""
    address = Emitter.address

    def shifted(e, buffer, offset):
        return address(e, buffer, e.f.add(offset, distance * buffer.name.startswith(name)))

    monkeypatch.setattr(Emitter, "address", shifted)


def refusal(program, feed, fetch):
    with pytest.raises(og.RunError) as caught:
        og.Executor().run(program, feed, [fetch])
    return str(caught.value)


@og.register
class Twice(og.OperatorWithKernel):
    type = "twice_on_the_host"

    def infer(self, x):
        return x.type

    def kernel(self, xp, x):
        return 2 * x


def test_a_sound_program_gives_the_same_bits(program, fed, feed, monkeypatch):
    x, w = fed("n", 7, n=33), og.create_parameter([7, 7])
    fixed = og.create_global_var([7], 0.5)
    x = x @ og.outer(fixed, fixed)
    _, ys = og.scan(lambda h, row: (og.tanh(h @ w + row), h), og.zeros([7]), Twice()(og.exp(x)))
    kept = og.masked_select(ys, ys > 0)
    og.optimizer.Adam(0.1).minimize(og.sum(og.sort(kept).values))
    outcomes = []
    for setting in ("1", "0"):
        monkeypatch.setenv("OPGRAPH_DEBUG_MEMORY", setting)
        program.plans, scope = {}, og.Scope()
        results = [og.Executor().run(program, feed, [kept], scope)[0] for _ in range(2)]
        outcomes.append([array.tobytes() for array in (*results, scope[w])])
    assert outcomes[0] == outcomes[1]


@pytest.mark.parametrize(
    ("name", "distance", "words"),
    [
        ("input0", 1, "reads outside input buffer input0 float32[21]"),
        ("input0", -1, "reads outside input buffer input0 float32[21]"),
        ("result", 1, "writes past the end of output buffer result float32[21]"),
        ("result", -1, "writes before the start of output buffer result float32[21]"),
        ("weight", 1, "reads outside state buffer weight float32[21]"),
    ],
)
def test_a_stray_access(program, fed, feed, monkeypatch, name, distance, words):
    result = (fed(21) + og.create_parameter([21], name="weight")).named("result")
    shift(monkeypatch, name, distance)
    message = refusal(program, feed, result)
    assert words in message and "test_guard.py" in message


def test_a_stray_read_that_is_only_copied(program, fed, feed, monkeypatch):
    shift(monkeypatch, "input0", 1)
    assert "reads outside input buffer input0" in refusal(program, feed, og.flip(fed(5), 0))


def test_a_stray_write_in_scratch(program, fed, feed, monkeypatch):
    shift(monkeypatch, "sums", -1)
    assert "start of scratch buffer sums" in refusal(program, feed, fed(20, 30) @ fed(30, 40))


@pytest.mark.parametrize(
    ("reader", "words"),
    [(og.identity, "a fetch reads element 0 of output"), (Twice(), "on_the_host reads element 0")],
)
def test_a_result_that_is_never_written(program, fed, feed, monkeypatch, reader, words):
    monkeypatch.setattr(Emitter, "store", lambda *_: None)
    assert words in refusal(program, feed, reader(fed(21) + 1))


def test_a_buffer_that_loses_its_place_in_the_arena(program, fed, feed, monkeypatch):
    lifetimes = schedule.lifetimes

    def too_short(steps):
        return {buffer: (born, born) for buffer, (born, _) in lifetimes(steps).items()}

    monkeypatch.setattr(schedule, "lifetimes", too_short)
    x = fed(array=np.eye(20))
    message = refusal(program, feed, x @ x @ x @ x)
    assert "reads an element that nothing has written of temporary buffer" in message
