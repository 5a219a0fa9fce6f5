"""CSV and TSV files: read once to find the type of each column, and once to convert them."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import pyarrow as pa
import xxhash

from feedline.core.errors import UsageError, unknown
from feedline.plugins.sources.table.cell_types import TEXT, Evidence, converted
from feedline.plugins.sources.table.csv_layout import QuotingError, Sheet, read_sheet
from feedline.plugins.sources.table.files import TableFile
from feedline.plugins.sources.table.options import TextOptions, folded, spelling_of
from feedline.plugins.sources.table.stored import StoredRows
from feedline.storage.text_files import open_text

_TOTALS = ("total", "totals", "total:", "sum", "grand total")


class DelimitedRows(StoredRows):
    def __init__(
        self, files: Sequence[TableFile], options: TextOptions, spelled: Collection[str]
    ) -> None:
        """The cells of the ``spelled`` columns are parts of paths, so that 1.10 is not 1.1."""
        self._options = options
        self._layout = f"{options.encoding} {options.delimiter!r} {options.header}"
        super().__init__(files)
        self._types: dict[str, tuple[str, str | None]] = {}
        self._doubts: dict[str, str | None] = {}
        given = {self._known(name): dtype for name, dtype in options.dtypes.items()}
        in_paths = {spelling_of(name, self.names) for name in spelled}
        has_semicolons = any(survey["delimiter"] == ";" for survey in self._surveys)
        for name in self.names:
            each = [Evidence(**s["columns"][name]) for s in self._surveys if name in s["names"]]
            evidence = functools.reduce(Evidence.merged, each)
            dtype, decimal = evidence.decided(options.decimal, has_semicolons)
            if name in given:
                dtype, decimal = given[name], options.decimal or decimal
            elif name in in_paths and (dtype != "int64" or decimal):
                dtype = TEXT
            elif dtype == TEXT:
                self._doubts[name] = evidence.doubt(name, str(self))
            self._types[name] = dtype, decimal

    def _known(self, name: str) -> str:
        if (found := spelling_of(name, self.names)) is None:
            raise unknown("column", name, self.names, "dtypes=")
        return found

    def check_use(self, names: Sequence[str]) -> None:
        super().check_use(names)
        of_files = [doubt for survey in self._surveys for doubt in survey["doubts"]]
        for doubt in filter(None, [*of_files, *map(self._doubts.get, names)]):
            warnings.warn(doubt, stacklevel=2)

    @contextlib.contextmanager
    def _sheet(self, file: TableFile, quoted: bool) -> Iterator[Sheet]:
        encodings = self._options.encodings
        with file.opened() as raw, open_text(raw, str(file), encodings, newline="") as text:
            yield read_sheet(text, str(file), self._options, quoted)

    def _survey(self, file: TableFile) -> dict[str, Any]:
        def survey() -> dict[str, Any]:
            try:
                with self._sheet(file, quoted=True) as sheet:
                    return _surveyed(sheet, self._options) | {"quoted": True}
            except QuotingError:
                # Many TSV files quote nothing, and so may begin a cell with a quotation.
                with self._sheet(file, quoted=False) as sheet, contextlib.suppress(UsageError):
                    if sheet.delimiter == "\t":
                        return _surveyed(sheet, self._options) | {"quoted": False}
                raise

        return file.facts(f"delimited survey {self._layout}", survey)

    def _chunks(self, number: int, name: str) -> list[pa.Array]:
        file, survey = self._files[number], self._surveys[number]

        def convert() -> Iterator[pa.RecordBatch]:
            with self._sheet(file, survey["quoted"]) as sheet:
                for lines, columns in sheet.chunks():
                    yield pa.record_batch(
                        {
                            each: self._converted(file, each, columns[place], lines)
                            for each, place in zip(survey["names"], survey["places"], strict=True)
                        }
                    )

        batches = file.batches(f"delimited {self._layout} {self._types}", convert)
        return [batch.column(name) for batch in batches]

    def _converted(
        self, file: TableFile, name: str, cells: Sequence[str], lines: Sequence[int]
    ) -> pa.Array:
        try:
            return converted(pa.array(cells, pa.string()), *self._types[name])
        except pa.ArrowInvalid:
            if len(cells) == 1:
                raise UsageError(
                    f"{file}, line {lines[0]}, column {name!r}: {cells[0]!r} is no "
                    f"{self._types[name][0]}. Mend it, or give another type in dtypes=."
                ) from None
        half = len(cells) // 2
        halves = (slice(half), slice(half, None))
        return pa.concat_arrays([self._converted(file, name, cells[h], lines[h]) for h in halves])


def _surveyed(sheet: Sheet, options: TextOptions) -> dict[str, Any]:
    evidence = [Evidence() for _ in sheet.names]
    hashes = [xxhash.xxh3_64() for _ in sheet.names]
    count, last_line, last_cell = 0, 0, ""
    for lines, columns in sheet.chunks():
        count, last_line, last_cell = count + len(lines), lines[-1], columns[0][-1]
        for cells, known, content in zip(columns, evidence, hashes, strict=True):
            known.add(pa.array(cells, pa.string()), sheet.shown, lines)
            content.update("\x1f".join([*cells, ""]).encode())
    places = _named_places(sheet, evidence)
    doubts = list(sheet.doubts)
    if folded(last_cell) in _TOTALS:
        doubts.append(
            f"{sheet.shown}, line {last_line}, is read as a sample, but looks like totals."
        )
    if options.header is None and _looks_like_data(sheet.names, evidence):
        doubts.append(
            f"The first row of {sheet.shown} is taken for its header, but holds numbers. If it has "
            "no header, give the columns' names as header=[...]. Otherwise give header=1."
        )
    return {
        "rows": count,
        "content": " ".join(sorted(hashes[place].hexdigest() for place in places.values())),
        "names": list(places),
        "places": list(places.values()),
        "columns": {name: dataclasses.asdict(evidence[place]) for name, place in places.items()},
        "delimiter": sheet.delimiter,
        "doubts": doubts,
    }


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


def _looks_like_data(names: list[str], evidence: list[Evidence]) -> bool:
    """Whether each column of numbers has a number for its name, other than pandas' 0, 1, 2."""
    numeric = [
        n for n, e in zip(names, evidence, strict=True) if e.filled and "float" in e.readings
    ]
    as_cells = Evidence()
    if not numeric or [n for n in names if n] == [str(n) for n in range(sum(map(bool, names)))]:
        return False
    as_cells.add(pa.array(numeric), "", range(len(numeric)))
    return bool(as_cells.filled) and "float" in as_cells.readings
