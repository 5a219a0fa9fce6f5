"""Splitting a CSV or TSV file into its header and columns of text.

Arrow parses the blocks whose quotes have been checked, since it would let a stray one swallow the
rows after it. Python's reader takes the first rows, and whatever Arrow cannot.
"""

import csv
import functools
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any, TextIO
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from feedline.core import limits
from feedline.core.errors import UsageError
from feedline.core.runtime.parallel import in_order
from feedline.plugins.sources.table.options import TextOptions
from feedline.storage.compressed import plain_suffix
from feedline.storage.csv_rows import SNIFFED_LINES, find_delimiter, parser
from feedline.storage.text_files import next_line, too_long

#: The number of a row's first line, and its cells.
_Row = tuple[int, list[str]]

_BLOCK_CHARACTERS, _CHARACTERS_A_COLUMN, _LARGEST_BLOCK = 2**20, 2**15, 2**24
#: For each file. One thread can read and check text for about so many.
THREADS = 2
_STATED_DELIMITER = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)


class QuotingError(UsageError):
    """A quote is not closed where its cell ends."""


class UnusualError(Exception):
    """Only Python's reader can say what some rows mean, or what is wrong with them."""


class Sheet:
    """Either ``rows`` or ``blocks`` may be read, once. Neither gives blank rows."""

    def __init__(self, text: TextIO, shown: str, options: TextOptions, quoted: bool) -> None:
        self._text, self.shown, self._quoted = text, shown, quoted
        lines = iter(functools.partial(next_line, text, shown), "")
        head = [line.lstrip("\ufeff") for line in itertools.islice(lines, SNIFFED_LINES)]
        delimiter = options.delimiter
        if head and (stated := _STATED_DELIMITER.fullmatch(head[0])):
            delimiter, head[0] = delimiter or stated[1], "\n"
        if isinstance(options.header, int):
            head += itertools.islice(lines, options.header)
            head[: options.header - 1] = ["\n"] * min(options.header - 1, len(head))
        of_suffix = "\t" if plain_suffix(shown) in (".tsv", ".tab") else ""
        self.delimiter = delimiter or find_delimiter(head, preferred=of_suffix) or of_suffix or ","
        self._has_spaces, self._head = _has_spaces_after(self.delimiter, head), iter(head)
        self._rest = self._parsed(itertools.chain(self._head, lines))
        self._first = list(itertools.islice(self._rest, SNIFFED_LINES))
        #: The header's line, if it was taken to come after a title.
        self.titled_at: int | None = None
        if not isinstance(options.header, int | None):
            self.names = list(options.header)
            return
        if not self._first:
            raise UsageError(f"{shown} is empty: it has no header and no rows")
        place = 0 if options.header else _header_among(self._first)
        (line, header), self._first = self._first[place], self._first[place + 1 :]
        self.names = [normalize("NFC", name.strip()) for name in header]
        self.titled_at = line if place else None

    def rows(self) -> Iterator[_Row]:
        return itertools.starmap(self._fitted, itertools.chain(self._first, self._rest))

    def blocks(self, by_arrow: bool) -> Iterator[list[pa.Array]]:
        """Some rows at a time, as a column of text for each name."""
        if self._has_spaces or not by_arrow or not self.delimiter.isascii():
            yield from self._gathered(self.rows())
            return
        first = [*self._gathered(itertools.starmap(self._fitted, self._first))]
        for columns in in_order(self._by_arrow, self._checked_blocks(), THREADS):
            if first:
                columns = [pa.concat_arrays(parts) for parts in zip(*first, columns, strict=True)]
            yield columns
            first = []
        yield from first

    def _checked_blocks(self) -> Iterator[bytes]:
        size = min(max(_BLOCK_CHARACTERS, _CHARACTERS_A_COLUMN * len(self.names)), _LARGEST_BLOCK)
        start = "".join(self._head)
        while block := start + self._text.read(size) + next_line(self._text, self.shown):
            yield self._closed(block)
            start = ""

    def _gathered(self, rows: Iterator[_Row]) -> Iterator[list[pa.Array]]:
        held, size = [], 0
        for _, cells in rows:
            held.append(cells)
            if (size := size + sum(map(len, cells)) + 8 * len(cells)) > _BLOCK_CHARACTERS:
                yield [pa.array(column, pa.string()) for column in zip(*held, strict=True)]
                held, size = [], 0
        if held:
            yield [pa.array(column, pa.string()) for column in zip(*held, strict=True)]

    def _closed(self, block: str) -> bytes:
        """With the rest of a cell that is still open. Every quoted cell must end with its quote."""
        # Arrow would take a mark at the very start for that of a file.
        data, between = b"\n" + block.encode(), rf"\x{{{ord(self.delimiter):x}}}\r\n"
        if not self._quoted or b'"' not in data or _quotes_only_enclose(data, self.delimiter):
            return data
        opened = '"([^"]|"")*'
        cell = f'({opened}"|[^"{between}][^{between}]*)?'
        while not _matches(data, f"({cell}[{between}])*{cell}"):
            if not _matches(data, f"({cell}[{between}])*{opened}"):
                raise UnusualError
            lines, size = [""], len(data)
            while not lines[-1].count('"') % 2:
                lines.append(next_line(self._text, self.shown))
                if not lines[-1] or (size := size + len(lines[-1])) > limits.CELL_CHARACTERS:
                    raise UnusualError
            data += "".join(lines).encode()
        return data

    def _by_arrow(self, data: bytes) -> list[pa.Array]:
        names = [*map(str, range(len(self.names)))]
        reading = pyarrow.csv.ReadOptions(
            use_threads=False, block_size=len(data) + 1, column_names=names
        )
        parsing = pyarrow.csv.ParseOptions(
            delimiter=self.delimiter,
            quote_char='"' if self._quoted else False,
            newlines_in_values=True,
            invalid_row_handler=lambda row: "error" if self._has_text(row.text) else "skip",
        )
        as_text = dict.fromkeys(names, pa.string())
        converting = pyarrow.csv.ConvertOptions(check_utf8=False, column_types=as_text)
        try:
            table = pyarrow.csv.read_csv(pa.py_buffer(data), reading, parsing, converting)
        except pa.ArrowInvalid:
            raise UnusualError from None
        columns = [c.chunk(0) if c.num_chunks == 1 else c.combine_chunks() for c in table.columns]
        is_blank = True
        for column in columns:
            is_empty = pc.or_(pc.equal(pc.binary_length(column), 0), pc.utf8_is_space(column))
            if not pc.any(is_blank := pc.and_(is_empty, is_blank)).as_py():
                return columns
        return [column.filter(pc.invert(is_blank)) for column in columns]

    def _has_text(self, line: str) -> bool:
        return bool(line.replace(self.delimiter, "").strip())

    def _parsed(self, lines: Iterable[str]) -> Iterator[_Row]:
        quoting = csv.QUOTE_MINIMAL if self._quoted else csv.QUOTE_NONE
        dialect: dict[str, Any] = {"skipinitialspace": self._has_spaces, "quoting": quoting}
        reader, line = parser.reader(lines, strict=True, delimiter=self.delimiter, **dialect), 1
        try:
            for cells in reader:
                if cells and (cells[0].strip() or "".join(cells).strip()):
                    yield line, cells
                line = reader.line_num + 1
        except parser.Error as error:
            if "limit" in str(error):
                raise too_long(f"{self.shown}, from line {line} on,") from None
            raise QuotingError(
                f"{self.shown}, line {line}, has a quote that does not end with its cell "
                f"({error}). Close it, and double any quote inside the cell."
            ) from None

    def _fitted(self, line: int, cells: list[str]) -> _Row:
        """Spreadsheets add and drop empty cells at the end of a row."""
        if len(cells) == len(names := self.names):
            return line, cells
        if not "".join(cells[len(names) :]).strip() and not any(names[len(cells) :]):
            return line, [*cells, *[""] * len(names)][: len(names)]
        if len(cells) < len(names):
            fault = f"ends before the column {names[len(cells)]!r}"
        else:
            fault = f"goes on after the last column, {names[-1]!r}"
        raise UsageError(
            f"{self.shown}, line {line}, has {len(cells)} cells and {fault}. Fix the row, quoting "
            f"any cell that holds {self.delimiter!r}, or give delimiter= or header= if those were "
            "misread."
        )


def _quotes_only_enclose(data: bytes, delimiter: str) -> bool:
    """The usual case, which is quicker to see: they come in pairs, around cells or doubled."""
    codes, may_adjoin = np.frombuffer(data, np.uint8), [*f'{delimiter}\r\n"'.encode()]
    quotes = np.flatnonzero(codes == ord('"'))
    outside = codes.take(np.r_[quotes[::2] - 1, quotes[1::2] + 1], mode="clip")
    return len(quotes) % 2 == 0 and bool(np.isin(outside, may_adjoin).all())


def _matches(data: bytes, pattern: str) -> bool:
    whole = pa.array([data], pa.large_binary())
    return bool(pc.match_substring_regex(whole, rf"\A({pattern})\z")[0].as_py())


def _has_spaces_after(delimiter: str, head: list[str]) -> bool:
    """If the header has them, they are layout and not text."""
    header = next((line for line in head if delimiter in line), "")
    return delimiter != " " and 0 < header.count(f"{delimiter} ") == header.count(delimiter)


def _header_among(rows: list[_Row]) -> int:
    """The first row, unless it begins a title or notes that are narrower than what follows."""
    filled = [sum(bool(cell.strip()) for cell in cells) for _, cells in rows]
    place = filled.index(max(filled))
    if place == 0:
        return 0
    follows_a_gap = rows[place][0] > rows[place - 1][0] + 1
    is_titled = max(filled[:place]) == 1 and filled[place] > 2 and place < len(rows) - 1
    is_narrow = max(filled[:place]) < filled[place] - 1 or max(filled[:place]) == 1
    return place if is_titled or (follows_a_gap and is_narrow) else 0
