"""Microkernels on the real instructions: Arm's under QEMU, and AVX-512's under Bochs.

On Debian: apt-get install qemu-user gcc-aarch64-linux-gnu bochs bochs-term
"""

import dataclasses
import os
import re
import subprocess
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np
import pytest
from op_table import integers

from opgraph.executor.cpu.codegen.products.instructions import microkernels_for
from opgraph.executor.cpu.codegen.products.strips import Strip
from opgraph.executor.cpu.host import host_target
from opgraph.executor.cpu.runtime import jit

HERE = Path(__file__).parent
ROWS, PANELS, WIDTH, LENGTH = 6, 3, 32, 160
MACHINE = """cpu: model=tigerlake, reset_on_triple_fault=0
ata0-master: type=disk, path=disk, cylinders=1, heads=16, spt=63
boot: disk
display_library: term
port_e9_hack: enabled=1
speaker: enabled=0
sound: driver=dummy
"""


def run(*command):
    options = {"input": b"continue\nquit\n", "env": os.environ | {"TERM": "vt100"}, "timeout": 60}
    done = subprocess.run(command, capture_output=True, **options)
    assert not done.returncode or b"shutdown requested" in done.stderr, done.stderr
    return done.stdout


def under_qemu(sources):
    run("aarch64-linux-gnu-gcc", "-static", *sources)
    return run("qemu-aarch64", "-cpu", "max", "a.out")


def under_bochs(sources):
    Path("layout").write_text("SECTIONS { all 0x7C00 : { *(.boot) *(.*text* .*data*) } }")
    bare = "-static -nostdlib -ffreestanding -fno-stack-protector -Wl,--build-id=none"
    run("gcc", *bare.split(), "-Tlayout", HERE / "boot.S", *sources)
    run("objcopy", "-Obinary", "--only-section=all", "a.out", "disk")
    os.truncate("disk", 16 * 63 * 512)
    Path("machine").write_text(MACHINE)
    return run("bochs", "-q", "-f", "machine")


EMULATORS = {  # with the family, the processor, the bytes of a vector and the features
    under_qemu: ("aarch64", "neoverse-v1", 16, ["dotprod", "bf16"]),
    under_bochs: ("x86_64", "tigerlake", 64, ["avx512vnni", "ssse3"]),
}
CASES = [
    pytest.param(emulator, kernel, id=f"{family}-{kernel.instruction}-{kernel.b}-{kernel.depth}")
    for emulator, (family, _, vector_bytes, features) in EMULATORS.items()
    for kernel in microkernels_for(features, vector_bytes)
]


@pytest.mark.parametrize(("emulator", "kernel"), CASES)
def test_a_strip_gives_the_exact_product(tmp_path, monkeypatch, emulator, kernel):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    monkeypatch.chdir(tmp_path)
    family, processor, vector_bytes, _ = EMULATORS[emulator]
    names = {"triple": f"{family}-unknown-linux-gnu", "processor": processor, "features": ""}
    target = dataclasses.replace(host_target(), vector_bytes=vector_bytes, **names)
    Path("strip.o").write_bytes(jit.object_code(Strip(kernel, ROWS, WIDTH).text(target), target))
    a = integers(0, 256, ROWS, LENGTH) - 128 * (kernel.a != "uint8")
    a >>= np.arange(LENGTH) // 32  # for every length of run
    b = integers(-128, 128, PANELS * WIDTH, LENGTH)
    order = sorted(range(kernel.per_word), key=kernel.shift)
    packed = b.reshape(PANELS, WIDTH, -1, kernel.per_word).swapaxes(1, 2)[..., order]
    Path("given").write_bytes(a.astype(kernel.a).tobytes() + packed.astype(kernel.b).tobytes())
    sizes = {"ROWS": ROWS, "PANELS": PANELS, "WIDTH": WIDTH, "STEPS": LENGTH // kernel.depth}
    sizes |= {"DEPTH": kernel.depth, "WORDS": kernel.words, "ROW_BYTES": LENGTH * kernel.a.itemsize}
    printed = emulator(
        [*(f"-D{name}={n}" for name, n in sizes.items()), HERE / "main.c", "strip.o"]
    )
    found = bytes.fromhex(re.search(rb"{([0-9a-f]+)}", printed)[1].decode())
    np.testing.assert_array_equal(np.frombuffer(found, kernel.sums).reshape(ROWS, -1), a @ b.T)
