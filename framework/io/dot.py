"""Programs as pictures: Graphviz's DOT language, and its `dot` program for SVG and PNG."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import TYPE_CHECKING

from ..context import Role
from ..errors import FileError
from ..types.dims import format_shape
from ..variable import Data, Parameter, State, Variable
from .text import printable

if TYPE_CHECKING:
    from ..operator import OperatorWithKernel
    from ..program import Program

MOST_BOXES = 150  # in one pass, before layers are folded
LONGEST_LINE = 60
_COLOURS = {Role.FORWARD: "#dbeafe", Role.BACKWARD: "#fed7aa", Role.UPDATE: "#bbf7d0"}


@dataclass(eq=False)
class _Box:
    """One op, or the ops of one layer that follow each other in one pass."""

    id: str
    role: Role
    layer: tuple[str, ...]
    folded: bool
    ops: list[OperatorWithKernel] = field(default_factory=list)


def to_dot(program: Program, depth: int | None = None, all_ops: bool = False) -> str:
    """The global block. Layers nested `depth` deep are one box each.

    Unless `all_ops`, so is each layer's share of the backward pass, and the whole update.
    """
    block, boxes = program.global_block(), []
    # A gradient's last op only names it.
    hidden = set() if all_ops else {x.op for request in block.requests for x in request.results}
    for role in Role:
        ops = [op for op in block.ops if op.role is role and op not in hidden]
        boxes += _boxes_of_pass(ops, role, depth, all_ops)
    lines = [
        "digraph program {",
        'graph [fontname="Helvetica", fontsize=11, labeljust=l, ranksep=0.2, nodesep=0.3, '
        "compound=true, newrank=true]",
        'node [fontname="Helvetica", fontsize=11, shape=box, style="filled,rounded", height=0.3]',
        'edge [fontname="Helvetica", fontsize=9, color="#64748b", arrowsize=0.7]',
    ]
    sources = {x: f"input{number}" for number, x in enumerate(program.inputs())}
    for x, id in sources.items():
        lines.append(f'{id} [label={_label(x.name, str(x.type))}, fillcolor="#fef9c3"]')
    for role in Role:
        if members := [box for box in boxes if box.role is role]:
            lines += [f"subgraph cluster_{role.value} {{", f'label="{role.value}"; color="#475569"']
            lines += [*_cluster(members, 0), "}"]
    return "\n".join([*lines, *_edges(boxes, sources, all_ops), "}", ""])


def _boxes_of_pass(
    ops: Sequence[OperatorWithKernel], role: Role, depth: int | None, all_ops: bool
) -> list[_Box]:
    in_full = all_ops or role is Role.FORWARD
    if role is Role.UPDATE and not all_ops:
        return [_Box("update", role, (), True, list(ops))] if ops else []
    limit = depth or 1 + max((op.name_scope.count(".") for op in ops), default=0)
    boxes = _boxes(ops, limit, in_full)
    while depth is None and not all_ops and limit > 1 and len(boxes) > MOST_BOXES:
        limit -= 1
        boxes = _boxes(ops, limit, in_full)
    return boxes


def _boxes(ops: Sequence[OperatorWithKernel], depth: int, in_full: bool) -> list[_Box]:
    boxes: list[_Box] = []
    for op in ops:
        layer = tuple(filter(None, op.name_scope.split(".")))[:depth]
        folded = len(layer) == depth or not in_full
        if not (folded and boxes and boxes[-1].layer == layer):
            boxes.append(_Box(f"{op.role.value}{len(boxes)}", op.role, layer, folded))
        boxes[-1].ops.append(op)
    return boxes


def _cluster(boxes: Sequence[_Box], level: int) -> Iterator[str]:
    """The boxes, with a frame around each layer that has several."""
    layers: dict[str, list[_Box]] = {}
    for box in boxes:
        if len(box.layer) > level:
            layers.setdefault(box.layer[level], []).append(box)
        else:
            yield _node(box, level)
    for members in layers.values():
        first, end = members[0], level + 1
        if len(members) == 1:
            yield _node(first, level)
            continue
        while all(len(box.layer) > end and box.layer[end] == first.layer[end] for box in members):
            end += 1
        yield f"subgraph cluster_{first.id}_{level} {{"
        yield f'label={_label(".".join(first.layer[level:end]))}; style=rounded; color="#94a3b8"'
        yield from _cluster(members, end)
        yield "}"


def _node(box: _Box, level: int) -> str:
    name, op = ".".join(box.layer[level:]), box.ops[0]
    if len(box.ops) == 1 and op.role is Role.FORWARD:
        title = f"{name}: {op.type}" if name else op.type
    elif len(box.ops) == 1 and not box.folded:
        title = op.type
    else:
        count = f"{len(box.ops):,} ops" if len(box.ops) > 1 else "1 op"
        title = f"{name} ({count})" if name else count
    lines = [title]
    if box.role is Role.UPDATE and box.folded:
        written = [op.inputs[0] for op in box.ops if op.writes_state]
        trained = sum(isinstance(x, Parameter) for x in written)
        lines += [f"parameters: {trained:,}", f"other state: {len(written) - trained:,}"]
    if box.role is Role.FORWARD or not box.folded:
        kind = Parameter if box.role is Role.FORWARD else State
        states = dict.fromkeys(x for op in box.ops for x in op.inputs if isinstance(x, kind))
        prefix = "".join(f"{part}." for part in box.layer)
        shown = [f"{x.name.removeprefix(prefix)} {format_shape(x.shape)}" for x in states]
        lines += shown if len(shown) <= 3 else [f"{len(shown):,} tensors of weights"]
        lines += [f"\u2192 {x.name}" for op in box.ops for x in op.outputs if _is_named(x)][:4]
    tip = _label(str(op.location or op.type))
    return f'{box.id} [label={_label(*lines)}, tooltip={tip}, fillcolor="{_COLOURS[box.role]}"]'


def _is_named(x: Variable) -> bool:
    return x.op is not None and not x.name.rpartition(".")[2].startswith(f"{x.op.type}_")


def _edges(boxes: Sequence[_Box], sources: dict[Data, str], all_ops: bool) -> Iterator[str]:
    """Unless `all_ops`, one edge stands for all that a pass hands to another."""
    makers = {x: box for box in boxes for op in box.ops for x in op.outputs}
    edges: dict[tuple[str, str], str] = {}
    for box in boxes:
        shown = all_ops or box.role is Role.FORWARD
        for x in (x for op in box.ops for x in op.inputs):
            maker = makers.get(x) or (makers.get(x.op.inputs[0]) if x.op else None)
            label = f"label={_label(f' {format_shape(x.shape)}')}"
            if isinstance(x, Data) and shown:
                edges.setdefault((sources[x], box.id), label)
            elif maker is None or maker is box or (maker.role is not box.role and not shown):
                continue
            elif maker.role is box.role is Role.BACKWARD and not all_ops:
                edges.setdefault((box.id, maker.id), f"{label}, dir=back")  # It runs upwards.
            else:
                edges.setdefault((maker.id, box.id), label)
    yield from (f"{tail} -> {head} [{style}]" for (tail, head), style in edges.items())
    firsts, lasts = {box.role: box for box in reversed(boxes)}, {box.role: box for box in boxes}
    for source, target in () if all_ops else pairwise(lasts):
        frames = f"ltail=cluster_{source.value}, lhead=cluster_{target.value}"
        ends = f"{lasts[source].id} -> {firsts[target].id}"
        yield f"{ends} [{frames}, style=dashed, constraint=false]"


def _label(*lines: str) -> str:
    """A quoted string in which no character means anything to Graphviz."""
    texts = [printable(line) for line in lines]
    texts = [t if len(t) <= LONGEST_LINE else f"{t[:20]}...{t[23 - LONGEST_LINE :]}" for t in texts]
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"' + "\\n".join(text.translate(escapes) for text in texts) + '"'


def render(dot: str, format: str, timeout: float | None = None) -> bytes:
    """What Graphviz makes of `dot`, in a format such as "svg" or "png"."""
    import subprocess

    try:
        done = subprocess.run(
            ["dot", f"-T{format}"], input=dot.encode(), capture_output=True, timeout=timeout
        )
    except FileNotFoundError:
        raise FileError(
            f"{format.upper()} needs Graphviz, whose `dot` is not on the PATH; install it (apt "
            "install graphviz, or brew install graphviz), or write a .dot file"
        ) from None
    except (OSError, subprocess.TimeoutExpired) as error:
        raise FileError(f"Graphviz's `dot` failed: {error}") from None
    if done.returncode:
        raise FileError(f"Graphviz's `dot` failed: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout
