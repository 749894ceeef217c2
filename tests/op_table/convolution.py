"""Rows for convolution and its adjoints."""

import numpy as np

import opgraph as og

from . import Case, normal
from .functional import like_torch, refused


def links(lengths, counts, kernel, stride, before, dilation):
    """Each (place in the input, place in the result, tap) that a convolution joins."""
    for at in np.ndindex(*counts):
        for tap in np.ndindex(*kernel):
            source = np.multiply(at, stride) + np.multiply(tap, dilation) - before
            if (source >= 0).all() and (source < lengths).all():
                yield (..., *source), (..., *at), (..., *tap)


def block_diagonal(weight, groups):
    """The weight of the same convolution without groups."""
    outs, ins = len(weight) // groups, weight.shape[1]
    dense = np.zeros((len(weight), ins * groups, *weight.shape[2:]))
    for channel, filters in enumerate(weight):
        dense[channel, channel // outs * ins :][:ins] = filters
    return dense


def conv(x, weight, bias=0, stride=1, padding=0, dilation=1, groups=1):
    kernel, dense = weight.shape[2:], block_diagonal(weight, groups)
    lengths, reach = x.shape[-len(kernel) :], np.subtract(kernel, 1) * dilation
    total = reach if padding == "same" else 0 if padding == "valid" else np.multiply(padding, 2)
    counts = (np.add(lengths, total) - reach - 1) // stride + 1
    y = np.zeros((*x.shape[: -len(kernel) - 1], len(weight), *counts))
    for source, at, tap in links(lengths, counts, kernel, stride, total // 2, dilation):
        y[at] += x[source] @ dense[tap].T
    return y + np.reshape(bias, (-1, *[1] * len(kernel)))


def transposed(y, weight, bias=0, stride=1, padding=0, output_padding=0, groups=1, dilation=1):
    kernel, dense, counts = weight.shape[2:], block_diagonal(weight, groups), y.shape[2:]
    last = np.subtract(counts, 1) * stride + np.subtract(kernel, 1) * dilation
    lengths = last + 1 - np.multiply(padding, 2) + output_padding
    x = np.zeros((len(y), dense.shape[1], *lengths))
    for source, at, tap in links(lengths, counts, kernel, stride, padding, dilation):
        x[source] += y[at] @ dense[tap]
    return x + np.reshape(bias, (-1, *[1] * len(kernel)))


def conv_weight(x, y):
    weight = np.zeros((y.shape[1], x.shape[1], 3, 2))
    for source, at, tap in links(x.shape[2:], y.shape[2:], (3, 2), 2, 1, 1):
        weight[tap] += y[at].T @ x[source]
    return weight


IMAGES, FILTERS = normal(2, 4, 5, 6), normal(3, 4, 3, 3)

ROWS = [
    like_torch(
        "conv2d",
        [IMAGES, FILTERS, normal(3)],
        conv,
        {"padding": 1},
        named=[0],
        edges=[[IMAGES[:0], FILTERS, normal(3)]],
    ),
    like_torch(
        "conv2d/grouped",
        [IMAGES, normal(6, 2, 2, 3)],
        conv,
        {"stride": (2, 3), "padding": (0, 2), "dilation": (2, 1), "groups": 2},
    ),
    like_torch(
        "conv2d/depthwise", [IMAGES, normal(4, 1, 2, 3)], conv, {"padding": "same", "groups": 4}
    ),
    like_torch("conv2d/pointwise", [IMAGES, normal(3, 4, 1, 1)], conv, {"padding": (1, 0)}),
    like_torch(
        "conv1d",
        [normal(2, 9), normal(4, 1, 3)],
        conv,
        {"padding": "valid", "stride": 2, "groups": 2},
    ),
    like_torch(
        "conv3d",
        [normal(2, 2, 3, 4, 3), normal(4, 1, 2, 3, 2), normal(4)],
        conv,
        {"stride": (1, 2, 1), "padding": (0, 1, 1), "dilation": (1, 1, 2), "groups": 2},
        named=[0],
    ),
    refused("conv3d/rank", [normal(4, 5, 6), normal(3, 4, 1, 1, 1)], ["depth, height, width]"]),
    refused("conv2d/channels", [IMAGES, normal(3, 2, 3, 3)], ["channels", "4 != 2"]),
    refused("conv2d/groups", [IMAGES, normal(3, 2, 3, 3)], ["3 channels into 2 groups"], groups=2),
    refused("conv2d/window", [IMAGES, normal(3, 4, 6, 3)], ["longer than axis 2", "6 > 5"]),
    refused("conv2d/rank", [normal(5, 6), FILTERS], ["[batch, channels, height, width]"]),
    refused("conv2d/weight_rank", [IMAGES, normal(3, 4, 3)], ["weight", "kernel of 2"]),
    refused("conv2d/no_weight", [IMAGES], ["not None"], weight=None),
    refused("conv2d/no_groups", [IMAGES, FILTERS], ["groups must be an integer"], groups=None),
    refused("conv2d/bias", [IMAGES, FILTERS, normal(4)], ["bias", "[3]"]),
    refused("conv2d/stride", [IMAGES, FILTERS], ["stride must be at least 1"], stride=0),
    refused("conv2d/same", [IMAGES, FILTERS], ["'same'", "stride"], padding="same", stride=2),
    like_torch(
        "conv_transpose2d",
        [normal(2, 4, 3, 2), normal(4, 3, 3, 2), normal(6)],
        transposed,
        {"stride": 2, "padding": (1, 0), "output_padding": 1, "groups": 2},
        named=[0],
    ),
    like_torch(
        "conv_transpose1d",
        [normal(2, 3, 6), normal(3, 2, 2)],
        transposed,
        {"padding": 4, "output_padding": 2, "dilation": 3},
    ),
    like_torch(
        "conv_transpose3d",
        [normal(2, 2, 2, 3, 2), normal(2, 3, 2, 1, 3)],
        transposed,
        {"stride": (2, 1, 2), "padding": (0, 0, 1), "output_padding": (1, 0, 1)},
        named=[0],
    ),
    refused(
        "conv_transpose2d/output_padding",
        [normal(2, 3, 3, 2), FILTERS],
        ["output_padding 2", "stride"],
        stride=2,
        output_padding=2,
    ),
    refused("conv_transpose2d/channels", [IMAGES, FILTERS], ["[3, 4, 3, 3]", "4 != 3"]),
    Case(
        "conv_weight",
        lambda x, y: og.conv_weight(x, y, (3, 2), stride=2, padding=1),
        [IMAGES, normal(2, 3, 3, 4)],
        conv_weight,
        torch=lambda torch, x, y: torch.nn.grad.conv2d_weight(x, (3, 4, 3, 2), y, 2, 1),
        named=[0, 1],
    ),
    refused("conv_weight/result", [IMAGES, normal(2, 3, 3, 3)], ["[2, 3, 3, 4]"], kernel_size=3),
]
