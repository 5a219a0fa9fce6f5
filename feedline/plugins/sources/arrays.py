"""Arrays in memory or on disk as a source."""

import struct
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from numpy.lib import format as npy_format

from feedline.contract.argument_types import Incidental
from feedline.contract.encoded import Encoded
from feedline.contract.values.copies import own_column, refuse_masked
from feedline.core.batch import Array, Batch, Column, Indices, promoted, take
from feedline.core.columns import lengths_of
from feedline.core.digest import digest, literal
from feedline.core.errors import UsageError, explain, listing, replaced
from feedline.plugins.sources.base import BuiltinSource, Wanted, those_wanted
from feedline.storage.cache.page_cache import WatchedFile
from feedline.storage.file_kinds import NPY, advice_for, wrong_kind
from feedline.storage.paths import is_stray, warn_of_left_out

_HASHED_BYTES = 256 * 2**20
_HASHED_RUNS = 64
_COPIED_ROW_BYTES = 1024
_ZIP_LOCAL_HEADER = struct.Struct("<26xHH")


class Arrays(BuiltinSource):
    """Columns given as data={name: array}, or by path to an .npz or a folder of .npy files.

    Each column is a field, and has one row for each sample. Give either ``data`` or ``path``.

    Args:
        data: ``{field: values}``, with arrays, tensors or lists of one length. A list may hold
            text, or values whose shapes differ. Arrays are not copied, so leave them unchanged.
        path: An ``.npz`` or ``.npy`` file, or a folder of ``<field>.npy`` files. They are
            memory-mapped unless they are compressed. Pickled objects are never loaded.
    """

    def __init__(
        self,
        data: Annotated[Mapping[str, Any] | None, Incidental] = None,
        path: Path | None = None,
    ) -> None:
        if (data is None) == (path is None):
            both = "" if path is None else ", not both"
            raise UsageError(f"source 'arrays' needs either data={{name: array}} or path={both}")
        self._path = None if path is None else Path(path).expanduser().absolute()
        columns, self._mapped = _load_arrays(self._path) if self._path else (data or {}, [])
        self._columns = {name: _as_column(name, values) for name, values in columns.items()}
        lengths = {name: len(column) for name, column in self._columns.items()}
        if len(set(lengths.values())) > 1:
            told = listing(f"{name} has {length:,}" for name, length in lengths.items())
            raise UsageError(f"arrays must have one row a sample, but {told}")
        self.fingerprint = digest(*(f"{n} {_stamp(c)}" for n, c in sorted(self._columns.items())))

    def __reduce__(self) -> tuple[Any, ...]:
        return (
            (_reopened, (self._path, self.fingerprint))
            if self._path
            else (Arrays, (self._columns,))
        )

    def __len__(self) -> int:
        return len(next(iter(self._columns.values()), ()))

    def read(self, indices: Indices, fields: Wanted = None) -> Batch:
        self._check_files()  # Reading a file that was cut short would end the process.
        batch = {n: _rows(self._columns[n], indices) for n in those_wanted(self._columns, fields)}
        self._check_files()
        return batch

    def column(self, name: str) -> Column:
        column = self._columns[name]
        self._check_files()
        # Feedline keeps columns, and a map could change under it.
        is_small = isinstance(column, np.ndarray) and column[:1].nbytes <= _COPIED_ROW_BYTES
        is_copied = not _is_numeric(column) or (self._mapped and is_small)
        own = own_column(column) if is_copied else column
        self._check_files()
        return own

    def feedline_lengths(self, name: str) -> Indices | None:
        column = self._columns.get(name)
        if column is None or any(isinstance(value, Encoded) for value in column[:1]):
            return None
        return lengths_of(column, name)

    def feedline_inputs(self, portable: bool) -> Iterator[Any]:
        """The fingerprint has only runs of a large column, and of an object only its type."""
        if self._path and not portable:
            yield from sorted(self._path.iterdir()) if self._path.is_dir() else [self._path]
        else:
            yield from (self._columns[name] for name in sorted(self._columns))

    def _check_files(self) -> None:
        for file in self._mapped:
            file.check()


def _reopened(path: Path, fingerprint: str) -> Arrays:
    source = Arrays(path=path)
    if source.fingerprint != fingerprint:
        raise replaced(path)
    return source


def _is_numeric(column: Column) -> bool:
    return isinstance(column, np.ndarray) and column.dtype.kind in "biufc" and column.dtype.isnative


def _rows(column: Column, indices: Indices) -> Column:
    if isinstance(column, list):
        return own_column([column[index] for index in indices.tolist()])
    # take() is the faster, but would first copy the whole of an array that is not contiguous.
    is_plain = column.flags.c_contiguous and column.flags.aligned
    rows = take(column, indices) if is_plain else column[indices]
    return np.ascontiguousarray(rows) if _is_numeric(column) else own_column(rows)


def _as_column(name: str, values: Any) -> Column:
    try:
        refuse_masked(values)
        if isinstance(values, np.ndarray) and values.ndim and not values.dtype.hasobject:
            return np.asarray(values)
        if getattr(values, "ndim", 0) and hasattr(values, "numpy"):
            return np.asarray(values.numpy(force=True))
        column = own_column(values)
        common = promoted(column)
        # The identity of a list of integers that only uint64 holds follows from the list.
        return column if getattr(common, "dtype", None) == np.uint64 else common
    except UsageError as error:
        raise UsageError(f"field {name!r} of source 'arrays': {error}") from None


def _stamp(column: Column) -> str:
    if isinstance(column, list):
        values = (each.data if isinstance(each, Encoded) else each for each in column)
        return digest(
            *(each if isinstance(each, str | bytes) else literal(each) for each in values)
        )
    # Hashing all of a huge array would read it from disk, on every rank.
    rows = max(1, _HASHED_BYTES // _HASHED_RUNS // max(1, column[:1].nbytes))
    step = max(rows, len(column) // _HASHED_RUNS)
    runs = (digest(column[start : start + rows]) for start in range(0, len(column), step))
    return digest(str(column.shape), *runs)


def _load_arrays(path: Path) -> tuple[dict[str, Array], list[WatchedFile]]:
    """The columns, and the files that some of them are maps of."""
    if not path.exists():
        raise UsageError(f"{path} does not exist")
    files = [path]
    if path.is_dir():
        names = sorted(file.name for file in path.iterdir() if not is_stray(file.name))
        files = [path / name for name in names if name.lower().endswith(".npy")]
        others = [name for name in names if path / name not in files]
        if not files:
            raise UsageError(
                f"{path} holds no .npy files. Save each field as <name>.npy.{advice_for(others)}"
            )
        warn_of_left_out(path, others, ".npy files")
    columns: dict[str, Array] = {}
    mapped = []
    for file in files:
        try:
            watched = WatchedFile(file)
            is_npy = file.suffix.lower() == ".npy"
            found = (
                {file.stem: npy_format.open_memmap(file, mode="r")} if is_npy else _load_npz(file)
            )
        except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
            raise UsageError(
                wrong_kind(str(file), b"", NPY)
                or f"{file} cannot be read as NumPy arrays ({explain(error)}). It must be a whole "
                ".npy or .npz file of numbers or text; pickled objects are never loaded."
            ) from error
        columns.update(found)
        if any(isinstance(each, np.memmap) for each in found.values()):
            mapped.append(watched)
    return columns, mapped


def _load_npz(path: Path) -> dict[str, Array]:
    with zipfile.ZipFile(path) as archive:
        members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
        return {
            member.filename.removesuffix(".npy"): _load_member(path, archive, member)
            for member in members
            if not member.filename.startswith("__MACOSX/")
        }


def _load_member(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Array:
    """Mapped if ``np.savez`` stored it; in memory if ``np.savez_compressed`` did."""
    if member.compress_type == zipfile.ZIP_STORED:
        with path.open("rb") as file:
            file.seek(member.header_offset)
            file.seek(sum(_ZIP_LOCAL_HEADER.unpack(file.read(_ZIP_LOCAL_HEADER.size))), 1)
            if npy_format.read_magic(file) == (1, 0):
                shape, fortran, dtype = npy_format.read_array_header_1_0(file)
                if not dtype.hasobject and shape and all(shape):
                    return np.memmap(path, dtype, "r", file.tell(), shape, "F" if fortran else "C")
    with archive.open(member) as stream:
        return npy_format.read_array(stream, allow_pickle=False)
