"""`og.linalg` at the edges: singular and empty matrices, broadcasting, and sizes that vary."""

import numpy as np
import pytest
from op_table import normal

import opgraph as og

REFERENCE = og.Executor(compile=False)


@pytest.fixture
def program():
    with og.program_guard(og.Program(default_dtype="float64")) as program:
        yield program


@pytest.mark.parametrize("size", [2, 40])
def test_a_failure_leaves_the_state_untouched(program, exe, size):
    a, w = og.data("a", [3, size, size]), og.create_parameter([], initializer=2.0)
    og.optimizer.SGD(0.1).minimize(og.sum(factor := og.linalg.cholesky(a * w)))
    matrices = np.stack([np.eye(size)] * 3)
    with pytest.raises(
        og.RunError, match=r"matrix at \[2\] is not positive definite(.|\n)*test_linalg"
    ):
        exe.run(program, {a: matrices * [[[1]], [[1]], [[-1]]]})
    assert (program.scope[w], program.scope.step) == (2, 0)
    above = np.triu(np.ones((size, size)), 1)  # It is not read.
    np.testing.assert_allclose(
        exe.run(program, {a: 2 * matrices + above}, [factor])[0], 2 * matrices
    )


def test_a_singular_matrix_has_a_determinant_and_its_gradient(program, exe):
    a = og.data("a", [2, 2, 2])
    fetches = [det := og.linalg.det(a), *og.gradients(det, a), *og.linalg.slogdet(a)]
    det, cofactors, sign, log = exe.run(program, {a: [[[1, 2], [2, 4]], [[0, 1], [1, 0]]]}, fetches)
    assert (det.tolist(), sign.tolist(), log.tolist()) == ([0, -1], [0, -1], [-np.inf, 0])
    np.testing.assert_allclose(cofactors, [[[4, -2], [-2, 1]], [[0, -1], [-1, 0]]], atol=1e-14)


def test_equal_values_spoil_no_gradient_that_exists(program):
    a = og.data("a", [3, 3])
    targets = og.linalg.eigh(a).eigenvalues, og.linalg.svd(a).S, og.trace(og.linalg.pinv(a))
    found = REFERENCE.run(program, {a: np.eye(3)}, [og.gradients(y, a)[0] for y in targets])
    np.testing.assert_allclose(found, [np.eye(3), np.eye(3), -np.eye(3)], atol=1e-14)


@pytest.mark.parametrize(
    "shapes",
    [
        [(3, 3), (2, 5, 3, 1)],
        [(2, 1, 3, 3), (4, 3, 2)],
        [(1, 3, 3), (2, 4, 3, 2)],
        [(2, 3, 3), (3,)],
    ],
)
def test_batches_broadcast(program, shapes):
    a, b = (normal(*shape) for shape in shapes)
    np.testing.assert_allclose(
        REFERENCE.run(program, {}, [og.linalg.solve(a, b)])[0], np.linalg.solve(a, b)
    )


def test_least_squares_gives_the_shortest_solution(program):
    found = og.linalg.lstsq(np.ones((3, 2)), np.array([1.0, 2, 3]), driver="gelsd")
    solution, residuals, rank, values = REFERENCE.run(program, {}, found)
    np.testing.assert_allclose(
        [*solution, *residuals, rank, *values], [1, 1, 2, 1, 6**0.5, 0], atol=1e-14
    )


def everything(a):
    (q, r), (u, s, vh), square = (
        og.linalg.qr(a),
        og.linalg.svd(a, False),
        a.T @ a + og.eye(a.shape[1]),
    )
    parts = [og.sin(q), r * r, u * u, s, vh * vh, og.linalg.pinv(a), og.linalg.eigh(square)[0]]
    parts += [f(square) for f in (og.linalg.inv, og.linalg.det, og.linalg.cholesky)]
    parts += [og.linalg.matrix_exp(-square), og.linalg.cholesky_solve(a.T, square)]
    return og.gradients([og.cos(3 * x) for x in parts], a)


def test_one_program_serves_tall_wide_and_empty_matrices(program):
    fetches = everything(a := og.data("a", ["m", "n"]))
    for shape in [(4, 2), (2, 3), (3, 3), (0, 2), (2, 0)]:
        (expected,) = REFERENCE.run(
            program, {a: normal(*shape)}, everything(og.constant(normal(*shape)))
        )
        np.testing.assert_allclose(
            REFERENCE.run(program, {a: normal(*shape)}, fetches)[0], expected, 1e-9
        )


def test_the_complete_q_of_a_tall_matrix_has_no_gradient(program):
    q, r = og.linalg.qr(a := og.data("a", [3, 2]), "complete")
    assert og.gradients(r, a)[0].shape == (3, 2)
    with pytest.raises(og.GradientError, match="not unique"):
        og.gradients(q, a)
