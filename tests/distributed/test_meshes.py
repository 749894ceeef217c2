"""Marks, and the graphs that they lead to. None of this needs a job."""

import itertools
import json
import re
from collections import Counter

import numpy as np
import pytest
from click.testing import CliRunner

import opgraph as og
from distributed import gpt
from distributed.parts import graph_of, loops_of
from opgraph.compiler.spmd.layout import Cut, Layout
from opgraph.compiler.spmd.mesh import Mesh
from opgraph.executor.schedule import Schedule, bytes_of
from opgraph.framework.liveness import all_ops
from opgraph.nn.distributed import parallelize, shard, stage
from opgraph.tools.main import main

MODEL = {"model": 2}


def sent(graph):
    return Counter((op.role.value, op.type) for op in all_ops(graph.ops) if op.communicates)


def test_marks_are_saved_and_cloned_and_change_nothing(exe):
    program, feed = gpt.built(), gpt.data(3)
    loaded = og.Program.parse_from_string(program.serialize_to_string())
    for copy in (loaded, program.clone(for_test=True), og.amp(program)):
        assert copy.var("linear2.weight").shards == (("model", 1),)
        assert {op.pipeline_stage for op in copy.global_block().ops} == {None, 0, 1}
    assert loaded.var("linear2.weight@GRAD").op.inputs[0].op.pipeline_stage == 0
    plain = og.Executor(compile=False)
    expected = plain.run(loaded, feed, ["loss"])
    np.testing.assert_allclose(
        plain.run(parallelize(program, {}, microbatches=2), feed, ["loss"]), expected
    )


def test_a_mark_on_a_value_survives_the_passes(program):
    x = og.data("x", ["batch", 4])
    hidden = shard(og.dropout(og.nn.Linear(4, 4)(x)), -1, "model").named("hidden")
    og.optimizer.SGD(0.1).minimize(og.sum(hidden))
    loaded = og.Program.parse_from_string(program.serialize_to_string())
    for copy in (loaded, program.clone(for_test=True), og.amp(program)):
        assert copy.var("hidden").shards == (("model", 1),)


def separate_projections(x, heads=4):
    def linear(x, axis):
        made = og.nn.Linear(x.shape[-1], x.shape[-1])
        shard(made.weight, axis, "model")
        return made(x)

    normed = og.nn.LayerNorm(x.shape[-1])(x)
    q, k, v = (
        og.swapaxes(og.reshape(linear(normed, 0), [*x.shape[:2], heads, -1]), 1, 2) for _ in "qkv"
    )
    seen = og.softmax(q @ og.swapaxes(k, 2, 3), -1) @ v
    x = x + linear(og.reshape(og.swapaxes(seen, 1, 2), x.shape), 1)
    return x + linear(og.gelu(linear(og.nn.LayerNorm(x.shape[-1])(x), 0)), 1)


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize(
    ("layer", "width"),
    [
        (lambda x: gpt.layer(0.1)(x), gpt.WIDTH),
        (lambda x: gpt.layer(0)(x), gpt.WIDTH),
        (separate_projections, 8),
    ],
)
def test_a_layer_gets_megatron_s_scheme_from_its_weights(program, layer, width, ranks):
    x = og.data("x", ["batch", "time", width])
    loss = og.mean(layer(x * og.create_parameter([width])) ** 2)
    og.optimizer.Adam().minimize(loss)
    found = sent(graph_of(program, [loss], {"model": ranks}))
    assert found == {("forward", "all_reduce"): 2, ("backward", "all_reduce"): 2}


def test_attention_on_split_heads_keeps_its_kernel():
    types = {op.type for op in graph_of(gpt.built(dropout=0), [], MODEL).ops}
    assert {"scaled_dot_product_attention", "attention_adjoints"} <= types


def test_neither_the_table_nor_the_logits_are_ever_whole():
    graph = graph_of(gpt.built(), ["loss"], MODEL)
    assert not [x for x in graph.vars.values() if x.ndim > 1 and gpt.WORDS in x.shape]
    assert sent(graph)["update", "all_reduce"] == 1  # The gradients' norms travel together.


def test_the_cheapest_collective_is_taken(program):
    x = og.data("x", [8, 6])
    rows = shard(og.exp(shard(x, 0, "model")), 0, "model")
    columns = shard(og.sin(rows), 1, "model")
    scattered = shard(columns @ og.ones([6, 4]), 0, "model")
    assert list(sent(graph_of(program, [og.sum(og.cos(scattered))], MODEL))) == [
        ("forward", x) for x in ("all_to_all", "reduce_scatter", "all_reduce")
    ]


def test_placements_go_through_a_loop(program):
    first, second = (shard(og.create_parameter([6, 6]), axis, "model") for axis in (1, 0))
    xs = og.data("xs", ["time", "batch", 6])
    last, _ = og.scan(lambda h, x: (og.tanh((h + x) @ first) @ second, None), xs[0], xs)
    og.optimizer.Adam().minimize(og.sum(last))
    assert {type for _, type in sent(graph_of(program, [], MODEL))} == {"all_reduce"}


def chain(layers, width, stages=1):
    x = og.data("x", ["batch", width])
    for number in range(layers):
        with stage(number * stages // layers):
            x = og.tanh(og.nn.Linear(width, width, bias=False)(x))
    og.optimizer.Adam().minimize(og.mean(x))


def most_bytes_in_use(loops, **sizes):
    schedule = Schedule(loops)
    held = bytes_of(schedule.lifetimes, schedule.with_derived(sizes))
    spans = schedule.lifetimes.items()
    return max(
        sum(held[x] for x, (a, b) in spans if a <= at <= b) for at in range(len(schedule.steps))
    )


def test_sharded_weights_are_dropped_after_use(program):
    chain(24, 64)
    loops = loops_of(program, [], {"data": 8}, shard_parameters=True)
    shares = 24 / 8  # of the gradients, which wait for the end of the step
    assert most_bytes_in_use(loops, batch=8, **{"@own_rows": 1}) < (shares + 7) * 64 * 64 * 4


def test_sharded_weights_travel_in_the_precision_of_their_products(program):
    chain(2, 16)
    graph = graph_of(og.amp(program), [], {"data": 2}, shard_parameters=True)
    assert {op.outputs[0].dtype.name for op in graph.ops if op.type == "all_gather"} == {"bfloat16"}


@pytest.mark.parametrize(
    ("rank", "order"), [(0, "FFFBFBFBBB"), (1, "FFBFBFBFBB"), (2, "FBFBFBFBFB")]
)
def test_a_pipeline_alternates_forward_and_backward(program, rank, order):
    chain(6, 4, 3)
    graph = graph_of(program, [], {"pipeline": 3}, rank, microbatches=5)
    letters = "".join(op.role.name[0] for op in graph.ops if op.is_product)
    assert re.sub("B{3}" if rank == 0 else "B{4}", "B", letters).replace("FF", "F") == order


def test_microbatches_add_their_gradients_as_they_go(program):
    chain(2, 64)
    loops = loops_of(program, [], {}, microbatches=8)
    assert most_bytes_in_use(loops, batch=8) < 8 * 64 * 64 * 4


def test_a_tied_weight_and_its_gradient_travel_once():
    first, last = (graph_of(gpt.built(), [], {"pipeline": 2}, rank, 4) for rank in (0, 1))
    for graph in (first, last):
        tables = [
            op
            for op in graph.ops
            if op.communicates and gpt.WORDS in (*op.inputs, *op.outputs)[0].shape
        ]
        assert sorted(op.type for op in tables) == ["receive", "send"]


@pytest.mark.parametrize("stage", [None, 1])
def test_shares_join_to_the_array_that_was_cut(stage):
    mesh, array = Mesh.of({"a": 2, "pipeline": 2, "b": 3}), np.arange(120).reshape(4, 30)
    cuts = [Cut("a", 1, 3, 2), Cut("b", 1), Cut("b", 0, 2), Cut("a", 0)]
    for pair in (x for x in itertools.permutations(cuts, 2) if x[0].along != x[1].along):
        if (pair[0].axis == pair[1].axis) and pair[1].outer > 1:
            continue
        layout = Layout(pair, stage)
        shares = {rank: layout.share(array, mesh, rank) for rank in layout.holders(mesh)}
        assert sum(x.size for x in shares.values()) == array.size
        assert all(layout.is_on(mesh, rank) for rank in shares)
        np.testing.assert_array_equal(
            layout.joined(shares.__getitem__, og.TensorType(array.shape, array.dtype), mesh), array
        )


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda p, x: shard("x", 0, "model"), "marks a variable"),
        (lambda p, x: shard(x, 2, "model"), "axis"),
        (lambda p, x: shard(x, 0, 1), "an axis of the mesh"),
        (lambda p, x: shard(x, 0, "pipeline"), "distributed.stage"),
        (lambda p, x: stage(-1), "count from 0"),
        (lambda p, x: parallelize(p, 2), "a mesh is a dict"),
        (lambda p, x: parallelize(p, {"data": 0}), "at least one rank"),
        (lambda p, x: parallelize(p, {"data": 2}), "mpiexec -n 2"),
        (lambda p, x: parallelize(p, {}, microbatches=0), "at least 1"),
        (lambda p, x: parallelize(p, MODEL, shard_parameters=True), "which the mesh model=2 lacks"),
        (lambda p, x: graph_of(p, [x], {"pipeline": 2}), "the program has no stages"),
    ],
)
def test_mistakes_are_named(program, call, words):
    with pytest.raises(og.Error, match=words):
        call(program, og.data("x", ["batch", 3]))


def test_an_axis_without_marks_is_reported():
    with pytest.warns(UserWarning, match="nothing is marked along 'modle'.*'model'"):
        assert not sent(graph_of(gpt.built(1), [], {"modle": 2}))


def test_show_counts_the_bytes_without_a_job(program, tmp_path):
    x = og.data("x", ["batch", "time", 6])
    first, second = (shard(og.create_parameter([6, 6], name=f"w{n}"), n, "model") for n in (1, 0))
    og.optimizer.SGD(0.1).minimize(og.sum(og.tanh((og.tanh(x @ first) @ second).named("y"))))
    og.save(program, path := tmp_path / "model.pb")

    def show(words):
        return CliRunner().invoke(main, ["show", str(path), *words.split()])

    words = "--mesh data=2,model=3 --batch-size 10 --dims time=7"
    assert re.search(r"w1 +float32\[6, 6\] +whole +split\(1\)", show(words).output)
    found = json.loads(show(f"{words} --json").output)
    assert found["placements"]["y"] == {"model": "partial", "data": "split(0)"}
    activations, gradients = 5 * 7 * 6 * 4, 2 * 12 * 4 + 4  # with the loss
    assert found["bytes_sent"] == [activations * 2 * 2 // 3 + gradients]
    assert found["state_bytes"] == [2 * 12 * 4]
    for words, told in [
        ("--mesh data", "as in data=2"),
        ("--mesh data=2,data=2", "one name twice"),
        ("--mesh data=2 --dims tim=3", "no input has a dim named 'tim'"),
        ("--microbatches 2", "describe a --mesh"),
    ]:
        assert (done := show(words)).exit_code and told in done.output
