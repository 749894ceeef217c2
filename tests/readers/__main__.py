"""Tries a range of seeds on each reader, in a child that is started anew if it crashes or hangs."""

import argparse
import multiprocessing
import os
import resource
import signal
import sys
import tempfile
import traceback
from pathlib import Path

from .check import check_file
from .samples import SAMPLES, SLOW_TO_START

OUTCOMES = ("refused", "loaded", "refused to run", "ran", "failed")
MOST_SECONDS, MOST_GROWTH = 10, 600 << 10  # of processor time for one file; KiB of peak memory


def _peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _check_range(name, stop, counts, start, folder):
    resource.setrlimit(resource.RLIMIT_AS, (6 << 30, 6 << 30))
    while (seed := start + sum(counts)) < stop:
        signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)  # Its signal ends the process.
        try:
            before, outcome = _peak(), check_file(name, seed, folder)
            assert _peak() - before < MOST_GROWTH, f"it took {_peak() - before:,} KiB"
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)[-3:]
            where = " ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames)
            print(f"{name} {seed}: {error!r:.400} in {where}", flush=True)
            outcome = "failed"
        counts[OUTCOMES.index(outcome)] += 1


def main():
    parser = argparse.ArgumentParser(prog="python -m readers", description=__doc__)
    parser.add_argument("start", type=int)
    parser.add_argument("stop", type=int)
    parser.add_argument("names", nargs="*", default=list(SAMPLES), help=", ".join(SAMPLES))
    options, context, failures = parser.parse_args(), multiprocessing.get_context("fork"), 0
    for name in options.names:
        if name in SLOW_TO_START:
            SLOW_TO_START[name]()
        counts = context.Array("q", len(OUTCOMES), lock=False)
        with tempfile.TemporaryDirectory() as folder:
            os.environ["OPGRAPH_CACHE_DIR"] = folder
            arguments = name, options.stop, counts, options.start, Path(folder)
            while options.start + sum(counts) < options.stop:
                (child := context.Process(target=_check_range, args=arguments)).start()
                child.join()
                if code := child.exitcode:
                    print(f"{name} {options.start + sum(counts)}: ended with {code}", flush=True)
                    counts[-1] += 1
        failures += counts[-1]
        print(name, dict(zip(OUTCOMES, counts, strict=True)), flush=True)
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
