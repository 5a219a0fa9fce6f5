"""JSON documents that have their columns' names apart from their rows."""

import json

import pytest

import feedline as fl
from tests.support import put
from tests.support.tables import as_python, table


@pytest.mark.parametrize(
    ("document", "row"),
    [
        ({"columns": [{"name": "a"}, {"name": "b"}]}, {"a": 1, "b": 2}),
        ({"columns": [0, 1], "index": [7]}, {"0": 1, "1": 2}),
        ({"columns": ["a", "b"], "index": ["id7"]}, {"index": "id7", "a": 1, "b": 2}),
    ],
)
def test_columns_and_data(document, row, tmp_path):
    path = put(tmp_path / "a.json", json.dumps(document | {"data": [[1, 2]]}))
    assert as_python(table(path)) == [row]


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({"columns": ["a"]}, "item 1, is no list of values for its 1 columns"),
        ({"columns": ["a", "a"]}, "two columns 'a'"),
        ({"columns": [{"id": "a"}, {"id": "b"}]}, "list of names"),
        ({"columns": [{"name": "a"}, {"name": "b"}], "count": 1}, "unclear what its rows are"),
    ],
)
def test_columns_that_do_not_name_the_data_are_refused(document, message, tmp_path):
    with pytest.raises(fl.UsageError, match=message):
        table(put(tmp_path / "a.json", json.dumps(document | {"data": [[1, 2]]})))
