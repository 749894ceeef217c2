"""Programs as ONNX models."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ....executor.feeds import as_fetch_list
from ....framework import Program, Variable
from ....framework.errors import ArgumentError, FileError
from ....framework.hints.calls import checked
from ....framework.io.atomic import check_writable
from ....framework.io.files import GRAPH_SUFFIXES, PathLike, as_path
from ....framework.program import require_original
from .. import require_onnx

if TYPE_CHECKING:
    from .graph import Graph


@checked
def to_onnx(program: Program, path: PathLike, fetch_list: Sequence[Variable | str]) -> None:
    """Write the ONNX model that computes `fetch_list` in test mode, with the present weights."""
    require_original(program, "to_onnx")
    if (path := as_path(path)).suffix.lower() in (".opg", *GRAPH_SUFFIXES):
        raise FileError(f"cannot write {path}: that suffix is og.save's; name an ONNX file .onnx")
    fetches = [program.var(x) for x in as_fetch_list(fetch_list)]
    if not fetches:
        raise ArgumentError("an ONNX model needs an output, but fetch_list is empty")
    clone = program.clone(for_test=True)
    export(clone, path, [clone.var(x) for x in fetches])


def export(test_clone: Program, path: Path, fetches: Sequence[Variable]) -> Graph:
    require_onnx(f"write {path}")
    check_writable(path)
    from .model import to_graph
    from .writer import write

    graph, weights = to_graph(test_clone, list(dict.fromkeys(fetches)))
    write(graph, weights, path)
    return graph
