"""Decides, for the whole graph at once, which arrays are images to be stored channels-last.

A convolution is quickest when the channels of a pixel lie side by side, in its input and in its
result, although their shapes say [batch, channels, height, width]. So the pass starts at each
convolution, and follows its channel axes through the formulas around it, forwards and backwards.
All that it reaches gets one layout, and nothing has to be transposed between two convolutions.

Feeds, fetches and state keep the layout that their shapes say. One that is read many times along
the channels, as a depthwise convolution's weight is, gets a channels-last copy.
"""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..ir.expr import Expr, Read, Rewriter, read
from ..ir.index import ZERO, Index, Remainder, Var, count_of, variables_of
from ..ir.loops import Buffer, ClaimedKernel
from ..ir.sizes import typical
from ..ir.stages import Definition, Item, Product, Region, Stage
from ..target import Target
from .inlining import reads_in
from .nests import SHORTEST_LAST_AXIS

FEWEST_READS = 8  # of each element of an array, for a copy of it to pay


@dataclass(frozen=True)
class Layouts:
    channels: dict[Stage, int] = field(default_factory=dict)  # the axis of each that lies last
    # For each convolution, whether its image is the first operand, and the result's channels.
    convolutions: dict[Product, tuple[bool, Var]] = field(default_factory=dict)

    def axis_order(self, stage: Stage, order: Sequence[int]) -> list[int]:
        return sorted(order, key=lambda axis: axis == self.channels.get(stage))


class _Convolution(NamedTuple):
    image: Read
    weight: Read
    channel: Var | None  # of the image
    is_certain: bool  # One of a single tap, along a single axis, may as well be a matrix product.


def choose_layouts(top: Region, target: Target) -> Layouts:
    kinds = Definition | ClaimedKernel if target.product_library else Definition | Product
    items = [item for _, item in top.walk() if isinstance(item, kinds)]
    layouts, waiting = Layouts(), deque[Stage]()

    def mark(item: Item, channel: Var | None, only: Stage | None = None) -> None:
        for stage, at in _accesses(item) if channel else ():
            # The last axis of a sequence of tokens is no news, and leads out of the images.
            axes = at if len(at) > 3 else at[:-1]
            axis = next((axis for axis, x in enumerate(axes) if _finest(x) is channel), None)
            if axis is None or stage in layouts.channels or only not in (None, stage):
                continue
            if typical(stage.shape[axis]) >= SHORTEST_LAST_AXIS or isinstance(item, ClaimedKernel):
                layouts.channels[stage] = axis
                waiting.extend([] if stage.buffer else [stage])

    def convolve(item: Product, found: _Convolution) -> None:
        outs, second = _own(item, found.weight, found.image), _finest(item.stage.axes[1])
        channel = max(outs, key=lambda var: (var is second, typical(var.extent)))
        layouts.convolutions[item] = found.image is item.x, channel
        mark(item, channel, item.stage)
        mark(item, found.channel, found.image.source)

    for item in items:
        if isinstance(item, Product) and (found := _as_convolution(item)) and found.is_certain:
            convolve(item, found)
        if isinstance(item, ClaimedKernel):
            for name, wanted in item.strided.items():
                if isinstance(x := item.operands[name], Read) and not wanted.multiple:
                    mark(item, wanted.order[-1], x.source)
    users: dict[Stage, list[tuple[Definition | Product, Sequence[Index]]]] = defaultdict(list)
    for item in (x for x in items if waiting and isinstance(x, Definition | Product)):
        for stage, at in _accesses(item):
            users[stage].append((item, at))
    while waiting:
        for item, at in users[stage := waiting.popleft()]:
            channel = _finest(at[layouts.channels[stage]])
            if isinstance(item, Definition):
                mark(item, channel)
                continue
            found = None if item in layouts.convolutions else _as_convolution(item)
            if found and channel in (found.channel, *_own(item, found.weight, found.image)):
                convolve(item, found)
    for region in dict.fromkeys(region for region, _ in top.walk()) if layouts.channels else ():
        copies: dict[Stage, Stage] = {}
        region.items = [x for item in region.items for x in _with_copies(item, layouts, copies)]
    return layouts


def _accesses(item: Item) -> list[tuple[Stage, Sequence[Index]]]:
    if isinstance(item, Definition):
        return [(item.stage, item.target), *((x.source, x.at) for x in item.reads())]
    if not isinstance(item, Product):
        return [(x.source, x.at) for x in reads_in(item)]
    operands = (x for x in (item.x, item.y) if isinstance(x, Read))
    return [(item.stage, item.stage.axes), *((x.source, x.at) for x in operands)]


def _finest(index: Index) -> Var | None:
    """The one variable whose steps move the index to its neighbour."""
    match [atom for atom, scale in index.terms.items() if scale == 1]:
        case [Var() as var]:
            return var
        case [Remainder(dividend=dividend)]:
            return _finest(dividend)
    return None


def _own(item: Product, x: Read, other: Read) -> list[Var]:
    return [var for var in variables_of(item.stage.axes) if var in x.variables - other.variables]


def _slides(item: Product, index: Index) -> bool:
    """Whether it goes through windows: it is a position plus a tap."""
    return 0 < len(index.variables.difference(item.inner)) < len(index.variables)


def _as_convolution(item: Product) -> _Convolution | None:
    """If it sums over an operand's channels. They are axis 1, or the last after a transpose."""
    if not (isinstance(item.x, Read) and isinstance(item.y, Read)):
        return None
    for image, weight in ((item.x, item.y), (item.y, item.x)):
        at, own = image.at, set(_own(item, image, weight))
        if len(at) < 3 or not at[0].variables.isdisjoint(item.inner):
            continue
        slides = any(_slides(item, index) for index in at)
        channel = at[-1] if _slides(item, at[1]) else at[1]
        is_summed = _finest(channel) in item.inner and own.isdisjoint(channel.variables)
        if (is_summed or (slides and channel == ZERO)) and any(x.variables & own for x in at[2:]):
            return _Convolution(image, weight, _finest(channel), slides or len(own) > 1)
    return None


def _with_copies(item: Item, layouts: Layouts, copies: dict[Stage, Stage]) -> list[Item]:
    """The item, after the channels-last copies that it needs and `copies` does not hold yet."""
    if not isinstance(item, Definition):
        return [item]
    if not any(stage in layouts.channels and not stage.buffer for stage, _ in _accesses(item)):
        return [item]
    count, before, needed = typical(count_of((*item.variables, *item.reduced))), [], set()
    for source, sites in Counter(x.source for x in item.reads()).items():
        axis = layouts.channels.get(source)
        is_strided = axis is not None and source.buffer and source.strides[axis] != 1
        if is_strided and count * sites >= FEWEST_READS * typical(source.size):
            needed.add(source)
            if source not in copies:
                name = f"{source.name}.channels_last"
                copy = copies[source] = Stage(source.shape, source.dtype, name, source.depth)
                order = layouts.axis_order(source, range(len(source.shape)))
                copy.lay_out(Buffer(name, copy.dtype, copy.size), order)
                value = source[copy.axes]
                before.append(
                    Definition(copy, variables_of(copy.axes), copy.axes, value, item.origin)
                )

    def from_copy(source: Stage, at: Sequence[Index]) -> Expr:
        return read(copies[source] if source in needed else source, at)

    if needed:
        item.value = Rewriter({}, from_copy)(item.value)
        item.stage.element = item.stage.element and item.value
    return [*before, item]
