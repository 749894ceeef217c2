"""Loading a subcommand's MODEL with the plugins that it needs, and finding what to fetch of it."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from collections.abc import Iterable
from pathlib import Path

from ..framework import Program, Variable
from ..framework.autodiff.derivatives import gradients
from ..framework.errors import ArgumentError, Error, NotFoundError, suggest
from ..framework.io.files import holds_state, is_onnx, load
from ..framework.program import program_guard
from ..framework.types.dtypes import is_float
from ..interop.onnx.importer import from_onnx
from .terminal import listed, note


def step_of(saved: Program, fetches: Iterable[str], test: bool) -> tuple[Program, list[Variable]]:
    """The program and the fetches that one step means."""
    program = saved.clone(for_test=True) if test else saved
    losses = [objective.loss for objective in program.objectives]
    return program, fetches_in(program, saved, fetches) or losses or program.outputs()


def fetches_in(program: Program, saved: Program, names: Iterable[str]) -> list[Variable]:
    """Variables of `saved`, or of its test clone. A `NAME@GRAD` that it lacks is derived."""
    names, known = list(names), program.global_block().vars
    wanted = [name.removesuffix("@GRAD") for name in dict.fromkeys(names) if name not in known]
    for name in wanted:
        if name not in saved.global_block().vars:
            outputs = [x.name for x in saved.outputs()]
            hint = suggest(name, known) or f"; its outputs are {listed(outputs)}"
            if "," in name:
                hint = f"; write --fetch {name.replace(',', ' ')}"
            raise NotFoundError(f"the program has no variable named {name!r}{hint}")
        if name not in known:
            raise ArgumentError(
                f"{saved.var(name)} exists only in training, not in test mode; "
                "`opgraph run --train` computes it"
            )
    if wanted:
        loss = program.var(loss_of(saved).name)
        with program_guard(program):
            found = gradients(loss, wanted)
        for name, gradient in zip(wanted, found, strict=True):
            if gradient is None:
                raise ArgumentError(f"{loss.name} gives no gradient to {name}")
    return [program.var(name) for name in names]


def loss_of(program: Program, remedy: str = "") -> Variable:
    losses = [objective.loss for objective in program.objectives]
    losses = losses or [x for x in program.outputs() if not x.shape and is_float(x.dtype)]
    if len(set(losses)) != 1:
        found = ", ".join(x.name for x in losses) or "none"
        raise ArgumentError(
            f"this needs a program with one loss, and it has {found}{remedy and '; '}{remedy}"
        )
    return losses[0]


def note_if_untrained(path: Path, program: Program) -> None:
    if program.states() and not holds_state(path):
        note(f"{path} holds a graph only, so it runs with freshly initialised parameters")


def note_what_is_left_behind(program: Program, output: Path) -> None:
    """For a format that holds only the computation."""
    columns = (column for x in program.feeding.encodings for column in x.columns)
    if any(x.is_scaled or x.categories for x in columns):
        note(
            f"{output} lacks the scaling and the categories that the commands apply to data; "
            "`opgraph show --json` lists them"
        )


def require_another_file(model: Path, output: Path, verb: str) -> None:
    if os.path.exists(output) and os.path.samefile(model, output):
        raise ArgumentError(f"{output} is the file to {verb}; write to another")


def load_model(path: Path, plugins: Iterable[str]) -> Program:
    for plugin in plugins:
        try:
            _import_plugin(plugin)
        except Exception as error:
            cause = error if isinstance(error, Error) else f"{type(error).__name__}: {error}"
            raise ArgumentError(f"cannot import the plugin {plugin}: {cause}") from error
    return from_onnx(path) if is_onnx(path) else load(path)


def _import_plugin(plugin: str) -> None:
    """Import by name, looking in the current folder last, or by path."""
    path = Path(plugin).expanduser().resolve() if plugin.endswith(".py") else None
    folder = str(path.parent if path else Path.cwd())
    if folder not in sys.path:
        sys.path.append(folder)
    if path is None:
        importlib.import_module(plugin)
        return
    known = sys.modules.get(path.stem)
    if getattr(known, "__file__", None) == str(path):
        return
    name = f"{path.stem}_plugin" if known else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
