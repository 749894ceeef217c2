"""Loops whose variables change size, that carry sequences or make no trip, against onnxruntime."""

import numpy as np
import onnx
import pytest
from onnx_texts import assert_agrees, floats, imported, model_of

import opgraph as og

CONSTANTS = {
    "zero": 0,
    "one": 1,
    "last": -1,
    "front": [0],
    "second": [1],
    "end": [2**62],
    "bound": np.float32(9),
    "w": floats(2, 2),
}


def loop(body, before="", after="", first="x", takes="float[a, b] v", gives="float[c, d] u"):
    """A loop of `most` trips at most over `x`, which gives `y`. A `body` may define `next`."""
    body += "" if "next =" in body else " next = Identity(on)"
    text = f"""(int64 most, float[n, 2] x) => (float[] y) {{
        yes = Constant<value = bool {{1}}>()
        {before}
        {"r" if after else "y"} = Loop(most, yes, {first})
            <body = step(int64 i, bool on, {takes}) => (bool next, {gives}) {{ {body} }}>
        {after}
    }}"""
    return model_of(text, **{k: v for k, v in CONSTANTS.items() if k in text})


def listing(body, before="s = SequenceEmpty()", after="y = ConcatFromSequence<axis = 0>(r)"):
    return loop(body, before, after, "s", "seq(float[]) v", "seq(float[]) u")


UNTIL_LARGE = """ size = Abs(u) total = ReduceSum<keepdims = 0>(size) next = Less(total, bound)"""
ROW = "row = Gather(x, i) "
HEAD = "stop = Add(i, second) head = Slice(x, front, stop) "
STACK = "y = ConcatFromSequence<axis = 1, new_axis = 1>(r)"
DECODE = "mean = ReduceMean(v, front) new = MatMul(mean, w) u = Concat<axis = 0>(v, new)"

MODELS = {
    "doubles": loop("u = Concat<axis = 0>(v, v)"),
    "decodes": loop(DECODE),
    "decodes until done": loop(DECODE + UNTIL_LARGE),
    "declared as fixed": loop(DECODE, takes="float[n, 2] v", gives="float[n, 2] u"),
    "shrinks": loop("u = Slice(v, second, end)"),
    "changes on two axes": loop("t = Transpose(v) u = Concat<axis = 0>(t, t)"),
    "is filtered": loop("""sums = ReduceSum<keepdims = 0>(v, second) mean = ReduceMean(sums)
        large = GreaterOrEqual(sums, mean) kept = Compress<axis = 0>(v, large)
        u = Concat<axis = 0>(kept, w)"""),
    "a cache that starts empty": loop(
        HEAD + "t = MatMul(head, w) u = Concat<axis = 0>(v, t)",
        "none = Slice(w, front, front)",
        first="none",
    ),
    "grows in a branch": loop("""odd = Equal(i, one) u = If(odd) <
        then_branch = a() => (float[] p) { p = Concat<axis = 1>(v, v) },
        else_branch = b() => (float[] q) { q = Neg(v) }>"""),
    "grows in an inner loop": loop("""u = Loop(i, on, v) <body = inner(int64 j, bool go, float[] p)
        => (bool on2, float[] q) { on2 = Identity(go) q = Concat<axis = 0>(p, w) }>"""),
    "starts as a number": loop(ROW + "u = Add(v, row)", first="bound", takes="float[] v"),
    "stacks a list": listing(ROW + "u = SequenceInsert(v, row)", after=STACK),
    "joins a list": listing(
        "u = SequenceInsert(v, x)", after="y = ConcatFromSequence<axis = 1>(r)"
    ),
    "joins uneven items": listing(HEAD + "u = SequenceInsert(v, head)"),
    "a list with a start": listing(
        HEAD + "u = SequenceInsert(v, head)", "s = SequenceConstruct(w)"
    ),
    "a list until done": listing(
        ROW + "u = SequenceInsert(v, row) sum = ReduceSum<keepdims = 0>(row) "
        "small = Sub(bound, bound) next = Less(sum, small)"
    ),
    "reads its last item": listing(
        "t = SequenceAt(v, last) new = MatMul(t, w) u = SequenceInsert(v, new)",
        "s = SequenceConstruct(x)",
    ),
    "inserts at the front": listing(HEAD + "u = SequenceInsert(v, head, zero)"),
    "keeps a window": listing(
        ROW + "t = SequenceInsert(v, row) u = SequenceErase(t, zero)",
        "s = SplitToSequence<keepdims = 0>(x, one)"
    ),
    "appends twice": listing(
        "t = SequenceInsert(v, x) u = SequenceInsert(t, w)",
        after="y = SequenceAt(r, last)",
    ),
    "counts its items": listing(
        "count = SequenceLength(v) t = CastLike(count, x) p = Add(x, t) u = SequenceInsert(v, p)"
    ),
    "appends in a branch": listing(ROW + """skips = Equal(i, one) u = If(skips) <
        then_branch = a() => (seq(float[]) p) { p = Identity(v) },
        else_branch = b() => (seq(float[]) q) { q = SequenceInsert(v, row) }>"""),
    "reads once it has an item": listing("""later = Greater(i, zero) new = If(later) <
        then_branch = a() => (float[] p) { t = SequenceAt(v, last) p = MatMul(t, w) },
        else_branch = b() => (float[] q) { q = Identity(x) }>
        u = SequenceInsert(v, new)"""),
    "a list of caches": listing(
        """k = SequenceAt(v, zero) t = SequenceAt(v, one) longer = Concat<axis = 0>(k, t)
        u = SequenceConstruct(longer, t)""",
        "s = SequenceConstruct(x, w)",
    ),
    "walks over parts": loop(
        "t = SequenceAt(parts, i) u = Concat<axis = 0>(t, v)",
        "two = Add(one, one) parts = SplitToSequence(x, two)",
    ),
}  # fmt: skip
FEEDS = [{"most": most, "x": floats(n, 2)} for most, n in [(3, 5), (1, 1), (4, 7)]]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.onnx"


@pytest.mark.parametrize("key", MODELS)
def test_it_agrees_and_is_saved_and_exported(exe, path, key):
    og.save(imported(MODELS[key], path), path.with_suffix(".opg"))
    program = og.load(path.with_suffix(".opg"))
    assert_agrees(exe, program, MODELS[key], *FEEDS)
    og.to_onnx(program, path, ["y"])
    assert_agrees(exe, program, onnx.load(path), *FEEDS)


@pytest.mark.parametrize("key", MODELS)
def test_gradients(path, key):
    exe, feed, step = og.Executor(), FEEDS[0], floats(2, 5).T / 100
    with og.program_guard(imported(MODELS[key], path)) as program:
        loss = og.sum(og.sin(program.var("y")))
        (gradient,) = og.gradients(loss, ["x"])
    up, down = (exe.run(program, feed | {"x": feed["x"] + s}, [loss])[0] for s in (step, -step))
    slope = np.sum(exe.run(program, feed, [gradient])[0] * step)
    np.testing.assert_allclose(slope, (up - down) / 2, 1e-2, 1e-5)


def test_a_variable_outgrows_its_room_many_times(path):
    body = """t = ReduceMax(v, front) u = Concat<axis = 0>(v, t) many = Abs(u)
        signs = Sign(many) count = ReduceSum<keepdims = 0>(signs)
        far = Constant<value = float {400}>()
        next = Less(count, far)"""
    model = loop(body)
    assert_agrees(
        og.Executor(), imported(model, path), model, {"most": 2**63 - 1, "x": floats(1, 2)}
    )


def test_caches_that_grow_alike_share_one_dim_and_need_no_measuring(exe, path):
    model = model_of("""(float[n, 2] k, float[n, 2] v, float[m, 2] x)
        => (float[] keys, float[] values) <int64 three = {3}> {
        keys, values = Loop(three, "", k, v) <body = step(int64 i, bool on, float[] a, float[] b)
                => (bool next, float[] c, float[] d) {
            next = Identity(on) c = Concat<axis = 0>(a, x) t = Concat<axis = 0>(x, b) d = Add(c, t)
        }>
    }""")
    program = imported(model, path)
    assert_agrees(exe, program, model, {"k": floats(2, 2), "v": -floats(2, 2), "x": floats(1, 2)})
    assert str(program.var("values").shape[0]) == "3*m + n"
    assert (str(program).count("bind_dim"), str(program).count("while_loop")) == (1, 0)


def test_a_weight_in_a_body_is_one_parameter(path):
    model = loop(DECODE)
    model.graph.node[1].attribute[0].g.initializer.append(model.graph.initializer.pop())
    assert [x.name for x in imported(model, path).parameters()] == ["w"]


def test_a_scan_output_whose_size_only_a_trip_knows(exe, path):
    model = model_of("""(int64 most, float[n] x) => (float[k, m] y)
        <int64[1] two = {2}, int64[1] axes = {0}> {
        y = Loop(most, "") <body = step(int64 i, bool on) => (bool next, float[m] part) {
            next = Identity(on) start = Unsqueeze(i, axes) stop = Add(start, two)
            part = Slice(x, start, stop)
        }>
    }""")
    program = imported(model, path)
    assert_agrees(exe, program, model, {"most": 3, "x": floats(4)})
    with pytest.raises(og.RunError, match="must agree on axis 0, but one has 1"):
        exe.run(program, {"most": 4, "x": floats(4)}, ["y"])


@pytest.mark.parametrize("rows", ["n", "0"])
@pytest.mark.parametrize("goes_on", ["Identity(on)", "Less(i, most)"])
def test_a_loop_of_no_trips_may_index_an_empty_axis(exe, path, rows, goes_on):
    model = model_of(f"""(int64 most, float[{rows}, 2] x, float[2] z)
        => (float[2] y, float[k, 2] ys) {{
        y, ys = Loop(most, "", z) <body = step(int64 i, bool on, float[2] v)
                => (bool next, float[2] u, float[2] row) {{
            next = {goes_on} row = Gather(x, i) u = Add(v, row)
        }}>
    }}""")
    program, feed = imported(model, path), {"most": 0, "x": floats(0, 2), "z": floats(2)}
    assert_agrees(exe, program, model, feed)
    with pytest.raises(og.Error, match="cannot index axis 0"):
        exe.run(program, feed | {"most": 1}, ["y"])
    og.to_onnx(program, path, ["y", "ys"])
    assert_agrees(exe, program, onnx.load(path), feed)
    with og.program_guard(program):
        gradients = og.gradients(og.sum(program.var("y")) + og.sum(program.var("ys")), ["x", "z"])
    assert [x.tolist() for x in exe.run(program, feed, gradients)] == [[], [1, 1]]


@pytest.mark.parametrize(
    "key",
    ["decodes until done", "a cache that starts empty", "a list with a start", "keeps a window"],
)
def test_no_trips_leave_the_first_values(exe, path, key):
    assert_agrees(exe, imported(MODELS[key], path), MODELS[key], {"most": 0, "x": floats(3, 2)})


def test_a_variable_may_gain_axes_on_the_first_trip(exe, path):
    model = model_of("""(int64 most, float[2] x) => (float[] y, float[] ys) <float zero = {0}> {
        y, ys = Loop(most, "", zero) <body = step(int64 i, bool on, float[] v)
                => (bool next, float[] u, float[] seen) {
            next = Identity(on) u = Add(v, x) seen = Neg(u)
        }>
    }""")
    program = imported(model, path)
    assert_agrees(exe, program, model, *({"most": most, "x": floats(2)} for most in (1, 3)))
    with pytest.raises(og.RunError, match="imported for at least one trip"):
        exe.run(program, {"most": 0, "x": floats(2)}, ["y"])


def test_parts_of_a_size_that_is_fed(exe, path):
    model = model_of("""(float[n] x, int64 size) => (float[] y) <int64 last = {-1}> {
        parts = SplitToSequence(x, size) y = SequenceAt(parts, last)
    }""")
    feeds = [{"x": floats(5), "size": size} for size in (1, 3, 7)]
    assert_agrees(exe, imported(model, path), model, *feeds)


def test_a_position_outside_a_sequence(exe, path):
    with pytest.raises(og.RunError, match="a sequence of 2 has no position 2"):
        exe.run(imported(MODELS["walks over parts"], path), {"most": 3, "x": floats(4, 2)}, ["y"])


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (loop("u = Unsqueeze(v, front)"), "loop variable 0 starts as .* ranks are fixed"),
        (loop("u = Cast<to = 7>(v)"), "must keep its type"),
        (loop("u = SequenceConstruct(v)"), "a tensor at one time and a sequence at another"),
        (listing(ROW + "u = SequenceInsert(v, row)", "s = SequenceConstruct(x)"), "need one rank"),
        (listing("t = SequenceAt(v, i) u = SequenceInsert(v, t)"), "the sequence is empty"),
        (
            loop("t = RandomUniformLike(w) u = Concat<axis = 0>(v, t)" + UNTIL_LARGE),
            "random draws decide the sizes or the number of trips",
        ),
    ],
)
def test_what_is_refused(path, model, message):
    with pytest.raises(og.FileError, match=message):
        imported(model, path)


@pytest.mark.parametrize("items", ["SequenceConstruct(x, gain)", "SplitToSequence(x, two)"])
def test_sequence_map_takes_items_of_any_size_and_outer_values(exe, tmp_path, items):
    model = model_of(f"""(float[n] x, float[1] gain) => (float[] y, float[] sums) {{
        two = Constant<value_int = 2>() items = {items}
        scaled, totals = SequenceMap(items, gain) <
            body = b(float[?] item, float[1] factor) => (float[?] out, float[1] total) {{
                chances = Softmax(item) times = Mul(chances, factor)
                out = Add(times, gain) total = ReduceSum(item) }}>
        y = ConcatFromSequence<axis = 0>(scaled) sums = ConcatFromSequence<axis = 0>(totals)
    }}""")
    feeds = [{"x": floats(n), "gain": floats(1)} for n in (1, 5)]
    assert_agrees(exe, imported(model, tmp_path / "m.onnx"), model, *feeds)
