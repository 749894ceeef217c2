"""PyTorch's models: as programs, and through `torch.compile`. PyTorch only captures the graph.

Both ways lead through `walk.py`, which builds ops for a graph of ATen ops. This module imports
PyTorch only when a model is converted.
"""

from __future__ import annotations

import importlib.util
from typing import Any

from ...framework import Program
from ...framework.errors import ArgumentError
from ...framework.hints.calls import checked
from ...framework.io.files import optimizer_state, refuse_pickle
from ...framework.program import require_program
from ...framework.types.dtypes import Array


@checked
def from_torch(module: Any, example_args: Any = None, dynamic_shapes: Any = None) -> Program:
    """The program of a `torch.nn.Module`, or of an `ExportedProgram`, with a copy of its weights.

    `example_args` is a tuple of `forward`'s arguments, or a dict of them by name. `dynamic_shapes`
    is as for `torch.export.export`, and each `Dim` in it becomes a named dim.
    """
    refuse_pickle(module, "load")
    if importlib.util.find_spec("torch") is None:
        raise ArgumentError('from_torch needs PyTorch; run pip install ".[torch]"')
    from .importer.capture import capture
    from .importer.model import import_model

    return import_model(*capture(module, example_args, dynamic_shapes))


@checked
def to_state_dict(program: Program) -> dict[str, Array]:
    """Copies of a program's weights and statistics by name, without an optimizer's state.

    A tied weight is there under each of its names, as PyTorch's `load_state_dict` wants it.
    """
    require_program(program, "to_state_dict")
    hidden, found = optimizer_state(program), {}
    for x in program.states():
        if x.name not in hidden if x.persistent is None else x.persistent:
            found |= dict.fromkeys([x.name, *x.aliases], program.scope[x])
    return found
