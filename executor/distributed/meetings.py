"""Keeps the ranks of a job in step, so that none ever waits for something that will not come.

Before a collective its ranks *meet*: each sends the others a note of what it is about to do. A rank
that has failed, is exiting, or is told something else than it expects, *settles* instead: it sends
every rank a last note, and reads all that they have sent, up to theirs. Whoever reads a last note
settles too. So all raise an error, nothing is left on its way, and all are in step again.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...framework.errors import ProgramError, RunError
from ...framework.types.dtypes import INT64, UINT8, Array
from .mpi import Mpi
from .watchdog import Watchdog

NUMBERS = 6  # that a rank may bring to a meeting
# In place of the checksum of what a rank is about to do. All but the first are for last notes.
SENT, OUT_OF_STEP, UNEXPLAINED, FAILED, LEFT = range(-1, -6, -1)
NOTHING = np.empty(0, UINT8)


class Unexplained(Exception):
    """A compiled kernel has failed on some rank. All must run the reference kernels to see why."""


class Note(NamedTuple):
    code: int
    numbers: Sequence[int] = ()
    content: Array = NOTHING

    @property
    def is_last(self) -> bool:
        return self.code < SENT

    @property
    def text(self) -> str:
        return self.content.tobytes().decode()


class Meetings:
    def __init__(self, mpi: Mpi, watchdog: Watchdog, rank: int, size: int) -> None:
        self._mpi, self._watchdog, self._rank, self._size = mpi, watchdog, rank, size
        self._arrived: dict[tuple[int, int], Array] = {}  # by sender and key
        self._last: dict[int, Note] = {}  # by sender
        self.departure: str | None = None  # Once a rank has left, this says which.
        self.midway = False  # The others may be inside a call that they expect us to finish.
        self.depth = 0  # of `together` statements
        # All ranks leave those from this depth on for the error that is being raised. One may
        # catch it further out, so there they are told anew.
        self.known_from = math.inf

    def meet(
        self, what: str, numbers: Sequence[int], group: Sequence[int]
    ) -> list[tuple[int, ...]]:
        """The numbers of each rank of the group, once all have come to `what`."""
        self._begin()
        own = Note(zlib.crc32(what.encode(errors="replace")), numbers)
        self._post(group, own)
        table = []
        for peer in group:
            note = own if peer == self._rank else self._next(peer, what)
            if note.code != own.code:
                raise self.settle(OUT_OF_STEP, what, peer)
            table.append(tuple(note.numbers[: len(numbers)]))
        return table

    def send(self, peer: int, key: int, array: Array) -> None:
        """The array must not change until the peer has it."""
        self._begin()
        self._post([peer], Note(SENT, [key], np.asarray(array, order="C")))
        self.midway = False

    def receive(self, peer: int, key: int, what: str) -> Array:
        """The bytes that `peer` has sent under that key."""
        self._begin()
        while (peer, key) not in self._arrived:
            if self._take(peer, what).code != SENT:
                raise self.settle(OUT_OF_STEP, what, peer)
        self.midway = False
        return self._arrived.pop((peer, key))

    def settle(self, code: int, text: str, unlike: int = -1) -> Exception:
        """What all ranks raise. The rank `unlike` was not where we expected it."""
        self._begin()
        content = np.frombuffer(text.encode(errors="replace"), UINT8)
        unlike = -1 if unlike in self._last else unlike
        self._post(range(self._size), own := Note(code, [self.depth, unlike], content))
        self._last[self._rank] = own
        for peer in range(self._size):
            while peer not in self._last:
                self._take(peer, f"its report of: {text}")
        self._mpi.flush()
        notes = [self._last.pop(peer) for peer in range(self._size)]
        self._arrived.clear()
        self.midway, self.known_from = False, min(note.numbers[0] for note in notes)
        return self._verdict(notes)

    def _verdict(self, notes: Sequence[Note]) -> Exception:
        rank = min(range(self._size), key=lambda at: (notes[at].code, notes[at].numbers[1] < 0))
        code, (_, other, *_), text = notes[rank].code, notes[rank].numbers, notes[rank].text
        if code == LEFT:
            self.departure = f"rank {rank} has left the job{text}"
            return RunError(self.departure)
        if code == FAILED:
            return RunError(f"rank {rank} failed: {text}")
        if code == UNEXPLAINED:
            return Unexplained()
        return ProgramError(
            "the ranks were given different programs, fetches or data, or are out of step"
            + "".join(f"\n  rank {at} is at {notes[at].text}" for at in sorted((rank, other)))
        )

    def _begin(self) -> None:
        if self.departure:
            raise RunError(self.departure)
        self.midway, self.known_from = True, math.inf

    def _post(self, peers: Sequence[int], note: Note) -> None:
        padding = [0] * (NUMBERS - len(note.numbers))
        head = np.array([note.code, note.content.nbytes, *note.numbers, *padding], INT64)
        for peer in peers:
            if peer != self._rank:
                self._mpi.post(peer, head)
                if note.content.size:
                    self._mpi.post(peer, note.content)

    def _next(self, peer: int, what: str) -> Note:
        """The next note of `peer` that is no array for later."""
        while (note := self._take(peer, what)).code == SENT:
            pass
        return note

    def _take(self, peer: int, what: str) -> Note:
        self._watchdog.waits([peer], what)
        self._mpi.take(peer, head := np.empty(2 + NUMBERS, INT64), may_sleep=True)
        code, size, *numbers = head.tolist()
        note = Note(code, numbers, np.empty(size, UINT8) if size else NOTHING)
        if size:
            self._mpi.take(peer, note.content)
        self._watchdog.rests()
        if code == SENT:
            self._arrived[peer, numbers[0]] = note.content
        elif note.is_last:
            self._last[peer] = note
        return note
