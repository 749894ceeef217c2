"""Time a new process up to a saved model's first answer, and weigh it, beside onnxruntime."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))  # `python -P` leaves that folder out.

from processes import environment_for
from published import runners
from published.architectures import CASES

import opgraph as og

TRIES = 5
OURS = "import opgraph as og; p = og.{}; og.Executor().run(p, feed, p.outputs())"
THEIRS = "import onnxruntime; onnxruntime.InferenceSession('m.onnx').run(None, feed)"
STARTS = [  # each with the name of its cache
    *[(OURS.format("load('m.opg')"), "saved")] * 2,
    (OURS.format("from_onnx('m.onnx')"), "imported"),
    (THEIRS, "unused"),
]


def start(code: str, folder: str, cache: str) -> tuple[float, float]:
    """Its seconds, and its peak memory in MiB."""
    report = "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0], flush=True)"
    script = f"import numpy; feed = dict(numpy.load('feed.npz')); {code}; {report}"
    began, environment = time.perf_counter(), environment_for(os.path.join(folder, cache))
    command = [sys.executable, "-P", "-c", script]
    with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE) as child:
        assert child.stdout is not None
        peak = int(child.stdout.readline()) / 1024
        return time.perf_counter() - began, peak


def main() -> None:
    print("| model | weights, MiB | first start | second start | from_onnx | onnxruntime |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in sys.argv[1:] or ("distilbert", "resnet50", "mobilenet"):
        model, x = CASES[name].model(), CASES[name].input()
        with tempfile.TemporaryDirectory() as folder:
            og.save(og.from_torch(model, (x,)), saved := Path(folder, "m.opg"))
            runners.export(model, x, Path(folder, "m.onnx"))
            np.savez(Path(folder, "feed.npz"), x=x.numpy())
            tries = [
                [start(code, folder, f"{cache}{n}") for code, cache in STARTS] for n in range(TRIES)
            ]
            cells = (f"{seconds:.2f} s, {peak:.0f} MiB" for seconds, peak in np.min(tries, 0))
            print(f"| {name} | {saved.stat().st_size / 2**20:.0f} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
