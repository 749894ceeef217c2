"""The routine of a strip whose sums stay in vector registers. Most microkernels have this one."""

from __future__ import annotations

from collections.abc import Callable

from ..llvm import Value, constant, element_of, module_text
from .routine import DEEPEST, LOOKAHEAD, Routine
from .sums import OnFactor, Sums


class OnVectors(Routine):
    def text(self) -> str:
        f, strip = self.f, self.strip
        if strip.copies:
            self._copy = f.local(f"[{DEEPEST * strip.rows} x {self.element}]")
            self._tile(constant(0), self.in_place, keeps=True)
        with f.loop(int(strip.copies), self.panels) as panel:
            self._tile(panel, self._copied if strip.copies else self.in_place)
        return module_text(f)

    def _copied(self, step: Value) -> list[Value]:
        kept = self.f.offset(self._copy, self.element, self.f.mul(step, self.strip.rows))
        return [self.f.offset(kept, self.element, row) for row in range(self.strip.rows)]

    def _keeper(self, step: Value) -> OnFactor:
        f, places = self.f, self._copied(step)
        later = f.word(self.offsets, f.add(step, LOOKAHEAD))
        f.prefetch(f.offset(self.rows[-1], self.element, later))

        def keep(row: int, factor: Value) -> Value:
            f.store(f.extract(factor, 0), places[row], volatile=True)
            return factor

        return keep

    def _tile(
        self, panel: Value, rows: Callable[[Value], list[Value]], keeps: bool = False
    ) -> None:
        f, strip = self.f, self.strip
        sums = Sums(f, self.target, self.kernel, strip.rows, strip.width)
        # Unrolling would save little, and LLVM then spills the sums.
        with self.through(panel) as advance, f.loop(0, self.depth) as step:
            keep = [self._keeper(step)] if keeps else []
            sums.step(rows(step), advance(), self._scales(panel, step), *keep)
        self.store(panel, sums.totals())

    def _scales(self, panel: Value, step: Value) -> Value | None:
        if not self.kernel.scales:
            return None
        f = self.f
        start = f.binary("udiv", f.mul(panel, self.panel_stride), self.kernel.words)
        offset = f.add(start, f.mul(step, self.strip.width))
        return f.offset(self.scales[0], element_of(self.kernel.scales), offset)
