"""The rewriter carries names, source lines, op ids, roles and nested blocks, and prunes."""

import numpy as np
import pytest

import opgraph as og
from opgraph.framework.block import trace
from opgraph.framework.context import Role, building, building_with
from opgraph.framework.liveness import all_ops, dependents, needed_ops
from opgraph.framework.rewrite import prune, rebuild_op, replay, replay_ops, rewrite
from opgraph.framework.runtime.interpreter import Run

X = np.float32([0.5, -1, 2])


@pytest.fixture
def x(program):
    return og.data("x", [3])


def graph_of(*outputs):
    block = outputs[0].block
    return prune(block, block.sources(), outputs)


def types(ops):
    return [op.type for op in ops]


def notes(op):
    return op.location, op.role, op.name_scope, [(x.name, x.stop_gradient) for x in op.outputs]


def tanh_by_sigmoid(graph):
    def rule(op, inputs):
        return [2 * og.sigmoid(2 * inputs[0]) - 1] if op.type == "tanh" else None

    return rewrite(graph, rule, nested=tanh_by_sigmoid)


def test_a_kept_op_keeps_everything_and_so_its_draws(x):
    with og.name_scope("layer"):
        y = (og.tanh(x) * og.rand([3])).named("y")
    y.op.inputs[1].stop_gradient = True
    source = graph_of(y, *og.gradients(y, x))
    copy = rewrite(source)
    assert str(copy) == str(source)
    assert [(op.id, notes(op)) for op in copy.ops] == [(op.id, notes(op)) for op in source.ops]
    assert {op.role for op in copy.ops} == {Role.FORWARD, Role.BACKWARD}
    assert set(copy.ops).isdisjoint(source.ops)
    np.testing.assert_equal(Run(7).call(copy, [X]), Run(7).call(source, [X]))


def test_what_a_rule_builds_takes_the_place_of_the_op(x):
    with og.name_scope("layer"), building_with(role=Role.UPDATE):
        y = og.tanh(x).named("y")
    y.stop_gradient = True
    source = graph_of(og.exp(y))
    before, graph = str(source), tanh_by_sigmoid(source)
    *built, last = graph.ops
    assert {notes(op)[:3] for op in built} == {(y.op.location, Role.UPDATE, "layer.")}
    assert notes(built[-1]) == notes(y.op) and notes(last) == notes(source.ops[-1])
    assert "tanh" not in types(graph.ops) and str(source) == before
    np.testing.assert_allclose(Run().call(graph, [X])[0], np.exp(np.tanh(X)), 1e-6)


def test_new_ops_take_no_name_and_no_id_of_a_kept_one(x):
    source = graph_of(og.rand([3]), og.tanh(x), later := og.rand([3]))
    graph = rewrite(source, lambda op, _: [og.rand([3])] if op.type == "tanh" else None)
    assert graph.outputs[2].name == later.name
    assert len({draw.tobytes() for draw in Run().call(graph, [X])}) == 3


def test_a_value_that_was_there_before_keeps_its_own_name(x):
    source = graph_of(og.identity(og.exp(x).named("kept")).named("dropped"))
    graph = rewrite(source, lambda op, inputs: inputs if op.type == "identity" else None)
    assert [y.name for y in graph.outputs] == ["kept"]


def test_nested_blocks_are_rewritten_at_any_depth(x):
    def step(h, _):
        return og.cond(h[0] > 0, lambda: og.tanh(h).named("inner"), lambda: -h), None

    source = graph_of(og.scan(step, x, length=2)[0])
    graph = tanh_by_sigmoid(source)
    (old,) = (op for op in all_ops(source.ops) if op.type == "tanh")
    (new,) = (op for op in all_ops(graph.ops) if op.outputs[0].name == "inner")
    assert new.type == "subtract" and notes(new) == notes(old)
    np.testing.assert_allclose(Run().call(graph, [X]), Run().call(source, [X]), 1e-6)


def test_what_a_rule_leaves_unused_is_dropped(x):
    source = graph_of(og.tanh(og.exp(x)))
    graph = rewrite(source, lambda op, _: [og.zeros([3])] if op.type == "tanh" else None)
    assert types(graph.ops) == ["full"] and set(graph.vars) == {"x", "tanh_0"}


def test_pruning_keeps_writes_and_the_ops_that_bind_needed_dims(program, x):
    og.exp(x)
    og.assign(og.create_global_var([3], 0.0), og.tanh(x))
    graph = graph_of(og.ones(og.nonzero(x).shape))
    assert types(graph.ops) == ["tanh", "assign", "nonzero", "full"]
    assert list(graph.writes) == [graph.inputs[1]]
    assert graph.outputs[0] in dependents(graph.ops, graph.inputs[:1])


def test_a_replay_has_new_names_and_the_callers_role_but_the_same_ids(program, x):
    body = trace(lambda h: [og.tanh(h) * og.rand([3])], [("h", x.type)])
    with building_with(role=Role.BACKWARD):
        first, second = (replay(body, [x])[0] for _ in range(2))
    ops = program.global_block().ops
    assert first.name != second.name and {op.role for op in ops} == {Role.BACKWARD}
    assert [(op.id, op.location) for op in ops] == [(op.id, op.location) for op in body.ops] * 2


def test_given_values_are_not_computed_again(program, x):
    y = og.tanh(middle := og.exp(x))
    ops = program.global_block().ops
    assert needed_ops(ops, [y], {middle}) == [y.op]
    (copy,) = replay_ops(ops[:], {middle: x}, [y])
    assert copy.op.type == "tanh" and copy.op.inputs[0] is x


def test_a_rebuilt_op_infers_its_types_again(x):
    def rule(op, inputs):
        return rebuild_op(op, [og.cast(inputs[0], "float64")])

    (y,) = rewrite(graph_of(source := og.softmax(x)), rule).outputs
    assert y.dtype == y.op.body.outputs[0].dtype == "float64"
    assert (y.op.id, notes(y.op)) == (source.op.id, notes(source.op))


def test_a_failing_rule_names_the_line_of_its_op_and_leaves_no_trace(program, x):
    y = og.tanh(x)
    with pytest.raises(og.ShapeError) as caught:
        rewrite(graph_of(y), lambda op, inputs: [og.reshape(inputs[0], [2])])
    assert caught.value.location == y.op.location
    assert building.block is program.global_block() and building.location is None
