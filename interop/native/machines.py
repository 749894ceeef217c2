"""The processors that a program can be exported for, and how its code recognises each."""

from __future__ import annotations

from dataclasses import dataclass, replace

import llvmlite.binding as llvm

from ...compiler.target import Target
from ...executor.cpu.codegen.products.instructions import microkernels_for
from ...executor.cpu.host import host_target
from ...framework.errors import ArgumentError, suggest
from .runtime.system import CONTROL_REGISTER
from .runtime.tables import Feature

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
EAX, EBX, ECX = range(3)
HWCAP, HWCAP2 = 16, 26  # for getauxval


def _bits(*positions: int) -> int:
    return sum(1 << at for at in positions)


# x86-64's levels. SSE3, SSSE3, CMPXCHG16B, SSE4.1, SSE4.2 and POPCNT make the second.
_V2 = (Feature(1, 0, ECX, _bits(0, 9, 13, 19, 20, 23)),)
_V3 = (
    *_V2,
    Feature(1, 0, ECX, _bits(12, 22, 27, 28, 29)),  # FMA, MOVBE, OSXSAVE, AVX and F16C
    Feature(CONTROL_REGISTER, 0, EAX, _bits(1, 2)),  # The system saves the wide registers.
    Feature(7, 0, EBX, _bits(3, 5, 8)),  # BMI1, AVX2 and BMI2
    Feature(0x80000001, 0, ECX, _bits(5)),  # LZCNT
)
_V4 = (
    *_V3,
    Feature(CONTROL_REGISTER, 0, EAX, _bits(5, 6, 7)),
    Feature(7, 0, EBX, _bits(16, 17, 28, 30, 31)),  # AVX-512 F, DQ, CD, BW and VL
)
# The dot products that only some processors of a level have, by LLVM's names.
_EXTRAS = {
    "avxvnni": Feature(7, 1, EAX, _bits(4)),
    "avx512vnni": Feature(7, 0, ECX, _bits(11)),
    "avx512bf16": Feature(7, 1, EAX, _bits(5)),
    "dotprod": Feature(HWCAP, 0, 0, _bits(20)),
    "bf16": Feature(HWCAP2, 0, 0, _bits(14)),
}


@dataclass(frozen=True)
class Processor:
    triple: str
    level: str  # by LLVM's name
    words: str  # for its instructions, as a user knows them
    vector_bytes: int
    needs: tuple[Feature, ...] = ()
    extras: tuple[str, ...] = ()

    def having(self, *extras: str) -> Processor:
        return replace(self, extras=extras)

    @property
    def features(self) -> list[Feature]:
        return [*self.needs, *map(_EXTRAS.__getitem__, self.extras)]

    def __str__(self) -> str:
        return ", ".join([self.words, *self.extras])

    def target(self) -> Target:
        """The caches are those of this host, so that here it gives the bits that Python gives."""
        usable = {*self.extras, *["ssse3"] * (self.triple == X86)}
        return replace(
            host_target(),
            triple=self.triple,
            processor=self.level,
            features=",".join(f"+{name}" for name in self.extras),
            vector_bytes=self.vector_bytes,
            registers=16 if self.triple == X86 and self.vector_bytes < 64 else 32,
            microkernels=microkernels_for(usable, self.vector_bytes),
        )


SSE4 = Processor(X86, "x86-64-v2", "SSE4.2", 16, _V2)
AVX2 = Processor(X86, "x86-64-v3", "AVX2 and FMA", 32, _V3)
AVX512 = Processor(X86, "x86-64-v4", "AVX-512", 64, _V4)
NEON = Processor(ARM, "generic", "NEON", 16)
_USUAL = {X86: [AVX512, AVX2], ARM: [NEON]}
_NAMES = {
    "sse4 x86-64-v2 nehalem westmere sandybridge ivybridge silvermont goldmont tremont": SSE4,
    "avx2 x86-64-v3 haswell broadwell skylake znver1 znver2 znver3": AVX2,
    "alderlake raptorlake meteorlake": AVX2.having("avxvnni"),
    "avx512 x86-64-v4 skylake-avx512": AVX512,
    "cascadelake icelake-client icelake-server tigerlake": AVX512.having("avx512vnni"),
    "cooperlake sapphirerapids znver4 znver5": AVX512.having("avx512vnni", "avx512bf16"),
    "generic cortex-a53 cortex-a57 cortex-a72": NEON,
    "cortex-a55 cortex-a76 cortex-a78 neoverse-n1": NEON.having("dotprod"),
    "neoverse-v1 neoverse-n2 neoverse-v2": NEON.having("dotprod", "bf16"),
}


def processors_for(target: str | None, cpu: str | None) -> list[Processor]:
    """The best comes first."""
    triple = _normal(llvm.get_process_triple() if target is None else target)
    if cpu is None:
        return _USUAL[triple]
    known = {name: x for names, x in _NAMES.items() for name in names.split() if x.triple == triple}
    if triple == _normal(llvm.get_process_triple()):
        known["native"] = _native(triple)
    if cpu not in known:
        hint = suggest(str(cpu), known) or f"; choose one of {', '.join(known)}"
        raise ArgumentError(f"there is no cpu {cpu!r} for {triple}{hint}")
    return [known[cpu]]


def _normal(triple: str) -> str:
    family, *rest = str(triple).split("-")
    found = {"x86_64": X86, "amd64": X86, "aarch64": ARM, "arm64": ARM}.get(family)
    if found is None or "linux" not in rest or rest[-1].endswith("32"):
        raise ArgumentError(
            f"cannot export for {triple!r}; the targets are x86_64-linux-gnu and aarch64-linux-gnu"
        )
    return found


def _native(triple: str) -> Processor:
    host = host_target()
    level = {16: SSE4, 32: AVX2, 64: AVX512}[host.vector_bytes] if triple == X86 else NEON
    usable = [name for name in _EXTRAS if f"+{name}" in host.features.split(",")]
    return level.having(*(x for x in usable if level is AVX512 or not x.startswith("avx512")))
