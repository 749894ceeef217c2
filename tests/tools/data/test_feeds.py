"""`--feed`: the files that people have."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import opgraph as og
from opgraph.tools import feeds
from opgraph.tools.feeds import read_feeds

CLEAN = "p0,p1,label\n0.5,1250.25,3\n-1.125,2,0\n"
X, Y = [[0.5, 1250.25], [-1.125, 2]], [3, 0]


def fed(source, shape=("batch", None), dtype="float64"):
    with og.program_guard(og.Program()) as program:
        og.data("x", shape, dtype)
    return read_feeds(program, [f"x={source}"])["x"]


def table(content, selection="", name="t.csv", **input):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return fed(f"{name}:{selection}", **input).tolist()


SAME = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "windows-1252": ("Größe €\n" + CLEAN).encode("cp1252"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "semicolons": CLEAN.replace(",", ";"),
    "thousands": "p0;p1;label\n0,5;1.250,25;3\n\u22121,125;2;0",
    "quotes and spaces": '"p0", "p1" , label \n "0.5", "1,250.25",3\n-1.125 , 2 ,"0"\n',
    "blank rows": "\n\n" + CLEAN.replace("\n", "\n,,\n \n"),
    "titles": "Run 7,,\nExported by,me\n\n" + CLEAN,
    "a title of two cells": "Exported by,me\n" + CLEAN,
    "sep": "sep=|\n" + CLEAN.replace(",", "|"),
    "case": CLEAN.upper(),
    "index": ",p0,p1,label\n0,0.5,1250.25,3\n1,-1.125,2,0\n",
    "index read back": "Unnamed: 0,p0,p1,label\n0,0.5,1250.25,3\n1,-1.125,2,0\n",
    "float labels": CLEAN.replace(",3", ",3.0"),
    "margins": "".join(f",{line},\n" for line in CLEAN.split()),
    "savetxt": "# " + CLEAN.replace(",", " "),
    "records": '[{"p0": 0.5, "p1": 1250.25, "label": 3}, {"label": 0, "p1": 2, "p0": -1.125}]',
}


@pytest.mark.parametrize("form", SAME)
def test_a_table_reads_like_a_clean_one(form):
    name = "t.json" if form == "records" else "T.CSV"
    assert table(SAME[form], "p0..p1", name) == table(SAME[form], "0..1", name) == X
    assert table(SAME[form], "label", name, shape=["batch"], dtype="int64") == Y
    assert table(SAME[form], "", name) == [[*x, y] for x, y in zip(X, Y, strict=True)]


@pytest.mark.parametrize(
    ("text", "selection", "expected"),
    [
        ("1,2\n3,4\n", "", [[1, 2], [3, 4]]),
        ("0,1,2\n3,4,5\n", "-1", [[2], [5]]),
        ("0,1\n0.5,1.5\n", "", [[0.5, 1.5]]),
        (",0,1\n0,7,8\n", "", [[7, 8]]),
        ("y\n1\n2\n", "", [[1], [2]]),
        ("My labels\ny\n1\n2\n", "y", [[1], [2]]),
        ("a,b,c,d\n1,2,3,4\n", "d,..b", [[4, 1, 2]]),
        ("p2,p10,p0,p1\n3,9,1,2\n", "p0..p2", [[1, 2, 3]]),
        ("a,A\n1,2\n", "A", [[2]]),
        ('id,note,a\nk1,"two\nlines",1\nk2,,2\n', "a", [[1], [2]]),
        ("k1,1,2\nk2,3,4\n", "1..", [[1, 2], [3, 4]]),
        ("t:s,flag\n1e3,TRUE\n-inf,false\n", "t:s,flag", [[1000, 1], [-math.inf, 0]]),
    ],
)
def test_headers_and_selections(text, selection, expected):
    assert table(text, selection) == expected


@pytest.mark.parametrize(
    ("text", "selection", "message"),
    [
        ("a,b\n1,2\n\n3,\n", "", "t.csv, row 4, column 'b': the cell is empty"),
        ("1,2\n3,4\n5,six\n", "", r"t.csv, row 3, column 1 .*'six' is no number"),
        ("1,,2\n3,,4\n", "1", "row 1, column 1 .*the cell is empty"),
        ("NA,2\n3,4\n", "", "row 1, column 0 .*'NA' is no number"),
        ("one,2\n3,4\n", "1", "row 1: 'one, 2' may be a header or data"),
        ("a\nnan\n1\n", "", "row 2, column 'a': 'nan' is no number"),
        ("a,b\n1,2\n3\n4,5\n", "a", "row 3, column 1 .*this row has 1"),
        ("a,b\n1,2\n3,4,5\n6,7\n", "a", "row 3, column 2 .*this row has 3"),
        ("a;b\n1.234;5\n", "", "row 2, column 'a': '1.234' may have decimals or a thousands"),
        ('a,b\n"1,234",5\n', "", "row 2, column 'a': '1,234' may have decimals"),
        ("id,a\nk,1\nTotal,1\n", "a", "row 3: 'Total' marks a row of totals"),
        ('a,b\n1,"open\n2,x\n3,y\n', "a", "row 2: .*quote"),
        ("a,a\n1,2\n", "a", "2 columns named 'a'"),
        ("label,b\n1,2\n", "lable", "did you mean 'label'"),
        ("1,2\n", "a", "has no header"),
        ("1,2\n", "2", r"no column 2, but 0\.\.1"),
        ("a,b\n1,2\n", "b..a", "comes after"),
        ("a,b\n", "", "no rows"),
    ],
)
def test_a_fault_in_a_table_is_named(text, selection, message):
    with pytest.raises(og.Error, match=message):
        table(text, selection)


@pytest.mark.parametrize("row", ["k,{}.5,2", '"k,";{},5;"2"', " k  {}.5 2"])
def test_a_long_table_has_its_faults_found(row):
    lines = [row.format(number) for number in range(800)]
    assert table("\n".join(lines), "1..") == [[number + 0.5, 2] for number in range(800)]
    lines[600] = lines[600][::-1].replace("2", "?", 1)[::-1]
    lines.insert(500, "")
    assert table("\n".join(lines), "1") == [[number + 0.5] for number in range(800)]
    with pytest.raises(og.FeedError, match=r"row 602, column 2 .*'\?' is no number"):
        table("\n".join(lines), "2")


def test_integers_are_exact_or_refused():
    assert table(f"a\n{2**62 + 1}\n", dtype="int64") == [[2**62 + 1]]
    for cell, dtype in [("2.5", "int64"), (2**63, "int64"), (256, "uint8"), ("1e39", "float32")]:
        with pytest.raises(og.FeedError, match=f"row 2, column 'a': .* does not fit .* {dtype}"):
            table(f"a\n{cell}\n", dtype=dtype)


def test_rows_take_the_trailing_dims():
    assert table("1,2,3,4\n", shape=["batch", 1, 2, 2]) == [[[[1, 2], [3, 4]]]]
    with pytest.raises(og.FeedError, match=r"4 columns, which do not fit .*\[batch, 3\]"):
        table("1,2,3,4\n", shape=["batch", 3])
    np.save("a.npy", np.zeros((5, 6)))
    assert fed("a.npy", ["batch", 2, 3]).shape == (5, 2, 3)
    np.save("a.npy", np.zeros((5, 3, 2)))
    assert fed("a.npy", ["batch", 1, 2, 3]).shape == (5, 3, 2)  # which the run then refuses


def test_npy_is_mapped_and_a_table_is_read_once(model, monkeypatch):
    assert isinstance(fed("x.npy"), np.memmap)
    np.save("none.npy", np.zeros((0, 2)))
    assert fed("none.npy").shape == (0, 2)
    read, paths = feeds.read_arrays, []
    monkeypatch.setattr(feeds, "read_arrays", lambda path, *_: paths.append(path) or read(path))
    Path("t.csv").write_text(CLEAN)
    assert read_feeds(model, ["x=t.csv:0..1", "y=t.csv:2"])["y"].tolist() == Y
    assert len(paths) == 1


@pytest.mark.parametrize("name", ["a.npz", "a.safetensors", "a.json"])
def test_archives(model, name):
    arrays = {"X": np.array(X), "y": np.array(Y), "other": np.ones((1, 1))}
    np.savez("a.npz", **arrays)
    save_file(arrays, "a.safetensors")
    Path("a.json").write_text(json.dumps({k: x.tolist() for k, x in arrays.items()} | {"by": "me"}))
    assert {k: x.tolist() for k, x in read_feeds(model, [name]).items()} == {"x": X, "y": Y}
    assert fed(f"{name}:other").tolist() == [[1]]
    with pytest.raises(og.FeedError, match="no array named absent"):
        fed(f"{name}:absent")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[[1, 2], [3, null]]", r"t.json, at \[1\]\[1\]: null is no number"),
        ('{"x": [[1, 2], [3]]}', r"t.json, at x\[1\]: its shape is \[1\]"),
        ('{"x": [1], "x": [2]}', "the key 'x' twice"),
        ('[{"a": 1}, {"b": 2}]', "row 1, column 'b': the cell is empty"),
        ("[1,\n2", "line 2, column 2: this is no JSON"),
    ],
)
def test_a_fault_in_json_is_named(text, message):
    with pytest.raises(og.Error, match=message):
        table(text, name="t.json")
