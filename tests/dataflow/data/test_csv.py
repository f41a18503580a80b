"""A CSV file reads as the clean one does however it was saved, or the error names the cause."""

import numpy as np
import pandas as pd
import pytest

import dataflow as df
from dataflow.data.tables import records
from tests.dataflow.data.test_files import saved

Dataset = df.data.Dataset
NAN = np.nan
CLEAN = "width,count,name,label\n1.5,3,rosé,0\n-2e3,4,a b,1\n,5,c,0\n"
SAVED = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "blank lines": "\n" + CLEAN.replace("\n", "\n  \n") + ",,,\n",
    "no last newline": CLEAN.rstrip(),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "named delimiter": "sep=;\n" + CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", " , "),
    "quotes": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
    "row numbers": "".join(f"{n or ''},{line}\n" for n, line in enumerate(CLEAN.splitlines())),
    "minus sign": CLEAN.replace("-", "\N{MINUS SIGN}"),
    "NA": CLEAN.replace("\n,", "\nNA,"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2),
    "space before a quote": CLEAN.replace("a b", ' "a b"'),
    "trailing delimiters on rows": CLEAN.replace("0\n", "0,\n"),
    "trailing delimiter on the header": CLEAN.replace("\n", ",\n", 1),
    "blank rows": CLEAN.replace("\n", "\n,,,\n"),
    "title": "Garden report\n" + CLEAN,
    "title with a comma": "Gardens, by width\n" + CLEAN.replace(",", ";").replace(".", ","),
    "padded title": "Garden report,,,\n" + CLEAN,
    "title and a blank row": "Garden report,,,\n,,,\n" + CLEAN,
    "details": "Report,,,\nMade by,Ann,,\nRows,3,,\nYear,2024,,\n,,,\n" + CLEAN,
    "groups of columns": "Sizes,,Kinds,\n" + CLEAN,
    "comments": "# made by: a, b, c, d\n#\n" * 40 + CLEAN,
    "total": CLEAN + "Total,12,,1\n",
    "total and mean": CLEAN + ",,,\n-1998.5,12,TOTAL:,1\n,4,Average,\nFrom the survey,,,\n",
    "index read back": "".join(
        f"{n or 'Unnamed: 0'},{line}\n" for n, line in enumerate(CLEAN.splitlines())
    ),
}


def columns(path, **options):
    dataset = Dataset.from_csv(path, **options)
    (batch,) = dataset.batch(len(dataset) + 1)
    found = batch if isinstance(batch, dict) else batch[0] | {options["label"]: batch[1]}
    assert {len(values) for values in found.values()} == {len(dataset)}
    return found


def texts(*values):
    return np.array([x.encode() for x in values], object)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(records, "_MOST", 40)


@pytest.mark.parametrize("label", ["label", None])
@pytest.mark.parametrize("how", SAVED)
def test_a_csv_reads_alike_however_it_was_saved(how, label, tmp_path):
    features = columns(saved(tmp_path, SAVED[how]), label=label)
    labels = features.pop("label")
    assert list(features) == ["width", "count", "name"]
    np.testing.assert_array_equal(features["width"], np.float32([1.5, -2e3, np.nan]), strict=True)
    np.testing.assert_array_equal(features["count"], np.int64([3, 4, 5]), strict=True)
    assert features["name"].tolist() == ["rosé".encode(), b"a b", b"c"]
    assert labels.tolist() == [0, 1, 0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (CLEAN.encode("utf-16"), "utf-16"),
        (CLEAN.encode("utf-16-le"), "utf-16"),
        (CLEAN.encode("cp1252"), "encoding"),
        ("a,b\n1,2\n\n3\n", "line 4 has 1 fields"),
        ("a,b\n1,2\n3,4,5\n", "line 3 has 3 fields"),
        ('a,b\n1,"2\n', "line 2"),
        ("a,a\n1,2\n", "two columns named 'a'"),
        ("a,b\n1,2\n1O,3\n", r"'a' holds the text '1O' \(.*line 3\)"),
        ('a,b\n"1,234",2\n', "decimals or thousands"),
        ("a;b\n1,5;2\n1.500;3\n", "both as"),
        ("a,b;c\n1,2;3\n", "delimiter"),
        ("5.1,3.5,setosa\n4.9,3.0,setosa\n", "Pass `names`"),
        ("ann,3,4\nbob,5,6\n", "Pass `names`"),
        ("Report,,\n1,2,3\n4,5,6\n", "line 1 gives no name to column 2"),
        ("Report\na;b\nc;d\ne;f\n", "begins with 'Report'.*2 fields between ';'"),
        ("Report,\nname,town\nann,York\n", "no name to column 2.*skip_rows"),
        ("# by me, today\nname,town\nann,York\n", "comment or the header"),
        ("a,b\nkg,m\n1,2\n3,4\n", r"'kg' \(.*line 2\)"),
        ("a,b\n1,2\n3,4,5\n6,7,8\n", "line 3 has 3 fields"),
        ('a,b\n1,"x\n2,y\n3,"z"\n', "line 4"),
        ("a,b\n1,2\n0x1F,3\n", "'0x1F'"),
        ("a;b\n1,234;1\n12,500;2\n999;3\n", "'1,234'.*decimals or thousands.*decimal="),
        ("a\tb\n1,234\t1\n999\t3\n", "'1,234'.*decimals or thousands.*decimal="),
        ("bed,n,m\na,20,1\nb,21,0\nTotal,41,2\n", "line 4 may be a row of totals.*skip_footer=1"),
        ("bed,n\na,20\nb,21\nc,7\nRazem,48\n", "line 5 may be a row of totals"),
        ("n,m\n20,1\n21,1\n5,0\n7,0\n53,2\n", "line 6 may be a row of totals"),
        ("bed,n\na,20\nb,21\nc,7\n,48\n", "line 5 may be a row of totals"),
        ("bed,n,m\na,20,1\nb,21,1\n,41,2\n", "line 4 may be a row of totals"),
        ("bed,n\na,20\nb,21\nSubtotal,41\nc,5\n", "line 4 may be a row of totals.*filter"),
        ("bed,n\na,2\nb,3\nEast Total,5\nc,1\nTotal,6\n", "line 4 may be a row of totals"),
        ("bed,n,m\na,20,1\nb,21,0\n,,\nSource: survey,,\n", "line 5 may be a note.*skip_footer"),
        ("a,b\n1,2\nFrom the survey\n", "line 3 has 1 fields.*skip_footer"),
        ("a;b\n1,5;3\n2,5;4.200\n", r"'b' has '4\.200'.*decimals or thousands"),
        ("a;b\n1;3\n2;4.200\n", r"'b' has '4\.200'.*decimals or thousands"),
        ("a;b\n1.5;3\n2.5;4,200\n", "'b' has '4,200'.*decimals or thousands"),
        ("a,b\n1,1e400\n", "'1e400'.*cannot hold"),
        ("a,b\n1,1e-400\n", "'1e-400'.*cannot hold"),
        (f"a,b\n1,{2**53 + 1}\n2,\n", "float64 cannot hold"),
        (f"a,b\n1,{2**63}\n", "cannot hold"),
    ],
)
def test_a_fault_in_a_csv_is_named_before_any_row_is_given(content, message, tmp_path):
    with pytest.raises(df.errors.InvalidArgumentError, match=message):
        Dataset.from_csv(saved(tmp_path, content))


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("a;b\n0.5;4.125\n", {}),
        ("a;b\n0,5;4,125\n", {}),
        ("a;b\n1;4,125\n", {"decimal": ","}),
        ("a;b\n1;4.125\n", {"decimal": "."}),
        ("Report,May\nkg,m\na,b\n1,4.125\n", {"skip_rows": 2}),
        ("Size,Kind\na,b\n1,4.125\n", {"columns": ["b"]}),
        ("a,b\n1,4.125\nthe,end\n", {"skip_footer": 1}),
        ("a,b\n1,4.125\n\nFrom the survey\n,,of May\n\n", {"skip_footer": 2}),
        ("a,b\nTotal,4.125\n", {"skip_footer": 0}),
        ("# a note\nReport\n1,4.125\n", {"names": ["a", "b"]}),
        ("a,b\n1,4.125\n", {"names": ["a", "b"]}),
        ("a,b\n1,4.125\n", {}),
        ("a;b\n1;4.125\n", {"dtypes": {"b": df.float32}}),
        ("0,1,b\n1,2,4.125\n", {"columns": ["0", "b"]}),
    ],
)
def test_what_could_read_two_ways_is_settled_by_the_rest(content, options, tmp_path):
    (row,) = Dataset.from_csv(saved(tmp_path, content), **options)
    assert row["b"] == 4.125


@pytest.mark.parametrize(
    "options",
    [
        {"delimiter": "::"},
        {"encoding": "utf-9"},
        {"columns": "width"},
        {"names": []},
        {"decimal": "x"},
        {"skip_rows": -1},
    ],
)
def test_a_bad_option_is_named(options, tmp_path):
    with pytest.raises(df.errors.InvalidArgumentError, match=next(iter(options))):
        Dataset.from_csv(saved(tmp_path, CLEAN), **options)


def test_a_csv_s_options(tmp_path):
    path = saved(tmp_path, "007|1|x\n008|2|y\n".encode("utf-16"))
    options = {"names": ["id", "n", "t"], "columns": ["id", "n"], "encoding": "utf-16"}
    dataset = Dataset.from_csv([path, path], dtypes={"id": df.string, "n": df.float64}, **options)
    assert list(dataset) == [{"id": b"007", "n": 1.0}, {"id": b"008", "n": 2.0}] * 2
    with pytest.raises(ValueError, match="no column 'm'"):
        Dataset.from_csv(path, label="m", **options)
    with pytest.raises(df.errors.InvalidArgumentError, match=r"'1\.5' .*line 2.*int32 cannot"):
        Dataset.from_csv(saved(tmp_path, CLEAN), dtypes={"width": df.int32})


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (["20240101", "", "20240103"], np.float64([20240101, NAN, 20240103])),
        (["20240101.0", "20240103.0"], np.float64([20240101, 20240103])),
        (["0.5", "16777217"], np.float64([0.5, 16777217])),
        (["1e-60", "1"], np.float64([1e-60, 1])),
        (["1e39", "1"], np.float64([1e39, 1])),
        (["1700000000.25", "5"], np.float64([1700000000.25, 5])),
        (["1234567.89", "5"], np.float64([1234567.89, 5])),
        (["51.5073512", "51.5073519"], np.float64([51.5073512, 51.5073519])),
        (
            ["0.1234567890123", "6.02e23", "-inf", "7"],
            np.float32([0.1234567890123, 6.02e23, -np.inf, 7]),
        ),
        (["inf"], np.float32([np.inf])),
        (["3", "NA", "nan"], np.float32([3, NAN, NAN])),
        (["+3", str(2**63 - 1)], np.int64([3, 2**63 - 1])),
        (["1,234.5", "12,500", "9"], np.float32([1234.5, 12500, 9])),
        (["1.234,5", "12.500", "0,5"], np.float32([1234.5, 12500, 0.5])),
        (["1,234,567", "12,500"], np.int64([1234567, 12500])),
        (["1\N{NO-BREAK SPACE}234,5", "2"], np.float32([1234.5, 2])),
        (["10.100.200.123", "10.0.0.1"], texts("10.100.200.123", "10.0.0.1")),
    ],
)
@pytest.mark.parametrize("before", [0, 12])
def test_a_column_s_type_holds_its_values(fields, expected, before, tmp_path, small_blocks):
    rows = [fields[-1]] * before + fields
    path = saved(tmp_path, "name;x\n" + "".join(f"a;{field}\n" for field in rows))
    np.testing.assert_array_equal(columns(path)["x"][before:], expected, strict=True)


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ('level\n1.5\n""\n3.5\n', {}, {"level": [1.5, NAN, 3.5]}),
        ('level\n1\n\n  \n3\n""\n', {}, {"level": [1, 3, NAN]}),
        ("a,b\n1,2\n,\n3,4\n,\n", {}, {"a": [1, NAN, 3], "b": [2, NAN, 4]}),
        ("a,b\n1,0\n,\n3,1\n", {"label": "b"}, {"a": [1, 3], "b": [0, 1]}),
        ("a;b\n1,234;1\n999;2\n", {"decimal": "."}, {"a": [1234, 999], "b": [1, 2]}),
        ('a,b\n"1,234",0.5\n', {}, {"a": [1234], "b": [0.5]}),
        ("level\n1,5\n2,25\n", {}, {"level": [1.5, 2.25]}),
        ("Report\n\nlevel\n1.5\n2\n", {}, {"level": [1.5, 2]}),
        ("Report,,\na,b,c\nx,y,z\n", {}, {"a": [b"x"], "b": [b"y"], "c": [b"z"]}),
        ("# note\na,b\nx,y\n", {}, {"a": [b"x"], "b": [b"y"]}),
        ("#,tag\n1,#a\n", {}, {"#": [1], "tag": [b"#a"]}),
        ("#id,n\n#1,5\n#2,6\n", {}, {"#id": [b"#1", b"#2"], "n": [5, 6]}),
        ("a;b\nx;p,q\ny;r,s\n", {}, {"a": [b"x", b"y"], "b": [b"p,q", b"r,s"]}),
        ("Rain\nat,2019,2020\nx,1,2\n", {}, {"at": [b"x"], "2019": [1], "2020": [2]}),
        ("a,n\nx,1\ny,2\nall,3\n", {}, {"a": [b"x", b"y", b"all"], "n": [1, 2, 3]}),
        ("a,n,m\nx,1,5\ny,2,5\nAll,3,10\n", {}, {"a": [b"x", b"y"], "n": [1, 2], "m": [5, 5]}),
        ("a,n\nx,1\nTotal,7\ny,2\n", {}, {"a": [b"x", b"Total", b"y"], "n": [1, 7, 2]}),
        ("a,n\ntotal,1\ntotal,1\n", {}, {"a": [b"total"] * 2, "n": [1, 1]}),
        ("a,n\nx,1\nTotal Recall,9\n", {}, {"a": [b"x", b"Total Recall"], "n": [1, 9]}),
        (
            "a,b\nTRUE,1\nfalse,0\n",
            {"dtypes": {"a": df.bool, "b": df.bool}},
            {"a": [1, 0], "b": [1, 0]},
        ),
    ],
)
def test_no_row_is_lost_or_taken_for_the_header(content, options, expected, tmp_path):
    found = columns(saved(tmp_path, content), **options)
    np.testing.assert_equal({name: values.tolist() for name, values in found.items()}, expected)


FRAMES = {
    "floats": pd.DataFrame({"a": [NAN, 1.5, NAN, 2.0, NAN], "b": [NAN, 0.25, NAN, NAN, NAN]}),
    "one column": pd.DataFrame({"a": [NAN, 1.5, NAN]}),
    "a table in text": pd.DataFrame({"a": ["x\np|q" + "\n1|2" * 60 + "\nend"], "b": ["y"]}),
    "an array": pd.DataFrame([[0.5, 1.5], [2.5, 3.5]]),
    "text": pd.DataFrame({"a": ['x, "y"', "", "one\n\ntwo; three"] * 4, "b": [0.5, NAN, 2.0] * 4}),
}


@pytest.mark.parametrize("name", FRAMES)
@pytest.mark.parametrize("options", [{}, {"sep": ";", "decimal": ","}, {"sep": "\t"}])
@pytest.mark.parametrize("index", [True, False])
def test_what_pandas_saves_comes_back(name, options, index, tmp_path, small_blocks):
    FRAMES[name].to_csv(tmp_path / "a.csv", index=index, **options)
    found = {name: x.tolist() for name, x in columns(tmp_path / "a.csv").items()}
    expected = {
        str(column): [x.encode() if isinstance(x, str) else x for x in values]
        for column, values in FRAMES[name].items()
    }
    np.testing.assert_equal(found, expected)


@pytest.mark.parametrize("how", SAVED)
def test_a_block_may_end_anywhere(how, tmp_path, monkeypatch):
    expected = columns(saved(tmp_path, CLEAN))
    monkeypatch.setattr(records, "_MOST", 1)
    np.testing.assert_equal(columns(saved(tmp_path, SAVED[how])), expected)


@pytest.mark.parametrize(("last", "message"), [("x,1", "'x'"), ("1", "1 fields"), ('"1,1', "end")])
def test_a_late_fault_has_its_own_line(last, message, tmp_path, small_blocks):
    path = saved(tmp_path, "Report\n\na,b\n" + "1,2\n\n" * 100 + last)
    with pytest.raises(df.errors.InvalidArgumentError, match=message) as caught:
        Dataset.from_csv(path)
    assert "line 204" in str(caught.value)


def test_a_late_subtotal_is_refused_and_can_be_read(tmp_path, small_blocks):
    path = saved(tmp_path, "bed,n\n" + "a,2\n" * 50 + "Subtotal,100\n" + "b,3\n" * 50)
    with pytest.raises(df.errors.InvalidArgumentError, match="line 52 may be a row of totals"):
        Dataset.from_csv(path)
    assert len(columns(path, skip_footer=0)["n"]) == 101


def test_a_footer_excuses_no_short_row_above_it(tmp_path):
    with pytest.raises(df.errors.InvalidArgumentError, match="line 3 has 1 fields"):
        Dataset.from_csv(saved(tmp_path, "a,b\n1,2\n3\n4,5\n3\n"), skip_footer=1)


STEPS = {
    "batch": lambda x: x.batch(7),
    "only full": lambda x: x.repeat(2).batch(64, drop_remainder=True),
    "shuffle": lambda x: x.shuffle(9, seed=1).repeat(2).batch(7),
    "shuffle all": lambda x: x.cache().shuffle(500, seed=1).batch(7),
    "slices": lambda x: x.skip(3).take(80).shard(3, 1).batch(4),
    "split": lambda x: (y := x.shuffle(20, seed=1)).take(60).repeat(2).concatenate(y.skip(60)),
}


@pytest.mark.parametrize("name", STEPS)
def test_steps_on_blocks_give_what_they_give_on_rows(name, tmp_path, small_blocks):
    path = saved(tmp_path, "n\n" + "\n".join(map(str, range(100))))
    ours = STEPS[name](Dataset.from_csv(path))
    theirs = STEPS[name](Dataset.from_tensor_slices({"n": np.arange(100)}))
    for start in 0, 2, 16:
        np.testing.assert_equal(*(list(x._resumed(7, 1, start)) for x in (ours, theirs)))


def test_a_batched_pass_reads_a_block_at_a_time_and_makes_no_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "_MOST", 400)
    monkeypatch.setattr("dataflow.data.blocks.by_row", lambda _: None)
    dataset = Dataset.from_csv(saved(tmp_path, "a,b\n" + "1,2\n" * 5000))
    read, blocks = [], records.Table.blocks
    monkeypatch.setattr(records.Table, "blocks", lambda x: (read.append(y) or y for y in blocks(x)))
    assert next(iter(dataset.shuffle(150).repeat().batch(32)))["b"].tolist() == [2] * 32
    assert sum(map(len, read)) < 400


def test_a_path_is_no_pattern(tmp_path):
    for name, value in ("[a]*'.csv", 1), ("a'.csv", 2):
        (tmp_path / name).write_text(f"x\n{value}\n")
    assert list(Dataset.from_csv(tmp_path / "[a]*'.csv")) == [{"x": 1}]


def test_a_file_that_has_changed_is_not_read_by_its_old_types(tmp_path):
    dataset = Dataset.from_csv(saved(tmp_path, "a\n1.5\n"))
    saved(tmp_path, "a\n20240101\n")
    with pytest.raises(df.errors.InvalidArgumentError, match="has changed"):
        list(dataset)
