"""Checks a range of seeds, in a child process that is started anew if a kernel crashes it."""

import argparse
import multiprocessing
import sys
import traceback

from .check import check_seed


def _check_range(seed, stop, failures, compared):
    while seed.value < stop:
        try:
            compared.value += check_seed(seed.value)
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            print(f"{seed.value}: {error!r:.400} in {frame.name}:{frame.lineno}", flush=True)
            failures.value += 1
        seed.value += 1


def main():
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument("start", type=int)
    parser.add_argument("stop", type=int)
    options, context = parser.parse_args(), multiprocessing.get_context("fork")
    seed, failures, compared = (context.Value("q", n, lock=False) for n in (options.start, 0, 0))
    while seed.value < options.stop:
        child = context.Process(target=_check_range, args=(seed, options.stop, failures, compared))
        child.start()
        child.join()
        if child.exitcode:
            print(f"{seed.value}: the process ended with {child.exitcode}", flush=True)
            seed.value, failures.value = seed.value + 1, failures.value + 1
    print(f"{compared.value} runs agreed by value, and {failures.value} programs failed")
    return bool(failures.value)


if __name__ == "__main__":
    sys.exit(main())
