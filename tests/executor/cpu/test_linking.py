"""Loading kernels where the address space is awkward. A failure would end the process."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="lays out Linux's address space")

# A kernel with a constant and a call to libm, which is loaded once so that the linker is set up.
KERNEL = '''
import ctypes, mmap, resource
import numpy as np
import opgraph as og
from opgraph.executor.cpu import host
from opgraph.executor.cpu.runtime import jit

TEXT = """
declare double @sin(double)
define double @kernel(double %x) {
  %y = call double @sin(double %x)
  %z = fmul double %y, 2.5
  ret double %z
}"""

def load_and_call():
    library = jit.load.__wrapped__(TEXT, host.host_target())
    return ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(library.address("kernel"))(np.pi / 2)

load_and_call()
'''

# Linux gives out the highest hole that fits. This leaves one page above the arrays, and no more.
BESIDE_LARGE_ARRAYS = """
def address(pages):
    return np.frombuffer(pages, "uint8").ctypes.data

hole = mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE)
untouched, fillers = [np.empty(5 << 29, "uint8") for _ in range(2)], []
for size in (mmap.PAGESIZE << shift for shift in range(18, -1, -1)):
    while address(pages := mmap.mmap(-1, size, mmap.MAP_PRIVATE)) > untouched[-1].ctypes.data:
        fillers.append(pages)
hole.close()
print(load_and_call())
"""

WITHOUT_ADDRESS_SPACE = """
spare = [bytearray(50_000) for _ in range(200)]  # room in the heap, for LLVM's own needs
del spare[:-1]
resource.setrlimit(resource.RLIMIT_AS, (0, resource.RLIM_INFINITY))
try:
    load_and_call()
except og.DeviceError as error:
    print(error)
"""


def printed_by(script):
    command = [sys.executable, "-P", "-c", KERNEL + script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_kernel_loads_beside_arrays_of_over_2_gib():
    assert printed_by(BESIDE_LARGE_ARRAYS) == "2.5\n"


def test_a_kernel_that_cannot_be_mapped_is_an_error():
    assert "cannot load a compiled kernel" in printed_by(WITHOUT_ADDRESS_SPACE)
