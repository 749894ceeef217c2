"""Checks that every rank of a job runs. Each rank works out one process's result by itself."""

import itertools
import os
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import opgraph as og
from opgraph.compiler.ir.loops import Contraction, HostCall
from opgraph.compiler.spmd import buckets
from opgraph.executor.cpu.host import own_cores, usable_cores
from opgraph.executor.distributed.ranks import ranks
from opgraph.nn.training.batches import share_of

from . import models

RANK, SIZE = og.distributed.get_rank(), og.distributed.get_world_size()
PLAIN = og.Executor(compile=False)
BOTH = PLAIN, og.Executor()


@contextmanager
def alone():
    with mock.patch.dict(os.environ, OPGRAPH_MPI="0"):
        yield


def assert_close(found, expected, what="", tolerance=1e-11):
    np.testing.assert_allclose(found, expected, tolerance, tolerance, err_msg=what, strict=True)


def assert_same_state(found, expected, tolerance=1e-11):
    """Rank 0 has all of it. What every rank has is the same to the bit."""
    assert found.scope.step == expected.scope.step
    for x in expected.states():
        if x.name not in found.scope.released:
            assert_close(found.scope[x.name], expected.scope[x.name], x.name, tolerance)
    assert RANK or not found.scope.released
    for x in found.parameters():
        np.testing.assert_array_equal(ranks().from_first(found.scope[x]), found.scope[x])


def compare(name, executor, shards=False):
    (one, fetches), (source, _) = models.built(name), models.built(name)
    tolerance = 2e-3 if name == "loss_scaling" else 1e-11
    if RANK:  # It must start from rank 0's state and seed all the same.
        source.seed, source.scope.step = 99, 5
    parallel = og.distributed.data_parallel(source, shard_optimizer=shards)
    for feed in models.feeds(name):
        found = executor.run(parallel, share_of(feed, parallel.rows), fetches)
        for pair in zip(found, PLAIN.run(one, feed, fetches), strict=True):
            assert_close(*pair, name, tolerance)
    parallel.collect_state(source.scope)
    assert_same_state(source, one, tolerance)


def every_model_uncompiled():
    for name in models.MODELS:
        compare(name, PLAIN)


def every_model_compiled():
    for name in models.MODELS:
        compare(name, BOTH[1])
        compare(name, PLAIN, shards=True)


def some_models_compiled_in_shares():
    for name in ("weighted_classes_and_dropout", "sparse_adam"):
        compare(name, BOTH[1], shards=True)


def collectives_and_their_gradients(executors=BOTH):
    xs, gs = np.random.default_rng(0).normal(size=(2, SIZE, 2, SIZE))
    with og.program_guard(og.Program()) as program:
        x, g = og.data("x", [2, SIZE], "float64"), og.data("g", [2, SIZE], "float64")
        fetches = [og.all_reduce(x), og.all_gather(x, 1), og.reduce_scatter(x, 1)]
        fetches += [og.broadcast(x, 1)]
        seeds = [g, og.tile(g, [1, SIZE]), g[:, :1], g]
        fetches += [og.gradients(y, x, seed)[0] for y, seed in zip(fetches, seeds, strict=True)]
        # On rank 1 these two are equal ops, and on rank 0 they are not.
        fetches += [og.all_reduce(x * 2 if RANK == 0 else g), og.all_reduce(x if RANK == 0 else g)]
        fetches += [og.cast(og.all_gather(og.cast(x, "float16")), "float64")]
    expected = [xs.sum(0), np.hstack(xs), xs.sum(0)[:, [RANK]], xs[1]]
    expected += [gs.sum(0), gs.sum(0), gs[:, :, 0].T, gs.sum(0) * (RANK == 1)]
    expected += [2 * xs[0] + gs[1:].sum(0), xs[0] + gs[1:].sum(0)]
    expected += [np.vstack(xs).astype("float16").astype("float64")]
    for executor in executors:
        found = executor.run(program, {x: xs[RANK], g: gs[RANK]}, fetches)
        for at, pair in enumerate(zip(found, expected, strict=True)):
            assert_close(*pair, f"fetch {at}")


def terms_of_a_sum_of_halves_are_not_rounded():
    with og.program_guard(og.Program()) as program:
        x, y = (og.data(name, ["batch", 1], "bfloat16") for name in "xy")
        total = og.cast((x.T @ y).T, "float32")
    parallel = og.distributed.data_parallel(program)
    feed = {"x": [[17]], "y": [[17]]} if RANK else {"x": [[-288 * (SIZE - 1)]], "y": [[1]]}
    for executor in BOTH:
        assert executor.run(parallel, feed, [total]) == [SIZE - 1]


def a_failure_on_one_rank_changes_nothing_on_any(executors=BOTH):
    for executor in executors:
        source, (loss, *_) = models.built("sparse_descent")
        parallel = og.distributed.data_parallel(source)
        good = {"x": np.ones((2, 6)), "y": np.array([0, 1])}
        executor.run(parallel, good, [loss])
        before = {x.name: source.scope[x] for x in source.states()}
        cause = "the id 2000 is out of range" if RANK == 1 else "rank 1 failed: the id 2000 is out"
        with pytest.raises(og.RunError, match=cause):
            executor.run(parallel, good | {"y": np.array([0, 2000 if RANK == 1 else 1])}, [loss])
        with pytest.raises(og.Error, match="cannot take the float64 values"):
            executor.run(parallel, good | {"y": np.array([0, 0.5 if RANK else 1])}, [loss])
        assert source.scope.step == 1
        assert all((source.scope[name] == value).all() for name, value in before.items())
        executor.run(parallel, good, [loss])


def a_failure_after_the_last_collective_too():
    with og.program_guard(og.Program()) as program:
        x, total = og.data("x", [1], "int64"), og.create_global_var([1], 0, "int64")
        og.assign(total, summed := og.all_reduce(x))
        picked = og.constant([1, 2, 3])[x + summed * 0]
    for executor in BOTH:
        with pytest.raises(og.RunError, match="7"):
            executor.run(program, {x: [7 if RANK else 0]}, [picked])
        assert (program.scope[total].tolist(), program.scope.step) == ([0], 0)


def ranks_that_differ_are_told():
    def run(name="gradient_penalty", fetch=0, **changes):
        source, fetches = models.built(name)
        feed = next(models.feeds(name)) | changes
        PLAIN.run(og.distributed.data_parallel(source), feed, fetches[fetch:])

    def told(words):
        return pytest.raises(og.ProgramError, match=f"(?s)different programs.*rank 0 is .*{words}")

    with told("rank 1 is at the start of the program"):
        run("ops_of_a_user" if RANK else "gradient_penalty")
    with told("rank 1 .* fetches nothing"):
        run(fetch=RANK)
    with told("7 rows in 2 batches of 4.*7 rows in 2 batches of 5"):
        og.Trainer(models.built("batch_norm")[0]).fit(next(models.feeds("batch_norm")), 4 + RANK)
    with told(r"x\[rows, 6\].*x\[rows, 7\]"):
        run(x=np.ones((7, 6 + RANK)))
    with pytest.raises(og.FeedError, match=r"take 5 rows in all, but were fed \[5, 5"):
        run("fixed_batch")
    with og.program_guard(og.Program()) as program:
        x, scale = og.data("x", ["n"]), og.data("scale", [])
        total = og.sum(x * scale)
        parallel = og.distributed.data_parallel(program)
        summed = og.all_reduce(x)
    with told(r"scale\[\] \(checksum"):
        PLAIN.run(parallel, {x: [1], scale: RANK}, [total])
    with told(r"all_reduce of float32\[1\].*all_reduce of float32\[2\]"):
        BOTH[1].run(program, {x: np.ones(1 + RANK)}, [summed])


def data_that_is_not_divided_as_it_seems_is_reported():
    def warns(words):
        return nullcontext() if RANK else pytest.warns(UserWarning, match=words)

    data = next(models.feeds("gradient_penalty"))
    own = {name: np.roll(x, RANK, 0) for name, x in data.items()}  # as unseeded shuffling does
    trainer = og.Trainer(models.built("gradient_penalty")[0], executor=PLAIN, progress=False)
    for call, given in itertools.product((trainer.fit, trainer.evaluate), (own, [own])):
        with warns("the ranks were given different data"):
            call(given)
    with pytest.raises(og.ProgramError, match=r"(?s)over 7 rows.*over 6 rows"):
        trainer.evaluate({name: x[RANK:] for name, x in data.items()})
    with og.program_guard(og.Program()) as program:
        x, y = og.data("x", ["batch_size", "time"]), og.data("y", ["batch", "words"])
        scale = og.create_parameter([])
        og.optimizer.SGD(0.1).minimize(og.mse_loss(og.flatten(x) * scale, og.flatten(y)))
    with warns(r"divide the dim batch, so each computes on all of x float32\[batch_size, time\]"):
        og.Trainer(program, executor=PLAIN, progress=False).fit({x: data["x"], y: data["x"]})


def state_that_a_script_changes_follows_rank_0():
    for shards in (False, True):
        (one, _), (source, _) = models.built("fixed_batch"), models.built("fixed_batch")
        parallel = og.distributed.data_parallel(source, shard_optimizer=shards)
        feed, (first, second, *_) = next(models.feeds("fixed_batch")), source.parameters()

        def step(one=one, parallel=parallel, feed=feed):
            PLAIN.run(one, feed)
            PLAIN.run(parallel, share_of(feed, parallel.rows))

        step()
        one.scope[first.name] *= 2
        source.scope[second if RANK else first] *= 2
        step()
        parallel.collect_state(source.scope)
        for program in [one] if RANK else [one, source]:  # Rank 0 takes a step by itself.
            PLAIN.run(program, feed)
        step()
        parallel.collect_state(source.scope)
        assert_same_state(source, one)


def ranks_that_take_different_branches_are_told():
    with og.program_guard(og.Program()) as program:
        x, kept = og.data("x", []), og.create_global_var([], 0)
        og.assign(kept, og.cond(x > 0, lambda: og.all_reduce(x), lambda: x - 1))
    for executor in BOTH:
        with pytest.raises(og.ProgramError, match="rank 1 is at all_reduce"):
            executor.run(program, {x: RANK})
        assert program.scope[kept] == 0


def buckets_leave_during_the_backward_pass():
    def built():
        with og.program_guard(og.Program()) as program:
            x = og.data("x", ["batch", 16], "float64")
            for _ in range(6):
                x = og.tanh(models.dense(x, 16))
            og.optimizer.Adam().minimize(og.mean(x))
        return program

    one, parallel = built(), og.distributed.data_parallel(built())
    feed = {"x": np.random.default_rng(0).normal(size=(9, 16))}
    with mock.patch.object(buckets, "BUCKET_BYTES", 2 * 17 * 16 * 8):
        BOTH[1].run(parallel, share_of(feed, parallel.rows))
    PLAIN.run(one, feed)
    assert_same_state(parallel.source, one)
    (joint,) = parallel.plans.values()
    steps = [x for x in joint.plan.loops.steps if isinstance(x, (HostCall, Contraction))]
    order = "".join(x.op.type[0] if isinstance(x, HostCall) else "." for x in steps)
    assert order == "......" + "....a" * 2 + "...aww", order  # products, all_reduce and wait
    assert [x.overlaps for x in steps if isinstance(x, HostCall)][:2] == [True, True]


def each_rank_keeps_only_its_share():
    source, _ = models.built("fixed_batch")
    parallel = og.distributed.data_parallel(source, shard_optimizer=True)
    PLAIN.run(parallel, share_of(next(models.feeds("fixed_batch")), parallel.rows))
    moments = [x for x in source.states() if "exp_avg" in x.name]
    held = sum(x.size for name, x in source.scope._arrays.items() if "exp_avg" in name)
    shares, total = (
        [n for (n,) in ranks().meet("a count", held)],
        sum(np.prod(x.shape) for x in moments),
    )
    assert sum(shares) == total and max(shares) <= total / 2
    with pytest.raises(og.ProgramError, match="kept in shares"):
        source.scope[moments[0]]
    og.save(parallel, f"saved-by-{RANK}.opg")
    assert Path(f"saved-by-{RANK}.opg").exists() == (RANK == 0)
    if RANK == 0:
        assert og.load("saved-by-0.opg").serialize_to_string() == source.serialize_to_string()


class Doubling(og.Callback):
    every = 2

    def on_after_backward(self, trainer, grads):
        for gradient in grads.values():
            gradient *= 2 + og.distributed.get_rank()  # Rank 0's counts.


def _fit(name, data, folder, executor, shards=False, **options):
    program, (_, *metrics) = models.built(name)
    monitor = og.GradientMonitor(csv=f"{folder}/{og.distributed.get_rank()}.csv", every=3)
    stopping = og.EarlyStopping("loss", restore_best=True)
    callbacks = [monitor, Doubling(), stopping, og.Checkpoint(f"{folder}/{name}.opg", 2)]
    trainer = og.Trainer(program, callbacks, metrics, executor, False, shard_optimizer=shards)
    history = trainer.fit(data, epochs=2, validation=data, **options)
    return program, [*history, trainer.evaluate(data)], [x.norm for x in monitor.records]


def a_trainer_gives_one_process_s_fit(executor=PLAIN):
    generator = np.random.default_rng(1)
    data = {"x": generator.normal(size=(12, 6)), "y": generator.integers(2, 4, 12)}
    for folder in ("job", f"alone-{RANK}"):
        Path(folder).mkdir(exist_ok=True)
    for name, given, options in [
        ("weighted_classes_and_dropout", data, {"batch_size": 5, "shards": True}),
        ("sparse_adam", list(models.feeds("sparse_adam")), {}),
        ("fixed_batch", {key: x[:10] for key, x in data.items()}, {}),
    ]:
        with alone():
            one, expected, norms = _fit(name, given, f"alone-{RANK}", PLAIN, **options)
        program, history, found_norms = _fit(name, given, "job", executor, **options)
        assert history == [pytest.approx(epoch, rel=1e-10) for epoch in expected]
        assert_close(found_norms, norms)
        assert_same_state(program, one)
        assert_same_state(og.load(f"job/{name}.opg"), one)
    assert [x.name for x in Path("job").glob("*.csv")] == ["0.csv"]


def a_compiled_trainer_too():
    a_trainer_gives_one_process_s_fit(BOTH[1])


def a_trainer_stops_and_fails_on_all_ranks():
    class OnLastRank(og.Callback):
        def on_step_end(self, trainer, metrics):
            if RANK == SIZE - 1 and trainer.step == 2:
                trainer.stop()
            if RANK == SIZE - 1 and trainer.step == 3:
                raise KeyError("lost")

    program, _ = models.built("fixed_batch")
    data = next(models.feeds("fixed_batch"))
    trainer = og.Trainer(program, [OnLastRank()], (), PLAIN, False, shard_optimizer=True)
    trainer.fit(data, steps=9)
    assert trainer.step == 2
    with pytest.raises((KeyError, og.RunError), match="lost"):
        trainer.fit(data, steps=9)
    with pytest.raises(og.RunError, match="at step 3, the loss is nan"):
        trainer.fit(data | {"x": data["x"] * [[1], [1], [1], [1], [np.nan]]})
    assert RANK or not program.scope.released


def a_rank_that_catches_an_error_hears_of_one_that_does_not():
    with og.program_guard(og.Program()) as program:
        picked = og.all_reduce(og.constant([1, 2])[og.data("at", [], "int64")])
    with pytest.raises(og.RunError, match="index 5"), ranks().together():
        try:
            PLAIN.run(program, {"at": 5 * RANK}, [picked])
        except og.RunError:
            if RANK:
                raise
        PLAIN.run(program, {"at": 0}, [picked])
    assert PLAIN.run(program, {"at": 1}, [picked]) == [2 * SIZE]


def ranks_divide_the_cores():
    assert own_cores() == max(usable_cores() // SIZE, 1)


def a_plateau_and_an_average_resume_as_in_one_process():
    def fit(epochs, *callbacks, shards=False, resume=None):
        with og.program_guard(og.Program(default_dtype="float64")) as program:
            loss = og.mean(og.nn.Linear(3, 4)(og.data("x", ["batch", 3])) ** 2)
            rate = og.optimizer.ReduceLROnPlateau(0.1, "max", 0.5, 1, monitor="loss")
            og.optimizer.Adam(rate).minimize(loss)
            og.optimizer.ExponentialMovingAverage(0.5).update()
        trainer = og.Trainer(program, callbacks, (), PLAIN, False, shard_optimizer=shards)
        trainer.fit({"x": np.arange(24.0).reshape(8, 3) / 9}, 4, epochs, resume=resume)
        return program, rate.get_last_lr()

    with alone():
        expected, rates = fit(6)
    assert rates[0] < 0.1
    for shards in False, True:
        fit(2, og.Checkpoint(path := f"plateau_{shards}.opg"), shards=shards)
        found, found_rates = fit(6, shards=shards, resume=path)
        assert found_rates == rates
        assert_same_state(found, expected)
