"""Test and time opgraph on GPU 0 within 8 minutes, with what is installed and no network.

It carries on past failures, keeps each stage's log, and prints a table last.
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
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))  # `python -P` leaves this folder out.

from workloads import GPU

ROOT = Path(__file__).resolve().parents[1]
TESTS = ("driver", "command", "runs", "kernels", "models", "fuzz", "table")
TESTS_SHARE, LONGEST_SHARE = 0.35, 0.2  # of the time: for all tests, and for one timing
# torch.compile takes so long to start that it gets only the time that is left.
PASSES = ("jax,torch", "torch.compile")
COLUMNS = ("opgraph", "jax", "torch", "torch.compile")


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


def run_tests(stages: Stages) -> list[list[str]]:
    """A process for each file, since one fault on a GPU fails all that follows in its process."""
    end, rows = time.monotonic() + TESTS_SHARE * stages.seconds, []
    for name in TESTS:
        arguments = ["-m", "pytest", "-q", "--tb=short", f"tests/gpu/test_{name}.py"]
        if name in ("fuzz", "table") and importlib.util.find_spec("xdist"):
            arguments += ["-n", str(min(len(os.sched_getaffinity(0)), 8)), "--dist", "loadgroup"]
        left = end - time.monotonic()
        outcome = stages.run(name, arguments, left if name == TESTS[-1] else left / 3)
        rows.append([f"tests: {name}", outcome, stages.last_line(name)])
    return rows


def run_benchmarks(stages: Stages) -> list[list[str]]:
    steps: dict[str, dict[str, float]] = {name: {} for name in GPU}
    outcomes: dict[str, list[str]] = {name: [] for name in GPU}
    for number, peers in enumerate(PASSES):
        for name in GPU:
            (saved := stages.folder / f"{name}-{number}.json").unlink(missing_ok=True)
            options = ["--device=cuda", f"--peers={peers}", "--rounds=3", "--seconds=0.15"]
            arguments = ["benchmarks/run.py", name, *options, f"--json={saved}"]
            outcomes[name].append(stages.run(saved.stem, arguments, LONGEST_SHARE * stages.seconds))
            with contextlib.suppress(OSError, ValueError):  # The outcome says why there is none.
                figures = json.loads(saved.read_text())["workloads"][name]["figures"]
                steps[name] |= {key: statistics.median(x["rounds"]) for key, x in figures.items()}
    return [
        [
            f"step: {name}",
            ", ".join(dict.fromkeys(outcomes[name])),
            ", ".join(f"{key} {1e3 * found[key]:.3g} ms" for key in COLUMNS if key in found),
        ]
        for name, found in steps.items()
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", type=Path, default=ROOT / "build" / "gpu")
    parser.add_argument("--seconds", type=float, default=465, help="the time for everything")
    options = parser.parse_args()
    options.logs.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as path:
        Path(path, "opgraph").symlink_to(ROOT)  # Makes this checkout importable as it is.
        stages = Stages(options.logs.resolve(), path, options.seconds)
        rows = run_tests(stages) + run_benchmarks(stages)
    print(f"\nThe logs are in {options.logs}.\n")
    for name, outcome, details in rows:
        print(f"{name:18} {outcome:20} {details}")
    return any(outcome != "ok" for _, outcome, _ in rows)


if __name__ == "__main__":
    sys.exit(main())
