"""Past a limit the refusal gives the numbers and changes nothing. Below it, cost is linear."""

import sys

import numpy as np
import pytest

import opgraph as og
from opgraph.framework.io.desc_writer import describe
from opgraph.framework.runtime import allocation as memory
from opgraph.framework.types import limits
from opgraph.framework.types.dims import evaluate

MIB = 2**20


def nested_branches(x, depth):
    if depth == 0:
        return x * x
    return og.cond(x > depth, lambda: nested_branches(x, depth - 1), lambda: x)


def test_the_deepest_nesting_is_differentiated_saved_and_run(program, exe):
    x = og.data("x", [])
    og.gradients(nested_branches(x, limits.DEEPEST_BLOCK), x)
    loaded = og.Program.parse_from_string(program.clone(for_test=True).serialize_to_string())
    assert exe.run(loaded, {"x": 50}, ["x@GRAD"]) == [100]


@pytest.mark.parametrize("depth", [33, 5000])
def test_deeper_nesting_is_refused(program, depth):
    with pytest.raises(og.ProgramError, match="nested 33 deep, and the limit is 32"):
        nested_branches(og.data("x", []), depth)


def test_a_composite_that_contains_itself_is_refused(program):
    @og.register
    class Endless(og.CompositeOp):
        type = "endless"

        def decompose(self, x):
            return Endless()(x)

    with pytest.raises(og.ProgramError, match="nested 33 deep"):
        Endless()(og.data("x", []))


def test_one_op_too_many_is_refused(program, monkeypatch, evaluate):
    monkeypatch.setattr(limits, "MOST_OPS", 3)
    y = og.sin(og.sin(og.sin(og.data("x", []))))
    with pytest.raises(og.ProgramError, match=r"would have 4 ops.* the limit is 3"):
        og.sin(y)
    assert len(program.global_block().ops) == 3 and evaluate(y, x=0) == 0
    content = program.serialize_to_string()
    monkeypatch.setattr(limits, "MOST_OPS", 2)
    with pytest.raises(og.FileError, match=r"too large: .* 3 ops.* the limit is 2"):
        og.Program.parse_from_string(content)


def test_a_small_file_cannot_stand_for_billions_of_ops(program):
    """Each of its branches runs the next one in both arms."""
    nested_branches(og.data("x", []), 30)
    desc = describe(program)
    for op in (op for block in desc.blocks for op in block.ops if op.type == "cond"):
        first, second = (item.value for item in op.attributes if item.value.HasField("block"))
        second.block = first.block
    with pytest.raises(og.FileError, match="the limit is 5,000,000"):
        og.Program.parse_from_string(desc.SerializeToString())


def test_the_highest_rank_works_and_the_next_is_refused(program, exe):
    shape = [2, 3, *[1] * 29, 2]
    x, values = og.data("x", shape), np.arange(12.0).reshape(shape)
    (gradient,) = og.gradients(og.max(og.transpose(x) ** 2, 0), x)
    (found,) = exe.run(program, {"x": values}, [gradient])
    np.testing.assert_array_equal(found, 2 * values * (values % 2))
    for build in (lambda: x[None], lambda: og.data("y", [1] * 33)):
        with pytest.raises(og.ShapeError, match="33 axes, and the limit is 32"):
            build()


@pytest.mark.parametrize("shape", [[2**31, 2**31], [0, "n", 2**62]])
def test_a_tensor_whose_size_overflows_is_refused(program, shape):
    with pytest.raises(og.ShapeError, match=r"2\*\*63 bytes"):
        og.zeros(shape)


def test_slices_of_slices_keep_a_short_size(program):
    x = og.data("x", ["n"])
    for _ in range(100):
        x = x[1:][:-1]
    for n in range(0, 300, 7):
        expected = range(n)
        for _ in range(100):
            expected = expected[1:][:-1]
        assert evaluate(x.shape[0], {"n": n}) == len(expected)


@pytest.mark.parametrize("grow", [lambda x: x[::2], lambda x: og.concat([x, x[:1]])])
def test_a_size_that_grows_without_end_is_refused(program, grow, monkeypatch):
    monkeypatch.setattr(limits, "LONGEST_SIZE", 2000)
    x = og.data("x", ["n"])
    with pytest.raises(og.ShapeError, match=r"too long.* the limits are 1,000, 2,000 and 64"):
        for _ in range(1000):
            x = grow(x)


def test_a_product_of_many_sums_is_refused(program):
    x = og.pad(og.data("x", [f"n{axis}" for axis in range(30)]), [1, 0] * 30)
    with pytest.raises(og.ShapeError, match="too long"):
        og.reshape(x, [-1])


@pytest.mark.parametrize("suffix", [".pb", ".pbtxt"])
def test_a_graph_file_past_the_limit_is_refused_unread(tmp_path, suffix):
    with (path := tmp_path / f"large{suffix}").open("wb") as file:
        file.truncate(2**40)
    with pytest.raises(og.FileError, match=r"large.* 1,099,511,627,776 bytes.* 2,147,483,647"):
        og.load(path)


@pytest.fixture
def little_memory(monkeypatch):
    monkeypatch.setattr(memory, "available_memory", lambda: 10 * MIB)
    monkeypatch.setattr(memory, "SMALLEST_CHECKED", MIB)


def outer(x):
    return x[:, None] * x


def scaled(x):
    return [outer(x) * factor for factor in (1, 2, 3)]


TOO_LARGE = {
    "a fetch": (lambda x: [outer(x)], 2048, "16.0"),
    "fetches that each fit": (scaled, 1024, "12.0"),
    "a temporary": (lambda x: [og.sum(og.cumsum(og.cast(outer(x), "int32"), 0))], 2048, r"\d+.0"),
    "a size that the run finds": (lambda x: [outer(og.masked_select(x, x > 0))], 2048, "16.0"),
}


@pytest.mark.parametrize(("build", "size", "needed"), TOO_LARGE.values(), ids=TOO_LARGE)
def test_a_run_without_memory_changes_nothing(program, exe, little_memory, build, size, needed):
    count = og.create_global_var([], 0.0)
    og.assign(count, count + 1)
    fetches = build(og.data("x", ["n"]))
    with pytest.raises(og.DeviceError, match=f"needs {needed} MiB .* has 10.0 MiB available"):
        exe.run(program, {"x": np.ones(size)}, fetches)
    assert (program.scope[count], program.scope.step) == (0, 0)
    assert exe.run(program, {"x": [1]}, fetches)[0] == 1 and program.scope[count] == 1


def test_state_without_memory_is_refused_before_any_is_made(program, exe, little_memory, tmp_path):
    weights = [og.create_parameter([MIB]) for _ in range(3)]
    total = og.sum(sum(weights))
    for use in (
        lambda: exe.run(program, {}, [total]),
        lambda: og.save(program, tmp_path / "m.opg"),
    ):
        with pytest.raises(og.DeviceError, match=r"needs 12\.0 MiB"):
            use()
    assert program.scope.bytes_to_initialize(weights) == 12 * MIB and not any(tmp_path.iterdir())
    with pytest.raises(og.DeviceError, match=r"needs 4,096\.00 GiB"):
        program.scope[og.create_parameter([MIB, MIB])]


def test_a_feed_that_is_too_large_to_copy_is_refused(program, exe):
    total, view = og.sum(og.data("x", ["n", "n"])), np.broadcast_to(np.float32(1), [MIB, MIB])
    with pytest.raises(og.DeviceError, match=r"a copy of the feed for x .* needs 4,096\.00 GiB"):
        exe.run(program, {"x": view}, [total])


def test_a_checkpoint_without_memory_is_refused_by_name(program, tmp_path, request):
    og.create_parameter([3 * MIB])
    og.save(program, path := tmp_path / "m.opg")
    request.getfixturevalue("little_memory")
    for load in (og.load, lambda path: og.load_state(program, path)):
        with pytest.raises(og.DeviceError, match=r"loading .*m\.opg needs \d+\.0 MiB"):
            load(path)


@pytest.mark.parametrize(
    ("membership", "files", "left"),
    [
        ("", {}, 3 * 1024),
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": 900, "a/memory.current": 800}, 100),
        ("0::/", {"memory.max": 900, "memory.current": 800, "memory.stat": "active_file 50"}, 150),
        (
            "4:memory:/a",
            {"memory/a/memory.limit_in_bytes": 70, "memory/a/memory.usage_in_bytes": 20},
            50,
        ),
    ],
)
def test_available_memory_respects_control_groups(tmp_path, membership, files, left):
    machine = {"meminfo": "MemTotal: 9 kB\nMemAvailable: 2 kB\nSwapFree: 1 kB"}
    for name, text in {"self/cgroup": membership, **machine, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert memory.available_memory(tmp_path, tmp_path) == left


def calls_made_on_a_chain(links, path):
    """How many calls it takes to do everything to a chain."""
    count, tracer = 0, sys.getprofile()

    def counter(*_):
        nonlocal count
        count += 1

    sys.setprofile(counter)
    try:
        with og.program_guard(og.Program()) as program:
            x = h = og.data("x", ["n"])
            for _ in range(links):
                h = og.sin(h) * og.create_parameter([1], initializer=1)
            og.optimizer.SGD(0.1).minimize(og.sum(h))
        og.save(program, path)
        loaded = og.load(path)
        for compiled in (True, False):
            og.Executor(compile=compiled).run(loaded.clone(), {x.name: [1]})
        assert len(str(loaded.clone(for_test=True)).splitlines()) > links
    finally:
        sys.setprofile(tracer)
    return count


def test_work_grows_linearly_with_a_chain(tmp_path):
    _, few, more, most = (calls_made_on_a_chain(n, tmp_path / "m.opg") for n in (1, 6, 12, 18))
    assert most - more < 1.15 * (more - few)


def test_nothing_recurses_on_the_length_of_a_chain(exe):
    with og.program_guard(og.Program()) as program:
        x = h = og.data("x", [])
        for _ in range(sys.getrecursionlimit() + 1):
            h = -h
        og.gradients(h, x)
    loaded = og.Program.parse_from_string(program.clone().serialize_to_string())
    assert exe.run(loaded, {"x": 3}, [h.name, "x@GRAD"]) == [-3, -1]
