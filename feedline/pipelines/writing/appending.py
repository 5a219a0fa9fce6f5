"""Adding a pipeline's samples to a finished set, unless an earlier write has added them."""

import dataclasses
from collections.abc import Callable

from feedline.core.errors import ShardError
from feedline.pipelines.writing.codec_choice import CodecChoice
from feedline.pipelines.writing.first_rules import by_either_rules
from feedline.shards.format.index import Index, tar_name
from feedline.shards.writing.destination import BusyError, OtherSetError
from feedline.storage.folder import Folder

#: Writes after that set, or as the first write. Gives the set's version, if it is whole then.
Write = Callable[[CodecChoice, Index | None], int | None]


def append_to(
    index: Index, write: Write, choice: CodecChoice, count: int, folder: Folder
) -> int | None:
    """Each earlier write of as many samples is tried first, as if to continue it."""
    like_set = _with_codecs_of(index.at(1), choice)
    stops = [int(index.starts[each.shard_count]) for each in index.earlier] + [index.starts[-1]]
    try:
        for version, (start, stop) in enumerate(zip([0, *stops], stops, strict=False), 1):
            if stop - start != count:
                continue
            try:
                if version == 1:
                    return by_either_rules(lambda each: write(each, None), choice, folder)
                return write(like_set, index.at(version - 1))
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
        codec = field.codec_for_new_values
        if codec and not (name in preferred and choice.codecs(preferred[name]).extension == codec):
            preferred[name] = codec
    return dataclasses.replace(choice, preferred=preferred)
