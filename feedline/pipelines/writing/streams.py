"""Writing a stream to shards, one after another."""

import contextlib
import functools
import itertools
from collections.abc import Iterator

import numpy as np

from feedline.core.batch import KEY, ORIGIN, Batch, Indices
from feedline.core.errors import UsageError
from feedline.core.terminal import progress
from feedline.kernels.random import row_keys
from feedline.pipelines.streams.run import Bookmark, Run, StreamChain, on_batch
from feedline.pipelines.streams.source import Row
from feedline.pipelines.writing.claiming import Write
from feedline.pipelines.writing.encoding import CodecChoice
from feedline.shards.writing.planning import FIRST_LOOK, rows_at_once


def write_stream(write: Write) -> None:
    write.refuse_to_replace_input()
    write.unless_there(functools.partial(_write_shards, write))


def _write_shards(write: Write) -> None:
    """A stream cannot skip, so continuing makes finished shards again and compares them."""
    chain: StreamChain = write.built.node

    def stored(batch: Batch, positions: Indices) -> Batch:
        fields = {name: column for name, column in batch.items() if name != KEY}
        return fields | {ORIGIN: row_keys(chain.source.key, positions)}

    def batch_of(rows: list[Row]) -> Batch:
        return dict(on_batch("write", rows, stored))

    rows = _rows_of(chain)
    if not (first := list(itertools.islice(rows, 1))):
        raise UsageError(f"stream {chain.source.name!r} is empty: it has no samples.")
    first += itertools.islice(rows, rows_at_once(first[0][1], FIRST_LOOK) - 1)
    samples = write.samples(
        count=0,
        read=lambda positions: batch_of([first[position] for position in positions.tolist()]),
        first_count=len(first),
        name_sample="sample {}".format,
        row_wise=True,
    )
    rows = itertools.chain(first, rows)

    def chunks(number: int, first_row: Row) -> Iterator[tuple[Indices, Batch]]:
        own = itertools.chain([first_row], itertools.islice(rows, writer.plan.per_shard - 1))
        start = number * writer.plan.per_shard
        while chunk := list(itertools.islice(own, writer.plan.chunk)):
            yield np.arange(start, start := start + len(chunk)), batch_of(chunk)
            advance(len(chunk))

    with (
        write.claimed(samples, CodecChoice(write.codecs, {})) as writer,
        progress("Writing shards", 0) as advance,
    ):
        writer.write_stream(chunks(number, row) for number, row in enumerate(rows))


def _rows_of(chain: StreamChain) -> Iterator[Row]:
    """Stages that are not row-wise get batches of a fixed size, since their results follow it."""
    length = 1 if chain.code.row_wise else FIRST_LOOK
    with contextlib.closing(Run(chain, Bookmark(0), 0, 1)) as run:
        while rows := run.take(length):
            if chain.code.row_wise:
                length = rows_at_once(rows[0][1], FIRST_LOOK)
            yield from rows
