"""ONNX's node cases on the back end. Each must pass, or else be refused and not be listed."""

import argparse
import multiprocessing
import os
import re
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from onnx import TensorProto, numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import opgraph as og
from opgraph.compiler.ir.loops import HostCall, all_steps
from opgraph.executor.variants import Variants
from opgraph.interop import onnx_backend

LISTED = Path(__file__).with_name("onnx_passing.txt")
RUNS, SIGMAS = 400, 5  # for a case that draws


class Outcome(NamedTuple):
    verdict: str  # "passed", "refused", "wrong" or "crashed"
    detail: str = ""
    host_calls: frozenset = frozenset()  # the types of the ops that ran outside native code
    pinned: frozenset = frozenset()  # the inputs whose values the program was built for
    is_exception: bool = False  # it was judged by a check of its own, not by its stored outputs


@cache
def cases():
    with warnings.catch_warnings(action="ignore"):
        return {case.name.removeprefix("test_"): case for case in load_model_tests(kind="node")}


def arrays(values):
    return [numpy_helper.to_array(x) if isinstance(x, TensorProto) else x for x in values]


# Some cases store outputs that do not follow from the standard. Each has a check of what does, at
# the case's own tolerances.


def against(right_outputs):
    def check(case, run, inputs):
        Runner.assert_similar_outputs(right_outputs(case, inputs), run(), case.rtol, case.atol)

    return check


@against
def exact_inverse(case, inputs):
    """The case holds the rounding errors of a float32 FFT, of 2e-7, where the result is 0."""
    x = inputs[0].astype(np.float64)
    y = np.fft.ifft(x[..., 0] + 1j * x[..., 1], axis=1)
    return [np.stack([y.real, y.imag], -1).astype(np.float32)]


def assert_rate(hits, p):
    """Each element, and all together, must be true about as often as `p` says."""
    excess, variance = hits.mean(0) - p, np.broadcast_to(p * (1 - p) / len(hits), hits.shape[1:])
    assert (abs(excess) <= SIGMAS * np.sqrt(variance)).all(), f"rates are off by {excess}"
    assert abs(excess.sum()) <= SIGMAS * np.sqrt(variance.sum()), f"rates are off by {excess}"


def bernoulli(case, run, inputs):
    """The case holds NumPy's draws, and the standard names no generator."""
    ((_, (stored,)),) = case.data_sets
    draws = np.stack([run()[0] for _ in range(RUNS)])
    assert (draws.dtype, draws.shape[1:]) == (stored.dtype, stored.shape)
    assert np.isin(draws, [0, 1]).all()
    # The standard's function for the op asks whether a draw is greater than p, so it gives 1 - p.
    is_inverted = any(node.op_type == "Greater" for node in case.model.graph.node)
    assert_rate(draws == 1, 1 - inputs[0] if is_inverted else inputs[0])


def dropout(case, run, inputs):
    """The case holds NumPy's draws, and the standard names no generator."""
    x, ratio, _ = inputs
    results = [run() for _ in range(RUNS)]
    for found in results:
        kept = found[0] != 0
        expected = [x * kept / (1 - ratio), kept][: len(case.model.graph.output)]
        Runner.assert_similar_outputs(expected, found, case.rtol, case.atol)
    assert_rate(np.stack([found[0] == 0 for found in results]), ratio)


EXCEPTIONS = {
    "dft_inverse(_opset19)?": exact_inverse,
    "bernoulli(_double|_seed)?(_expanded)?": bernoulli,
    "training_dropout(_default)?(_mask)?": dropout,
}


def check_of(name):
    """`check(case, run, inputs)` for one of these cases, and else None."""
    return next(
        (EXCEPTIONS[key] for key in EXCEPTIONS if re.fullmatch(f"test_(?:{key})", name)), None
    )


def judge(case):
    try:
        prepared = onnx_backend.prepare(case.model)
        results = [prepared.run(arrays(inputs)) for inputs, _ in case.data_sets]
    except og.Error as error:
        faulty = "it is malformed" in error.message or "in compiled code" in error.message
        return Outcome("crashed" if faulty else "refused", error.message)
    except Exception:
        return Outcome("crashed", traceback.format_exc())
    check = check_of(case.name)
    try:
        for found, (inputs, expected) in zip(results, case.data_sets, strict=True):
            if check:
                check(case, partial(prepared.run, arrays(inputs)), arrays(inputs))
            else:
                Runner.assert_similar_outputs(arrays(expected), found, case.rtol, case.atol)
    except AssertionError as error:
        return Outcome("wrong", str(error))
    built = [imported for _, imported in prepared._programs]
    plans = [plan for imported in built for plan in imported.program.plans.values()]
    plans = [x for p in plans for x in (p.compiled.values() if isinstance(p, Variants) else [p])]
    steps = [step for plan in plans for step in all_steps(plan.loops.steps)]
    calls = frozenset(step.op.type for step in steps if isinstance(step, HostCall))
    return Outcome("passed", "", calls, frozenset().union(*(x.pinned for x in built)), bool(check))


def judge_named(name):
    return judge(cases()[name])


def faults(outcomes, listed):
    """A line for each case that is wrong, crashes, or is not as the list says."""
    found = [f"{name}: listed, but onnx has no such case" for name in listed - outcomes.keys()]
    for name, (verdict, detail, *_) in outcomes.items():
        if verdict == "passed" and name not in listed:
            found.append(f"{name}: passes now; run with --update")
        elif verdict != "passed" and (verdict != "refused" or name in listed):
            found.append(f"{name}: {verdict}: {detail}")
    return sorted(found)


def summary(outcomes):
    counts = Counter(x.verdict for x in outcomes)
    passed = [x for x in outcomes if x.verdict == "passed"]
    verdicts = ", ".join(f"{counts[v]} {v}" for v in ("passed", "refused", "wrong", "crashed"))
    return (
        f"{len(outcomes)} cases: {verdicts}\nOf those that passed,\n"
        f"{sum(not x.host_calls for x in passed):6} ran wholly as native kernels\n"
        f"{sum(x.host_calls == {'bind_dim'} for x in passed):6} left them only to bind a dim\n"
        f"{sum(bool(x.host_calls - {'bind_dim'}) for x in passed):6} called a reference kernel\n"
        f"{sum(bool(x.pinned) for x in passed):6} were built for the value of an input\n"
        f"{sum(x.is_exception for x in passed):6} were not held to their stored outputs"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run the cases that match it")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--update", action="store_true", help="list the cases that pass now too")
    parser.add_argument("--verbose", action="store_true", help="give refusals and pinned inputs")
    options = parser.parse_args()
    names = [name for name in cases() if re.search(options.pattern, name)]
    with tempfile.TemporaryDirectory(prefix="opgraph-kernels-") as folder:
        os.environ.setdefault("OPGRAPH_CACHE_DIR", folder)
        with ProcessPoolExecutor(options.workers, multiprocessing.get_context("fork")) as pool:
            outcomes = dict(zip(names, pool.map(judge_named, names, chunksize=16), strict=True))
    listed = set(LISTED.read_text("utf-8").split())
    if options.update:
        listed |= {name for name, x in outcomes.items() if x.verdict == "passed"}
        LISTED.write_text("".join(f"{name}\n" for name in sorted(listed)), "utf-8")
    for name, x in outcomes.items() if options.verbose else ():
        if x.verdict == "refused" or x.pinned:
            print(f"{name}: {x.detail or f'built for {sorted(x.pinned)}'}")
    found = faults(outcomes, {name for name in listed if re.search(options.pattern, name)})
    print(*found, summary(list(outcomes.values())), sep="\n")
    return bool(found or not names)


if __name__ == "__main__":
    sys.exit(main())
