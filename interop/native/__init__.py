"""Compiles a program to an object file with a C header, which needs no Python to run."""

from __future__ import annotations

from collections.abc import Sequence

from ...framework import Program, Variable
from ...framework.hints.calls import checked
from ...framework.io.files import PathLike


@checked
def export(
    program: Program,
    path: PathLike,
    fetch_list: Sequence[Variable | str] | None = None,
    *,
    train: bool = False,
    target: str | None = None,
    cpu: str | None = None,
) -> None:
    """Write `path` with the endings `.h`, `.o` and `.safetensors`, for a C program to link.

    A call computes `fetch_list` in test mode, by default the program's predictions. With `train` it
    is a training step, and by default fetches the losses. `target` is a triple, such as
    "aarch64-linux-gnu", and `cpu` names one processor in place of all usual ones.
    """
    from .exporter import write_export  # `import opgraph` does not load LLVM.

    write_export(program, path, fetch_list, bool(train), target, cpu)
