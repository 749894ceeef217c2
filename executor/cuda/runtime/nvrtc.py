"""Compiles CUDA C with NVRTC. That needs no GPU."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from ....framework.errors import DeviceError
from ...cache import disk_cache
from ..codegen.prelude import module_text
from .libraries import import_cupy, load_library

# Contracted multiplications would let one value differ between two kernels that compute it.
OPTIONS = (
    "--std=c++17",
    "--disable-warnings",
    "--device-as-default-execution-space",  # NVRTC 13.0 takes a generic lambda for the host's.
    "--fmad=false",
    "--ftz=false",
    "--prec-div=true",
    "--prec-sqrt=true",
    "--ptxas-options=--verbose",
)
MODULE_KERNELS = 8  # Each module costs as much as a small kernel, and is compiled by one thread.


class Module(NamedTuple):
    cubin: bytes
    names: dict[str, str]  # of its kernels, by their texts


class Resources(NamedTuple):
    registers: int
    spilled_bytes: int


def _compile(text: str, architecture: str, ptx: bool = False) -> tuple[bytes, str]:
    """A cubin or PTX, and the log. CuPy's own functions would flush subnormals to zero."""
    nvrtc = import_cupy().cuda.nvrtc
    load_library("nvrtc")
    program = nvrtc.createProgram(text, "kernels.cu", (), ())
    try:
        nvrtc.compileProgram(program, (f"--gpu-architecture={architecture}", *OPTIONS))
        return (nvrtc.getPTX if ptx else nvrtc.getCUBIN)(program), nvrtc.getProgramLog(program)
    except nvrtc.NVRTCError as error:
        log = nvrtc.getProgramLog(program)
        raise DeviceError(f"NVRTC cannot compile for {architecture}: {error}\n{log}") from error
    finally:
        nvrtc.destroyProgram(program)


def compile_ptx(text: str, architecture: str) -> str:
    return _compile(text, architecture, ptx=True)[0].decode()


def compile_kernels(texts: Sequence[str], architecture: str) -> list[Module]:
    """Several modules, which come from the cache on disk or are compiled side by side."""
    load_library("nvrtc")
    version = import_cupy().cuda.nvrtc.getVersion()

    def module(kernels: Sequence[str]) -> Module:
        text, names = module_text(kernels)
        key = hashlib.sha256(repr((text, architecture, OPTIONS, version)).encode()).hexdigest()
        if (cubin := disk_cache().get(key)) is None:
            disk_cache().put(key, cubin := _compile(text, architecture)[0])
        return Module(cubin, dict(zip(kernels, names, strict=True)))

    starts = range(0, len(texts), MODULE_KERNELS)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(module, (texts[at : at + MODULE_KERNELS] for at in starts)))


def resources(texts: Sequence[str], architecture: str) -> dict[str, Resources]:
    """What a thread of each kernel needs, as the compiler reports it."""
    text, names = module_text(texts)
    report = r"(?s)properties for (kernel_\w+)\n.*?(\d+) bytes spill stores.*?Used (\d+) registers"
    rows = re.findall(report, _compile(text, architecture)[1])
    found = {name: Resources(int(registers), int(spilled)) for name, spilled, registers in rows}
    return {kernel: found[name] for kernel, name in zip(texts, names, strict=True)}
