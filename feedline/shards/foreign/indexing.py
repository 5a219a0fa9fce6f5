"""Making the sidecar of a foreign tar. Its fields are the suffixes of the tar's members."""

import collections
import ctypes
import io
import itertools
import os
import re
import tarfile
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, TypeVar
from unicodedata import normalize

import numpy as np
from numpy.lib import format as npy_format

from feedline.core import limits
from feedline.core.batch import KEY, Array
from feedline.core.errors import ShardError, ignoring_warnings
from feedline.kernels.crc32c import crc32c
from feedline.kernels.intrinsics import load8
from feedline.kernels.jit import kernel
from feedline.shards.foreign.headers import TarListing, UnclosedError, walk
from feedline.shards.foreign.links import with_links
from feedline.shards.foreign.suffixes import INTEGER_SUFFIXES, extension_of
from feedline.shards.format.schema import Modes, StoredField, dtype_name
from feedline.shards.format.sidecar import BLOCK, MEMBER, Sidecar
from feedline.shards.reading import gather
from feedline.storage.file_kinds import TAR, TELLING_BYTES, wrong_kind
from feedline.storage.paths import STRAY_NAMES, warn_of_left_out

Name = TypeVar("Name", bound=Hashable)

_METADATA = re.compile(rb"(\./)?__[^/]*(__/|MACOSX/)|__.*__$")
_STRAY = frozenset(name.encode() for name in STRAY_NAMES)
_STRAY_STEMS = [re.sub(rb"\b\..*", b"", name) for name in _STRAY]
_NOTE = re.compile(rb"(?<![^/])(readme|licen[cs]e)\.(md|txt|rst)$", re.IGNORECASE)
_LONGEST_INT64 = 18
_LARGEST_KEY_TABLE = 2**30


@dataclass(frozen=True)
class Rules:
    """How foreign tars are indexed."""

    modes: Modes
    #: Whether a tar may lack its end marker.
    unclosed: bool = False
    #: Whether the counts that other tools state for their tars stand for those tars' content.
    goes_by_counts: ClassVar[bool] = True

    def tars_among(self, names: list[str]) -> list[bool]:
        """Which of the tars that were found are read."""
        return [True] * len(names)

    def is_stray(self, member: bytes) -> bool:
        return not _STRAY.isdisjoint(member.split(b"/"))

    def of_samples(self, tar: Array, members: TarListing, shown: str) -> TarListing:
        """With links, and without a README or licence that would be a sample by itself."""
        members = with_links(tar, members, shown, self.is_stray) if members.links else members
        every_key = b"/".join(members.keys).lower()
        if b"readme" not in every_key and b"licen" not in every_key:
            return members
        counts = collections.Counter(members.keys)
        named = zip(members.keys, members.suffixes, strict=True)
        return _only(members, [counts[k] > 1 or not _NOTE.search(k + b"." + s) for k, s in named])

    def keys_of(self, members: TarListing) -> list[bytes]:
        """Keys that differ only in Unicode form get the first spelling, unless members clash."""
        if b"".join(members.keys).isascii():
            return members.keys
        firsts: dict[str, bytes] = {}
        texts = (normalize("NFC", key.decode(errors="surrogateescape")) for key in members.keys)
        keys = list(map(firsts.setdefault, texts, members.keys))
        are_distinct = len(set(zip(keys, members.suffixes, strict=True))) == len(keys)
        return keys if are_distinct else members.keys


def damaged_or_no_tar(shown: str, start: bytes, fault: object) -> ShardError:
    return ShardError(
        wrong_kind(shown, start, TAR) or f"{shown} is damaged: {fault}. Restore it from a copy."
    )


def index_tar(tar: Array, shown: str, plan: str, rules: Rules) -> Sidecar:
    try:
        members = _without_strays(rules.of_samples(tar, walk(tar, rules.unclosed), shown), rules)
    except UnclosedError:
        raise ShardError(
            f"{shown} is damaged, or its writer was never closed: it is cut short after a member, "
            "with no end marker. Restore it from a copy, or read what it holds with unclosed=True."
        ) from None
    except (ValueError, tarfile.TarError) as error:
        raise damaged_or_no_tar(shown, bytes(tar[:TELLING_BYTES]), error) from None
    bare = [os.fsdecode(name) for name in members.without_suffix if not rules.is_stray(name)]
    warn_of_left_out(shown, bare, "named with an extension")
    keys, rows = _numbered(rules.keys_of(members))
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
        schema[suffix], column = _describe(tar, suffix, records[:, place], rules.modes)
        if column is not None:
            columns[suffix] = column
    return Sidecar(plan, len(tar), crc32c(tar), schema, records, columns)


def _without_strays(members: TarListing, rules: Rules) -> TarListing:
    """Other hidden folders stay, since a tar's whole content may lie below one."""
    every_key = b"/".join(members.keys)
    if b"__" not in every_key and not any(stem in every_key for stem in _STRAY_STEMS):
        return members
    kept = [
        not (_METADATA.match(key) or rules.is_stray(key + b"." + suffix))
        for key, suffix in zip(members.keys, members.suffixes, strict=True)
    ]
    return _only(members, kept)


def _only(members: TarListing, kept: list[bool]) -> TarListing:
    keys = list(itertools.compress(members.keys, kept))
    suffixes = list(itertools.compress(members.suffixes, kept))
    return replace(members, keys=keys, suffixes=suffixes, records=members.records[kept])


def _numbered(names: Sequence[Name]) -> tuple[list[Name], Array]:
    """The distinct names in order of appearance, and the place of each name among them."""
    places = dict(zip(dict.fromkeys(names), itertools.count()))
    return list(places), np.fromiter(map(places.__getitem__, names), np.int64, len(names))


def _describe(
    tar: Array, suffix: str, records: Array, modes: Modes
) -> tuple[StoredField, Array | None]:
    """Arrays of one layout, and integers, are marked so that the compiled gather reads them."""
    extension = extension_of(suffix)
    present = records[records["block"] > 0]
    addresses = tar.ctypes.data + present["block"].astype(np.int64) * BLOCK
    complete = len(present) == len(records)
    if extension == "npy" and complete and (records["size"] == records["size"][0]).all():
        return _array_field(addresses, int(records["size"][0])), None
    if extension not in INTEGER_SUFFIXES:
        return StoredField((extension,), mode=modes.foreign.get(extension)), None
    values = np.empty(len(present), np.int64)
    members = np.zeros((len(present), 1, 4), np.int64)
    members[:, 0, gather.ADDRESS], members[:, 0, gather.SIZE] = addresses, present["size"]
    job = np.array([[0, gather.PARSE_DECIMAL, values.ctypes.data, 8]])
    fits_int64 = present["size"].max() <= _LONGEST_INT64
    if complete and fits_int64 and gather.gather_located(members, job, False) == gather.DONE:
        return StoredField(("cls",), "int64", ()), values
    texts = map(ctypes.string_at, addresses.tolist(), np.minimum(present["size"], 64).tolist())
    numeric = all(re.fullmatch(rb"\s*[-+]?\d+\s*", text) for text in texts)
    return StoredField(("cls" if numeric else "txt",)), None


def _array_field(addresses: Array, size: int) -> StoredField:
    start = io.BytesIO(ctypes.string_at(int(addresses[0]), min(size, 4096)))
    try:
        with ignoring_warnings(Warning):
            if npy_format.read_magic(start) == (1, 0):
                shape, fortran_order, dtype = npy_format.read_array_header_1_0(start)
            else:
                shape, fortran_order, dtype = npy_format.read_array_header_2_0(start)
        field = StoredField(("npy",), dtype_name(dtype), tuple(map(int, shape)))
    except Exception:  # Decoding such a member will say what is wrong with it.
        return StoredField(("npy",))
    plain = (
        not fortran_order
        and min(shape, default=0) >= 0
        and field.fixed_bytes == size - start.tell()
    )
    return field if plain and _start_alike(addresses, start.tell()) else StoredField(("npy",))


@kernel
def _start_alike(addresses: Array, length: int) -> bool:
    differences = 0
    for address in addresses:
        for at in range(length):
            differences |= load8(address + at) ^ load8(addresses[0] + at)
    return differences == 0
