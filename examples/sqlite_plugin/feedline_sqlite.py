"""A plugin for sound clips in SQLite: the source `sqlite`, the stage `roll` and the codec `d16`.

In this folder:

    pip install .
    python feedline_sqlite.py clips.db    # makes a small database
    feedline check recipe.toml
    feedline write recipe.toml shards --codec "wave=d16(level=9)"
"""

import contextlib
import hashlib
import sqlite3
import sys
import zlib
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import feedline as fl


class Sqlite(fl.Source):
    """The rows of a table. A column named like `wave.d16` holds files of that codec."""

    thread_safe = True  # Each thread has a connection of its own, from open().

    def __init__(self, path: Path, table: str, group: str | None = None) -> None:
        if not path.is_file():
            raise fl.UsageError(f"{path} does not exist. Check the path.")
        self._uri, self._table = f"{path.resolve().as_uri()}?mode=ro", _quoted(table)
        with contextlib.closing(sqlite3.connect(self._uri, uri=True)) as database:
            names = [row[1] for row in database.execute(f"PRAGMA table_info({self._table})")]
            if not names:
                raise fl.UsageError(f"{path} has no table {table!r}. Check its name.")
            rows = database.execute(f"SELECT rowid FROM {self._table} ORDER BY rowid")
            self._row_ids = np.array([row_id for (row_id,) in rows], np.int64)
        self._columns = {name.partition(".")[0]: name for name in names}
        self.split_group = group
        self.preferred_codecs: dict[str, str] = dict(
            name.split(".", 1) for name in names if "." in name
        )
        with path.open("rb") as file:
            self.fingerprint = hashlib.file_digest(file, "sha256").hexdigest()

    def __len__(self) -> int:
        return len(self._row_ids)

    def open(self) -> None:
        self._database = sqlite3.connect(self._uri, uri=True)

    def read(self, indices: np.ndarray, fields: Collection[str] | None = None) -> fl.Batch:
        """Only the columns that are wanted are fetched, and Feedline decodes what it must."""
        wanted = [name for name in self._columns if fields is None or name in fields]
        selected = ", ".join(["rowid", *(_quoted(self._columns[name]) for name in wanted)])
        row_ids = self._row_ids[indices].tolist()
        listed = ", ".join(map(str, set(row_ids)))
        query = f"SELECT {selected} FROM {self._table} WHERE rowid IN ({listed})"
        rows = {row[0]: row[1:] for row in self._database.execute(query)}
        return {
            name: [self._value(name, rows[row_id][place]) for row_id in row_ids]
            for place, name in enumerate(wanted)
        }

    def column(self, name: str) -> list[Any]:
        if name in self.preferred_codecs:
            raise KeyError(name)
        query = f"SELECT {_quoted(self._columns[name])} FROM {self._table} ORDER BY rowid"
        return [value for (value,) in self._database.execute(query)]

    def name_sample(self, index: int) -> str:
        return f"row {self._row_ids[index]} of {self._table}"

    def _value(self, name: str, stored: Any) -> Any:
        extension = self.preferred_codecs.get(name)
        return fl.Encoded(extension, stored) if extension and stored is not None else stored


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


class Roll(fl.Stage):
    """Shift each clip around its end, by up to `most` samples either way."""

    thread_safe = True
    returns_copies = True
    random = True
    feedline_row_wise = True
    feedline_pure = True
    feedline_keeps_meaning = True  # So the shifted clips are written as d16 too.

    def __init__(self, most: int = 100, field: str = "wave") -> None:
        self.most, self.field = most, field
        self.feedline_reads = self.writes = (field,)

    def shifts(self, keys: np.ndarray) -> np.ndarray:
        # A key is 64 random bits, which are the row's own.
        return (keys % np.uint64(2 * self.most + 1)).astype(np.int64) - self.most

    def __call__(self, batch: fl.Batch, keys: np.ndarray) -> fl.Batch:
        return self._rolled(batch, self.shifts(keys))

    @property
    def feedline_part(self) -> "Roll":
        return self

    def feedline_fuse(self, earlier: list[Any]) -> Callable[..., fl.Batch] | None:
        """Several rolls of one field are one roll, by the sum of their shifts."""
        if not all(isinstance(part, Roll) and part.field == self.field for part in earlier):
            return None

        def one_pass(batch: fl.Batch, keys: Sequence[np.ndarray]) -> fl.Batch:
            pairs = zip([*earlier, self], keys, strict=True)
            return self._rolled(batch, np.sum([stage.shifts(own) for stage, own in pairs], axis=0))

        return one_pass

    def _rolled(self, batch: fl.Batch, shifts: np.ndarray) -> fl.Batch:
        clips = batch[self.field]
        rolled = [np.roll(clip, shift) for clip, shift in zip(clips, shifts, strict=True)]
        # With returns_copies, a column must already be an array if its rows are alike.
        return {**batch, self.field: np.stack(rolled) if isinstance(clips, np.ndarray) else rolled}


class Deltas(fl.Codec):
    """An int16 clip as the compressed differences between its samples."""

    thread_safe = True

    def __init__(self, level: int = 6) -> None:
        self._level = level

    def feedline_holds(self, value: Any) -> bool:
        return isinstance(value, np.ndarray) and value.dtype == np.int16 and value.ndim == 1

    def encode(self, value: np.ndarray) -> bytes:
        return self._packed(_differences(value))

    def decode(self, data: bytes) -> np.ndarray:
        return _unpacked(data).cumsum(dtype=np.int16)

    def encode_batch(self, column: np.ndarray | list[np.ndarray]) -> list[bytes]:
        if isinstance(column, list):
            return [self.encode(clip) for clip in column]
        return [self._packed(row) for row in _differences(column)]

    def decode_batch(self, members: fl.Members) -> np.ndarray | list[np.ndarray]:
        rows = [_unpacked(member) for member in members]
        if len({len(row) for row in rows}) > 1:
            return [row.cumsum(dtype=np.int16) for row in rows]
        return np.cumsum(rows, axis=1, dtype=np.int16)

    def _packed(self, differences: np.ndarray) -> bytes:
        return zlib.compress(differences.astype("<i2").tobytes(), self._level)


def _differences(clips: np.ndarray) -> np.ndarray:
    return np.diff(clips, prepend=np.int16(0))


def _unpacked(data: bytes | memoryview) -> np.ndarray:
    return np.frombuffer(zlib.decompress(data), "<i2")


@fl.hookimpl
def feedline_sources() -> dict[str, Any]:
    return {"sqlite": Sqlite}


@fl.hookimpl
def feedline_stages() -> dict[str, Any]:
    return {"roll": Roll}


@fl.hookimpl
def feedline_codecs() -> dict[str, Any]:
    return {"d16": Deltas}


def make_database(path: str | Path, count: int = 200) -> None:
    """Low tones (label 0) and, more rarely, high ones (label 1), from twenty speakers."""
    rng, codec = np.random.default_rng(0), Deltas()
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.execute('CREATE TABLE clips ("wave.d16" BLOB, label INTEGER, speaker TEXT)')
        for number in range(count):
            label = int(rng.random() < 0.2)
            tone = 9000 * np.sin(np.arange(400) * rng.uniform(0.05, 0.1) * (1 + 3 * label))
            row = codec.encode(tone.astype(np.int16)), label, f"speaker {number % 20}"
            database.execute("INSERT INTO clips VALUES (?, ?, ?)", row)


if __name__ == "__main__":
    make_database(sys.argv[1])
