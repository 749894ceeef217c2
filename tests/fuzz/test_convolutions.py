"""Random chains of convolutions, with channels enough for the layouts and the tuned kernels."""

import os

import numpy as np
import pytest

import opgraph as og
from fuzz.fixtures import *  # noqa: F403

CHAINS = int(os.environ.get("OPGRAPH_TEST_CHAINS", "24"))


def convolved(x, rng):
    rank, ins = x.ndim - 2, x.shape[1]
    groups = int(rng.choice([1, 1, ins, *[g for g in (2, 4) if ins % g == 0]]))
    outs = groups * int(rng.choice([1, 2] if groups == ins > 1 else [3, 8, 9, 32]))
    window = rng.choice([1, 2, 3, 3, 4], rank).tolist() if rng.random() < 0.6 else [3] * rank
    stride, dilation = (rng.choice(x, rank).tolist() for x in ([1, 1, 2], [1, 1, 1, 2]))
    is_transposed = rng.random() < 0.35
    shape = (ins, outs // groups, *window) if is_transposed else (outs, ins // groups, *window)
    values = rng.normal(size=shape) / np.sqrt(ins / groups * np.prod(window))
    reach = (np.array(window) - 1) * dilation
    padding = (
        reach // 2 if is_transposed else (reach + 1) // 2 + rng.integers(2, size=rank)
    ).tolist()
    convolve = getattr(og, f"conv{'_transpose' * is_transposed}{rank}d")
    weight, bias = og.create_parameter(shape, initializer=values), og.create_parameter([outs])
    return convolve(x, weight, bias, stride, padding, dilation=dilation, groups=groups)


BETWEEN = [
    og.tanh,
    lambda x: x * og.sigmoid(og.mean(x, list(range(2, x.ndim)), keepdims=True)),
    lambda x: og.concat([x, og.sin(x)], 1) if x.shape[1] < 33 else x[:, 1:17],
    lambda x: og.pad(og.tanh(x), [1, 2], value=0.5),
    lambda x: og.softmax(x, 1) + x,
    lambda x: og.swapaxes(og.tanh(og.swapaxes(x, 1, -1)), 1, -1),
]


@pytest.mark.parametrize("seed", range(CHAINS))
def test_a_chain_agrees_with_the_reference(program, fed, agree, seed):
    rng = np.random.default_rng(seed)
    sizes = [
        int(rng.integers(1, 4)),
        int(rng.choice([1, 3, 8, 32])),
        *rng.integers(3, 19, rng.integers(1, 3)).tolist(),
    ]
    names = [
        size if at == 1 or rng.random() < 0.7 else f"size{at}" for at, size in enumerate(sizes)
    ]
    x = first = fed(*names, array=rng.normal(size=sizes))
    for _ in range(3):
        x = BETWEEN[rng.integers(len(BETWEEN))](convolved(x, rng))
    loss = og.mean(og.sin(x)) * 100
    agree(x, *og.gradients(loss, [first, *program.parameters()]) * (seed % 2), tolerance=1e-4)
