"""Making the sidecar of a foreign tar. Its fields are the suffixes of the tar's members."""

import ctypes
import io
import itertools
import re
import warnings
from collections.abc import Hashable, Sequence
from typing import TypeVar

import numpy as np
from numpy.lib import format as npy_format

from feedline.core import limits
from feedline.core.batch import KEY, Array
from feedline.core.errors import ShardError
from feedline.kernels.crc32c import crc32c
from feedline.kernels.intrinsics import load8
from feedline.kernels.jit import kernel
from feedline.shards.foreign.headers import TarListing, walk
from feedline.shards.foreign.suffixes import INTEGER_SUFFIXES, extension_of
from feedline.shards.format.schema import Field, dtype_name
from feedline.shards.format.sidecar import BLOCK, MEMBER, Sidecar
from feedline.shards.reading import gather

Name = TypeVar("Name", bound=Hashable)

_METADATA = re.compile(rb"(\./)?__[^/]*(__/|MACOSX/)|__.*__$")
_LONGEST_INT64 = 18
_LARGEST_KEY_TABLE = 2**30


def index_tar(tar: Array, shown: str, plan: str) -> Sidecar:
    try:
        members = _without_metadata(walk(tar))
    except ValueError as error:
        raise ShardError(f"{shown} is damaged: {error}. Restore it from a copy.") from None
    if members.links:
        warnings.warn(f"{shown} has {members.links} links, which are passed over.", stacklevel=2)
    keys, rows = _numbered(members.keys)
    spellings, places = _numbered(members.suffixes)
    suffixes, lowered = _numbered([each.decode(errors="replace").lower() for each in spellings])
    places, longest = lowered[places], max(map(len, keys), default=1)
    if len(suffixes) > limits.FIELDS or len(keys) * longest > _LARGEST_KEY_TABLE:
        raise ShardError(
            f"{shown} has {len(suffixes):,} fields, such as {suffixes[-1]!r}, in {len(keys):,} "
            f"samples; the limit is {limits.FIELDS} fields and 1 GiB of keys. A name's key ends at "
            "its first dot, so rename members whose keys hold dots."
        )
    records = np.zeros((len(keys), len(suffixes)), MEMBER)
    for name, values in zip(("block", "size", "crc32c"), members.records.T, strict=True):
        records[name][rows, places] = values
    if len(lost := np.flatnonzero(records["block"][rows, places] != members.records[:, 0])):
        twice = f"{keys[rows[lost[0]]].decode(errors='replace')}.{suffixes[places[lost[0]]]}"
        raise ShardError(f"{shown} holds {twice!r} twice. Make the tar again without one of them.")

    schema = {}
    columns = {KEY: np.array(keys, f"S{longest}").view(np.uint8).reshape(-1, longest)}
    for place, suffix in enumerate(suffixes):
        schema[suffix], column = _describe(tar, suffix, records[:, place])
        columns |= {} if column is None else {suffix: column}
    return Sidecar(plan, len(tar), crc32c(tar), schema, records, columns)


def _without_metadata(members: TarListing) -> TarListing:
    if b"__" not in b"".join(members.keys):
        return members
    kept = [not _METADATA.match(key) for key in members.keys]
    keys = list(itertools.compress(members.keys, kept))
    suffixes = list(itertools.compress(members.suffixes, kept))
    return TarListing(keys, suffixes, members.records[kept], members.links)


def _numbered(names: Sequence[Name]) -> tuple[list[Name], Array]:
    """The distinct names in order of appearance, and the place of each name among them."""
    places = dict(zip(dict.fromkeys(names), itertools.count()))
    return list(places), np.fromiter(map(places.__getitem__, names), np.int64, len(names))


def _describe(tar: Array, suffix: str, records: Array) -> tuple[Field, Array | None]:
    """Arrays of one layout, and integers, are marked so that the compiled gather reads them."""
    extension = extension_of(suffix)
    present = records[records["block"] > 0]
    addresses = tar.ctypes.data + present["block"].astype(np.int64) * BLOCK
    complete = len(present) == len(records)
    if extension == "npy" and complete and (records["size"] == records["size"][0]).all():
        return _array_field(addresses, int(records["size"][0])), None
    if extension not in INTEGER_SUFFIXES:
        return Field((extension,), mode="RGB" if extension in ("jpg", "jpeg") else None), None
    values = np.empty(len(present), np.int64)
    members = np.zeros((len(present), 1, 4), np.int64)
    members[:, 0, gather.ADDRESS], members[:, 0, gather.SIZE] = addresses, present["size"]
    job = np.array([[0, gather.PARSE_DECIMAL, values.ctypes.data, 8]])
    fits_int64 = present["size"].max() <= _LONGEST_INT64
    if complete and fits_int64 and gather.gather_located(members, job):
        return Field(("cls",), "int64", ()), values
    texts = map(ctypes.string_at, addresses.tolist(), np.minimum(present["size"], 64).tolist())
    numeric = all(re.fullmatch(rb"\s*[-+]?\d+\s*", text) for text in texts)
    return Field(("cls" if numeric else "txt",)), None


def _array_field(addresses: Array, size: int) -> Field:
    start = io.BytesIO(ctypes.string_at(int(addresses[0]), min(size, 4096)))
    try:
        with warnings.catch_warnings(action="ignore"):
            if npy_format.read_magic(start) == (1, 0):
                shape, fortran_order, dtype = npy_format.read_array_header_1_0(start)
            else:
                shape, fortran_order, dtype = npy_format.read_array_header_2_0(start)
        field = Field(("npy",), dtype_name(dtype), tuple(map(int, shape)))
    except Exception:  # Decoding such a member will say what is wrong with it.
        return Field(("npy",))
    plain = (
        not fortran_order
        and min(shape, default=0) >= 0
        and field.fixed_bytes == size - start.tell()
    )
    return field if plain and _start_alike(addresses, start.tell()) else Field(("npy",))


@kernel
def _start_alike(addresses: Array, length: int) -> bool:
    differences = 0
    for address in addresses:
        for at in range(length):
            differences |= load8(address + at) ^ load8(addresses[0] + at)
    return differences == 0
