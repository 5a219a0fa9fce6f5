"""A CSV file as people save it gives the values of a clean one, or a message."""

import csv
import io
import sys
import threading

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import feedline as fl
from feedline.core import limits
from feedline.plugins.sources.table import sheets
from tests.support import assert_same, put, seeded, whole
from tests.support.tables import save, table

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
CLEAN = 'id,name,weight,count\n007,Zoë,1.5,1200\n012,"Smith, J",-0.25,3\n100,NA,2.0,7\n'
VALUES = {
    "id": ["007", "012", "100"],
    "name": ["Zoë", "Smith, J", "NA"],
    "weight": np.array([1.5, -0.25, 2]),
    "count": np.array([1200, 3, 7]),
}


def parted_by(delimiter, text=CLEAN):
    return text.replace(",", delimiter).replace(f"Smith{delimiter} J", "Smith, J")


SAVED = {
    "clean": CLEAN,
    "Windows": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "old Mac": CLEAN.replace("\n", "\r"),
    "Unicode text": parted_by("\t").encode("utf-16"),
    "semicolons": parted_by(";"),
    "decimal commas": parted_by(";").replace(".", ","),
    "bars": parted_by("|"),
    "spaces": parted_by(", "),
    "stated": "sep=;\n" + parted_by(";"),
    "blank rows": "\n" + CLEAN.replace("\n0", "\n  \n0") + ",,,\n\n",
    "an empty column": CLEAN.replace("\n", ",\n"),
    "padded names": CLEAN.replace("id,name,", " id ,name ,"),
}


@pytest.mark.parametrize("name", SAVED)
def test_as_people_save_it(name, tmp_path):
    assert_same(whole(table(put(tmp_path / "A.CSV", SAVED[name]))), VALUES)


def test_the_dialect_is_no_part_of_the_identity(tmp_path):
    states = [
        table(put(tmp_path / "a.csv", SAVED[n])).loader(1).state_dict() for n in ("clean", "bars")
    ]
    assert states[0] == states[1]


@seeded
@given(st.lists(st.text("ab ,;\t\"'\n|é"), min_size=1), st.sampled_from(",;\t"))
def test_text_is_kept_to_the_letter(tmp_path_factory, texts, delimiter):
    rows = [("n", "text"), *enumerate(f" {text}a" for text in texts)]
    csv.writer(out := io.StringIO(), delimiter=delimiter).writerows(rows)
    path = put(tmp_path_factory.mktemp("csv") / "a.csv", out.getvalue())
    assert whole(table(path))["text"] == [text for _, text in rows[1:]]


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1", "", "n/a"], [1, None, None]),
        (["1e3", "-inf", " .5 "], [1000.0, -np.inf, 0.5]),
        (["TRUE", "false"], [True, False]),
        (["1", str(2**63)], ["1", str(2**63)]),
        (["+4915", "+331"], ["+4915", "+331"]),
        (["2024-01-02", "31.01.2024"], ["2024-01-02", "31.01.2024"]),
        (["", ""], ["", ""]),
        (["1"] * 20_000 + ["007"], ["1"] * 20_000 + ["007"]),
    ],
)
def test_types(cells, values, tmp_path):
    path = put(tmp_path / "a.csv", "n,x\n" + "".join(f"a,{cell}\n" for cell in cells))
    assert_same(list(whole(table(path))["x"]), values)


def test_files_agree_on_a_columns_type(tmp_path):
    put(tmp_path / "a.csv", "id,x\n100,1\n"), put(tmp_path / "b.csv", "x,id\n0.5,007\n")
    assert_same(whole(table(tmp_path)), {"id": ["100", "007"], "x": np.array([1, 0.5])})


def test_one_column_of_sentences_and_a_tsv_that_quotes_nothing(tmp_path):
    one = put(tmp_path / "a.csv", 'text\n"a, b"\nc; d\ne\n')
    assert whole(table(one))["text"] == ["a, b", "c; d", "e"]
    bare = put(tmp_path / "a.tsv", 'text\tn\n"Go," he said\t1\n"never closed\t2\nplain\t3\n')
    assert whole(table(bare))["text"] == ['"Go," he said', '"never closed', "plain"]


@pytest.mark.parametrize(
    ("content", "doubt", "remedy", "values"),
    [
        ("x,y\n1,a\n?,b\n", "gaps, 'float64'", {"dtypes": {"x": "float64"}}, [np.float64(1), None]),
        ("1.jpg,cat\n2.jpg,dog\n", "no header", {"header": ["y", "x"]}, ["cat", "dog"]),
        ("id,x\na,1\nTotal,1\n", "totals=True", {"totals": True}, [1]),
        ("id,x\na,1\nTotal,1\n", "totals=False", {"totals": False}, [1, 1]),
        ("cat,a\ndog,b\ncat,c\n", "no header", {"header": ["x", "y"]}, ["cat", "dog", "cat"]),
        ("5,6\n1,2\n", "no header.*header=", {"header": ["x", "y"]}, [5, 1]),
        ("x;y\n1.200;a\n3;b\n", "fractions or for thousands", {"decimal": ","}, [1200.0, 3.0]),
        ('x,y\n"1,234.5",a\n3,b\n', "line 2.*'1,234.5'", {"decimal": "."}, [1234.5, 3.0]),
        ("x,y\n1,a\n#DIV/0!,b\n", "line 3.*'x'", {"dtypes": {"x": "str"}}, ["1", "#DIV/0!"]),
    ],
)
def test_a_doubt_is_refused_until_it_is_settled(content, doubt, remedy, values, tmp_path):
    path = put(tmp_path / "a.csv", content)
    with pytest.raises(fl.UsageError, match=doubt):
        table(path)
    assert_same(list(whole(table(path, **remedy))["x"]), values)


@pytest.mark.parametrize("above", ["Report\n\n", "By,me\nOn,Monday\n\n"])
def test_lines_above_the_header_are_left_out(above, tmp_path):
    path, line = put(tmp_path / "a.csv", above + CLEAN), above.count("\n") + 1
    with pytest.warns(UserWarning, match=f"header.*line {line}"):
        assert_same(whole(table(path)), VALUES)
    assert_same(whole(table(path, header=line)), VALUES)


def test_years_are_names_and_repeated_names_matter_only_if_read(tmp_path):
    assert table(put(tmp_path / "a.csv", "land,2020,2021\nfr,1.5,2\n"))[0]["2020"] == 1.5
    path = put(tmp_path / "b.csv", "id,note,note\na,x,y\n")
    assert table(path, columns="id")[0] == {"id": "a"}
    with pytest.raises(fl.UsageError, match="two columns 'note'"):
        table(path)


@seeded
@given(
    st.lists(st.tuples(*[st.text('a ,"\n\ré', max_size=6)] * 2), max_size=30), st.integers(1, 60)
)
def test_blocks_that_arrow_parses_give_what_pythons_reader_does(tmp_path_factory, rows, size):
    rows = [
        ("key", "left", "right"),
        *((f"k{n}", *row) for n, row in enumerate([("b", "c")] * 300 + rows)),
    ]
    csv.writer(text := io.StringIO()).writerows(rows)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sheets, "_LARGEST_BLOCK", size)
        patch.setattr(sheets, "UnusualError", AssertionError)
        found = whole(table(put(tmp_path_factory.mktemp("csv") / "a.csv", text.getvalue())))
    assert [tuple(found), *zip(*found.values(), strict=True)] == rows


def test_a_stray_quote_far_down_swallows_no_rows(tmp_path):
    lines = ["id,text", *(f"{n},fine" for n in range(900)), '900,"open', '901,"a" b', "902,c", ""]
    with pytest.raises(fl.UsageError, match=r"line 902.*quote"):
        table(put(tmp_path / "a.csv", "\n".join(lines)))


@pytest.mark.parametrize("texts", [['"Yes', "no", 'maybe"'], ['"Yes" he said', 'a "b"', '"open']])
def test_a_tsv_that_quotes_nothing_keeps_its_rows(texts, tmp_path):
    lines = "".join(f"{n}\t{text}\n" for n, text in enumerate(texts))
    assert whole(table(put(tmp_path / "a.tsv", f"id\ttext\n{lines}")))["text"] == texts


def test_a_tsv_that_quotes_keeps_its_cells(tmp_path):
    rows = pa.table({"id": [1, 2], "text": ["two\nlines", 'a\t"tab"']})
    assert whole(table(save(rows, tmp_path / "a.tsv")))["text"] == rows["text"].to_pylist()


@pytest.mark.parametrize(
    ("name", "form"), [("a.csv", "x,y\n1,@"), ("a.csv", 'x,y\n1,"@'), ("a.jsonl", '{"x": "@"}')]
)
def test_a_huge_cell_is_refused(name, form, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "CELL_CHARACTERS", 2**10)
    with pytest.raises(fl.UsageError, match="limit"):
        table(put(tmp_path / name, form.replace("@", "a" * 2**21)))


def test_escape_codes_in_a_name_stay_text(tmp_path):
    shown = repr(table(put(tmp_path / "a.csv", "id,\x1b[31mnote\n1,a\n")))
    assert "\x1b" not in shown
    assert "[31mnote" in shown


def test_classes_that_look_alike_are_noticed(tmp_path):
    with pytest.raises(fl.UsageError, match="both 'Cat' and 'cat'"):
        table(put(tmp_path / "a.csv", "id,y\na,cat\nb,Cat\n"), label="y")


@pytest.mark.parametrize(
    ("content", "arguments", "message"),
    [
        ("x,y,z\n1,2,3\n\n4,5\n", {}, r"a\.csv, line 4, .*before the column 'z'"),
        ("x,y\n1,2\n3,4,5\n6,7\n", {}, "line 3, .*after the last column, 'y'"),
        ('x,y\n1,"open\n2,b\n', {}, "line 2, has a quote"),
        ("x,x\n1,2\n", {}, "two columns 'x'"),
        ("x,,z\n1,2,3\n", {}, "column 2 .* has no name"),
        ("x,y\n1,a\n2,é\n".encode("cp1252"), {}, "line 3, is not utf-8.*encoding="),
        ("x,y\n1,a\n300,b\n", {"dtypes": {"x": "uint8"}}, "line 3, column 'x': '300' is no uint8"),
    ],
)
def test_faults_are_named(content, arguments, message, tmp_path):
    with pytest.raises(fl.FeedlineError, match=message):
        whole(table(put(tmp_path / "a.csv", content), **arguments))


def test_an_encoding_and_a_dtype_that_are_given(tmp_path):
    path = put(tmp_path / "a.csv", CLEAN.encode("cp1252"))
    source = table(path, encoding="cp1252", dtypes={"weight": np.float32})
    assert_same(whole(source), VALUES | {"weight": np.float32(VALUES["weight"])})


@pytest.mark.parametrize("marked", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("given", [None, "cp1252"])
def test_a_byte_order_mark_decides_the_encoding(marked, given, tmp_path):
    path = put(tmp_path / "a.csv", f"\ufeff{CLEAN}".encode(marked))
    assert_same(whole(table(path, encoding=given)), VALUES)


def test_long_cells_are_read_and_the_users_own_limit_never_changes(tmp_path):
    path, limits = put(tmp_path / "a.csv", f"n,text\n1,{'a' * 200_000}\n"), set()
    usual = csv.field_size_limit(1000)
    # What another thread would see at any moment.
    threading.setprofile(look := lambda *event: limits.add(csv.field_size_limit()))
    sys.setprofile(look)
    try:
        assert table(path)[0]["text"] == "a" * 200_000
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
        csv.field_size_limit(usual)
    assert limits == {1000}


@pytest.mark.parametrize("decimal", [None, ","])
def test_a_number_has_a_digit(decimal, tmp_path):
    path = put(tmp_path / "a.csv", "dash;code;sign;x\n-;E1;+;1,5\n-;E2;-;-\n")
    found = {name: list(each) for name, each in whole(table(path, decimal=decimal)).items()}
    assert found == {"dash": ["-", "-"], "code": ["E1", "E2"], "sign": ["+", "-"], "x": [1.5, None]}


@pytest.mark.parametrize(("cell", "value"), [("950", 950), ("?", None)])
def test_a_dtype_does_not_settle_the_decimal_mark(cell, value, tmp_path):
    path, dtypes = put(tmp_path / "a.csv", f"n;x\na;1.200\nc;{cell}\n"), {"x": "float64"}
    with pytest.raises(fl.UsageError, match=r"for thousands.*decimal=',' or '\.'\.$"):
        table(path, dtypes=dtypes)
    assert list(whole(table(path, dtypes=dtypes, decimal=","))["x"]) == [1200, value]
    assert whole(table(path, dtypes={"x": "str"}))["x"] == ["1.200", cell]


def test_long_integers_are_not_rounded(tmp_path):
    path = put(tmp_path / "a.csv", f"n,x\na,{2**53 + 1}\nb,NaN\n")
    with pytest.raises(fl.UsageError, match="integers too long"):
        table(path)
    assert table(put(path, f"n,x\na,{2**53 + 1}\nb,\n"))[0]["x"] == 2**53 + 1
    save(pa.table({"x": [2**53 + 1]}), tmp_path / "a.parquet")
    save(pa.table({"x": [0.5]}), tmp_path / "b.parquet")
    with pytest.raises(fl.FeedlineError, match="does not fit the double"):
        whole(table(tmp_path / "*.parquet"))


def test_a_state_notices_swapped_names_but_not_swapped_columns(tmp_path):
    state = table(put(tmp_path / "a.csv", "x,y\n1,5\n2,6\n")).loader(1).state_dict()
    table(put(tmp_path / "b.csv", "y,x\n5,1\n6,2\n")).loader(1).load_state_dict(state)
    with pytest.raises(fl.FeedlineError, match="other data"):
        table(put(tmp_path / "c.csv", "y,x\n1,5\n2,6\n")).loader(1).load_state_dict(state)
