"""Checks of meshes that every rank of a job runs. Each works out one process's result by itself."""

import opgraph as og
from opgraph.nn.training.batches import share_of

from . import gpt
from .on_ranks import BOTH, PLAIN, SIZE, assert_close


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
