"""A large model holds its weights once, compiles equal layers once, and starts from a kept plan."""

import os
import shutil
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
from verifying import plans_of

import opgraph as og
from opgraph.executor import compiled
from opgraph.executor.cpu import plan_cache
from opgraph.executor.cpu.codegen import assembler
from opgraph.framework.io import stored

rng = np.random.default_rng(0)
X = rng.normal(size=(40, 64)).astype("float32")


@pytest.fixture(autouse=True)
def all_is_large(monkeypatch, tmp_path):
    monkeypatch.setenv("OPGRAPH_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(plan_cache, "FEWEST_OPS", 0)
    monkeypatch.setattr(stored, "SMALLEST_KEPT_OPEN", 0)


def layers(count=3, finish=og.tanh, seed=0, rows="n"):
    with og.program_guard(og.Program(seed)) as program:
        x = og.data("x", [rows, 64])
        for at in range(count):
            weight = np.random.default_rng([seed, at]).normal(size=(64, 64)) / 8
            x = og.layer_norm(
                og.linear(x, og.create_parameter([64, 64], None, f"w{at}", weight)), [64]
            )
            x.named(f"h{at}")
        finish(x).named("y")
    return program


def run(program, fetch="y", x=X, **options):
    return og.Executor(**options).run(program, {"x": x}, [fetch])[0]


@pytest.fixture
def passes():
    with mock.patch.object(compiled, "optimize", wraps=compiled.optimize) as counter:
        yield counter


def in_control(x):
    rows = og.masked_select(x, x > og.constant(np.linspace(-1, 1, 64, dtype="float32")))
    total, _ = og.scan(lambda total, row: (total + og.sum(row), row), og.zeros([]), x)
    return og.cond(total > 0, lambda: og.sum(rows), lambda: og.sum(og.topk(x, 3).values))


@pytest.mark.parametrize("finish", [og.tanh, in_control, lambda x: og.dropout(x, 0.5)])
def test_a_second_start_skips_the_passes(passes, finish):
    first, second = (run(layers(finish=finish)) for _ in range(2))
    np.testing.assert_array_equal(first, second)
    other = run(layers(finish=finish), x=X[:17], threads=3)
    np.testing.assert_allclose(
        other, run(layers(finish=finish), x=X[:17], compile=False), 1e-4, 1e-4
    )
    assert passes.call_count == 1


def test_a_kept_training_step_trains(passes):
    losses = []
    for _ in range(2):
        with og.program_guard(program := layers()):
            og.optimizer.Adam(0.01).minimize(og.mean(program.var("y") ** 2).named("loss"))
        losses.append([run(program, "loss") for _ in range(3)])
    assert losses[0] == losses[1] and losses[0][2] < losses[0][0] and passes.call_count == 1


FINISHES = [
    *(og.tanh, og.exp, lambda x: x * 2, lambda x: x * 3, lambda x: x * 0.0, lambda x: x * -0.0),
    *(lambda x: x + np.arange(64, dtype="float32"), lambda x: x + np.ones(64, "float32")),
    *(lambda x: x - og.tanh(x), lambda x: og.tanh(x) - x, lambda x: og.softmax(x, 0), og.softmax),
]


def test_programs_that_differ_a_little_have_their_own_plans(passes):
    for finish in FINISHES:
        program = layers(1, finish)
        found, expected = run(program), run(program, compile=False)
        np.testing.assert_allclose(found, expected, 1e-4, 1e-5)
        np.testing.assert_array_equal(
            np.signbit(found[found == 0]), np.signbit(expected[found == 0])
        )
    assert passes.call_count == len(FINISHES)


def test_a_kept_plan_explains_a_failure_and_a_damaged_one_is_compiled_again(passes, tmp_path):
    for turn in range(3):
        with pytest.raises(og.Error, match="out of range"):
            run(layers(1, lambda x: x[og.argmax(x) + 10_000]))
        assert passes.call_count == [1, 1, 2][turn]
        for entry in (tmp_path / "cache").iterdir() if turn else ():
            entry.write_bytes(entry.read_bytes()[:-1])


def test_a_plan_with_an_op_of_the_users_is_not_kept(passes):
    @og.register
    class Scaled(og.CompositeOp):
        type = "scaled_for_a_start"

        def decompose(self, x):
            return x * 2

    for _ in range(2):
        run(layers(1, Scaled()))
    assert passes.call_count == 2


def test_equal_layers_are_emitted_once():
    counts = []
    for depth in (3, 9):
        with mock.patch.object(assembler, "emit_kernel", wraps=assembler.emit_kernel) as emit:
            program = layers(depth)
            np.testing.assert_allclose(run(program), run(program, compile=False), 1e-3, 1e-4)
        counts.append(emit.call_count)
    assert counts[0] == counts[1]


@pytest.fixture
def saved(tmp_path):
    og.save(layers(), path := tmp_path / "model.opg")
    return path


def test_packed_weights_are_the_only_copy_for_all_fetches_and_sizes(saved):
    program = og.load(saved)
    run(program), run(program, "h1"), run(program, x=np.tile(X, (9, 1)))
    assert len(plans_of(program)) == 3 and not program.scope._arrays
    assert sum(x.array.nbytes for x in program.scope.prepared.values()) == 3 * 64 * 64 * 4
    np.testing.assert_array_equal(run(program), run(layers()))


@pytest.mark.parametrize("words", [256, 203])
def test_a_tied_embedding_is_held_once(tmp_path, words):
    table, ids = rng.normal(size=(words, 64)).astype("float32"), rng.integers(words, size=40)
    with og.program_guard(og.Program()) as program:
        weight = og.create_parameter(table.shape, None, "w", table)
        og.linear(og.tanh(og.embedding(og.data("x", ["n"], "int64"), weight)), weight).named("y")
    og.save(program, tmp_path / "tied.opg")
    program = og.load(tmp_path / "tied.opg")
    np.testing.assert_allclose(run(program, x=ids), np.tanh(table[ids]) @ table.T, 1e-4, 1e-4)
    assert not program.scope._arrays
    program.scope["w"] = table = table[::-1]
    np.testing.assert_allclose(run(program, x=ids), np.tanh(table[ids]) @ table.T, 1e-4, 1e-4)


def test_a_weight_that_is_set_reaches_every_plan(saved):
    program, built = og.load(saved), layers()
    run(program), run(program, "h1")
    for x in (program, built):
        x.scope["w1"] = x.scope["w0"]
    for fetch in ("h1", "y"):
        np.testing.assert_array_equal(run(program, fetch), run(built, fetch))


@pytest.mark.parametrize("change", [os.remove, lambda path: og.save(layers(seed=1), path)])
def test_a_loaded_model_outlives_its_file(saved, change):
    program = og.load(saved)
    change(saved)
    np.testing.assert_array_equal(run(program), run(layers()))
    og.save(program, saved)
    np.testing.assert_array_equal(run(og.load(saved)), run(layers()))


def test_a_file_that_is_written_over_gives_an_error_and_no_other_weights(saved, tmp_path):
    program = og.load(saved)
    og.save(layers(seed=1), tmp_path / "other.opg")
    shutil.copyfile(tmp_path / "other.opg", saved)
    with pytest.raises(og.Error, match="overwritten after it was loaded"):
        run(program)


def test_damage_is_found_when_the_file_is_loaded(saved):
    content = bytearray(saved.read_bytes())
    content[content.index(layers().scope["w1"].tobytes()[:16])] ^= 1
    saved.write_bytes(content)
    with pytest.raises(og.Error, match="'w1' fails its checksum"):
        og.load(saved)


def test_a_scope_keeps_the_first_value_that_a_run_has_seen():
    scope, executor = og.Scope(), og.Executor()
    (first,) = executor.run(layers(), {"x": X}, ["y"], scope)
    (second,) = og.Executor(compile=False).run(layers(seed=1), {"x": X}, ["y"], scope)
    np.testing.assert_allclose(first, second, 1e-3, 1e-4)


def test_a_model_loads_and_compiles_after_the_main_thread_has_ended(tmp_path):
    og.save(layers(15), path := tmp_path / "deep.opg")
    script = f"""
import threading, numpy as np, opgraph as og, opgraph.framework.io.stored
opgraph.framework.io.stored.SMALLEST_KEPT_OPEN = 0
def work():
    threading.main_thread().join()
    program = og.load({str(path)!r})
    print(og.Executor(threads=1).run(program, {{"x": np.ones((2, 64))}}, ["y"])[0].shape)
threading.Thread(target=work).start()
"""
    assert subprocess.check_output([sys.executable, "-P", "-c", script], text=True) == "(2, 64)\n"
