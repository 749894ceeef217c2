"""Holds the ops with many interacting options to PyTorch, on random choices of those options.

The spatial sizes are declared by turns as numbers and as names, which take different paths.
"""

import random

import numpy as np
import pytest
import torch
from op_table import normal
from op_table.harness import as_list, assert_all_close

import opgraph as og

TRIALS = 40


def convolution(pick, rank):
    groups, ins, outs = (pick.randint(1, 3) for _ in range(3))
    kernel, stride, dilation = ([pick.randint(1, n) for _ in range(rank)] for n in (4, 3, 2))
    options = {"stride": stride, "dilation": dilation, "groups": groups}
    options["padding"] = [pick.randint(0, 3) for _ in range(rank)]
    return groups * ins, [normal(groups * outs, ins, *kernel), normal(groups * outs)], options


def transposed(pick, rank):
    ins, (weight, _), options = convolution(pick, rank)
    limits = map(max, options["stride"], options["dilation"])
    options["output_padding"] = [pick.randrange(limit) for limit in limits]
    return len(weight), [weight, normal(ins)], options


def pool(pick, rank):
    kernel, stride = ([pick.randint(1, 4) for _ in range(rank)] for _ in range(2))
    options = {"kernel_size": kernel, "stride": stride, "ceil_mode": pick.random() < 0.5}
    return 2, [], options | {"padding": [pick.randint(0, size // 2) for size in kernel]}


def max_pool(pick, rank):
    return 2, [], pool(pick, rank)[2] | {"dilation": pick.randint(1, 2), "return_indices": True}


def avg_pool(pick, rank):
    return 2, [], pool(pick, rank)[2] | {"count_include_pad": pick.random() < 0.5}


def adaptive(pick, rank):
    return 2, [], {"output_size": [pick.randint(1, 9) for _ in range(rank)]}


def resize(pick, rank):
    blends = [["linear"], ["bilinear", "bicubic"], ["trilinear"]][rank - 1]
    options = {"mode": pick.choice(["nearest", "nearest-exact", "area", *blends])}
    if options["mode"] in blends:
        options["align_corners"] = pick.random() < 0.5
        options["antialias"] = rank == 2 and pick.random() < 0.5
    if pick.random() < 0.5:
        return 2, [], options | {"size": [pick.randint(1, 30) for _ in range(rank)]}
    # For factors just above 1 or 2, these disagree with their own gradients in PyTorch.
    is_careless = options["mode"] == "nearest" or options.get("antialias")
    factors = [0.3, 0.5, 1, 1.5, 2, 3] + ([] if is_careless else [1.05, 2.2])
    options["scale_factor"] = [pick.choice(factors) for _ in range(rank)]
    return 2, [], options | {"recompute_scale_factor": pick.random() < 0.3}


CHOICES = {
    "conv{}d": convolution,
    "conv_transpose{}d": transposed,
    "max_pool{}d": max_pool,
    "avg_pool{}d": avg_pool,
    "adaptive_avg_pool{}d": adaptive,
    "adaptive_max_pool{}d": adaptive,
    "interpolate": resize,
}


def by_torch(name, arrays, options):
    tensors = [torch.tensor(x, requires_grad=True) for x in arrays]
    outputs = as_list(getattr(torch.nn.functional, name)(*tensors, **options))
    gradients = torch.autograd.grad((outputs[0] ** 2).sum(), tensors)
    return [x.detach().numpy() for x in (*outputs, *gradients)]


def by_opgraph(name, arrays, options, named):
    with og.program_guard(og.Program()) as program:
        shapes = [x.shape for x in arrays]
        if named:
            shapes[0] = (*shapes[0][:2], *[None] * (arrays[0].ndim - 2))
        inputs = [og.data(f"x{i}", shape, "float64") for i, shape in enumerate(shapes)]
        outputs = as_list(getattr(og, name)(*inputs, **options))
        gradients = og.gradients(outputs[0] * outputs[0], inputs)
    feed = {x.name: array for x, array in zip(inputs, arrays, strict=True)}
    return og.Executor(compile=False).run(program, feed, [*outputs, *gradients])


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("family", CHOICES)
def test_random_options_agree_with_torch(family, rank):
    name, pick = family.format(rank), random.Random(rank)
    for trial in range(TRIALS):
        channels, others, options = CHOICES[family](pick, rank)
        lengths = [pick.randint(7, 14) for _ in range(rank)]
        arrays = [np.round(normal(2, channels, *lengths)), *others]  # Rounding makes ties.
        found = by_opgraph(name, arrays, options, named=trial % 2)
        assert_all_close(found, by_torch(name, arrays, options), f"{lengths}, {options}:")
