"""Decides which stages are stored in a buffer, and which are inlined.

To inline a stage is to put its formula in place of each read of it. That is how elementwise ops are
fused: if `t = x * 2` is inlined into `y = exp(t)`, then `y[i] = exp(x[i] * 2)` and `t` never
exists.

Inlining saves a store and a load, but repeats the formula wherever it is read. So a stage is
inlined if its elements are then still computed about once each, or if it is so cheap that computing
it again costs no more than loading it. The results of reductions and products are always stored,
and so are the operands of products. Stages that nothing reads are dropped here too.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from ...framework import OperatorWithKernel
from ..ir.expr import Checked, Guard, Read, Rewriter, cost_of, loaded_values, reads_of, walk
from ..ir.index import Index, count_of, is_tangled
from ..ir.loops import ClaimedKernel
from ..ir.sizes import typical
from ..ir.stages import Choice, Definition, Item, KernelCall, Product, Region, Sorting, Stage
from ..target import Target

CHEAP = 5  # Up to this cost, computing a value again is no worse than storing and loading it.
DEEPEST = 40  # Bounds the size of one expression, and with it every recursion over expressions.
GUARD_DEPTH = 8  # Two guards share no code, so each level of them may double a kernel.
MOST_SITES = 12


@dataclass(frozen=True)
class Site:
    """A place where a stage is needed: in which stored definition, and at which indices."""

    root: Definition
    at: tuple[Index, ...]


@dataclass(frozen=True)
class Inlining:
    live: set[Item]  # the items that run
    inlined: set[Stage]
    origins: dict[Definition, list[OperatorWithKernel]]  # the ops that each definition computes


def choose_inlining(top: Region, target: Target) -> Inlining:
    """Visit readers before what they read, so that all sites of a stage are known at its turn."""
    items = list(top.walk())
    region_of = {item: region for region, item in items}
    cheap = _cheap_stages([item for _, item in items], target.recomputed_cost)
    sites: dict[Stage, dict[Site, int]] = defaultdict(dict)  # each with the depth of inlining
    stored: set[Stage] = set()
    result = Inlining(set(), set(), defaultdict(list))
    for region, item in reversed(items):
        if not isinstance(item, Definition):
            result_of = item.stage if isinstance(item, (Product, Sorting)) else None
            if not result_of or result_of.is_fetched or result_of in stored or sites[result_of]:
                result.live.add(item)
                stored.update(read.source for read in reads_in(item))
                stored.update([item.keys] if isinstance(item, Sorting) else [])
            continue
        stage, uses = item.stage, sites[item.stage]
        if not (uses or stage in stored or stage.buffer or isinstance(item.value, Checked)):
            continue
        # Even in a loop, the rows that are looked up in a narrow table are widened one by one.
        nearby = all(
            region_of[site.root] is region or (stage.codes and loaded_values(site.at))
            for site in uses
        )
        if stage.element and stage not in stored and _inlines(stage, uses, cheap, nearby):
            result.inlined.add(stage)
            guarded = any(isinstance(x, Guard) for x in walk([item.value]))
            own = max(item.value.height, GUARD_DEPTH if guarded else 1)
            places = [
                (s.root, Rewriter(stage.binding(s.at)), depth + own) for s, depth in uses.items()
            ]
        else:
            result.live.add(item)
            places = [(item, Rewriter({}), 0)]
        reads = item.reads()
        for root, rewrite, depth in places:
            result.origins[root] += [item.origin] if item.origin else []
            for read in reads:
                site = Site(root, tuple(map(rewrite.index, read.at)))
                sites[read.source][site] = max(depth, sites[read.source].get(site, 0))
    return result


def reads_in(item: Item) -> list[Read]:
    if isinstance(item, Definition):
        return item.reads()
    if isinstance(item, ClaimedKernel):
        return reads_of(item.operands.values())
    return item.reads() if isinstance(item, Product) else []


def _inlines(stage: Stage, uses: dict[Site, int], cheap: dict[Stage, bool], nearby: bool) -> bool:
    if max(uses.values()) >= DEEPEST or len(uses) > MOST_SITES:
        return False
    if any(is_tangled(site.at) for site in uses):
        return False
    if cheap.get(stage):  # It reads no memory at all.
        return True
    size = typical(stage.size)
    counts = [typical(count_of(site.root.variables)) for site in uses]
    # The sites of a window or of two halves may well compute each element once between them.
    return nearby and (max(counts) if stage in cheap else sum(counts)) <= 1.5 * size


def _cheap_stages(items: Iterable[Item], recomputed_cost: int) -> dict[Stage, bool]:
    """The stages that are worth computing more than once, each with whether it reads no array.

    Such a stage does little arithmetic, on at most one large input. The work of the stages that
    only it reads counts as its own, since they will be inlined along with it. Where arithmetic is
    far quicker than memory, it may also do `recomputed_cost` on no more bytes than its own.
    """
    reads = {item: reads_in(item) for item in items if not isinstance(item, (KernelCall, Choice))}
    readers = Counter(source for found in reads.values() for source in {r.source for r in found})
    summaries: dict[Stage, tuple[int, frozenset[Stage]]] = {}
    cheap: dict[Stage, bool] = {}
    recomputed: set[Stage] = set()
    for item, found in reads.items():
        if not isinstance(item, Definition) or not item.stage.element:
            continue
        stage, cost, sources = item.stage, cost_of([item.value]), set()
        large = typical(stage.size) / 2
        for source in {read.source for read in found}:
            absorbed = readers[source] == 1 and typical(source.size) > large
            if source in summaries and (absorbed or cheap.get(source) or source in recomputed):
                cost += summaries[source][0]
                sources |= summaries[source][1]
            else:
                sources.add(source)
        summaries[stage] = cost, frozenset(sources if cost <= max(CHEAP, recomputed_cost) else ())
        sizes = [source.dtype.itemsize for source in sources if typical(source.size) > large]
        if recomputed_cost >= max(cost, 1) and sum(sizes) <= stage.dtype.itemsize:
            recomputed.add(stage)
        if stage in recomputed or (cost <= CHEAP and len(sizes) <= 1):
            cheap[stage] = not sources and cost <= CHEAP
    return cheap
