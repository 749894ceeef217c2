"""`og.save`. It is above the file formats, since the ranks of a job may hold state in shares."""

from __future__ import annotations

from pathlib import Path

from ..framework import Program, State
from ..framework.hints.calls import checked
from ..framework.io.files import PathLike, as_path, scope_of, write_program
from ..framework.program import require_program
from ..framework.runtime.allocation import return_freed_memory
from ..framework.runtime.job import current_job
from ..framework.runtime.scope import Scope
from ..framework.types.dtypes import Array
from .distributed.parallel import ParallelProgram, latest_dividing
from .distributed.ranks import ranks
from .distributed.state import Shares, make_room

_DONE = -1


@checked
def save(program: Program, path: PathLike, scope: Scope | None = None) -> None:
    """Write a program: with its state to `.opg`, or its graph alone to `.pb` or `.pbtxt`.

    The state is that of `scope`, by default the program's own. A save that fails changes nothing.
    Where the ranks of a job divide the weights, all of them call this, and rank 0 writes.
    """
    require_program(program, "save")
    scope, path = scope_of(program, scope), as_path(path)
    is_for_rank_0 = program.is_part or bool(scope.released)
    if isinstance(program, ParallelProgram):
        program.prepare_save(scope)
        program = program.source
    elif not scope.shares and (latest := latest_dividing(program, scope)):
        latest.prepare_save(scope)  # A Trainer on a mesh has not run yet.
    if path.suffix.lower() == ".opg" and is_saved_together(scope):
        _save_shares(program, path, scope)
    elif not (is_for_rank_0 and current_job().rank):
        write_program(program, path, scope)


def is_saved_together(scope: Scope) -> bool:
    return any(x.are_read_together for x in scope.shares.values())


def _save_shares(program: Program, path: Path, scope: Scope) -> None:
    """Rank 0 tells the others which state to send next."""
    job, what = ranks(), "a save of state that the ranks hold in shares"
    held = (*program.states(), *scope.held_for_clones(program))
    states = {x.name: x for x in held if x.name in scope.shares}
    names = sorted(states)

    def gathered(name: str) -> Array:
        shares = scope.shares[name]
        assert isinstance(shares, Shares)
        return shares.gathered(scope, states[name])

    def read(state: State) -> Array:
        if state.name not in scope.released:
            return scope.peek(state)
        job.meet(what, names.index(state.name))
        return gathered(state.name)

    with job.together():
        make_room(program)
        if job.rank:
            while (at := job.meet(what, 0)[0][0]) != _DONE:
                gathered(names[at])
        else:
            write_program(program, path, scope, read)
            job.meet(what, _DONE)
            return_freed_memory()
