"""Prints the loop IR for people, and names the user's ops that a kernel came from."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from ...framework.io.text import printable
from ...framework.types.dims import Size, substitute
from .expr import Apply, Checked, Expr, Guard, Number, Position, Read, Reduction, walk
from .index import Atom, Index, Loaded, Quotient, Var
from .loops import (
    CHUNK,
    Buffer,
    ClaimedKernel,
    Contraction,
    Control,
    HostCall,
    Kernel,
    LoopProgram,
    Origins,
    RowKernel,
    Step,
    Sweep,
)


def format_origins(origins: Origins) -> str:
    """The user's ops that went into a kernel, with their lines."""
    lines: dict[str, dict[str, None]] = {}
    for op in origins:
        lines.setdefault(str(op.location or "?"), {})[(op.part_of or op).type] = None
    return printable("; ".join(f"{', '.join(types)} at {line}" for line, types in lines.items()))


def kind_of(step: Kernel | HostCall, sizes: Mapping[str, int]) -> str:
    """A few words for a step, with a product's sizes in numbers as far as `sizes` tell them."""

    def times(extents: Iterable[Size]) -> str:
        known = (substitute(size, sizes) for size in extents)
        return "x".join(str(n) if isinstance(n, int) else f"({n})" for n in known)

    if isinstance(step, Contraction):
        loops = [step.batch] * (step.batch.extent != 1) + [step.row, step.column]
        return f"product {times([*(var.extent for var in loops), step.length])}"
    if isinstance(step, ClaimedKernel):
        return f"{step.template.name} {times(step.template.extents)}"
    if isinstance(step, HostCall):
        return "collective" if step.op.communicates else "reference kernel"
    return "rows" if isinstance(step, RowKernel) else "sort"


def format_program(program: LoopProgram) -> str:
    lines = _lines(program.steps)
    if program.setup:
        lines = ["once, until the state changes:", *_indented(_lines(program.setup.steps)), *lines]
    if program.undo:
        lines = [*lines, "if the run fails:", *_indented(_lines(program.undo))]
    return "\n".join(lines)


def _lines(steps: Sequence[Step]) -> Iterator[str]:
    return (line for step in steps for line in _Printer().step(step))


def _indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"  {line}" for line in lines)


class _Printer:
    def __init__(self) -> None:
        self._names: dict[object, str] = {CHUNK: "chunk"}
        self._counts: Counter[str] = Counter()

    def _name(self, thing: object, prefix: str) -> str:
        if thing not in self._names:
            self._names[thing] = f"{prefix}{self._counts[prefix]}"
            self._counts[prefix] += 1
        return self._names[thing]

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Var):
            return self._name(atom, "i")
        if isinstance(atom, Loaded):
            return self.expr(atom.value)
        sign = "//" if isinstance(atom, Quotient) else "%"
        return f"(({self.index(atom.dividend)}) {sign} {atom.divisor})"

    def index(self, index: Index) -> str:
        terms = [
            self._atom(atom)
            + ("" if scale == 1 else f"*({scale})" if " " in str(scale) else f"*{scale}")
            for atom, scale in index.terms.items()
        ]
        return " + ".join([*terms, *[str(index.offset)] * (index.offset != 0 or not terms)])

    def _element(self, buffer: Buffer, index: Index) -> str:
        marker = "" if buffer.kind.value == "temporary" else f"{buffer.kind.value} "
        return f"{marker}{buffer.name}[{self.index(index)}]"

    def expr(self, x: Expr) -> str:
        if x in self._names:
            return self._names[x]
        match x:
            case Number():
                return f"{x.value:.6g}" if isinstance(x.value, float) else str(x.value)
            case Position():
                return f"({self.index(x.index)})"
            case Read():
                return self._element(x.source, x.at[0])
            case Apply():
                name = str(x.dtype) if x.function == "cast" else x.function
                return f"{name}({', '.join(map(self.expr, x.operands))})"
            case Guard():
                tests = " and ".join(f"{self.index(condition)} >= 0" for condition in x.conditions)
                return f"({self.expr(x.value)} if {tests} else {self.expr(x.otherwise)})"
            case Reduction():
                ends = f" while {self.expr(x.proceeds)}" if x.proceeds else ""
                return f"{x.combiner}({self.expr(x.value)} for {self._loop(x.var)}{ends})"
        assert isinstance(x, Checked)
        return f"checked({self.expr(x.value)}, {self.expr(x.valid)})"

    def _loop(self, var: Var) -> str:
        return f"{self._name(var, 'i')} < {var.extent}"

    def sweep(self, sweep: Sweep) -> Iterator[str]:
        lines = []
        nodes = list(walk(root for store in sweep.stores for root in store.roots))
        uses = Counter([*(c for x in nodes for c in x.children), *(s.value for s in sweep.stores)])
        header = [f"for {', '.join(map(self._loop, sweep.variables))}:"] if sweep.variables else []

        def define_shared(x: Expr) -> None:
            if x not in self._names and isinstance(x, (Apply, Guard, Reduction, Checked)):
                for child in x.children:
                    define_shared(child)
                if uses[x] > 1:
                    text = self.expr(x)
                    lines.append(f"{self._name(x, 't')} = {text}")

        for store in sweep.stores:
            define_shared(store.value)
            sign = f"{store.combiner}=" if store.combiner else "="
            target = self._element(store.buffer, store.index)
            when = f"if {self.expr(store.when)}: " if store.when else ""
            lines.append(f"{when}{target} {sign} {self.expr(store.value)}")
        yield from [*header, *_indented(lines)] if header else lines

    def step(self, step: Step) -> Iterator[str]:
        if isinstance(step, Control):
            first, second = _indented(_lines(step.first)), _indented(_lines(step.second))
            if step.repeats:
                yield from ["loop:", *first, f"  stop unless {step.condition.name}", *second]
            else:
                yield from [f"if {step.condition.name}:", *first, "else:", *second]
        elif isinstance(step, HostCall):
            kind = "start" if step.overlaps else "collective" if step.op.communicates else None
            yield f"{kind or 'reference kernel'}  # {format_origins(step.origins)}"
        elif isinstance(step, RowKernel):
            self._names[step.row] = "row"
            yield f"rows {step.row.extent}:  # {format_origins(step.origins)}"
            for sweep in (*step.prologue, *step.sweeps):
                yield from _indented(self.sweep(sweep))
        elif isinstance(step, Contraction):
            names = ("part", "batch", "row", "column", "inner")
            loops = {getattr(step, name): name for name in names}
            self._names.update(loops)
            extents = ", ".join(self._loop(var) for var in loops if var.extent != 1)
            yield f"contraction {extents}:  # {format_origins(step.origins)}"
            how = step.microkernel.instruction and f" by {step.microkernel.instruction}"
            yield f"  total = sum({self.expr(step.a)} * {step.b.name}){how}"
            yield from _indented(self.sweep(Sweep((), step.epilogue)))
        elif isinstance(step, ClaimedKernel):
            yield f"{kind_of(step, {})}:  # {format_origins(step.origins)}"
            for name, x in {**step.operands, **step.results}.items():
                yield f"  {name}: {self.expr(x)}"
        else:
            yield f"sort {step.rows} rows of {step.length}  # {format_origins(step.origins)}"
