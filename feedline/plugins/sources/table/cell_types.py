"""What a column of text holds. It stays text unless all of it is more."""

import contextlib
import dataclasses
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

#: No number has a leading zero: that is an id, such as 007.
_WHOLE = r"(0|[1-9]\d*)"
_EXPONENT = r"([eE][-+]?\d+)?"
_SPECIAL = r"[-+]?(?i:nan|inf|infinity)"
_GAP = r"[ \x{a0}\x{202f}']"
_GROUPED = rf"{_WHOLE}|[1-9]\d{{0,2}}((%s|{_GAP})\d{{3}})+"
#: Each way to read a column, by what all its cells must then look like. A lone dash is a gap.
_READINGS = {
    "bool": r"(?i:true|false)",
    "digits": rf"[-+]?{_WHOLE}",
    "int": rf"-?{_WHOLE}",
    "float": rf"[-+]?({_WHOLE}(\.\d*)?|\.\d+){_EXPONENT}|{_SPECIAL}",
    ".": rf"[-+]?(({_GROUPED % ','})(\.\d+)?|\.\d+){_EXPONENT}|{_SPECIAL}|-",
    ",": rf"[-+]?(({_GROUPED % '[.]'})(,\d+)?|,\d+){_EXPONENT}|{_SPECIAL}|-",
    "either, with gaps": rf"[-+]?({_WHOLE}|[1-9]\d{{0,2}}[.,]\d{{3}})|\?|--?|#[A-Z/0]+!",
}
#: As programs write numbers, which saves a pass for each reading that includes it.
_PLAIN = rf"-?{_WHOLE}(\.\d+)?{_EXPONENT}"
_LIKE_A_NUMBER = (
    rf"[-+\x{{2212}}(]?[$€£]?\p{{Nd}}+((,|\.|{_GAP})\p{{Nd}}{{3}})*([.,]\p{{Nd}}+)?[-)%]?"
)
#: Among numbers these are None, as in pyarrow and pandas. Among text they are text.
_MISSING = ["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null", "None"]
#: These are too, in a column that is declared to be numbers.
_MARKS = ["?", "-", "--", ".", "#DIV/0!", "#VALUE!", "#NUM!", "#REF!"]
_LONGEST_NUMBER = 64
#: From about 2**53 on, a float lacks some whole numbers.
_LONG_INTEGER = r"\s*[-+]?(9\d{15}|\d{17,})\s*"
TEXT = "str"
#: So many odd cells among numbers are gaps or slips. With more, a column may be codes.
_FEW_ODD, _NEARLY_ALL = 3, 0.95


@dataclass
class Evidence:
    """About one column, from all its cells so far."""

    readings: list[str] = dataclasses.field(default_factory=lambda: list(_READINGS))
    rows: int = 0
    filled: int = 0
    like_numbers: int = 0
    is_blank: bool = True
    #: Whether some cell has a point or a comma.
    has_mark: bool = False
    fits_int64: bool = True
    #: The row and text of the first cell that is neither a plain number nor digits.
    odd: tuple[int, str] | None = None
    #: A few distinct cells that do not even look like numbers.
    words: list[str] = dataclasses.field(default_factory=list)
    #: Looked for only until some cell has a mark.
    has_long_integer: bool = False

    @property
    def is_numeric(self) -> bool:
        has_number = bool(self.like_numbers) or self.has_mark
        return has_number and not {"float", ".", ","}.isdisjoint(self.readings)

    @property
    def fits_both_marks(self) -> bool:
        """Whether its marks may stand for fractions as well as for thousands."""
        readings = {*self.readings}
        return self.has_mark and ({".", ","} <= readings or "either, with gaps" in readings)

    def add(self, cells: pa.Array) -> None:
        if "int" in self.readings and len(cells) and _are_integers(cells):
            self.readings = [each for each in self.readings if each != "bool"]
            self.filled, self.like_numbers = (
                self.filled + len(cells),
                self.like_numbers + len(cells),
            )
            self.is_blank = False
        elif len(self.words) > _FEW_ODD and 2 * self.like_numbers < self.filled:  # Plainly text.
            self.filled += int(np.count_nonzero(pc.binary_length(cells)))
        elif len(cells):
            self._add_any(cells)
        if self.readings and len(cells) and not (self.has_mark or self.has_long_integer):
            is_long = pc.max(pc.binary_length(cells)).as_py() >= len(str(2**53))
            self.has_long_integer = is_long and pc.any(_match(cells, _LONG_INTEGER)).as_py()
        self.rows += len(cells)

    def _add_any(self, cells: pa.Array) -> None:
        if pc.max(pc.binary_length(cells)).as_py() > _LONGEST_NUMBER:
            cells = pc.utf8_slice_codeunits(cells, 0, _LONGEST_NUMBER + 1)
        if is_plain := "float" in self.readings and _are_plain(cells):
            filled = cells
        else:
            cells = pc.utf8_trim_whitespace(cells)
            is_filled = pc.invert(pc.is_in(cells, pa.array(_MISSING)))
            filled = cells if _all(is_filled) else cells.filter(is_filled)
        self.is_blank = self.is_blank and not pc.max(pc.binary_length(cells)).as_py()
        self.filled += len(filled)
        if not len(filled):
            return
        is_short = pc.max(pc.binary_length(filled)).as_py() <= _LONGEST_NUMBER
        sure = ("float", ".") if is_plain else ()
        self.readings = [
            r for r in self.readings if is_short and (r in sure or _all_match(filled, _READINGS[r]))
        ]
        if self.readings and not self.has_mark:
            self.has_mark = pc.any(_match(filled, ".*[.,].*")).as_py()
        if "int" in self.readings:
            try:
                filled.cast(pa.int64())
            except pa.ArrowInvalid:
                self.fits_int64 = False
        if "float" in self.readings:
            self.like_numbers += len(filled)
            return
        is_like = _match(filled, f"{_LIKE_A_NUMBER}|{_READINGS['float']}")
        self.like_numbers += pc.sum(is_like).as_py()
        if len(self.words) <= _FEW_ODD:
            self._note(filled.filter(pc.invert(is_like)).unique()[: _FEW_ODD + 1].to_pylist())
        if self.odd is None:
            is_number = _match(cells, rf"[-+]?\d+|{_READINGS['float']}")
            is_odd = pc.invert(pc.or_(is_number, pc.is_in(cells, pa.array(_MISSING))))
            if (row := pc.index(is_odd, True).as_py()) >= 0:
                self.odd = self.rows + row, cells[row].as_py()

    def _note(self, words: list[str]) -> None:
        self.words = [*dict.fromkeys(self.words + words)][: _FEW_ODD + 1]

    def merged(self, later: "Evidence") -> "Evidence":
        both = Evidence(
            [reading for reading in self.readings if reading in later.readings],
            self.rows + later.rows,
            self.filled + later.filled,
            self.like_numbers + later.like_numbers,
            self.is_blank and later.is_blank,
            self.has_mark or later.has_mark,
            self.fits_int64 and later.fits_int64,
            self.odd or (later.odd and (self.rows + later.odd[0], later.odd[1])),
            has_long_integer=self.has_long_integer or later.has_long_integer,
        )
        both._note(self.words + later.words)
        return both

    def decided(self, decimal: str | None, has_semicolons: bool) -> tuple[str, str | None]:
        """The dtype, and the decimal mark if its numbers are not written plainly."""
        readings = self.readings
        if self.filled and "bool" in readings:
            return "bool", None
        if not self.is_numeric:
            return TEXT, None
        if "digits" in readings:  # With a plus sign, or beyond 64 bits, they are ids.
            return "int64" if "int" in readings and self.fits_int64 else TEXT, None
        if decimal:
            return ("float64", decimal) if decimal in readings else (TEXT, None)
        # Where cells are parted by semicolons, 1.200 and 1,200 may each be a fraction or not.
        if has_semicolons and "," in readings and self.has_mark:
            return (TEXT, None) if "." in readings else ("float64", ",")
        return ("float64" if "float" in readings else TEXT), None

    def doubt(self) -> str | None:
        """Why a column that looks like numbers would be read as text."""
        least = 0.5 if len(self.words) <= _FEW_ODD else _NEARLY_ALL
        is_like = self.odd and self.like_numbers >= least * self.filled
        return f"{self.odd[1]!r} is no plain number" if self.odd and is_like else None


def _are_integers(cells: pa.Array) -> bool:
    """Whether each is just how its number is written. A pattern would take longer."""
    with contextlib.suppress(pa.ArrowInvalid):
        cells[:1].cast(pa.int64())  # A failure costs more for each further cell.
        return bool(cells.cast(pa.int64()).cast(pa.string()).equals(cells))
    return False


def _are_plain(cells: pa.Array) -> bool:
    """One match over all is quicker than one for each. No UTF-8 text has the byte between them."""
    row = pa.ListArray.from_arrays([0, len(cells)], cells.view(pa.binary()))
    return _all(_match(pc.binary_join(row, b"\xff"), rf"{_PLAIN}(\xff{_PLAIN})*"))


def _match(cells: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(cells, f"^({pattern})$")


def _all_match(cells: pa.Array, pattern: str) -> bool:
    """Most patterns fail at once."""
    return _all(_match(cells[:16], pattern)) and _all(_match(cells, pattern))


def _all(truths: pa.Array) -> bool:
    return bool(pc.all(truths).as_py())


def as_values(cells: pa.Array, dtype: str, decimal: str | None) -> pa.Array:
    """Raises ArrowInvalid if some cell is no such value."""
    if dtype == TEXT:
        return cells
    kind = pa.from_numpy_dtype(np.dtype(dtype))
    with contextlib.suppress(pa.ArrowInvalid):
        if not decimal:
            return cells.cast(kind)
    cells = pc.utf8_trim_whitespace(cells)
    cells = pc.if_else(pc.is_in(cells, pa.array(_MISSING + _MARKS)), None, cells)
    if decimal:
        if not _all(_match(cells.drop_null(), _READINGS[decimal])) and len(cells.drop_null()):
            raise pa.ArrowInvalid("no number")
        thousands = r"\." if decimal == "," else ","
        cells = pc.replace_substring(
            pc.replace_substring_regex(cells, f"{thousands}|{_GAP}", ""), ",", "."
        )
    return pc.utf8_ltrim(cells, "+").cast(kind)
