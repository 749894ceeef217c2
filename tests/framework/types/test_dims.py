"""The algebra of named dims."""

import operator
import random

import numpy as np
import pytest

import opgraph as og
from opgraph.framework.types import dims

a, b, c = map(dims.symbol, "abc")


@pytest.mark.parametrize(
    ("left", "right"),
    [
        (a + b, b + a),
        ((a + 1) * (a - 1), a * a - 1),
        (a * b * 4 // (2 * b), 2 * a),
        ((a * a - b * b) // (a + b), a - b),
        ((2 * a + 5) // 2, a + 2),
        ((a + 2) // 2, a // 2 + 1),
        (6 * a % 3, 0),
        (a - a, 0),
        (dims.minimum(a, a + b), a),
        (dims.maximum(a, 0), a),
        (dims.minimum(a, b), dims.minimum(b, a)),
        (a // np.int64(2), a // 2),
        (np.int64(7) // a, 7 // a),
        (a % np.int32(3), a % 3),
    ],
    ids=str,
)
def test_equal_expressions_have_one_form(left, right):
    assert left == right
    assert (type(left), hash(left), str(left)) == (type(right), hash(right), str(right))


def test_a_bare_name_equals_its_string():
    assert (a, 3) == ("a", 3)
    assert a + 1 != "a + 1"
    assert dims.symbol("a + 1") != a + 1


def random_expression(rng, values, depth):
    """A size, and the number that it is for `values`."""
    if depth == 0 or rng.random() < 0.15:
        leaf = rng.choice([*values, -2, 1, 2, 3])
        return (dims.symbol(leaf), values[leaf]) if leaf in values else (leaf, leaf)
    (left, x), (right, y) = (random_expression(rng, values, depth - 1) for _ in range(2))
    pairs = [(f, f) for f in (operator.add, operator.sub, operator.mul)]
    pairs += [(dims.minimum, min), (dims.maximum, max)]
    pairs += [(f, f) for f in (operator.floordiv, operator.mod) if y]
    on_sizes, on_numbers = rng.choice(pairs)
    return on_sizes(left, right), on_numbers(x, y)


def test_simplifying_keeps_values_and_claims_only_true_bounds():
    rng = random.Random(0)
    for _ in range(1500):
        values = {name: rng.randrange(7) for name in "abc"}
        size, number = random_expression(rng, values, 3)
        assert dims.evaluate(size, values) == number, (size, values)
        assert number >= 0 or not dims.is_at_most(0, size), (size, values)


@pytest.mark.parametrize(
    ("size", "text"),
    [(2 * a * b - c + 1, "2*a*b - c + 1"), (3 - a, "-a + 3"), ((a + 1) // 2, "((a + 1)//2)")],
)
def test_text(size, text):
    assert str(size) == text


@pytest.mark.parametrize("use", [int, float, range, lambda size: size > 1])
def test_python_cannot_use_a_dim_as_a_number(use):
    with pytest.raises(og.ShapeError, match="dim a is known only at run time"):
        use(a)


def test_an_unbound_dim_is_named():
    with pytest.raises(og.ShapeError, match="nothing gives the dim b a size"):
        dims.evaluate(a + b, {"a": 1})


def test_a_dim_is_an_operand(program, evaluate):
    x = og.data("x", ["n"])
    (n,) = x.shape
    values = evaluate(og.sum(x) / n, n * 0.5, 1.0 - n, 6 / n, x=[1, 2, 6])
    assert values == [3, 1.5, -2, 2]


def test_unnamed_dims_are_distinct(program):
    x, y = og.data("x", [None, -1]), og.data("y", [None])
    assert len({*x.shape, *y.shape}) == 3
