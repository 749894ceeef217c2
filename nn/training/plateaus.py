"""How a Trainer steps a program's `ReduceLROnPlateau` schedules: once for each epoch.

A checkpoint may be taken within an epoch, or after its last step and before its validation. So what
the epoch has measured so far is kept in the program's state, and a resumed fit goes on from that.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from ...executor.distributed.ranks import ranks
from ...executor.distributed.state import hand_out
from ...framework import Program
from ...framework.errors import ArgumentError
from ..optim.plateau import ReduceLROnPlateau


class Plateaus:
    """Those of a program that watch one of the metrics `measured`."""

    def __init__(self, program: Program, measured: Sequence[str]) -> None:
        found = ReduceLROnPlateau._all_in(program).values()
        self._watching = [(x, x.monitor) for x in found if x.monitor]
        self.states = [state for x in found for state in x._states.values()]
        for _, monitor in self._watching:
            if monitor not in measured:
                raise ArgumentError(
                    f"ReduceLROnPlateau watches {monitor!r}, but this fit measures "
                    f"{', '.join(measured)}; give fit validation data, or name one of those as its "
                    "monitor"
                )

    def hand_out_state(self) -> None:
        """Only rank 0 reads a checkpoint, and a program hands out only what its ops read."""
        if self.states and ranks().size > 1:
            hand_out(self.states[0].program.scope, self.states)

    def add_step(self, metrics: Mapping[str, float], rows: int) -> None:
        for plateau, monitor in self._watching if rows else ():
            total = plateau._read("epoch_sum") + metrics.get(monitor, 0.0) * rows
            plateau._write({"epoch_sum": total, "epoch_rows": plateau._read("epoch_rows") + rows})

    def end_epoch(self, validate: Callable[[], Mapping[str, float]]) -> None:
        """Step those that have seen training since their last step."""
        for plateau, monitor in self._watching:
            if rows := plateau._read("epoch_rows"):
                plateau.step(validate().get(monitor, plateau._read("epoch_sum") / rows))
