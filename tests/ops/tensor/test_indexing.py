"""Holds indexing to NumPy's on many generated keys, with fixed and with named dims."""

import itertools

import numpy as np
import pytest

import opgraph as og

BOUNDS = [None, None, *range(-5, 6)]


def random_item(generator):
    def pick(options):
        return options[generator.integers(len(options))]

    return pick(
        [
            int(generator.integers(-3, 3)),
            slice(pick(BOUNDS), pick(BOUNDS), pick([None, 2, 3, -1, -2])),
            slice(pick(BOUNDS), pick(BOUNDS)),
            generator.integers(-2, 2, pick([(2,), (3, 1), (1,)])),
            pick([None, Ellipsis, np.array([True, False, True])]),
        ]
    )


def indexed(array, key, shape, compile):
    with og.program_guard(og.Program()) as program:
        out = og.data("x", shape, array.dtype)[key]
    return og.Executor(compile=compile).run(program, {"x": array}, [out])[0]


@pytest.mark.parametrize(("compile", "count"), [(False, 800), (True, 40)])
@pytest.mark.parametrize("named", [False, True])
def test_keys_select_what_numpy_selects_and_are_refused_where_it_refuses(named, compile, count):
    generator = np.random.default_rng(count)
    for _ in range(count):
        sizes = generator.choice([0, 1, 3, 3, 3, 4, 4], 3).tolist()
        array = np.arange(np.prod(sizes)).reshape(sizes)
        key = tuple(random_item(generator) for _ in range(generator.integers(1, 5)))
        shape = list("abc") if named else sizes
        try:
            expected = array[key]
        except IndexError:
            with pytest.raises(og.Error):
                indexed(array, key, shape, compile)
        else:
            found = indexed(array, key, shape, compile)
            np.testing.assert_array_equal(found, expected, f"{sizes} {key}", strict=True)


ONE_ROW = [np.s_[:1], np.s_[-1:], np.s_[1:2], np.s_[-2:-1], np.s_[:, :1], np.s_[:1, -1:]]


@pytest.mark.parametrize("shape", [(4, 3), (2, 1)])
def test_a_slice_of_at_most_one_element_broadcasts(program, exe, shape):
    x, array = og.data("x", ["n", "m"]), np.random.default_rng(0).random(shape, "float32")
    results = [og.where(x[key] > 0.5, x[key] - x, x) for key in ONE_ROW]
    results += [x[:1, None] @ x[..., None], *og.gradients(x * x[-1:], x)]
    *found, products, gradient = exe.run(program, {"x": array}, results)
    for key, value in zip(ONE_ROW, found, strict=True):
        np.testing.assert_array_equal(value, np.where(array[key] > 0.5, array[key] - array, array))
    np.testing.assert_allclose(products, array[:1, None] @ array[..., None], 1e-6)
    last = np.arange(len(array))[:, None] == len(array) - 1
    np.testing.assert_allclose(gradient, array[-1:] + last * array.sum(0), 1e-6)


def test_a_slice_that_turns_out_empty_broadcasts_only_to_nothing(program, exe):
    x = og.data("x", ["n"])
    assert exe.run(program, {"x": np.ones(0)}, [x - x[:1]])[0].shape == (0,)
    with pytest.raises(og.ShapeError, match="cannot broadcast"):
        exe.run(program, {"x": np.ones(0)}, [og.ones(3) - x[:1]])


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_the_bounds_of_a_slice_may_be_variables(program, exe, step):
    x, array = og.data("x", [2, "n"]), np.arange(10.0).reshape(2, 5)
    start, stop = og.data("start", [], "int32"), og.data("stop", [1], "int64")
    fetches = [x[..., None, start:stop:step], x[0, :stop:step], x[start::step]]
    fetches += og.gradients(fetches[0], x)
    for a, b in itertools.product([-7, -5, -2, 0, 1, 4, 9], repeat=2):
        taken = np.zeros_like(array)
        taken[:, a:b:step] = 1
        expected = [array[..., None, a:b:step], array[0, :b:step], array[a::step], taken]
        found = exe.run(program, {"x": array, "start": a, "stop": [b]}, fetches)
        np.testing.assert_equal(found, expected)


def test_one_row_at_a_fed_position_broadcasts(program, exe):
    x, i, array = og.data("x", ["n"]), og.data("i", [], "int32"), np.arange(4.0)
    for at in (0, 3, -2):
        (found,) = exe.run(program, {"x": array, "i": at}, [x - x[i : i + 1]])
        np.testing.assert_equal(found, array - array[at])


def test_a_variable_serves_wherever_a_size_does(program, exe):
    x, n = og.arange(6.0), og.data("n", [], "int64")
    fetches = [og.arange(n), og.ones([n]), og.narrow(x, 0, 1, n), og.reshape(x, [n, -1])]
    fetches.append(
        og.scan(lambda total, i: (total + og.sum(x[:i]), None), 0.0, og.arange(n + 2))[0]
    )
    expected = [[0, 1], [1, 1], [1, 2], [[0, 1, 2], [3, 4, 5]], 4]
    np.testing.assert_equal([x.tolist() for x in exe.run(program, {"n": 2}, fetches)], expected)
    with pytest.raises(og.ShapeError, match="a slice's bound is one integer"):
        x[: x[0]]
