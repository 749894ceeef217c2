"""`opgraph train` with --classify, --regress, --freeze and --lr."""

import json
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest
from onnx_texts import model_of
from PIL import Image

import opgraph as og

TRAIN = "train net.opg --feed x=t.csv:age..income --missing mean --standardize --quiet -o out.opg"
CLASSIFY = f"{TRAIN} --feed label=t.csv:plan --classify --epochs 1"


@pytest.fixture(autouse=True)
def table(model, people):
    (frame := people(200)).to_csv("t.csv", index=False)
    return frame


def changed(before="net.opg", after="out.opg"):
    old, new = og.load(before), og.load(after)
    same = {
        x.name for x in old.parameters() if np.array_equal(old.scope[x.name], new.scope[x.name])
    }
    return {x.name.partition(".")[0] for x in new.parameters() if x.name not in same}


@pytest.mark.parametrize("last", [lambda x: x, lambda x: og.softmax(x, -1)])
@pytest.mark.parametrize("outputs", [3, 7])
def test_the_last_layer_is_replaced_if_the_classes_differ(done, net, table, outputs, last):
    net(5, outputs, last=last)
    notes = done(f"{CLASSIFY} --lr 0")
    assert ("it had 7 outputs, and the data has 3 classes" in notes) == (outputs == 7)
    assert changed() == ({"head"} if outputs == 7 else set())
    chances = pd.DataFrame(done("run out.opg --feed t.csv --json"))
    right = [chances[f"probability_{name}"][at] for at, name in enumerate(table.plan)]
    loss = done("evaluate out.opg --feed t.csv --json")["loss"]
    assert loss == pytest.approx(-np.log(right).mean(), 1e-5)
    assert np.shape(done("run out.opg --feed t.csv --fetch out --json")["out"]) == (200, 3)


def test_a_large_model_learns_more_slowly_than_its_new_layer(done, net):
    program = net(5, 7, hidden=200_000)
    name = program.parameters()[0].name
    for options, rate in {"": 3e-5, "--lr 0.01": 0.01}.items():
        done(f"{CLASSIFY.replace('epochs', 'steps')} --batch-size 2 {options}")
        moved = og.load("out.opg").scope[name] - program.scope[name]
        assert np.abs(moved).max() == pytest.approx(rate, 0.01)  # Adam's first step


def test_numbers_name_classes_in_the_order_of_their_values(done, net, table):
    net(5, 3)
    codes = {"small": 10, "medium": 9, "large": -1}
    table.assign(plan=table.plan.map(codes)).to_csv("t.csv", index=False)
    done(CLASSIFY)
    assert done("evaluate out.opg --feed t.csv --json")["classes"] == ["-1", "9", "10"]


def test_a_regression_predicts_in_the_units_of_its_target(done, refused, net, table):
    net(5, 4)
    done(f"{TRAIN} --feed price=t.csv:price --regress --epochs 20 --lr 0.02")
    found = done("evaluate out.opg --feed t.csv --json")
    errors = np.ravel(done("run out.opg --feed t.csv --json")["out"]) - table.price
    assert found["rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)), 1e-4)
    assert found["r2"] > 0.75
    assert "is a regression" in refused("run out.opg --feed t.csv --top 1")
    table[:100].to_csv("t.csv", index=False)
    assert "other data" in done(
        f"{TRAIN} --feed price=t.csv:price --regress --epochs 41 --lr 0.02 --resume"
    )
    done("convert out.opg net.opg --inference")
    done(f"{TRAIN} --feed price=t.csv:price,price --regress --epochs 20 --lr 0.02")
    assert done("evaluate out.opg --feed t.csv --json")["r2"] > 0.75


def test_one_logit_does_for_two_classes(done, net, table):
    net(5, 1, last=og.sigmoid)
    table.assign(plan=table.plan == "large").to_csv("t.csv", index=False)
    assert "replaced" not in done(f"{CLASSIFY} --lr 0.05")
    own = np.ravel(done("run out.opg --feed t.csv --fetch out --json")["out"])
    assert done("run out.opg --feed t.csv --json")["probability_True"] == pytest.approx(own, 1e-4)
    assert done("evaluate out.opg --feed t.csv --json")["accuracy"] > 0.75


def test_a_float16_model_from_onnx(done):
    weights = ", ".join(["14336"] * 35)  # the bits of 0.5
    text = f"""(float16[n, 5] x) => (float16[n, 7] y) <float16[7, 5] w = {{{weights}}}> {{
        z = Gemm<transB = 1>(x, w) y = Softmax(z) }}"""
    onnx.save(model_of(text), "net.onnx")
    notes = done(f"{CLASSIFY.replace('net.opg', 'net.onnx')} --lr 0.1")
    assert "replaced the last layer, w:" in notes
    assert done("evaluate out.opg --feed t.csv --json")["accuracy"] > 0.5


def test_labels_as_numpy_writes_them(done, net):
    net(2, 3)
    np.savetxt("y.txt", [1, 20]), np.save("hot.npy", np.eye(2)[::-1])
    line = "train net.opg --feed x=x.npy --classify --epochs 1 -o out.opg --feed label="
    assert "classes are 1, 20" in done(f"{line}y.txt")
    assert "classes are 0, 1" in done(f"{line}hot.npy")


def test_freezing(done, refused, net):
    net(5, 3)
    done(f"{CLASSIFY} --freeze body")
    assert changed() == {"head"}
    assert "matches no parameter; their names and layers start with body, head" in refused(
        f"{CLASSIFY} --freeze bodies"
    )
    assert "leaves no parameter to train" in refused(f"{CLASSIFY} --freeze '*'")
    net(5, 7)
    done(f"{CLASSIFY} --freeze '*'")
    assert changed() == {"head"}


def test_a_saved_optimizer_takes_another_rate_and_leaves_what_is_frozen(done, net):
    net(5, 3)
    done(f"{CLASSIFY} --optimizer adamw")
    again = "train out.opg --feed t.csv --epochs 1 -o more.opg"
    for options, expected in [
        ("", {"body", "head"}),
        ("--lr 0", set()),
        ("--freeze 'h*'", {"body"}),
    ]:
        done(f"{again} {options}")
        assert changed("out.opg", "more.opg") == expected
    assert "rate is 0.5 from here on" in done(f"{CLASSIFY} --optimizer adamw --resume --lr 0.5")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "one of --classify, --regress and --loss"),
        ("--classify", "there are no labels; give --feed label=FILE:COLUMN"),
        ("--classify --feed label=t.csv:price", "predict a quantity with --regress"),
        ("--regress --feed label=t.csv:price --normalize imagenet", "try --standardize"),
        ("--regress --feed label=t.csv:plan", "column 'plan'"),
    ],
)
def test_what_is_refused(refused, net, options, message):
    net(5, 3)
    assert message in refused(f"{TRAIN} --epochs 1 {options}")


def write_photos(folder, count, seed):
    rng = np.random.default_rng(seed)
    for channel, name in enumerate(["red", "green", "blue"]):
        Path(folder, name).mkdir(parents=True)
        for number in range(count):
            pixels = rng.integers(150, size=(*rng.integers(6, 20, 2), 3)) + 100 * np.eye(3)[channel]
            Image.fromarray(pixels.astype("uint8")).save(f"{folder}/{name}/{number}.jpg")


@pytest.mark.parametrize("batch", ["batch", 1, 4])
def test_from_folders_of_images_to_guesses(done, opgraph, batch):
    with og.program_guard(og.Program(seed=1)) as program:
        with og.name_scope("stem"):
            x = og.relu(og.nn.Conv2d(3, 8, 3)(og.data("input", [batch, 3, 8, 8])))
        with og.name_scope("fc"):
            logits = og.nn.Linear(8, 20)(og.mean(x, [2, 3]))
    og.to_onnx(program, "net.onnx", [logits])
    write_photos("train", 8, 0), write_photos("test", 4, 1)
    options = "--classify --validate test --normalize imagenet --lr 0.1 --epochs 4 --json"
    last = done(f"train net.onnx --feed input=train {options} -o out.opg")["history"][-1]
    found = json.loads(opgraph("evaluate out.opg --feed input=test --json").stdout)
    assert found["accuracy"] == last["val_accuracy"] == 1
    assert found["loss"] == pytest.approx(last["val_loss"], abs=1e-5)
    Path("test/red/3.jpg").unlink()
    done("run out.opg --feed input=test --top 3 -o guesses.csv")
    guesses = pd.read_csv("guesses.csv")
    assert guesses.class_1.tolist() == [x.partition("/")[0] for x in guesses.file]
    assert len(guesses) == 11
    assert done("run out.opg --feed test/red/0.jpg --json")["class"] == ["red"]
    Path("test/blue").rename("test/navy")
    assert "'navy' is none of the" in opgraph("evaluate out.opg --feed input=test").stderr


def test_each_subfolder_is_a_class_whatever_its_name(done, net):
    net(4, 5)
    for name in (names := ["#1", "1", "NA", "Yes", "yes"]):
        Path("f", name).mkdir(parents=True)
        Image.new("L", (2, 2)).save(f"f/{name}/a.png")
    done("train net.opg --feed x=f --classify --epochs 1 -o out.opg")
    assert done("evaluate out.opg --feed f --json")["support"] == dict.fromkeys(names, 1)


@pytest.mark.parametrize("form", ["{}.png", "f/{}.png", "{}"])
def test_a_table_of_labels_names_its_images(done, refused, net, form):
    net(4, 2)
    Path("f").mkdir()
    for number in range(12):
        Image.new("L", (2, 2), number).save(f"f/{number}.png")
    rows = "".join(f"{n % 2},{form.format(n)}\n" for n in range(1, 12))
    Path("t.csv").write_text(f"odd,image\n{rows}")
    done("train net.opg --feed x=f label=t.csv:odd --classify --epochs 1 -o out.opg")
    found = done("run out.opg --feed x=f label=t.csv --fetch x label --json")
    assert found["file"] == [f"{n}.png" for n in range(1, 12)]
    assert [round(255 * x[0]) % 2 for x in found["x"]] == found["label"]
    Path("f/7.png").unlink()
    assert "row 8, column 'image': f has no one image" in refused(
        "evaluate out.opg --feed x=f label=t.csv"
    )
