"""One table in each format, as its usual writer saves it, with words and with gaps."""

import gzip
import sys
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest

import opgraph as og
from opgraph.tools.feeding.options import Reading
from opgraph.tools.feeds import Feeder, read_feeds

NAN = np.nan
FRAME = pd.DataFrame(
    {"a": [0.5, NAN, -1.25, 3.75], "b": [7, 8, 9, 2**40], "town": ["Köln", "a, b", None, "Köln"]}
)


def as_r_writes(frame, path):
    cells = frame.map(lambda x: "NA" if pd.isna(x) else f'"{x}"' if isinstance(x, str) else str(x))
    rows = [" ".join([f'"{at}"', *row]) for at, row in enumerate(cells.values, 1)]
    Path(path).write_text("\n".join([" ".join(f'"{x}"' for x in frame), *rows]) + "\n", "utf-8")


WRITERS = {
    "t.csv": lambda x, path: x.to_csv(path, index=False),
    "t.tsv.gz": lambda x, path: x.to_csv(path, sep="\t", na_rep="NA"),
    "t.txt": as_r_writes,
    "t.json": lambda x, path: x.to_json(path, orient="records"),
    "t.jsonl": lambda x, path: x.to_json(path, orient="records", lines=True),
    "t.jsonl.gz": lambda x, path: x.to_json(path, orient="records", lines=True),
    "t.parquet": lambda x, path: x.set_axis(x.index**2 + 3).to_parquet(path),
    "kinds.parquet": lambda x, path: x.astype({"town": "category"}).to_parquet(path),
    "t.xlsx": lambda x, path: x.to_excel(path),
    "margins.xlsx": lambda x, path: x.to_excel(path, index=False, startrow=2, startcol=1),
}


def fed(source, width=None, **reading):
    with og.program_guard(og.Program()) as program:
        og.data("x", ["batch", width], "float64")
    return Feeder(program, Reading(**reading), trains=True).read([f"x={source}"], True).feed["x"]


@pytest.fixture(params=WRITERS)
def file(request):
    WRITERS[request.param](FRAME, request.param)
    return request.param


def test_gaps_are_handled_alike(file):
    expected = {
        "mean": [[0.5, 7, 0], [1, 8, 1], [-1.25, 9, 0], [3.75, 2**40, 0]],
        "zero": [[0.5, 7, 0], [0, 8, 1], [-1.25, 9, 0], [3.75, 2**40, 0]],
        "drop": [[0.5, 7, 0], [3.75, 2**40, 0]],
        "keep": [[0.5, 7, 0], [NAN, 8, 1], [-1.25, 9, NAN], [3.75, 2**40, 0]],
    }
    for how, rows in expected.items():
        np.testing.assert_array_equal(fed(file, 3, missing=how), rows, how)
    for column in ("a", "town"):
        with pytest.raises(og.FeedError, match=rf"{file}, row \d, column '{column}'.*--missing"):
            fed(f"{file}:{column}")
    assert fed(f"{file}:b").ravel().tolist() == FRAME.b.tolist()


def test_words_get_a_column_each_if_the_input_has_room(file):
    assert fed(f"{file}:town,b", 3, missing="zero")[:3].tolist() == [
        [1, 0, 7],
        [0, 1, 8],
        [0, 0, 9],
    ]
    with pytest.raises(og.FeedError, match="2 columns, or 3 with one for each category"):
        fed(f"{file}:town,b", 4, missing="zero")


def test_standard_scores_are_those_of_the_filled_columns():
    FRAME.assign(b=5).to_csv("t.csv", index=False)
    filled = FRAME.a.fillna(1)
    expected = [(filled - filled.mean()) / filled.std(ddof=0), [0] * 4]
    np.testing.assert_allclose(fed("t.csv:a,b", missing="mean", standardize=True).T, expected)


@pytest.mark.parametrize("name", ["a.npy", "a.json"])
def test_gaps_in_an_array(name):
    np.save("a.npy", [[1, NAN], [3, 4]])
    Path("a.json").write_text("[[1, null], [3, 4]]")
    assert fed(name, missing="mean").tolist() == [[1, 4], [3, 4]]
    assert fed(name, missing="drop").tolist() == [[3, 4]]


def test_spellings_of_a_word_are_one_category_but_symbols_differ():
    Path("t.csv").write_text("a,b\nyes,aa\nNo,Aa\nYES ,aa\nno,aa\nyes,Aa\n")
    assert fed("t.csv", 2).tolist() == [[1, 1], [0, 0], [1, 1], [0, 1], [1, 0]]


@pytest.mark.parametrize("name", ["t.xlsx", "t.parquet", "t.jsonl", "t.json"])
def test_numbers_in_text_show_their_decimal_mark(name):
    WRITERS[name](pd.DataFrame({"a": ["1.250,25", "4.100"], "b": [4.125, 1]}), name)
    assert fed(name).tolist() == [[1250.25, 4.125], [4100, 1]]


def test_a_gap_as_python_writes_it_in_json_lines():
    Path("t.jsonl").write_text('{"a": NaN, "b": "NaNa"}\n{"a": 2, "b": "x"}\n')
    assert fed("t.jsonl", 2, missing="mean").tolist() == [[2, 0], [2, 1]]


def test_a_mistyped_number_is_no_category():
    Path("t.csv").write_text("a,b\n1,1\n2,2\n3,3O\n4,4\n")
    with pytest.raises(og.FeedError, match="row 4, column 'b': '3O' is no number"):
        fed("t.csv", missing="mean")


def test_ids_are_no_categories():
    Path("t.csv").write_text("id,b\n" + "".join(f"k{n},1\n" for n in range(30)))
    with pytest.raises(og.FeedError, match=r"column 'id'.* no categories; choose the other"):
        fed("t.csv")


@pytest.mark.parametrize("rows", [3, 900])
@pytest.mark.parametrize("delimiter", [" ", ",", "\t"])
@pytest.mark.parametrize("header", ["", "p q r", "Run 7\nof 2024, in volts\np,q,r", "made today"])
def test_what_savetxt_writes(header, delimiter, rows):
    values = np.random.default_rng(0).normal(size=(rows, 3))
    np.savetxt("t.txt", values, delimiter=delimiter, header=header, footer="the end, at last")
    np.testing.assert_array_equal(fed("t.txt"), values)
    if header.endswith("r"):
        np.testing.assert_array_equal(fed("t.txt:r,p"), values[:, [2, 0]])


@pytest.mark.parametrize(
    "text",
    [
        '"p" "q"\n"1" 0.5 2\n"2" 3 4\n',
        "p q\n1 0.5 2\n2 3 4\n",
        '"p"\t"q"\n"Mazda RX4"\t0.5\t2\n"Valiant"\t3\t4\n',
        "p\tq\nMazda RX4\t0.5\t2\nValiant\t3\t4\n",
        "p q\n5 0.5 2\n9 3 4\n",
        '"p";"q"\n"1";0,5;2\n"2";3;4\n',
        '"","p","q"\n"1",0.5,2\n"2",3,4\n',
        "#by hand\np,q\n0.5,2\n# 9,9\n#so far\n3,4\n",
    ],
)
def test_what_r_writes_and_comments(text):
    Path("t.txt").write_text(text)
    assert fed("t.txt").tolist() == fed("t.txt:p,q").tolist() == [[0.5, 2], [3, 4]]


def test_a_cell_that_starts_with_a_hash_is_no_comment():
    Path("t.csv").write_text("tag,p\n# 1,2\n# love it,4\nok,6\n# the end\n")
    assert fed("t.csv:p").tolist() == [[2], [4], [6]]
    Path("t.csv").write_text("p,q\n1,2\n#N/A,4\n3,6\n")
    assert fed("t.csv", missing="mean").tolist() == [[1, 2], [2, 4], [3, 6]]


@pytest.mark.parametrize("name", ["t.parquet", "t.jsonl"])
def test_lists_and_records_in_a_cell_are_columns(name):
    frame = pd.DataFrame({"v": [[1, 2], [3, 4]], "at": [{"x": 5}, {"x": 6}], "ok": [True, False]})
    frame.to_parquet("t.parquet")
    frame.to_json("t.jsonl", orient="records", lines=True)
    assert fed(name).tolist() == [[1, 2, 5, 1], [3, 4, 6, 0]]
    assert fed(f"{name}:at.x,v_1").tolist() == [[5, 2], [6, 4]]


def test_the_first_visible_sheet_that_holds_something():
    book = openpyxl.Workbook()
    book.create_sheet("hidden").append([9, 9])
    book["hidden"].sheet_state, sheet = "hidden", book.create_sheet("data")
    for row in (["Prices of May"], [], ["p", "q"], [1, "2.5"], [], [3, 4]):
        sheet.append(row)
    book.save("t.xlsx")
    assert fed("t.xlsx:q,p").tolist() == [[2.5, 1], [4, 3]]


@pytest.mark.parametrize("name", ["t.parquet", "t.xlsx", "t.tsv.gz", "t.jsonl"])
def test_a_file_that_is_cut_short(name):
    WRITERS[name](FRAME, name)
    Path(name).write_bytes(Path(name).read_bytes()[:-9])
    with pytest.raises(og.FileError, match=f"cannot read {name}"):
        fed(name, missing="keep")


def test_any_format_may_be_zipped(model):
    Path("x.npy.gz").write_bytes(gzip.compress(Path("x.npy").read_bytes()))
    assert read_feeds(model, ["x=x.npy.gz"])["x"].tolist() == [[1, 2], [3, 4]]


def test_a_missing_library_names_the_extra(monkeypatch):
    WRITERS["t.xlsx"](FRAME, "t.xlsx")
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(og.FileError, match=r"t\.xlsx needs the module openpyxl.*\[data\]"):
        fed("t.xlsx")
