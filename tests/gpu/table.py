"""The op table's rows as programs, in batches whose kernels are compiled together."""

from op_table import Case, rows
from op_table.harness import Built, declared_shapes, dtypes_of, in_dtype

from .devices import kernel_texts

CASES = list(rows(Case).items())
BATCHES = [dict(CASES[start : start + 20]) for start in range(0, len(CASES), 20)]


def programs_of(case):
    """Each distinct program of a row, with its outputs and gradients, and the inputs to try."""
    first, *wider = dtypes_of(case)
    variants = [(first, bool(case.named), [case.inputs, *case.edges])]
    variants += [(dtype, False, [case.inputs]) for dtype in wider]
    programs = {}
    for dtype, named, samples in variants:
        for arrays in (in_dtype(sample, dtype) for sample in samples):
            key = declared_shapes(case, arrays, named), tuple(x.dtype for x in arrays)
            if key not in programs:
                built = Built(case, arrays, named)
                programs[key] = built, built.outputs + built.differentiate(built.outputs)[1], []
            programs[key][2].append(arrays)
    return list(programs.values())


def texts_of(programs):
    return [text for built, fetches, _ in programs for text in kernel_texts(built.program, fetches)]
