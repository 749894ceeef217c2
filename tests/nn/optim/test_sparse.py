"""An embedding's update touches only the rows that were looked up, and gives the dense result."""

import numpy as np
import pytest

import opgraph as og
from opgraph.framework.liveness import needed_ops
from opgraph.optimizer import SGD, Adagrad, Adam, AdamW, StepLR

ROWS = 11
BATCHES = [[[3, 0, 3], [7, 3, 0]], [[5, 5, 5]], np.zeros((0, 3), int), [[10, 3, 1], [2, 4, 6]]]
LOOKUPS = {
    "embedding": lambda ids, table: og.embedding(ids, table, padding_idx=0),
    "twice": lambda ids, table: og.embedding(ids, table) * og.embedding(ids[:, :1] // 2, table),
    "indexing": lambda ids, table: table[ids],
    "mean": lambda ids, table: og.embedding_bag(ids, table),
    "max": lambda ids, table: og.embedding_bag(ids, table, mode="max"),
    "offsets": lambda ids, table: og.embedding_bag(og.flatten(ids), table, [0, 0], mode="sum"),
}
OPTIMIZERS = {
    "sgd": SGD(0.1),
    "sgd-norm": SGD(StepLR(0.5, 2), clip_grad_norm=0.5, maximize=True),
    "sgd-value": SGD(0.1, clip_grad_value=0.4),
    "adagrad": Adagrad(0.1),
    "adagrad-clipped": Adagrad(0.1, 0.1, 0, 0.2, clip_grad_value=0.8, clip_grad_norm=1),
}
CASES = [("twice", name) for name in OPTIMIZERS] + [(name, "adagrad") for name in LOOKUPS]


def build(optimizer, lookup, dense=False):
    with og.program_guard(og.Program()) as program:
        table = og.create_parameter([ROWS, 2], "float64", "table")
        scale = og.create_parameter([2], "float64", "scale", initializer=[1, 2])
        # The reshape hides the table from the optimizer, and changes no value.
        rows = lookup(
            og.data("ids", ["batch", 3], "int64"),
            og.reshape(table, table.shape) if dense else table,
        )
        optimizer.minimize(og.sum(og.sin(rows * scale)))
    return program


def table_sized_ops(program):
    """The ops of a run that give a whole table, but for scatters into state that is assigned."""
    block = program.global_block()
    in_place = [
        value.op
        for state, value in (write.inputs for write in block.writes.values())
        if value.op.type == "scatter" and value.op.inputs[0] is state
    ]
    return [
        op
        for op in needed_ops(block.ops, [])
        if op not in in_place and any(ROWS in x.shape for x in op.outputs)
    ]


@pytest.mark.parametrize(("lookup", "optimizer"), dict.fromkeys(CASES))
def test_sparse_gives_the_dense_result(exe, lookup, optimizer):
    sparse, dense = (build(OPTIMIZERS[optimizer], LOOKUPS[lookup], dense) for dense in (0, 1))
    assert not table_sized_ops(sparse)
    assert table_sized_ops(dense)
    for ids in BATCHES:
        exe.run(sparse, {"ids": ids})
        og.Executor(compile=False).run(dense, {"ids": ids})
        for name in dense.scope:
            np.testing.assert_allclose(sparse.scope[name], dense.scope[name], 1e-12, 1e-15)


@pytest.mark.parametrize(
    "optimizer",
    [SGD(0.1, 0.9), SGD(0.1, weight_decay=0.1), Adagrad(weight_decay=0.1), Adam()],
)
def test_a_rule_that_moves_every_row_stays_dense(optimizer):
    program, exe = build(optimizer, LOOKUPS["embedding"]), og.Executor(compile=False)
    exe.run(program, {"ids": [[1, 1, 1]]})
    before = program.scope["table"]
    exe.run(program, {"ids": [[2, 2, 2]]})
    assert (program.scope["table"][1] != before[1]).all()


def test_a_table_that_is_also_a_matrix_gets_its_whole_gradient(exe):
    program = build(SGD(0.1), lambda ids, table: og.embedding(ids, table) + og.mean(table, 0))
    before = program.scope["table"]
    exe.run(program, {"ids": [[1, 1, 1]]})
    assert (program.scope["table"] != before).all()


@pytest.mark.parametrize("kind", [Adam, AdamW])
def test_lazy_adam_is_adam_on_the_rows_of_the_batch(exe, kind):
    lazy, dense = (
        build(kind(0.1, amsgrad=True, lazy_mode=mode), LOOKUPS["indexing"]) for mode in (1, 0)
    )
    assert not table_sized_ops(lazy)
    for ids in BATCHES:
        before = {name: lazy.scope[name] for name in lazy.scope}
        dense.scope.update(before)
        exe.run(lazy, {"ids": ids})
        og.Executor(compile=False).run(dense, {"ids": ids})
        touched = np.isin(np.arange(ROWS), ids)[:, None]
        for name in (name for name in before if "table" in name):
            expected = np.where(touched, dense.scope[name], before[name])
            np.testing.assert_allclose(lazy.scope[name], expected, 1e-12)


def test_the_dense_gradient_can_still_be_fetched(exe):
    program = build(SGD(1), LOOKUPS["twice"])
    before = program.scope["table"]
    (gradient,) = exe.run(program, {"ids": BATCHES[0]}, ["table@GRAD"])
    np.testing.assert_allclose(program.scope["table"], before - gradient, 1e-12)


def test_a_loaded_program_gets_sparse_updates():
    with og.program_guard(og.Program()) as program:
        og.sum(og.nn.Embedding(ROWS, 2)(og.data("ids", [None], "int64"))).named("loss")
    loaded = og.Program.parse_from_string(program.serialize_to_string())
    Adagrad().minimize(loaded.var("loss"))
    assert loaded.global_block().writes
    assert not table_sized_ops(loaded)


def test_a_bad_id_changes_nothing(exe):
    program = build(Adagrad(0.1), LOOKUPS["embedding"])
    before = {name: program.scope[name] for name in program.scope}
    with pytest.raises(og.RunError, match="out of range"):
        exe.run(program, {"ids": [[1, 2, ROWS]]})
    for name, value in before.items():
        np.testing.assert_array_equal(program.scope[name], value)


def lazily_trained(lookup):
    with og.program_guard(og.Program()) as program:
        table = og.create_parameter([ROWS, 2], name="table", initializer=1)
        rows = lookup(og.data("ids", ["batch"], "int64"), table)
        Adam(0.1, lazy_mode=True).minimize(og.sum(og.nn.Linear(2, 1, weight_initializer=1)(rows)))
    return program


@pytest.mark.filterwarnings("error", "ignore:this CPU has no instructions")
@pytest.mark.parametrize(
    "scaled",
    [
        lambda table: table * 8,
        lambda table: 8 * table / og.linspace(1, 2, ROWS)[:, None],
        lambda table: og.cast(og.tanh(og.cast(table, "float64")), "float32"),
    ],
)
@pytest.mark.parametrize("mixed", [False, True])
def test_lazy_adam_stays_lazy_on_a_scaled_table(exe, scaled, mixed):
    program = lazily_trained(lambda ids, table: og.embedding(ids, scaled(table)))
    for ids in ([3, 3], [5]):
        exe.run(og.amp(program) if mixed else program, {"ids": ids})
    moved = program.scope["table"][:, 0]
    assert np.flatnonzero(moved != 1).tolist() == [3, 5]
    np.testing.assert_allclose(moved[3], 0.9, 1e-6)


@pytest.mark.parametrize(
    "lookup",
    [
        lambda ids, table: table[ids] @ table.T @ table,
        lambda ids, table: og.embedding(ids, og.softmax(table, 0)),
        lambda ids, table: og.cond(ids[0] > 0, lambda: table[ids], lambda: table[ids // 2]),
    ],
)
def test_lazy_adam_says_where_it_cannot_be_lazy(lookup):
    with pytest.warns(UserWarning, match="lazy_mode does not apply to table, so"):
        lazily_trained(lookup)
