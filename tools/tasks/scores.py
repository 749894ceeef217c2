"""How good predictions are. Each measure is defined as scikit-learn defines it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...framework.types.dtypes import Array


def probabilities(logits: Array, is_each_alone: bool = False) -> Array:
    """A row for each example, and a column for each class. A lone logit is that of class 1."""
    from scipy.special import expit, softmax

    rows = logits.astype(np.float64).reshape(len(logits), math.prod(logits.shape[1:]))
    if is_each_alone and rows.shape[1] > 1:
        return expit(rows)
    return softmax(np.hstack([np.zeros_like(rows), rows]) if rows.shape[1] == 1 else rows, 1)


def class_names(known: Sequence[str], count: int) -> list[str]:
    return [*known[:count], *map(str, range(len(known), count))]


def of_classifier(chances: Array, labels: Array, names: Sequence[str]) -> dict[str, Any]:
    """Of the classes that occur or are predicted. The matrix has a row for each true one."""
    guesses = chances.argmax(1)
    classes, positions = np.unique([labels, guesses], return_inverse=True)
    matrix = np.zeros((len(classes),) * 2, np.int64)
    np.add.at(matrix, tuple(positions.reshape(2, -1)), 1)
    right, support, shown = matrix.diagonal(), matrix.sum(1), [names[at] for at in classes]
    scored = [1] if len(names) == 2 else classes[support > 0]
    return {
        "accuracy": float(right.sum() / len(labels)),
        "auc": float(np.mean([_auc(chances[:, at], labels == at) for at in scored])),
        "classes": shown,
        "precision": dict(zip(shown, (right / matrix.sum(0).clip(1)).tolist(), strict=True)),
        "recall": dict(zip(shown, (right / support.clip(1)).tolist(), strict=True)),
        "support": dict(zip(shown, support.tolist(), strict=True)),
        "confusion_matrix": matrix.tolist(),
    }


def _auc(chances: Array, is_positive: Array) -> float:
    """How often a positive row ranks above a negative one, where a tie counts half."""
    positive, negative = chances[is_positive], np.sort(chances[~is_positive])
    if not (positive.size and negative.size) or np.isnan(chances).any():
        return math.nan
    below = sum(np.searchsorted(negative, positive, side).sum() for side in ("left", "right"))
    return float(below / 2 / positive.size / negative.size)


def of_regression(predicted: Array, targets: Array) -> dict[str, Any]:
    """With several targets, each measure is the mean of theirs."""
    pair = np.broadcast_arrays(predicted.astype(np.float64), targets.astype(np.float64))
    predicted, targets = (x.reshape(len(x), -1) for x in pair)
    squares, variance = np.mean((predicted - targets) ** 2, 0), targets.var(0)
    explained = np.where(variance > 0, 1 - squares / np.where(variance, variance, 1), squares == 0)
    return {
        "rmse": float(np.sqrt(squares).mean()),
        "mae": float(np.abs(predicted - targets).mean()),
        "r2": float(explained.mean()) if len(targets) > 1 else math.nan,
    }


def guesses(chances: Array, names: Sequence[str], top: int | None) -> dict[str, Array]:
    """The columns of a table: the best class and all probabilities, or the `top` classes."""
    words, order = np.array(names), np.argsort(-chances, 1, kind="stable")[:, : top or 1]
    words = np.where(np.isnan(chances).any(1, keepdims=True), "", words[order])
    chances = chances.astype(np.float32)
    if top is None:
        each = {f"probability_{name}": chances[:, at] for at, name in enumerate(names)}
        return {"class": words[:, 0], **each}
    ranked, columns = np.take_along_axis(chances, order, 1), {}
    for rank in range(order.shape[1]):
        columns |= {f"class_{rank + 1}": words[:, rank], f"probability_{rank + 1}": ranked[:, rank]}
    return columns
