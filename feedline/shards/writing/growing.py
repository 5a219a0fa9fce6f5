"""What appended samples must have in common with their set, and the index of the two together."""

import dataclasses
from collections.abc import Collection
from typing import Any

from feedline.core.errors import ShardError, listing
from feedline.shards.format.index import Index, Version, key_width
from feedline.shards.format.schema import Modes, StoredField, merge_schemas

_REMEDY = "Make them agree, or write a set of its own and read both with fl.concat()."


def check_append(base: Index, count: int, names: Collection[str]) -> None:
    if set(names) != base.schema.keys():
        raise refused_append(f"its fields are {listing(base.schema)}, and the new {listing(names)}")
    if key_width(int(base.starts[-1]) + count) != (digits := key_width(int(base.starts[-1]))):
        raise ShardError(
            f"cannot append to this set: its keys have {digits} digits, which is too few for "
            f"{count:,} more samples. Write a set of its own and read both with fl.concat()."
        )


def check_field(name: str, base: Index, new: StoredField, modes: Modes) -> None:
    """What has held for all of a set's values must hold for the new ones."""
    merged = (old := base.schema[name]).merge(new)
    if name in base.derived and merged.dtype:  # It has an entry a class, and those may grow.
        return
    if old.dtype is None:
        agrees = not _kinds(old, modes).isdisjoint(_kinds(new, modes))
    else:
        agrees = (merged.dtype, merged.shape) == (old.dtype, old.shape)
    if not agrees:
        raise refused_append(f"its field {name!r} is {_shown(old)}, and the new one {_shown(new)}")


def grown(base: Index, added: Index, meta: dict[str, Any], modes: Modes) -> Index:
    before = Version(len(base.shards), base.schema, base.meta, base.plan, base.pipeline)
    return dataclasses.replace(
        added,
        shards=base.shards + added.shards,
        schema=merge_schemas(base.schema, added.schema, modes),
        meta=meta,
        plugins=base.plugins | added.plugins,
        derived=base.derived | added.derived,
        source=base.source,
        earlier=(*base.earlier, before),
    )


def _kinds(field: StoredField, modes: Modes) -> set[str]:
    """Codecs that heed a mode give arrays, and ``tree`` holds all that JSON does."""
    alike = dict.fromkeys(modes.codecs, "npy") | {"tree": "json"}
    return {alike.get(codec, codec) for codec in (each.split(".")[0] for each in field.codecs)}


def _shown(field: StoredField) -> str:
    if field.dtype is None:
        return f"stored as {listing(field.codecs)}"
    return field.dtype if field.shape is None else f"{field.dtype} of shape {field.shape}"


def refused_append(cause: str, remedy: str = _REMEDY) -> ShardError:
    return ShardError(f"cannot append to this set: {cause}. {remedy}".rstrip())
