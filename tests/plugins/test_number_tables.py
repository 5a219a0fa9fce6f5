import subprocess
import sys

import pytest

import feedline as fl
from feedline.plugins.number_tables import read_table
from feedline.plugins.sources.landcover.codes import as_remap


@pytest.mark.parametrize(
    "text",
    [
        "1 0.5\n15 -2\n",
        "1,0.5\r\n15, -2",
        "My codes\rcode\tnew value\r1\t0.5\t\r\r15\t-2\t\r",
        'sep=;\n"Größe";"to"\n1;0,5\n15;-2\n;\n',
        "# a comment\n  1   .5  # another\n1.5e1 -2.0\n",
        '"1","0.5"\n"15","-2"\n',
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_table_reads_the_same_however_it_was_saved(text, encoding, tmp_path):
    (tmp_path / "table").write_bytes(text.encode(encoding))
    assert read_table(tmp_path / "table").tolist() == [[1, 0.5], [15, -2]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1 2\n3\n", "line 2, has 1 values"),
        ("1O 2\n3 4\n", "line 1: '1O' is not a whole number"),
        ("1,,2\n", "line 1: '' is not"),
        ("1 2.5\n", "'2.5' is not a whole number"),
        ("1,2\n#DIV/0!,3\n", "'#DIV/0!' is not"),
        ("from to\n", "no rows"),
    ],
)
def test_a_fault_names_its_line(text, message, tmp_path):
    (tmp_path / "table").write_text(text)
    with pytest.raises(fl.UsageError, match=message):
        read_table(tmp_path / "table", whole=True)


@pytest.mark.parametrize(
    "text",
    [
        "code,class\n11,1\n21,2\n",
        "Class;Code\n1;11\n2;21\n",
        "new code\told code\n1\t11\n2\t21\n",
        'value,class,name\n11,1,Open Water\n21,2,"Developed, Open Space"\n',
        "Legend\nname;to;from\nOpen Water;1;11\nZone 2;2;21\n",
        "11 1 Open Water\n21 2 Developed, Open Space\n",
        "11,1,Open\tWater\n21,2,**Other**\n",
        "11, Water, 1\n21, Open Space, 2\n",
        "class,code,name\n1,11,Water\n2,21,\n",
        "11,000;1,000\n21,000;2,000\n",
    ],
)
def test_a_legend_is_read_by_its_titles_and_without_its_names(text, tmp_path):
    (tmp_path / "legend").write_text(text)
    assert as_remap(tmp_path / "legend").table == {11: 1, 21: 2}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1;1\n1,000;2\n", "line 2: the comma in '1,000' may set off thousands"),
        ('1,1\n"1,000",2\n', "line 2: the comma in '1,000'"),
        ("1,1,Water\n2,x,Trees\n", "line 2: 'x' is not a whole number"),
        ("1,Water\n2,Trees\n", "'Water' is not a whole number"),
        ("1,2,3\n", "two columns of numbers"),
    ],
)
def test_a_legend_that_is_unclear_is_refused(text, message, tmp_path):
    (tmp_path / "legend").write_text(text)
    with pytest.raises(fl.UsageError, match=message):
        as_remap(tmp_path / "legend")


def test_a_legend_with_only_names_is_refused(tmp_path):
    (tmp_path / "legend.csv").write_text("class 1,water\nclass 2,forest\n")
    with pytest.raises(fl.UsageError, match="no column of numbers alone"):
        as_remap(tmp_path / "legend.csv")


@pytest.mark.parametrize(
    "text",
    [
        "11,1,Water; lakes\n21,2,Trees\n",
        "11,1,Open\tWater\n21,2,Open\tSpace\n",
        '11,1,"a;b"\n21,2,"c;d"\n',
        "11,0\t1,0\n21,0\t2,0\n",
        "11,0 1,0\n21,0 2,0\n",
        "code|value\n11;1\n21\t2\n",
    ],
)
def test_the_delimiter_is_not_a_decimal_mark_nor_part_of_a_name(text, tmp_path):
    (tmp_path / "legend").write_text(text)
    assert as_remap(tmp_path / "legend").table == {11: 1, 21: 2}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_typographic_minus(encoding, tmp_path):
    (tmp_path / "table").write_text("1,−2\n", encoding)
    assert read_table(tmp_path / "table").tolist() == [[1, -2]]


def test_reading_loads_neither_pyarrow_nor_numba(tmp_path):
    (tmp_path / "table").write_text("1;2\n")
    program = """
import pathlib, sys
from feedline.plugins.number_tables import read_table
assert read_table(pathlib.Path(sys.argv[1])).tolist() == [[1, 2]]
assert not {"numba", "pyarrow"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program, tmp_path / "table"], check=True)


@pytest.mark.parametrize("first", ["nan nan", "-inf,NaN", "1/16 2/16"])
def test_a_faulty_first_row_is_no_header(first, tmp_path):
    (tmp_path / "table").write_text(f"{first}\n1 2\n")
    with pytest.raises(fl.UsageError, match="line 1: .* is not a number"):
        read_table(tmp_path / "table")


@pytest.mark.parametrize("colour", ["#ff0000", "#FF0000cc", "#f00"])
def test_a_colour_is_no_comment(colour, tmp_path):
    (tmp_path / "legend").write_text(f"11,{colour},5 # water\n")
    assert as_remap(tmp_path / "legend").table == {11: 5}
    (tmp_path / "legend").write_text(f"1,11,{colour},5\n")
    with pytest.raises(fl.UsageError, match="two columns of numbers"):
        as_remap(tmp_path / "legend")


@pytest.mark.parametrize(
    "text",
    [
        "id,color_r,color_g,color_b\n9,1,2,3\n",
        "blue,green,red,value\n3,2,1,9\n",
        "colorB,id,colorR,colorG\n3,9,1,2\n",
        "Klasse,Rot,Gruen,Blau\n9,1,2,3\n",
        "id,red,green,blue\n,-,-,-\n9,1,2,3\n",
        "1,2,3,9\n",
    ],
)
def test_colours_are_found_by_their_titles(text, tmp_path):
    (tmp_path / "legend").write_text(text)
    assert as_remap(tmp_path / "legend").table == {0x010203: 9}


def test_four_columns_whose_titles_name_no_colours_are_refused(tmp_path):
    (tmp_path / "legend").write_text("id,c1,c2,c3\n9,1,2,3\n")
    with pytest.raises(fl.UsageError, match="Title those red, green and blue"):
        as_remap(tmp_path / "legend")
