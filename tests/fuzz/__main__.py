"""Checks the programs of a range of seeds, and prints the failures and a tally."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from .campaign import Worker, report, run, shrink
from .transforms import check_transforms


def main():
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument("start", type=int)
    parser.add_argument("stop", type=int)
    parser.add_argument("--log", type=Path, help="a file of results, from which a run resumes")
    parser.add_argument("--shrink", action="store_true", help="print each failure's smallest case")
    parser.add_argument("--transforms", action="store_true", help="check jvp, vmap and recompute")
    options = parser.parse_args()
    worker = Worker(check_transforms) if options.transforms else Worker()
    with tempfile.TemporaryDirectory(prefix="opgraph-fuzz-") as folder, worker:
        os.environ["OPGRAPH_CACHE_DIR"] = folder  # These kernels would crowd out the user's.
        seeds = range(options.start, options.stop)
        records = run(seeds, options.log or Path(folder, "log"), worker)
        for record in records:
            if record["failure"] and options.shrink:
                shrink(record["seed"], worker)
    return bool(report(records))


if __name__ == "__main__":
    sys.exit(main())
