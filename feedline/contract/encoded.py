"""Decoding the pictures that were read as files, for code that needs their pixels."""

from typing import Any

from feedline.contract.pictures import as_rgb
from feedline.contract.protocols import Encoded
from feedline.core.batch import ORIGIN, Batch, row_by_row, stack
from feedline.plugins.codecs.images import decode_image


def decoded(batch: Batch) -> Batch:
    """A batch that was read for storage, as stages expect to see it."""
    return {
        name: stack(row_by_row(_pixels, column)) if isinstance(column, list) else column
        for name, column in batch.items()
        if name != ORIGIN
    }


def _pixels(value: Any) -> Any:
    if not isinstance(value, Encoded):
        return value
    image = decode_image(value.data)
    return as_rgb(image) if value.mode == "RGB" else image
