"""Turns a row of the op table into a program, and runs and compares it."""

import numpy as np

import opgraph as og
from opgraph.executor.feeds import bind_dims
from opgraph.framework.types.dims import evaluate_shape, symbols_of

from . import normal

TOLERANCE = {"float32": 2e-5, "float64": 1e-10}


def as_list(result):
    return list(result) if isinstance(result, (tuple, list)) else [result]


def in_dtype(inputs, dtype):
    """The inputs as arrays, with `dtype` for float64."""
    arrays = map(np.asarray, inputs)
    return [x.astype(dtype) if x.dtype == np.float64 else x for x in arrays]


def dtypes_of(case):
    varies = any(np.asarray(x).dtype == np.float64 for x in case.inputs)
    return ["float32", "float64"] if varies else ["float64"]


def declared_shapes(row, arrays, named):
    return tuple(
        ("n", *x.shape[1:]) if named and position in row.named and x.ndim else x.shape
        for position, x in enumerate(arrays)
    )


def assert_close(found, expected, what):
    """The same dtype, shape, NaNs and infinities, and values that agree to rounding."""
    found, expected = np.asarray(found), np.asarray(expected)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape), what
    if found.dtype.kind == "f":
        tolerance = TOLERANCE[found.dtype.name]
        np.testing.assert_allclose(found, expected, tolerance, tolerance, err_msg=what)
    else:
        np.testing.assert_array_equal(found, expected, err_msg=what)


def assert_all_close(found, expected, what):
    assert len(found) == len(expected), what
    for position, pair in enumerate(zip(found, expected, strict=True)):
        assert_close(*pair, f"{what} {position}")


def op_types(ops):
    """The types of `ops` and of all that is inside them."""
    return {op.type for op in ops}.union(*(op_types(b.ops) for op in ops for b in op.blocks()))


class Built:
    """The program of a row, for inputs like `arrays`."""

    def __init__(self, row, arrays, named=False):
        self.row = row
        self.program = og.Program(seed=7)
        self.weights = []
        with og.program_guard(self.program):
            shapes = declared_shapes(row, arrays, named)
            self.inputs = [og.data(f"x{i}", shapes[i], x.dtype) for i, x in enumerate(arrays)]
            self.outputs = as_list(row.build(*self.inputs))
        self.active = [
            position
            for position, x in enumerate(arrays)
            if x.dtype.kind == "f" and position not in getattr(row, "fixed", ())
        ]

    def differentiate(self, targets, weighted=True):
        """Random cotangents for the float `targets`, and the gradients, 0 where not reached."""
        targets = [x for x in targets if x.dtype.kind == "f"]
        inputs = [self.inputs[position] for position in self.active]
        if not targets or not inputs:
            return [], []
        with og.program_guard(self.program):
            cotangents = [self._cotangent(x) for x in targets] if weighted else None
            found = og.gradients(targets, inputs, cotangents)
            pairs = zip(inputs, found, strict=True)
            return cotangents, [og.zeros(x.shape, x.dtype) if g is None else g for x, g in pairs]

    def _cotangent(self, target):
        if symbols_of(target.shape) - {"n"}:  # Only the run knows its size.
            return og.rand(target.shape, target.dtype) - 0.3
        self.weights.append(og.data(f"weight{len(self.weights)}", target.shape, target.dtype))
        return self.weights[-1]

    def feed(self, arrays):
        feed = {x.name: array for x, array in zip(self.inputs, arrays, strict=True)}
        sizes = bind_dims({x: feed[x.name] for x in self.inputs})
        for seed, x in enumerate(self.weights, 100):
            feed[x.name] = normal(*evaluate_shape(x.shape, sizes), seed=seed)
        return feed

    def run(self, arrays, fetches, compile=False, program=None, executor=None):
        """The fetches from fresh state, with the same random draws every time."""
        program, scope = program or self.program, og.Scope()
        program.runs = 0
        executor, names = executor or og.Executor(compile=compile), [x.name for x in fetches]
        for _ in range(getattr(self.row, "runs", 1)):
            results = executor.run(program, self.feed(arrays), names, scope)
        return results
