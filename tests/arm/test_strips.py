"""The strips of Arm's microkernels, on the real instructions under qemu-user."""

import dataclasses
import subprocess

import llvmlite.binding as llvm
import numpy as np
import pytest
from instructions import with_unit
from op_table import integers

from opgraph.executor.cpu.codegen.products.strips import Strip
from opgraph.executor.cpu.host import host_target
from opgraph.executor.cpu.runtime import jit

NAMES = {
    "triple": "aarch64-unknown-linux-gnu",
    "processor": "generic",
    "features": "+dotprod,+bf16",
}
TARGET = dataclasses.replace(with_unit(host_target(), "neon"), **NAMES)
ROWS, STEPS, PANELS, WIDTH = 6, 50, 3, 16
DRIVER = """
#include <stdio.h>
void kernel(char **, long *, long, char *, long, long, long, int *, long, _Bool, char *, long);
char a[ROWS][STEPS * 4], b[PANELS * STEPS * WIDTH * 4], *rows[ROWS];
long offsets[STEPS];
int sums[ROWS * PANELS * WIDTH];
int main(void) {
    for (int row = 0; row < ROWS; row++) rows[row] = a[row];
    for (int step = 0; step < STEPS; step++) offsets[step] = step * DEPTH;
    if (!fread(a, sizeof a, 1, stdin) || !fread(b, 1, sizeof b, stdin)) return 1;
    kernel(rows, offsets, STEPS, b, WIDTH, STEPS * WIDTH, PANELS, sums, PANELS * WIDTH, 0, b, 0);
    return !fwrite(sums, sizeof sums, 1, stdout);
}
"""


@pytest.mark.parametrize("kernel", TARGET.microkernels, ids=lambda x: f"{x.instruction}-{x.b}")
def test_a_strip_gives_the_exact_product(tmp_path, kernel):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    (tmp_path / "strip.o").write_bytes(
        jit.object_code(Strip(kernel, ROWS, WIDTH).text(TARGET), TARGET)
    )
    (tmp_path / "main.c").write_text(DRIVER)
    sizes = {"ROWS": ROWS, "STEPS": STEPS, "PANELS": PANELS, "WIDTH": WIDTH, "DEPTH": kernel.depth}
    macros = [f"-D{name}={size}" for name, size in sizes.items()]
    subprocess.run(
        ["aarch64-linux-gnu-gcc", "-static", *macros, "main.c", "strip.o"], cwd=tmp_path, check=True
    )
    a, b = (integers(-128, 128, count, STEPS * kernel.depth) for count in (ROWS, PANELS * WIDTH))
    packed = b.reshape(PANELS, WIDTH, STEPS, -1).swapaxes(1, 2)
    given = a.astype(kernel.a).tobytes() + packed.astype(kernel.b).tobytes()
    command = ["qemu-aarch64", "-cpu", "max", tmp_path / "a.out"]
    found = subprocess.run(command, input=given, capture_output=True, check=True).stdout
    np.testing.assert_array_equal(np.frombuffer(found, kernel.sums).reshape(ROWS, -1), a @ b.T)
