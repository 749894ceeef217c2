"""Each op gets the first of its candidates that applies, on both paths, and `show` says why."""

import numpy as np
import pytest

import opgraph as og
from opgraph.compiler.passes.simplify import fold_constants
from opgraph.compiler.target import Claim
from opgraph.executor.debug.listing import listing
from opgraph.framework import registry
from opgraph.framework.registry import op_class
from opgraph.framework.rewrite import prune
from opgraph.framework.runtime import kernels

X = np.arange(6, dtype="float32").reshape(2, 3)


@pytest.fixture(autouse=True)
def _own_registries(monkeypatch):
    monkeypatch.setattr(kernels, "_kernels", dict(kernels._kernels))
    monkeypatch.setattr(Claim, "registered", list(Claim.registered))
    monkeypatch.setitem(registry._classes, "gram", Gram)


class Gram(og.CompositeOp):
    type = "gram"

    def decompose(self, x):
        return x @ x.T


def one_too_many(op, xp, x, y):
    return x @ y + 1


def test_a_kernel_for_a_composite_is_called_wherever_the_op_is(program, exe):
    x = og.data("x", ["n", 3])
    fetches = [x @ x.T, Gram()(x), og.cond(x[0, 0] == 0, lambda: x @ x.T, lambda: 0)]
    assert all((found == X @ X.T).all() for found in exe.run(program, {"x": X}, fetches))
    og.register_kernel("matmul")(one_too_many)
    assert all((found == X @ X.T + 1).all() for found in exe.run(program, {"x": X}, fetches))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_kernel_for_a_primitive_is_neither_folded_nor_dropped(program, exe, dtype):
    og.register_kernel("exp")(lambda op, xp, x: x * 2)
    og.register_kernel("reshape", dtype=dtype)(lambda op, xp, x: -x.reshape(op.shape))
    x = og.data("x", ["n", 3], dtype)
    fetches = [og.exp(x), og.exp(og.constant(X, dtype)), og.reshape(x, x.shape)]
    np.testing.assert_equal(exe.run(program, {"x": X}, fetches), [2 * X, 2 * X, -X])


def test_a_kernel_applies_only_when_it_says_so(program, exe):
    og.register_kernel("matmul", when=lambda op: op.inputs[0].shape[0] == 2)(one_too_many)
    x = og.constant(X)
    np.testing.assert_equal(exe.run(program, {}, [x @ x.T, x.T @ x]), [X @ X.T + 1, X.T @ X])


def test_gradients_and_data_parallelism_keep_the_kernel(program, exe):
    og.register_kernel("matmul")(one_too_many)
    x, w = og.data("x", ["batch", 3]), og.create_parameter([3], initializer=1)
    (gradient,) = og.gradients(og.sum((x @ w) ** 2), w)
    for step in (program, og.distributed.data_parallel(program)):
        np.testing.assert_equal(exe.run(step, {"x": X}, [gradient])[0], 2 * (X.sum(1) + 1) @ X)


def test_what_the_executor_does_itself_takes_no_kernel():
    with pytest.raises(og.ArgumentError, match="assign is the executor's own business"):
        og.register_kernel("assign")


def define_a_fused_softmax():
    """All that a new file of executor/cpu/claims would hold."""

    class TwoClassSoftmax(Claim):
        name, op, place = "two_class_softmax", op_class("softmax"), "cpu"

        def refusal(self, op, fixed):
            (x,) = op.inputs
            return None if x.shape[op.axis] == 2 and x.ndim == 2 == op.axis % 2 + 1 else "too wide"

        def lower(self, b, op, x):
            def element(i):
                one, gap = b.number(1, x.dtype), b.apply("subtract", x[i[0], 1 - i[1]], x[i])
                return b.apply("divide", one, b.apply("add", one, b.apply("exp", gap)))

            return b.compute(x.shape, element)


def test_a_fused_kernel_is_added_with_no_edit_to_the_compiler(fed, agree, program):
    define_a_fused_softmax()
    narrow, wide = og.softmax(fed("n", 2, n=5)), og.softmax(fed(5, 3))
    agree(narrow, wide, *og.gradients(narrow[:, 0], narrow.op.inputs))
    assert "maximum" not in listing(program, [narrow], "loops")
    assert "maximum" in listing(program, [wide], "loops")


def test_a_claim_yields_to_a_users_kernel_for_a_part(program, exe):
    define_a_fused_softmax()
    og.register_kernel("exp")(lambda op, xp, x: xp.ones_like(x))
    y = og.softmax(og.data("x", [3, 2]))
    np.testing.assert_equal(exe.run(program, {"x": X.T}, [y])[0], 0.5)
    assert "you have a kernel for its part exp" in listing(program, [y], "kernels")


def test_a_kernel_for_another_place_is_not_used_to_fold(program):
    og.register_kernel("exp", og.CPUPlace())(lambda op, xp, x: x)
    y = og.exp(og.constant(X))
    assert fold_constants(prune(program.global_block(), [], [y])).ops[-1].type == "exp"


def test_show_says_what_each_op_got_and_why(program):
    define_a_fused_softmax()
    og.register_kernel("matmul", dtype="float64")(one_too_many)
    x, y = og.data("x", [3, 2]), og.data("y", [3, 3], "float64")
    fetches = [og.softmax(x), og.softmax(y), Gram()(y), og.tanh(x @ og.data("w", [2]))]
    lines = [line.partition("  #")[0] for line in listing(program, fetches, "kernels").splitlines()]
    assert lines[:8] == [
        "softmax(x): two_class_softmax",
        "softmax(y): its decomposition",
        "  not two_class_softmax: too wide",
        "gram(y): its decomposition",
        "  matmul(y, transpose_0): your kernel one_too_many",
        "matmul(x, w): its decomposition",
        "  not your kernel one_too_many: it is for float64, not float32",
        "tanh(matmul_0): generated code",
    ]
