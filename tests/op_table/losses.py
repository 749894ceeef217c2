"""Rows for the losses."""

import numpy as np
from scipy import special

import opgraph as og

from . import INF, Case, Refusal, all_pairs, integers, normal, positive, uniform
from .functional import like_torch, refused


def reduce(losses, reduction, count=None):
    if reduction == "none":
        return losses
    return losses.sum() / (1 if reduction == "sum" else count or losses.size)


def nll_loss(logs, target, weight=None, ignore_index=-100, reduction="mean", label_smoothing=0):
    axis = min(logs.ndim - 1, 1)
    logs = np.moveaxis(logs, axis, -1)
    classes, count = logs.shape[-1], None
    weight = np.ones(classes) if weight is None else weight
    if target.dtype.kind == "f":
        masses, kept = np.moveaxis(target, axis, -1), 1
    else:
        kept = target != ignore_index
        masses = target[..., None] == np.arange(classes)
        count = (masses @ weight * kept).sum()
    masses = masses * (1 - label_smoothing) + label_smoothing / classes
    return reduce(-(masses * logs) @ weight * kept, reduction, count)


def cross_entropy(x, *others, **options):
    return nll_loss(special.log_softmax(x, min(x.ndim - 1, 1)), *others, **options)


def of_error(function):
    def loss(x, target, reduction="mean", weight=None, **options):
        losses = function(x - target, **options)
        if weight is None:
            return reduce(losses, reduction)
        return reduce(losses * weight, reduction, weight.sum())

    return loss


def huber(error, delta=1):
    return special.huber(delta, error)


def smooth_l1(error, beta):
    return huber(error, beta) / beta if beta else np.abs(error)


def binary(x, target, weight=1, reduction="mean", pos_weight=1):
    losses = pos_weight * target * np.log(x) + (1 - target) * np.log(1 - x)
    return reduce(-weight * losses, reduction)


def binary_of_logits(x, *others, **options):
    return binary(special.expit(x), *others, **options)


def kl_div(x, target, reduction, log_target=False):
    losses = special.rel_entr(np.exp(target) if log_target else target, np.exp(x))
    return reduce(losses, reduction, len(x) if reduction == "batchmean" else None)


LOGITS, LABELS, WEIGHTS = normal(5, 3), np.array([2, 0, -100, 1, 2]), positive(3)
PAIR, CHANCES = [2 * normal(4, 3), normal(4, 3, seed=1)], uniform(0.1, 0.9, 4, 3)
KINKS = [all_pairs(np.array([-2, -0.5, 0, 0.5, 1.5]))]
EACH = {"reduction": "none"}

ROWS = [
    like_torch(
        "cross_entropy",
        [LOGITS, LABELS],
        cross_entropy,
        named=[0, 1],
        edges=[
            [LOGITS, np.full(5, -100)],
            [LOGITS[:0], LABELS[:0]],
            [np.array([[150, -50, 0], [-INF, 1, 2]]), np.array([1, 2])],
        ],
    ),
    like_torch("cross_entropy/one_sample", [normal(4), np.array(2)], cross_entropy, EACH),
    like_torch(
        "cross_entropy/weighted_and_smoothed",
        [LOGITS, LABELS, WEIGHTS],
        cross_entropy,
        {"label_smoothing": 0.2},
        fixed=[2],
    ),
    like_torch(
        "cross_entropy/gradient_of_weights", [LOGITS, LABELS, WEIGHTS], cross_entropy, torch=None
    ),
    like_torch(
        "cross_entropy/images",
        [normal(2, 3, 2, 4), integers(0, 3, 2, 2, 4)],
        cross_entropy,
        {"ignore_index": 1, "label_smoothing": 0.1} | EACH,
    ),
    like_torch("cross_entropy/soft", [PAIR[0], CHANCES], cross_entropy, EACH, named=[0, 1]),
    like_torch(
        "cross_entropy/soft_weighted_and_smoothed",
        [normal(2, 3, 4), uniform(0, 1, 2, 3, 4), WEIGHTS],
        cross_entropy,
        {"label_smoothing": 0.3},
    ),
    refused("cross_entropy/label", [LOGITS, [0, 1, 3, 0, 0]], ["target 3", "3 classes"]),
    Refusal(
        "cross_entropy/label_in_gradient_alone",
        lambda x, target: og.gradients(og.cross_entropy(x, target, reduction="sum"), x),
        [LOGITS, [0, 1, 3, 0, 0]],
        ["target 3", "3 classes"],
    ),
    refused("cross_entropy/column", [LOGITS, LABELS[:, None]], ["labels", "[5]", "[5, 1]"]),
    refused("cross_entropy/float_labels", [LOGITS, normal(5)], ["integer labels", "[5, 3]"]),
    refused("cross_entropy/weights", [LOGITS, LABELS, positive(5)], ["class weights", "[3]"]),
    refused("cross_entropy/smoothing", [LOGITS, LABELS], ["label_smoothing"], label_smoothing=2),
    refused("cross_entropy/reduction", [LOGITS, LABELS], ["'avg'", "'mean'"], reduction="avg"),
    like_torch(
        "nll_loss",
        [LOGITS, LABELS, WEIGHTS],
        nll_loss,
        named=[0, 1],
        fixed=[2],
        edges=[[LOGITS, np.full(5, -100), WEIGHTS]],
    ),
    like_torch("nll_loss/sequences", [normal(2, 3, 4), integers(0, 3, 2, 4)], nll_loss, EACH),
    refused("nll_loss/floats", [LOGITS, normal(5)], ["class labels must be integers"]),
    like_torch("mse_loss", PAIR, of_error(np.square), named=[0, 1]),
    like_torch("mse_loss/weighted", [*PAIR, CHANCES], of_error(np.square), keywords=["weight"]),
    Case("mse_loss/to_zero", lambda x: og.mse_loss(x, 0), [normal(5)], lambda x: np.mean(x**2)),
    like_torch("l1_loss", PAIR, of_error(np.abs), {"reduction": "sum"}, edges=KINKS),
    like_torch("huber_loss", PAIR, of_error(huber), {"delta": 1.5} | EACH, edges=KINKS),
    refused("huber_loss/delta", PAIR, ["delta must be positive"], delta=0),
    like_torch("smooth_l1_loss", PAIR, of_error(smooth_l1), {"beta": 0.5}, edges=KINKS),
    like_torch("smooth_l1_loss/sharp", PAIR, of_error(smooth_l1), {"beta": 0}),
    like_torch("binary_cross_entropy", [CHANCES, uniform(0, 1, 4, 3), WEIGHTS], binary, fixed=[2]),
    like_torch(
        "binary_cross_entropy/certain",
        [CHANCES[0], CHANCES[1]],
        binary,
        EACH,
        fixed=[1],
        edges=[all_pairs(np.array([0, 0.5, 1]))],
    ),
    refused("binary_cross_entropy/logits", [[0.5, 1.5], [0.0, 1]], ["from 0 to 1", "1.5"]),
    like_torch(
        "binary_cross_entropy_with_logits",
        [PAIR[0], CHANCES],
        binary_of_logits,
        EACH,
        edges=[[np.array([0.0, 0, -120, 120]), np.array([0.0, 1, 1, 0])]],
    ),
    like_torch(
        "binary_cross_entropy_with_logits/weighted",
        [PAIR[0], CHANCES, positive(4, 1), WEIGHTS],
        binary_of_logits,
        keywords=["pos_weight"],
        fixed=[2, 3],
    ),
    refused(
        "binary_cross_entropy_with_logits/weights", [*PAIR, positive(4)], ["weights", "4 != 3"]
    ),
    like_torch(
        "kl_div",
        [PAIR[0], CHANCES],
        kl_div,
        {"reduction": "batchmean"},
        named=[0, 1],
        edges=[[normal(1, 3), np.array([[0, 0.5, 1]])]],
    ),
    like_torch("kl_div/logs", PAIR, kl_div, {"log_target": True} | EACH),
    *(
        refused(f"{op}/column_against_vector", [CHANCES[:, :1], CHANCES[:, 1]], ["[4, 1]", "[4]"])
        for op in (
            "mse_loss",
            "l1_loss",
            "huber_loss",
            "smooth_l1_loss",
            "binary_cross_entropy",
            "binary_cross_entropy_with_logits",
            "kl_div",
        )
    ),
]
