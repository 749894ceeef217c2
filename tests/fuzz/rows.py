"""Steps made of the op table's rows. Each registered op has one, so all of them are reached."""

import math

from op_table import Case, rows
from op_table.harness import as_list, in_dtype

from opgraph import cast, clip, constant
from opgraph.framework.types.dtypes import is_float

from .recipes import Unfit, Value

ROWS = rows(Case)


def use_row(g, case):
    """On the program's own values and sizes if the row takes those, and else on its samples."""
    inputs = g.pick([case.inputs, *(case.edges if g.has("specials") else ())])
    samples = in_dtype(inputs, g.float_dtype())
    if "while" in case.name:  # On other values it might never end.
        outputs = case.build(*map(constant, in_dtype(case.inputs, "float32")))
    else:
        outputs = _on_new_inputs(g, case, samples)
    g.is_smooth &= case.smooth and not case.fixed
    outputs = g.random.sample(as_list(outputs), min(len(as_list(outputs)), 2))
    return [Value(x, not is_float(x.dtype)) for x in outputs]


def _on_new_inputs(g, case, samples):
    # Thousands of trips take the checks minutes. A product's gradient is a loop too.
    longest = 400 if "scan" in case.name or "prod" in case.name else math.inf
    try:
        inputs = _fitted(g, samples)
        if any(g.count([size]) > longest for x in inputs for size in x.shape):
            raise Unfit
        return case.build(*inputs)
    except Exception:  # A row is written for its own shapes, and may break on others in any way.
        length = g.size() if case.named and g.chance(0.5) else None
        length = length if length and g.count([length]) <= longest else None
        shapes = [
            (length, *x.shape[1:]) if length and at in case.named and x.size else x.shape
            for at, x in enumerate(samples)
        ]
        return case.build(*map(g.like, samples, shapes))


def _fitted(g, samples):
    """A value of the program for the first sample, and inputs whose sizes follow from it."""
    first = samples[0]
    if not all(x.size for x in samples) or g.chance(0.15):
        raise Unfit
    alike = all(x.shape == first.shape for x in samples) and g.chance(0.7)
    if not is_float(first.dtype):
        shape = g.operand().shape
        return [g.like(x, shape if alike else x.shape) for x in samples]
    a = g.operand(lambda value: value.is_float and (alike or len(value.shape) == first.ndim))
    sizes = dict(zip(first.shape, a.shape, strict=False))
    x = cast(a.x, first.dtype)
    if (low := float(first.min())) > -1:  # It is likely the edge of the op's domain.
        x = clip(x, low, float(first.max()))
    shapes = [a.shape if alike else [sizes.get(n, n) for n in y.shape] for y in samples]
    return [x, *map(g.like, samples[1:], shapes[1:])]
