"""Values that are still the bytes of a file, and decoding them a column at a time."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, Self

import numpy as np

from feedline.contract.codec_adapter import Buffer, CodecChain, Codecs
from feedline.contract.pictures import as_rgb
from feedline.contract.values import in_native_order
from feedline.core.batch import Column, row_by_row, stack
from feedline.core.errors import RowError, UsageError, explain, in_rows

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


def decoded(column: Column, codecs: Codecs) -> Column:
    """The column with no ``Encoded`` values. ``codecs`` reads those that carry no codec."""
    if isinstance(column, np.ndarray) or Encoded not in map(type, column):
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
) -> Column:
    values = codec.decode(members)
    if isinstance(values, np.ndarray) and values.dtype.kind in "biufc" and mode is None:
        is_as_written = shape is None or (values.dtype == dtype and values.ndim == len(shape) + 1)
        if is_as_written:
            return np.require(in_native_order(values), requirements=["C", "W"])
    if isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind in "OSUT":
        values = values.tolist()
    if shape is None and not any(issubclass(kind, np.ndarray) for kind in set(map(type, values))):
        return stack(list(values))
    return stack(row_by_row(lambda value: restored(value, mode, dtype, shape), values))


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
