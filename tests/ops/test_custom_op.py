"""Ops of a user's own, and the errors for the mistakes that they are likely to make."""

import inspect
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opgraph as og


@pytest.fixture(autouse=True)
def program():
    with og.program_guard(og.Program()) as program:
        yield program


def here():
    return f"test_custom_op.py:{inspect.currentframe().f_back.f_lineno}"


@og.register
class Moments(og.OperatorWithKernel):
    """For each power, the weighted sums of the rows to that power, over `count`."""

    type = "user_moments"
    powers: tuple[int, ...]
    count: og.Dim | int = 1

    def infer(self, x, weights):
        if weights is not None:
            self.require_equal(x.shape[1], weights.shape[0], "one weight a column")
        return tuple(og.TensorType([x.shape[0]], x.dtype.name) for _ in self.powers)

    def kernel(self, xp, x, weights):
        weights = 1 if weights is None else weights
        return tuple((x**power * weights).sum(1) / self.count for power in self.powers)

    def grad(self, gs, outs, x, weights):
        used = [
            (g[:, None] / self.count, p)
            for g, p in zip(gs, self.powers, strict=True)
            if g is not None
        ]
        slope = sum(g * p * x ** (p - 1) for g, p in used)
        if weights is None:
            return slope, None
        return slope * weights, sum(g * x**p for g, p in used)


@og.register
class Spread(og.CompositeOp):
    """The mean and the variance of each row, plus `offsets`."""

    type = "user_spread"
    offsets: np.ndarray

    def decompose(self, x):
        mean, square = Moments(powers=[1, 2], count=x.shape[1])(x, None)
        return mean + self.offsets[0], square - mean * mean + self.offsets[1]


def in_control_flow(xs, weights):
    def step(total, x):
        mean, variance = Spread(offsets=np.zeros(2))(x)
        (cubes,) = og.cond(
            og.sum(mean) > 0, lambda: Moments(powers=[3])(x, weights), lambda: [mean]
        )
        return og.sin(total * variance + cubes), None

    return og.scan(step, og.ones([xs.shape[1]], xs.dtype), xs)[0]


XS = np.random.default_rng(0).normal(size=(4, 2, 3))
WEIGHTS = np.array([0.5, -1.0, 2.0])


def test_attributes_outputs_and_named_dims(program, exe):
    x, offsets = og.data("x", ["rows", "columns"], "float64"), np.array([10.0, 0.0])
    results = Spread(offsets=offsets)(x)
    offsets[:] = -1  # The op has a copy of its own.
    for rows in (XS[0], XS[:, 0, :2]):
        mean, variance = exe.run(program, {"x": rows}, results)
        assert_allclose([mean, variance], [rows.mean(1) + 10, rows.var(1)])


def test_gradients_alone_and_inside_control_flow():
    og.check_gradients(Moments(powers=(2, 3)), [XS[0], WEIGHTS])
    og.check_gradients(lambda x, _: Moments(powers=(2, 3))(x, None)[1], [XS[0], None])
    og.check_gradients(in_control_flow, [XS, WEIGHTS])


def test_saved_and_loaded_inside_control_flow(program, exe, tmp_path):
    xs = og.data("xs", ["steps", "rows", "columns"], "float64")
    weights = og.create_parameter([3], "float64", initializer=WEIGHTS)
    y = in_control_flow(xs, weights)
    names = [x.name for x in (y, *og.gradients(y, [xs, weights]))]
    og.save(program, tmp_path / "model.opg")
    found = exe.run(og.load(tmp_path / "model.opg"), {"xs": XS}, names)
    total = np.ones(2)
    for x in XS:
        total = np.sin(total * x.var(1) + (x**3 @ WEIGHTS if x.sum() > 0 else x.mean(1)))
    assert_allclose(found[0], total)
    expected = og.Executor(compile=False).run(program, {"xs": XS}, names)
    for gradient, value in zip(found[1:], expected[1:], strict=True):
        assert_allclose(gradient, value, atol=1e-12)


def define(base=og.OperatorWithKernel, **methods):
    """A registered op that doubles its input, but for `methods`. None leaves one out."""
    members = {
        "infer": lambda self, x: x.type,
        "kernel": lambda self, xp, x: 2 * x,
        "grad": lambda self, g, out, x: 2 * g,
    }
    members = (members if base is og.OperatorWithKernel else {}) | methods
    members = {name: value for name, value in members.items() if value is not None}
    return og.register(type("Double", (base,), {"type": "user_double", **members}))


MISTAKES = {
    r"needs a method infer": {"infer": None},
    r"must infer og.TensorType\(shape, dtype\)": {"infer": lambda self, x: (x.shape, x.dtype)},
    r"must infer .* not None": {"infer": lambda self, x: None},
    r"takes the inputs \(x, y\), but got 1": {"infer": lambda self, x, y: x.type},
    r"has no kernel .* kernel\(self, xp, \*arrays\)": {"kernel": None},
    r"gave float64\[3\], but infer declared float32\[3\]": {
        "kernel": lambda self, xp, x: xp.ones(3)
    },
    r"gave float32\[2\], but infer declared float32\[3\]": {"kernel": lambda self, xp, x: x[1:]},
    r"must return an array, not NoneType": {"kernel": lambda self, xp, x: None},
    r"must return an array, not tuple": {"kernel": lambda self, xp, x: (x, x)},
    r"the kernel of user_double raised TypeError: .*positional": {"kernel": lambda self, x: x},
    r"has no gradient rule": {"grad": None},
    r"has 1 inputs, but its rule gave 2": {"grad": lambda self, g, out, x: (g, g)},
    r"the rule gave 2.0 as the gradient": {"grad": lambda self, g, out, x: 2.0},
    r"the rule gave .*\[2\] as the gradient": {"grad": lambda self, g, out, x: g[1:]},
    r"needs a method decompose": {"base": og.CompositeOp},
    r"must decompose into variables": {"base": og.CompositeOp, "decompose": lambda self, x: None},
    r"state cannot be created inside an op": {
        "base": og.CompositeOp,
        "decompose": lambda self, x: x * og.create_parameter([3]),
    },
}


@pytest.mark.parametrize("words", MISTAKES)
def test_a_mistake_in_the_class_is_named(program, exe, words):
    x = og.data("x", [3], "float32")
    with pytest.raises(og.Error, match=words) as caught:
        y = define(**MISTAKES[words])()(x)
        exe.run(program, {"x": [1, 2, 3]}, [y, *og.gradients(y, x)])
    assert "double" in str(caught.value).lower() or "in create_parameter" in str(caught.value)


def test_a_mistake_in_the_call_is_named():
    class Forgotten(og.CompositeOp):
        type = "user_forgotten"

    class Nameless(og.CompositeOp):
        pass

    x = og.data("x", [2, 3], "float32")
    for call, words in [
        (lambda: Forgotten()(x), "Forgotten is not registered; add @og.register"),
        (lambda: Nameless()(x), "Nameless needs a type"),
        (lambda: Spread(x), r"Spread\(attribute=value\)\(\*inputs\)"),
        (lambda: Spread()(x), "needs the attribute 'offsets'"),
        (lambda: Moments(power=2), "no attribute 'power'"),
        (lambda: Spread(offsets=WEIGHTS)(x, x), r"takes the inputs \(x\), but got 2"),
    ]:
        with pytest.raises(og.Error, match=words):
            call()


@pytest.mark.parametrize("in_loop", [False, True])
def test_an_exception_in_a_kernel_names_the_op_and_changes_no_state(program, exe, in_loop):
    x, state = og.data("x", [2, 2], "float32"), og.create_global_var([], 0, name="count")
    op = define(kernel=lambda self, xp, x: xp.linalg.inv(x))()
    y, line = og.scan(lambda c, _: (op(c), None), x, length=2)[0] if in_loop else op(x), here()
    og.assign(state, state + 1)
    with pytest.raises(og.RunError, match="raised LinAlgError: Singular") as caught:
        exe.run(program, {"x": np.ones((2, 2))}, [y])
    assert line in str(caught.value) and "user_double" in str(caught.value)
    assert isinstance(caught.value.__cause__, np.linalg.LinAlgError)
    assert program.scope["count"] == 0
    exe.run(program, {"x": np.eye(2)}, [y])
    assert program.scope["count"] == 1


def test_a_kernel_that_writes_to_its_inputs_changes_nothing_else(program, exe):
    def kernel(self, xp, x):
        xp.add.at(x, [0], 1)
        x *= 2
        return x

    fed = np.array([1, 2], "float32")
    x, state = og.data("x", [2], "float32"), og.create_global_var([2], fed, name="state")
    inputs = [x, state, og.constant(fed), x * 1]
    op = define(kernel=kernel)()
    fetches = [*map(op, inputs), *inputs]
    for _ in range(2):
        assert_array_equal(exe.run(program, {"x": fed}, fetches), [[4, 4]] * 4 + [[1, 2]] * 4)
    assert_array_equal([fed, program.scope["state"]], [[1, 2]] * 2)


# check_gradients


def softmax(self, xp, x):
    return xp.exp(x) / xp.exp(x).sum(-1, keepdims=True)


def cube(self, xp, x):
    return x**3


def one_element_off(self, g, out, x):
    wrong = np.ones(x.shape)
    wrong[-1, -1] = 1.01
    return 3 * g * x * x * wrong


WRONG_RULES = {
    "zeros for softmax": (softmax, lambda self, g, out, x: g * 0, "the gradient"),
    "no gradient at all": (cube, lambda self, g, out, x: None, "the gradient"),
    "NaN": (cube, lambda self, g, out, x: g * np.nan, "the gradient"),
    "one element of many": (cube, one_element_off, "the gradient"),
    "cotangent left out": (cube, lambda self, g, out, x: 3 * x * x, "the gradient"),
    "cut off from the input": (
        cube,
        lambda self, g, out, x: 3 * g * x * og.stop_gradient(x),
        "the second gradient",
    ),
}


@pytest.mark.parametrize("name", WRONG_RULES)
def test_check_gradients_catches_a_wrong_rule(name):
    kernel, grad, which = WRONG_RULES[name]
    sample = np.random.default_rng(0).uniform(1, 2, (20, 10)).astype("float32")
    with pytest.raises(
        og.GradientError, match=rf"^{which} of user_double for input 0 \(x\) is off by"
    ):
        og.check_gradients(define(kernel=kernel, grad=grad), sample)


def test_check_gradients_catches_a_rule_that_is_cut_off_from_its_cotangent():
    op = define(grad=lambda self, g, out, x: 2 * og.stop_gradient(g))
    og.check_gradients(op, [WEIGHTS], order=1)
    with pytest.raises(og.GradientError, match="second gradient of user_double for its cotangent"):
        og.check_gradients(op, [WEIGHTS])


def test_check_gradients_names_the_input_and_the_size_of_the_mismatch():
    def wrong(ids, x, scale):
        return x[ids] * og.stop_gradient(scale)

    with pytest.raises(og.GradientError, match=r"input 2 \(scale\) is off by") as caught:
        og.check_gradients(wrong, [[0], [1.0], 2.0])
    gap, given, expected = map(float, re.findall(r"-?[\d.]+", str(caught.value))[-3:])
    assert given == 0 and gap == pytest.approx(abs(expected), rel=1e-2) and gap > 0


@pytest.mark.parametrize(
    ("function", "inputs", "words"),
    [
        (og.exp, [[1, 2]], "no input is a float"),
        (lambda x: x > 0, [WEIGHTS], "no output is a float"),
        (lambda x: og.cast(x, "float32"), [WEIGHTS], "need float64"),
        (og.log, [WEIGHTS], "not finite"),
        (og.exp, 1.0, "a list of arrays"),
    ],
)
def test_check_gradients_refuses_what_it_cannot_check(function, inputs, words):
    with pytest.raises(og.Error, match=words):
        og.check_gradients(function, inputs)


def test_check_gradients_leaves_the_current_program_alone(program):
    og.check_gradients(lambda x: og.dropout((x @ og.create_parameter([3, 2])) ** 2) * 1e6, [XS[0]])
    assert not program.global_block().vars
