"""Values that are still the bytes of a file, and decoding them a column at a time."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, Self

import numpy as np

from feedline.contract.codec_adapter import CodecChain, Codecs
from feedline.contract.values.copies import in_native_order
from feedline.contract.values.pictures import as_rgb
from feedline.core.batch import Array, Column, row_by_row, stack
from feedline.core.compact import CompactColumn, Ragged
from feedline.core.errors import RowError, UsageError, explain, in_rows
from feedline.storage.members import Buffer, Members

Shape = tuple[int | None, ...]


@dataclass(frozen=True, slots=True)
class Encoded:
    """A value that is still a file. A source or a stage may give one as a field's value.

    It is decoded only if something needs the value, and otherwise goes into shards as it is.

    Args:
        extension: That of the codec that reads it, such as ``"jpg"`` or ``"npy.gz"``. A file's
            own suffix, such as ``".JPEG"``, will do. With None, ``codec`` reads it, and it is
            never stored as it is.
        data: The file's bytes.
        mode: ``"RGB"`` to deliver a picture in three 8-bit channels, whatever it holds.
        dtype: With ``shape``, what the decoded value is to have where the format forgets it.
        shape: Its sides, with None for one that is not known.
        codec: Set by Feedline on the values that it reads from shards.
        is_checked: Whether it is known to decode. If not, ``write`` tries that first.

    Example:
        >>> fl.source([{"note": fl.Encoded("json", b'{"a": 1}')}])[0]
        {'note': {'a': 1}}
    """

    extension: str | None
    data: bytes
    mode: Literal["RGB"] | None = None
    _: KW_ONLY
    dtype: str | None = None
    shape: Shape | None = None
    codec: CodecChain | None = None
    is_checked: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.data, bytes) or not (self.codec or isinstance(self.extension, str)):
            raise UsageError("Encoded() takes an extension and bytes, as in Encoded('jpg', data)")
        if self.mode not in (None, "RGB"):
            raise UsageError(f"the mode of Encoded() is 'RGB' or None, not {self.mode!r}")
        if self.extension and self.codec is None:
            suffix = self.extension.lower().lstrip(".")
            object.__setattr__(self, "extension", "jpg" if suffix == "jpeg" else suffix)

    def __repr__(self) -> str:
        return f"<Encoded {self.extension} of {len(self.data):,} bytes>"

    def __sizeof__(self) -> int:
        return object.__sizeof__(self) + len(self.data)

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def decode(self) -> Any:
        """Decode the file now. The result is not kept, so each call decodes it again.

        Returns:
            The value that a sample would hold, with ``mode``, ``dtype`` and ``shape`` applied.

        Raises:
            UsageError: If no codec is registered for the extension, or the file is broken.

        Example:
            >>> fl.Encoded("json", b"[1, 2]").decode()
            [1, 2]
        """
        codec = self.codec or Codecs()(self.extension or "")
        try:
            return decode_members(codec, [self.data], self.mode, self.dtype, self.shape)[0]
        except RowError as failure:
            cause = failure.__cause__ or failure
            raise UsageError(f"{self!r} cannot be decoded: {explain(cause)}") from cause


@dataclass(frozen=True, eq=False)
class EncodedColumn(CompactColumn):
    """Members of shards that have one codec and layout. It reads as ``Encoded`` values."""

    members: Members
    codec: CodecChain
    mode: Literal["RGB"] | None
    dtype: str | None
    shape: Shape | None
    #: Gives the extension under which a member may be stored as it is, and its ``is_checked``.
    describe: Callable[[bytes], tuple[str | None, bool]]

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return self.members.addresses.nbytes  # The members themselves are only mapped.

    def __len__(self) -> int:
        return len(self.members)

    def __getitem__(self, rows: Any) -> Any:
        if isinstance(rows, slice):
            return dataclasses.replace(self, members=self.members[rows])
        data = bytes(self.members[rows])
        facts: dict[str, Any] = {"dtype": self.dtype, "shape": self.shape, "codec": self.codec}
        extension, is_checked = self.describe(data)
        return Encoded(extension, data, self.mode, **facts, is_checked=is_checked)

    def expanded(self) -> list[Encoded]:
        return list(self)

    def decoded(self) -> Any:
        return decode_members(self.codec, self.members, self.mode, self.dtype, self.shape)


def decoded(column: Any, codecs: Codecs) -> Column:
    """An ordinary column with no ``Encoded`` values. ``codecs`` reads those that carry no codec."""
    return expanded(decoded_compactly(column, codecs))


def expanded(column: Any) -> Column:
    return column.expanded() if isinstance(column, CompactColumn) else column


def decoded_compactly(column: Any, codecs: Codecs) -> Any:
    """As ``decoded``, but the result may be a ``Ragged``."""
    if isinstance(column, EncodedColumn):
        return column.decoded()
    if not isinstance(column, list) or Encoded not in map(type, column):
        return column
    alike: dict[tuple[Any, ...], list[int]] = {}
    for row, value in enumerate(column):
        if isinstance(value, Encoded):
            codec = value.codec or codecs(value.extension or "")
            alike.setdefault((codec, value.mode, value.dtype, value.shape), []).append(row)
    values = list(column)
    for (codec, *layout), rows in alike.items():
        with in_rows(rows):
            part = decode_members(codec, [column[row].data for row in rows], *layout)
        if len(rows) == len(column):
            return part
        for row, value in zip(rows, part, strict=True):
            values[row] = value
    return stack(values)


def decode_members(
    codec: CodecChain,
    members: Sequence[Buffer],
    mode: str | None = None,
    dtype: str | None = None,
    shape: Shape | None = None,
) -> Any:
    """A column, or a ``Ragged``."""
    values = codec.decode(members)
    if isinstance(values, np.ndarray) and values.dtype.kind in "biufc":
        # A picture's one channel may have been stored without an axis.
        has_spare_axis = shape is not None and values.ndim == len(shape) + 2
        if has_spare_axis and not mode and values.shape[1] == 1:
            values = values[:, 0]
        if _needs_no_restoring(values.dtype, np.array([values.shape[1:]]), mode, dtype, shape):
            return np.require(in_native_order(values), requirements=["C", "W"])
    is_ragged = isinstance(values, Ragged)
    if is_ragged and _needs_no_restoring(values.values.dtype, values.shapes, mode, dtype, shape):
        return values
    if isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind in "OSUT":
        values = values.tolist()
    if shape is None and not any(issubclass(kind, np.ndarray) for kind in set(map(type, values))):
        return stack(list(values))
    return stack(row_by_row(lambda value: restored(value, mode, dtype, shape), values))


def _needs_no_restoring(
    found: np.dtype[Any], shapes: Array, mode: str | None, dtype: str | None, shape: Shape | None
) -> bool:
    if mode == "RGB":
        return found == np.uint8 and shapes.shape[1] == 3 and bool((shapes[:, 0] == 3).all())
    return shape is None or (found == dtype and shapes.shape[1] == len(shape))


def restored(value: Any, mode: str | None, dtype: str | None, shape: Shape | None) -> Any:
    """With the dtype and axes that it was written with, where its file format forgets them."""
    if mode == "RGB" and isinstance(value, np.ndarray):
        return as_rgb(value)
    if dtype is not None and shape is not None:
        value = np.asarray(value, dtype)
        if value.ndim == len(shape) + 1 and len(value) == 1:
            value = value[0]
    if not isinstance(value, np.ndarray):
        return value
    return value[()] if value.ndim == 0 else in_native_order(value)
