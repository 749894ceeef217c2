"""Which buffers a finished step writes, and the same step on other buffers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from .expr import Rewriter, read
from .loops import (
    Buffer,
    ClaimedKernel,
    Contraction,
    Control,
    HostCall,
    RowKernel,
    Sort,
    Step,
    Store,
    Sweep,
)


def written_by(step: Step) -> Iterable[Buffer]:
    match step:
        case RowKernel():
            return (x.buffer for sweep in (*step.prologue, *step.sweeps) for x in sweep.stores)
        case Contraction():
            return (x.buffer for x in step.epilogue)
        case Sort():
            return [step.order]
        case ClaimedKernel():
            return (x.source for x in step.results.values())
        case HostCall():
            return (x for x, _ in step.outputs)
    return (x for inner in (*step.first, *step.second) for x in written_by(inner))


def on_buffers(step: Step, others: Mapping[Buffer, Buffer]) -> Step:
    """`step`, with some buffers in place of its own."""
    if not others:
        return step

    def own(x: Any) -> Any:
        return others.get(x, x)

    rewrite: Any = Rewriter({}, lambda x, at: read(own(x), at))

    def stores(given: Iterable[Store]) -> tuple[Store, ...]:
        return tuple(replace(x.rewritten(rewrite), buffer=own(x.buffer)) for x in given)

    def sweeps(given: Iterable[Sweep]) -> tuple[Sweep, ...]:
        return tuple(replace(x, stores=stores(x.stores)) for x in given)

    match step:
        case RowKernel():
            return replace(step, prologue=sweeps(step.prologue), sweeps=sweeps(step.sweeps))
        case Contraction():
            a, start, epilogue = rewrite(step.a), rewrite.index(step.b_start), stores(step.epilogue)
            b, scales = own(step.b), own(step.scales)
            return replace(step, a=a, b=b, b_start=start, scales=scales, epilogue=epilogue)
        case Sort():
            return replace(step, keys=own(step.keys), order=own(step.order))
        case ClaimedKernel():
            operands, results = (
                {name: rewrite(x) for name, x in side.items()}
                for side in (step.operands, step.results)
            )
            return replace(step, operands=operands, results=results)
        case HostCall():
            inputs, outputs = (
                tuple((own(x), shape) for x, shape in side) for side in (step.inputs, step.outputs)
            )
            return replace(step, inputs=inputs, outputs=outputs, key=own(step.key))
        case Control():
            first, second = (
                tuple(on_buffers(x, others) for x in part) for part in (step.first, step.second)
            )
            return replace(step, condition=own(step.condition), first=first, second=second)
