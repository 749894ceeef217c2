"""Test and time opgraph on GPU 0, with what is installed and no network.

The stages go from the smallest thing to the largest. Each has its own process, since one fault on a
GPU fails all that follows in a process. It carries on past failures, and prints a table last.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# Each stage's file in tests/gpu, the words that pick its tests there, and its share of the cores.
TESTS = {
    "launch": ("first_steps", "launch", 0),
    "cublas": ("first_steps", "cublas", 0),
    "capture": ("first_steps", "capture", 0),
    "dlpack": ("first_steps", "dlpack", 0),
    "runs": ("runs", "", 0),
    "kernels": ("kernels", "", 0.125),
    "table": ("table", "", 0.5),
    "fuzz": ("fuzz", "", 0),
    "convolutions": ("libraries", "convolution", 0),
    "attention": ("libraries", "attention", 0),
    "products": ("libraries", "product", 0),
    "command": ("command", "", 0),
    "profile": ("tools", "profile", 0),
    "models": ("models", "", 0),
}
TIMINGS = ("gpu-small", "gpu-large")
TESTS_SHARE = 0.3  # of the time, if timings follow
PEERS = ("jax", "torch", "torch.compile")


class Stages:
    def __init__(self, folder: Path, path: str, seconds: float) -> None:
        self.folder, self.seconds, self._end = folder, seconds, time.monotonic() + seconds
        paths = os.pathsep.join(filter(None, [path, os.environ.get("PYTHONPATH")]))
        self._environment = {**os.environ, "PYTHONPATH": paths, "OPGRAPH_TEST_GPU": "1"}

    def run(self, name: str, arguments: list[str], seconds: float) -> str:
        """Runs Python, and gives "ok", "FAILED", "out of time" or "not run"."""
        if (seconds := min(seconds, self._end - time.monotonic())) < 1:
            return "not run"
        with (self.folder / f"{name}.log").open("w") as log:
            child = subprocess.Popen(
                [sys.executable, "-P", "-u", *arguments],
                cwd=ROOT,
                env=self._environment,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            outcome = "FAILED" if child.wait(seconds) else "ok"
        except subprocess.TimeoutExpired:
            outcome = "out of time"
        finally:
            with contextlib.suppress(ProcessLookupError):  # with any workers that it has left
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
        print(f"{name}: {outcome}", flush=True)
        return outcome

    def last_line(self, name: str) -> str:
        log = self.folder / f"{name}.log"
        lines = log.read_text(errors="replace").strip().splitlines() if log.exists() else []
        return lines[-1][-70:] if lines else ""


def run_tests(stages: Stages, names: Sequence[str], seconds: float) -> list[list[str]]:
    """Side by side, since they spend their time compiling."""
    cores = len(os.sched_getaffinity(0))

    def run(name: str) -> list[str]:
        file, words, share = TESTS[name]
        arguments = ["-m", "pytest", "-q", "--tb=short", f"tests/gpu/test_{file}.py", "-k", words]
        if share * cores > 1 and importlib.util.find_spec("xdist"):
            arguments += ["-n", str(min(int(share * cores), 8)), "--dist", "loadgroup"]
        return [name, stages.run(name, arguments, seconds), stages.last_line(name)]

    with ThreadPoolExecutor(cores) as pool:
        return list(pool.map(run, names))


def run_timings(stages: Stages, name: str, peers: str) -> list[list[str]]:
    (saved := stages.folder / f"{name}.json").unlink(missing_ok=True)
    options = ["--device=cuda", f"--peers={peers}", "--starts=1", "--rounds=5", "--seconds=0.15"]
    outcome = stages.run(
        name, ["benchmarks/run.py", name, *options, f"--json={saved}"], stages.seconds
    )
    rows = [[name, outcome, stages.last_line(name) * (outcome != "ok")]]
    with contextlib.suppress(OSError, ValueError):  # The outcome says why there is none.
        for workload, found in json.loads(saved.read_text())["workloads"].items():
            steps = ((key, statistics.median(x["rounds"])) for key, x in found["figures"].items())
            rows.append(
                [f"  {workload}", "", ", ".join(f"{key} {1e3 * x:.3g} ms" for key, x in steps)]
            )
    return rows


def main() -> int:
    parser, known = argparse.ArgumentParser(description=__doc__), [*TESTS, *TIMINGS]
    parser.add_argument("stages", nargs="*", help=f"only some of {', '.join(known)}")
    parser.add_argument("--logs", type=Path, default=ROOT / "build" / "gpu")
    parser.add_argument("--seconds", type=float, default=570, help="the time for everything")
    parser.add_argument(
        "--peers", default=",".join(PEERS), help="those to time beside opgraph, or none"
    )
    options = parser.parse_args()
    if unknown := set(options.stages) - set(known):
        parser.error(f"no stage is named {min(unknown)}; there are {', '.join(known)}")
    tests, timings = (
        [x for x in group if x in (options.stages or known)] for group in (TESTS, TIMINGS)
    )
    options.logs.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as path:
        Path(path, "opgraph").symlink_to(ROOT)  # Makes this checkout importable as it is.
        stages = Stages(options.logs.resolve(), path, options.seconds)
        rows = run_tests(stages, tests, options.seconds * (TESTS_SHARE if timings else 1))
        rows += [row for name in timings for row in run_timings(stages, name, options.peers)]
    print(f"\nThe logs are in {options.logs}.\n")
    for name, outcome, details in rows:
        print(f"{name:14} {outcome:12} {details}")
    return any(outcome not in ("ok", "") for _, outcome, _ in rows)


if __name__ == "__main__":
    sys.exit(main())
