"""A table never gains its header as a row, nor loses a row as its header."""

import json
from pathlib import Path

import numpy as np
import pytest

import opgraph as og
from opgraph.tools.data.arrays import read_arrays
from opgraph.tools.feeding.options import Reading
from opgraph.tools.feeds import read_feeds

# A slash ends a row.
HEADERS = [
    "region,2019,2020,2021/north,1,2,3/south,4,5,6",
    "region,2021,2020/north,1,2",
    "Sales//region;1990;2000;2010/north;1,5;2;3/south;4;5;6",
    "2019,2020,2021/1,2,3/4,5,6",
    ",2019,2020/north,1,2/south,4,5",
    "name,201901,201902,201903,note/a,1,2,3,x/b,4,5,6,y",
    "name,2019-01,2019-02/a,1,2/b,4,5",
    "id,1990,2000,2005/1,5,6,7/2,8,9,4",
    "id,1,2,3/1,5,6,7/2,8,9,4",
    "0,1,target/5,3,1/2,8,0",
    "0,1,2/0.5,1.5,0.1/0.2,0.3,0.9",
    "0,1/ann,7/bob,3",
    ",0,1,2/0,1,2,3/1,4,5,6",
    "# 5,10/1,2/3,4",
]
DATA = [
    "1,2,3/4,5,6",
    "0,1,2/3,4,5/6,7,8",
    "1,2,3/10,20,30/5,1,7",
    "1,2/0.5,0.25",
    "0,1/1,0/1,1/0,0",
    "0,0,0/0.1,0.5,0.7/0.2,0.4,0.9",
    "1,0/0,1/0,1/0,1/0,1/0,1",
    "0/1/0/2",
    "0/0.5/1.0",
    "north,1,2,3/south,4,5,6",
    "k1,1,2,3/k2,9,2,5",
    "cat,1,2,3/dog,7,1,1/cat,2,2,9",
    "2019,1.5,7/2020,2.5,3/2021,0.5,4",
    "ann,1985,2010/bob,1990,2004",
    "2019,2020,2021/2020,2021,2022/2021,2022,2023",
    "2020-01-01,5,10/2020-01-02,0.5,0.7/2020-01-03,0.1,0.2",
    "5.1,3.5,1.4,0.2,setosa/4.9,3,1.4,0.2,setosa/7,3.2,4.7,1.4,versicolor",
    '"5","9"/"4","15"',
    "true,1/false,0",
    "0,1,2",
    "inf,1250.25,3/-1.125,2,0/7.5,3.25,1",
    ",1250.25,3/-1.125,2,0/7.5,3.25,1",
]
EITHER = [
    "0,1,2/1,2,3/4,5,6",
    "0,1,2/0,1,2/3,4,5",
    "0,1/5,7/8,9",
    "0/0.3/0.9/0.1",
    "0,1/0.1,0.995/0.2,0.98",
    "region,2019/north,1/south,4",
    "2019/1/4",
    "region,2019,2020/north,100,9000/south,5000,700",
    "region,2019,2020,2021/north,1980,2050,2013/south,2040,1999,2031",
    "region,1990,2005,2010/north,1,2,3/south,4,5,6",
    "2019,2019,2020,2020/1,2,3,4/5,6,7,8",
    "name,2019.11,2019.12,2020.01/a,1,2,3",
    "store,1,2,3/a,5,2,7/b,1,9,4",
    "1,2,3,4,5,6/5,2,7,1,1,3/1,9,4,2,8,8",
    "400,410,420/0.5,0.2,0.1/0.3,0.9,0.4",
    "0.1,0.5,1.0/0.512,0.277,0.193/0.301,0.944,0.425",
    "gene,7157,672,1956/a,0.5,0.2,0.1/b,0.3,0.9,0.4",
    "date,5,10/2020-01-01,7,9/2020-01-02,3,12",
    ",5,10/0,7,9/1,3,12",
    "town,18,25,65/Bern,12,34,90/Graz,22,14,7",
    "group,25,50,75/a,31,44,80/b,20,52,61",
    "model,128,256,512/small,100,300,700/big,200,500,900",
    '"k","5","9","7"/"a",1,2,3/"b",4,15,6',
    "true,false/12,3/4,17",
    "1,2,x/4,5,6/7,8,9",
    "5,6,x/3,9,2",
    "2020-01-01,closed/2020-01-02,3/2020-01-03,4",
]


def count_rows(rows, header=None):
    """How many rows the table has, and how many the file has below any title."""
    Path("t.csv").write_text(rows.replace("/", "\n"))
    table = read_arrays(Path("t.csv"), header)
    return len(table.lines), rows.split("//")[-1].count("/") + 1


@pytest.mark.parametrize("rows", HEADERS)
def test_a_header_is_no_row(rows):
    found, lines = count_rows(rows)
    assert found == lines - 1


@pytest.mark.parametrize("rows", DATA)
def test_a_row_of_data_is_no_header(rows):
    found, lines = count_rows(rows)
    assert found == lines


@pytest.mark.parametrize("rows", EITHER)
def test_a_row_that_may_be_either_needs_the_option(rows):
    with pytest.raises(og.FileError, match=r"row 1: .* may be a header .* --header or --no-header"):
        count_rows(rows)
    (without, lines), (with_header, _) = count_rows(rows, False), count_rows(rows, True)
    assert (without, with_header) == (lines, lines - 1)


def test_random_tables_without_a_header_are_read_whole():
    rng = np.random.default_rng(0)
    for number in range(300):
        shape = rng.integers(5, 30), rng.integers(1, 7)
        values = rng.normal(0, 10.0 ** (number % 4), shape).round(number % 3)
        found, lines = count_rows("/".join(",".join(f"{x:g}" for x in row) for row in values))
        assert found == lines


def test_years_alone_are_not_taken_for_a_row():
    with pytest.raises(og.FileError, match="may be a header"):
        count_rows("region,2019,2020")


def test_years_under_names_are_a_second_header():
    rows = "region,sales,sales/,2019,2020/north,1,2/south,3,4"
    with pytest.raises(og.FileError, match=r"row 2: .* a second header"):
        count_rows(rows)
    assert count_rows(rows, header=True) == (3, 4)


def test_a_range_is_of_names_or_of_positions(model):
    Path("t.csv").write_text("label,0,1,2\n7,1,2,3\n")
    assert read_feeds(model, ["x=t.csv:1..2"])["x"].tolist() == [[2, 3]]
    with pytest.raises(og.FeedError, match="makes 1 a name, but the other end is a position"):
        read_feeds(model, ["x=t.csv:1..3"])


def test_nested_lists_may_start_with_a_header(model):
    Path("t.json").write_text('[["2019", "2020"], [1, 2]]')
    with pytest.raises(og.FileError, match="--header"):
        read_feeds(model, ["x=t.json"])
    assert read_feeds(model, ["x=t.json:2020,2019"], Reading(True))["x"].tolist() == [[2, 1]]
    assert read_feeds(model, ["x=t.json"], Reading(False))["x"].tolist() == [[2019, 2020], [1, 2]]


def test_run_reads_years_by_position_or_by_name(opgraph):
    Path("t.csv").write_text("region,2019,2020\nnorth,1,2\nsouth,4,5\n")
    for columns in ("1..2", "2019..2020"):
        result = opgraph(f"run model.opg --feed x=t.csv:{columns} --fetch scores --json")
        assert json.loads(result.stdout) == {"scores": [12, 45]}
        assert "for a header" in result.stderr


@pytest.mark.parametrize(
    "command", ["run", "profile --runs 1", "debug", "train --epochs 1 -o o.opg"]
)
def test_each_command_asks_and_takes_the_option(opgraph, command):
    Path("t.csv").write_text("0,1\n5,7\n8,9\n")
    line = f"{command} model.opg --feed x=t.csv --feed y=y.npy"  # which has two rows
    assert "--header or --no-header" in opgraph(line).stderr
    assert opgraph(f"{line} --header").exit_code == 0
    assert opgraph(f"{line} --no-header").exit_code == 1
