"""Saving and loading programs and their state.

The modules that know the formats import protobuf and safetensors, which is slow, so they are
imported on first use.
"""

from __future__ import annotations

import codecs
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from ..context import Role
from ..errors import ArgumentError, FeedError, FileError
from ..hints.calls import checked
from ..program import Program, require_program
from ..runtime.allocation import require_memory
from ..runtime.job import current_job
from ..runtime.scope import Scope
from ..types import limits
from ..types.dtypes import Array
from ..types.shapes import TensorType
from ..variable import Parameter, State
from .atomic import replacing

if TYPE_CHECKING:
    from .archive import Archive
    from .stored import StoredArray

PathLike: TypeAlias = str | os.PathLike[str]
Held: TypeAlias = "StoredArray | Array"

GRAPH_SUFFIXES = (".pb", ".pbtxt")
_FORMATS = "use .opg for the graph and its state, or .pb or .pbtxt for the graph alone"
_PICKLES = (".pkl", ".pdparams")
# For PyTorch's files, the line that makes a program of one.
_FROM_TORCH = {
    ".pt2": "og.from_torch(torch.export.load({!r}))",
    **dict.fromkeys(
        (".pt", ".pth"), "og.from_torch(torch.load({!r}, weights_only=False), (example,))"
    ),
}


class Unmatched(NamedTuple):
    """The names that `load_state` found only in the program, and only in the file."""

    missing: list[str]
    extra: list[str]


def write_program(
    program: Program, path: Path, scope: Scope, read: Callable[[State], Array] | None = None
) -> None:
    """With `read`, the states are asked for one at a time, and none is kept."""
    from .archive import stream_archive, write_archive
    from .serialize import to_bytes, to_text, within_limit

    suffix = path.suffix.lower()
    others = scope.held_for_clones(program) if _trains(program) else []
    if suffix == ".opg" and read:
        facts = scope.step, optimizer_state(program)
        stream_archive(path, to_bytes(program), program.states(), *facts, others, read)
    elif suffix == ".opg":
        require_memory(scope.bytes_to_initialize(program.states()), "the program's state")
        state = {x.name: scope.storage(x) for x in program.states()}
        of_clones = {x.name: scope.storage(x) for x in others}
        graph = to_bytes(program)
        write_archive(path, graph, state, scope.step, optimizer_state(program), of_clones)
    elif suffix in GRAPH_SUFFIXES:
        content = to_bytes(program) if suffix == ".pb" else within_limit(to_text(program).encode())
        with replacing(path) as temporary:
            temporary.write_bytes(content)
    elif is_onnx(path):
        raise FileError(f"cannot write {path}: og.to_onnx(program, path, fetch_list) writes ONNX")
    else:
        raise FileError(f"cannot write {path}: its suffix names no format; {_FORMATS}")


@checked
def load(path: PathLike) -> Program:
    """The checked program in a file. From `.pb` or `.pbtxt`, its state starts afresh."""
    from .serialize import from_bytes, from_text

    path = as_path(path)
    if is_onnx(path):
        raise FileError(f"cannot load {path}: og.from_onnx reads ONNX models")
    if holds_state(path):
        return _load_archive(path)
    content = _read_graph(path)
    if path.suffix.lower() == ".pb":
        return from_bytes(Program, content, str(path))
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError:
        raise FileError(f"cannot load {path}: it is no UTF-8 text") from None
    return from_text(Program, text.replace("\r\n", "\n").replace("\r", "\n"), str(path))


@checked
def load_state(
    program: Program, path: PathLike, strict: bool = True, scope: Scope | None = None
) -> Unmatched:
    """Set a built program's state, by name, from a `.opg` or any other safetensors file.

    It sets all that matches or, after an error, nothing. With `strict`, a name on one side only is
    an error, except an optimizer's state where the program trains nothing, or the file is not
    opgraph's. A `.opg` file or an exported model's that holds all of the program's state sets the
    step too. A tied weight may be there under any of its names.
    """
    from .archive import open_archive

    require_program(program, "load_state")
    if isinstance(path, Mapping):
        raise ArgumentError("load_state reads a file; set arrays with program.scope.update(arrays)")
    scope, path = scope_of(program, scope), as_path(path)
    refuse_pickle(path, "load state from")
    if path.suffix.lower() in GRAPH_SUFFIXES:
        raise FileError(f"cannot load state from {path}: it holds a graph alone; save to .opg")
    states = {x.name: x for x in program.states()}
    with open_archive(path) as archive:
        targets = {alias: x for x in states.values() for alias in x.aliases} | states
        unmatched = _unmatched(program, archive, targets)
        if strict and any(unmatched):
            raise FileError(
                f"{path} does not fit the program{_listed(unmatched)}\n"
                "  pass strict=False to load the names that match"
            )
        keys = {name: name for name in archive.names if name in targets}
        for clone in program.family if _trains(program) else ():
            for x in (x for x in clone.states() if x.name in archive.of_clones):
                targets[x.name], keys[x.name] = x, archive.of_clones[x.name]
        is_lazy = _may_be_divided(program)  # No rank may be able to hold it.
        stored = archive.stored(archive.float_types(keys.values())) if is_lazy else {}
        values = {name: stored.get(key) or archive.read(key) for name, key in keys.items()}
    try:
        for state in targets.values():
            scope.declare(state)
        scope.update_from_file(_by_own_names(values, targets))
    except FeedError as error:
        raise FileError(f"{path} does not fit the program: {error.message}") from None
    if archive.step is not None and not unmatched.missing:
        scope.step = archive.step
    return unmatched


def _may_be_divided(program: Program) -> bool:
    """Whether this is a job whose ranks divide the program's weights, or have the marks for it."""
    ops = program.global_block().ops
    is_marked = any(x.shards for x in program.states()) or any(op.pipeline_stage for op in ops)
    return current_job().size > 1 and (is_marked or any(x.divides_state for x in program.family))


def _by_own_names(values: Mapping[str, Held], targets: Mapping[str, State]) -> dict[str, Held]:
    """`values` by the own names of their `targets`. The names of a tied weight must agree."""
    first: dict[str, str] = {}
    for name, value in values.items():
        other = first.setdefault(targets[name].name, name)
        arrays = (x(name) if callable(x) else x for x in (values[other], value))
        if other != name and not np.array_equal(*arrays, equal_nan=True):
            raise FeedError(
                f"{other} and {name} are one tied weight here, but differ in the file; "
                "do not tie them"
            )
    return {own: values[name] for own, name in first.items()}


def refuse_pickle(given: object, action: str) -> None:
    """Refuse the path of a file whose loader may run code from it, and say how to convert it."""
    path = Path(given if isinstance(given, (str, os.PathLike)) else "")
    refusal, suffix = f"cannot {action} {path}: opgraph reads no pickles", path.suffix.lower()
    if suffix in _PICKLES:
        raise FileError(
            f"{refusal}. Export the model to ONNX for og.from_onnx, or save its weights as "
            ".safetensors for og.load_state"
        )
    if suffix in _FROM_TORCH:
        raise FileError(
            f"{refusal}, and PyTorch's loader may unpickle this file, which can run code. If you "
            "trust it, convert it in Python:\n"
            f"  program = {_FROM_TORCH[suffix].format(str(path))}\n"
            f"  og.save(program, {str(path.with_suffix('.opg'))!r})\n"
            "If it holds weights alone, load them into their model and convert that, or save them "
            "as .safetensors for og.load_state"
        )


def is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def holds_state(path: Path) -> bool:
    """Whether a model's file has weights. An archive of another name, say a backup, is found."""
    refuse_pickle(path, "load")
    suffix = path.suffix.lower()
    if suffix in GRAPH_SUFFIXES:
        return False
    # An archive begins with the length of its header, and then that header's JSON.
    if suffix in (".opg", ".onnx") or _read(path, 10)[8:] == b'{"':
        return True
    if suffix == ".py":
        raise FileError(f'cannot load {path}: run it, and let it call og.save(program, "m.opg")')
    raise FileError(f"cannot load {path}: its suffix names no format; {_FORMATS}")


def _load_archive(path: Path) -> Program:
    from .archive import open_archive
    from .serialize import from_bytes

    with open_archive(path) as archive:
        program = from_bytes(Program, archive.graph(), str(path))
        assert archive.manifest
        names, held = {x.name for x in program.states()}, set(archive.names)
        if names != held:
            unmatched = Unmatched(sorted(names - held), sorted(held - names))
            raise FileError(
                f"cannot load {path}: its state does not fit its graph{_listed(unmatched)}"
            )
        if current_job().size == 1:  # Else the ranks may be about to divide it.
            require_memory(program.scope.bytes_to_initialize(program.states()), f"loading {path}")
        stored = archive.stored({x.name: x.type for x in program.states()})
        for state in program.states():  # one at a time, so that no second copy of all is held
            if state.name in stored:
                program.scope.leave_in_file(state, stored[state.name])
            else:
                program.scope[state.name] = _read_state(archive, state.name, state)
            if state.initializer is None:
                checksum = archive.manifest.checksums[state.name]
                state.initializer = _SavedValue(path.absolute(), state.name, checksum)
        program.scope.step = archive.manifest.step
    return program


def _read_state(archive: Archive, name: str, state: State) -> Array:
    array = archive.read(name)
    if (found := TensorType(array.shape, array.dtype)) != state.type:
        raise FileError(f"cannot load {archive.path}: it is damaged: it holds {found} for {state}")
    return array


@dataclass(frozen=True)
class _SavedValue:
    """Stands in for an array that was an initializer: a new scope reads it from the file again."""

    path: Path
    name: str
    checksum: int

    def __call__(self, state: State) -> Array:
        from .archive import open_archive

        if self.path.is_file():
            with open_archive(self.path) as archive:
                if archive.manifest and archive.manifest.checksums.get(self.name) == self.checksum:
                    return _read_state(archive, self.name, state)
        raise FileError(
            f"{state} has no value in this scope: it starts from an array in {self.path}, which "
            f"has changed since it was loaded; load it again, or set scope[{state.name!r}]"
        )


def optimizer_state(program: Program) -> set[str]:
    """The names of the state that no prediction depends on."""
    ops = program.global_block().ops
    read = {x for op in ops if op.role is Role.FORWARD for x in op.inputs}
    unread = (x for x in program.states() if not isinstance(x, Parameter) and x not in read)
    return {x.name for x in unread if not x.update_in_test}


def _trains(program: Program) -> bool:
    return any(isinstance(x, Parameter) for x in program.global_block().writes)


def _unmatched(program: Program, archive: Archive, targets: Mapping[str, State]) -> Unmatched:
    """An optimizer's state is compared only where both sides can have an optimizer."""
    names = {x.name for x in program.states()}
    held = {targets[name].name if name in targets else name for name in archive.names}
    missing, extra = names - held, held - names
    if archive.manifest is None:
        missing -= optimizer_state(program) | {
            x.name for x in program.states() if x.persistent is False
        }
    else:  # A default that can be fed was no state when release 0.1.0 saved an imported model.
        missing -= {x.name for x in program.states() if x.feedable and not isinstance(x, Parameter)}
        extra -= set(() if _trains(program) else archive.manifest.optimizer_state)
    return Unmatched(sorted(missing), sorted(extra))


def _listed(unmatched: Unmatched) -> str:
    sides = {"missing from the file": unmatched.missing, "extra in the file": unmatched.extra}
    return "".join(f"\n  {label}: {', '.join(names)}" for label, names in sides.items() if names)


def scope_of(program: Program, scope: Scope | None) -> Scope:
    if scope is not None and not isinstance(scope, Scope):
        raise ArgumentError(f"the scope must be a Scope, not {type(scope).__name__}")
    return program.scope if scope is None else scope


def as_path(path: PathLike, what: str = "a file") -> Path:
    if not isinstance(path, (str, os.PathLike)) or "\0" in str(path):
        raise ArgumentError(f"expected the path of {what}, not {path!r:.80}")
    return Path(path)


def _read_graph(path: Path) -> bytes:
    size = path.stat().st_size if os.path.isfile(path) else None
    if size is None:  # A pipe has no size, and may have no end.
        size = len(content := _read(path, limits.MOST_GRAPH_BYTES + 1))
    else:
        content = _read(path, size) if size <= limits.MOST_GRAPH_BYTES else b""
    if size > limits.MOST_GRAPH_BYTES:
        raise FileError(
            f"cannot load {path}: it has {size:,} bytes, and the limit for a graph is "
            f"{limits.MOST_GRAPH_BYTES:,}"
        )
    return content


def _read(path: Path, count: int) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(count)
    except OSError as error:
        raise FileError(f"cannot load {path}: {error.strerror or error}") from None
