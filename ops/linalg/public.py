"""`og.linalg`: systems, inverses and factorizations, with the names of `torch.linalg`.

Each takes a matrix, or a batch of them in its leading axes.
"""

from .factoring import cholesky, eigh, qr, svd
from .functions import det, lstsq, matrix_exp, pinv
from .solving import cholesky_solve, inv, slogdet, solve, solve_triangular

__all__ = [
    "cholesky", "cholesky_solve", "det", "eigh", "inv", "lstsq", "matrix_exp", "pinv", "qr",
    "slogdet", "solve", "solve_triangular", "svd",
]  # fmt: skip


def __dir__() -> list[str]:
    return __all__
