"""Joins the runtime, the kernels and their tables into one object file with five symbols."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm

from ...compiler.target import Target
from ...executor.cpu.codegen.llvm import Function, Value, module_text
from ...executor.cpu.codegen.tables.image import Image, Symbol
from ...executor.cpu.codegen.tables.translation import symbol_of, translated
from ...executor.cpu.runtime import jit
from ...executor.cpu.runtime.driver import driver_functions
from .interface import Interface
from .machines import X86
from .runtime.handles import close_model, error_of, open_model, save_model
from .runtime.runs import run_model
from .runtime.system import built_functions
from .runtime.tables import Export


class Linker:
    def __init__(self, baseline: Target) -> None:
        """All but the kernels are compiled for the `baseline`, which every processor runs."""
        self._baseline = baseline
        self._kernels: dict[tuple[str, Target], Symbol] = {}

    def kernel(self, target: Target, text: str) -> Symbol:
        return self._kernels.setdefault((text, target), Symbol(f"kernel.{len(self._kernels)}"))

    def object_file(self, export: Export, interface: Interface) -> bytes:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        llvm.initialize_native_asmparser()
        constants, root = Image(export).as_constants("tables")
        entries = _entries(interface, Value("i64", 1, root))
        runtime = translated(open_model, run_model, save_model, error_of, close_model)
        built = [*driver_functions(self._baseline), *built_functions(self._baseline.triple == X86)]
        text = "\n".join(
            [module_text(*entries, *runtime, *built), *constants, *self._kernel_lines()]
        )
        machine = jit.target_machine(self._baseline)
        with (
            llvm.create_context() as context,
            jit.optimized(_declaring_once(text), machine, context) as module,
        ):
            for function in module.functions:
                if not function.is_declaration and all(function.name != x.name for x in entries):
                    function.linkage = "internal"
            return machine.emit_object(module)

    def _kernel_lines(self) -> list[str]:
        """Each kernel has been written as a module of its own, with the attributes number 0."""
        groups, lines = dict[Target, int](), list[str]()
        for (text, target), symbol in self._kernels.items():
            code, _, attributes = text.partition("attributes #0 = {")
            if target not in groups:
                number = groups[target] = 1 + len(groups)
                own = f'"target-cpu"="{target.processor}" "target-features"="{target.features}"'
                lines.append(f"attributes #{number} = {{ {own}{attributes}")
            lines.append(
                code.replace("@kernel(", f"@{symbol.name}(", 1).replace(
                    "#0 {", f"#{groups[target]} {{", 1
                )
            )
        return lines


def _declaring_once(text: str) -> str:
    seen: set[str] = set()

    def first(match: re.Match[str]) -> str:
        is_new = match[1] not in seen
        seen.add(match[1])
        return match[0] if is_new else ""

    return re.sub(r"^declare .*?@([^(]+)\(.*$", first, text, flags=re.MULTILINE)


def _entries(interface: Interface, export: Value) -> list[Function]:
    """The functions of the header. A pointer is passed just as a word is."""

    def entry(name: str, parameters: list[str], result: str) -> Function:
        return Function(f"{interface.name}_{name}", parameters, result)

    def finish(f: Function, callee: Callable[..., Any], *arguments: Value) -> Function:
        found = f.call(symbol_of(callee), "i64", *arguments)
        if f.result != "void":
            f.give(found if f.result == "i64" else f.convert("trunc", found, f.result))
        return f

    opening = entry("open", ["i64", "i64", "i32"], "i32")
    *pointers, threads = opening.parameters
    finish(opening, open_model, export, *pointers, opening.convert("sext", threads, "i64"))
    running = entry("run", ["i64"] * (1 + len(interface.arguments())), "i32")
    model, *words = running.parameters
    listed = running.local(f"[{len(words)} x i64]")
    for at, word in enumerate(words):
        running.store(word, running.offset(listed, "i64", at))
    finish(running, run_model, model, running.convert("ptrtoint", listed, "i64"))
    plain = (
        (entry("save", ["i64"] * 2, "i32"), save_model),
        (entry("error", ["i64"], "i64"), error_of),
        (entry("close", ["i64"], "void"), close_model),
    )
    return [opening, running, *(finish(f, callee, *f.parameters) for f, callee in plain)]
