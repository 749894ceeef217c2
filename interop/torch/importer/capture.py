"""Calls `torch.export` on a module: as it is, and in evaluation mode too if it is training."""

from __future__ import annotations

import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils import _pytree as pytree

from ....framework.context import warn_at_user_line
from ....framework.errors import ArgumentError, ProgramError
from ..tracing import user_line
from .ctc import capturing_ctc_loss
from .functions import keeping_backward
from .layer_drop import DecidingLayerDrop

_RESULTS = torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool | int | float | str | None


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
    with _without_objects(module):
        return _in_both_modes(module, example, dynamic_shapes)


def _in_both_modes(
    module: torch.nn.Module, example: Any, dynamic_shapes: Any
) -> tuple[ExportedProgram, ExportedProgram | None]:
    exported = _export(module, example, dynamic_shapes)
    modes = {part: part.training for part in module.modules()}
    if not any(modes.values()):
        return exported, None
    try:
        return exported, _export(module.eval(), example, dynamic_shapes)
    finally:
        for part, mode in modes.items():
            part.training = mode


@contextmanager
def _without_objects(module: torch.nn.Module) -> Iterator[None]:
    """Leave out the results that a graph cannot give, such as a decoder's cache of keys."""
    kinds: set[str] = set()

    def kept(x: object) -> object:
        if isinstance(x, _RESULTS):
            return x
        kinds.add(type(x).__name__)
        return None

    with module.register_forward_hook(lambda _, args, found: pytree.tree_map(kept, found)):
        yield
    for kind in sorted(kinds):
        warn_at_user_line(f"the program leaves out the {kind} that forward gives: it is no tensor")


def _own_copy(x: torch.Tensor) -> torch.Tensor:
    if x.layout != torch.strided:  # It is refused later, by its name.
        return x
    return x.detach().clone(memory_format=torch.contiguous_format)


def _export(module: torch.nn.Module, example: Any, dynamic_shapes: Any) -> ExportedProgram:
    if isinstance(example, Mapping):
        args, kwargs = (), dict(example)
    else:
        args, kwargs = tuple(example) if isinstance(example, (tuple, list)) else (example,), {}
    # `torch.export` takes one tensor that is passed twice, as ids and labels are, for one input.
    args, kwargs = pytree.tree_map_only(torch.Tensor, _own_copy, (args, kwargs))
    is_training = any(part.training for part in module.modules())
    try:
        with torch.enable_grad(), keeping_backward(), capturing_ctc_loss(), DecidingLayerDrop():
            return torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        mode = "training" if is_training else "evaluation"
        raise ProgramError(
            f"torch.export cannot capture {type(module).__name__} in {mode} mode: "
            f"{_remedy(error, is_training)}{error}",
            user_line((x.filename, x.lineno) for x in frames if x.name == "forward"),
        ) from error


def _remedy(error: Exception, is_training: bool) -> str:
    if "specialized it to be a constant (1)" in str(error):
        return "give the example a size of at least 2 on each dynamic axis.\n"
    if is_training and isinstance(error, GuardOnDataDependentSymNode):
        return (
            "forward branches on a tensor's value. If it does so only in training, import "
            "module.eval(), which trains without dropout and with fixed statistics.\n"
        )
    return ""
