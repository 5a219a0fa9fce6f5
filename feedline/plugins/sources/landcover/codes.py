"""Tables from the codes in label files to the values that samples hold."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np

from feedline.core.batch import Array
from feedline.core.errors import UsageError, listing, unknown
from feedline.plugins.number_tables import read_legend

RemapArgument: TypeAlias = Mapping[int | str | tuple[int, int, int], int] | str | Path | None

NLCD_CODES = (0, 11, 12, 21, 22, 23, 24, 31, 41, 42, 43,
              51, 52, 71, 72, 73, 74, 81, 82, 90, 95, 255)  # fmt: skip
_CODE_WORDS = {"code", "codes", "from", "old", "original", "raw", "source", "src", "input"}
_VALUE_WORDS = {"to", "new", "target", "dst", "output"}


@dataclass(frozen=True)
class Remap:
    table: dict[int, int]
    #: What any other code becomes; None makes it an error.
    otherwise: int | None = None
    #: Whether 0 surely stands for no data.
    knows_nodata: bool = False
    #: Whether its codes are colours, as ``colour_codes`` gives them.
    is_by_colour: bool = False

    def apply(self, codes: Array, file: object) -> Array:
        if codes.dtype not in (np.uint8, np.uint16):
            return self._look_up(codes, file)
        present = np.flatnonzero(np.bincount(codes.reshape(-1)))
        values = np.zeros(2**16, np.int64)
        values[present] = self._look_up(present, file)
        return values.take(codes)

    def _look_up(self, codes: Array, file: object) -> Array:
        known, values = np.array(sorted(self.table.items())).T
        places = np.searchsorted(known, codes).clip(max=len(known) - 1)
        found = known[places] == codes
        if self.otherwise is None and not found.all():
            lacking = np.unique(codes[~found]).tolist()
            missing = listing(f"#{int(c):06x}" if self.is_by_colour else c for c in lacking)
            raise UsageError(f"{file} holds values that remap lacks: {missing}. Add them to it.")
        return np.where(found, values[places], self.otherwise or 0)


_NAMED = {
    "chesapeake": Remap({0: 0, 1: 1, 2: 2, 3: 3, 4: 4, 5: 4, 6: 4, 15: 0}, knows_nodata=True),
    "nlcd": Remap({code: index for index, code in enumerate(NLCD_CODES)}, 0, knows_nodata=True),
}


def remaps_text(remaps: Mapping[str, Remap | None]) -> str:
    """Part of a source's identity. Users' splits follow from it, so it can never change."""

    def text(remap: Remap | None) -> str:
        if remap is None:
            return "None"
        return (
            f"Remap(table={remap.table}, otherwise={remap.otherwise}, "
            f"knows_nodata={remap.knows_nodata})"
        )

    return "{" + ", ".join(f"{field!r}: {text(remap)}" for field, remap in remaps.items()) + "}"


def remap_name(remap: Remap | None) -> str | None:
    return next((name for name, each in _NAMED.items() if each is remap), None)


def remaps_as_given(remaps: Mapping[str, Remap | None]) -> str | None:
    """The remaps in force, written as the arguments that would give them."""
    arguments = {"remap": remaps["mask"], "coarse_remap": remaps["coarse"]}
    given = {name: remap_name(each) or each.table for name, each in arguments.items() if each}
    return ", ".join(f"{name}={value!r}" for name, value in given.items()) or None


def as_remap(given: RemapArgument) -> Remap | None:
    if given is None:
        return None
    if isinstance(given, Mapping):
        if not given:
            raise UsageError("remap is empty. Leave it out to keep the values as they are.")
        table = {_as_code(code): value for code, value in given.items()}
        return Remap(dict(sorted(table.items())), is_by_colour=any(map(_is_colour, given)))
    if str(given) in _NAMED:
        return _NAMED[str(given)]
    path = Path(given).expanduser()
    if not path.exists():
        raise UsageError(f"{unknown('remap', str(given), _NAMED)} Nor is there such a file.")
    rows, titles = read_legend(path)
    if is_by_colour := rows.shape[1] == 4:
        rows = rows[:, _colour_columns(path, titles)] if titles else rows
        rows, titles = np.c_[colour_codes(rows.T[:3]), rows[:, 3]], None
    if rows.shape[1] != 2:
        raise UsageError(
            f"{path} must have two columns of numbers, code and new value, not {rows.shape[1]}. "
            "For colours it has four: red, green, blue and the value."
        )
    if titles and _is_code(titles[1]) and not _is_code(titles[0]):
        rows = rows[:, ::-1]
    table = {}
    for code, value in sorted(rows.tolist()):
        if table.setdefault(code, value) != value:
            raise UsageError(f"{path} maps {code} to both {table[code]} and {value}. Keep one.")
    return Remap(table, is_by_colour=is_by_colour)


def _colour_columns(path: Path, titles: list[str]) -> list[int]:
    """Those of red, green, blue and the value."""
    words = [{w.lower() for w in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", each)} for each in titles]
    named = [[n for n in range(4) if words[n] & {c, c[0]}] for c in ("red", "green", "blue")]
    places = [each[0] for each in named if len(each) == 1]
    if len({*places}) < 3:
        if (first := "".join(each[:1].lower() or " " for each in titles).rfind("rgb")) < 0:
            raise UsageError(
                f"{path} has four columns of numbers, {listing(titles)}, and it is unclear which "
                "are colours. Title those red, green and blue, or keep only a code and its value."
            )
        places = [first, first + 1, first + 2]
    return [*places, *{0, 1, 2, 3}.difference(places)]


def colour_codes(planes: Array) -> Array:
    red, green, blue = planes.astype(np.int32)
    return np.asarray(red << 16 | green << 8 | blue)


def _is_colour(code: object) -> bool:
    return isinstance(code, tuple) or str(code).startswith("#")


def _as_code(code: int | str | tuple[int, int, int]) -> int:
    try:
        if isinstance(code, tuple):
            return int.from_bytes(bytes(code))
        return (
            int(code[1:], 16)
            if isinstance(code, str) and re.fullmatch("#.{6}", code)
            else int(code)
        )
    except ValueError:
        raise UsageError(
            f"remap has the code {code!r}. Give whole numbers, or colours such as '#00ff00'."
        ) from None


def _is_code(title: str) -> bool:
    words = set(re.findall(r"[a-z]+", title.lower()))
    return bool(words & _CODE_WORDS) and not words & _VALUE_WORDS
