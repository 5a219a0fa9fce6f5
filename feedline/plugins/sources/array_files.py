"""Columns from .npy and .npz files, memory-mapped where the format allows."""

import struct
import zipfile
from pathlib import Path

import numpy as np
from numpy.lib import format as npy_format

from feedline.core.batch import Array
from feedline.core.errors import UsageError, explain
from feedline.storage.file_kinds import NPY, advice_for, wrong_kind
from feedline.storage.paths import is_litter, warn_of_left_out
from feedline.storage.watching import WatchedFile

_ZIP_LOCAL_HEADER = struct.Struct("<26xHH")


def load_arrays(path: Path) -> tuple[dict[str, Array], list[WatchedFile]]:
    """The columns, and the files that some of them are maps of."""
    if not path.exists():
        raise UsageError(f"{path} does not exist")
    files = [path]
    if path.is_dir():
        names = sorted(file.name for file in path.iterdir() if not is_litter(file.name))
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
