"""A table with words and gaps: training on it, and feeding the file other tables afterwards."""

from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import opgraph as og

FEEDS = "--feed x=train.csv:age..income label=train.csv:plan"
TRAIN = f"train net.opg {FEEDS} --classify --missing mean --standardize --quiet -o out.opg"


@pytest.fixture
def trained(done, net, people):
    """Gives the table in new.csv, which out.opg has not seen."""
    net(5, 3)
    people(100).to_csv("train.csv", index=False)
    (new := people(40, seed=1)).to_csv("new.csv", index=False)
    done(f"{TRAIN} --epochs 1")
    return new


def test_it_trains_as_well_as_scikit_learn(done, net, people):
    net(5, 3, hidden=100)
    train, test = people(1000), people(3000, seed=1)
    train.to_csv("train.csv", index=False), test.to_parquet("test.parquet")
    done(f"{TRAIN} --epochs 120 --batch-size 200")
    steps = make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), ["age", "income"]),
        (make_pipeline(SimpleImputer(strategy="most_frequent"), OneHotEncoder()), ["town"]),
    )
    peer = make_pipeline(steps, MLPClassifier(random_state=0, tol=1e-3)).fit(train, train.plan)
    accuracy = done("evaluate out.opg --feed test.parquet --json")["accuracy"]
    assert accuracy > peer.score(test, test.plan) - 0.02 > 0.7


def test_other_data_is_filled_and_scaled_as_the_training_data_was(done, trained):
    train = pd.read_csv("train.csv")
    numbers = train[["age", "income"]]
    mean, spread = numbers.mean(), numbers.fillna(numbers.mean()).std(ddof=0)
    scaled = (trained[["age", "income"]].fillna(mean) - mean) / spread
    towns = pd.get_dummies(trained.town.fillna(train.town.mode()[0]))
    expected = np.column_stack([scaled.age, towns[["Bern", "Köln", "Oslo"]], scaled.income])
    np.testing.assert_allclose(
        done("run out.opg --feed new.csv --fetch x --json")["x"], expected, 0, 1e-6
    )


def test_columns_are_found_by_name(done, trained):
    expected = done("run out.opg --feed x=new.csv --json")
    other = trained[["income", "id", "town", "age"]].rename(columns={"age": " AGE"})
    other.to_csv("other.csv", index=False), other.to_excel("other.xlsx", index=False)
    for source in ("other.csv", "other.xlsx", "other.csv:age..income", "new.csv:income,town,age"):
        assert done(f"run out.opg --feed x={source} --json") == expected, source
    assert done("run out.opg --feed x=new.csv --batch-size 40 --json") == expected


def test_a_program_with_its_own_loss_remembers_its_columns_too(done):
    Path("t.csv").write_text("a,b,y\n1,2,1\n3,4,-1\n")
    Path("other.csv").write_text("b,a\n2,1\n")
    done("train model.opg --feed x=t.csv:a..b y=t.csv:y --epochs 1 -o out.opg")
    assert done("run out.opg --feed x=other.csv --fetch x --json") == {"x": [[1, 2]]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.drop(columns="income"), "has no column 'income', on which x was trained"),
        (lambda x: x.replace("Bern", "Berne"), "column 'town': 'Berne' is none of the categories"),
        (lambda x: x.replace("large", "huge"), "column 'plan': 'huge' is none of the categories"),
    ],
)
def test_what_training_has_not_seen_is_named(refused, trained, change, message):
    change(trained).to_csv("other.csv", index=False)
    assert message in refused("evaluate out.opg --feed other.csv")


def test_a_missing_label_is_named(refused, trained):
    trained.drop(columns="plan").to_csv("other.csv", index=False)
    assert "it needs the column plan" in refused("evaluate out.opg --feed other.csv")


@pytest.mark.parametrize(
    ("header", "other", "message"),
    [("T,t,y", "T,z,y", "has no column 't'"), ("a,b,b", "b,a,b", "has 'b' in place of 'a'")],
)
def test_one_column_never_stands_in_for_another(done, refused, header, other, message):
    Path("t.csv").write_text(f"{header}\n1,2,1\n3,4,-1\n")
    Path("other.csv").write_text(f"{other}\n1,2,1\n")
    done("train model.opg --feed x=t.csv:0..1 y=t.csv:2 --epochs 1 -o out.opg")
    assert message in refused("run out.opg --feed x=other.csv")


def test_an_input_of_any_width_stays_so(done, program):
    og.optimizer.SGD(0).minimize(og.sum(og.data("x", ["n", "m"]) * og.create_parameter([])))
    og.save(program, "m.opg")
    Path("t.csv").write_text("a,b,c\n1,2,3\n")
    done("train m.opg --feed x=t.csv:a..b --epochs 1 -o out.opg")
    assert done("run out.opg --feed x=t.csv:a..c --fetch x --json") == {"x": [[1, 2, 3]]}


def test_labels_among_the_features_are_warned_of(done):
    Path("t.csv").write_text("a,y\n1,1\n3,-1\n")
    line = "train model.opg --feed x=t.csv y=t.csv:y --epochs 1 -o out.opg"
    assert "and so the labels too" in done(line)


@pytest.mark.parametrize("name", ["t.jsonl", "t.parquet", "t.xlsx"])
def test_kept_columns_keep_their_text(done, trained, name):
    frame = trained[:1].assign(id="2024-01-02T10:00:00+02:00", price=2.457)
    frame.to_json("t.jsonl", orient="records", lines=True)
    frame.to_parquet("t.parquet"), frame.to_excel("t.xlsx")
    found = done(f"run out.opg --feed {name} --keep id --keep price --json")
    assert (found["id"], found["price"]) == (frame.id.tolist(), ["2.457"])


def test_other_files_remember_the_same(done, trained):
    expected = done("run out.opg --feed new.csv --json")
    done("convert out.opg small.opg --inference")
    og.save(og.load("small.opg").clone(for_test=True), "copy.opg")
    assert done("run copy.opg --feed new.csv --json") == expected
    done("quantize small.opg narrow.opg")
    assert done("run narrow.opg --feed new.csv --json").keys() == expected.keys()
    assert "Bern, Köln, Oslo" in done("show copy.opg")


def test_predictions_carry_ids_and_classes(done, trained):
    done("run out.opg --feed new.csv --keep id -o all.csv")
    done("run out.opg --feed new.csv --keep id --top 2 -o top.csv")
    everything, top = (pd.read_csv(x, dtype={"id": str}) for x in ("all.csv", "top.csv"))
    chances = everything.filter(like="probability_").rename(columns=lambda x: x.partition("_")[2])
    assert list(everything) == [
        "id",
        "class",
        *(f"probability_{x}" for x in sorted({*trained.plan})),
    ]
    assert list(top) == ["id", "class_1", "probability_1", "class_2", "probability_2"]
    assert top.id.tolist() == trained.id.tolist()
    assert top.class_1.tolist() == everything["class"].tolist() == chances.idxmax(axis=1).tolist()
    np.testing.assert_array_equal(top.probability_2, np.sort(chances)[:, 1])
    logits = done("run out.opg --feed new.csv --fetch out --json")["out"]
    np.testing.assert_allclose(chances, np.exp(logits) / np.exp(logits).sum(1, keepdims=True), 1e-5)


def test_ids_stay_with_their_rows_when_some_are_dropped(done, trained):
    found = done("run out.opg --feed new.csv --keep id --missing drop --json")
    whole = done("run out.opg --feed new.csv --json")["probability_small"]
    assert found["id"] == trained.dropna().id.tolist() != trained.id.tolist()
    np.testing.assert_allclose(
        found["probability_small"], np.take(whole, trained.dropna().index), 1e-5
    )


def test_text_stays_text_in_a_spreadsheet(done, trained):
    ids = ["=1+1", "@x", "007", "-3"]
    trained[:4].assign(id=ids).to_csv("new.csv", index=False)
    for name in ("out.csv", "out.xlsx"):
        done(f"run out.opg --feed new.csv --keep id -o {name}")
    assert pd.read_csv("out.csv", dtype=str).id.tolist() == ["'=1+1", "'@x", "007", "-3"]
    cells = openpyxl.load_workbook("out.xlsx").active["A"][1:]
    assert [(x.value, x.data_type) for x in cells] == [(x, "s") for x in ids]


def test_resuming_warns_of_other_data_or_another_batch_size(done, trained):
    assert "Warning" not in done(f"{TRAIN} --epochs 2 --resume")
    done(f"{TRAIN} --epochs 2".replace("out.opg", "whole.opg"))
    assert Path("out.opg").read_bytes() == Path("whole.opg").read_bytes()
    assert "a batch size of 32, not 16" in done(f"{TRAIN} --epochs 2 --resume --batch-size 16")
    trained.to_csv("train.csv", index=False)
    assert "trained on other data" in done(f"{TRAIN} --epochs 9 --resume --batch-size 16")
    assert og.load("out.opg").feeding.encodings == og.load("whole.opg").feeding.encodings


def test_a_gap_in_a_label_is_never_filled(done, net, people):
    net(5, 3)
    frame = people(65)
    frame.assign(plan=frame.plan.mask(frame.index == 3)).to_csv("train.csv", index=False)
    assert "dropped 1 row with a gap for label: 5" in done(f"{TRAIN} --epochs 1")
    assert og.load("out.opg").scope.step == 2


def test_a_file_of_release_0_2_remembers_its_table(done):
    Path("fed.opg").write_bytes((Path(__file__).parents[2] / "saved" / "fed.opg").read_bytes())
    Path("t.csv").write_text("town,age\nOslo,30\nBern,\n")
    found = done("run fed.opg --feed t.csv --fetch x --top 1 --json")
    np.testing.assert_allclose(found["x"], [[-(1.5**0.5), 0, 1], [0, 1, 0]], 1e-6)
    assert found["class_1"] == ["small", "large"]
