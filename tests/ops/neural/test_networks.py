"""What the op table cannot say of the network ops: state, test clones and the form of gradients."""

import numpy as np
import pytest
from op_table import normal
from op_table.harness import op_types

import opgraph as og
from opgraph.framework.liveness import needed_ops


@pytest.fixture
def program():
    with og.program_guard(og.Program(seed=1)) as program:
        yield program


def running_statistics(channels=1):
    mean = og.create_global_var([channels], 0, name="mean")
    return mean, og.create_global_var([channels], 1, name="variance")


def statistics_of(program):
    return np.concatenate([program.scope["mean"], program.scope["variance"]])


def test_batch_norm_normalizes_by_the_biased_variance_and_tracks_the_unbiased(program, exe):
    y = og.batch_norm(og.data("x", ["n", 1], "float32"), *running_statistics(), training=True)
    (found,) = exe.run(program, {"x": [[1.0], [3]]}, [y])
    np.testing.assert_allclose(found, [[-1], [1]], rtol=1e-5)
    np.testing.assert_allclose(statistics_of(program), [0.2, 1.1], rtol=1e-6)


def test_an_empty_batch_leaves_the_statistics(program, exe):
    y = og.batch_norm(og.data("x", ["n", 1], "float32"), *running_statistics(), training=True)
    assert exe.run(program, {"x": np.zeros((0, 1))}, [y])[0].shape == (0, 1)
    np.testing.assert_array_equal(statistics_of(program), [0, 1])


def test_batch_norm_called_twice_chains_its_statistics(program, exe):
    x, running = og.data("x", [2, 1], "float32"), running_statistics()
    outputs = [og.batch_norm(part, *running, training=True) for part in (x, 2 * x)]
    exe.run(program, {"x": [[1.0], [3]]}, outputs)
    np.testing.assert_allclose(statistics_of(program), [0.58, 1.79], rtol=1e-6)


def test_instance_norm_tracks_the_mean_of_its_samples_statistics(program, exe):
    y = og.instance_norm(og.data("x", [2, 1, 2], "float32"), *running_statistics(), momentum=0.5)
    feed = {"x": np.array([[[1.0, 3]], [[2, 6]]])}
    exe.run(program, feed, [y])
    np.testing.assert_allclose(statistics_of(program), [1.5, 3], rtol=1e-6)
    (found,) = exe.run(program.clone(for_test=True), feed, [y])
    np.testing.assert_allclose(found, (feed["x"] - 1.5) / np.sqrt(3), rtol=1e-5)


def test_a_test_clone_of_batch_norm_has_the_test_gradient_and_keeps_its_state(program, exe):
    x = og.data("x", [2, 1], "float32")
    y = og.batch_norm(x, *running_statistics(), training=True)
    doubled = 2 * og.gradients(y, x)[0]
    feed = {"x": np.array([[1.0], [3]])}
    np.testing.assert_allclose(exe.run(program, feed, [doubled])[0], 0, atol=1e-6)
    clone, before = program.clone(for_test=True), statistics_of(program)
    for _ in range(2):
        found, gradient = exe.run(clone, feed, [y, doubled])
        np.testing.assert_allclose(found, (feed["x"] - 0.2) / np.sqrt(1.1), rtol=1e-5)
        np.testing.assert_allclose(gradient, 2 / np.sqrt(1.1), rtol=1e-5)
    np.testing.assert_array_equal(statistics_of(program), before)


def test_batch_norm_without_running_statistics_is_the_same_in_a_test_clone(program, exe):
    y = og.batch_norm(og.data("x", [2, 1], "float32"), None, None, training=True)
    (found,) = exe.run(program.clone(for_test=True), {"x": [[1.0], [3]]}, [y])
    np.testing.assert_allclose(found, [[-1], [1]], rtol=1e-5)


def test_running_statistics_get_no_gradient(program):
    running = running_statistics()
    y = og.batch_norm(og.data("x", [2, 1], "float32"), *running)
    assert og.gradients(y, running) == [None, None]


def test_dropout_of_a_constant_draws_anew_and_its_gradient_uses_the_same_mask(program, exe):
    x = og.ones([200])
    y = og.dropout(x)
    fetches = [y, *og.gradients(y, x)]
    first, second = exe.run(program, {}, fetches), exe.run(program, {}, fetches)
    assert set(first[0]) == {0, 2}
    assert (first[0] != second[0]).any()
    np.testing.assert_array_equal(*first)
    np.testing.assert_array_equal(*second)


def test_a_dropout_mask_depends_on_neither_the_path_nor_the_other_fetches():
    def masks(compile, fetches):
        with og.program_guard(og.Program(seed=1)) as program:
            x = og.ones([200])
            og.dropout(x).named("first"), og.dropout(x).named("second")
        return og.Executor(compile=compile).run(program, {}, fetches)

    first, second = masks(False, ["first", "second"])
    assert (first != second).any()
    np.testing.assert_array_equal(masks(True, ["first", "second"]), [first, second])
    np.testing.assert_array_equal(masks(True, ["second"]), [second])


def test_dropout_inside_attention_shares_its_mask_and_leaves_a_test_clone(program, exe):
    query, value = og.data("query", [6, 4], "float32"), og.constant(np.eye(6), "float32")
    weights = og.scaled_dot_product_attention(query, query, value, dropout_p=0.5)
    fetches = [weights, *og.gradients(weights, value)]
    plain = og.scaled_dot_product_attention(query, query, value)
    for each, dropped in [(program, True), (program.clone(for_test=True), False)]:
        found, gradient, expected = exe.run(each, {"query": normal(6, 4)}, [*fetches, plain])
        assert (found == 0).any() == dropped
        np.testing.assert_allclose(found, expected * (found != 0) * (1 + dropped), rtol=1e-5)
        np.testing.assert_allclose(gradient[:, 0], found.sum(0), rtol=1e-5)


LOOKUPS = {
    "embedding": lambda ids, table, offsets: og.embedding(ids, table, padding_idx=0),
    "rows": lambda ids, table, offsets: og.embedding_bag(og.reshape(ids, [-1, 2]), table),
    "sum": lambda *inputs: og.embedding_bag(*inputs, mode="sum", per_sample_weights=og.ones([6])),
    "mean": lambda *inputs: og.embedding_bag(*inputs, padding_idx=0),
    "max": lambda *inputs: og.embedding_bag(*inputs, mode="max", padding_idx=0),
}


@pytest.mark.parametrize("lookup", LOOKUPS.values(), ids=list(LOOKUPS))
def test_a_tables_gradient_is_one_index_add_into_zeros(program, lookup):
    table = og.create_parameter([1000, 3])
    out = lookup(og.data("ids", [6], "int64"), table, og.data("offsets", ["bags"], "int64"))
    (gradient,) = og.gradients(out, table)
    ops = needed_ops(program.global_block().ops, [gradient])
    zeros, scatter, _ = [op for op in ops if 1000 in op.outputs[0].shape]
    assert (zeros.type, zeros.value) == ("full", 0)
    assert (scatter.type, scatter.attributes) == (
        "scatter",
        {"axis": 0, "whole": True, "mode": "add"},
    )


def test_the_gradients_of_a_convolutional_classifier_need_no_scatter(program):
    x = og.data("x", ["n", 1, 6, 6], "float32")
    features = og.max_pool2d(og.relu(og.conv2d(x, normal(3, 1, 3, 3))), 2)
    loss = og.cross_entropy(og.reshape(features, [-1, 12]), og.data("y", ["n"], "int64"))
    og.gradients(loss, x)
    assert "scatter" not in op_types(program.global_block().ops)


def test_windows_follow_spatial_sizes_that_are_named(exe):
    def run(shape, x):
        with og.program_guard(og.Program()) as program:
            image = og.data("x", shape, "float64")
            y = og.conv2d(image, normal(2, 2, 3, 3), stride=2, padding=1)
            y = og.interpolate(og.max_pool2d(y, 2, ceil_mode=True), scale_factor=1.5)
            y = og.adaptive_avg_pool2d(og.conv_transpose2d(y, normal(2, 1, 2, 2), stride=2), 3)
            return exe.run(program, {"x": x}, [y, *og.gradients(y * y, image)])

    x = normal(1, 2, 9, 12)
    for found, expected in zip(run([1, 2, "h", "w"], x), run(x.shape, x), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-10, atol=1e-12)
