"""Statistics, searches and sampling arrive from PyTorch as our composites, with its values."""

import numpy as np
import pytest
import torch
from peers.pytorch.agreement import assert_agrees
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import opgraph as og

RNG = np.random.default_rng(0)


def floats(*shape):
    return torch.tensor(RNG.normal(size=shape))


def integers(high, *shape):
    return torch.tensor(RNG.integers(0, high, shape))


def with_nans(x):
    """Row 0 keeps all of its numbers, and row 1 none."""
    x = x.clone()
    x[1], x[2, ::2] = torch.nan, torch.nan
    return x


def ranks(x, q):
    medians = [x.median(), x.nanmedian(), *x.median(1), *x.nanmedian(0, keepdim=True)]
    middles = x.nanquantile(q.detach(), 0, True, interpolation="midpoint")
    return *medians, x.quantile(0.3, 1), x.nanquantile(0.7, -1), middles


def distinct(x):
    results = [x.unique(), x.unique_consecutive(), *torch._unique(x, return_inverse=True)]
    for axis in (None, 0, 1):
        results += x.unique(return_inverse=True, return_counts=True, dim=axis)
        results += x.unique_consecutive(return_inverse=True, return_counts=True, dim=axis)
    return results


def counts(x, weights):
    weights = weights.detach()  # PyTorch has no gradient for them.
    return x.bincount(), x.bincount(weights, minlength=9), x.bincount(weights.float()) / 2


def searches(x, edges):
    ordered, sorter = edges.sort()
    return (
        torch.searchsorted(edges, x, sorter=sorter, side="right"),
        torch.searchsorted(ordered, 2.5, out_int32=True),
        torch.bucketize(x, ordered, right=True),
        torch.bucketize(2, ordered),
    )


def distances(x, y):
    by_product = torch.cdist(x, y, compute_mode="use_mm_for_euclid_dist")
    angles = F.cosine_similarity(x[:, None], y, -1)
    return torch.cdist(x, y, 1.5), by_product, angles, torch.tensordot(x, y, ([1], [-1]))


def warps(x, theta):
    grid = F.affine_grid(theta, (x.shape[0], 1, 3, 4), align_corners=True)
    options = [("bilinear", "border"), ("nearest", "reflection"), ("bicubic", "zeros")]
    return [F.grid_sample(x, grid, *pair, align_corners=False) for pair in options]


def alignments(x, targets, lengths):
    x, frames = x.log_softmax(-1), torch.full_like(lengths, x.shape[0])
    return (
        F.ctc_loss(x, targets + 1, frames, lengths),
        nn.CTCLoss(3, "none")(x, targets.flatten()[1:], frames, lengths),
        F.ctc_loss(x[:, 0], targets[0, :2], frames[0], lengths[0], 3, "none"),
        F.ctc_loss(x, targets, [x.shape[0], 1], [3, 2], 3, "none", zero_infinity=True),
    )


# Each has a function, its arguments at a size n, and the ops that it must become.
CASES = [
    (
        ranks,
        lambda n: (with_nans(floats(n, 5)), floats(2).sigmoid()),
        "median median_of_all quantile",
    ),
    (distinct, lambda n: (integers(2, n, 3),), "unique"),
    (counts, lambda n: (integers(n, n), floats(n)), "bincount"),
    (searches, lambda n: (integers(5, n, 2), integers(5, n)), "searchsorted"),
    (
        distances,
        lambda n: (floats(n, 6), floats(5, 6)),
        "cdist cdist_by_product cosine_similarity tensordot",
    ),
    (warps, lambda n: (floats(n, 2, 4, 5), floats(n, 2, 3)), "affine_grid grid_sample"),
    (alignments, lambda n: (floats(n, 2, 4), integers(3, 2, 3), torch.tensor([2, 3])), "ctc_loss"),
]


def op_types(program):
    return {op.type for op in program.global_block().ops}


@pytest.mark.parametrize(
    ("function", "example", "types"), CASES, ids=[x[0].__name__ for x in CASES]
)
def test_an_op_arrives_whole_for_any_size(function, example, types):
    n = Dim("n", max=1000)
    shapes = tuple({0: n} if len(x) == 6 else None for x in example(6))
    program = assert_agrees(function, example(6), (shapes,), [example(9)])
    assert op_types(program) >= set(types.split())


def test_a_meshgrid():
    def grids(x, y):
        return *torch.meshgrid(x, y, indexing="xy"), *torch.meshgrid(x, y, x[0], indexing="ij")

    assert_agrees(grids, (floats(3), floats(4)))


def test_a_volume_is_sampled():
    def warp(x, theta):
        return F.grid_sample(x, F.affine_grid(theta, x.shape, False), align_corners=False)

    assert "grid_sample" in op_types(assert_agrees(warp, (floats(1, 2, 3, 4, 2), floats(1, 3, 4))))


def test_prelu_and_pixel_shuffles_arrive_whole():
    module = nn.Sequential(nn.PixelShuffle(2), nn.PReLU(2), nn.PixelUnshuffle(3)).double().eval()
    program = assert_agrees(module, (floats(2, 8, 3, 6),))
    assert op_types(program) >= {"pixel_shuffle", "prelu", "pixel_unshuffle"}


def test_bad_values_are_refused_in_the_run():
    program = assert_agrees(lambda x: x.bincount(), (integers(4, 3),))
    with pytest.raises(og.Error, match="negative number -2"):
        og.Executor().run(program, {program.inputs()[0]: [1, -2, 0]}, program.outputs())
