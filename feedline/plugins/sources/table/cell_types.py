"""What the text in a column of a CSV file stands for. Text stays text unless all of it is more."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

#: No number has a leading zero: that is an id, such as 007.
_WHOLE = r"(0|[1-9]\d*)"
_EXPONENT = r"([eE][-+]?\d+)?"
_SPECIAL = r"[-+]?(?i:nan|inf|infinity)"
_GAP = r"[ \x{a0}\x{202f}']"
#: Each way to read a column, by what all its cells must then look like.
_READINGS = {
    "bool": r"(?i:true|false)",
    "digits": rf"[-+]?{_WHOLE}",
    "int": rf"-?{_WHOLE}",
    "float": rf"[-+]?({_WHOLE}(\.\d*)?|\.\d+){_EXPONENT}|{_SPECIAL}",
    ".": rf"[-+]?({_WHOLE}|[1-9]\d{{0,2}}((,|{_GAP})\d{{3}})+)?(\.\d+)?{_EXPONENT}|{_SPECIAL}",
    ",": rf"[-+]?({_WHOLE}|[1-9]\d{{0,2}}((\.|{_GAP})\d{{3}})+)?(,\d+)?{_EXPONENT}|{_SPECIAL}",
}
_LIKE_A_NUMBER = (
    rf"[-+\x{{2212}}(]?[$€£]?\p{{Nd}}+((,|\.|{_GAP})\p{{Nd}}{{3}})*([.,]\p{{Nd}}+)?[-)%]?"
)
#: Among numbers these are None, as in pyarrow and pandas. Among text they are text.
_MISSING = ["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null", "None"]
_LONGEST_NUMBER = 64
TEXT = "str"


@dataclass
class Evidence:
    """About one column, from all its cells so far."""

    readings: list[str] = dataclasses.field(default_factory=lambda: list(_READINGS))
    filled: int = 0
    like_numbers: int = 0
    is_blank: bool = True
    #: Whether some cell has a point or a comma.
    has_mark: bool = False
    fits_int64: bool = True
    #: Where the first cell is that is neither a plain number nor digits, and its text.
    odd: list[Any] | None = None

    def add(self, cells: pa.Array, shown: str, lines: Sequence[int]) -> None:
        cells = pc.utf8_trim_whitespace(pc.utf8_slice_codeunits(cells, 0, _LONGEST_NUMBER + 1))
        is_filled = pc.invert(pc.is_in(cells, pa.array(_MISSING)))
        filled = cells.filter(is_filled)
        self.is_blank &= not pc.max(pc.binary_length(cells)).as_py()
        self.filled += len(filled)
        if not len(filled):
            return
        is_short = pc.max(pc.binary_length(filled)).as_py() <= _LONGEST_NUMBER
        self.readings = [
            r for r in self.readings if is_short and _all(_match(filled, _READINGS[r]))
        ]
        self.has_mark |= bool(self.readings) and pc.any(_match(filled, ".*[.,].*")).as_py()
        self.like_numbers += pc.sum(
            _match(filled, f"{_LIKE_A_NUMBER}|{_READINGS['float']}")
        ).as_py()
        if "int" in self.readings:
            try:
                filled.cast(pa.int64())
            except pa.ArrowInvalid:
                self.fits_int64 = False
        if self.odd is None and "float" not in self.readings:
            is_odd = pc.and_not(is_filled, _match(cells, rf"[-+]?\d+|{_READINGS['float']}"))
            if (row := pc.index(is_odd, True).as_py()) >= 0:
                self.odd = [f"{shown}, line {lines[row]}", cells[row].as_py()]

    def merged(self, later: "Evidence") -> "Evidence":
        return Evidence(
            [reading for reading in self.readings if reading in later.readings],
            self.filled + later.filled,
            self.like_numbers + later.like_numbers,
            self.is_blank and later.is_blank,
            self.has_mark or later.has_mark,
            self.fits_int64 and later.fits_int64,
            self.odd or later.odd,
        )

    def decided(self, decimal: str | None, has_semicolons: bool) -> tuple[str, str | None]:
        """The dtype, and the decimal mark if its numbers are not written plainly."""
        readings = self.readings
        if not self.filled:
            return TEXT, None
        if "bool" in readings:
            return "bool", None
        if "digits" in readings:  # With a plus sign, or beyond 64 bits, they are ids.
            return "int64" if "int" in readings and self.fits_int64 else TEXT, None
        if decimal:
            return ("float64", decimal) if decimal in readings else (TEXT, None)
        # Where cells are parted by semicolons, 1.200 and 1,200 may each be a fraction or not.
        if has_semicolons and "," in readings and self.has_mark:
            return (TEXT, None) if "." in readings else ("float64", ",")
        return ("float64" if "float" in readings else TEXT), None

    def doubt(self, name: str, shown: str) -> str | None:
        """For a column that is read as text."""
        is_ambiguous = {".", ","} <= {*self.readings} and self.has_mark
        if not (is_ambiguous or (self.odd and 2 * self.like_numbers >= self.filled)):
            return None
        place, cell = self.odd or (shown, None)
        cause = (
            "its marks may stand for fractions or for thousands"
            if is_ambiguous
            else f"{cell!r} is no plain number"
        )
        return (
            f"{place}: column {name!r} looks like numbers but is read as text, since {cause}. Mend "
            f"it, give decimal=',' or decimal='.', or if it is text, dtypes={{{name!r}: 'str'}}."
        )


def _match(cells: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(cells, f"^({pattern})$")


def _all(truths: pa.Array) -> bool:
    return bool(pc.all(truths).as_py())


def converted(cells: pa.Array, dtype: str, decimal: str | None) -> pa.Array:
    """Raises ArrowInvalid if some cell is no such value."""
    if dtype == TEXT:
        return cells
    cells = pc.utf8_trim_whitespace(cells)
    cells = pc.if_else(pc.is_in(cells, pa.array(_MISSING)), None, cells)
    if decimal:
        if not _all(_match(cells.drop_null(), _READINGS[decimal])) and len(cells.drop_null()):
            raise pa.ArrowInvalid("no number")
        thousands = r"\." if decimal == "," else ","
        cells = pc.replace_substring(
            pc.replace_substring_regex(cells, f"{thousands}|{_GAP}", ""), ",", "."
        )
    return pc.utf8_ltrim(cells, "+").cast(pa.from_numpy_dtype(np.dtype(dtype)))
