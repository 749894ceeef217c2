"""Memory on which a kernel's stray access shows: poisoned, and between pages that fault."""

import ctypes
import math
import mmap
from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np

from opgraph.executor.cpu import plan
from opgraph.executor.cpu.runtime import workspace
from opgraph.framework.runtime.allocation import ALIGNMENT

_FENCE = 16 * mmap.PAGESIZE
_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def fenced(shape, dtype, alignment=ALIGNMENT, at_end=True):
    """An array with all bits set, which is NaN or -1, that lies against one of its fences."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    room = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    raw = np.frombuffer(mmap.mmap(-1, room + 2 * _FENCE, mmap.MAP_PRIVATE), np.uint8)
    raw[_FENCE : _FENCE + room] = 0xFF
    for start in (0, _FENCE + room):
        assert _protect(raw.ctypes.data + start, _FENCE, 0) == 0
    return np.ndarray(shape, dtype, raw, _FENCE + (room - size) // alignment * alignment * at_end)


def fenced_copy(array, at_end=True):
    copy = fenced(array.shape, array.dtype, array.itemsize, at_end)
    copy[...] = array
    return copy


@contextmanager
def strict_memory():
    """Plans made meanwhile get fenced arenas, scratch and outputs, and read all feeds in place."""
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(workspace, "allocate", fenced))
        stack.enter_context(mock.patch.object(plan.RESULTS, "empty", fenced))
        stack.enter_context(mock.patch.object(plan, "LARGEST_COPIED", -1))
        yield
