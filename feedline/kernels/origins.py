"""What samples were made from, which is all that ``split`` goes by. Sets store these bits.

An *origin* is two numbers. The first stands for a lasting name, or for a row's number. The second
is its *lot*: some marks, and for a row's number the *family* of rows that it counts in. A family
follows its source's content, so it only tells rows apart. What lasts is a family's place among
those of a pipeline or a set, and ``settled`` puts that in its stead.
"""

import posixpath
import re
import unicodedata
from collections.abc import Iterable, Mapping
from typing import TypeAlias

import numpy as np
import xxhash

from feedline.core.batch import Array, Indices, Keys
from feedline.kernels.random import row_keys

#: uint64, with a row for each sample.
Origins: TypeAlias = Array
#: The place of each family, from 1. Two may share one, as a list does with what it has grown into.
Families: TypeAlias = Mapping[int, int]
NAME, LOT = range(2)
#: The sidecar's column of settled lots.
LOT_COLUMN = "__lot__"

#: How many splits it has come through, so that the next is independent of them.
SPLITS = np.uint64(0x0F)
#: It goes by the name of a file that its own is a copy of.
COPY = np.uint64(0x10)
#: What it was made from is no longer known.
LOST = np.uint64(0x20)
#: A split or a random order has taken its neighbours away.
SCATTERED = np.uint64(0x40)
#: It was made from further samples too.
MIXED = np.uint64(0x80)
MARKS = SPLITS | COPY | LOST | SCATTERED | MIXED
_MARK_BITS = np.uint64(8)
_EXTENSION = re.compile(r"\.[a-z]\w{0,3}$", re.IGNORECASE)


def named(names: Array, lot: int | Array | np.uint64 = 0) -> Origins:
    origins = np.empty((len(names), 2), np.uint64)
    origins[:, NAME], origins[:, LOT] = names, lot
    return origins


def numbered(rows: Indices, family: int) -> Origins:
    return named(row_keys(0, rows), np.uint64(family) << _MARK_BITS)


def family_of(digest: str) -> int:
    return int(digest, 16) >> int(_MARK_BITS) | 1


def file_names(paths: Iterable[str]) -> Keys:
    """The same on any system, and once the files have been converted to another format."""
    plain = (posixpath.normpath(path.replace("\\", "/")) for path in paths)
    texts = (unicodedata.normalize("NFC", _EXTENSION.sub("", path)) for path in plain)
    hashes = (xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass")) for text in texts)
    return np.fromiter(hashes, np.uint64)


def with_marks(origins: Origins, added: np.uint64, removed: int = 0) -> Origins:
    return named(origins[:, NAME], origins[:, LOT] & ~np.uint64(removed) | added)


def with_families(known: Families, further: Iterable[Families]) -> dict[int, int]:
    """A family that is known keeps its place, and new ones come after."""
    places, count = dict(known), max(known.values(), default=0)
    for families in further:
        moved = {own: places[family] for family, own in families.items() if family in places}
        for family, own in families.items():
            if own not in moved:
                moved[own] = count = count + 1
            places.setdefault(family, moved[own])
    return places


def settled(origins: Origins, families: Families) -> tuple[Keys, Array]:
    """Names that are equal only for relatives, and lots with places for families."""
    places = _looked_up(origins[:, LOT] >> _MARK_BITS, families)
    lots = (places << _MARK_BITS | origins[:, LOT] & MARKS).astype(np.uint32)
    return origins[:, NAME] ^ _salts(places), lots


def unsettled(names: Keys, lots: Array, families: Families) -> Origins:
    places = lots.astype(np.uint64) >> _MARK_BITS
    places[places > max(families.values(), default=0)] = 0  # Without its family, it is a name.
    found = _looked_up(places, {place: family for family, place in families.items()})
    return named(names ^ _salts(places), found << _MARK_BITS | lots & MARKS)


def place_of(lot: int) -> int:
    """Of the family in a settled lot; 0 for a name."""
    return int(lot) >> int(_MARK_BITS)


def _looked_up(keys: Keys, table: Mapping[int, int]) -> Keys:
    """0 stays 0. Where all keys are alike, as they mostly are, it gives one value for all."""
    known, values = np.array([(0, 0), *sorted(table.items())], np.uint64).T
    return values[np.searchsorted(known, keys[:1] if (keys == keys[:1]).all() else keys)]


def _salts(places: Keys) -> Keys:
    """The first family has none, so that a source is split alike with others after it."""
    return np.where(places > 1, row_keys(1, places), np.uint64(0))
