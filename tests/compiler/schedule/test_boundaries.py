"""`show --stage kernels` says why each two neighbouring kernels were not fused."""

import re

import pytest

import opgraph as og
from opgraph.compiler.schedule import fusion
from opgraph.executor.debug.listing import listing


def x(*shape, dtype="float32"):
    return og.data(f"x{len(og.default_main_program().inputs())}", shape or [64, 512], dtype)


def row_sums():
    return og.sum(og.exp(x()), 1, keepdims=True)


def product():
    return x(256, 256) @ x(256, 256)


def many_readers(value, count):
    return [og.exp(value * (n + 2)) for n in range(count)]


def a_column_of_row_sums():
    return og.exp(x() * og.flip(row_sums(), 0))


def a_few_long_rows():
    y = og.exp(x(3, 64, 512))
    return [y, og.cumsum(y, 1)]


def long_parts():
    y = og.exp(x(8, 4096, 64))
    return [og.sum(y, [0, 1]), og.cumsum(y, 1)]


def a_deep_epilogue():
    y, stored = product(), []
    for _ in range(120):
        stored.append(y := og.tanh(y))
    return stored[29::30]


def an_operand_is_updated():
    w = og.create_parameter([64, 64])
    og.assign(w, w @ x(64, 64))
    return []


def a_product_is_checked():
    y = product()
    return og.ops.tensor.checks.check(y, y > 0, "not positive")


def an_update_after_a_check():
    y, w = og.exp(x()), og.create_parameter([64, 512])
    og.assign(w, y)
    return [y, x(5)[og.cast(x(9, 9) @ x(9, 9), "int64")]]


def a_product_between():
    y = og.exp(x(256, 256))
    return y * og.sum(y @ x(256, 256))


def a_branch_between():
    y = og.exp(x())
    return [y, y * og.cond(y[0, 0] > 0, lambda: og.sum(y), lambda: 0.0)]


def an_unrelated_loop_first():
    y = og.exp(x())
    return [y, y * row_sums()]


def two_products_added():
    return product() + product()


def too_many_refusals():
    sums = row_sums()
    return [og.exp(x() * og.flip(sums, 0)) for _ in range(fusion.MOST_CANDIDATES + 1)]


def in_a_branch():
    y = og.exp(x())
    return og.cond(x(1, dtype="bool")[0], lambda: y * 2, lambda: y)


CASES = {
    "a row of it needs other rows": a_column_of_row_sums,
    "too few rows in common": a_few_long_rows,
    "would make those too long": long_parts,
    "reads a reduction over all rows": lambda: og.sum(x()) + 1,
    "that kernel is full": lambda: many_readers(row_sums() + x(), 30),
    "a copy that rearranges an array": lambda: x(256, 256) @ og.exp(x(256, 256)).T,
    "only an elementwise loop": lambda: og.sum(product(), 1),
    "expressions would be too deep": a_deep_epilogue,
    "it overwrites an operand": an_operand_is_updated,
    "it checks its values": a_product_is_checked,
    "in the product's own order": lambda: og.exp(og.flip(product(), 1)),
    "it updates state": an_update_after_a_check,
    r"it also has to wait for kernel \d": a_product_between,
    "wait for a loop or a branch": a_branch_between,
    "shares no large array": an_unrelated_loop_first,
    "it joined a product": two_products_added,
    "stopped growing": too_many_refusals,
    "the edge of a loop or of a branch": in_a_branch,
    "runs in Python": lambda: og.nonzero(x() > 0),
    "a sort is always": lambda: og.argsort(x(), 1) + 1,
    "each element of its operands many times": lambda: og.exp(x(256, 256)) @ x(256, 16),
    "part of the setup": lambda: x() * og.exp(og.create_parameter([512])),
}


def reasons(program, fetches, place="cpu"):
    said = listing(program, fetches if isinstance(fetches, list) else [fetches], "kernels", place)
    return "\n".join(re.findall(r"not fused with kernel \d+: (.*)", said))


@pytest.mark.parametrize("words", CASES)
def test_each_reason_is_given(program, words):
    assert re.search(words, reasons(program, CASES[words]()))


def test_only_a_library_keeps_a_product_from_its_activation(program):
    y = og.relu(x(256, 256) @ x(256, 32))
    assert "cuBLAS computes that product" in reasons(program, y, "cuda")
    assert "computes that product" not in reasons(program, y)


def test_the_kernels_are_numbered_and_a_softmax_is_one(program):
    y = og.softmax(x(), 1)
    _, kernels, target = listing(program, [og.sum(og.flip(y, 0), 0)], "kernels").split("\n\n")
    first, second, reason, *_ = (line.partition(" at ")[0] for line in kernels.splitlines())
    assert first == "kernel 1: rows  # softmax" and second.startswith("kernel 2: rows")
    assert reason.startswith("  not fused with kernel 1: ")
    assert target.startswith("target: cpu") and "winograd for conv" in target
