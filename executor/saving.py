"""`og.save`. It is above the file formats, since in a job the ranks first gather their state."""

from __future__ import annotations

from ..framework import Program
from ..framework.hints.calls import checked
from ..framework.io.files import PathLike, as_path, scope_of, write_program
from ..framework.program import require_program
from ..framework.runtime.job import current_job
from ..framework.runtime.scope import Scope
from .distributed.parallel import ParallelProgram


@checked
def save(program: Program, path: PathLike, scope: Scope | None = None) -> None:
    """Write a program: with its state to `.opg`, or its graph alone to `.pb` or `.pbtxt`.

    The state is that of `scope`, by default the program's own. A save that fails changes nothing.
    """
    require_program(program, "save")
    scope, path = scope_of(program, scope), as_path(path)
    if isinstance(program, ParallelProgram):
        program.collect_state(scope)
        if not current_job().rank:
            write_program(program.source, path, scope)
    elif not (scope.released and current_job().rank):  # Else only rank 0 has all the state.
        write_program(program, path, scope)
