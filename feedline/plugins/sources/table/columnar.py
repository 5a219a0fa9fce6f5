"""Parquet and Arrow files, of which each column is read by itself."""

import contextlib
import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from feedline.core.errors import UsageError, explain
from feedline.plugins.sources.table.stored import (
    StoredRows,
    TableFile,
    repeated,
    schema_from_text,
    schema_to_text,
    unified_type,
)
from feedline.storage.compressed import decompressed

_BATCH_BYTES, _MOST_ROWS = 4 * 2**20, 2**16


class ColumnarRows(StoredRows):
    def __init__(self, files: Sequence[TableFile]) -> None:
        super().__init__(files, "columnar survey")
        self._schemas = [schema_from_text(each["schema"]) for each in self._surveys]
        self.features = features_of(self._schemas[0])
        self.names = [name for name in self.names if not name.startswith("__index_level_")]

    def _survey(self, file: TableFile) -> dict[str, Any]:
        with _opened(file) as (raw, reader):
            if isinstance(reader, pq.ParquetFile):
                schema, rows = reader.schema_arrow, reader.metadata.num_rows
            else:
                schema, rows = reader.schema, sum(map(len, _batches_of(reader)))
            raw.seek(0)
            content = hashlib.file_digest(raw, xxhash.xxh3_64).hexdigest()  # type: ignore[call-overload]
        names = {"names": schema.names, "repeated": repeated(schema.names)}
        return {"rows": rows, "content": content, **names, "schema": schema_to_text(schema)}

    def check_use(self, names: Sequence[str]) -> None:
        super().check_use(names)
        described = [*map(features_of, self._schemas)]
        for name in names:
            self._common_type(name)
            for file, features in zip(self._files, described, strict=True):
                classes = [class_names(of.get(name)) for of in (self.features, features)]
                if classes[0] != classes[1]:
                    raise UsageError(
                        f"column {name!r} has other class names in {file} than in "
                        f"{self._files[0]}. Read them as separate sources."
                    )

    def _common_type(self, name: str) -> pa.DataType:
        fields = {
            schema.field(name).type: file
            for file, schema, count in zip(self._files, self._schemas, self.counts, strict=True)
            if count
        }
        try:
            return unified_type(fields)
        except pa.ArrowException:
            found = " but ".join(f"{kind} in {file}" for kind, file in fields.items())
            raise UsageError(
                f"column {name!r} is {found}. Make them alike, or leave it out with columns=."
            ) from None

    def _chunks(self, number: int, name: str) -> list[pa.Array]:
        file, kind = self._files[number], self._common_type(name)

        def convert() -> Iterator[dict[str, pa.Array]]:
            with _opened(file) as (_, reader):
                for batch in _batches_of(reader, name):
                    column = batch.column(name)
                    column.validate(full=True)  # Its offsets are then trusted.
                    try:
                        column = column if column.type == kind else column.cast(kind)
                    except pa.ArrowInvalid as error:
                        raise UsageError(
                            f"column {name!r} of {file} does not fit the {kind} that it shares "
                            f"with the other files ({error}). Give it one type in all of them, or "
                            "leave it out with columns=."
                        ) from None
                    yield {name: column}

        return [*file.table(f"column {name!r} {kind}", convert).column(name).chunks]


def features_of(schema: pa.Schema) -> dict[str, Any]:
    with contextlib.suppress(ValueError, KeyError, TypeError):
        return dict(json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"])
    return {}


def class_names(feature: Any) -> list[str] | None:
    is_class = isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    return feature.get("names") if is_class else None


@contextlib.contextmanager
def _opened(file: TableFile) -> Iterator[tuple[BinaryIO, Any]]:
    with file.opened() as raw:
        try:
            start, content = decompressed(raw).read(6), decompressed(raw)
            if start.startswith(b"PAR1"):
                options = {"buffer_size": _BATCH_BYTES, "page_checksum_verification": True}
                yield raw, pq.ParquetFile(content, pre_buffer=False, **options)
            else:
                yield raw, (pa.ipc.open_file if start == b"ARROW1" else pa.ipc.open_stream)(content)
        except pa.ArrowNotImplementedError as error:
            raise UsageError(f"this pyarrow cannot read {file} ({error}). Upgrade it.") from error
        except (pa.ArrowException, OSError, EOFError) as error:
            if getattr(error, "errno", None):
                raise
            raise UsageError(
                f"{file} is damaged, or is not what its name says ({explain(error)}). Restore it."
            ) from error


def _batches_of(reader: Any, name: str | None = None) -> Iterator[pa.RecordBatch]:
    if isinstance(reader, pa.ipc.RecordBatchFileReader):
        return map(reader.get_batch, range(reader.num_record_batches))
    if not isinstance(reader, pq.ParquetFile):
        return iter(reader)
    groups = [reader.metadata.row_group(number) for number in range(reader.num_row_groups)]
    row_bytes = max(group.total_byte_size // max(group.num_rows, 1) for group in groups)
    rows = min(max(_BATCH_BYTES // max(row_bytes, 1), 1), _MOST_ROWS)
    return reader.iter_batches(rows, columns=[name], use_threads=False)
