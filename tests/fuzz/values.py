"""Holds the values of one run to those of float64, and its gradients to finite differences."""

import math
from functools import cached_property

import numpy as np

import opgraph as og
from opgraph.compiler.passes.selection import decompose
from opgraph.compiler.passes.trimming import trim
from opgraph.executor.plan import Plan
from opgraph.framework.liveness import needed_ops
from opgraph.framework.rewrite import prune
from opgraph.framework.runtime.interpreter import Run
from opgraph.framework.types.dtypes import is_float

from .rounding import Ball, Undecided, distance, unit, wide
from .runs import BoundedRun, Float64Run, ShakenRun

AS_CLOSE = 8  # The largest error in a tensor may be this many times the uncompiled one.
SHAKES = 8
DIFFERENCE = 1e-6


class Step:
    """One run of a program, from the state that its scope holds now."""

    def __init__(self, program, feed, fetches, number):
        self.plan, self.feed, self._number = Plan(program, fetches), feed, number
        self._state = {x: program.scope[x] for x in program.states()}
        self._count, program.runs = program.scope.step, number
        self._key = self.plan.key(program.scope)

    def outcome(self, executor, program, scope):
        """The fetches and the state afterwards, by name; or the refusal."""
        names, program.runs = [x.name for x in self.plan.fetches], self._number
        try:
            results = executor.run(program, self.feed, names, scope)
        except og.Error as error:
            if "a fault of the compiler" in str(error):
                raise
            return error
        after = {f"the new {x.name}": scope[x.name] for x in self.plan.states}
        return dict(zip(names, results, strict=True)) | after

    def uncompiled(self):
        scope = og.Scope()
        scope.update(self._state)
        scope.step = self._count
        return self.outcome(og.Executor(compile=False), self.plan.program, scope)

    def is_sound_if_pruned(self):
        """The reference kernels compute all inputs and outputs of a loop or a composite."""
        plan, (feed, sizes) = self.plan, self._checked
        sources = [*plan.inputs, *plan.states]
        graph = trim(decompose(prune(plan.program.global_block(), sources, plan.fetches)))
        try:
            Run(self._key, dict(sizes)).call(graph, [(feed | self._state)[x] for x in sources])
        except og.Error:
            return False
        return True

    @cached_property
    def _checked(self):
        return self.plan.check(self.feed)

    def sources(self):
        return {x: wide(array) for x, array in (self._checked[0] | self._state).items()}

    def new_run(self, kind, **options):
        return kind(self._key, dict(self._checked[1]), **options)

    def in_float64(self, kind, wrap=np.asarray, **options):
        """The outcome on a kind of run from runs.py."""
        run, values = self.new_run(kind, **options), {x: wrap(a) for x, a in self.sources().items()}
        results = run.evaluate(self.plan.ops, dict(values), self.plan.fetches)
        after = {f"the new {x.name}": run.writes.get(x, values[x]) for x in self.plan.states}
        return {x.name: y for x, y in zip(self.plan.fetches, results, strict=True)} | after

    @cached_property
    def shaken(self):
        generator = np.random.default_rng(0)
        return [self.in_float64(ShakenRun, generator=generator) for _ in range(SHAKES)]


def check_values(step, found, tally):
    expected = step.uncompiled()
    if isinstance(expected, og.Error) and type(found) is type(expected):
        tally["runs that both paths refuse"] += 1
        return
    if isinstance(expected, og.Error) and isinstance(found, dict) and step.is_sound_if_pruned():
        tally["runs that uncompiled refuses for a value that nothing needs"] += 1
        return
    try:
        balls = step.in_float64(BoundedRun, Ball.of)
    except Undecided:
        tally["runs whose course depends on rounding"] += 1
        return
    except og.Error as error:
        balls = error
    outcomes = {"compiled": found, "uncompiled": expected, "in float64": balls}
    refusals = {path: x for path, x in outcomes.items() if isinstance(x, og.Error)}
    assert not refusals, f"only some paths refuse: {refusals}"
    for name, ball in balls.items():
        assert found[name].dtype == expected[name].dtype, name
        theirs = error_within(expected[name], ball, f"uncompiled, {name}")
        ours = error_within(found[name], ball, f"compiled, {name}")
        size = np.abs(ball.mid[np.isfinite(ball.mid)].astype(float)).max(initial=0)
        if ours and ours > AS_CLOSE * max(theirs, unit(found[name].dtype) * size):
            # The reference kernels sum in float64, or were lucky. Ask what rounding tends to do.
            usual = max(_largest_error(outcome[name], ball) for outcome in step.shaken)
            assert ours <= 2 * usual, f"{name} is off by {ours:.3g}, and uncompiled by {theirs:.3g}"
            tally["tensors that are further off than uncompiled, as their sums explain"] += 1
        tally[f"tensors {_sharpness(ball, size)}"] += 1
        if ours and theirs:
            tally["tensors that round on both paths"] += 1
            tally["log2 of their compiled over uncompiled errors"] += math.log2(ours / theirs)
    tally["runs that agree with float64"] += 1


def error_within(array, ball, what):
    """The largest error. Each element must lie in its ball, or be its NaN or its infinity."""
    assert array.shape == ball.mid.shape, f"{what} has the shape {array.shape}"
    wrong = ~(distance(wide(array), ball.mid) <= ball.radius) & ~np.isnan(ball.radius)
    at = tuple(map(int, np.argwhere(wrong)[0])) if wrong.any() else None
    assert at is None, (
        f"{what}: {wrong.sum()} of {wrong.size} are wrong; "
        f"at {at}, {array[at]} for {ball.mid[at]} +- {ball.radius[at]:.3g}"
    )
    return _largest_error(array, ball)


def _largest_error(array, ball):
    if array.shape != ball.mid.shape:
        return 0.0
    errors = np.nan_to_num(distance(wide(array), ball.mid), nan=np.inf)
    return float(errors[ball.radius > 0].max(initial=0))


def _sharpness(ball, size):
    if not ball.radius.any():
        return "held to the exact value"
    tight = np.mean(ball.radius <= 1e-3 * size) >= 0.9
    return "bounded within 0.1%" if tight else "bounded more loosely"


def check_gradients(step, derivatives, tally):
    """In float64, along a random direction, at a point beside the feed, where no kink lies."""
    generator = np.random.default_rng(0)
    for derivative in derivatives:
        try:
            agree = _gradients_agree(step, derivative, generator)
        except og.Error:
            agree = False
        tally[f"gradients that {'match' if agree else 'have no'} finite differences"] += 1


def _gradients_agree(step, derivative, generator):
    point = {
        x: np.asarray(a + generator.uniform(0.01, 0.02, a.shape)) if is_float(x.dtype) else a
        for x, a in step.sources().items()
    }
    moving = {x: g for x, g in derivative.gradients.items() if x in point}
    direction = {x: generator.standard_normal(point[x].shape) for x in moving}
    reached = {x: g for x, g in moving.items() if g is not None}

    def at(distance, *outputs):
        moved = {x: np.asarray(point[x] + distance * way) for x, way in direction.items()}
        block = step.plan.program.global_block()
        ops = needed_ops([op for op in block.ops if not op.writes_state], outputs)
        return step.new_run(Float64Run).evaluate(ops, point | moved, outputs)

    loss, *gradients = at(0, derivative.loss, *reached.values())
    terms = [g * direction[x] for x, g in zip(reached, gradients, strict=True)]
    slope, scale = sum(x.sum() for x in terms), math.sqrt(sum(np.sum(x * x) for x in terms))
    ahead, behind = ((at(h, derivative.loss)[0] - loss) / h for h in (DIFFERENCE, -DIFFERENCE))
    # Constants in the rules are only as exact as their dtype.
    expected, noise = (ahead + behind) / 2, 1e-7 * (1 + abs(loss))
    tolerance = 1e-4 * scale + noise
    is_smooth = abs(ahead - behind) <= min(tolerance, 1e-2 * abs(expected) + noise)
    if not (is_smooth and np.isfinite([slope, tolerance]).all()):
        return False
    assert abs(slope - expected) <= 10 * tolerance, (
        f"the gradient of {derivative.loss.name} is {slope}, but differences give {expected}"
    )
    return True
