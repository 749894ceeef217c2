"""The routine of a strip for AMX, whose instructions multiply whole tiles."""

from __future__ import annotations

from ..llvm import Value, constant, module_text, vector
from .instructions import TILE_BYTES, TILE_ROWS
from .routine import Routine, deepest


class OnTiles(Routine):
    """Registers 0 to 3 hold 2 x 2 tiles of sums, 4 and 5 hold `a`, and 6 and 7 hold `b`."""

    def text(self) -> str:
        f, rows = self.f, self.strip.rows
        strip = f.local(f"[{deepest(self.kernel) * rows * TILE_BYTES} x i8]")
        with (
            f.loop(0, rows) as row,
            f.loop(0, self.depth) as step,
        ):  # A tile's rows are evenly spaced.
            start = f.offset(
                f.word(self.row_table, row, "ptr"), self.element, f.word(self.offsets, step)
            )
            place = f.offset(strip, "i8", f.mul(f.add(f.mul(step, rows), row), TILE_BYTES))
            f.store(f.load(start, "i8", TILE_BYTES), place)
        # Palette 1, then each register's bytes in a row, as 16 bits, and then its rows.
        settings = [1, *[0] * 15, *[TILE_BYTES, 0] * 8, *[0] * 16, *[TILE_ROWS] * 8, *[0] * 8]
        f.store(vector(settings, "i8"), configuration := f.local("[64 x i8]"))
        f.call("llvm.x86.ldtilecfg", "void", configuration)
        with f.loop(0, self.panels) as panel:
            self._tile(panel, strip)
        f.call("llvm.x86.tilerelease", "void")
        return module_text(f)

    def _do(self, name: str, registers: list[int], *others: Value | int) -> None:
        self.f.call(f"llvm.x86.{name}", "void", *(constant(x, "i8") for x in registers), *others)

    def _tile(self, panel: Value, strip: Value) -> None:
        f, stride, corners = (
            self.f,
            self.f.mul(self.sums_stride, 4),
            [divmod(x, 2) for x in range(4)],
        )
        places = [
            self.sum_at(panel, row * TILE_ROWS, side * TILE_BYTES // 4) for row, side in corners
        ]
        for register, place in enumerate(places):
            self._do("tilezero", [register])
            with f.when(self.adds):
                self._do("tileloadd64", [register], place, stride)
        with self.through(panel) as advance, f.loop(0, self.depth) as step:
            a, b = f.offset(strip, "i8", f.mul(step, self.strip.rows * TILE_BYTES)), advance()
            for half in range(2):
                self._do(
                    "tileloadd64",
                    [4 + half],
                    f.offset(a, "i8", half * TILE_ROWS * TILE_BYTES),
                    TILE_BYTES,
                )
                self._do(
                    "tileloadd64", [6 + half], f.offset(b, "i8", half * TILE_BYTES), 2 * TILE_BYTES
                )
            for register, (row, side) in enumerate(corners):
                self._do(self.kernel.on_tiles, [register, 4 + row, 6 + side])
        for register, place in enumerate(places):
            self._do("tilestored64", [register], place, stride)
