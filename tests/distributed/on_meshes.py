"""Checks of meshes that every rank of a job runs. Each works out one process's result by itself."""

import itertools
import tracemalloc

import numpy as np
import pytest

import opgraph as og
from opgraph.nn.distributed import shard, stage
from opgraph.nn.training.batches import share_of

from . import gpt
from .on_ranks import BOTH, PLAIN, RANK, SIZE, alone, assert_close


def schemes():
    found = [
        {"mesh": {"data": SIZE}},
        {"mesh": {"model": SIZE}},
        {"mesh": {"data": SIZE}, "shard_parameters": True},
        {"mesh": {"pipeline": SIZE}, "microbatches": 3},
    ]
    mixed = [
        {"mesh": {"data": 2, "model": 2}},
        {"mesh": {"data": 2, "pipeline": 2}, "microbatches": 2},
        {"mesh": {"model": 2, "data": 2}, "shard_parameters": True, "microbatches": 2},
        {"mesh": {"pipeline": 2, "model": 2}, "microbatches": 2},
        {"mesh": {"pipeline": 2, "data": 2}, "shard_parameters": True},
    ]
    return found + mixed * (SIZE == 4)


def assert_same_state(found, expected):
    assert found.scope.step == expected.scope.step
    for x in expected.states():
        assert_close(found.scope[x.name], expected.scope[x.name], x.name, 1e-9)


def a_gpt_trains_to_one_process_s_weights(executor=PLAIN, chosen=None):
    one, feeds = gpt.built(SIZE), [gpt.data(rows, rows) for rows in (7, 1, 4)]
    expected = [PLAIN.run(one, feed, ["loss"]) for feed in feeds]
    logits = PLAIN.run(one.clone(for_test=True), feeds[0], ["logits"])
    for scheme in chosen or schemes():
        parallel = og.distributed.parallelize(gpt.built(SIZE), **scheme)
        shares = [share_of(feed, parallel.rows) for feed in feeds]
        assert_close([executor.run(parallel, x, ["loss"]) for x in shares], expected, str(scheme))
        assert_same_state(parallel, one)
        assert_close(
            PLAIN.run(parallel.clone(for_test=True), shares[0], ["logits"]), logits, "", 1e-9
        )


def a_compiled_gpt_too():
    a_gpt_trains_to_one_process_s_weights(BOTH[1])


def _fit(steps, *callbacks, resume=None, **scheme):
    program = gpt.built(SIZE)
    trainer = og.Trainer(program, callbacks, (), PLAIN, False, **scheme)
    history = trainer.fit(gpt.data(10), 5, steps=steps, validation=gpt.data(3, 1), resume=resume)
    return program, history[-1]


def a_checkpoint_resumes_on_any_mesh():
    """Each scheme takes one step, on from the file that the one before has written."""
    chosen, path = schemes(), "meshes.opg"
    for steps, scheme in enumerate(chosen, 1):
        program, last = _fit(steps, og.Checkpoint(path), resume=path, **scheme)
    with alone():
        one, expected = _fit(len(chosen))
        assert_close(last["val_loss"], expected["val_loss"])
        assert_same_state(og.load(path), one)
        further = [_fit(len(chosen) + 1, resume=x)[0] for x in (path, None)]
        assert_same_state(*further)
    assert_same_state(program, one)
    assert og.load(path).serialize_to_string() == program.serialize_to_string()


def callbacks_work_on_shares():
    def fit(**scheme):
        stopping = og.EarlyStopping(mode="max", patience=1, restore_best=True)
        monitor = og.GradientMonitor(every=3)
        return _fit(8, stopping, monitor, **scheme)[0], [x.norm for x in monitor.records]

    with alone():
        one, norms = fit()
    assert one.scope.step < 8
    for scheme in schemes()[1:]:
        program, found = fit(**scheme)
        assert_close(found, norms)
        assert_same_state(program, one)


def a_failure_in_one_stage_changes_nothing_in_any(executors=(PLAIN,)):
    for executor, (name, words) in itertools.product(
        executors, [("tokens", "id"), ("targets", "target")]
    ):
        one, feed = gpt.built(SIZE), gpt.data(6)
        parallel = og.distributed.parallelize(gpt.built(SIZE), {"pipeline": SIZE}, microbatches=3)
        bad = feed | {name: np.vstack([feed[name][:-1], [[99] * gpt.LENGTH]])}
        with pytest.raises(og.RunError, match=f"the {words} 99 is"):
            executor.run(parallel, bad, ["loss"])
        assert_close(executor.run(parallel, feed, ["loss"]), PLAIN.run(one, feed, ["loss"]))
        assert_same_state(parallel, one)


def a_compiled_failure_too():
    a_failure_in_one_stage_changes_nothing_in_any(BOTH[1:])


def _product():
    with og.program_guard(og.Program(default_dtype="float64")) as program:
        weight = shard(og.create_parameter([3, 5], name="w"), 1, "model")
        og.optimizer.SGD(0.1, 0.9).minimize(og.sum((og.data("x", ["batch", 3]) @ weight) ** 2))
    return program


def ranks_of_one_row_must_be_fed_alike():
    parallel = og.distributed.parallelize(_product(), {"model": SIZE})
    with pytest.raises(og.ProgramError, match=r"(?s)checksum.*checksum"):
        PLAIN.run(parallel, {"x": np.full((2, 3), RANK)})
    parallel = og.distributed.parallelize(_product(), {"model": SIZE}, microbatches=2)
    with pytest.raises(og.FeedError, match="ranks 0 and 1 were fed different rows"):
        PLAIN.run(parallel, {"x": np.full((2, 3), RANK)})
    with pytest.raises(og.ArgumentError, match=f"has 7 ranks, but this job has {SIZE}"):
        og.distributed.parallelize(_product(), {"model": 7})


def shares_follow_a_script():
    one, source, feed = _product(), _product(), {"x": np.arange(12).reshape(4, 3) / 9}
    split = og.distributed.parallelize(source, {"model": SIZE})
    sharded = og.distributed.parallelize(source, {"data": SIZE}, shard_parameters=True)
    for parallel in (split, sharded, split, og.distributed.data_parallel(source), sharded):
        for program in (one, source):
            program.scope["w"] += 1 + RANK * (program is source)  # Rank 0's counts.
        PLAIN.run(one, feed)
        PLAIN.run(parallel, share_of(feed, parallel.rows))
        assert_same_state(source, one)
    assert source.scope.keys() == one.scope.keys()
    with pytest.raises(og.ProgramError, match=r"kept in shares by the ranks\. Run the parallel"):
        PLAIN.run(source, feed)
    with pytest.raises(og.Error, match="there is no folder"):
        og.save(source, "nowhere/model.opg")


def no_rank_holds_the_whole_model():
    def built():
        with og.program_guard(og.Program()) as program:
            x = og.data("x", ["batch", 256])
            for _ in range(72):
                x = x + og.nn.Linear(256, 256, bias=False)(x)
            og.mean(x).named("y")
        return program

    def result(program, prepare=lambda: None):
        """It is set up, run and saved in little more than a rank's share."""
        parallel = og.distributed.parallelize(program, {"data": SIZE}, shard_parameters=True)
        PLAIN._plan(parallel, ["y"])
        tracemalloc.start()
        prepare()
        (y,) = PLAIN.run(parallel, {"x": np.ones((1, 256))}, ["y"])
        og.save(parallel, "large.opg")
        assert tracemalloc.get_traced_memory()[1] < (1 / SIZE + 0.25) * 72 * 256 * 256 * 4
        tracemalloc.stop()
        return y

    first, other = result(built()), built()
    other.seed = 9
    assert result(other, lambda: og.load_state(other, "large.opg")) == first
    loaded = og.load("large.opg")
    assert not loaded.scope._arrays and result(loaded) == first


def every_collective_carries_uneven_parts(executors=BOTH):
    """The product is large enough for its sum to be scattered pair by pair."""
    with og.program_guard(og.Program(default_dtype="float64")) as program:
        with stage(0):
            rows = shard(og.exp(og.data("x", [7, 5])), 0, "model")
            wide = shard(og.sin(rows), 1, "model") @ og.create_parameter([5, 6001])
        with stage(1):
            results = [og.tanh(shard(wide, 0, "model")), og.max(rows, 0)]
            _, last = og.split(og.cos(og.arange(12.0)), [11, 1])
            results.append(shard(last, 0, "model") * 2)
        for later in range(2, SIZE):
            with stage(later):
                results[0] *= 2
    feed = {"x": np.random.default_rng(0).normal(size=(7, 5))}
    expected = PLAIN.run(program, feed, results, og.Scope())
    for executor, along in itertools.product(executors, ("model", "pipeline")):
        parallel = og.distributed.parallelize(program, {along: SIZE})
        for pair in zip(executor.run(parallel, feed, results), expected, strict=True):
            assert_close(*pair)


def shares_follow_renaming_and_a_write_on_rank_0():
    one, source, feed = _product(), _product(), {"x": np.arange(12).reshape(4, 3) / 9}
    parallel = og.distributed.parallelize(source, {"model": SIZE})
    for name in ("first", "second"):
        PLAIN.run(one, feed), PLAIN.run(parallel, feed)
        for program in (one, source):
            program.parameters()[0].named(name)
        assert_same_state(source, one)
    for program in [one] if RANK else [one, source]:
        program.scope["second"] = np.ones((3, 5))
    assert_same_state(source, one)
    PLAIN.run(one, feed), PLAIN.run(parallel, feed)
    assert_same_state(source, one)


def _table():
    with og.program_guard(og.Program()) as program:
        table = og.nn.Embedding(41, 32)
        shard(table.weight, 0, "model")
        loss = og.sum(og.tanh(table(og.data("ids", ["batch"], "int64")).named("rows")))
        og.optimizer.Adam(0.1, lazy_mode=True).minimize(loss)
        (average := og.optimizer.ExponentialMovingAverage(0.5)).update()
    return program, average


def a_split_table_is_averaged_saved_and_quantized():
    data = {"ids": np.array([3, 40, 3, 20])}

    def results(folder, **scheme):
        program, average = _table()
        trainer = og.Trainer(program, (), (), PLAIN, False, **scheme)
        og.save(program, f"{folder}-first.opg")
        assert not scheme or {x.name for x in program.states() if x.ndim} == program.scope.released
        trainer.fit(data, steps=3)
        with average.apply():
            found = [trainer.evaluate(data)["loss"], *program.scope[program.parameters()[0]].flat]
        small = og.quantize(program)
        small = og.distributed.parallelize(small, **scheme) if scheme else small
        (rows,) = PLAIN.run(small, data, ["rows"])
        assert not scheme or small.scope.released
        return np.array([*found, trainer.evaluate(data)["loss"], *rows.flat])

    with alone():
        expected = results(f"alone-{RANK}")
    assert_close(results("job", mesh={"model": SIZE}), expected, "", 1e-5)
    parallel = og.distributed.parallelize(_table()[0], {"model": SIZE})
    with pytest.raises(og.RunError, match=r"in embedding\(ids int64\[batch\], embedding_0.weight"):
        PLAIN.run(parallel, {"ids": [41]})
