"""The index algebra against brute force."""

import itertools
import operator
import random

import pytest

from opgraph.compiler.ir.expr import Rewriter
from opgraph.compiler.ir.index import Quotient, Var, as_index, flatten, unflatten
from opgraph.framework.types.dims import evaluate, symbol

N, M = symbol("n"), symbol("m")


def value_of(index, point, sizes):
    total = evaluate(index.offset, sizes)
    for atom, scale in index.terms.items():
        if isinstance(atom, Var):
            found = point[atom]
        else:
            divide = operator.floordiv if isinstance(atom, Quotient) else operator.mod
            found = divide(value_of(atom.dividend, point, sizes), evaluate(atom.divisor, sizes))
        total += found * evaluate(scale, sizes)
    return total


def random_index(rng, variables, numbers, depth):
    """An index, and the function of a point and sizes that it should be."""
    if depth == 0:
        var = rng.choice(variables)
        return var.index, lambda point, _: point[var]
    index, meaning = random_index(rng, variables, numbers, depth - 1)
    size, kind = rng.choice(numbers), rng.choice("+++-*//%%jj")
    if kind == "+":
        other, second = random_index(rng, variables, numbers, rng.randrange(depth))
        return index * size + other, lambda p, s: meaning(p, s) * evaluate(size, s) + second(p, s)
    if kind == "-":
        if rng.random() < 0.5:
            return index - size, lambda p, s: meaning(p, s) - evaluate(size, s)
        return size - index, lambda p, s: evaluate(size, s) - meaning(p, s)
    if kind == "j":  # What two reshapes in a row give.
        outer = rng.choice(numbers)
        joined = index // size % outer * size + index % size
        return joined, lambda p, s: meaning(p, s) % evaluate(size * outer, s)
    function = {"*": operator.mul, "/": operator.floordiv, "%": operator.mod}[kind]
    return function(index, size), lambda p, s: function(meaning(p, s), evaluate(size, s))


def points(variables, sizes):
    for values in itertools.product(*(range(evaluate(var.extent, sizes)) for var in variables)):
        yield dict(zip(variables, values, strict=True))


@pytest.mark.parametrize(
    ("numbers", "bindings", "count"),
    [
        ([1, 2, 3, 4, 6, 8, 12], [{}], 1500),
        ([2, 3, N, M, 2 * N, N * M, N + 1], [{"n": 1, "m": 2}, {"n": 3, "m": 1}], 250),
    ],
    ids=["numbers", "dims"],
)
def test_simplifying_keeps_values_and_bounds_hold(numbers, bindings, count):
    for seed in range(count):
        rng = random.Random(seed)
        variables = [Var(rng.choice(numbers)) for _ in range(2)]
        index, meaning = random_index(rng, variables, numbers, rng.randrange(1, 6))
        for sizes in bindings:
            values = [meaning(point, sizes) for point in points(variables, sizes)]
            assert [value_of(index, p, sizes) for p in points(variables, sizes)] == values, seed
            low, high = index.bounds
            assert low is None or evaluate(low, sizes) <= min(values), seed
            assert high is None or evaluate(high, sizes) >= max(values), seed


def test_substituting_a_variable_keeps_values():
    numbers = [2, 3, 4, 6]
    for seed in range(500):
        rng = random.Random(seed)
        old, variables = Var(rng.choice([6, 12, 24])), [Var(rng.choice(numbers)) for _ in range(2)]
        outer, outer_meaning = random_index(rng, [old], numbers, 3)
        inner, inner_meaning = random_index(rng, variables, numbers, 2)
        found = Rewriter({old: inner % old.extent}).index(outer)
        for point in points(variables, {}):
            expected = outer_meaning({old: inner_meaning(point, {}) % old.extent}, {})
            assert value_of(found, point, {}) == expected, seed


@pytest.mark.parametrize("shape", [(2, 3, 4), (N, 3, 4), (2, N, M), (N, M, 5, 2)])
def test_a_reshape_and_its_inverse_leave_no_division(shape):
    variables = [Var(size) for size in shape]
    assert unflatten(flatten(variables), variables) == {var: var.index for var in variables}
    flat = Var(flatten(variables).bounds[1] + 1)
    assert Rewriter(unflatten(flat.index, variables)).index(flatten(variables)) == flat.index


def test_a_stride_is_known_only_outside_divisions():
    i, j = Var(8), Var(8)
    index = i.index * 3 + j.index // 2
    assert (index.stride(i), index.stride(j), as_index(5).stride(i)) == (3, None, 0)
