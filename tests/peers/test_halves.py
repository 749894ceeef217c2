"""In float16 and bfloat16, the op table's rows have PyTorch's dtypes and about its accuracy."""

import numpy as np
import pytest
import torch
from op_table.halves import (
    cotangent,
    error_in_places,
    half_cases,
    outputs_and_gradients,
    rounded_inputs,
)
from op_table.harness import as_list

from opgraph.framework.types.dtypes import as_dtype

CASES = {key: case for key, case in half_cases().items() if case.torch}


def with_torch(case, arrays, dtype):
    tensors = [torch.from_numpy(np.array(x)) for x in arrays]
    tensors = [x.to(dtype) if x.dtype == torch.float64 else x for x in tensors]
    inputs = [x for i, x in enumerate(tensors) if x.is_floating_point() and i not in case.fixed]
    for x in inputs:
        x.requires_grad_()
    outputs = as_list(case.torch(torch, *tensors))
    floats = [x for x in outputs if x.is_floating_point()]
    for x in floats:
        if x.requires_grad:
            x.backward(torch.tensor(cotangent(x.shape), dtype=x.dtype), retain_graph=True)
    gradients = [torch.zeros_like(x) if x.grad is None else x.grad for x in inputs if floats]
    return outputs + gradients


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("key", CASES)
def test_op_is_as_accurate_as_torch(key, dtype):
    case, half = CASES[key], as_dtype(dtype)
    arrays, wide = rounded_inputs(case, half)
    try:
        theirs = with_torch(case, wide, getattr(torch, dtype))
    except RuntimeError as error:
        pytest.skip(f"PyTorch refuses it: {error}")
    results = outputs_and_gradients(case, arrays), theirs, outputs_and_gradients(case, wide)
    for ours, peer, exact in zip(*results, strict=True):
        assert f"torch.{ours.dtype}" == str(peer.dtype)
        places = error_in_places(peer.detach().double().numpy(), exact, half)
        assert error_in_places(ours, exact, half) <= np.fmax(places, 0) + 1
