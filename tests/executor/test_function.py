"""`@og.function`: when it traces, what it passes in and out, and the state that it may use."""

import numpy as np
import pytest
import scipy.optimize

import opgraph as og


def test_it_traces_once_for_each_signature():
    seen = []

    @og.function
    def power(x, count, scale=1.0):
        seen.append((x.shape, x.dtype.name, count))
        return {"y": x**count * scale, "parts": (og.sum(x), None)}

    found = power(np.array([1, 2], "float32"), 2, scale=0.5)
    assert (found["y"].tolist(), found["y"].dtype, found["parts"]) == (
        [0.5, 2],
        "float32",
        (3, None),
    )
    assert power(np.array([3, 4], "float32"), 2, scale=2.0)["y"].tolist() == [18, 32]
    assert power(np.ones(2, "float32"), 3, scale=2.0)["y"].tolist() == [2, 2]
    assert power([0.1], 1)["y"].tolist() == [0.1]
    assert seen == [((2,), "float32", 2), ((2,), "float32", 3), ((1,), "float64", 1)]


def test_it_hands_a_loss_and_its_gradient_to_scipy():
    @og.function
    def rosenbrock(x):
        loss = og.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)
        return loss, og.gradients(loss, x)[0]

    found = scipy.optimize.minimize(rosenbrock, np.zeros(5), jac=True, method="L-BFGS-B")
    np.testing.assert_allclose(found.x, 1, 1e-4)


def test_a_float_has_a_gradient_and_functions_nest():
    square = og.function(lambda x: x * x)
    assert og.function(lambda x: og.gradients(square(square(x)), x))(3.0) == [108]


def test_each_call_draws_anew():
    draw = og.function(lambda x: og.rand_like(x)[0])
    assert len({float(draw(np.zeros(n))) for n in (1, 1, 2, 2)}) == 4


def test_it_shares_and_trains_layers_that_were_made_outside(program):
    layer = og.nn.Linear(1, 1)

    @og.function
    def step(x, y):
        og.optimizer.SGD(0.3).minimize(loss := og.mse_loss(layer(x), y))
        return loss

    x = np.array([[-1], [1]], "float32")
    for _ in range(40):
        step(x, 2 * x + 1)
    np.testing.assert_allclose(og.function(layer)(np.array([[3]], "float32")), [[7]], 1e-5)
    assert program.scope[layer.bias] == pytest.approx(1)


def test_state_of_its_own_is_not_silently_made_twice():
    function = og.function(lambda x: og.nn.Linear(2, 2)(x))
    np.testing.assert_array_equal(*(function(np.ones((1, 2), "float32")) for _ in range(2)))
    with pytest.raises(og.ProgramError, match="make its layers outside"):
        function(np.ones((3, 2), "float32"))


def test_an_argument_that_cannot_be_part_of_a_signature():
    with pytest.raises(og.ArgumentError, match="neither an array nor hashable"):
        og.function(lambda x, options: x)(np.ones(1), {1, 2})


@pytest.mark.parametrize("kind", [np.float32, np.float64])
def test_numpys_scalars_and_their_types_count_as_pythons_do(kind):
    total = og.function(lambda x, axis, dtype: (og.sum(x, axis), og.cast(x, dtype)))
    found, cast = total([kind(1), kind(2)], np.int64(0), np.float16)
    assert (found, found.dtype, cast.dtype) == (3, kind, "float16")


def test_what_is_no_array_is_refused_with_the_cause():
    class Tracked:
        def __array__(self, *_, **__):
            raise RuntimeError("detach it first")

    for given, words in (([[1, 2], [3]], "inhomogeneous"), (Tracked(), "detach it first")):
        with pytest.raises(og.FeedError, match=f"argument for the function is no array.*{words}"):
            og.function(og.sin)(given)


def test_an_inner_function_may_close_over_a_variable(program):
    outer = og.function(lambda x: og.gradients(og.function(lambda scale: x * x * scale)(0.1), x))
    assert outer(5.0) == [1]
    x = og.data("x", [])
    with pytest.raises(og.ProgramError, match="pass it to the function as an argument"):
        og.function(lambda scale: x * scale)(2.0)


def test_an_optimizer_keeps_its_state_for_a_shorter_batch(program):
    def trained(sizes):
        w = og.create_parameter([], initializer=0)

        @og.function
        def step(x):
            og.optimizer.Adam(0.5).minimize(og.mean((w - x) ** 2))

        for size in sizes:
            step(np.ones(size, "float32"))
        return program.scope[w]

    assert trained([2, 1, 2]) == trained([2, 2, 2]) > 1
