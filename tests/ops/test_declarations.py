"""What ops declare for the passes is true of their kernels, in every row of the op table."""

import numpy as np
import pytest
from op_table import Case, rows
from op_table.harness import Built, in_dtype

from opgraph.compiler.passes.selection import decompose
from opgraph.executor.feeds import bind_dims
from opgraph.framework.rewrite import prune
from opgraph.framework.runtime.interpreter import Run

COMBINERS = {"add": np.add, "multiply": np.multiply, "maximum": np.maximum, "minimum": np.minimum}


@pytest.fixture(scope="module")
def calls():
    """Primitives with their arguments and results, a few of each type and dtype."""
    found = {}

    class Recording(Run):
        def apply(self, op, arrays):
            results = super().apply(op, arrays)
            is_plain = all(x.size and np.isfinite(x).all() for x in (*arrays, *results))
            alike = found.setdefault((op.type, *(x.dtype for x in results)), [])
            if is_plain and not op.symbols and len(alike) < 25:
                alike.append((op, arrays, results))
            return results

    for case in rows(Case).values():
        built = Built(case, arrays := in_dtype(case.inputs, "float64"))
        outputs = [*built.outputs, *built.differentiate(built.outputs, weighted=False)[1]]
        if not built.program.states() and all(x.itemsize != 2 for x in arrays):
            graph = decompose(prune(built.program.global_block(), built.inputs, outputs))
            Recording(0, bind_dims(dict(zip(built.inputs, arrays, strict=True)))).call(
                graph, arrays
            )
    return [call for group in found.values() for call in group]


def computed(op, arrays):
    return [np.asarray(x) for x in op.run(Run(), arrays)]


def test_an_op_is_linear_in_the_inputs_that_it_says(calls):
    generator, checked = np.random.default_rng(0), set()
    for op, arrays, results in calls:
        for group in op.linear_inputs if all(x.dtype == "float64" for x in results) else ():
            others = [
                generator.normal(size=x.shape) if at in group else x for at, x in enumerate(arrays)
            ]
            mixed = [
                3 * x - y if at in group else x
                for at, (x, y) in enumerate(zip(arrays, others, strict=True))
            ]
            for found, x, y in zip(computed(op, mixed), results, computed(op, others), strict=True):
                np.testing.assert_allclose(found, 3 * x - y, 1e-6, 1e-6, err_msg=str(op))
            checked.add(op.type)
    assert checked >= {"add", "divide", "where", "contract", "scatter", "fold", "split", "cumsum"}


def test_the_positions_along_a_label_are_independent(calls):
    """Turning the inputs round along a label turns the output round, or leaves it if combined."""
    checked = set()
    for op, arrays, results in calls:
        labels = op.axis_labels()
        for label in {x for own in labels.inputs for x in own} - {None} if labels else ():
            sides = [
                *zip(arrays, labels.inputs, strict=True),
                *((x, labels.output) for x in results),
            ]
            sizes = {x.shape[list(own).index(label)] for x, own in sides if label in own}
            if len(sizes) == 1 and (label in labels.output or labels.combiner):
                turned = [
                    np.roll(x, 1, list(own).index(label)) if label in own else x for x, own in sides
                ]
                found = computed(op, turned[: len(arrays)])
                for x, y in zip(found, turned[len(arrays) :], strict=True):
                    np.testing.assert_allclose(x * 1.0, y * 1.0, 1e-6, 1e-6, err_msg=str(op))
                checked.add(op.type)
    assert checked >= {"exp", "sum", "transpose", "gather", "scatter", "unfold", "argsort", "slice"}


def test_a_reduction_names_its_combiner(calls):
    reductions = [call for call in calls if "axes" in call[0].attributes and call[0].axes]
    for op, (x,), (result,) in reductions:
        combined = COMBINERS[op.axis_labels().combiner].reduce(x, op.axes, keepdims=op.keepdims)
        np.testing.assert_allclose(combined * 1.0, result * 1.0, 1e-5, 1e-5)
    assert {op.type for op, *_ in reductions} == {"sum", "prod", "max", "min"}


def test_a_view_gives_only_elements_of_its_input(calls):
    views = [call for call in calls if call[0].is_view]
    for op, arrays, results in views:
        allowed = [*arrays[0].ravel(), getattr(op, "value", arrays[0].flat[0])]
        assert all(np.isin(x, allowed).all() for x in results), op
    assert len({op.type for op, *_ in views}) >= 8
