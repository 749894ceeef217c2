"""Calls `torch.export` on a module: as it is, and in evaluation mode too if it is training."""

from __future__ import annotations

import traceback
from collections.abc import Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from ....framework.errors import ArgumentError, ProgramError
from ..tracing import user_line
from .ctc import capturing_ctc_loss
from .functions import keeping_backward


def capture(
    module: Any, example: Any, dynamic_shapes: Any
) -> tuple[ExportedProgram, ExportedProgram | None]:
    if isinstance(module, ExportedProgram):
        if dynamic_shapes is not None:
            raise ArgumentError(
                "an ExportedProgram has its dims already; give dynamic_shapes to torch.export"
            )
        return module, None
    if not isinstance(module, torch.nn.Module):
        raise ArgumentError(
            f"from_torch takes a torch.nn.Module or an ExportedProgram, not {type(module).__name__}"
        )
    if example is None:
        raise ArgumentError(
            "from_torch needs an example of forward's arguments, as in from_torch(module, (x,))"
        )
    module = getattr(module, "_orig_mod", module)  # what torch.compile has wrapped
    exported = _export(module, example, dynamic_shapes)
    modes = {part: part.training for part in module.modules()}
    if not any(modes.values()):
        return exported, None
    try:
        return exported, _export(module.eval(), example, dynamic_shapes)
    finally:
        for part, mode in modes.items():
            part.training = mode


def _own_copy(x: torch.Tensor) -> torch.Tensor:
    return x.detach().clone(memory_format=torch.contiguous_format)


def _export(module: torch.nn.Module, example: Any, dynamic_shapes: Any) -> ExportedProgram:
    if isinstance(example, Mapping):
        args, kwargs = (), dict(example)
    else:
        args, kwargs = tuple(example) if isinstance(example, (tuple, list)) else (example,), {}
    # `torch.export` takes one tensor that is passed twice, as ids and labels are, for one input.
    args, kwargs = pytree.tree_map_only(torch.Tensor, _own_copy, (args, kwargs))
    try:
        with torch.enable_grad(), keeping_backward(), capturing_ctc_loss():
            return torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        mode = "training" if module.training else "evaluation"
        raise ProgramError(
            f"torch.export cannot capture {type(module).__name__} in {mode} mode: {error}",
            user_line((x.filename, x.lineno) for x in frames if x.name == "forward"),
        ) from error
