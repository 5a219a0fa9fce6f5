"""CSV and TSV files. Each is parsed once into columns of text, from which numbers are converted."""

import contextlib
import dataclasses
import functools
import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from feedline.core.digest import digest
from feedline.core.errors import UsageError, warn
from feedline.core.runtime.parallel import in_order
from feedline.plugins.sources.table.cell_types import TEXT, Evidence, as_values
from feedline.plugins.sources.table.options import TextOptions, folded, spelling_of
from feedline.plugins.sources.table.sheets import THREADS, QuotingError, Sheet, UnusualError
from feedline.plugins.sources.table.stored import StoredRows, TableFile, repeated
from feedline.storage.text_files import open_text

_TOTALS = ("total", "totals", "total:", "sum", "grand total")
_FILE = re.compile(r"\.(jpe?g|png|tiff?|webp|bmp|wav|flac|mp[34]|np[yz]|txt)$", re.IGNORECASE)
_YEARS = {str(year) for year in range(1700, 2200)}


class DelimitedRows(StoredRows):
    def __init__(
        self, files: Sequence[TableFile], options: TextOptions, spelled: Collection[str]
    ) -> None:
        """The cells of the ``spelled`` columns are parts of paths, so that 1.10 is not 1.1."""
        self._options = options
        self._layout = f"{options.encoding} {options.delimiter!r} {options.header}"
        super().__init__(files, f"delimited survey {self._layout} {options.totals}")
        self._types: dict[str, tuple[str, str | None]] = {}
        #: Of the columns that are text unasked.
        self._evidence: dict[str, Evidence] = {}
        #: Why a column's numbers might come out wrong, and the remedy.
        self._unsafe: dict[str, str] = {}
        given = {self.column_for(name, "dtypes="): dtype for name, dtype in options.dtypes.items()}
        in_paths = {spelling_of(name, self.names) for name in spelled}
        has_semicolons = any(survey["delimiter"] == ";" for survey in self._surveys)
        for name in self.names:
            each = (s["columns"].get(name, {"rows": s["rows"]}) for s in self._surveys)
            evidence = functools.reduce(Evidence.merged, (Evidence(**one) for one in each))
            dtype, decimal = evidence.decided(options.decimal, has_semicolons)
            if name in given:
                dtype, decimal = given[name], options.decimal or decimal
            elif name in in_paths and (dtype != "int64" or decimal):
                dtype = TEXT
            elif dtype == TEXT:
                self._evidence[name] = evidence
            elif dtype == "float64" and evidence.has_long_integer and not evidence.has_mark:
                self._unsafe[name] = (
                    "has cells such as NaN that make it floats, and integers too long for those. "
                    f"Leave such cells empty, or give dtypes={{{name!r}: 'str'}} or 'float64'."
                )
            may_be_numbers = dtype != TEXT or name in self._evidence
            if (
                has_semicolons
                and not options.decimal
                and may_be_numbers
                and evidence.fits_both_marks
            ):
                self._unsafe[name] = (
                    "has marks that may stand for fractions or for thousands. Give the mark of "
                    "fractions, as decimal=',' or '.'."
                )
            self._types[name] = dtype, decimal
        self._converted = f"delimited {self._layout} {options.totals} {digest(str(self._types))}"

    def beside_content(self) -> list[str]:
        """Which cells stand under which name."""
        return [survey["named content"] for survey in self._surveys]

    def check_use(self, names: Sequence[str]) -> None:
        super().check_use(names)
        for file, survey in zip(self._files, self._surveys, strict=True):
            if survey["doubt"]:
                raise UsageError(f"{file}{survey['doubt']}")
            if line := survey["titled at"]:
                warn(
                    f"The header of {file} is taken to be line {line}, and the lines above it are "
                    f"left out. Give header={line} to confirm that, or another line's number."
                )
        for name in names:
            if name in self._unsafe:
                raise UsageError(f"{self}: column {name!r} {self._unsafe[name]}")
            if (evidence := self._evidence.get(name)) and (cause := evidence.doubt()):
                place = self._line_of(*self._locate(evidence.odd[0])) if evidence.odd else self
                raise UsageError(
                    f"{place}: column {name!r} looks like numbers, but {cause}. Fix it, or give "
                    f"decimal=',' or '.'. If it is text, give dtypes={{{name!r}: 'str'}}, and if "
                    "marks such as ? stand for gaps, 'float64'."
                )

    @contextlib.contextmanager
    def _sheet(self, file: TableFile, quoted: bool) -> Iterator[Sheet]:
        encoding = self._options.encoding
        with file.opened() as raw, open_text(raw, str(file), encoding, newline="") as text:
            yield Sheet(text, str(file), self._options, quoted)

    def _line_of(self, number: int, row: int) -> str:
        with self._sheet(file := self._files[number], self._surveys[number]["quoted"]) as sheet:
            return f"{file}, line {next(itertools.islice(sheet.rows(), row, None))[0]}"

    def _cells(self, file: TableFile, quoted: bool) -> pa.Table:
        """Its columns are named by their places."""

        def parse(by_arrow: bool) -> Iterator[dict[str, pa.Array]]:
            with self._sheet(file, quoted) as sheet:
                for columns in sheet.blocks(by_arrow):
                    yield {str(place): column for place, column in enumerate(columns)}

        what = f"cells {self._layout} {quoted}"
        try:
            return file.table(what, functools.partial(parse, True))
        except UnusualError:
            return file.table(what, functools.partial(parse, False))

    def _survey(self, file: TableFile) -> dict[str, Any]:
        """Many TSV files quote nothing, and so may begin a cell with a quotation."""
        try:
            quoted = self._surveyed(file, quoted=True)
        except QuotingError:
            with contextlib.suppress(UsageError):
                if (bare := self._surveyed(file, quoted=False))["delimiter"] == "\t":
                    return bare
            raise
        if quoted["delimiter"] == "\t" and len(quoted["names"]) > 1:
            columns = self._cells(file, quoted=True).columns
            if any(pc.any(pc.match_substring(each, "\n")).as_py() for each in columns):
                with contextlib.suppress(UsageError):
                    if _is_as_regular(bare := self._surveyed(file, quoted=False), quoted):
                        return bare
        return quoted

    def _surveyed(self, file: TableFile, quoted: bool) -> dict[str, Any]:
        with self._sheet(file, quoted) as sheet:
            names = sheet.names
        cells, totals = self._cells(file, quoted), self._options.totals
        has_totals = len(cells) > 1 and folded(cells.column(0)[-1].as_py()) in _TOTALS
        cells = cells[:-1] if has_totals and totals else cells
        columns = cells.columns or [pa.chunked_array([], pa.string())] * len(names)
        examined = [*in_order(_examined, columns, THREADS)]
        evidence = [each for each, _ in examined]
        places, doubt = _named_places(sheet, evidence), None
        if has_totals and totals is None and any(each.is_numeric for each in evidence):
            doubt = (
                " ends in a row that looks like totals. Give totals=True to leave it out, or "
                "totals=False if it is a sample."
            )
        if self._options.header is None and len(cells) and _is_data(names, evidence, cells):
            doubt = (
                " may have no header, since its first row looks like the others. If so, give the "
                "columns' names as header=[...]. Otherwise give header=1."
            )
        return {
            "rows": len(cells),
            "content": " ".join(sorted(examined[place][1] for place in places.values())),
            "named content": digest(*(f"{n} {examined[places[n]][1]}" for n in sorted(places))),
            "names": list(places),
            "repeated": repeated([*filter(None, names)]),
            "places": places,
            "columns": {name: dataclasses.asdict(evidence[at]) for name, at in places.items()},
            "delimiter": sheet.delimiter,
            "quoted": quoted,
            "titled at": sheet.titled_at,
            "doubt": doubt,
        }

    def _chunks(self, number: int, name: str) -> list[pa.Array]:
        file, survey = self._files[number], self._surveys[number]
        places, rows = survey["places"], survey["rows"]
        if self._types[name][0] == TEXT:
            return [*self._cells(file, survey["quoted"]).column(places[name])[:rows].chunks]

        def convert() -> Iterator[dict[str, pa.Array]]:
            numeric, first = [each for each in places if self._types[each][0] != TEXT], 0
            for batch in self._cells(file, survey["quoted"])[:rows].to_batches():
                yield {n: self._as_numbers(number, n, batch[places[n]], first) for n in numeric}
                first += len(batch)

        return [*file.table(self._converted, convert).column(name).chunks]

    def _as_numbers(self, number: int, name: str, cells: pa.Array, first: int) -> pa.Array:
        try:
            return as_values(cells, *self._types[name])
        except pa.ArrowInvalid:
            if len(cells) == 1:
                raise UsageError(
                    f"{self._line_of(number, first)}, column {name!r}: {cells[0].as_py()!r} is no "
                    f"{self._types[name][0]}. Fix it, or give another type in dtypes=."
                ) from None
        half = len(cells) // 2
        halves = (cells[:half], first), (cells[half:], first + half)
        return pa.concat_arrays([self._as_numbers(number, name, *each) for each in halves])


def _examined(column: pa.ChunkedArray) -> tuple[Evidence, str]:
    """With a digest of its cells."""
    evidence, content = Evidence(), xxhash.xxh3_64()
    for chunk in filter(len, column.chunks):
        evidence.add(chunk)
        ended = pc.binary_join_element_wise(chunk, "", "\x1f")
        _, offsets, data = ended.buffers()
        content.update(data[: int(np.frombuffer(offsets, np.int32)[len(ended)])])
    return evidence, content.hexdigest()


def _is_as_regular(bare: dict[str, Any], quoted: dict[str, Any]) -> bool:
    """Whether the lines that quotes would join are rows like the others."""
    if bare["names"] != quoted["names"]:
        return False
    pairs = zip(bare["columns"].values(), quoted["columns"].values(), strict=True)
    return all(
        (ours["readings"] or not theirs["readings"])
        and (ours["filled"] == ours["rows"] or theirs["filled"] < theirs["rows"])
        for ours, theirs in pairs
    )


def _named_places(sheet: Sheet, evidence: list[Evidence]) -> dict[str, int]:
    """An empty column needs no name, and pandas leaves its index without one."""
    places = {}
    for place, name in enumerate(sheet.names):
        if name or (place == 0 and "index" not in sheet.names and not evidence[0].is_blank):
            places[name or "index"] = place
        elif not evidence[place].is_blank:
            raise UsageError(
                f"column {place + 1} of {sheet.shown} has no name in its header. Name it, or if "
                "another line is the header, give that line's number as header=."
            )
    return places


def _is_data(names: list[str], evidence: list[Evidence], cells: pa.Table) -> bool:
    """Whether each column of numbers is named by a number or, with none, a name is a cell."""
    named = [name for name in names if name]
    numeric = [at for at, each in enumerate(evidence) if each.filled and "float" in each.readings]
    if named == [*map(str, range(len(named)))]:  # As pandas numbers them.
        return False
    if not numeric:
        if any(
            _FILE.search(name) and _FILE.search(cells[at][0].as_py())
            for at, name in enumerate(names)
        ):
            return True
        found = (pc.index(cells.column(at), name).as_py() for at, name in enumerate(names) if name)
        return len(named) > 1 and any(row >= 0 for row in found)
    titles, firsts = [names[at] for at in numeric], {cells[at][0].as_py() for at in numeric}
    (as_cells := Evidence()).add(pa.array(titles))
    return as_cells.is_numeric and not (_YEARS.issuperset(titles) and not firsts <= _YEARS)
