"""An exported model's C interface: the arguments of its `run`, and its header."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ...executor.plan import Plan
from ...framework import Data, Variable
from ...framework.errors import ArgumentError, ProgramError
from ...framework.types.dims import Dim, symbols_of
from .runtime.tables import Status

_TYPES = {"bool": "uint8_t", "float32": "float", "float64": "double"}
_TYPES |= dict.fromkeys(("float16", "bfloat16"), "uint16_t")
_RESERVED = frozenset(
    """alignas alignof and and_eq asm assert auto bitand bitor bool break case catch char class
    co_await co_return co_yield compl complex concept const const_cast consteval constexpr constinit
    continue decltype default delete do double dynamic_cast else enum errno explicit export extern
    false float for friend goto if inline int linux long model mutable namespace new noexcept not
    not_eq nullptr operator or or_eq private protected public register reinterpret_cast requires
    restrict return short signed sizeof static static_assert static_cast stderr stdin stdout struct
    switch template this thread_local throw true try typedef typeid typename typeof typeof_unqual
    union unix unsigned using virtual void volatile while xor xor_eq""".split()  # noqa: SIM905
)
_MEANINGS = {
    Status.BAD_ARGUMENT: "a pointer is NULL or into the model, or threads is out of range",
    Status.BAD_SIZE: "the model cannot take these sizes",
    Status.BAD_VALUE: "it cannot take these values, such as an index that is out of range",
    Status.BAD_FILE: "a state file is missing, cut short or of another model, or cannot be written",
    Status.NO_MEMORY: "the system has refused memory or a thread",
    Status.BAD_CPU: "this processor lacks instructions that the model needs",
}


@dataclass(frozen=True)
class Argument:
    declaration: str
    meaning: str


@dataclass(frozen=True)
class Interface:
    name: str
    dims: Sequence[str]
    inputs: Sequence[Variable]
    fetches: Sequence[Variable]
    is_step: bool

    @staticmethod
    def of(plan: Plan, stem: str) -> Interface:
        if not re.match("[A-Za-z]", name := re.sub("[^A-Za-z0-9]", "_", stem)):
            raise ArgumentError(
                f"{stem!r} cannot begin the names of C functions; start it with a letter"
            )
        inputs = [x for x in plan.program.inputs() if x in set(plan.inputs)]
        needed = plan.symbols | symbols_of(size for x in inputs for size in x.shape)
        sizes = (size for x in (*inputs, *plan.program.inputs()) for size in x.shape)
        named = (name for size in sizes if isinstance(size, Dim) for name in sorted(size.symbols))
        dims = [name for name in dict.fromkeys(named) if name in needed]
        if missing := needed.difference(dims):
            raise ProgramError(f"no input gives the dim {min(missing)} a size")
        return Interface(name, dims, inputs, plan.fetches, plan.is_step)

    def is_late(self, x: Variable) -> bool:
        """Whether only the run finds out its shape."""
        return not symbols_of(x.shape) <= {*self.dims}

    def arguments(self) -> list[Argument]:
        taken = set[str](_RESERVED)

        def named(wanted: str) -> str:
            name = re.sub("[^A-Za-z0-9]+", "_", wanted).strip("_").lower()  # unlike C's macros
            name = name if name[:1].isalpha() else f"x{name}"
            while name in taken or name.endswith("_t"):
                name += "_"
            taken.add(name)
            return name

        found = [Argument(f"int64_t {named(x)}", f"the size of the dim {x}") for x in self.dims]
        for x in self.inputs:
            optional = ", or NULL for its default" * (default_of(x) is not None)
            found.append(
                Argument(f"const {_type(x)} *{named(x.name)}", f"in: {_told(x)}{optional}")
            )
        for x in self.fetches:
            name = named(x.name)
            if not self.is_late(x):
                found.append(Argument(f"{_type(x)} *{name}", f"out: {_told(x)}"))
                continue
            lent = "It points into the model until the next call starts; copy it to feed it"
            found.append(Argument(f"const {_type(x)} **{name}", f"out: {_told(x)}. {lent}"))
            found.append(
                Argument(f"int64_t *{named(f'{name}_shape')}", f"out: its sizes, int64[{x.ndim}]")
            )
        return found

    def header(self, processors: Iterable[object]) -> str:
        name, upper = self.name, self.name.upper()
        arguments = [Argument(f"{name}_model *model", "a handle"), *self.arguments()]
        ends = [","] * (len(arguments) - 1) + [");"]
        listed = "\n".join(
            f"    {x.declaration}{end} /* {_in_comment(x.meaning)} */"
            for x, end in zip(arguments, ends, strict=True)
        )
        codes = "\n".join(
            f"#define {upper}_{x.name} {x.value} /* {text} */" for x, text in _MEANINGS.items()
        )
        return _HEADER.format(
            name=name,
            upper=upper,
            needs=", or with ".join(map(str, processors)),
            codes=codes,
            does="Takes one step of training" if self.is_step else "Runs the model once",
            arguments=listed,
        )


def default_of(x: Variable) -> bytes | None:
    """An input's default, if that fits every run."""
    if isinstance(x, Data) and x.default is not None and not symbols_of(x.shape):
        return x.default.tobytes()
    return None


def _type(x: Variable) -> str:
    return _TYPES.get(x.dtype.name, f"{x.dtype.name}_t")


def _told(x: Variable) -> str:
    notes = {"uint16_t": ", as bits", "uint8_t": ", each 0 or 1" * (x.dtype.kind == "b")}
    return f"{x}{notes.get(_type(x), '')}"


def _in_comment(text: str) -> str:
    return re.sub(r"(?<=[*/?])(?=[*/?])", " ", ascii(text)[1:-1])


_HEADER = textwrap.dedent(
    """\
    /* The model {name}, exported by opgraph. Link its object file with -lm -lpthread.
     * It runs on a processor with {needs}.
     */
    #ifndef {upper}_MODEL_H
    #define {upper}_MODEL_H

    #include <stdint.h>

    #ifdef __cplusplus
    extern "C" {{
    #endif

    /* A function gives 0 for success, or one of these. The state is then as it was before. */
    {codes}

    /* A handle has its own state and threads. Only one thread at a time may call with it. */
    typedef struct {name}_model {name}_model;

    /* Reads the state from a .safetensors or .opg file. With 0 threads it uses all cores. */
    int {name}_open({name}_model **model, const char *state_path, int threads);

    /* {does}. Arrays are contiguous, in row-major order, and must not overlap. */
    int {name}_run(
    {arguments}

    /* Writes the state as a .safetensors file. A save that fails leaves the old file as it was. */
    int {name}_save({name}_model *model, const char *state_path);

    /* Why the handle's last call failed. Given NULL, why this thread's last open did. */
    const char *{name}_error(const {name}_model *model);

    /* Ends the handle's threads, and frees its memory. It may be NULL. */
    void {name}_close({name}_model *model);

    #ifdef __cplusplus
    }}
    #endif

    #endif
    """
)
