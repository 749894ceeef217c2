"""Rows for `og.linalg`. Each makes its matrices well conditioned, so any finite input will do."""

import numpy as np
import scipy.linalg

import opgraph as og

from . import INF, NAN, Case, Refusal, normal


def turned(m, x):
    return m.swapaxes(x, -1, -2)


def spread(m, x):
    """Near a diagonal matrix whose entries are far apart, of either sign."""
    rows, columns = x.shape[-2:]
    count = np.arange(1.0, columns + 1)
    diagonal = np.eye(rows, columns) * count * (-1) ** count
    return m.tanh(x) / (4 * max(rows, columns)) + (
        m.tensor(diagonal, dtype=x.dtype) if hasattr(m, "tensor") else diagonal
    )


def symmetric(m, x):
    a = spread(m, x)
    return a @ turned(m, a)


class Numpy:
    """NumPy and SciPy under PyTorch's names."""

    tanh, swapaxes, where = np.tanh, staticmethod(np.swapaxes), staticmethod(np.where)

    def __getattr__(self, name):
        return self if name == "linalg" else getattr(np.linalg, name)

    def solve(self, a, b, left=True):
        if b.shape == a.shape[:-1]:
            return np.linalg.solve(a, b[..., None])[..., 0]
        return np.linalg.inv(a) @ b if left else b @ np.linalg.inv(a)

    def solve_triangular(self, a, b, upper, left=True, unitriangular=False):
        a = np.triu(a) if upper else np.tril(a)
        return self.solve(np.where(np.eye(a.shape[-1]) * unitriangular, 1, a), b, left)

    def cholesky_solve(self, b, a, upper):
        return self.solve(a.mT @ a if upper else a @ a.mT, b)

    matrix_exp = staticmethod(scipy.linalg.expm)


def row(name, expression, *shapes, named=()):
    inputs = [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    empty = [x[:0] if at in named else x for at, x in enumerate(inputs)]
    return Case(
        name,
        lambda *xs: expression(og, *xs),
        inputs,
        lambda *xs: expression(Numpy(), *xs),
        expression,
        named=named,
        edges=[empty] if named else (),
    )


def solve(name, *shapes, named=(), **options):
    function = "solve_triangular" if "upper" in options else "solve"

    def expression(m, a, b):
        return getattr(m.linalg, function)(spread(m, a), b, **options)

    return row(f"{function}_{name}", expression, *shapes, named=named)


def cholesky_solve(m, a, b):
    factor = m.linalg.cholesky(symmetric(m, a), upper=True)
    return (m if hasattr(m, "tensor") else m.linalg).cholesky_solve(b, factor, True)


def eigh(m, a):
    """A vector's sign is the library's choice, and a product of two of its elements has none."""
    values, vectors = m.linalg.eigh(symmetric(m, a))
    return values, vectors * vectors[..., :1, :]


def svd(m, a, full_matrices=False):
    u, values, vh = m.linalg.svd(spread(m, a), full_matrices)
    u, vh = u[..., : values.shape[-1]], vh[..., : values.shape[-1], :]
    return values, u * u[..., :1, :], vh * turned(m, u[..., :1, :])


def lstsq(m, a, b):
    if isinstance(m, Numpy):
        return np.linalg.lstsq(spread(m, a), b)[:2]
    return m.linalg.lstsq(spread(m, a), b, driver="gelsd")[:2]


def refusal(name, function, *inputs, words):
    return Refusal(name, function, [np.array(x, float) for x in inputs], words)


SINGULAR, L = [[1, 2], [2, 4]], og.linalg
ROWS = [
    solve("batches", (2, 3, 3), (2, 3, 2), named=[0, 1]),
    solve("vectors", (2, 3, 3), (2, 3)),
    solve("one_matrix_from_the_right", (3, 3), (2, 4, 3), left=False, named=[1]),
    solve("lower", (2, 1, 3, 3), (2, 3, 2), upper=False),
    solve("unit_from_the_right", (3, 3), (2, 3), upper=True, left=False, unitriangular=True),
    row("cholesky", lambda m, a: m.linalg.cholesky(symmetric(m, a)), (2, 3, 3), named=[0]),
    row("cholesky_solve", cholesky_solve, (3, 3), (3, 2)),
    row("inv", lambda m, a: m.linalg.inv(spread(m, a)), (2, 3, 3), named=[0]),
    row("det", lambda m, a: m.linalg.det(spread(m, a)), (2, 3, 3), named=[0]),
    row("slogdet", lambda m, a: m.linalg.slogdet(spread(m, a)), (2, 2, 2), named=[0]),
    row("eigh", eigh, (2, 3, 3), named=[0]),
    row("qr_tall", lambda m, a: m.linalg.qr(spread(m, a)), (2, 4, 3), named=[0]),
    row("qr_wide", lambda m, a: m.linalg.qr(spread(m, a), "complete"), (2, 4)),
    row("svd_tall", svd, (2, 4, 2), named=[0]),
    row("svd_wide", lambda m, a: svd(m, a, True), (3, 4)),
    row("pinv", lambda m, a: m.linalg.pinv(spread(m, a)), (2, 2, 4), named=[0]),
    row("pinv_hermitian", lambda m, a: m.linalg.pinv(symmetric(m, a), hermitian=True), (3, 3)),
    row("lstsq", lstsq, (5, 3), (5, 2)),
    row("matrix_exp", lambda m, a: m.linalg.matrix_exp(m.tanh(a)), (2, 3, 3), named=[0]),
    refusal("singular", L.solve, SINGULAR, [1, 1], words=["the matrix is singular"]),
    refusal("singular_in_a_batch", L.inv, [np.eye(2), SINGULAR], words=["at [1] is singular"]),
    refusal(
        "zero_diagonal",
        lambda a: L.solve_triangular(a, a, upper=True),
        [[1, 2], [0, 0]],
        words=["zero on its diagonal"],
    ),
    refusal("indefinite", L.cholesky, [[1, 2], [2, 1]], words=["not positive definite"]),
    refusal("cholesky_of_nan", L.cholesky, [[NAN, 0], [0, 1]], words=["not positive definite"]),
    refusal("svd_of_infinity", L.svd, [[INF, 0], [0, 1]], words=["NaN or an infinity"]),
    refusal("not_square", L.det, [[1, 2]], words=["det needs square matrices"]),
    refusal("no_matrix", L.qr, [1, 2], words=["takes a matrix"]),
    refusal("other_rows", L.solve, SINGULAR, [1, 2, 3], words=["right-hand side"]),
]
