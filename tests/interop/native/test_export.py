"""An exported model gives Python's bits, and refuses what is wrong with its state untouched."""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from native_models import Exported, Refused
from safetensors.numpy import load_file, save_file

import opgraph as og
from opgraph.interop.native.runtime.tables import Status
from opgraph.tools.main import main


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def assert_same_bits(found, expected):
    assert [(x.dtype, x.shape) for x in found] == [(x.dtype, x.shape) for x in expected]
    assert [x.tobytes() for x in found] == [x.tobytes() for x in expected]


def refusal(status, words, call, *arguments):
    with pytest.raises(Refused, match=words) as caught:
        call(*arguments)
    assert caught.value.args[0] == status


def classifier():
    with og.program_guard(og.Program(seed=3)) as program:
        x, y = og.data("x", ["batch", 20]), og.data("y", ["batch"], "int64")
        hidden = og.dropout(og.relu(og.nn.BatchNorm1d(64)(og.nn.Linear(20, 64)(x))), 0.2)
        logits = og.nn.Linear(64, 5)(hidden).named("logits")
        og.optimizer.Adam(0.01).minimize(og.cross_entropy(logits, y).named("loss"))
    return program


def rows(count):
    return {"x": normal(count, 20, seed=count), "y": np.arange(count) % 5}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("exports")


@pytest.fixture(scope="module")
def predicting(folder):
    return Exported(classifier(), folder / "predict", cpu=None)


@pytest.fixture(scope="module")
def training(folder):
    return Exported(classifier(), folder / "learn", train=True)


def test_every_class_of_sizes_gives_python_s_bits(predicting):
    test = classifier().clone(for_test=True)
    with predicting.open(threads=0) as model:
        for count in (1, 0, 7, 100, 1000, 2500, 7):
            feed = {"x": rows(count)["x"]}
            assert_same_bits(model.run(feed), og.Executor().run(test, feed, ["logits"]))


def test_training_resumes_bit_for_bit_in_either_language(training, tmp_path):
    unbroken, resumed, exe = classifier(), classifier(), og.Executor()
    expected = [exe.run(unbroken, rows(20 + step), ["loss"])[0] for step in range(4)]
    found, saved, opg = [], tmp_path / "state.safetensors", tmp_path / "state.opg"
    for step, state in enumerate([None, saved]):
        with training.open(state) as model:
            found += model.run(rows(20 + step))
            model.save(saved)
    og.load_state(resumed, saved)
    found += exe.run(resumed, rows(22), ["loss"])
    og.save(resumed, opg)
    with training.open(opg, threads=1) as model:
        found += model.run(rows(23))
        model.save(saved)
    assert_same_bits(found, expected)
    assert_same_bits(*([x[k] for k in unbroken.scope] for x in (load_file(saved), unbroken.scope)))
    assert sorted(x.name for x in tmp_path.iterdir()) == ["state.opg", "state.safetensors"]


def test_a_refused_call_leaves_the_state(training, tmp_path):
    feed, loss = rows(4), np.zeros(1, "float32")
    x, y, out = (array.ctypes.data for array in (*feed.values(), loss))
    with training.open() as model:
        model.save(tmp_path / "before")
        bad = feed | {"y": feed["y"] + 2}
        refusal(Status.BAD_VALUE, "not one of the 5 classes.* at test_export.py", model.run, bad)
        refusal(Status.BAD_SIZE, "batch_norm.*; got batch = 1", model.run, rows(1))
        refusal(Status.BAD_SIZE, "negative; got batch = -40", model.call, -40, x, y, out)
        refusal(Status.BAD_SIZE, f"batch = {-(2**63)}", model.call, -(2**63), x, y, out)
        refusal(Status.BAD_SIZE, "too large", model.call, 2**62, x, y, out)
        refusal(Status.NO_MEMORY, "no memory for [0-9]+ more bytes", model.call, 2**46, x, y, out)
        refusal(Status.BAD_ARGUMENT, r"y int64\[batch\] is NULL", model.call, 4, x, 0, out)
        refusal(Status.BAD_FILE, "No such file", model.save, tmp_path / "nowhere" / "state")
        refusal(Status.BAD_FILE, "Is a directory", model.save, tmp_path)
        model.save(tmp_path / "after")
        assert_same_bits(model.run(feed), og.Executor().run(classifier(), feed, ["loss"]))
    assert (tmp_path / "before").read_bytes() == (tmp_path / "after").read_bytes()
    assert not list(tmp_path.parent.glob("*.tmp"))


def test_a_bad_state_file_is_named(predicting, tmp_path):
    content, path = Path(predicting.state).read_bytes(), tmp_path / "state"
    refusal(Status.BAD_FILE, "cannot read .*state: No such file", predicting.open, path)
    refusal(Status.BAD_FILE, "Is a directory", predicting.open, tmp_path)
    refusal(Status.BAD_ARGUMENT, "threads", predicting.open, None, -1)
    for length in (0, 5, 8, 100, len(content) - 1):
        path.write_bytes(content[:length])
        refusal(Status.BAD_FILE, "cut short", predicting.open, path)
    path.write_bytes((8).to_bytes(8, "little") + b"not json")
    refusal(Status.BAD_FILE, "no safetensors file", predicting.open, path)
    arrays = load_file(predicting.state)
    weight = arrays.pop("linear_1.weight")
    for other in (
        {},
        {"linear_1.weight": weight.T.copy()},
        {"linear_1.weight": weight.view("int32")},
    ):
        save_file(arrays | other, path)
        refusal(Status.BAD_FILE, r"lacks linear_1.weight float32\[5, 64\]", predicting.open, path)


def test_a_header_may_be_spelt_in_any_way(predicting, tmp_path):
    content = Path(predicting.state).read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    header = {k: dict(reversed(x.items())) for k, x in json.loads(content[8:end]).items()}
    text = json.dumps(
        header | {"__metadata__": {"note": '"linear_1.bias":{ }\\'}}, indent=2
    ).encode()
    (tmp_path / "state").write_bytes(len(text).to_bytes(8, "little") + text + content[end:])
    with predicting.open() as plain, predicting.open(tmp_path / "state") as spelt:
        assert_same_bits(*(x.run({"x": normal(2, 20)}) for x in (plain, spelt)))


def test_a_name_may_end_in_another_and_an_input_may_have_a_default(program, tmp_path):
    first, second = (og.create_global_var([2], x, name=k) for k, x in (('a"w', 1.0), ("w", 5.0)))
    (first + og.data("times", [], default=2.0) * second).named("y")
    y = np.zeros(2, "float32")
    with Exported(program, tmp_path / "names").open() as model:
        model.call(0, y.ctypes.data)
        assert [y.tolist(), model.run({"times": 3})[0].tolist()] == [[11, 11], [16, 16]]


def test_a_save_keeps_a_link_and_the_file_s_mode(predicting, tmp_path):
    (real := tmp_path / "real").touch(0o600)
    (link := tmp_path / "link").symlink_to(real)
    with predicting.open() as model:
        model.save(link)
    assert link.is_symlink() and real.stat().st_mode & 0o777 == 0o600 and load_file(real)


def test_what_the_model_has_lent_cannot_be_fed_to_it(program, tmp_path):
    x = og.data("x", [2])
    og.masked_select(x * 2, x > 0).named("y")
    values, lent = np.ones(2, "float32"), np.zeros(2, "int64")
    results = lent.ctypes.data, lent[1:].ctypes.data
    with Exported(program, tmp_path / "late").open() as model:
        model.call(values.ctypes.data, *results)
        refusal(Status.BAD_ARGUMENT, "x .* points into", model.call, int(lent[0]), *results)


def test_threads_may_each_have_a_handle(training):
    def losses(_):
        with training.open() as model:
            return [model.run(rows(300))[0] for _ in range(20)]

    threads, expected = len(os.listdir("/proc/self/task")), losses(0)
    assert len(os.listdir("/proc/self/task")) <= threads + 1  # The last may yet be on its way out.
    with ThreadPoolExecutor(3) as pool:
        for found in pool.map(losses, range(3)):
            assert_same_bits(found, expected)


def test_branches_loops_and_sizes_that_the_run_finds(program, tmp_path):
    x = og.data("x", [6])
    total, steps = og.scan(lambda carry, row: (carry + row, og.tanh(carry)), x[0], x)
    (grown,) = og.while_loop(lambda v: og.sum(v) < 1e4, lambda v: [v * 1.01], [abs(x) + 1])
    kept = og.masked_select(x, x > 0)
    pairs = og.nonzero(kept[:, None] > kept)
    chosen = og.cond(total > 0, lambda: og.sum(x[x < 0]), lambda: og.max(x))
    fetches = [steps, grown, pairs, kept, chosen, og.argsort(x), x, og.rand([3])]
    with Exported(program, tmp_path / "flow", fetches).open() as model:
        for values in (normal(6), -abs(normal(6)), abs(normal(6)), normal(6, seed=4)):
            assert_same_bits(
                model.run({x: values}), og.Executor().run(program, {x: values}, fetches)
            )


def test_a_quantized_decoder_fills_its_cache_and_undoes_a_failed_call(program, tmp_path):
    token, places = og.data("token", [1, 1], "int64"), og.data("places", [3, 1], "int64")
    table, head, cache = og.nn.Embedding(40, 32), og.nn.Linear(32, 40), og.nn.KVCache(2, 16, 6)

    def step(token, place):
        heads = og.swapaxes(og.reshape(table(token), [1, 1, 2, 16]), 1, 2)
        following = og.argmax(head(og.reshape(cache(heads, heads, heads, place), [1, 1, 32])), -1)
        return following, following

    og.scan(step, token, places)[1].named("tokens")
    small, feed = og.quantize(program, "int4"), {"token": [[7]], "places": [[0], [1], [2]]}
    with Exported(small, tmp_path / "decode", ["tokens"]).open() as model:
        assert_same_bits(model.run(feed), og.Executor().run(small, feed, ["tokens"]))
        refusal(Status.BAD_VALUE, "cache", model.run, feed | {"places": [[2], [5], [6]]})
        model.save(tmp_path / "state")
    saved = load_file(tmp_path / "state")
    assert_same_bits(saved.values(), [small.scope[name] for name in saved])


def test_values_that_a_tuned_kernel_refuses_are_computed_by_a_plain_one(program, tmp_path):
    x = og.data("x", [1, 64, 16, 16])
    y, feed = og.nn.Conv2d(64, 64, 3, padding=1)(x), {x: normal(1, 64, 16, 16)}
    with Exported(program, tmp_path / "image").open() as model:
        for corner in (1, np.inf, 2):
            feed[x][0, 0, 0, 0] = corner
            assert_same_bits(model.run(feed), og.Executor().run(program, feed, [y]))
    assert next(iter(program.plans.values())).retries


def test_two_models_link_into_one_c_or_cpp_program(predicting, training, program, folder):
    (-og.data("class", ["int */ n"])).named("INT8_MAX")
    og.export(program, folder / "odd-name", cpu="native")
    (folder / "app.c").write_text(
        """#include "predict.h"
        #include "learn.h"
        #include "odd-name.h"
        int main(void) {
            odd_name_model *odd; learn_model *learn; float x = 2, y = 0;
            if (odd_name_open(&odd, "odd-name.safetensors", 1)) return 1;
            if (odd_name_run(odd, 1, &x, &y)) return 1;
            if (learn_open(&learn, "predict.safetensors", 1) != LEARN_BAD_FILE || learn) return 2;
            odd_name_close(odd); learn_close(learn);
            return y != -2 || !*learn_error(0) || *predict_error(0);
        }
        """
    )
    for words in ("cc -std=c99", "c++ -x c++"):
        line = f"{words} -Wall -Wextra -pedantic -Werror app.c -x none predict.o learn.o odd-name.o"
        subprocess.run([*line.split(), "-lm", "-lpthread", "-o", "app"], cwd=folder, check=True)
        subprocess.run([folder / "app"], cwd=folder, check=True)
    assert "const float *x, /* in: x float32[batch, 20] */" in (folder / "predict.h").read_text()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"target": "riscv64-linux-gnu"}, "the targets are"),
        ({"target": "aarch64-linux-gnu", "cpu": "cortex-a67"}, "cortex-a76"),
        ({"train": True}, "trains nothing"),
        ({"fetch_list": []}, "compute nothing"),
        ({"fetch_list": ["inverse"]}, r"linalg_\w+, built at test_export.py:\d+"),
        ({"path": "model.o"}, "adds the endings itself"),
        ({"path": "."}, "is a folder; add a name"),
        ({"target": "x86_64-linux-gnux32"}, "the targets are"),
        ({"path": "3d"}, "start it with a letter"),
        ({"path": "/dev/null/model", "fetch_list": ["x"]}, "there is no folder"),
    ],
)
def test_what_cannot_be_exported_is_refused(program, tmp_path, monkeypatch, options, words):
    og.linalg.inv(og.data("x", [2, 2])).named("inverse")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(og.Error, match=words):
        og.export(program, **{"path": "model"} | options)
    assert not os.listdir()


def test_the_command_writes_three_files(program, tmp_path):
    og.relu(og.data("x", [3])).named("y")
    og.save(program, tmp_path / "model.opg")
    words = [
        "export",
        f"{tmp_path}/model.opg",
        "-o",
        f"{tmp_path}/out",
        "--target",
        "aarch64-linux-gnu",
    ]
    done = CliRunner().invoke(main, words)
    assert "out_run(model, const float *x, float *y)" in done.output
    assert (tmp_path / "out.o").read_bytes()[18] == 183  # ELF's number for AArch64
    assert sorted(x.suffix for x in tmp_path.glob("out.*")) == [".h", ".o", ".safetensors"]
