"""What appended samples must have in common with their set, and the index of the two together."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from feedline.core.errors import ShardError, listing, warn
from feedline.shards.format.index import Index, Version, key_width
from feedline.shards.format.schema import PICTURE_CODECS, Field, merge_schemas

_KINDS = dict.fromkeys(PICTURE_CODECS, "npy") | {"tree": "json"}
_REMEDY = "Make them agree, or write a set of its own and read both with fl.concat()."


def check_append(base: Index, count: int, names: Collection[str], meta: Mapping[str, Any]) -> None:
    if set(names) != base.schema.keys():
        raise _refused(f"its fields are {listing(base.schema)}, and the new {listing(names)}")
    if key_width(int(base.starts[-1]) + count) != (digits := key_width(int(base.starts[-1]))):
        raise ShardError(
            f"cannot append to this set: its keys have {digits} digits, which is too few for "
            f"{count:,} more samples. Write a set of its own and read both with fl.concat()."
        )
    old, new = (each.get("class_to_idx", {}) for each in (base.meta, meta))
    if old and not new:
        raise _refused(
            "it names its classes, and the new samples do not",
            "If their numbers mean the same, say so with with_meta(class_to_idx=...).",
        )
    for name, number in new.items():
        if old.get(name) != number:
            stored = f"is {old[name]}" if name in old else "is unknown"
            raise _refused(
                f"the class {name!r} {stored} in it, and is {number} in the new samples",
                "Give an image_folder or a table the set's class names, in order, as classes=. "
                "For a further class, write a new set.",
            )
    for field, classes in meta.get("class_names", {}).items():
        if base.meta.get("class_names", {}).get(field, classes) != classes:
            raise _refused(f"field {field!r} has other class names in the new samples")


def check_field(name: str, old: Field, new: Field) -> None:
    """What has held for all of a set's values must hold for the new ones."""
    merged = old.merge(new)
    if old.dtype is None:
        agrees = not _kinds(old).isdisjoint(_kinds(new))
    else:
        agrees = (merged.dtype, merged.shape) == (old.dtype, old.shape)
    if not agrees:
        raise _refused(f"its field {name!r} is {_shown(old)}, and the new one {_shown(new)}")


def grown(base: Index, added: Index) -> Index:
    new = {n: v for n, v in added.meta.items() if n != "class_to_idx"}
    if disputed := [name for name, value in new.items() if base.meta.get(name, value) != value]:
        warn(
            f"The appended samples have other {listing(disputed)} in their meta than the set, so "
            "the grown set has none. Say what holds for all with with_meta()."
        )
    before = Version(len(base.shards), base.schema, base.meta, base.plan, base.pipeline)
    return dataclasses.replace(
        added,
        shards=base.shards + added.shards,
        schema=merge_schemas(base.schema, added.schema),
        meta={name: value for name, value in (base.meta | new).items() if name not in disputed},
        plugins=base.plugins | added.plugins,
        derived=base.derived | added.derived,
        earlier=(*base.earlier, before),
    )


def _kinds(field: Field) -> set[str]:
    codecs = (each.split(".")[0] for each in field.codecs)
    return {_KINDS.get(codec, codec) for codec in codecs}


def _shown(field: Field) -> str:
    if field.dtype is None:
        return f"stored as {listing(field.codecs)}"
    return field.dtype if field.shape is None else f"{field.dtype} of shape {field.shape}"


def _refused(cause: str, remedy: str = _REMEDY) -> ShardError:
    return ShardError(f"cannot append to this set: {cause}. {remedy}")
