"""Each graph pass against the graph that it should give, and by value."""

import copy

import numpy as np
import pytest
from verifying import verified

import opgraph as og
from opgraph.executor.compiled import optimized_graph
from opgraph.executor.cpu.host import host_target
from opgraph.executor.plan import Plan


@pytest.fixture
def optimized(program, agree):
    def graph_of(*fetches):
        agree(*fetches)
        return optimized_graph(Plan(program, fetches), host_target())

    return graph_of


def types(graph):
    return [op.type for op in graph.ops]


def test_what_nothing_needs_is_pruned(fed, optimized):
    x = fed(3)
    og.exp(x)
    assert types(optimized(og.tanh(x))) == ["tanh"]


def test_composites_are_taken_apart_inside_bodies_too(fed, optimized):
    graph = optimized(og.scan(lambda h, _: (og.softmax(h), None), og.glu(fed(6)), length=2)[0])
    ops = [*graph.ops, *(op for loop in graph.ops for b in loop.blocks() for op in b.ops)]
    assert "exp" in [op.type for op in ops]
    assert not any(isinstance(op, og.CompositeOp) for op in ops)


def test_equal_ops_are_merged(fed, optimized):
    x = fed(3)
    assert types(optimized(og.exp(og.tanh(x)) + og.exp(og.tanh(x)))) == ["tanh", "exp", "add"]


def test_the_two_zeros_are_not_merged(fed, agree):
    x = fed(array=[1.0])
    assert np.concatenate(agree(x / 0.0, x / -0.0)).tolist() == [np.inf, -np.inf]


def test_views_that_change_nothing_are_dropped(fed, optimized):
    x = og.expand(og.reshape(og.transpose(og.identity(fed(2, 3)), [0, 1]), [2, 3]), [2, 3])
    assert types(optimized(og.exp(x))) == ["exp"]


def test_constants_are_folded(fed, optimized):
    y = fed(3) * og.exp(og.constant(np.float32([1, 2, 3])) + 1)
    assert types(optimized(y)) == ["constant", "multiply"]


def test_a_constant_that_would_fail_does_so_only_if_reached(fed, agree):
    def bad():
        return og.index_select(og.constant([1.0, 2.0]), 0, og.constant([5, 0]))

    x = fed(array=[1, 2])
    agree(og.cond(og.sum(x) < 0, bad, lambda: x))


def test_a_product_that_is_only_used_transposed_is_computed_that_way(fed, optimized):
    assert types(optimized(og.transpose(fed(3, 4) @ fed(4, 5), [1, 0]))) == ["contract"]


def test_a_product_that_is_used_both_ways_is_computed_once(fed, optimized):
    y = fed(3, 4) @ fed(4, 5)
    assert types(optimized(y, og.transpose(y, [1, 0]))) == ["contract", "transpose"]


def test_dims_that_must_be_equal_become_one(fed, optimized):
    graph = optimized(fed("n", n=4) + fed("m", m=4))
    assert len({x.shape for x in graph.vars.values()}) == 1


def test_dims_that_were_made_one_are_still_checked(program, fed, feed):
    y = fed("n", n=4) + fed("m", m=5)
    with pytest.raises(og.ShapeError, match=r"m = 5, n = 4"):
        og.Executor().run(program, feed, [y])


def test_the_verifier_refuses_ops_out_of_order(fed, optimized):
    graph = optimized(og.exp(og.tanh(fed(3))))
    graph.ops.reverse()
    with pytest.raises(AssertionError, match=r"copy gave a faulty graph.* runs before its inputs"):
        verified(copy.copy)(graph)
