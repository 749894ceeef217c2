"""The ONNX back end's interface, and the judge of the node suite."""

from types import SimpleNamespace

import numpy as np
import onnx_suite
import pytest
from onnx import helper
from onnx_texts import floats, model_of

import opgraph as og
from opgraph.interop import onnx_backend

SUM = model_of("""(float[n, 3] x, int64[1] axes, float[1] shift) => (float[a] y) {
    total = ReduceSum<keepdims = 0>(x, axes)
    y = Add(total, shift) }""")
NEGATION = model_of("(float[n] x) => (float[n] y) { y = Neg(x) }")


def test_inputs_and_outputs_go_by_position_or_by_name():
    prepared, x = onnx_backend.prepare(NEGATION), floats(3)
    for inputs in ([x], {"x": x}, x):
        results = prepared.run(inputs)
        assert results[0] is results["y"]
        np.testing.assert_array_equal(results.y, -x, strict=True)
    np.testing.assert_array_equal(onnx_backend.run_model(NEGATION, [x])[0], -x)


def test_only_what_decides_a_shape_is_pinned_and_it_may_change():
    prepared, axes = onnx_backend.prepare(SUM), np.array([0])
    for axis, rows, shift in ((0, 2, 1), (1, 2, 1), (0, 4, 5), (1, 1, 7)):
        axes[0], x = axis, floats(rows, 3)
        (y,) = prepared.run([x, axes, [shift]])
        np.testing.assert_allclose(y, x.sum(axis) + shift, 1e-5, strict=True)
    assert [imported.pinned for _, imported in prepared._programs] == [{"axes"}] * 2


def test_a_fed_shape_needs_no_second_program():
    model = model_of("(float[6] x, int64[2] to) => (float[a, b] y) { y = Reshape(x, to) }")
    prepared = onnx_backend.prepare(model)
    for shape in ([2, 3], [-1, 2]):
        np.testing.assert_array_equal(prepared.run([floats(6), shape]).y, floats(6).reshape(shape))
    assert len(prepared._programs) == 1


def test_an_input_may_decide_between_the_ranks_of_an_if():
    model = model_of("""(float[1, 2] x, bool flat) => (y) { y = If(flat) <
        then_branch = a () => (float[2] u) { u = Squeeze(x) },
        else_branch = b () => (float[1, 2] v) { v = Identity(x) }> }""")
    prepared = onnx_backend.prepare(model)
    assert [prepared.run([floats(1, 2), flat]).y.ndim for flat in (True, False)] == [1, 2]


def test_run_node_takes_an_opset_and_inputs_that_are_left_out():
    x = floats(2, 3, 4)
    (y,) = onnx_backend.run_node(helper.make_node("Clip", ["x", "", "high"], ["y"]), [x, x.mean()])
    np.testing.assert_array_equal(y, np.minimum(x, x.mean()))
    softmax = helper.make_node("Softmax", ["x"], ["y"], axis=1)
    (y,) = onnx_backend.run_node(softmax, [x], opset_version=11)
    np.testing.assert_allclose(y.sum((1, 2)), 1, 1e-6)


def test_devices():
    assert onnx_backend.supports_device("CPU")
    assert not any(map(onnx_backend.supports_device, ["TPU", "CUDA:x", "CUDA:999"]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: onnx_backend.prepare("m.onnx"), "takes what onnx.load gives, not str"),
        (lambda: onnx_backend.prepare(SUM, "TPU"), "not 'TPU'"),
        (lambda: onnx_backend.prepare(SUM, threads=2), "no option threads"),
        (lambda: onnx_backend.run_model(SUM, [floats(2, 3)]), "but got 1 values"),
        (lambda: onnx_backend.run_model(NEGATION, {"z": 1}), r"\['x'\], not \['z'\]"),
        (lambda: onnx_backend.run_model(SUM, [floats(2, 3), [0.5], [0]]), r"axes int64\[1\]"),
        (lambda: onnx_backend.run_model(SUM, [floats(2, 3), [[0], []], [0]]), r"axes int64\[1\]"),
        (lambda: onnx_backend.run_model(SUM, [floats(2, 3), [0, 1], [0]]), r"axes int64\[1\]"),
        (lambda: onnx_backend.run_model(SUM, [floats(2, 3), [2], [0]]), "axis 2 is out of range"),
        (
            lambda: onnx_backend.run_node(helper.make_node("Neg", ["x"], ["y"]), [np.uint64(1)]),
            "uint64 is not supported",
        ),
    ],
)
def test_refusals(call, message):
    with pytest.raises(og.Error, match=message):
        call()


def case_of(model, x, y, name="plain"):
    return SimpleNamespace(
        name=f"test_{name}", model=model, data_sets=[([x], [y])], rtol=1e-3, atol=1e-7
    )


def test_the_suite_tells_its_four_outcomes_apart(monkeypatch):
    x = floats(3)
    assert onnx_suite.judge(case_of(NEGATION, x, -x)) == onnx_suite.Outcome("passed")
    for wrong in (x, -x[None], -x.astype(np.float64)):
        assert onnx_suite.judge(case_of(NEGATION, x, wrong)).verdict == "wrong"
    assert onnx_suite.judge(case_of(NEGATION, x[None], -x)).verdict == "refused"
    places = model_of("(float[n] x) => (int64[1, k] y) { y = NonZero(x) }")
    assert onnx_suite.judge(case_of(places, x, np.arange(3)[None])).host_calls == {"bind_dim"}
    monkeypatch.setattr(onnx_backend, "prepare", lambda model: 1 / 0)
    assert onnx_suite.judge(case_of(NEGATION, x, -x)).verdict == "crashed"


@pytest.mark.parametrize(
    ("body", "verdict"),
    [
        ("y = Bernoulli(p)", "passed"),
        ("y = Round(p)", "wrong"),
        ("q = Mul(p, p) y = Bernoulli(q)", "wrong"),
        ("y = Identity(p)", "wrong"),
    ],
)
def test_the_suite_judges_draws_by_their_distribution(body, verdict):
    model, p = model_of(f"(float[3] p) => (float[3] y) {{ {body} }}"), np.float32([0.1, 0.4, 0.9])
    assert onnx_suite.judge(case_of(model, p, p, "bernoulli")).verdict == verdict


def test_the_suite_fails_on_all_but_a_listed_pass_and_an_unlisted_refusal():
    outcomes = {
        name: onnx_suite.Outcome(name) for name in ("passed", "refused", "wrong", "crashed")
    }
    for listed, faulty in (
        ({"passed"}, ["crashed", "wrong"]),
        ({"refused", "gone"}, ["crashed", "gone", "passed", "refused", "wrong"]),
    ):
        assert [line.split(":")[0] for line in onnx_suite.faults(outcomes, listed)] == faulty
