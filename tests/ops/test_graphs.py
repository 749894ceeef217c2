"""What ops build, beyond the values that the op table checks."""

import numpy as np
import pytest

import opgraph as og
from opgraph.framework.context import Role


@pytest.fixture(autouse=True)
def program():
    with og.program_guard(og.Program()) as program:
        yield program


def primitives(ops):
    """The types of `ops`, with each composite replaced by its parts."""
    found = []
    for op in ops:
        found += primitives(op.body.ops) if isinstance(op, og.CompositeOp) else [op.type]
    return found


def gradient_ops(program, out, inputs):
    og.gradients(out, inputs, og.data("g", out.shape))
    return primitives(op for op in program.global_block().ops if op.role is Role.BACKWARD)


def test_the_gradient_of_scaled_rows_is_two_multiplies_and_a_sum(program):
    x, scale = og.data("x", ["n", 3]), og.data("scale", ["n"])
    built = gradient_ops(program, og.elementwise_mul(x, scale, axis=0), [x, scale])
    computing = [name for name in built if name not in ("identity", "reshape")]
    assert sorted(computing) == ["multiply", "multiply", "sum"]


@pytest.mark.parametrize("function", [og.subtract, og.elementwise_sub])
def test_the_gradient_of_a_difference_is_identity_and_negation(program, function):
    x, y = og.data("x", ["n", 3]), og.data("y", ["n", 3])
    assert set(gradient_ops(program, function(x, y), [x, y])) == {"identity", "negative"}


@pytest.mark.parametrize("exponent", [0, 1, 2, 2.0, 3, 4, 0.5, -0.5, -1, np.int64(2)])
def test_small_powers_and_their_gradients_need_no_pow(program, exponent):
    x = og.data("x", [3])
    og.gradients(x**exponent, x)
    assert "pow" not in primitives(program.global_block().ops)


@pytest.mark.parametrize("function", [og.prod, lambda x: og.cumprod(x, 0)[-1]])
def test_the_fourth_derivative_of_a_product_of_four_zeros_is_one(program, function):
    x = og.data("x", [4])
    value = function(x)
    for position in range(4):
        value = og.gradients(value, x)[0][position]
    assert og.Executor(compile=False).run(program, {"x": np.zeros(4)}, [value]) == [1]


@og.register
class Jitter(og.CompositeOp):
    type = "test_jitter"

    def decompose(self, x):
        return x + og.randn_like(x)


def test_a_composite_is_random_or_can_fail_if_a_part_does():
    x = og.data("x", [3])
    assert Jitter()(x).op.random
    assert not og.rsqrt(x).op.random
    assert x[og.data("i", [2], "int64")].op.can_fail
    assert not x[1:].op.can_fail


@pytest.mark.parametrize("compile", [False, True], ids=["uncompiled", "compiled"])
@pytest.mark.parametrize(
    "draw",
    [
        og.rand_like,
        og.randn_like,
        og.bernoulli,
        og.normal,
        Jitter(),
        lambda x: og.uniform(x.shape),
        lambda x: og.randint_like(x, 9),
        lambda x: og.randperm(64),
        lambda x: og.multinomial(x, 32),
    ],
)
def test_draws_differ_between_ops_and_between_runs(program, draw, compile):
    x = og.full([64], 0.5)
    both, executor = [draw(x), draw(x)], og.Executor(compile=compile)
    (first, second), (later, _) = (executor.run(program, {}, both) for _ in range(2))
    assert (first != second).any()
    assert (first != later).any()


def test_slices_of_a_named_dim_keep_its_name_where_they_can():
    x = og.data("x", ["n", 6])
    assert x[:, ::2].shape == ("n", 3)
    assert x[::-1].shape == ("n", 6)
    assert x[1:].shape == x[:-1].shape
    assert [part.shape for part in og.chunk(og.concat([x, x, x]), 3)] == [("n", 6)] * 3


def test_sizes_stay_plain_after_a_clamped_slice_and_after_padding_to_a_length():
    x, table = og.data("x", ["n"]), og.data("table", [16])
    assert (table[: x.shape[0]] + x).shape == ("n",)
    assert og.pad(x, [0, 16 - x.shape[0]]).shape == (16,)


def test_a_maker_does_not_need_its_model_fed(program):
    zeros = og.zeros_like(og.data("x", [2], "int8"))
    (found,) = og.Executor(compile=False).run(program, {}, [zeros])
    np.testing.assert_array_equal(found, np.int8([0, 0]), strict=True)


def test_einsum_takes_the_cheap_contraction_first():
    a, b, v = og.data("a", [50, 50]), og.data("b", [50, 50]), og.data("v", [50])
    body = og.einsum("ij,jk,k->i", a, b, v).op.body
    assert [op.outputs[0].shape for op in body.ops] == [(50,), (50,)]
