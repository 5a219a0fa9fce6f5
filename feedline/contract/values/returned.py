"""What plugin code returned, as samples and batches of our own."""

from collections.abc import Mapping
from typing import Any

from feedline.contract.encoded import Encoded
from feedline.contract.values.copies import own_column, own_sample
from feedline.contract.values.masks import (
    has_palette,
    is_named_as_mask,
    is_named_as_picture,
    palette_in_doubt,
    with_class_numbers,
)
from feedline.contract.values.pictures import from_pil, is_pil
from feedline.core.batch import Batch, Sample, stack
from feedline.core.errors import PluginError, UsageError, listing
from feedline.core.nested import leaf_types

FIELDS_REMEDY = "fields= names the parts of tuples; to keep only some fields, use apply('select')."


def as_sample(item: Any, fields: tuple[str, ...] | None) -> Sample:
    """What a source gave, as a sample of our own."""
    sample = own_sample(named(item, fields))
    if not any(is_pil(value) or isinstance(value, Encoded) for value in sample.values()):
        return sample
    sample = with_class_numbers("", sample)
    pictures = [name for name, value in sample.items() if is_pil(value)]
    for name in pictures:
        if has_palette(sample[name]) and len(pictures) > 1 and not is_named_as_picture(name):
            raise palette_in_doubt(name, "give np.asarray() of them. If not, convert('RGB') them")
    return sample | {name: from_pil(sample[name]) for name in pictures}


def named(sample: Any, fields: tuple[str, ...] | None) -> Any:
    """With the names of its parts, and not yet copied."""
    if isinstance(sample, Mapping) and fields and set(fields) != sample.keys():
        raise UsageError(f"its samples are dicts already. {FIELDS_REMEDY}")
    if isinstance(sample, Mapping) or sample is None:
        return sample
    fields = fields or getattr(sample, "_fields", None)
    is_parts = isinstance(sample, tuple) or (isinstance(sample, list) and len(fields or ()) != 1)
    parts = sample if is_parts else (sample,)
    if fields is None:
        example = ["image", "label"] if len(parts) == 2 else [*"xyz", "..."][: len(parts)]
        raise UsageError(
            f"its samples are of type {type(sample).__name__}, not dicts. "
            f"Name their parts, as in fields={example}."
        )
    if len(fields) != len(parts):
        raise UsageError(f"fields= names {listing(fields)}, but a sample has {len(parts)} parts")
    return dict(zip(fields, parts, strict=True))


def checked_batch(
    batch: Any, rows: int, given: Batch, is_copy: bool, may_be_empty: bool = False
) -> Batch:
    """What plugin code returned, as a batch of our own. Columns that it was ``given`` are."""
    if not isinstance(batch, Mapping) or not (batch or may_be_empty):
        raise PluginError(f"it must return a dict of columns, not {batch!r:.40}")
    unclaimed = {id(column) for column in given.values()}
    checked = {}
    for name, column in batch.items():
        # A list may have been filled in place, with anything.
        if id(column) in unclaimed and not isinstance(column, list):
            unclaimed.remove(id(column))
        elif not is_copy:
            try:
                column = own_column(column)
            except UsageError as error:
                raise PluginError(f"field {name!r}: {error}") from None
        if len(column) != rows:
            raise PluginError(
                f"field {name!r} has {len(column)} rows for {rows} samples. Keep the row count; "
                "to leave samples out, use where() or redraw()."
            )
        checked[name] = _masks_as_numbers(name, column)
    return checked


def _masks_as_numbers(name: str, column: Any) -> Any:
    if not (isinstance(column, list) and isinstance(name, str) and is_named_as_mask(name)):
        return column
    if not any(kind is Encoded or hasattr(kind, "getpalette") for kind in leaf_types(column)):
        return column
    return stack([with_class_numbers(name, value) for value in column])
