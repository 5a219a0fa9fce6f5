"""A table in files of one format, whose columns are converted when they are first needed."""

import collections
import contextlib
import functools
import io
import itertools
import json
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from feedline.core.digest import digest
from feedline.core.errors import UsageError, listing, replaced, unknown
from feedline.core.runs import locate_in_runs, run_starts
from feedline.core.runtime.locks import cached_property
from feedline.core.runtime.parallel import for_each
from feedline.plugins.sources.table.columns import ArrowColumn, TableColumn
from feedline.plugins.sources.table.options import spelling_of
from feedline.storage.cache.disk_cache import DiskCache
from feedline.storage.compressed import DAMAGE, decompressed
from feedline.storage.file_kinds import TELLING_BYTES
from feedline.storage.folder import Folder, LocalFolder
from feedline.storage.remote.stores import RemoteFolder, Stores

_FORMAT = "table 3"
_SCHEMA = operator.attrgetter("schema")


class TableFile:
    """One file of a table, and what the disk cache keeps of it."""

    def __init__(self, url: str, stores: Stores, cache: DiskCache) -> None:
        self.folder, self.name = stores.around(url)
        self._cache = cache
        self._tables: dict[str, pa.Table] = {}
        with self._reading():
            self._size, self.stamp = self.folder.stat(self.name)

    def __str__(self) -> str:
        return self.folder.show(self.name)

    def start(self) -> bytes:
        def read() -> str:
            with self.opened() as file:
                try:
                    return decompressed(file).read(TELLING_BYTES).hex()
                except DAMAGE as error:
                    raise UsageError(f"{self} is damaged ({error}). Restore it.") from None

        return bytes.fromhex(self.facts("start", read))

    @contextlib.contextmanager
    def opened(self) -> Iterator[BinaryIO]:
        folder = self.folder
        with self._reading():
            if isinstance(folder, RemoteFolder):
                download = functools.partial(self._download, folder)
                copy = self._cache.get(self._key("copy"), download, self._size or 0)
                yield io.BufferedReader(pa.BufferReader(pa.py_buffer(copy)))
                return
            assert isinstance(folder, LocalFolder)
            with (folder.path / self.name).open("rb") as file:
                try:
                    yield file
                finally:
                    self._check_unchanged()

    def facts(self, what: str, find: Callable[[], Any]) -> Any:
        """What ``find`` gives, as JSON. It runs once for each state of the file."""
        data = self._cache.get(self._key(what), lambda f: f.write(json.dumps(find()).encode()))
        return json.loads(bytes(data))

    def table(self, what: str, convert: Callable[[], Iterator[dict[str, pa.Array]]]) -> pa.Table:
        """The columns that ``convert`` gives piece by piece, mapped from the cache."""
        if what not in self._tables:
            batches = self.batches(what, convert)
            self._tables[what] = pa.Table.from_batches(batches) if batches else pa.table({})
        return self._tables[what]

    def batches(
        self, what: str, convert: Callable[[], Iterator[dict[str, pa.Array]]]
    ) -> list[pa.RecordBatch]:
        """Each may have other columns and types than the one before."""

        def make(file: BinaryIO) -> None:
            for schema, run in itertools.groupby(map(pa.record_batch, convert()), _SCHEMA):
                with pa.ipc.new_stream(file, schema) as writer:
                    for batch in run:
                        writer.write_batch(batch)

        data, batches = pa.BufferReader(pa.py_buffer(self._cache.get(self._key(what), make))), []
        while data.tell() < data.size():
            batches += pa.ipc.open_stream(data)
        return batches

    def _key(self, what: str) -> str:
        return f"{_FORMAT} {what} {self.stamp}"

    def _download(self, folder: RemoteFolder, file: BinaryIO) -> None:
        try:
            folder.download(self.name, file, self._size)
        finally:
            self._check_unchanged()

    def _check_unchanged(self) -> None:
        """A store that has no versions gives another stamp each time, which tells nothing."""
        stamp = self.folder.stat(self.name)[1]
        if stamp != self.stamp and stamp == self.folder.stat(self.name)[1]:
            raise replaced(self)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise UsageError(f"{self} does not exist. Check the path.") from None
        except (PermissionError, IsADirectoryError) as error:
            raise UsageError(f"{self} cannot be read: {error.strerror}.") from error


class Rows(ABC):
    """What the source needs of any table."""

    names: list[str]
    #: The rows in each of its files.
    counts: list[int]
    #: Hugging Face's description of each column that has one, as JSON.
    features: dict[str, Any]
    #: The names that several columns have.
    repeated: Collection[str] = ()

    @abstractmethod
    def content(self) -> str:
        """A digest that changes when the values do."""

    @abstractmethod
    def stamp(self) -> Any:
        """Values that change whenever any cell does, where ``content`` may go by samples."""

    @abstractmethod
    def column(self, name: str) -> TableColumn: ...

    @abstractmethod
    def name_row(self, index: int) -> str: ...

    @abstractmethod
    def folder_of(self, index: int) -> Folder:
        """What the paths in a row are relative to."""

    def beside_content(self) -> list[str]:
        """Digests of what ``content`` misses, and cannot gain since users' orders follow it."""
        return []

    def check_use(self, names: Sequence[str]) -> None:
        """Refuse or warn of what is wrong with these columns."""
        if twice := [name for name in names if name in self.repeated]:
            raise UsageError(
                f"{self} has two columns {twice[0]!r}. Rename one, or leave them out with columns=."
            )

    @cached_property
    def _known(self) -> set[str]:
        return set(self.names)

    def column_for(self, name: str, owner: str) -> str:
        """The table's own spelling of a name that the argument ``owner`` gives."""
        if (found := name if name in self._known else spelling_of(name, self.names)) is None:
            raise unknown("column", name, self.names, owner)
        return found


class StoredRows(Rows):
    def __init__(self, files: Sequence[TableFile], survey_name: str) -> None:
        """Surveys are cached under ``survey_name``, so it has every option that they follow."""

        def survey(file: TableFile) -> dict[str, Any]:
            return file.facts(survey_name, lambda: self._survey(file))

        self._files = files
        #: Of each file: ``rows``, ``content``, ``names``, and what else its format needs.
        self._surveys: list[dict[str, Any]] = for_each("Reading tables", survey, files)
        self.names = list(dict.fromkeys(name for each in self._surveys for name in each["names"]))
        self.counts = [each["rows"] for each in self._surveys]
        self.features = {}
        self.repeated = {name for each in self._surveys for name in each.get("repeated", ())}
        self._starts = run_starts(self.counts)

    def __str__(self) -> str:
        more = f" and {len(self._files) - 1:,} more" if len(self._files) > 1 else ""
        return f"{self._files[0]}{more}"

    @abstractmethod
    def _survey(self, file: TableFile) -> dict[str, Any]: ...

    @abstractmethod
    def _chunks(self, number: int, name: str) -> list[pa.Array]:
        """One column of one file."""

    def content(self) -> str:
        return digest(*(each["content"] for each in self._surveys))

    def stamp(self) -> str:
        return digest(*(file.stamp for file in self._files))

    def column(self, name: str) -> TableColumn:
        if len(self._files) == 1:
            return ArrowColumn(self._chunks(0, name))
        numbers = np.flatnonzero(self.counts).tolist()
        parts = for_each(f"Reading column {name!r}", lambda n: self._chunks(n, name), numbers)
        return ArrowColumn([chunk for chunks in parts for chunk in chunks])

    def check_use(self, names: Sequence[str]) -> None:
        super().check_use(names)
        for file, survey in zip(self._files, self._surveys, strict=True):
            if survey["rows"] and (missing := sorted({*names} - {*survey["names"]})):
                raise UsageError(
                    f"{file} has no column {missing[0]!r}, which other files of the table have. "
                    f"Pick among its own with columns=: {listing(survey['names'])}."
                )

    def name_row(self, index: int) -> str:
        number, row = self._locate(index)
        return f"row {row + 1} of {self._files[number]}"

    def folder_of(self, index: int) -> Folder:
        return self._files[self._locate(index)[0] if len(self._files) > 1 else 0].folder

    def _locate(self, index: int) -> tuple[int, int]:
        numbers, rows = locate_in_runs(self._starts, np.array([index]))
        return int(numbers[0]), int(rows[0])


def repeated(names: Iterable[str]) -> list[str]:
    return [name for name, count in collections.Counter(names).items() if count > 1]


def schema_to_text(schema: pa.Schema) -> str:
    """For a file's survey, which is cached as JSON."""
    return schema.serialize().to_pybytes().hex()


def schema_from_text(text: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(bytes.fromhex(text)))


def unified_type(kinds: Iterable[pa.DataType]) -> pa.DataType:
    """The type that holds the values of all these. Raises an ArrowException if there is none."""
    schemas = [pa.schema([("", kind)]) for kind in kinds]
    return pa.unify_schemas(schemas, promote_options="permissive").types[0]
