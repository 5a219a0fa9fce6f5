"""Tables, and their files in each format."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.feather
import pyarrow.parquet as pq

import feedline as fl
from feedline.core.nested import map_leaves
from tests.support import put


def as_python(samples):
    def plain(value):
        return value.tolist() if isinstance(value, np.ndarray | np.generic) else value

    return [map_leaves(plain, sample) for sample in samples]


def table(path, **arguments):
    return fl.source("table", path=path, **arguments)


FLOWERS = pa.table(
    {
        "id": ["a1", "b2", "c3", "d4"],
        "species": ["rose", "iris", "rose", "tulip"],
        "petals": [5, 3, 7, 6],
        "width": [1.5, 0.25, None, 2.0],
    }
)


def save(rows, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix in (".csv", ".tsv"):
        options = pyarrow.csv.WriteOptions(delimiter="," if path.suffix == ".csv" else "\t")
        pyarrow.csv.write_csv(rows, path, options)
    elif path.suffix == ".jsonl":
        put(path, "".join(f"{json.dumps(row)}\n" for row in rows.to_pylist()))
    elif path.suffix == ".json":
        put(path, json.dumps(rows.to_pylist(), indent=1))
    else:
        (pq.write_table if path.suffix == ".parquet" else pyarrow.feather.write_feather)(rows, path)
    return path
