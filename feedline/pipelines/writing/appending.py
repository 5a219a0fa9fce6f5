"""Adding a pipeline's samples to a finished set, unless an earlier write has added them."""

import dataclasses
from collections.abc import Callable
from typing import Any

from feedline.contract.facts import Facts
from feedline.contract.values.pictures import codec_for_new_values
from feedline.core.errors import ShardError, listing, warn
from feedline.pipelines.writing.encoding import CodecChoice
from feedline.shards.format.index import Index, tar_name
from feedline.shards.writing.destination import BusyError, OtherSetError
from feedline.shards.writing.growing import refused_append
from feedline.storage.folder import Folder

#: Writes after that set, or as the first write. Gives the set's version, if it is whole then.
_WriteAfter = Callable[[CodecChoice, Index | None], int | None]


def append_to(
    index: Index, write: _WriteAfter, choice: CodecChoice, count: int, folder: Folder
) -> int | None:
    """Each earlier write of as many samples is tried first, as if to continue it."""
    like_set = _with_codecs_of(index.at(1), choice)
    stops = [int(index.starts[each.shard_count]) for each in index.earlier] + [index.starts[-1]]
    try:
        for version, (start, stop) in enumerate(zip([0, *stops], stops, strict=False), 1):
            if stop - start != count:
                continue
            try:
                return (
                    write(like_set, index.at(version - 1)) if version > 1 else write(choice, None)
                )
            except BusyError:
                raise
            except OtherSetError:
                continue
        return write(like_set, index)
    except OtherSetError as error:
        raise ShardError(
            f"another append to {folder} is under way, or was left unfinished. Let it end, or run "
            "its call again, and then repeat this one. To give it up instead, delete the files "
            f"named .writing-*, and the shards and .idx files from {tar_name(len(index.shards))} "
            "on, as long as index.json does not list them."
        ) from error


def _with_codecs_of(first: Index, choice: CodecChoice) -> CodecChoice:
    """Always those of the first write, so that a repeated append comes to the same plan."""
    preferred = dict(choice.preferred)
    for name, field in first.schema.items():
        codec = codec_for_new_values(field)
        if codec and not (name in preferred and choice.codecs(preferred[name]).extension == codec):
            preferred[name] = codec
    return dataclasses.replace(choice, preferred=preferred)


def check_classes(base: Index, facts: Facts) -> None:
    stored = Facts().given(base.meta).records
    old, new = (each.main("class_to_idx") or {} for each in (stored, facts.records))
    if old and not new:
        raise refused_append(
            "it names its classes, and the new samples do not",
            "If their numbers mean the same, say so with with_meta(class_to_idx=...).",
        )
    for name, number in new.items():
        if old.get(name) != number:
            there = f"is {old[name]}" if name in old else "is unknown"
            raise refused_append(
                f"the class {name!r} {there} in it, and is {number} in the new samples",
                "Give an image_folder or a table the set's class names, in order, as classes=. "
                "For a further class, write a new set.",
            )
    for field, record in facts.records.items():
        if record.class_names and stored[field].class_names not in (None, record.class_names):
            raise refused_append(f"field {field!r} has other class names in the new samples")


def meta_to_store(facts: Facts, before: dict[str, Any] | None) -> dict[str, Any]:
    """For a set that ends with some samples. ``before`` is its ``meta`` without them."""
    if before is None:
        return facts.stored()
    # The new samples may have only some of the set's classes.
    parts = Facts().given(before), facts.forgetting("class_to_idx")
    whole = Facts.of_parts(parts)
    if disputed := parts[1].lost_in(whole):
        warn(
            f"The appended samples have other {listing(disputed)} in their meta than the set, so "
            "the grown set has none. Say what holds for all with with_meta()."
        )
    return whole.stored()
