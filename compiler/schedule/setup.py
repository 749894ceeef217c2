"""Finds a program's *setup*: the work that depends only on state which the program never updates.

In inference, that is packing the weights for their products, or making a scale and a shift of a
batch norm's statistics. The executor keeps the results, and runs the setup again only when the
scope has changed that state. (Constant folding is another thing: it works on constants in the
graph, at compile time.)
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace

from ...framework.types import dims
from ...framework.types.dims import Size
from ...framework.types.dtypes import as_dtype
from ..ir.expr import Expr, Reduction, Rewriter, cast, loaded_values, position, read, walk
from ..ir.index import Index
from ..ir.loops import Buffer, Contraction, Kind
from ..ir.terms import shift_right
from .buffering import ControlNode, Node
from .fusion import effects
from .nests import Nest


def split_setup(nodes: Sequence[Node]) -> tuple[list[Node], list[Node], tuple[Buffer, ...]]:
    """The nodes that can run once, the others, and the buffers that the first leave for these."""
    touched = {node: effects(node) for node in nodes}
    writers: dict[Buffer, list[Node]] = defaultdict(list)
    for node, (_, writes) in touched.items():
        for buffer in dict.fromkeys(writes):
            writers[buffer].append(node)
    prepared: set[Buffer] = set()
    chunk_counts: set[str | None] = set()  # dims of the compiler's own that are fixed numbers

    def is_fixed(buffer: Buffer) -> bool:
        is_constant = buffer.kind in (Kind.STATE, Kind.LITERAL) and buffer not in writers
        return is_constant or buffer in prepared

    def can_run_once(node: Node, target: Buffer) -> bool:
        if not isinstance(node, (Nest, Contraction)) or target.kind is not Kind.TEMPORARY:
            return False
        if not all(is_fixed(buffer) or buffer is target for buffer in touched[node][0]):
            return False
        if isinstance(node, Nest) and (node.store.can_fail or node.is_brief):
            return False
        return dims.symbols_of(_sizes(node)) <= {*chunk_counts, getattr(node, "chunks", None)}

    for node, (_, writes) in touched.items():
        for buffer in (buffer for buffer in writes if node is writers[buffer][-1]):
            if all(can_run_once(n, buffer) for n in writers[buffer]):
                prepared.add(buffer)
                chunk_counts.update(getattr(n, "chunks", None) for n in writers[buffer])
    once = {node for buffer in prepared for node in writers[buffer]}
    rest = [node for node in nodes if node not in once]
    kept = dict.fromkeys(b for node in rest for b in touched[node][0] if b in prepared)
    return [node for node in nodes if node in once], _with_kept_weights(rest, kept), tuple(kept)


def _with_kept_weights(nodes: list[Node], kept: Container[Buffer]) -> list[Node]:
    """An embedding that is tied to a product reads the packed weight, so one copy is enough."""

    def nested(nodes: Sequence[Node]) -> Iterator[Node]:
        for node in nodes:
            regions = node.regions if isinstance(node, ControlNode) else ()
            yield from (node, *(x for region in regions for x in nested(region)))

    products = {x.b_rows: x for x in nested(nodes) if isinstance(x, Contraction) and x.b in kept}

    def on_read(buffer: Buffer, at: Sequence[Index]) -> Expr:
        if not (k := products.get(buffer)) or not loaded_values(at):
            return read(buffer, at)
        how, width = k.microkernel, k.panel_width
        row, place = at[0] // k.length, at[0] % k.length
        word = read(
            k.b, [row // width * k.panel_stride + place // how.per_word * width + row % width]
        )
        if how.per_word == 1:
            return word
        moved = shift_right(word, cast(position(how.shift(place % how.per_word)), word.dtype))
        return cast(cast(moved, as_dtype(f"int{how.bits}")), how.b, "bitcast")

    def changed(x: Node) -> Node:
        match x:
            case ControlNode():
                return replace(x, regions=tuple([*map(changed, part)] for part in x.regions))
            case Contraction() if x.b in kept:
                return replace(x, streams_b=True)
            case Nest() if any(y.source in products for y in x.store.reads):
                return replace(x, store=x.store.rewritten(Rewriter({}, on_read)))
        return x

    return [*map(changed, nodes)]


def _sizes(node: Nest | Contraction) -> Iterator[Size]:
    """Every size that its result depends on."""
    if isinstance(node, Nest):
        store, variables, indices = node.store, list(node.variables), []
    else:
        store, indices = node.epilogue[0], [*node.a.at, node.b_start]
        variables = [node.part, node.batch, node.row, node.column, node.inner]
    variables += [x.var for x in walk(store.roots) if isinstance(x, Reduction)]
    yield store.buffer.size
    yield from (var.extent for var in variables)
    for index in (*store.indices, *indices):
        yield from (atom.divisor for atom in index.divisions())
        for part in (index, *(atom.dividend for atom in index.divisions())):
            yield from (part.offset, *part.terms.values())
