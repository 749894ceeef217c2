"""Holds `jvp`, `vmap` and recomputation on a sketch's program to what they are defined by."""

import random
import re
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
from op_table.harness import op_types
from verifying import plans_of, verify_every_pass

import opgraph as og
from opgraph.compiler.ir.loops import all_steps
from opgraph.compiler.transforms.vmap import _mapped
from opgraph.framework.liveness import all_ops, needed_ops
from opgraph.framework.rewrite import replay_ops
from opgraph.framework.types.dims import Dim, symbols_of
from opgraph.framework.types.dtypes import is_float
from opgraph.ops.control.loops import LoopOp

from .check import Runner, _debug_mode, runs_of, settings_of
from .generator import Generator, draw
from .rounding import wide
from .runs import Float64Run
from .values import Step, check_values


def check_transforms(sketch):
    """Raises at a fault, and else gives the tally."""
    verify_every_pass()
    tally = Counter()
    with settings_of(sketch), np.errstate(all="ignore"):
        for check in (_check_jvp, _check_vmap, _check_recompute):
            try:
                check(sketch, tally)
            except (og.ShapeError, og.GradientError) as error:
                if not re.search("padding that leaves nothing|the complete Q", str(error)):
                    raise
                tally["no gradient: a convolution of an empty image, or a complete Q"] += 1
    return tally


def _in_float64(step, outputs, changes=()):
    ops = [op for op in step.plan.program.global_block().ops if not op.writes_state]
    values = step.sources() | dict(changes)
    return step.new_run(Float64Run).evaluate(needed_ops(ops, outputs), values, outputs)


def _check_compiled(program, feed, fetches, tally):
    step = Step(program, feed, fetches, 0)
    check_values(step, Runner(program, og.Executor(threads=1), _debug_mode).run(step), tally)


def _is_close(found, expected):
    """Both are float64, but constants in rules are only as exact as their own dtype."""
    assert found.shape == expected.shape
    size = np.abs(expected[np.isfinite(expected)].astype(float)).max(initial=0)
    return np.allclose(found * 1.0, expected * 1.0, 1e-6, 1e-6 * size + 1e-9, equal_nan=True)


def _check_jvp(sketch, tally):
    """For any `g` and `t`, `g . jvp(t)` equals `gradients(g) . t`."""
    made = Generator(sketch)
    feed, fetches, _ = next(runs_of(made))
    sources = [*made.program.inputs(), *made.program.states()]
    targets, inputs = ([x for x in side if is_float(x.dtype)] for side in (fetches, sources))
    # A gradient that is scaled on purpose is no derivative, and a tangent passes it unchanged.
    if not (targets and inputs) or "scale_gradient" in op_types(made.program.global_block().ops):
        return
    with og.program_guard(made.program):
        scale = og.create_global_var([], 1.0)
        cotangents, tangents = (
            [(og.rand_like(x) - 0.25) * og.cast(scale, x.dtype) for x in side]
            for side in (targets, inputs)
        )
        pushed = og.jvp(targets, inputs, tangents)
        pulled = og.gradients(targets, inputs, cotangents)
    pairs = [*zip(cotangents, pushed, strict=True)]
    pairs += [(t, g) for t, g in zip(tangents, pulled, strict=True) if g is not None]
    factors = [x for pair in pairs for x in pair]

    def terms(by):
        step = Step(made.program, feed, factors, 0)
        found = _in_float64(step, factors, {scale: np.array(by)})
        return [x * y / by**2 for x, y in zip(found[::2], found[1::2], strict=True)]

    with suppress(og.Error):
        found, again = terms(1.0), terms(0.7)  # These differ by rounding alone.
        sums = list(map(np.sum, found))
        forward, backward = sum(sums[: len(pushed)]), sum(sums[len(pushed) :])
        bound = 1e-9 * (size := sum(np.abs(x).sum() for x in found)) + 1e-9
        if sum(np.abs(x - y).sum() for x, y in zip(found, again, strict=True)) > bound / 100:
            tally["jvp: lost to cancellation, even in float64"] += 1
        elif np.isfinite(size):
            assert abs(forward - backward) <= bound, f"jvp: {forward} for {backward}"
            tally["jvp: agrees with gradients" + " at 0" * (not size)] += 1
    _check_compiled(made.program, feed, pushed, tally)


def _check_vmap(sketch, tally):
    """Some inputs get rows. The gradient for a shared one is the sum of the rows' gradients."""
    made, chance = Generator(sketch), random.Random(sketch.seed)
    (feed, fetches, _), block = next(runs_of(made)), made.program.global_block()
    ops = needed_ops([op for op in block.ops if not op.writes_state], fetches)
    read = {x for op in ops for x in op.inputs}.union(fetches)
    sources = [x for x in block.sources() if x in read]
    specs, rows = made.inputs | made.stored, chance.choice([1, 2, 3, 5])
    named = {size.name for x in made.program.inputs() for size in x.shape if isinstance(size, Dim)}
    if symbols_of(size for x in (*fetches, *made.program.inputs()) for size in x.shape) - named:
        return
    drawn = [x for x in sources if x.name in specs]
    if not (mapped := [x for x in drawn if chance.random() < 0.6] or drawn[:1]):
        return
    generator = np.random.default_rng(sketch.seed)
    stacks = {
        x: np.stack([draw(generator, specs[x.name], made.dims) for _ in range(rows)])
        for x in mapped
    }

    def function(*row):
        given = {x: x for x in sources} | dict(zip(mapped, row, strict=True))
        return replay_ops(ops, given, fetches)

    with og.program_guard(made.program):
        count = "rows" if chance.random() < 0.5 else rows
        inputs = [og.data(f"{x.name}.rows", [count, *x.shape], x.dtype) for x in mapped]
        try:  # With the same draws in each row, a loop can repeat them.
            found = _mapped(function, inputs, same_draws=True)
        except og.ShapeError as error:
            assert "differs from row to row" in str(error) and any(x.binds for x in all_ops(ops))
            tally["vmap: refused, since rows would differ in size"] += 1
            return
        floats = [at for at, x in enumerate(fetches) if is_float(x.dtype)]
        asked = {
            x: y
            for x, y in (
                dict(zip(sources, sources, strict=True)) | dict(zip(mapped, inputs, strict=True))
            ).items()
            if is_float(x.dtype)
        }
        singles = batched = []
        if floats and asked and "scale_gradient" not in op_types(ops):  # It looks at the target.
            singles = og.gradients([og.sin(fetches[at]) for at in floats], list(asked))
            batched = og.gradients([og.sin(found[at]) for at in floats], list(asked.values()))
    gradients = [
        (x, g, h) for x, g, h in zip(asked, singles, batched, strict=False) if g is not None
    ]
    assert all(h is not None for _, _, h in gradients)
    feed |= {y.name: stacks[x] for x, y in zip(mapped, inputs, strict=True)}
    outputs = [*found, *(h for _, _, h in gradients)]
    step = Step(made.program, feed, outputs, 0)
    wanted = [*fetches, *(g for _, g, _ in gradients)]

    def looped(scale):
        stacked = {x: wide(a) * scale if is_float(x.dtype) else a for x, a in stacks.items()}
        each = ({x: a[row, ...] for x, a in stacked.items()} for row in range(rows))
        return list(zip(*(_in_float64(step, wanted, row) for row in each), strict=True))

    try:
        loop = looped(1)
    except og.Error:
        tally["vmap: a row is refused"] += 1
        return
    is_summed = [False] * len(found) + [x not in stacks for x, _, _ in gradients]
    found = zip(outputs, _in_float64(step, outputs), loop, is_summed, strict=True)
    for at, (x, value, each, summed) in enumerate(found):
        if summed and not np.isfinite(each).all():  # Where 0 meets an infinity, the order decides.
            continue
        expected = np.sum(each, 0) if summed else np.stack(each)
        if not _is_close(value, expected):
            # It is excused only if the loop differs as much when its inputs' last bits change.
            assert not _is_close(np.stack(looped(1 + 2**-50)[at]), np.stack(each)), (
                f"vmap: {x.name}"
            )
            tally["vmap: lost to cancellation, even in float64"] += 1
            return
    tally["vmap: agrees with a loop"] += 1
    _check_compiled(made.program, feed, outputs, tally)


class _Recomputing(Generator):
    """Builds the same program, with most steps and most runs of steps in `recompute`."""

    def __init__(self, sketch):
        self._chance = random.Random(sketch.seed)
        super().__init__(sketch)

    def _maybe(self, build, argument):
        og.recompute(build, argument) if self._chance.random() < 0.7 else build(argument)

    def grow(self, count):
        self._maybe(super().grow, count)

    def _attempt(self, recipe):
        self._maybe(super()._attempt, recipe)


def _kernels(program):
    plans = (x for x in plans_of(program) if hasattr(x, "loops"))
    return sum(len(list(all_steps(plan.loops.steps))) for plan in plans)


def _outcome(made, executor):
    feed, fetches, _ = next(runs_of(made))
    step = Step(made.program, feed, fetches, 0)
    return step, Runner(made.program, executor, _debug_mode).run(step)


def _check_recompute(sketch, tally):
    """The same bits with `recompute` and in the least memory. In loops, sums may round anew."""
    sketch = replace(sketch, traits=(*sketch.traits, "gradients"))
    plain, marked, limited = Generator(sketch), _Recomputing(sketch), Generator(sketch)
    step, expected = _outcome(plain, og.Executor(threads=1))
    if isinstance(expected, og.Error):
        return
    refusal = _outcome(Generator(sketch), og.Executor(memory_limit=0))[1]
    least = int(told[1]) if (told := re.search(r"at least (\d+) bytes", str(refusal))) else 0
    has_loop = any(isinstance(op, LoopOp) for op in all_ops(step.plan.ops))
    for what, made, limit in (("recompute", marked, None), ("memory_limit", limited, least)):
        own, found = _outcome(made, og.Executor(threads=2, memory_limit=limit))
        if isinstance(found, og.DeviceError) and re.search("now that|the plain one", str(found)):
            continue
        assert not isinstance(found, og.Error), f"{what}: {found}"
        pairs = zip(found.values(), expected.values(), strict=True)
        if all(x.tobytes() == y.tobytes() for x, y in pairs):
            repeats = _kernels(made.program) > _kernels(plain.program)
            tally[f"{what}: the same bits{', with repeated kernels' * repeats}"] += 1
        else:
            assert has_loop, f"{what} changes bits"
            check_values(own, found, tally)
            tally[f"{what}: a loop agrees to rounding"] += 1
    if has_loop:
        with mock.patch.object(og, "scan", partial(og.scan, recompute=True)):
            chunked = Generator(sketch)
        (own, found), fresh = _outcome(chunked, og.Executor(threads=1)), Generator(sketch)
        check_values(own, found, tally)
        first = Step(fresh.program, own.feed, fresh.fetch_lists[0], 0)
        with suppress(og.Error):
            for pair in zip(*(_in_float64(x, x.plan.fetches) for x in (own, first)), strict=True):
                assert _is_close(*pair), "scan with recompute"
            tally["scan with recompute: agrees with one without"] += 1
