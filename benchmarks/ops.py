"""Time each op of the op table, and its gradient, beside PyTorch, and print the slowest.

A row of the table has tiny inputs. Here they grow to about a million elements, in four ways.
"""

from __future__ import annotations

import argparse
import fnmatch
import math
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from op_table import Case, alike, growing, rows
from op_table.harness import as_list

import opgraph as og

SLOWEST_ALLOWED = 2
KINDS = (*growing.KINDS, "square, float64")

rng = np.random.default_rng(0)


class Timing(NamedTuple):
    ratio: float  # opgraph's time over PyTorch's
    seconds: float
    title: str

    def __str__(self) -> str:
        return f"| {self.title} | {1e3 * self.seconds:.3g} | {self.ratio:.2f} |"


def _layer(name: str, options: Sequence[object], module: Any, *inputs: object) -> object:
    return getattr(torch.nn.functional if module is torch else module, name)(*inputs, *options)


def _beside_the_table() -> Iterator[tuple[Case, list[tuple[int, ...]]]]:
    """Sizes that growing a row does not reach."""
    product = alike("matmul", lambda m, x, y: x @ y, [])
    for m, k, n in [
        (10**6, 3, 3),
        (3, 3, 10**6),
        (3, 10**6, 3),
        (16, 200_000, 16),
        (1, 2048, 2048),
    ]:
        yield product, [(m, k), (k, n)]
    yield product, [(65536, 4, 4), (65536, 4, 4)]
    for shape, k in [((64, 50257), 5), ((10**6,), 10), ((4096, 256), 8), ((16, 65536), 1000)]:
        yield alike(f"topk {k}", lambda m, x, k=k: m.topk(x, k), []), [shape]
    yield alike("cumsum", lambda m, x: m.cumsum(x, 1), []), [(500, 2000)]
    for name, shapes, *options in [
        ("conv2d", [(8, 96, 56, 56), (96, 1, 7, 7)], None, 1, 3, 1, 96),
        ("conv2d", [(8, 128, 56, 56), (128, 4, 3, 3)], None, 1, 1, 1, 32),
        ("conv1d", [(8, 256, 500), (256, 1, 31)], None, 1, 15, 1, 256),
        ("avg_pool2d", [(8, 96, 56, 56)], 5, 1, 2),
        ("grid_sample", [(4, 3, 256, 256), (4, 256, 256, 2)]),
    ]:
        yield alike(f"{name} {options}", partial(_layer, name, options), []), shapes
    for shape, *options in [
        ((10_000,), 10_000, True),
        ((64, 50257), 1, False),
        ((10**5,), 99, False),
    ]:
        yield (
            alike(f"multinomial {options}", lambda m, x, o=options: m.multinomial(x, *o), []),
            [shape],
        )


def _least_time(call: Callable[[], object]) -> float:
    """After a pause in which the other framework's threads fall asleep."""
    time.sleep(0.01)
    times: list[float] = []
    while len(times) < 3 or sum(times) < 0.015:
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return min(times)


def _own_copy(y: torch.Tensor) -> torch.Tensor:
    """PyTorch may give a view, and a fetch is always an array of its own."""
    return y.clone(memory_format=torch.contiguous_format) if y._is_view() else y


def timings(title: str, case: Case, arrays: Sequence[np.ndarray]) -> Iterator[Timing]:
    with og.program_guard(og.Program()) as program:
        inputs = [og.data(f"x{at}", x.shape, x.dtype) for at, x in enumerate(arrays)]
        outputs = as_list(case.build(*inputs))
        if any(
            isinstance(n := math.prod(y.shape), int) and n > growing.MOST_ELEMENTS for y in outputs
        ):
            raise ValueError("its result is too large")
        active = [at for at, x in enumerate(arrays) if x.dtype.kind == "f" and at not in case.fixed]
        floats = [at for at, y in enumerate(outputs) if y.dtype.kind == "f"][:1]
    feed: dict[Any, Any] = dict(zip(inputs, arrays, strict=True))
    tensors, executor, expression = [*map(torch.from_numpy, arrays)], og.Executor(), case.torch
    assert expression is not None

    def forward() -> list[torch.Tensor]:
        found = as_list(expression(torch, *tensors))
        return [y.clone() if any(y is x for x in tensors) else _own_copy(y) for y in found]

    def compared(what: str, fetches: list[og.Variable], theirs: Callable[[], object]) -> Timing:
        calls = [lambda: executor.run(program, feed, fetches), theirs]
        seconds = [*map(_least_time, calls)]
        for _ in range(3 * (seconds[0] > 1.5 * seconds[1])):  # It may have been noise.
            seconds = [*map(min, seconds, map(_least_time, calls))]
        shapes = " ".join(str(list(x.shape)) for x in arrays[:3])
        found = Timing(seconds[0] / seconds[1], seconds[0], f"{title}{what} | {shapes}")
        print(found, file=sys.stderr)
        return found

    expected = forward()
    yield compared("", outputs, forward)
    if not (active and floats and case.smooth):
        return
    sources, (at,) = [tensors[x].requires_grad_() for x in active], floats
    if forward()[at].requires_grad:
        cotangent = torch.rand_like(expected[at])
        with og.program_guard(program):
            feed[g := og.data("g", cotangent.shape, outputs[at].dtype)] = cotangent.numpy()
            gradients = og.gradients(outputs[at], [inputs[x] for x in active], g)

        def both() -> object:
            found = torch.autograd.grad(forward()[at], sources, cotangent, allow_unused=True)
            return [y.clone() if y is cotangent else _own_copy(y) for y in found if y is not None]

        yield compared(
            " and its gradient", [*outputs, *(x for x in gradients if x is not None)], both
        )


def sweep(patterns: Sequence[str]) -> tuple[list[Timing], set[str]]:
    """For each op and kind of shape, the first row that can grow so. Also the ops with none."""
    found: list[Timing] = []
    done: set[tuple[str, str]] = set()
    types: set[str] = set()
    for key, case in rows(Case).items():
        arrays = [np.asarray(x) for x in case.inputs]
        if not (case.torch and arrays and arrays[0].ndim and arrays[0].size):
            continue
        ops = {op for x in patterns for op in fnmatch.filter(growing.types_in(case, arrays), x)}
        types |= ops
        for kind in (kind for kind in KINDS if any((op, kind) not in done for op in ops)):
            for guess in growing.grown(arrays, kind):
                try:
                    found += list(timings(f"{key}, {kind}", case, guess))
                except (og.Error, RuntimeError, ValueError, IndexError):  # The guess does not fit.
                    continue
                done.update((op, kind) for op in ops)
                break
    for case, shapes in _beside_the_table():
        if any(fnmatch.fnmatch(case.name.split()[0], x) for x in patterns):
            found += timings(case.name, case, [rng.random(shape, np.float32) for shape in shapes])
    return found, types - {op for op, _ in done}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", default=["*"], help="types of ops, or patterns of them")
    parser.add_argument("--worst", type=int, default=20, help="how many to print")
    options = parser.parse_args()
    with warnings.catch_warnings(action="ignore"):
        found, left_out = sweep(options.ops)
    print("| op | inputs | ms | times PyTorch's |\n|---|---|--:|--:|")
    for x in sorted(found, reverse=True)[: options.worst]:
        print(x)
    slow = sum(x.ratio > SLOWEST_ALLOWED for x in found)
    median = np.median([x.ratio for x in found])
    print(
        f"\n{slow} of {len(found)} ratios are over {SLOWEST_ALLOWED}; the median is {median:.2f}."
    )
    print(f"No row could grow for: {', '.join(sorted(left_out)) or 'none'}.")


if __name__ == "__main__":
    main()
