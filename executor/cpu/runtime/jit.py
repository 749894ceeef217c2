"""Turns LLVM IR into code in this process. Equal texts share one copy, in memory and on disk."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

import llvmlite
import llvmlite.binding as llvm
from llvmlite.binding import ffi

from ....compiler.target import Target
from ....framework.errors import DeviceError
from ...cache import disk_cache

_PIPELINE = "sroa, simplifycfg; O2"  # part of the cache's key: change it with `object_code`
# Only JITLink can load small code safely. docs/architecture.md says why.
_CODE_MODEL, _USE_JIT_LINK = ("pic", "small"), True
_LIBRARIES_PER_ENGINE = 64  # An engine keeps 8 KiB for each library that it ever had.
_library_numbers = itertools.count()
_jobs: dict[str, futures.Future[bytes]] = {}  # of the one plan that is being compiled
_loaded: weakref.WeakValueDictionary[str, Library] = weakref.WeakValueDictionary()
llvm.initialize_native_target()
llvm.initialize_native_asmprinter()


@dataclass(frozen=True)
class Library:
    """Loaded code. It is unloaded when the last reference to it goes."""

    _tracker: llvm.ResourceTracker

    def address(self, name: str) -> int:
        return self._tracker[name]


@functools.cache
def target_machine(target: Target) -> llvm.TargetMachine:
    family = llvm.Target.from_triple(target.triple)
    return family.create_target_machine(target.processor, target.features, 2, *_CODE_MODEL)


@functools.lru_cache(maxsize=1)
def _engine(generation: int) -> llvm.LLJIT:
    return llvm.create_lljit_compiler(use_jit_link=_USE_JIT_LINK)


@functools.cache  # llvmlite never frees one.
def _passes() -> llvm.ModulePassManager:
    passes = llvm.create_new_module_pass_manager()
    passes.add_simplify_cfg_pass()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    return passes


def optimized(text: str, machine: llvm.TargetMachine, context: llvm.ContextRef) -> llvm.ModuleRef:
    """The generators vectorise, unroll and hoist by themselves, so two cheap passes are enough."""
    module = llvm.parse_assembly(text, context)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    _passes().run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


def object_code(text: str, target: Target) -> bytes:
    machine = target_machine(target)
    with llvm.create_context() as context, optimized(text, machine, context) as module:
        return machine.emit_object(module)


def assembly(text: str, target: Target) -> str:
    machine = target_machine(target)
    with llvm.create_context() as context, optimized(text, machine, context) as module:
        return machine.emit_assembly(module)


def cache_key(text: str, target: Target) -> str:
    tools = (llvmlite.__version__, llvm.llvm_version_info, _PIPELINE, _CODE_MODEL, _USE_JIT_LINK)
    return hashlib.sha256(repr((text, target, tools)).encode()).hexdigest()


@contextmanager
def compiling_ahead(target: Target, threads: int) -> Iterator[Callable[[str], None]]:
    """Gives a function that starts on a text in another thread. `load` then waits for its code.

    There is a thread more than `threads`, since each often waits for the GIL. With 0 there is none.
    """
    seen: set[str] = set()
    machines, cache = threading.local(), disk_cache()

    def emit(module: llvm.ModuleRef, context: llvm.ContextRef) -> bytes:
        if not hasattr(machines, "own"):
            machines.own = target_machine.__wrapped__(target)
        with context, module:
            return _emit_unlocked(machines.own, module)

    def start(text: str) -> None:
        if pool is None or text in seen:
            return
        seen.add(text)
        if (key := cache_key(text, target)) not in _loaded and not cache.get(key):
            module = optimized(text, target_machine(target), context := llvm.create_context())
            with suppress(RuntimeError):
                _jobs[key] = pool.submit(emit, module, context)

    with ExitStack() as stack:
        stack.callback(_jobs.clear)
        pool = None
        with suppress(RuntimeError):  # No thread can start, as when the main one has ended.
            pool = stack.enter_context(futures.ThreadPoolExecutor(threads + 1)) if threads else None
        yield start


def _emit_unlocked(machine: llvm.TargetMachine, module: llvm.ModuleRef) -> bytes:
    """`emit_object` without llvmlite's lock. LLVM needs none if no context or machine is shared."""
    with ffi.OutputString() as error:
        memory = ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn(machine, module, 1, error)
        if not memory:
            raise RuntimeError(str(error))
    code = ctypes.string_at(
        ffi.lib.LLVMPY_GetBufferStart(memory), ffi.lib.LLVMPY_GetBufferSize(memory)
    )
    ffi.lib.LLVMPY_DisposeMemoryBuffer(memory)
    return code


@functools.lru_cache(maxsize=512)
def load(text: str, target: Target, exports: tuple[str, ...] = ("kernel",)) -> Library:
    cache, key = disk_cache(), cache_key(text, target)
    if (code := cache.get(key)) is None:
        code = job.result() if (job := _jobs.get(key)) else object_code(text, target)
        cache.put(key, code)
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    for name in exports:
        builder.export_symbol(name)
    generation, number = divmod(next(_library_numbers), _LIBRARIES_PER_ENGINE)
    engine = _engine(generation)
    try:
        tracker = builder.link(engine, f"library{number}")
    except RuntimeError as error:
        raise DeviceError(
            f"cannot load a compiled kernel: {error}; the process may have no address space left, "
            "or be forbidden to map code. Executor(compile=False) needs no kernels"
        ) from None
    library = _loaded[key] = Library(tracker)
    # The engine must outlive the code, and the collector would end the two in any order.
    weakref.finalize(library, lambda _: tracker.close(), engine).atexit = False
    return library
