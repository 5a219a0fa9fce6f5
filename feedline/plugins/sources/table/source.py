"""A table as a source."""

import functools
import importlib.util
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from annotated_types import Ge, Len

from feedline.contract.argument_types import Fields, Incidental, as_dtype, as_optional_names
from feedline.contract.bases import Source
from feedline.contract.facts import NOTES
from feedline.core.batch import Batch, Column, Indices, Keys, Sample
from feedline.core.digest import digest, literal
from feedline.core.errors import UsageError, listing, replaced
from feedline.core.runtime.locks import cached_property
from feedline.plugins.sources.base import BuiltinSource, Wanted, scanned_column, those_wanted
from feedline.plugins.sources.table.options import Choices, TextOptions, is_of, is_table
from feedline.storage.cache.disk_cache import DiskCache

if TYPE_CHECKING:
    from feedline.plugins.sources.table.reading import TableReader


class Table(BuiltinSource):
    """The rows of CSV, TSV, JSONL, Parquet or Arrow files, or of a Dataset or DataFrame.

    Each column is a field. Lists of numbers are arrays, Hugging Face's images are C×H×W pictures,
    and an empty number is None. Files are converted once into the disk cache, and read from there
    in any order. It needs the ``tables`` extra.

    Args:
        path: A file, folder, glob or URL, or a list of them. Text files may be compressed.
        data: In place of ``path``, a Hugging Face Dataset, a pandas DataFrame or an Arrow table.
        split: Which split to read of a folder that has several, such as ``"train"``.
        config: Which configuration to read of a Hugging Face repository that has several.
        columns: The columns to give as fields. By default, all.
        label: The column to give as an int64 ``label``, as ``meta["class_to_idx"]`` records. Whole
            numbers from 0 up stay as they are, and other classes are numbered in sorted order. A
            file such as ``test.csv`` numbers them as the ``train.csv`` beside it does.
        classes: The classes in the order of their numbers, so that several tables agree.
        files: For further fields, the file that each row names, relative to the table, as in
            ``{"image": "train/{id}.jpg"}``.
        masks: The fields whose palette pictures hold class numbers. By default, those with a name
            such as ``mask``, ``seg`` or ``label``.
        as_rgb: Whether to give every picture that is no mask as 8-bit RGB.
        exif: Whether to turn pictures upright by their EXIF tag. By default they are, but one that
            this may part from its mask is refused.
        dtypes: For columns of a CSV file, ``"str"`` or a NumPy dtype in place of the one found.
        delimiter: What parts the cells of a CSV file. By default it is found out.
        header: The number of a CSV file's header line, from 1, or the names if it has none.
        decimal: The decimal mark of a CSV file, if the other mark may stand between thousands.
        encoding: That of a text file that is not UTF-8 and has no byte-order mark.
        totals: Whether a CSV file's last row, if it begins with a word such as ``Total``, is left
            out. By default such a file is refused.
        storage_options: Passed to fsspec for a remote store, such as credentials or an endpoint.
        cache_dir: The disk cache's folder. By default ``FEEDLINE_CACHE_DIR``, else the user's cache
            folder.
        cache_size: How much the disk cache keeps of tables, in bytes or as in ``"20GB"``.
        timeout: How many seconds a remote store may fail or stay silent, retries included.
    """

    #: What stands for no label in a held-out split, unless training has it as a class.
    placeholders: Collection[str] = ("-1", "?", "-", "-100", "unknown", "unlabeled", "unlabelled")

    def __init__(
        self,
        path: Annotated[str | Path | Sequence[str | Path] | None, Incidental] = None,
        data: Annotated[Any, Incidental] = None,
        split: Annotated[str | None, Incidental] = None,
        columns: Annotated[Fields | None, Incidental] = None,
        label: Annotated[str | None, Incidental] = None,
        classes: Annotated[Sequence[str | int] | None, Incidental] = None,
        files: Annotated[Mapping[str, str] | None, Incidental] = None,
        masks: Annotated[Fields | None, Incidental] = None,
        as_rgb: Annotated[bool, Incidental] = False,
        exif: Annotated[bool | None, Incidental] = None,
        dtypes: Annotated[Mapping[str, Any] | None, Incidental] = None,
        delimiter: Annotated[Annotated[str, Len(1, 1)] | None, Incidental] = None,
        header: Annotated[Annotated[int, Ge(1)] | Sequence[str] | None, Incidental] = None,
        decimal: Annotated[Literal[".", ","] | None, Incidental] = None,
        encoding: Annotated[str | None, Incidental] = None,
        storage_options: Annotated[Any, Incidental] = None,
        cache_dir: Annotated[Path | None, Incidental] = None,
        cache_size: Annotated[int | str | None, Incidental] = None,
        timeout: Annotated[float | None, Incidental] = None,
        totals: Annotated[bool | None, Incidental] = None,
        config: Annotated[str | None, Incidental] = None,
    ) -> None:
        if (path is None) == (data is None):
            both = "" if path is None else ", not both"
            raise UsageError(f"source 'table' needs either path= or data={both}")
        if importlib.util.find_spec("pyarrow") is None:
            raise UsageError("source 'table' needs pyarrow. Install the tables extra of Feedline.")
        if classes is not None and label is None:
            raise UsageError("classes= numbers the classes of a column. Name that with label=.")
        from feedline.plugins.sources.table.finding import Found, find_tables
        from feedline.storage.remote.stores import Stores

        fields = as_optional_names(columns), label, classes, files or {}, as_optional_names(masks)
        self.choices = Choices(*fields, as_rgb, exif)
        types = {name: _type_name(dtype) for name, dtype in (dtypes or {}).items()}
        self._options = TextOptions(encoding, delimiter, header, decimal, types, totals)
        self._stores = Stores(storage_options, timeout)
        self._cache = DiskCache("tables", cache_dir, cache_size)
        if path is None and (split is not None or config is not None):
            raise UsageError(
                "split= and config= pick among a folder's files. Give data= the split itself."
            )
        self._found = (
            Found([], []) if path is None else find_tables(path, split, config, self._stores)
        )
        self._follow_training(self._found.trained if label and classes is None else ())
        self.data = data
        self._content: tuple[str, str] | None = None
        reader = self._reader
        self._size, self.blocks = reader.size, reader.rows.counts
        self.meta = reader.meta | {NOTES: {"held_out": self._found.held_out}}
        self.has_placeholders = reader.has_placeholders
        self.preferred_codecs = {n: "png" for n in reader.pictures if reader.pictures[n].is_mask}
        self._content = values, named_files = reader.content()
        self.feedline_changes_unseen = reader.names_unseen_files()
        if files:
            self.feedline_origins = self._names_of_files  # type: ignore[method-assign]
            self.feedline_files = self._main_files  # type: ignore[method-assign]
        meaning = label, classes, files, masks, as_rgb, exif is not False, types, decimal
        self.feedline_evidence = digest(values, named_files, literal(meaning))
        # Users' orders follow from a Dataset's length alone, as from any other object's.
        self.fingerprint = None if is_of(data, "datasets", "Dataset") else values

    @staticmethod
    def feedline_adopts(value: Any) -> Callable[..., Any] | None:
        if not is_of(value, "datasets", "Dataset"):
            return Table if is_table(value) else None
        from feedline.plugins.sources.table.objects import is_formatted

        if type(value) is not sys.modules["datasets"].Dataset:
            return None  # A subclass may have any items, and traits of its own.
        return FormattedDataset if is_formatted(value) else Table

    @cached_property
    def _reader(self) -> "TableReader":
        """Made again in a process that this was sent to."""
        from feedline.plugins.sources.table.finding import open_rows, refuse_text_options
        from feedline.plugins.sources.table.labels import Beside
        from feedline.plugins.sources.table.objects import rows_of
        from feedline.plugins.sources.table.reading import TableReader, Template

        if self.data is not None:
            refuse_text_options(self._options, "this table")
            reader = TableReader(
                rows_of(self.data), self.choices, Beside([], [], None), self.placeholders
            )
        else:
            spelled = [c for pair in self.choices.files.items() for c in Template(*pair).columns]
            opening = self._stores, self._cache, self._options, spelled, self._found.partitions
            others = (open_rows(files, *opening) for files in self._found.others)
            trained = (open_rows(files, *opening) for files in [self.trained] if files)
            rows = open_rows(self._found.files, *opening)
            files = self._found.reference or self.trained
            reference = functools.partial(open_rows, files, *opening) if files else None
            reader = TableReader(
                rows, self.choices, Beside(others, trained, reference), self.placeholders
            )
        if self._content is not None and self._content != reader.content():
            raise replaced(reader.rows)
        return reader

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_reader"}

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> Sample:
        batch = self.read(np.array([index]))
        return {name: column[0] for name, column in batch.items()}

    def read(self, indices: Indices, fields: Wanted = None) -> Batch:
        reader = self._reader
        return {name: reader.read(name, indices) for name in those_wanted(reader.fields, fields)}

    def column(self, name: str) -> Column:
        if name not in self._reader.fields or name in self._reader.pictures:
            raise KeyError(name)
        return scanned_column(self.read, name, len(self))

    def _names_of_files(self, indices: Indices) -> Keys:
        from feedline.kernels.origins import file_names

        return file_names(self._reader.lasting_names(indices))

    def _main_files(self, indices: Indices) -> list[str | None]:
        return self._reader.local_files(indices)

    def feedline_inputs(self, portable: bool) -> Iterator[Any]:
        for field in self.choices.files:
            yield from map(
                Path, filter(None, self._reader.local_files(np.arange(len(self)), field))
            )
        if portable:  # As evidence, these would turn away stored states that lack them.
            yield from self._reader.rows.beside_content()
        else:
            yield literal((vars(self.choices), vars(self._options))), self._reader.rows.stamp()

    def name_sample(self, index: int) -> str:
        return self._reader.name_sample(index)


class FormattedDataset(Source):
    """A Dataset with a format or a transform, which only it can apply."""

    def __init__(self, data: Any = None, **arguments: Any) -> None:
        from feedline.plugins.sources.table.objects import DatasetRows

        if arguments:
            raise UsageError(
                f"a Dataset with a format or a transform takes no {listing(arguments)}. Give "
                "dataset.with_format(None): the loader makes tensors anyway."
            )
        self.data = data
        self.feedline_evidence = DatasetRows(data).content() if len(data) else None

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> Any:
        return self.data[index]


def _type_name(dtype: Any) -> str:
    return "str" if dtype in (str, "str", "string", "text") else as_dtype(dtype).name
