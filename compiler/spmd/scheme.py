"""What a user asks of `parallelize`: a mesh, the batch's dim, and what else is divided."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from ...framework import Program
from ...framework.errors import ArgumentError, ProgramError, suggest
from ...framework.types.dims import Dim, Size, substitute, symbol, symbols_of
from ...framework.types.shapes import as_int
from ..passes.equal_dims import equal_dims
from .mesh import DATA, Mesh


@dataclass(frozen=True)
class Scheme:
    mesh: Mesh
    batch: Size | None = None  # None if nothing divides the rows
    microbatches: int = 1
    shard_parameters: bool = False
    shard_optimizer: bool = False

    @staticmethod
    def of(
        program: Program,
        mesh: Mapping[str, int],
        microbatches: int,
        shard_parameters: bool,
        shard_optimizer: bool = False,
        batch: Size | None = None,
    ) -> Scheme:
        """From a user's arguments."""
        checked = Mesh.of(mesh)
        if as_int(microbatches, "microbatches") < 1:
            raise ArgumentError(f"microbatches must be at least 1, not {microbatches}")
        if shard_parameters and checked.size(DATA) == 1 < checked.ranks:
            raise ArgumentError(
                f"shard_parameters divides along {DATA!r}, which the mesh {checked} lacks"
            )
        if batch is None and (checked.size(DATA) > 1 or microbatches > 1):
            batch = batch_of(program)
        return Scheme(
            checked, batch, int(microbatches), bool(shard_parameters), bool(shard_optimizer)
        )

    def aliases(self, program: Program) -> dict[str, Size]:
        """The inputs' other names for the batch, as `None` in two shapes makes them."""
        if self.batch is None:
            return {}
        fed = symbols_of(size for x in program.inputs() for size in x.shape)
        known = equal_dims(program.global_block().ops, fed)
        same = [x for x in sorted(fed) if known.get(x, x) == substitute(self.batch, known)]
        return {name: self.batch for name in same if name != self.batch}

    def row_axes(self, program: Program) -> dict[str, int]:
        """Where the rows lie, in each input that has some. A number counts only on axis 0."""
        aliases, found = self.aliases(program), {}
        for x in program.inputs():
            shape = [substitute(size, aliases) for size in x.shape]
            if self.batch in shape[: None if isinstance(self.batch, Dim) else 1]:
                found[x.name] = shape.index(self.batch)  # pyright: ignore[reportArgumentType]
        return found


def batch_of(program: Program, name: str | None = None) -> Size:
    shapes = [x.shape for x in program.inputs() if x.ndim]
    names = [size.name for shape in shapes for size in shape if isinstance(size, Dim) and size.name]
    if name is not None and name not in names:
        raise ArgumentError(f"no input has a dim named {name!r}{suggest(str(name), names)}")
    if name is not None or "batch" in names:
        return symbol(name or "batch")
    firsts = [shape[0] for shape in shapes]
    for size in [*(x for x in firsts if x in names), *(x for x in firsts if isinstance(x, int))]:
        if size != 0:
            return size
    raise ProgramError("the program has no input with rows to divide among the ranks")
