"""Saves a trained program that has every op, with the values that it gives, in a new folder.

Later releases must read these files, so a folder is never written again. For a new format version,
or for new ops, add one: `python -P tests/saved/write.py NAME`.
"""

import gzip
import json
import math
import sys
from pathlib import Path

import numpy as np

import opgraph as og

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent))

from op_table import Case, normal, rows  # noqa: E402
from op_table.harness import Built, as_list, in_dtype  # noqa: E402


def features_of(ops):
    """Each op type, and each attribute that is not at its default."""
    found = set()
    for op in ops:
        found.add(op.type)
        for name, value in op.attributes.items():
            if repr(value) != repr(getattr(type(op), name, ...)):
                found.add(f"{op.type}.{name}")
        found.update(*(features_of(block.ops) for block in op.blocks()))
    return found


def chosen_rows():
    """Small rows of the op table that have all of its features between them."""
    candidates = []
    for key, case in rows(Case).items():
        built = Built(case, in_dtype(case.inputs, "float32"), named=bool(case.named))
        if case.covers:
            built.differentiate(built.outputs, weighted=False)
        ops = built.program.global_block().ops
        sizes = [np.size(x) for x in case.inputs]
        sizes += [math.prod(n for n in x.shape if isinstance(n, int)) for x in built.outputs]
        if max(sizes) <= 500:
            candidates.append((30 * len(ops) + sum(sizes), key, case, features_of(ops)))
    seen = set()
    for _, _, case, features in sorted(candidates, key=lambda candidate: candidate[:2]):
        if not features <= seen:
            seen |= features
            yield case


def add_row(case, feed):
    inputs = []
    for position, array in enumerate(in_dtype(case.inputs, "float32")):
        is_named = position in case.named and array.ndim
        shape = (f"n{len(feed) - position}", *array.shape[1:]) if is_named else array.shape
        inputs.append(og.data(f"x{len(feed)}", shape, array.dtype))
        feed[inputs[-1].name] = array
    outputs = as_list(case.build(*inputs))
    floats = [[x for x in side if x.dtype.kind == "f"] for side in (outputs, inputs)]
    if case.covers and all(floats):
        outputs += [g for g in og.gradients(*floats) if g is not None]
    return outputs


def add_draws():
    """The table's rows for these are large, since they test distributions."""
    odds = og.constant([[0.2, 0.5, 0.3], [0.6, 0.1, 0.3]])
    draws = [og.rand([4]), og.randn([4], "float64"), og.randint(-3, 90, [4]), og.randperm(6)]
    draws += [og.uniform([4], -2, 5), og.normal(odds, 2.0), og.bernoulli(odds)]
    return [*draws, og.multinomial(odds, 2), og.multinomial(odds, 5, replacement=True)]


def add_training(feed):
    feed |= {"images": normal(6, 3).astype("float32"), "labels": np.arange(6) % 2}
    model = og.nn.Sequential(og.nn.Linear(3, 4, False), og.nn.BatchNorm1d(4), og.nn.Dropout(0.25))
    frozen = og.create_parameter([4, 2], "bfloat16", "frozen")
    frozen.trainable = False
    with og.distributed.stage(1):
        logits = og.recompute(model, images := og.data("images", ["batch", 3])) @ frozen
    og.distributed.shard(frozen, 1, "model"), og.distributed.shard(logits, 0, "data")
    loss = og.cross_entropy(logits, og.data("labels", ["batch"], "int64"))
    og.optimizer.Adam(og.optimizer.StepLR(0.1, 2)).minimize(loss)
    average = og.create_global_var([4, 3], 0, name="average")
    og.assign(average, og.lerp(average, og.next_value(model[0].weight), 0.1))
    (tangent,) = og.jvp(logits, images, images)
    return [logits.named("logits").name, loss.named("loss").name, tangent.name]


def write(folder):
    folder.mkdir()
    feed, exe = {}, og.Executor(compile=False)
    with og.program_guard(og.Program(seed=7)) as program:
        fetches = [x for case in chosen_rows() for x in add_row(case, feed)] + add_draws()
        trained = add_training(feed)
    values = {f"feed/{name}": array for name, array in feed.items()}
    for _ in range(3):
        exe.run(program, feed)
    for suffix in ("opg", "pb", "pbtxt"):
        og.save(program, folder / f"model.{suffix}")
    text = folder / "model.pbtxt"
    text.with_suffix(".pbtxt.gz").write_bytes(gzip.compress(text.read_bytes(), mtime=0))
    text.unlink()

    def note(kind, which, names, scope=None):
        found = exe.run(which, feed, names, scope)
        values.update((f"{kind}/{name}", array) for name, array in zip(names, found, strict=True))

    note("fresh", program, trained, og.Scope())
    note("test", program.clone(for_test=True), trained)
    note("step4", program, [*(x.name for x in fetches), *trained])
    note("step5", program, trained)
    text = {name: [str(x.dtype), x.shape, x.ravel().tolist()] for name, x in values.items()}
    (folder / "values.json.gz").write_bytes(gzip.compress(json.dumps(text).encode(), mtime=0))


if __name__ == "__main__":
    write(HERE / sys.argv[1])
