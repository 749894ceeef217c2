"""Keeps the `backward` of a `torch.autograd.Function`, of which `torch.export` sees only `forward`.

While a module is captured, each such function runs its `backward` straight after its `forward`, on
stand-ins for the cotangents. A marker op then tells the walk which ops are the gradient's rule.
"""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx, _SingleLevelFunction
from torch.fx.experimental.proxy_tensor import get_proxy_mode


@torch.library.custom_op("opgraph::custom_gradient", mutates_args=())
def _marker(
    results: Sequence[Tensor],
    seeds: Sequence[Tensor],
    inputs: Sequence[Tensor],
    gradients: Sequence[Tensor],
) -> list[Tensor]:
    return [x.clone() for x in results]


_marker.register_fake(lambda results, *_: [torch.empty_like(x) for x in results])


class _Context(FunctionCtx):
    to_save: tuple[Any, ...] = ()
    non_differentiable: tuple[Tensor, ...] = ()
    needs_input_grad: tuple[bool, ...]

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return self.to_save


def _is_float(x: object) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point()


def _forward(function: Any, context: _Context, arguments: Sequence[Any]) -> Any:
    if function.setup_context is _SingleLevelFunction.setup_context:
        return function.forward(context, *arguments)
    found = function.forward(*arguments)
    function.setup_context(context, arguments, found)
    return found


def _apply(function: Any, *arguments: Any) -> Any:
    context = _Context()
    context.needs_input_grad = tuple(map(_is_float, arguments))
    found = _forward(function, context, arguments)
    outputs = list(found) if isinstance(found, tuple) else [found]
    places = [
        at
        for at, x in enumerate(outputs)
        if _is_float(x) and not any(x is y for y in context.non_differentiable)
    ]
    if not places or not torch.is_grad_enabled():
        return found
    seeds = [torch.zeros_like(x) if isinstance(x, Tensor) else None for x in outputs]
    try:
        gradients = function.backward(context, *seeds)
    except Exception as error:  # It calls autograd itself, say, as a checkpoint's does.
        warnings.warn(
            f"the backward of {function.__name__} cannot be captured ({error!r:.100}), "
            "so its gradient is derived from its forward",
            stacklevel=3,
        )
        return found
    gradients = gradients if isinstance(gradients, (tuple, list)) else [gradients]
    pairs = [
        (x, g) for x, g in zip(arguments, gradients, strict=False) if _is_float(x) and g is not None
    ]
    marked = _marker(
        [outputs[at] for at in places],
        [seeds[at] for at in places],
        [x for x, _ in pairs],
        [g.sum_to_size(x.shape).to(x.dtype) for x, g in pairs],
    )
    results = dict(enumerate(x.detach() if _is_float(x) else x for x in outputs))
    results.update(zip(places, marked, strict=True))
    return tuple(results.values()) if isinstance(found, tuple) else results[0]


@contextmanager
def keeping_backward() -> Iterator[None]:
    usual = inspect.getattr_static(_SingleLevelFunction, "apply")

    def apply(function: Any, *arguments: Any) -> Any:
        if get_proxy_mode() is None:  # It is inside a custom op, which is recorded as a whole.
            return usual.__get__(None, function)(*arguments)
        return _apply(function, *arguments)

    with mock.patch.object(_SingleLevelFunction, "apply", classmethod(apply)):
        yield
