"""Rows for normalization."""

import numpy as np

import opgraph as og

from . import Refusal, normal, positive
from .functional import like_torch, refused


def standardized(x, axes, eps=1e-5):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + eps)


def by_channel(x, weight=1, bias=0):
    return (x.T * np.reshape(weight, (-1, 1)) + np.reshape(bias, (-1, 1))).T


def layer_norm(x, normalized_shape, weight=1, bias=0, eps=1e-5):
    return standardized(x, tuple(range(-len(normalized_shape), 0)), eps) * weight + bias


def rms_norm(x, normalized_shape, weight=1, eps=0):
    return x / np.sqrt(np.mean(x**2, -1, keepdims=True) + eps) * weight


def group_norm(x, num_groups, **affine):
    return by_channel(standardized(x.reshape(len(x), num_groups, -1), 2).reshape(x.shape), **affine)


def batch_norm(x, running_mean, running_var, training=False, **affine):
    if training:
        return by_channel(standardized(x, (0, *range(2, x.ndim))), **affine)
    centered = by_channel(x, bias=-running_mean)
    return by_channel(by_channel(centered, (running_var + 1e-5) ** -0.5), **affine)


IMAGES, AFFINE, NAMES = normal(3, 4, 2, 3), [normal(4), normal(4, seed=1)], ["weight", "bias"]
RUNNING = [normal(4, seed=2), positive(4)]
TRAINING = {"running_mean": None, "running_var": None, "training": True}

ROWS = [
    like_torch(
        "layer_norm",
        [normal(2, 3, 4), *AFFINE],
        layer_norm,
        {"normalized_shape": [4]},
        NAMES,
        named=[0],
        edges=[[normal(0, 3, 4), *AFFINE]],
    ),
    like_torch("layer_norm/plain", [IMAGES], layer_norm, {"normalized_shape": [2, 3], "eps": 0.1}),
    refused("layer_norm/shape", [IMAGES], ["ends in [4]", "3 != 4"], normalized_shape=4),
    Refusal(
        "layer_norm/weight",
        lambda x, weight: og.layer_norm(x, 3, weight),
        [IMAGES, normal(1)],
        ["weight", "[3]"],
    ),
    like_torch(
        "rms_norm",
        [normal(3, 4), AFFINE[0]],
        rms_norm,
        {"normalized_shape": [4]},
        ["weight"],
        named=[0],
    ),
    like_torch("rms_norm/plain", [normal(4)], rms_norm, {"normalized_shape": [4], "eps": 0.5}),
    like_torch("group_norm", [IMAGES, *AFFINE], group_norm, {"num_groups": 2}, NAMES, named=[0]),
    like_torch("group_norm/flat", [normal(2, 6)], group_norm, {"num_groups": 2}),
    refused("group_norm/groups", [IMAGES], ["channels", "3 groups"], num_groups=3),
    like_torch("batch_norm", [IMAGES, *AFFINE], batch_norm, TRAINING, NAMES, named=[0]),
    like_torch("batch_norm/flat", [normal(5, 3)], batch_norm, TRAINING),
    like_torch(
        "batch_norm/fixed", [IMAGES, *RUNNING, *AFFINE], batch_norm, {}, NAMES, fixed=[1, 2]
    ),
    refused("batch_norm/one_value", [normal(1, 4)], ["more than one value"], [0], **TRAINING),
    refused("batch_norm/fed_statistics", [IMAGES, *RUNNING], ["create_global_var"], training=True),
    refused("batch_norm/channels", [normal(2, 3), *RUNNING], ["running_mean", "[3]"]),
    refused(
        "batch_norm/no_statistics", [IMAGES], ["running_mean"], **TRAINING | {"training": False}
    ),
    like_torch(
        "instance_norm",
        [IMAGES, *AFFINE],
        lambda x, **affine: group_norm(x, 4, **affine),
        keywords=NAMES,
        named=[0],
    ),
]
