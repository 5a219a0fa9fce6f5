"""Turning the bytes of a member into its value, for fields that the kernel cannot deliver."""

from typing import Any

import numpy as np

from feedline.contract.pictures import as_rgb, picture_extension
from feedline.contract.protocols import Codec, Encoded
from feedline.shards.format.schema import PICTURE_CODECS, Field


def as_file(data: bytes, extension: str, field: Field) -> Encoded | None:
    """A picture that went into its shard as a file, and so can go into another untouched."""
    is_file = field.shape is None and picture_extension(data) == extension
    return Encoded(extension, data, field.mode) if is_file else None


def decode_member(data: bytes, extension: str, codec: Codec, field: Field) -> Any:
    """With the dtype and axes that it was written with, where its file format forgets them."""
    value = codec.decode(data)
    if field.mode == "RGB" and extension in PICTURE_CODECS and isinstance(value, np.ndarray):
        return as_rgb(value)
    if field.dtype is not None and field.shape is not None:
        value = np.asarray(value, field.dtype)
        if value.ndim == len(field.shape) + 1 and len(value) == 1:
            value = value[0]
    return value[()] if isinstance(value, np.ndarray) and value.ndim == 0 else value
