"""Numbers for the ids in a field, which follow from each id alone. Splits depend on their bits."""

import re

import numpy as np
import xxhash

from feedline.core.batch import Array, Column, Indices, Keys
from feedline.core.columns import categories, id_text
from feedline.core.digest import derive_key
from feedline.kernels.jit import U64, helper, i64, inlined, kernel, u64
from feedline.kernels.random import row_keys, scramble

_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,18}")
_PILE_ROWS = 2**14


def id_numbers(column: Column, field: str) -> Indices:
    """Equal where the ids are. Whole numbers are their own, and so need no call for each."""
    if isinstance(column, np.ndarray) and column.dtype.kind in "iub" and column.size == len(column):
        return np.require(column.reshape(-1), np.int64, ["C", "W"])
    texts, codes = _texts(column, field)
    return np.fromiter(map(_number, texts), np.uint64, len(texts)).view(np.int64)[codes]


def id_names(column: Column, field: str) -> Keys:
    """As origins, which must not be taken for the numbers of rows."""
    return row_keys(2, id_numbers(column, field))


def id_places(column: Column, field: str, seed: int) -> Keys:
    """Where ``split(key=)`` puts each id."""
    (texts, codes), key = _texts(column, field), derive_key(seed, "split by key")
    hashes = (xxhash.xxh3_64_intdigest(each.encode(errors="surrogatepass"), key) for each in texts)
    return np.fromiter(hashes, np.uint64, len(texts))[codes]


def _texts(column: Column, field: str) -> tuple[list[str], Indices | slice]:
    values, codes = (column, slice(None)) if isinstance(column, list) else categories(column, field)
    return list(map(id_text, values)), codes


def _number(text: str) -> int:
    if _WHOLE_NUMBER.fullmatch(text):
        return int(text) % 2**64
    return xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass"))


@kernel
def places_among(wanted_ids: Indices, known_ids: Indices) -> tuple[Indices, int]:
    """Where each wanted number is among the known, or -1; and a place of one that is known twice.

    Both are first dealt into piles, each with a table that fits the processor's cache.
    """
    pile_bits = 1
    while len(known_ids) >> pile_bits > _PILE_ROWS:
        pile_bits += 1
    known, known_rows, known_starts = _piles(known_ids, pile_bits)
    wanted, wanted_rows, wanted_starts = _piles(wanted_ids, pile_bits)
    size, places = 4, np.empty(len(wanted), np.int64)
    while size < 2 * np.diff(known_starts).max():
        size *= 2
    slots, last = np.empty(size, np.int32), size - 1
    for pile in range(1 << pile_bits):
        slots[:] = -1
        for at in range(known_starts[pile], known_starts[pile + 1]):
            slot = _slot(slots, last, known, known[at])
            if slots[slot] >= 0:
                return places, known_rows[at]
            slots[slot] = at
        for at in range(wanted_starts[pile], wanted_starts[pile + 1]):
            found = slots[_slot(slots, last, known, wanted[at])]
            places[wanted_rows[at]] = known_rows[found] if found >= 0 else -1
    return places, -1


@inlined
def _slot(slots: Array, last: int, known: Keys, number: U64) -> int:
    slot = i64(number & u64(last))
    while slots[slot] >= 0 and known[slots[slot]] != number:
        slot = (slot + 1) & last
    return slot


@helper
def _piles(numbers: Indices, bits: int) -> tuple[Keys, Array, Indices]:
    """Their hashes in order of the highest bits, the row of each, and where each pile starts."""
    starts, shift = np.zeros((1 << bits) + 1, np.int64), u64(64 - bits)
    for number in numbers:
        starts[i64(scramble(u64(number)) >> shift) + 1] += 1
    starts = np.cumsum(starts)
    free = starts.copy()
    piled, rows = np.empty(len(numbers), np.uint64), np.empty(len(numbers), np.int32)
    for row in range(len(numbers)):
        hashed = scramble(u64(numbers[row]))
        pile = i64(hashed >> shift)
        piled[free[pile]], rows[free[pile]] = hashed, row
        free[pile] += 1
    return piled, rows, starts
