"""PyTorch's OpInfo samples through `from_torch`. Each op must be right, or refused and not listed.

A sample is right if its results, the inputs that it writes, and its gradients under a random
cotangent have PyTorch's shapes, dtypes and values. An op is right if all of its samples are.
"""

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
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from torch.testing._comparison import default_tolerances
from torch.testing._internal import common_methods_invocations as definitions
from torch.utils import _pytree as pytree

import opgraph as og
from opgraph.interop.torch.tensors import to_array

LISTED = Path(__file__).with_name("opinfo_passing.txt")
OPS = {op.full_name: op for op in definitions.op_db if op.supported_dtypes("cpu")}
DTYPES = (torch.float32, torch.float64, torch.int64, torch.bool)
BATCH = 32  # samples in one module, since most of the cost of an export is fixed
RUNS, SIGMAS = 200, 6  # for a sample that draws

# Their results hold whatever was in the memory, so only shapes and dtypes can be compared.
UNINITIALISED = r"(new_)?empty(_like|_strided|_permuted)?|resize_(as_)?"
REFUSAL = r"the model uses ops that|cannot import the input|torch.export cannot capture"


class Outcome(NamedTuple):
    verdict: str  # "right", "refused", "wrong" or "crashed"; for an op also "partly" or "unchecked"
    detail: str = ""


def is_tensor(x):
    return isinstance(x, torch.Tensor)


def as_array(x):
    return to_array(x.detach()) if is_tensor(x) else np.asarray(x)


def scatter_by_copy(x, source, size, stride, storage_offset=None):
    """`as_strided_scatter`, whose own gradient OpInfo marks as wrong in PyTorch."""
    x = x.clone()
    x.as_strided(size, stride, storage_offset).copy_(source)
    return x


def stable_order(x, dim, descending, start, count):
    order = torch.argsort(x, dim=dim, descending=descending, stable=True)
    return order.narrow(dim, start, count) if x.ndim else order


def stable_topk(x, k, dim=-1, largest=True, sorted=True):
    return torch.topk(x, k, dim, largest, sorted).values, stable_order(x, dim, largest, 0, k)


def stable_kthvalue(x, k, dim=-1, keepdim=False):
    values = torch.kthvalue(x, k, dim, keepdim).values
    return values, stable_order(x, dim, False, k - 1, 1).reshape(values.shape)


def stably(sort):
    return lambda x, dim=-1, descending=False, **_: sort(
        x, dim=dim, descending=descending, stable=True
    )


# PyTorch leaves the order of equal elements open, and ours is the stable one.
REFERENCES = {
    "argsort": stably(torch.argsort),
    "as_strided_scatter": scatter_by_copy,
    "kthvalue": stable_kthvalue,
    "sort": stably(torch.sort),
    "topk": stable_topk,
}


class Case:
    """One sample, as a function of its tensors, and what PyTorch makes of it."""

    def __init__(self, op, sample):
        self.op, self.text = op, sample.summary()
        arguments = (sample.input, *sample.args), sample.kwargs
        self.leaves, self.layout = pytree.tree_flatten(
            arguments, lambda x: isinstance(x, torch.Size)
        )
        self.tensors = [x for x in self.leaves if is_tensor(x)]
        self.written, self.seeds, self.sources = [], {}, []

    def __call__(self, tensors, function=None):
        given = iter(tensors)
        leaves = [next(given) if is_tensor(x) else x for x in self.leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self.layout)
        results = pytree.tree_leaves((function or self.op)(*args, **kwargs))
        return [x for x in results if x is not None] + [tensors[at] for at in self.written]

    def copies(self, widened=False):
        """As `from_torch` takes them: each tensor is contiguous, and has memory of its own."""
        found = []
        for x in self.tensors:
            dtype = torch.float64 if widened and x.dtype == torch.float32 else x.dtype
            copy = x.detach().to(dtype, copy=True)
            copy = copy.contiguous() if x.layout == torch.strided else copy
            found.append(copy.requires_grad_(x.requires_grad))
        return found

    def prepare(self):
        """Find what the sample writes, whether it draws, and whether it has gradients."""
        tensors, state = [x.detach() for x in self.copies()], torch.get_rng_state()
        results = self(tensors)
        self.draws = not torch.equal(state, torch.get_rng_state())
        pairs = enumerate(zip(tensors, self.tensors, strict=True))
        self.written = [at for at, (x, old) in pairs if not _is_same(x, old)]
        self.sources = [at for at, x in enumerate(self.tensors) if x.requires_grad]
        floats = {at: x for at, x in enumerate(results) if is_tensor(x) and x.is_floating_point()}
        self.seeds = {at: torch.randn(x.shape).to(x.dtype) for at, x in floats.items()}
        try:
            self.expected = self.reference()
        except RuntimeError:  # PyTorch has no gradient for it.
            self.sources = []
            self.expected = self.reference()

    def reference(self, widened=False):
        """PyTorch's results, and then its gradients."""
        leaves = self.copies(widened)
        with torch.set_grad_enabled(bool(self.sources)):
            results = self([x.clone() for x in leaves], REFERENCES.get(self.op.full_name))
        sources = [leaves[at] for at in self.sources]
        gradients = [torch.zeros_like(x) for x in sources]
        if sources and (places := [at for at in self.seeds if results[at].requires_grad]):
            targets = [results[at] for at in places]
            seeds = [self.seeds[at].to(results[at].dtype) for at in places]
            gradients = torch.autograd.grad(targets, sources, seeds, materialize_grads=True)
        return [*results, *gradients]


def _is_same(x, y):
    return x.layout != torch.strided or (x.shape == y.shape and ((x == y) | (x != x)).all())


class Batch(torch.nn.Module):
    def __init__(self, cases):
        super().__init__()
        self.cases = cases

    def forward(self, *tensors):
        given = iter(tensors)
        return [case([next(given) for _ in case.tensors]) for case in self.cases]


def imported(cases):
    """A function that runs the cases' program, and gives each case's results and gradients."""
    tensors = [x.detach() for case in cases for x in case.copies()]
    program = og.from_torch(Batch(cases).eval(), tuple(tensors))
    feed = dict(zip(program.inputs(), map(as_array, tensors), strict=True))
    inputs, outputs = iter(program.inputs()), iter(program.outputs())
    fetches, targets, seeds, sources = [], [], [], []
    with og.program_guard(program):
        for case in cases:
            given = [next(inputs) for _ in case.tensors]
            fetches.append([next(outputs) for _ in case.expected[len(case.sources) :]])
            sources.append([given[at] for at in case.sources])
            for at, seed in case.seeds.items() if case.sources else ():
                targets.append(og.reshape(fetches[-1][at], tuple(seed.shape)))
                seeds.append(og.data(f"seed_{len(seeds)}", tuple(seed.shape), targets[-1].dtype))
                feed[seeds[-1]] = as_array(seed)
        wanted = [x for group in sources for x in group]
        found = (
            dict(zip(wanted, og.gradients(targets, wanted, seeds), strict=True)) if seeds else {}
        )
        for fetched, group in zip(fetches, sources, strict=True):
            fetched += [og.zeros_like(x) if found.get(x) is None else found[x] for x in group]
    exe, (flat, layout) = og.Executor(), pytree.tree_flatten(fetches)
    return lambda: pytree.tree_unflatten(exe.run(program, feed, flat) if flat else [], layout)


def tolerances(op, dtype):
    """`(rtol, atol)`: PyTorch's for the dtype, or what the op's entry allows on a CPU or CUDA."""
    rtol, atol = default_tolerances(dtype)
    for entry in op.decorators:
        if getattr(entry, "device_type", None) not in (None, "cpu", "cuda"):
            continue
        for decorator in getattr(entry, "decorators", [entry]):
            allowed = getattr(decorator, "d", {}).get(dtype, 0)
            rtol = max(rtol, getattr(allowed, "rtol", 0))
            atol = max(atol, getattr(allowed, "atol", allowed))
    return rtol, atol


def is_close(ours, theirs, rtol, atol):
    if ours.dtype.kind in "biu":
        return ours == theirs
    return np.isclose(ours.astype(float), theirs.astype(float), rtol, atol, equal_nan=True)


def assert_types(case, found):
    for at, (ours, theirs) in enumerate(zip(found, case.expected, strict=True)):
        array = as_array(theirs)
        fits = (
            ours.dtype == array.dtype if is_tensor(theirs) else ours.dtype.kind == array.dtype.kind
        )
        assert fits, f"array {at} is {ours.dtype}, not {array.dtype}"
        assert ours.shape == array.shape, f"array {at} has shape {ours.shape}, not {array.shape}"


def rounding_error(narrow, wide):
    """PyTorch's own largest error in float32, apart from jumps."""
    errors = abs(narrow - wide)
    return errors[errors < 1e-5 * abs(wide[np.isfinite(wide)]).max(initial=0)].max(initial=0)


def assert_values(case, found):
    """Where sums cancel, two float32 results need not be close. Then, as in PyTorch's tests of its
    decompositions, ours may be as far from the float64 result as its own is, plus the tolerance."""
    for at, (ours, theirs) in enumerate(zip(found, case.expected, strict=True)):
        rtol, atol = tolerances(case.op, theirs.dtype if is_tensor(theirs) else torch.float32)
        close = is_close(ours, as_array(theirs), rtol, atol)
        if not close.all() and ours.dtype == np.float32:
            wide = as_array(case.reference(widened=True)[at])
            close |= is_close(ours, wide, rtol, atol + rounding_error(as_array(theirs), wide))
        kind = "result" if at < len(found) - len(case.sources) else "gradient"
        assert close.all(), (
            f"{kind} {at} differs in {(~close).sum()} of {close.size}: "
            f"{ours[~close][:4]}, not {as_array(theirs)[~close][:4]}"
        )


def statistics(case, arrays):
    """Of one draw: each array, its norm, which shows how its elements move together, and a sum
    which shows whether the gradients come from the same draw as the results."""
    arrays = [as_array(x).astype(float) for x in arrays]
    gradients = zip(case.sources, arrays[len(arrays) - len(case.sources) :], strict=True)
    forward = sum((arrays[at] * as_array(seed)).sum() for at, seed in case.seeds.items())
    backward = sum((g * as_array(case.tensors[at])).sum() for at, g in gradients)
    return [*arrays, *(abs(x).sum() for x in arrays), np.float64(forward - backward)]


def assert_alike(ours, theirs, name):
    """Each has a row for a draw. Ours must lie below PyTorch's quantiles as often as its other
    draws do: in each element, and in all of them together."""
    pilot, theirs = theirs[:RUNS], theirs[RUNS:]
    margin = 1e-3 * (1 + abs(np.nan_to_num(pilot))).mean(0)  # so that rounding moves no atom
    for level in np.quantile(pilot, [0.1, 0.3, 0.5, 0.7, 0.9], 0, method="nearest"):
        for bound in (level - margin, level + margin):
            hits = [np.column_stack([x <= bound, (x <= bound).mean(1)]) for x in (ours, theirs)]
            gap = abs(hits[0].mean(0) - hits[1].mean(0))
            deviation = np.sqrt(2 * np.concatenate(hits).var(0) / RUNS)
            assert (gap <= SIGMAS * deviation).all(), f"{name} is off by {gap.max()}"


def assert_distribution(case, draws):
    """Our generator is not PyTorch's, so only the distributions can be the same."""
    found = zip(*(statistics(case, arrays) for arrays in draws), strict=True)
    expected = zip(*(statistics(case, case.reference()) for _ in range(2 * RUNS)), strict=True)
    for at, pair in enumerate(zip(found, expected, strict=True)):
        ours, theirs = (np.stack(x).reshape(len(x), x[0].size) for x in pair)
        if ours.size:
            middle = np.median(theirs[:RUNS], 0)
            assert_alike(ours, theirs, f"statistic {at}")
            assert_alike(abs(ours - middle), abs(theirs - middle), f"the spread of statistic {at}")


def judge_cases(cases):
    """An outcome for each. If they cannot be run together, each is tried alone."""
    try:
        run = imported(cases)
        draws = [run() for _ in range(RUNS if any(case.draws for case in cases) else 1)]
    except Exception as error:
        if len(cases) > 1:
            return [judge_cases([case])[0] for case in cases]
        if isinstance(error, og.Error) and re.match(REFUSAL, error.message):
            return [Outcome("refused", " ".join(error.message.split("\ntorch.c")[0].split())[:250])]
        if isinstance(error, og.Error) and (failure := failure_of_export(cases)):
            return [Outcome("refused", f"the exported graph fails in PyTorch too: {failure}")]
        return [Outcome("crashed", traceback.format_exc(-3))]
    return [compare(case, [found[at] for found in draws]) for at, case in enumerate(cases)]


def failure_of_export(cases):
    """`torch.export` records a few assertions that are false, which we then keep."""
    tensors = tuple(x.detach() for case in cases for x in case.copies())
    try:
        torch.export.export(Batch(cases), tensors).module()(*tensors)
    except RuntimeError as error:
        return str(error) if "Runtime assertion failed" in str(error) else None
    return None


def compare(case, draws):
    try:
        assert_types(case, draws[0])
        if re.fullmatch(UNINITIALISED, case.op.full_name):
            return Outcome("unchecked")
        if case.draws:
            assert_distribution(case, draws)
        else:
            assert_values(case, draws[0])
    except AssertionError as error:
        return Outcome("wrong", str(error))
    return Outcome("right")


def cases_of(op, dtype, most):
    """The op's samples, or `most` that are spread evenly over them."""
    has_gradient = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    has_gradient &= dtype.is_floating_point
    torch.manual_seed(0)
    samples = list(op.sample_inputs("cpu", dtype, requires_grad=has_gradient))
    if most and len(samples) > most:
        samples = [samples[at] for at in np.linspace(0, len(samples) - 1, most, dtype=int)]
    return [Case(op, sample) for sample in samples]


def judge_dtype(op, dtype, most):
    """Each sample's outcome. One that PyTorch itself cannot run counts as refused."""
    cases, outcomes = [], []
    for case in cases_of(op, dtype, most):
        try:
            case.prepare()
            cases.append(case)
        except Exception as error:
            outcomes.append(Outcome("refused", f"PyTorch cannot run it: {error!r:.200}"))
    for start in range(0, len(cases), BATCH):
        batch = cases[start : start + BATCH]
        for case, (verdict, detail) in zip(batch, judge_cases(batch), strict=True):
            outcomes.append(Outcome(verdict, f"{detail}\n    in {dtype} {case.text:.400}"))
    return outcomes


def judge(name, most=None, most_others=None):
    """The op's outcome, and how many samples had each verdict."""
    op = OPS[name]
    supported = op.supported_dtypes("cpu")
    first, *others = [x for x in DTYPES if x in supported] or [min(supported, key=str)]
    # That wrapper seeds the generator before each call, which would make all draws the same.
    unseeded = mock.patch.object(definitions, "wrapper_set_seed", lambda f, *a, **k: f(*a, **k))
    with unseeded, warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        outcomes = judge_dtype(op, first, most)
        for dtype in others if most_others != 0 else ():
            outcomes += judge_dtype(op, dtype, most_others)
    counts = Counter(x.verdict for x in outcomes)
    verdicts = ("crashed", "wrong", "refused", "unchecked", "right")
    worst = min(outcomes, key=lambda x: verdicts.index(x.verdict))
    if worst.verdict == "refused" and counts["right"]:
        return Outcome("partly", worst.detail), counts
    return worst, counts


def fault(outcome, is_listed):
    """What is amiss, if the op is wrong, crashes, or is not as the list says."""
    if outcome.verdict == "right":
        return None if is_listed else "is right now; run with --update"
    if is_listed or outcome.verdict in ("wrong", "crashed"):
        return f"{outcome.verdict}: {outcome.detail}"
    return None


def summary(verdicts, samples):
    counts = Counter(verdicts)
    return (
        f"{len(verdicts)} ops, with {samples.total()} samples, {samples['right']} of them right\n"
        f"{counts['right']:6} are right in every sample\n"
        f"{counts['partly']:6} are right in some samples, and refused in the others\n"
        f"{counts['refused']:6} are refused\n"
        f"{counts['unchecked']:6} give uninitialised memory, in the right shape and dtype\n"
        f"{counts['wrong']:6} are wrong\n"
        f"{counts['crashed']:6} crash"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run the ops that match it")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--samples", type=int, help="the most for an op in its first dtype")
    parser.add_argument("--other-samples", type=int, default=8, help="in each other dtype")
    parser.add_argument("--update", action="store_true", help="list the ops that are right now too")
    parser.add_argument("--verbose", action="store_true", help="give each op's outcome")
    options = parser.parse_args()
    names = [name for name in OPS if re.search(options.pattern, name)]
    listed, verdicts, samples, faults = set(LISTED.read_text("utf-8").split()), [], Counter(), []
    judging = partial(judge, most=options.samples, most_others=options.other_samples)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(prefix="opgraph-kernels-") as folder:
        os.environ.setdefault("OPGRAPH_CACHE_DIR", folder)
        with ProcessPoolExecutor(options.workers, multiprocessing.get_context("fork")) as pool:
            for name, (outcome, counts) in zip(names, pool.map(judging, names), strict=True):
                verdicts.append(outcome.verdict)
                samples += counts
                if options.update and outcome.verdict == "right":
                    listed.add(name)
                if problem := fault(outcome, name in listed):
                    faults.append(f"{name}: {problem}")
                if options.verbose:
                    detail = "" if outcome.verdict == "right" else outcome.detail
                    print(f"{name}: {outcome.verdict} {dict(counts)} {detail}", flush=True)
    if options.update:
        LISTED.write_text("".join(f"{name}\n" for name in sorted(listed)), "utf-8")
    print(*faults, summary(verdicts, samples), sep="\n")
    return bool(faults or not names)


if __name__ == "__main__":
    sys.exit(main())
