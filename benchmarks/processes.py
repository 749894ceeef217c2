"""The frameworks under test, and the processes that they run in."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

FOLDER = Path(__file__).resolve().parent
CACHES = FOLDER.parent / "build" / "bench"


@dataclass(frozen=True)
class Framework:
    name: str
    package: str
    options: dict[str, bool] = field(default_factory=dict)
    python: str = sys.executable

    def is_installed(self) -> bool:
        code = f"import importlib.util as u; raise SystemExit(not u.find_spec({self.package!r}))"
        return subprocess.run([self.python, "-P", "-c", code]).returncode == 0


OPGRAPH = Framework("opgraph", "opgraph")
# What compiles in helper processes comes last, so that those delay nobody else's start.
PEERS = {
    peer.name: peer
    for peer in (
        Framework("jax", "jax"),
        Framework("paddle", "paddle"),
        Framework("torch", "torch"),
        Framework("torch.compile", "torch", {"compile_loss": True}),
        Framework("torch.compile-all", "torch", {"compile_loss": True, "compile_update": True}),
    )
}


class ProcessFailed(Exception):
    """A framework's process ended before it answered."""


def environment_for(kernels: str) -> dict[str, str]:
    """Every framework's sources are byte-compiled once, as an ordinary installation leaves them."""
    chosen = {
        "TORCHINDUCTOR_CACHE_DIR": str(CACHES / "inductor"),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # The frameworks share one GPU.
        **os.environ,
        "PYTHONPYCACHEPREFIX": str(CACHES / "bytecode"),
        "OPGRAPH_CACHE_DIR": kernels,
    }
    for name in ("PYTHONDONTWRITEBYTECODE", "PYTHONSAFEPATH"):
        chosen.pop(name, None)
    return chosen


class Process:
    """A running worker.py. `kernels` is opgraph's cache folder, by default a new, empty one."""

    def __init__(self, framework: Framework, kernels: str | None = None) -> None:
        self.name = framework.name
        with contextlib.ExitStack() as stack:
            self.kernels = kernels or stack.enter_context(tempfile.TemporaryDirectory())
            self._log = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
            arguments = json.dumps([f"with_{framework.package}", framework.options])
            self.started = time.perf_counter()
            self._child: Any = stack.enter_context(
                subprocess.Popen(
                    [framework.python, FOLDER / "worker.py", arguments],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=self._log,
                    env=environment_for(self.kernels),
                    bufsize=0,
                )
            )
            self._resources = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._resources.close()  # The worker ends when its input does.

    def _exchange(self, *request: object) -> Any:
        with contextlib.suppress(BrokenPipeError):  # The missing answer reports it.
            self._child.stdin.write(json.dumps(request).encode() + b"\n")
        if answer := self._child.stdout.readline():
            return json.loads(answer)
        status = self._child.wait()
        self._log.seek(0)
        raise ProcessFailed(f"{self.name} ended with status {status}:\n{self._log.read()[-3000:]}")

    def ask(self, *request: object) -> Any:
        """Call a method of the worker's `Session`, then wait until the process is idle."""
        answer = self._exchange(*request)
        self.answered = time.perf_counter()
        self._exchange("settle")
        return answer
