"""Writes only the scattered elements, where state or a loop's carry gets a scatter into itself.

If nothing else reads the result, the scatter simply is the commit, and comes last. A decoder reads
its cache right after writing a row, so that one is written *early*. The run may yet fail, so the
old elements go into an undo log, from which the executor then puts them back.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from ..ir.expr import Read
from ..ir.index import count_of, flatten
from ..ir.loops import Buffer, Kind
from ..ir.stages import Definition, KernelCall, Region, Stage
from ..target import Target
from .inlining import reads_in


def write_in_place(top: Region, target: Target) -> None:
    for region in dict.fromkeys(region for region, _ in top.walk()):
        definitions = [item for item in region.items if isinstance(item, Definition)]
        patches = {item.stage: item for item in definitions if item.scatters}
        if not patches:
            continue
        copies = {x.stage: x for x in definitions if x.stage in patches and not x.scatters}
        readers, changes = _readers(region), dict[object, list[Definition]]()
        for commit in definitions:
            if not (commit.commits and isinstance(commit.value, Read)):
                continue
            old, new = commit.stage, commit.value.source
            if new not in patches or new.overwrites is not old or commit.value.at != commit.target:
                continue
            assert old.buffer is not None
            patch, is_state = patches[new], old.buffer.kind is Kind.STATE
            if readers[new] == 1 and not new.is_fetched:
                late = replace(patch, stage=old, commits=True)
                changes |= {copies[new]: [], patch: [], commit: [late]}
            elif readers[old] == 1 and not new.is_fetched and (target.undoes or not is_state):
                new.lay_out(old.buffer)
                early = _with_undo_log(patch, old) if is_state else [patch]
                changes |= {copies[new]: [], patch: early, commit: []}
        region.items = [x for item in region.items for x in changes.get(item, [item])]


def _readers(region: Region) -> Counter[Stage]:
    """How often each stage is read in it. What reads a carry outside sees whole trips anyway."""
    items = [item for _, item in region.walk()]
    readers = Counter(read.source for item in items for read in reads_in(item))
    readers.update(x for item in items if isinstance(item, KernelCall) for x in item.inputs)
    return readers


def _with_undo_log(patch: Definition, old: Stage) -> list[Definition]:
    log = Stage((count_of(patch.variables),), old.dtype, f"{old.name}.undo")
    log.lay_out(Buffer(log.name, log.dtype, log.size))
    entry = (flatten(patch.variables),)
    saving = Definition(log, patch.variables, entry, old[patch.target], patch.origin)
    return [saving, patch, replace(patch, value=log[entry], combiner=None, undoes=True)]
