"""Makes `CUDAPlace(0)` mean the emulator, unless a real GPU is asked for."""

import functools
import os
from contextlib import nullcontext
from unittest import mock

import pytest

import opgraph as og
from opgraph.executor.compiled import CompiledPlan
from opgraph.executor.cuda import target
from opgraph.executor.cuda.codegen.assembler import Assembly
from opgraph.executor.cuda.runtime import driver
from opgraph.executor.cuda.runtime.nvrtc import resources
from opgraph.ops.linalg import functions, lapack, solving

from .emulator import Emulator, like_cupyx

REAL = bool(os.environ.get("OPGRAPH_TEST_GPU"))
emulated_only = pytest.mark.skipif(REAL, reason="it looks inside the emulator")
if not REAL:
    lapack.load_cupyx = solving.load_cupyx = functions.load_cupyx = functools.cache(like_cupyx)


def drivers():
    """The GPU, or an emulator for each order of threads."""
    return [driver.open_driver(0)] if REAL else [Emulator(), Emulator(descending=True)]


def using(chosen):
    return nullcontext() if REAL else mock.patch.object(driver, "open_driver", lambda _: chosen)


def executor_on(chosen, **options):
    with using(chosen):
        return og.Executor(og.CUDAPlace(0), **options)


def kernel_texts(program, fetches, wide=False):
    """The row kernels of a plan, without running it."""
    plan = CompiledPlan(program, [program.var(x) for x in fetches], target.cuda_target())
    return [source.text(wide) for source in Assembly(plan.loops, plan.target).sources.values()]


_accepted = set()


def nvrtc_accepts(texts):
    """NVIDIA's compiler makes code of them for an H100. Many recur, so each is compiled once."""
    new = [text for text in dict.fromkeys(texts) if text not in _accepted]
    found = resources(new, "sm_90")
    _accepted.update(new)
    return all(x.registers for x in found.values())
