"""Rows for the ops that make values, pass them on or store them."""

import numpy as np

import opgraph as og
from opgraph.ops.math.scaling import ScaleGradient

from . import INF, NAN, SPECIAL, Case, Refusal, alike, integers, normal

X = normal(4, 3)


def accumulate(x):
    total = og.create_global_var([3], 1.0, x.dtype)
    og.assign(total, total + og.sum(x, 0))
    return total * 2


def doubled(x):
    total = og.create_global_var([x.shape[1]], 0, x.dtype)
    og.assign(total, og.sum(x, 0))
    og.assign(total, 2 * og.next_value(total))
    return total + og.sum(x, 0)


def assign_twice(x):
    state = og.create_global_var([4, 3], 0.0)
    return [og.assign(state, x), og.assign(state, -x)]


ROWS = [
    Case(
        "constant",
        lambda x: [
            x + np.arange(3.0),
            og.constant([[1, 2]]),
            og.constant([NAN, -INF]),
            og.constant(True),
        ],
        [X],
        lambda x: [x + np.arange(3), [[1, 2]], np.float32([NAN, -INF]), True],
        smooth=False,
        gradients=[np.ones((4, 3))],
    ),
    Case(
        "list_keeps_its_digits", lambda x: x * [0.1, 0.2, 0.3], [X], lambda x: x * [0.1, 0.2, 0.3]
    ),
    alike(
        "full",
        lambda m, x: [m.full((2, 3), 7), m.zeros_like(x), m.ones_like(x), m.full_like(x, -INF)],
        [X],
        named=[0],
        fixed=[0],
    ),
    Case(
        "dim_as_a_value",
        lambda x: [x / x.shape[0], x * x.shape[0] ** -0.5, og.constant(x.shape[0] * 2 + 1)],
        [X],
        lambda x: [x / 4, x / 2, 9],
        named=[0],
    ),
    Case("identity", og.identity, [X], lambda x: x, named=[0]),
    Case(
        "scale_gradient",
        lambda x: (
            ScaleGradient()(x, og.full([], 4, x.dtype))
            + ScaleGradient(inverse=True)(x, og.full([], 2, x.dtype))
        ),
        [X],
        lambda x: 2 * x,
    ),
    Case(
        "stop_gradient",
        lambda x: x * og.stop_gradient(x),
        [X],
        np.square,
        torch=lambda torch, x: x * x.detach(),
        smooth=False,
        gradients=[X],
    ),
    Case(
        "cast",
        lambda x: [og.cast(x, dtype) for dtype in ("int64", "int8", "bool", "float32")],
        [np.float32([-2.7, -0.0, 0.5, 100.9])],
        lambda x: [x.astype(dtype) for dtype in ("int64", "int8", "bool", "float32")],
        named=[0],
        fixed=[0],
    ),
    Case(
        "cast_of_what_does_not_fit",
        lambda x: [og.cast(x, "int64"), og.cast(x, "uint8"), og.cast(x, "bool")],
        [[NAN, INF, -1e30, 300.0]],
        lambda x: [[-(2**63)] * 3 + [300], np.uint8([0, 0, 0, 44]), [True] * 4],
        smooth=False,
    ),
    Case(
        "cast_gives_the_gradient_back_in_its_dtype",
        lambda x: og.cast(og.cast(x, "float64") ** 2, x.dtype),
        [X],
        np.square,
        gradients=[2 * X],
    ),
    alike(
        "arange",
        lambda m, x: [
            m.arange(x.shape[0]),
            m.arange(1, 2 * x.shape[0], 3),
            m.arange(x.shape[0], -1, -2),
        ],
        [X],
        named=[0],
        covers=["iota"],
        smooth=False,
    ),
    alike(
        "arange_of_floats",
        lambda m: [m.arange(0.5, 2, 0.4), m.arange(3.0), m.arange(2, 2)],
        [],
        lambda: [np.float32([0.5, 0.9, 1.3, 1.7]), np.float32([0, 1, 2]), np.arange(0)],
    ),
    alike(
        "linspace",
        lambda m, x: [m.linspace(-1, 0.7, x.shape[0]), m.linspace(2, 3, 1), m.linspace(0, 1, 0)],
        [X],
        lambda x: [np.linspace(-1, 0.7, 4, dtype="float32"), np.float32([2]), np.float32([])],
        named=[0],
    ),
    alike(
        "eye",
        lambda m, x: [m.eye(x.shape[0]), m.eye(2, 3)],
        [X],
        lambda x: [np.eye(4, dtype="float32"), np.eye(2, 3, dtype="float32")],
        named=[0],
    ),
    Case(
        "one_hot",
        lambda x: [og.one_hot(x, 6), og.one_hot(x)],
        [integers(0, 4, 5, 2)],
        lambda x: [np.eye(count, dtype="int64")[x] for count in (6, x.max() + 1)],
        torch=lambda torch, x: [torch.nn.functional.one_hot(x, count) for count in (6, -1)],
        named=[0],
        covers=["check"],
    ),
    alike(
        "triangles",
        lambda m, x: [m.tril(x), m.triu(x), m.tril(x, -1), m.triu(x, 2)],
        [normal(2, 3, 4)],
        named=[0],
        edges=[[SPECIAL[:12].reshape(4, 3)], [np.ones((3, 3), bool)]],
    ),
    Case("assign", accumulate, [X], lambda x: 2 + 4 * x.sum(0), named=[0], fixed=[0], runs=3),
    Case("next_value", doubled, [X], lambda x: 3 * x.sum(0), named=[0], fixed=[0], runs=2),
    Refusal("list_of_variables", lambda x: og.add(x, [x, x]), [X], ["og.stack"]),
    Refusal("constant_of_text", lambda: og.constant("one"), [], ["'one'"]),
    Refusal("full_beyond_its_dtype", lambda: og.full([2], 300, "uint8"), [], ["uint8", "300"]),
    Refusal("full_of_text", lambda: og.full([2], "one"), [], ["number", "'one'"]),
    Refusal("negative_size", lambda: og.zeros([-2]), [], ["negative"]),
    Refusal("unknown_dtype", lambda x: og.cast(x, "complex64"), [X], ["complex64", "float32"]),
    Refusal("arange_that_stands_still", lambda: og.arange(0, 5, 0), [], ["step"]),
    Refusal("arange_the_wrong_way", lambda: og.arange(5, 0), [], ["from 5 to 0"]),
    Refusal("arange_without_end", lambda: og.arange(INF), [], ["inf"]),
    Refusal("class_too_high", lambda x: og.one_hot(x, 3), [[0, 3]], ["class 3", "3 classes"]),
    Refusal("negative_class", og.one_hot, [[1, -1]], ["class -1"]),
    Refusal("tril_of_a_vector", og.tril, [normal(3)], ["matrix"]),
    Refusal("assign_to_an_input", lambda x: og.assign(x, x), [X], ["only parameters"]),
    Refusal("assign_twice", assign_twice, [X], ["assigned twice"]),
]
