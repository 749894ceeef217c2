"""Holds the rows of the op table to PyTorch: values, dtypes and gradients, at the edges too."""

import numpy as np
import pytest
import torch
from op_table import Case, rows
from op_table.harness import Built, as_list, assert_all_close, dtypes_of, in_dtype

CASES = {key: case for key, case in rows(Case).items() if case.torch}


@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_op_agrees_with_torch(case):
    for dtype in dtypes_of(case):
        for number, sample in enumerate([case.inputs, *case.edges]):
            compare(case, in_dtype(sample, dtype), f"{dtype}, sample {number}")


def compare(case, arrays, what):
    built = Built(case, arrays)
    tensors = [torch.from_numpy(np.array(x)) for x in arrays]
    inputs = [tensors[position].requires_grad_() for position in built.active]
    outputs = as_list(case.torch(torch, *tensors))
    expected = [x.detach().numpy() for x in outputs]
    assert_all_close(built.run(arrays, built.outputs), expected, f"{what}: output")

    cotangents, gradients = built.differentiate(built.outputs)
    if not gradients:
        return
    floats = [x for x in outputs if x.is_floating_point()]
    for output, weight in zip(floats, built.run(arrays, cotangents), strict=True):
        if output.requires_grad:
            output.backward(torch.from_numpy(weight), retain_graph=True)
    expected = [(torch.zeros_like(x) if x.grad is None else x.grad).numpy() for x in inputs]
    assert_all_close(built.run(arrays, gradients), expected, f"{what}: gradient")
