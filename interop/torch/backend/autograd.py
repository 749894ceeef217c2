"""Compiled blocks as ops of PyTorch's autograd, differentiable to any order.

The gradient of a routine is another routine. Under `create_graph=True` autograd records the call
of that one too, so each further order is derived and compiled when it is first asked for.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ....framework import Block
from .gradients import Split
from .kernels import Call, Kernels

Mask = tuple[bool, ...]


class Routine:
    """A closed block as a function of tensors."""

    def __init__(self, block: Block) -> None:
        self._block, self._kernels = block, Kernels(block)
        self._recordings: dict[Mask, _Recording] = {}

    def __call__(self, call: Call, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        if not torch.is_grad_enabled() or not any(
            wanted := tuple(x.requires_grad for x in tensors)
        ):
            return self._kernels(call, tensors)
        if wanted not in self._recordings:
            self._recordings[wanted] = _Recording(Split(self._block, wanted))
        found: Any = Compiled.apply(self._recordings[wanted], call, *tensors)
        return found[: len(self._block.outputs)]


class _Recording:
    """What a routine runs while autograd records it, and the routines of its gradients."""

    def __init__(self, split: Split) -> None:
        self.split, self.kernels = split, Kernels(split.forward)
        self.gradient = functools.cache(self._gradient)

    def _gradient(self, seeded: Mask, wanted: Mask) -> tuple[Routine, list[int]]:
        block, reached = self.split.gradient(seeded, wanted)
        return Routine(block), reached


class Compiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recording: _Recording, call: Call, *inputs: Tensor) -> tuple[Tensor, ...]:
        split, outputs = recording.split, tuple(recording.kernels(call, inputs))
        ctx.recording, ctx.call, ends = recording, call, inputs + outputs
        ctx.save_for_backward(*[ends[at] for at in split.saved])
        pairs = zip(outputs, split.is_active, strict=True)
        ctx.mark_non_differentiable(*[x for x, is_active in pairs if not is_active])
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    @torch.compiler.disable  # Compiled code may call autograd, and Dynamo would follow it here.
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:  # pyright: ignore[reportIncompatibleMethodOverride]
        wanted = tuple([_is_awaited(node) for node, _ in ctx.next_functions])
        routine, reached = ctx.recording.gradient(
            tuple([g is not None for g in cotangents]), wanted
        )
        given = [*ctx.saved_tensors, *[g for g in cotangents if g is not None]]
        found = dict(zip(reached, routine(ctx.call, given), strict=True))
        return None, None, *map(found.get, range(len(wanted)))


def _is_awaited(node: Any) -> bool:
    """Whether this backward pass goes on to the node. A force needs no gradients of the weights."""
    try:
        return node is not None and torch._C._will_engine_execute_node(node)
    except RuntimeError:  # It refuses just the leaves that `autograd.grad` was asked for.
        return True
