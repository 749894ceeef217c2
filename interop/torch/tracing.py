"""Asking PyTorch for graphs of ATen ops, by running code on fake tensors, which hold no values."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import fx
from torch._decomp import decomposition_table
from torch._guards import detect_fake_mode
from torch._ops import OpOverload
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from ...framework.errors import Location

_FRAME = re.compile(r'File "(.*)", line (\d+)')
_LIBRARIES = tuple(
    os.path.join(folder, "")
    for folder in (os.path.dirname(torch.__file__), os.path.dirname(__file__))
)


def fake_mode_of(values: Iterable[object]) -> FakeTensorMode | None:
    """The mode that made these fakes, rather than that of a compilation which is under way."""
    modes = (getattr(x, "fake_mode", None) for x in values)
    return next(filter(None, modes), None) or detect_fake_mode()


def traced(
    function: Callable[..., Any], fakes: Sequence[Any], mode: FakeTensorMode
) -> fx.GraphModule:
    """The graph of `function`. It is taken above autograd, where attention is still one op."""
    with mode, torch._dispatch.python.enable_python_dispatcher():  # pyright: ignore[reportAttributeAccessIssue]
        return make_fx(function, pre_dispatch=True)(*fakes)


def decomposition_of(op: OpOverload) -> Callable[..., Any] | None:
    """PyTorch's own definition of an op by others. The one that autograd uses comes first."""

    def decompose(*args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():  # Else the tracer would record the op itself.
            return op.decompose(*args, **kwargs)

    return decompose if op._can_decompose() else decomposition_table.get(op)


def user_line(frames: Iterable[tuple[str, int | str | None]]) -> Location | None:
    """The last of these files and lines that is not PyTorch's own, or failing that the last."""
    listed = [(path, int(line or 0)) for path, line in frames]
    own = [frame for frame in listed if not frame[0].startswith((*_LIBRARIES, "<"))]
    for path, line in (own or listed)[-1:]:
        return Location(os.path.basename(path), line)
    return None


def location_of(node: fx.Node) -> Location | None:
    return _location_in(node.meta.get("stack_trace") or "")


@lru_cache(1024)
def _location_in(stack: str) -> Location | None:
    return user_line(_FRAME.findall(stack))
