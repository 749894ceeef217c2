"""Rows for indexing, gathering and scattering."""

import numpy as np

import opgraph as og
from opgraph.ops.tensor.indexed import Scatter

from . import NAN, Case, Refusal, alike, booleans, integers, normal

X, MATRIX, EMPTY = normal(5, 4, 3), normal(4, 3), normal(0, 3)
INDEX, SOURCE = np.array([[0, 2, 1], [2, 2, 1], [0, 2, 0]]), normal(3, 3)
SPARSE = np.array([[0.0, 2, 0], [NAN, -0.0, 1], [0, 0, 0], [0, 3, 0]])
COMBINERS = {"sum": np.sum, "prod": np.prod, "mean": np.mean, "amax": np.max, "amin": np.min}


def indexed(name, expression, inputs, in_torch=True, **options):
    """An expression that needs no module. PyTorch has no negative steps."""
    torch = (lambda torch, *tensors: expression(*tensors)) if in_torch else None
    return Case(name, expression, inputs, expression, torch, **{"named": [0], **options})


def scattered(x, index, source, combine, include_self=True):
    """Along axis 0, by listing what each element is sent."""
    result = x.copy()
    for row, column in np.ndindex(x.shape):
        if sent := list(source[: len(index), column][index[:, column] == row]):
            result[row, column] = combine([x[row, column]] * include_self + sent)
    return result


def scatter_reduce(reduce, name="", inputs=(MATRIX, INDEX, SOURCE), **options):
    return alike(
        f"scatter_reduce_{reduce}{name}",
        lambda m, x, i, y: [
            m.scatter_reduce(x, 0, i, y, reduce, include_self=s) for s in (True, False)
        ],
        inputs,
        lambda *arrays: [scattered(*arrays, COMBINERS[reduce], s) for s in (True, False)],
        named=[0],
        **options,
    )


ROWS = [
    indexed("positions", lambda x: [x[1], x[-1, 2], x[..., -2], x[0, 1, 2], x[()]], [X]),
    indexed(
        "slices",
        lambda x: [x[1:], x[:-1:2], x[-2:, 1:9], x[3:1], x[None, :, None, 1], x[-9:2, ..., None]],
        [X],
        edges=[[normal(1, 4, 3)], [normal(0, 4, 3)]],
    ),
    indexed(
        "negative_steps",
        lambda x: [x[::-1], x[3:0:-2, ::-3], x[-2::-1], x[:1:-1], x[1:3:-1]],
        [X],
        in_torch=False,
        edges=[[normal(1, 4, 3)], [normal(0, 4, 3)]],
    ),
    indexed(
        "dims_as_positions",
        lambda x, y: [y[: x.shape[0]], y[x.shape[0] - 1], y[-x.shape[0] :], x[: x.shape[0] // 2]],
        [normal(3), normal(6, 2)],
        edges=[[normal(0), normal(6, 2)]],
    ),
    indexed(
        "integer_arrays",
        lambda x, i, j: [x[i], x[:, j], x[i, j], x[i, :, j], x[1:, i, j], x[[0, -1], None]],
        [X, np.array([[0], [-1], [0]]), np.int32([2, -3, 1, 2])],
    ),
    indexed(
        "positions_beside_arrays",
        lambda x, i: [x[1, :, i], x[:, 1, i], x[i, ..., -1], x[:, i, ..., i], x[i[0]], x[[]]],
        [X, np.array([2, 0])],
        in_torch=False,
    ),
    indexed(
        "masks",
        lambda x, rows, both: [
            x[rows],
            x[both],
            x[rows, 1:, 0],
            x[:, np.array([1, 0, 0, 1], bool)],
        ],
        [X, np.array([1, 0, 1, 1, 0], bool), booleans(5, 4)],
        named=[0, 1, 2],
        edges=[[X, np.zeros(5, bool), np.ones((5, 4), bool)]],
    ),
    indexed("mask_of_its_own_values", lambda x: x[x > 0] * x[x > 0], [MATRIX], edges=[[EMPTY]]),
    alike(
        "masked_select",
        lambda m, x, mask: m.masked_select(x, mask),
        [MATRIX, np.array([True, False, True])],
        lambda x, mask: x[:, mask].ravel(),
        named=[0],
    ),
    alike(
        "nonzero",
        lambda m, x: [m.nonzero(x), *m.nonzero(x, as_tuple=True)],
        [SPARSE],
        lambda x: [np.argwhere(x), *np.nonzero(x)],
        named=[0],
        edges=[[EMPTY], [normal(2, 0)], [booleans(2, 3, 4)], [1.0], [0.0]],
        covers=["bind_dim"],
        smooth=False,
    ),
    alike(
        "gather",
        lambda m, x, i: [m.gather(x, 0, i), m.gather(x, -1, i)],
        [MATRIX, INDEX],
        lambda x, i: [np.take_along_axis(x, i, 0), np.take_along_axis(x[:3], i, 1)],
        named=[0],
    ),
    alike(
        "index_select",
        lambda m, x, i: m.index_select(x, 1, i),
        [X, np.int32([3, 0, 3])],
        lambda x, i: x[:, i],
        named=[1],
        edges=[[X, np.int32([])]],
    ),
    alike(
        "scatter",
        lambda m, x, i, y: [m.scatter(x, 0, i, y), m.scatter(x, 0, i, 2.5)],
        [MATRIX, np.array([[3, 0, 1], [0, 2, 3]]), normal(2, 3)],
        lambda x, i, y: [scattered(x, i, v, lambda sent: sent[-1]) for v in (y, y * 0 + 2.5)],
        named=[0],
    ),
    Case(
        "scatter_keeps_the_last",
        lambda x, i, y: og.scatter(x, 0, i, y),
        [MATRIX, INDEX, normal(5, 3)],
        lambda *arrays: scattered(*arrays, lambda sent: sent[-1]),
    ),
    Case(
        "scatter_gives_no_gradient_to_what_it_overwrites",
        lambda x, y: Scatter(axis=0, whole=True)(x, np.array([[1, 0], [1, 1]]), y),
        [np.zeros((3, 1)), np.arange(4.0).reshape(2, 2, 1)],
        lambda x, y: np.array([[1.0], [3], [0]]),
        gradients=[[[0], [0], [1]], [[[0], [1]], [[0], [1]]]],
    ),
    alike(
        "scatter_add",
        lambda m, x, i, y: m.scatter_add(x, 0, i, y),
        [MATRIX, INDEX, SOURCE],
        lambda *arrays: scattered(*arrays, np.sum),
        named=[1, 2],
    ),
    alike(
        "index_add",
        lambda m, x, i, y: m.index_add(x, 0, i, y, alpha=2),
        [MATRIX, np.array([1, 3, 1]), SOURCE],
        lambda x, i, y: x + 2 * np.eye(4)[i].T @ y,
        named=[1, 2],
    ),
    *map(scatter_reduce, COMBINERS),
    scatter_reduce(
        "prod", "_at_zeros", [MATRIX, INDEX, SOURCE * [[0, 0, 1], [0, 0, 1], [1, 1, 0]]]
    ),
    scatter_reduce("amax", "_at_ties", [MATRIX, INDEX, np.full((3, 3), 9.0)], smooth=False),
    alike(
        "scatter_reduce_mean_of_integers",
        lambda m, x, i, y: m.scatter_reduce(x, 0, i, y, "mean"),
        [integers(-9, 9, 4, 3), INDEX, integers(-9, 9, 3, 3)],
        lambda *arrays: scattered(*arrays, lambda sent: sum(sent) // len(sent)),
    ),
    Refusal("position_too_high", lambda x: x[:, 4], [X], ["index 4", "axis 1", "[5, 4, 3]"]),
    Refusal("position_too_low", lambda x: x[-6], [X], ["index -6", "n = 5"], named=[0]),
    Refusal("array_too_low", lambda x, i: x[:, i], [X, [0, -5]], ["index -5", "axis 1", "size 4"]),
    Refusal("array_into_the_next_row", lambda x, i: x[i * 0, i], [X, [4]], ["index 4", "size 4"]),
    Refusal("array_into_nothing", lambda x, i: x[i], [EMPTY, [0]], ["axis 0"], named=[0]),
    Refusal("arrays_of_other_shapes", lambda x: x[[0, 1], [0, 1, 2]], [X], ["broadcast"]),
    Refusal("too_many_indices", lambda x: x[0, 0, 0, 0], [X], ["too many", "3 axes"]),
    Refusal("two_ellipses", lambda x: x[..., 0, ...], [X], ["one ellipsis"]),
    Refusal("step_of_zero", lambda x: x[::0], [X], ["step"]),
    Refusal("float_index", lambda x: x[1.0], [X], ["integers"]),
    Refusal("variable_bound", lambda x, i: x[:i], [X, 2.0], ["one integer"]),
    Refusal("mask_too_short", lambda x, m: x[m], [X, booleans(3)], ["mask", "3 != 5"]),
    Refusal("lone_bool", lambda x: x[True], [X], ["mask needs an axis"]),
    Refusal(
        "gather_does_not_wrap", lambda x, i: og.gather(x, 0, i), [normal(3), [-1]], ["index -1"]
    ),
    Refusal(
        "scatter_too_far",
        lambda x, i: og.scatter(x, 0, i, 1),
        [normal(3), [3]],
        ["index 3", "size 3"],
    ),
    Refusal(
        "unknown_reduction",
        lambda x, i, y: og.scatter_reduce(x, 0, i, y, "max"),
        [MATRIX, INDEX, SOURCE],
        ["'max'", "amax"],
    ),
]
