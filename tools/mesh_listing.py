"""What `opgraph show --mesh` prints."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict

from ..compiler.spmd.scheme import Scheme
from ..framework import Program, Variable
from .terminal import say, say_json, say_table


def show_mesh(
    program: Program,
    fetches: Sequence[Variable],
    scheme: Scheme,
    sizes: Mapping[str, int],
    summary: bool,
    as_json: bool,
) -> None:
    from ..executor.debug.traffic import mesh_report

    report, mesh = mesh_report(program, fetches, scheme, sizes), scheme.mesh
    sent = [
        sum(x.bytes for x in report.traffic if x.stage == at)
        for at in range(len(report.state_bytes))
    ]
    if as_json:
        return say_json({"mesh": dict(mesh.axes), **asdict(report), "bytes_sent": sent})
    axes = [name for name, size in mesh.axes if size > 1]
    placed = ((program.var(name), how) for name, how in report.placements.items())
    rows = [
        (x.name, str(x.type), *map(how.__getitem__, axes))
        for x, how in placed
        if not (summary and x.op)
    ]
    say_table(f"Placements on the mesh {mesh}", [("variable", "type", *axes), *rows])
    say()
    head = "stage", "part", "along", "collective", "count", "bytes"
    rows = [
        (str(x.stage), x.role, x.along, x.type, f"{x.count:,}", f"{x.bytes:,}")
        for x in report.traffic
    ]
    given = "".join(f", {name} = {size:,}" for name, size in sorted(sizes.items()))
    say_table(f"What one rank sends in a step{given}", [head, *rows] if rows else [])
    say()
    for stage, (count, held) in enumerate(zip(sent, report.state_bytes, strict=True)):
        rank = f"A rank of stage {stage}" if len(sent) > 1 else "A rank"
        say(f"{rank} sends {count:,} bytes in a step, and holds {held:,} bytes of state.")
    return None
