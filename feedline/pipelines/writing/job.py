"""Handing a pipeline or a stream to the shard writer: here, as one part of many, or on Ray."""

import contextlib
import functools
import itertools
import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from feedline.contract.request import FOR_STORAGE
from feedline.contract.values.digests import tables_of
from feedline.core.batch import KEY, ORIGIN, Array, Batch, Indices
from feedline.core.checking import whole_number
from feedline.core.digest import digest, literal
from feedline.core.errors import ShardError, UsageError, unknown, warn
from feedline.core.runtime.launchers import array_launch, number_in, task_launch, training_launch
from feedline.core.terminal import progress
from feedline.kernels.ahead import helpers
from feedline.kernels.origins import LOT_COLUMN, family_of, numbered, settled
from feedline.pipelines.plan.derived import refuse_stale_fields
from feedline.pipelines.plan.evidence import grounds_of
from feedline.pipelines.plan.node import Node, walk
from feedline.pipelines.plan.origins import Kinship
from feedline.pipelines.plan.reading import read_at, shared_request, thread_count
from feedline.pipelines.plan.tree import code_of, sources_among
from feedline.pipelines.streams.run import Bookmark, Run, StreamChain, on_batch
from feedline.pipelines.streams.source import Row
from feedline.pipelines.writing.appending import append_to
from feedline.pipelines.writing.claiming import Inputs, Write
from feedline.pipelines.writing.encoding import CodecChoice
from feedline.pipelines.writing.on_ray import write_on_ray
from feedline.pipelines.writing.samples import NewSamples
from feedline.pipelines.writing.sifting import without_bad_samples
from feedline.shards.format.index import Index
from feedline.shards.writing.destination import Destination
from feedline.shards.writing.planning import FIRST_LOOK, rows_at_once
from feedline.shards.writing.set_writer import explaining_failures


def write_pipeline(
    write: Write,
    append: bool,
    part: Any,
    executor: str | None,
    workers: int | None,
    ray_options: Mapping[str, Any] | None,
    on_error: str,
) -> int | None:
    """The version of the set that ends with these samples; None while other parts are missing."""
    if write.overwrite and append:
        raise UsageError("give append= to keep the set that is there, or overwrite= to replace it")
    if executor not in (None, "ray"):
        raise unknown("executor", executor, ["ray"], "write()")
    if on_error not in ("raise", "skip"):
        raise unknown("on_error", on_error, ("raise", "skip"), "write()")
    if ray_options is not None and not executor:
        raise UsageError("ray_options= is used only with executor='ray'. Give both or neither.")
    number, parts = checked_part(part)
    if part is not None and (write.overwrite or executor):
        raise UsageError(
            "part= goes with neither overwrite= nor executor=: one part would remove what "
            "another has just written. Remove the old set before starting the parts."
        )
    if workers is not None:
        whole_number("workers", workers, least=0)
    helpers.expect("write")
    write.built.facts.refuse_disputes()
    write.refuse_to_replace_input()
    if on_error == "skip":
        write = replace(write, built=without_bad_samples(write.built))
    node, facts, folder = write.built.node, write.built.facts, write.folder
    settings = literal((write.samples_per_shard, write.codecs)), json.dumps(facts.stored())
    write = replace(write, grounds=grounds_of(node, (*write.built.lineage.name, *settings)))
    refuse_stale_fields(node, facts.records.derivations())
    threads = 0 if executor else thread_count(code_of(node), workers)

    def write_after(new: NewSamples, choice: CodecChoice, base: Index | None) -> int | None:
        attempt = functools.partial(write_shards, new, choice, base)
        return attempt() if base else write.unless_there(attempt)

    def write_shards(new: NewSamples, choice: CodecChoice, base: Index | None) -> int | None:
        node = new.write.built.node
        with (
            new.write.claimed(new.samples(), choice, base) as writer,
            shared_request(code_of(node), threads, FOR_STORAGE) as request,
        ):
            if executor:
                write_on_ray(writer, node, workers, ray_options or {})
            else:
                writer.plan.read = functools.partial(read_at, node, request=request)
                most = writer.plan.most_threads if workers is None else threads
                writer.write_part(number, parts, min(threads, most))
            is_whole = writer.publish(parts if part is not None else 0)
        return writer.plan.version if is_whole else None

    preferred = {name: record.codec for name, record in facts.records.items() if record.codec}
    choice, new = CodecChoice(write.codecs, preferred), NewSamples(write, Kinship.of(node))
    with explaining_failures(folder):
        index = Destination(folder).index() if append else None
    version = (
        append_to(index, write_after, new, choice) if index else write_after(new, choice, None)
    )
    if version is None and part is None:
        raise ShardError(
            f"shards are missing from {folder} after writing them. Every worker must see the same "
            "folder: use a shared file system or an object store."
        )
    return version


def folders_read_by(node: Node) -> Inputs:
    sources = sources_among(walk(node))
    return {
        url: options for s in sources for url, options in (s.adapter.traits.folders or {}).items()
    }


def checked_part(part: Any) -> tuple[int, int]:
    if part is None:
        return 0, 1
    if part == "auto":
        part = _launched_part()
    if isinstance(part, str) or not hasattr(part, "__len__") or len(part) != 2:
        raise UsageError(f"part must be (i, n) or 'auto', not {part!r}")
    number = whole_number("the i of part", part[0], None)
    parts = whole_number("the n of part", part[1])
    if not 0 <= number < parts:
        raise UsageError(f"there is no part {number} of {parts}: they count from 0 to {parts - 1}")
    return number, parts


def _launched_part() -> tuple[int | None, int]:
    """The innermost launcher that has started several processes divides the work."""
    inner = [each for each in (training_launch(), task_launch()) if each]
    if several := [each for each in inner if each.world_size > 1]:
        if (number_in("SLURM_ARRAY_TASK_COUNT") or 0) > 1:
            warn(
                f"part='auto' divides this set between the {several[0].world_size} processes of "
                f"{several[0].launcher}, so each job of the Slurm array writes a whole set. If the "
                "jobs are to share one, give part=(job * ranks + rank, jobs * ranks)."
            )
        return several[0].rank, several[0].world_size
    if array := array_launch():
        return array.rank, array.world_size
    if not inner:
        raise UsageError(
            "part='auto' needs torchrun, srun, mpirun or a Slurm array. Give part=(i, n)."
        )
    return 0, 1


def write_stream(write: Write) -> None:
    write.refuse_to_replace_input()
    write.unless_there(functools.partial(_write_shards, write))


def _write_shards(write: Write) -> None:
    """A stream cannot skip, so continuing makes finished shards again and compares them."""
    chain: StreamChain = write.built.node

    def stored(batch: Batch, positions: Indices) -> Batch:
        fields = {name: column for name, column in batch.items() if name != KEY}
        return fields | {ORIGIN: positions}

    family = family_of(digest(write.built.lineage.identity, *tables_of(chain.source.what).values()))

    def origin_columns(batch: Batch, positions: Indices) -> dict[str, Array]:
        names, lots = settled(numbered(np.asarray(batch[ORIGIN]), family), {family: 1})
        return {ORIGIN: names, LOT_COLUMN: lots}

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
        origin_columns=origin_columns,
        families={family: 1},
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
