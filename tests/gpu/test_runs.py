"""What a run on a GPU promises: about state, failures, graphs, feeds, fetches and control flow."""

import threading

import numpy as np
import pytest
from lookups import LOOKUPS
from numpy.testing import assert_allclose, assert_array_equal

import opgraph as og
from gpu.devices import REAL, drivers, emulated_only, executor_on
from gpu.emulator import Emulator, OnDevice
from opgraph.executor.cuda.runtime import graphs as replay
from opgraph.executor.cuda.runtime.calls import Clear, Task, overlapped
from opgraph.executor.debug.listing import listing


@pytest.fixture(params=[True, False], ids=["compiled", "uncompiled"])
def exe(request, device):
    return executor_on(device, compile=request.param)


@pytest.fixture
def doubling(program):
    """State that each run doubles."""
    state = og.create_global_var([3], 1.0, name="state")
    og.assign(state, state * 2)
    return state


def lend(device, array):
    return device.xp.asarray(array) if REAL else OnDevice(array)


# State


def test_state_is_coherent_between_devices_reads_and_writes(program, doubling, exe):
    cpu, reference, scope = og.Executor(), og.Executor(compile=False), program.scope
    order = [exe, exe, cpu, exe, reference, exe, cpu, cpu, executor_on(drivers()[0]), exe]
    assert [x.run(program, {}, [doubling])[0][0] for x in order] == [2**n for n in range(10)]
    assert (scope["state"][0], scope.step) == (1024, 10)
    exe.run(program)
    scope["state"] = [1, 2, 3]
    exe.run(program)
    assert cpu.run(program.clone(for_test=True), {}, ["state"])[0].tolist() == [2, 4, 6]
    exe.run(program)
    doubling.named("renamed")
    assert scope["renamed"].tolist() == [4, 8, 12]


def test_each_scope_has_its_own_state(program, doubling, exe):
    first, second = og.Scope(), og.Scope()
    for scope in (first, second, first, first):
        exe.run(program, scope=scope)
    assert (first["state"][0], second["state"][0]) == (8, 2)


def test_a_file_resumes_on_the_other_device(program, exe, tmp_path):
    x = og.data("x", [8, 6])
    loss = og.mean(og.dropout(og.nn.Linear(6, 5)(x), 0.5) ** 2).named("loss")
    og.optimizer.Adam(0.1).minimize(loss)
    feed, cpu, scope = {"x": np.linspace(-1, 1, 48).reshape(8, 6)}, og.Executor(), og.Scope()
    expected = [cpu.run(program, feed, [loss], scope)[0] for _ in range(6)]
    found, resumed = [], program
    for chosen in (exe, cpu, exe):
        found += [chosen.run(resumed, feed, ["loss"])[0] for _ in range(2)]
        og.save(resumed, tmp_path / "model.opg")
        resumed = og.load(tmp_path / "model.opg")
    assert_allclose(found, expected, 1e-4)


@pytest.mark.parametrize("lookup", LOOKUPS.values(), ids=LOOKUPS)
def test_a_bad_index_is_the_cpus_error_and_changes_nothing(program, doubling, exe, device, lookup):
    w, scope = og.create_parameter([10, 4]), program.scope
    og.optimizer.SGD(0.1).minimize(og.sum(lookup(og.data("ids", [3], "int64"), w) ** 2))
    exe.run(program, {"ids": [1, 9, 2]})
    before = scope[w]
    for bad in (10, -11, 2**40):
        ids, messages = np.array([1, bad, 2]), set()
        for chosen, value in ((exe, ids), (exe, lend(device, ids)), (og.Executor(), ids)):
            with pytest.raises(og.RunError, match="out of range") as refusal:
                chosen.run(program, {"ids": value})
            messages.add(str(refusal.value))
            assert (scope.step, scope["state"][0]) == (1, 2) and np.array_equal(scope[w], before)
        assert len(messages) == 1
    exe.run(program, {"ids": [1, 9, 2]})
    assert (scope.step, scope["state"][0]) == (2, 4)


@pytest.fixture
def cached(program):
    """A cache that is written at `place` and then read at `pick`, and a late dim after that."""
    cache = og.create_global_var([50, 4], 1.0, name="cache")
    place, pick = (og.data(name, [2], "int64") for name in ("place", "pick"))
    new = og.assign(cache, og.index_add(cache, 0, place, og.ones([2, 4])))
    picked = og.index_select(new, 0, pick + og.cast(og.amax(new) > 1e9, "int64"))
    return picked, og.masked_select(picked, picked > 1)


@pytest.mark.parametrize("fetched", [0, 1], ids=["one graph", "several"])
@pytest.mark.parametrize("bad", ["place", "pick"])
def test_a_cache_is_written_early_and_put_back(program, doubling, cached, gpu, fetched, bad):
    feed, fetches = {"place": [7, 7], "pick": [7, 8]}, [cached[fetched]]
    assert "if the run fails" in listing(program, fetches, "loops", "cuda")
    assert gpu.run(program, feed, fetches)[0].max() == 3
    with pytest.raises(og.RunError, match="index 50 is out of range"):
        gpu.run(program, feed | {bad: [3, 50]}, fetches)
    assert (program.scope["cache"].sum(), program.scope["state"][0]) == (208, 2)
    assert gpu.run(program, feed, fetches)[0].max() == 5


@emulated_only
def test_an_interrupt_puts_a_cache_back(program, cached, device, monkeypatch):
    def interrupted(graph):
        monkeypatch.undo()
        device.launch(graph)
        raise KeyboardInterrupt

    monkeypatch.setattr(device, "launch", interrupted)
    with pytest.raises(KeyboardInterrupt):
        executor_on(device).run(program, {"place": [7, 9], "pick": [7, 8]}, [cached[1]])
    assert device.launches == 2 and (program.scope["cache"] == 1).all()


def test_a_failure_ends_a_loop_that_it_would_make_endless(program, gpu):
    table, step = og.constant(np.arange(4)), og.data("step", [], "int64")
    (end,) = og.while_loop(lambda n: n < 9, lambda n: [n + table[step + 0 * n]], [og.constant(0)])
    assert gpu.run(program, {"step": 2}, [end]) == [10]
    with pytest.raises(og.RunError, match="out of range"):
        gpu.run(program, {"step": 7}, [end])


def test_running_out_of_memory_names_the_size(program, doubling, gpu):
    x = og.data("x", ["n"])
    outer = x[:, None] * x
    total = og.sum(outer @ outer)
    with pytest.raises(og.DeviceError, match=r"needs 8,38\d,\d+\.\d MiB .* MiB free"):
        gpu.run(program, {"x": np.ones(2**20, "float32")}, [total])
    assert gpu.run(program, {"x": np.ones(2)}, [total]) == [8] and program.scope.step == 1


@emulated_only
@pytest.mark.parametrize(("method", "steps"), [("capture", 0), ("launch", 1), ("synchronize", 1)])
def test_an_interrupt_leaves_the_step_and_the_state_in_agreement(
    program, doubling, device, monkeypatch, method, steps
):
    exe, original = executor_on(device), getattr(device, method)
    exe.run(program, {}, [doubling])

    def interrupted(*arguments):
        original(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(device, method, interrupted)
        exe.run(program)
    assert (program.scope.step, program.scope["state"][0]) == (1 + steps, 2 * 2**steps)


def test_threads_take_turns(program, gpu):
    y, found = og.sum(og.data("x", ["n"])), {}

    def work(number):
        found[number] = {int(gpu.run(program, {"x": np.ones(number)}, [y])[0]) for _ in range(20)}

    threads = [threading.Thread(target=work, args=(number,)) for number in (3, 500)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found == {3: {3}, 500: {500}}


# Graphs


@emulated_only
def test_a_step_is_one_graph_and_state_stays_on_the_device(program):
    _, (hidden, _) = og.nn.LSTM(3, 4)(og.data("x", [5, "batch", 3]))
    og.optimizer.Adam(0.1).minimize(loss := og.mean(hidden))
    exe, feed = executor_on(device := Emulator()), {"x": np.ones((5, 2, 3), "float32")}
    exe.run(program, feed, [loss])
    uploads, texts = device.uploads, set(device.texts)
    for _ in range(3):
        exe.run(program, feed, [loss])
    assert (len(device.graphs), device.launches) == (1, 4)
    assert (device.uploads, device.downloads) == (uploads, 0)
    assert len({node.stream for node in device.graphs[0]}) > 1
    exe.run(program, {"x": np.ones((5, 9, 3))}, [loss])
    assert (len(device.graphs), device.texts) == (2, texts)


def test_calls_overlap_only_if_neither_writes_the_others_memory():
    generator = np.random.default_rng(0)

    def extents(most):
        return [(s, s + generator.integers(0, 9)) for s in generator.integers(0, 300, most)]

    def meet(some, others):
        return any(max(a, c) < min(b, d) for a, b in some for c, d in others)

    tasks = [Task(Clear(0, 0), extents(3), extents(1)) for _ in range(200)]
    nodes, follows, tails = overlapped(tasks), [], {}
    for number, (task, node) in enumerate(zip(tasks, nodes, strict=True)):
        direct = [*node.waits, *tails.get(node.stream, [])]
        follows.append(set(direct).union(*(follows[earlier] for earlier in direct)))
        tails[node.stream] = [number]
        for earlier, other in enumerate(tasks[:number]):
            if meet(task.writes, [*other.reads, *other.writes]) or meet(task.reads, other.writes):
                assert earlier in follows[number]
    assert sum(map(len, follows)) < 0.98 * 200 * 199 / 2


@pytest.mark.parametrize("unrolled", [0, 4096], ids=["replayed", "unrolled"])
def test_nested_scans_and_their_gradient(program, gpu, monkeypatch, unrolled):
    monkeypatch.setattr(replay, "MOST_UNROLLED", unrolled)
    xs = og.data("xs", ["n", "m", 2])

    def outer(h, rows):
        return og.scan(lambda h, x: (og.tanh(h + x) + og.rand([2]), h), h, rows)

    last, ys = og.scan(outer, og.zeros([2]), xs)
    fetches = [last, ys, *og.gradients([og.sum(ys) + og.sum(last)], [xs])]
    for shape in [(3, 4, 2), (0, 4, 2), (2, 0, 2), (1, 1, 2)]:
        feed, outcomes = {"xs": np.random.default_rng(0).standard_normal(shape)}, []
        for chosen in (gpu, og.Executor(compile=False)):
            program.runs = 0
            outcomes.append(chosen.run(program, feed, fetches))
        for found, expected in zip(*outcomes, strict=True):
            assert_allclose(found, expected, 1e-5, 1e-5, strict=True)


# Feeds and fetches


def test_fetches_outlive_later_runs_and_feeds_may_be_views(program, exe):
    y, plain = og.data("x", ["n", "n"]) + 1, np.arange(16, dtype="float32").reshape(4, 4)
    views = [plain, plain.T, plain[::2, ::-2], plain.astype(">f8"), plain.tolist(), plain[:0, :0]]
    found = [exe.run(program, {"x": view}, [y])[0] for view in views]
    for result, view in zip(found, views, strict=True):
        assert_array_equal(result, np.asarray(view, "float32") + 1, strict=True)


@pytest.mark.parametrize("compile", [True, False])
def test_device_arrays_go_in_and_out(program, device, compile):
    x = og.data("x", ["n", 4])
    fetches = [x * 2, og.nonzero(x > 6)]
    exe, outcomes = executor_on(device, compile=compile, return_numpy=False), []
    plain = np.arange(12, dtype="float32").reshape(3, 4)
    arrays = [plain, plain + 1, plain[::-1], plain.astype("float64"), plain[:1], plain[:0]]
    for array in arrays:
        outcomes.append(exe.run(program, {"x": lend(device, array)}, fetches))
    for (doubled, positions), array in zip(outcomes, arrays, strict=True):
        assert isinstance(doubled, device.xp.ndarray)
        assert doubled.tolist() == (array * 2).tolist()
        assert positions.tolist() == np.argwhere(array > 6).tolist()


@emulated_only
def test_a_device_array_is_not_copied(program):
    y, device = og.data("x", [1000, 4]) * 2, Emulator()
    executor_on(device, return_numpy=False).run(
        program, {"x": OnDevice(np.ones((1000, 4), "f"))}, [y]
    )
    assert (device.uploads, device.downloads) == (0, 0)
    assert sum(getattr(node.call, "size", 0) for node in device.graphs[0]) < 1000


def test_bad_feeds_are_refused(program, exe, device):
    y = og.data("x", [2], "int64") + 1
    for feed, words in [
        ({"x": lend(device, np.zeros(3, "int64"))}, "was fed the shape"),
        ({"x": lend(device, np.array([0.5, 1]))}, "without changing"),
        ({"z": lend(device, np.zeros(2, "int64"))}, "not an input"),
        ({"x": OnDevice(np.zeros(2, "int64"), device=1)}, "on GPU 1, not on GPU 0"),
        ({}, "needs a feed"),
    ]:
        with pytest.raises(og.FeedError, match=words):
            exe.run(program, feed, [y])


# Kernels of users


class Unary(og.OperatorWithKernel):
    def infer(self, x):
        return x.type


@og.register
class OnlyOnTheCpu(Unary):
    type = "test_only_on_the_cpu"


@og.register_kernel(OnlyOnTheCpu.type, og.CPUPlace())
def _reversed(op, xp, x):
    return np.asarray(x)[::-1]


@og.register
class OnBoth(Unary):
    type = "test_on_both"

    def kernel(self, xp, x):
        return x + 1


@og.register_kernel(OnBoth.type, og.CUDAPlace(0))
def _told_apart(op, xp, x):
    return xp.add(x, xp.float32(100))


def test_an_op_runs_where_it_has_a_kernel(program, exe):
    y = OnBoth()(OnlyOnTheCpu()(og.data("x", ["n"]) * 2) - 1) * 2
    assert exe.run(program, {"x": [1, 2, 3]}, [y])[0].tolist() == [210, 206, 202]
    assert exe.run(program, {"x": np.zeros(0)}, [y])[0].shape == (0,)
