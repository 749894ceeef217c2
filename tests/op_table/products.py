"""Rows for matrix products, einsum and diagonals."""

import numpy as np

import opgraph as og

from . import Refusal, alike, integers, normal, same_name


def operands(*shapes):
    return [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]


def matmul(name, *shapes, named=(0,)):
    return alike(f"matmul_{name}", lambda m, x, y: x @ y, operands(*shapes), named=named)


def einsum(equation, *shapes, named=(0,), **options):
    def expression(m, *xs):
        return m.einsum(equation, *xs)

    return alike(f"einsum_{equation}", expression, operands(*shapes), named=named, **options)


def bad_einsum(name, equation, shapes, words):
    return Refusal(name, lambda *xs: og.einsum(equation, *xs), operands(*shapes), words)


ROWS = [
    matmul("matrices", (7, 5), (5, 19)),
    matmul("vectors", (5,), (5,), named=(0, 1)),
    matmul("batch_by_vector", (2, 3, 5), (5,)),
    matmul("broadcast", (2, 1, 3, 4), (3, 4, 2)),
    alike(
        "matmul_of_integers", lambda m, x, y: x @ y, [integers(-9, 9, 3, 4), integers(-9, 9, 4, 2)]
    ),
    same_name(
        "mm", operands((3, 4), (4, 2)), np.matmul, named=[0], edges=[operands((0, 4), (4, 2))]
    ),
    same_name("bmm", operands((2, 3, 4), (2, 4, 5)), np.matmul, named=[0, 1]),
    same_name("dot", operands((4,), (4,)), named=[0, 1]),
    same_name("outer", operands((4,), (3,)), named=[0]),
    einsum("bhqd,bhkd->bqhk", (2, 3, 4, 5), (2, 3, 2, 5), named=(0, 1)),
    einsum("ij, jk, kl, l -> i", (3, 4), (4, 5), (5, 2), (2,)),
    einsum("bA", (2, 3)),
    einsum("...ij,...j", (2, 1, 3, 4), (5, 4)),
    einsum("i...i->...i", (3, 2, 3), named=()),
    einsum("iii,ij", (3, 3, 3), (3, 2), named=()),
    einsum("ij,ij,ij->j", (3, 1), (1, 4), (3, 4), named=(0, 2)),
    einsum("ab,cd,->ca", (2, 3), (4, 2), ()),
    einsum("ij,jk->k", (2, 0), (0, 3)),
    alike(
        "einsum_sums_an_ellipsis_that_the_result_lacks",
        lambda m, x, y: m.einsum("...i,i->i", [x, y]),
        operands((2, 3, 4), (4,)),
        lambda x, y: x.sum((0, 1)) * y,
    ),
    alike(
        "diagonal",
        lambda m, x: [
            m.diagonal(x),
            m.diagonal(x, 1, 2, 0),
            m.diagonal(x, -2, 0, 1),
            m.diagonal(x, 9),
        ],
        operands((4, 3, 5)),
        named=[0],
    ),
    alike(
        "diag_and_trace",
        lambda m, x, v: [m.diag(x, 1), m.diag(v), m.diag(v, -2), m.trace(x)],
        operands((3, 4), (3,)),
        named=[0, 1],
    ),
    Refusal("matmul_of_other_sizes", og.matmul, operands((2, 3), (4, 2)), ["matmul", "3 != 4"]),
    Refusal("matmul_of_a_number", og.matmul, operands((), (4,)), ["at least one axis"]),
    Refusal("bmm_of_matrices", og.bmm, operands((2, 2), (2, 2)), ["bmm", "rank 3"]),
    Refusal("diagonal_of_one_axis", lambda x: og.diagonal(x, 0, 1, 1), operands((2, 2)), ["twice"]),
    bad_einsum("einsum_syntax", "i.j", [(2, 2)], ["letters"]),
    bad_einsum("einsum_count", "i,j", [(2,)], ["1 operands", "describes 2"]),
    bad_einsum("einsum_rank", "i", [(2, 2)], ["'i'", "2 axes"]),
    bad_einsum("einsum_sizes", "ij,jk", [(2, 3), (4, 2)], ["label 'j'", "3 != 4"]),
    bad_einsum("einsum_repeat", "ii", [(2, 3)], ["repeated label 'i'", "2 != 3"]),
    bad_einsum("einsum_new_label", "i->j", [(2,)], ["'j'", "no operand"]),
    bad_einsum("einsum_result_repeats", "i->ii", [(2,)], ["'i'", "repeated"]),
]
