"""Checks the programs of many seeds, in a way that outlives crashes and can be resumed."""

import gc
import json
import multiprocessing
import signal
import time
import traceback
from collections import Counter

from opgraph.framework.registry import registered_ops

from .check import check
from .generator import Generator
from .sketch import shrunk, sketch_of
from .transforms import check_transforms

CUDA_EVERY = 80  # seeds
MOST_SECONDS = 30  # of processor time for one program
KEPT = ("programs", "runs")  # of the tally on CUDA


def attempt(sketch, on_cuda, check=check):
    """The tally, and what went wrong if anything did."""
    try:
        began, tally = time.process_time(), check(sketch)
        if on_cuda and check is not check_transforms:
            from gpu.devices import drivers, executor_on

            theirs = check(sketch, executor_on(drivers()[-(sketch.seed % 2)]))
            tally.update({f"on CUDA: {n}": theirs[n] for n in theirs if n.startswith(KEPT)})
        tally["ms of processor time"] = round(1000 * (time.process_time() - began))
        return tally, None
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        return {}, f"{error!r:.400} in {frame.name}:{frame.lineno}\n  {sketch}"


class Worker:
    """Makes attempts in a child process, which is started anew when a kernel crashes or hangs."""

    def __init__(self, check=check):
        self._child, self._check = None, check

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self._child:
            self._child.kill()
            self._child.join()
        self._child = None

    def attempt(self, sketch, on_cuda=False):
        if self._child is None:
            context = multiprocessing.get_context("fork")
            self._pipe, theirs = context.Pipe()
            self._child = context.Process(target=self._serve, args=(theirs,), daemon=True)
            self._child.start()
            theirs.close()
        self._pipe.send((sketch, on_cuda))
        try:
            return self._pipe.recv()
        except EOFError:
            self._child.join()
        code, self._child = self._child.exitcode, None
        cause = "it hangs" if code == -signal.SIGVTALRM else f"the process ended with {code}"
        return {}, f"{cause}\n  {sketch}"

    def _serve(self, pipe):
        self._pipe.close()
        gc.freeze()
        while True:
            signal.setitimer(signal.ITIMER_VIRTUAL, MOST_SECONDS)
            pipe.send(attempt(*pipe.recv(), self._check))


def run(seeds, log, worker):
    """Each seed adds a line to the log. Those that have passed there are not run again."""
    lines = log.read_text().splitlines() if log.exists() else []
    done = {record["seed"]: record for record in map(json.loads, lines)}
    for seed in seeds:
        if seed not in done or done[seed]["failure"]:
            tally, failure = worker.attempt(sketch_of(seed), seed % CUDA_EVERY == 0)
            done[seed] = {"seed": seed, "failure": failure, "tally": tally}
            with log.open("a") as file:
                print(json.dumps(done[seed]), file=file)
            if failure:
                print(f"seed {seed}: {failure}", flush=True)
    return [done[seed] for seed in seeds]


def report(records):
    tally = Counter()
    for record in records:
        tally.update(record["tally"])
    missed = [name for name in registered_ops() if not tally.pop(f"op {name}", 0)]
    logarithm = tally.pop("log2 of their compiled over uncompiled errors", 0)
    ratio = 2 ** (logarithm / max(tally["tensors that round on both paths"], 1))
    for name, count in sorted(tally.items()):
        print(f"{count:7} {name}")
    print(f"{ratio:7.2f} is the geometric mean of their compiled over their uncompiled errors")
    if met := len(registered_ops()) - len(missed):
        print(f"{met:7} op types; not met: {' '.join(missed) or 'none'}")
    failures = sum(bool(record["failure"]) for record in records)
    print(f"{failures:7} of {len(records)} programs failed")
    return failures


def shrink(seed, worker):
    def failure(sketch):
        return worker.attempt(sketch, seed % CUDA_EVERY == 0)[1]

    if failure(sketch_of(seed)):
        sketch = shrunk(seed, failure)
        print(sketch, Generator(sketch).program, failure(sketch), sep="\n")
