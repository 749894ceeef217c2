"""Rows for ctc_loss. The reference tries every path."""

import itertools

import numpy as np
from scipy import special

import opgraph as og

from . import INF, Case, normal
from .functional import like_torch, refused


def loss_of(x, target, blank):
    chance = 0
    for path in itertools.product(range(x.shape[1]), repeat=len(x)):
        if [c for c, _ in itertools.groupby(path) if c != blank] == list(target):
            chance += np.exp(x[range(len(x)), path].sum())
    return -np.log(chance)


def ctc_loss(
    x, targets, input_lengths, target_lengths, blank=0, reduction="mean", zero_infinity=False
):
    if x.ndim == 2:
        return loss_of(x[:input_lengths], targets[:target_lengths], blank)
    rows = np.split(targets, np.cumsum(target_lengths)[:-1]) if targets.ndim == 1 else targets
    samples = enumerate(zip(rows, input_lengths, target_lengths, strict=True))
    losses = np.array([loss_of(x[:t, i], row[:n], blank) for i, (row, t, n) in samples])
    losses[np.isinf(losses) & zero_infinity] = 0
    if reduction == "mean":
        return np.mean(losses / np.maximum(target_lengths, 1))
    return losses.sum() if reduction == "sum" else losses


def of_logits(name, inputs, options, **fields):
    """Only behind a log_softmax is the gradient that of finite differences."""
    row = like_torch(f"ctc_loss/{name}", inputs, ctc_loss, options)
    return Case(
        row.name,
        lambda x, *rest: row.build(og.log_softmax(x), *rest),
        inputs,
        lambda x, *rest: row.reference(special.log_softmax(x, -1), *rest),
        lambda torch, x, *rest: row.torch(torch, x.log_softmax(-1), *rest),
        **fields,
    )


LOGITS, TARGETS = normal(5, 3, 3), np.array([[1, 1, 2], [2, 1, -100], [9, 9, 9]])
FRAMES, LABELS = np.array([5, 4, 2]), np.array([3, 2, 0])
PADDED, JOINED = [LOGITS, TARGETS, FRAMES, LABELS], np.array([1, 1, 2, 2, 1])
LISTS = {"input_lengths": [5, 1, 2], "target_lengths": [3, 2, 0]}  # The second target cannot fit.

ROWS = [
    of_logits(
        "padded",
        PADDED,
        {},
        named=[0],
        edges=[[300 * normal(7, 3, 3), TARGETS, [4, 7, 0], LABELS]],
    ),
    of_logits("joined", [LOGITS, JOINED - 1, FRAMES, LABELS], {"blank": 2, "reduction": "sum"}),
    of_logits("lists", [LOGITS, JOINED], LISTS | {"reduction": "none", "zero_infinity": True}),
    of_logits("single", [LOGITS[:, 0], [2, 1], 4, 2], {"reduction": "none"}),
    like_torch(
        "ctc_loss/any_scores",
        PADDED,
        ctc_loss,
        {"reduction": "none"},
        smooth=False,
        edges=[[LOGITS, TARGETS, [3, 0, 2], LABELS]],
    ),
    Case(  # The one path with a chance is 1, blank. PyTorch's gradient is NaN at -inf.
        "ctc_loss/impossible_classes",
        lambda x: og.ctc_loss(x, [1], 2, 1),
        [[[-INF, 0.0], [0.0, -INF]]],
        lambda x: 0.0,
        smooth=False,
        gradients=[np.zeros((2, 2))],
    ),
    refused("ctc_loss/frames", [LOGITS[:4], *PADDED[1:]], ["input length 5", "0 to 4"], named=[0]),
    refused("ctc_loss/labels", [*PADDED[:3], [3, -1, 0]], ["target length -1", "0 to 3"]),
    refused("ctc_loss/class", [*PADDED[:3], [3, 2, 1]], ["target 9", "3 classes"]),
    refused("ctc_loss/total", [LOGITS, JOINED[1:], FRAMES, LABELS], ["up to 5", "4 labels"]),
    refused("ctc_loss/batch", [*PADDED[:2], FRAMES[:2], LABELS], ["input_lengths", "[3]"]),
    refused("ctc_loss/blank", PADDED, ["blank 3"], blank=3),
    refused("ctc_loss/floats", [*PADDED[:3], 1.0 * LABELS], ["target_lengths must be integers"]),
]
