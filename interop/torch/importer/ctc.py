"""Lets `torch.export` capture `ctc_loss`.

It refuses PyTorch's op, since the lengths decide the size of a table that is kept for the gradient.
The loss itself has no such size, so during a capture an op of ours stands in for it.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch import Tensor


@torch.library.custom_op("opgraph::ctc_loss", mutates_args=())
def _stand_in(
    x: Tensor, targets: Tensor, frames: Tensor, labels: Tensor, blank: int, how: int, finite: bool
) -> Tensor:
    return torch.ops.aten.ctc_loss(x, targets, frames, labels, blank, how, finite)


@_stand_in.register_fake
def _fake(x: Tensor, targets: Any, frames: Any, labels: Any, blank: int, how: int, _: bool) -> Any:
    return x.new_empty(() if how else x.shape[1:-1])  # ATen's reduction 0 is "none".


def _as_tensor(lengths: Any) -> Tensor:
    """`torch.tensor` would fix a dynamic size at the example's."""
    if isinstance(lengths, Tensor):
        return lengths
    return torch.stack([torch.full((), n, dtype=torch.int64) for n in lengths])


def _ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: int = 1,
    zero_infinity: bool = False,
) -> Tensor:
    frames, labels = _as_tensor(input_lengths), _as_tensor(target_lengths)
    return _stand_in(log_probs, targets, frames, labels, blank, reduction, zero_infinity)


def capturing_ctc_loss() -> AbstractContextManager[Any]:
    return mock.patch.object(torch, "ctc_loss", _ctc_loss)
