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


@pytest.mark.parametrize("batch", [2, 3])
def test_a_matrix_is_shared_by_a_named_batch(program, batch):
    a, b, vectors = og.data("a", ["b", 3, 3]), normal(3, 3), og.data("vectors", ["c", 3])
    inverses = np.linalg.inv(matrices := normal(batch, 3, 3))
    fetches = [og.linalg.solve(a, b), og.linalg.lstsq(a, b)[0], og.linalg.solve(a, b, left=False)]
    feed = {a: matrices, vectors: matrices[..., 0]}
    *found, each = REFERENCE.run(program, feed, [*fetches, og.linalg.solve(a, vectors)])
    np.testing.assert_allclose(found, [inverses @ b, inverses @ b, b @ inverses])
    np.testing.assert_allclose(each, [[1, 0, 0]] * batch, atol=1e-12)


@pytest.mark.parametrize(
    ("options", "rank"), [({"driver": "gels", "rcond": 0.5}, []), ({"rcond": -1}, 6)]
)
def test_least_squares_can_keep_small_singular_values(program, options, rank):
    a = np.vander(np.linspace(0, 1, 20000), 6).astype("float32")
    found = REFERENCE.run(program, {}, og.linalg.lstsq(a, a @ np.arange(6, dtype="f4"), **options))
    np.testing.assert_allclose(found[0], np.arange(6), atol=2e-3)
    assert found[2].tolist() == rank


@pytest.mark.parametrize(
    "function",
    [lambda a: og.linalg.slogdet(a).logabsdet, lambda a: og.linalg.qr(a).R, og.linalg.det],
    ids=["slogdet", "qr", "det"],
)
def test_a_singular_matrix_spoils_no_derivative_of_another(program, function):
    (first,) = og.gradients(function(a := og.data("a", ["b", 2, 2])), a)
    fetches = [first, *og.gradients(first * first, a)]
    alone = REFERENCE.run(program, {a: [np.eye(2)]}, fetches)
    found = REFERENCE.run(program, {a: [np.eye(2), np.zeros((2, 2))]}, fetches)
    np.testing.assert_allclose(np.array(found)[:, :1], alone, equal_nan=False)
    assert np.isfinite(found[0][1]).all() == (function is og.linalg.det)


def test_an_infinite_cotangent_passes_through_the_exponential(program):
    a = og.constant(np.zeros((2, 2, 2)))
    fetches = og.gradients(og.linalg.matrix_exp(a), a, np.reshape([np.inf, 3], (2, 1, 1)))
    (found,) = REFERENCE.run(program, {}, fetches)
    np.testing.assert_allclose(found, np.full((2, 2, 2), [[[np.nan]], [[3]]]))


def test_a_hermitian_pseudoinverse_gives_both_triangles_a_gradient(program):
    a = og.constant([[2, np.nan], [1, 2]])
    (found,) = REFERENCE.run(program, {}, og.gradients(og.linalg.pinv(a, hermitian=True), a))
    np.testing.assert_allclose(found, np.full((2, 2), -1 / 9))
