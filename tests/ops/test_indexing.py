"""Holds indexing to NumPy's on many generated keys, with fixed and with named dims."""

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
