"""Writing a stream to shards, one after another."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping

import numpy as np

from feedline.contract.values.pictures import PICTURE_MODES
from feedline.core.batch import KEY, ORIGIN, Batch, Indices
from feedline.core.errors import UsageError
from feedline.core.terminal import progress
from feedline.kernels.random import row_keys
from feedline.pipelines.plan.calls import Built
from feedline.pipelines.streams.operators import on_batch
from feedline.pipelines.streams.run import Bookmark, Run, StreamChain
from feedline.pipelines.streams.source import Row
from feedline.pipelines.writing.claiming import (
    Settings,
    claimed,
    codec_packages,
    written_unless_there,
)
from feedline.pipelines.writing.codec_choice import CodecChoice
from feedline.shards.writing.planning import FIRST_LOOK, Samples, rows_at_once
from feedline.shards.writing.set_writer import SetWriter
from feedline.storage.folder import Folder


def write_stream(
    built: Built[StreamChain], folder: Folder, codecs: Mapping[str, str], settings: Settings
) -> None:
    write = functools.partial(_write, built, folder, CodecChoice(codecs, {}), settings)
    written_unless_there(write, built, folder, codecs, settings)


def _write(
    built: Built[StreamChain], folder: Folder, choice: CodecChoice, settings: Settings
) -> None:
    """A stream cannot skip, so continuing makes finished shards again and compares them."""
    chain, lineage = built.node, built.lineage

    def stored(batch: Batch, positions: Indices) -> Batch:
        fields = {name: column for name, column in batch.items() if name != KEY}
        return fields | {ORIGIN: row_keys(chain.source.key, positions)}

    def batch_of(rows: list[Row]) -> Batch:
        return dict(on_batch("write", rows, stored))

    rows = _rows_of(chain)
    if not (first := list(itertools.islice(rows, 1))):
        raise UsageError(f"stream {chain.source.name!r} is empty: it has no samples.")
    first += itertools.islice(rows, rows_at_once(first[0][1], FIRST_LOOK) - 1)
    samples = Samples(
        count=0,
        read=lambda positions: batch_of([first[position] for position in positions.tolist()]),
        first_count=len(first),
        name_sample="sample {}".format,
        description=lineage.shown_text,
        name=lineage.name,
        meta=lambda before: built.facts.stored(),
        modes=PICTURE_MODES,
        row_wise=True,
        plugins=codec_packages(),
        derived={},
    )
    rows = itertools.chain(first, rows)
    shards = []

    def chunks(own: Iterator[Row], start: int) -> Iterator[tuple[Indices, Batch]]:
        while chunk := list(itertools.islice(own, plan.chunk)):
            yield np.arange(start, start := start + len(chunk)), batch_of(chunk)
            advance(len(chunk))

    with (
        claimed(folder, lineage, samples, choice, settings) as claim,
        progress("Writing shards", 0) as advance,
    ):
        plan, writer = claim.plan, SetWriter(samples, claim.plan, folder, claim.mark)
        for number, row in enumerate(rows):
            own = itertools.chain([row], itertools.islice(rows, plan.per_shard - 1))
            first_key = number * plan.per_shard
            shards.append(writer.write_shard(number, chunks(own, first_key)))
        writer.refuse_leftovers(len(shards))
        writer.publish_shards(shards)


def _rows_of(chain: StreamChain) -> Iterator[Row]:
    """Stages that are not row-wise get batches of a fixed size, since their results follow it."""
    length = 1 if chain.code.row_wise else FIRST_LOOK
    with contextlib.closing(Run(chain, Bookmark(0), 0, 1)) as run:
        while rows := run.take(length):
            if chain.code.row_wise:
                length = rows_at_once(rows[0][1], FIRST_LOOK)
            yield from rows
