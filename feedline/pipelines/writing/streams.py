"""Writing a stream to shards, one after another."""

import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from feedline.core.batch import KEY, ORIGIN, Batch, Indices
from feedline.core.errors import UsageError
from feedline.core.progress import progress
from feedline.kernels.random import row_keys
from feedline.pipelines.nodes.lineage import Lineage
from feedline.pipelines.streams.iteration import Row
from feedline.pipelines.streams.operators import on_batch
from feedline.pipelines.streams.run import StreamChain
from feedline.pipelines.writing.claiming import claim, codec_packages
from feedline.pipelines.writing.codec_choice import CodecChoice
from feedline.pipelines.writing.first_rules import by_either_rules
from feedline.shards.writing.planning import FIRST_LOOK, Samples
from feedline.shards.writing.set_writer import SetWriter, explaining_failures
from feedline.storage.folder import Folder


def write_stream(
    chain: StreamChain,
    lineage: Lineage,
    meta: dict[str, Any],
    folder: Folder,
    samples_per_shard: int | None,
    codecs: Mapping[str, str],
    overwrite: bool,
) -> None:
    write = functools.partial(_write, chain, lineage, meta, folder, samples_per_shard, overwrite)
    by_either_rules(write, CodecChoice(codecs, {}), folder)


def _write(
    chain: StreamChain,
    lineage: Lineage,
    meta: dict[str, Any],
    folder: Folder,
    samples_per_shard: int | None,
    overwrite: bool,
    choice: CodecChoice,
) -> None:
    """A stream cannot skip, so continuing makes finished shards again and compares them."""

    def stored(batch: Batch, positions: Indices) -> Batch:
        fields = {name: column for name, column in batch.items() if name != KEY}
        return fields | {ORIGIN: row_keys(chain.source.key, positions)}

    def batch_of(rows: list[Row]) -> Batch:
        return dict(on_batch("write", rows, stored))

    rows = itertools.chain.from_iterable(chain.chunks(FIRST_LOOK))
    if not (first := list(itertools.islice(rows, FIRST_LOOK))):
        raise UsageError(f"stream {chain.source.name!r} is empty: it has no samples.")
    samples = Samples(
        count=0,
        read=lambda _: batch_of(first),
        name_sample="sample {}".format,
        description=lineage.shown_text,
        names=lineage.names,
        meta=meta,
        row_wise=True,
        plugins=codec_packages(),
        derived={},
    )
    with explaining_failures(folder):
        plan = claim(folder, samples, choice, samples_per_shard, overwrite)
    writer = SetWriter(samples, plan, folder)
    rows = itertools.chain(first, rows)
    shards = []

    def chunks(own: Iterator[Row], start: int) -> Iterator[tuple[Indices, Batch]]:
        while chunk := list(itertools.islice(own, plan.chunk)):
            yield np.arange(start, start := start + len(chunk)), batch_of(chunk)
            advance(len(chunk))

    with explaining_failures(folder), progress("Writing shards", 0) as advance:
        for number, row in enumerate(rows):
            own = itertools.chain([row], itertools.islice(rows, plan.per_shard - 1))
            first_key = number * plan.per_shard
            shards.append(writer.write_shard(number, chunks(own, first_key), compare=True))
        writer.refuse_leftovers(len(shards))
        writer.publish_shards(shards)
