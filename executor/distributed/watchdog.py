"""Ends the job when this rank has waited too long, or for one that can never come.

It is a thread of its own, since the wait may be inside MPI's start or a GPU's stream.
"""

from __future__ import annotations

import math
import os
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ...framework.errors import DeviceError
from ...framework.runtime.job import Job

TIMEOUT, DEFAULT_SECONDS = "OPGRAPH_RANK_TIMEOUT", 1800.0
TICK = 0.25  # in seconds
LAST_WORDS = 1.0  # seconds for the others to say whom they wait for, which may be the cause
START = "the start of the job"


class Wait(NamedTuple):
    peers: Sequence[int]
    what: str
    since: float


class Watchdog:
    def __init__(self, job: Job) -> None:
        self._job, self.limit = job, _time_limit()
        self._wait: Wait | None = None
        self._deadline = math.inf, ""
        self.abort: Callable[[], object] = lambda: os._exit(1)

    def start(self) -> None:
        threading.Thread(target=self._watch, name="opgraph-watchdog", daemon=True).start()

    def waits(self, peers: Sequence[int], what: str) -> None:
        self._wait = Wait(peers, what, time.monotonic())

    def rests(self) -> None:
        self._wait = None

    def end_job(self, why: str, delay: float = 0) -> None:
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        os.write(2, f"opgraph: rank {self._job.rank} {why}, so the job ends\n".encode())
        time.sleep(delay)
        self.abort()

    def end_job_in(self, seconds: float, why: str) -> None:
        """Unless this process has ended by then."""
        self._deadline = time.monotonic() + seconds, why

    def _watch(self) -> None:
        while True:
            time.sleep(TICK)
            wait, now = self._wait, time.monotonic()
            if wait is None:
                continue
            if now > self._deadline[0]:
                self.end_job(self._deadline[1])
            if (
                wait.what == START
                and now > wait.since + 4 * TICK
                and _has_lost_a_sibling(self._job)
            ):
                self.end_job("cannot start, since another rank on its host has exited")
            if now > wait.since + self.limit:
                peers = [str(x) for x in wait.peers if x != self._job.rank]
                whom = f"rank{'s' * (len(peers) > 1)} {', '.join(peers)}"
                why = f"has waited {self.limit:g} s ({TIMEOUT}) for {whom} at {wait.what}"
                self.end_job(why, LAST_WORDS)


def _time_limit() -> float:
    text = os.environ.get(TIMEOUT) or str(DEFAULT_SECONDS)
    with suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise DeviceError(f"{TIMEOUT} must be a number of seconds above 0, or inf, not {text!r}")


def _has_lost_a_sibling(job: Job) -> bool:
    """MPICH's mpiexec takes no notice of a rank that exits before it has started MPI.

    A host's ranks are the children of the process at the other end of their link to it.
    """
    with suppress(KeyError, ValueError, OSError, AttributeError):  # another launcher, or no Linux
        with socket.socket(fileno=os.dup(int(os.environ["PMI_FD"]))) as link:
            (pid,) = struct.unpack("i", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 4))
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        states = [
            Path(f"/proc/{x}/stat").read_text().rpartition(")")[2].split()[0] for x in children
        ]
        return 0 < len(states) - states.count("Z") < job.local_size
    return False
