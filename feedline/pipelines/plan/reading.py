"""Reading a whole pipeline, as its users, the loader and the writer do, and on how many threads."""

import dataclasses
import functools
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import Any

import numpy as np

from feedline.contract.request import PLAIN, Request
from feedline.contract.traits import RunTraits
from feedline.core.batch import Batch, Indices, byte_count, join, same_values
from feedline.core.checking import whole_number
from feedline.core.errors import SampleError, in_rows, size_text, store_error_behind, warn
from feedline.core.runtime.chunks import ChunkSizer
from feedline.core.runtime.machine import default_threads
from feedline.core.runtime.parallel import in_order, shut_down, stoppable
from feedline.pipelines.ordering.permutation import shuffled
from feedline.pipelines.plan.node import Node
from feedline.pipelines.plan.tree import (
    blocks_read,
    code_of,
    running,
    sources_among,
    windowed_orders,
)
from feedline.storage.blocks import needs_whole_blocks

_CHUNK_BYTES = 4 * 2**20
_FIRST_CHUNK = 16
_LONGEST_CHUNK = 4096
# Statistics that stages measure follow these chunks in their last bits.
_LONGEST_FIXED_CHUNK = 64
_CHUNK_SECONDS = 0.25
_FEW_BLOCKS = 8
_PROBED_FOR_DRAWS = 16


def thread_count(code: RunTraits, workers: int | None) -> int:
    """By default, code that is not thread-safe stays on the caller's thread."""
    if workers is None:
        return default_threads() if code.thread_safe and not code.may_draw else 0
    if whole_number("workers", workers, least=0) and code.may_draw:
        warn(
            f"workers={workers} is not used: this pipeline may draw from the global generators, "
            "which threads share with the model. A loader can use processes=True."
        )
        return 0
    return int(workers)


def gains_from_processes(code: RunTraits) -> bool:
    """Whether it stays in the loop by default, although there are cores to spare."""
    return default_threads() > 1 and not thread_count(code, None)


@contextmanager
def shared_request(code: RunTraits, threads: int, request: Request = PLAIN) -> Iterator[Request]:
    """The request for several threads, which sends code that is not thread-safe to a single one."""
    if threads <= 1 or code.thread_safe:
        yield request
        return
    serial = ThreadPoolExecutor(1, thread_name_prefix="feedline-serial")
    try:
        yield dataclasses.replace(request, run_serial=functools.partial(_run_on, serial))
    finally:
        shut_down(serial)


def _run_on(pool: ThreadPoolExecutor, call: Callable[[], Any]) -> Any:
    return pool.submit(stoppable(call)).result()


def read_at(node: Node, positions: Indices, request: Request = PLAIN) -> Batch:
    """A failure gets its position here: the stage that failed knows only its own numbering."""
    try:
        return node.read(positions, request)
    except SampleError as error:
        error.position = int(positions[error.row or 0])
        raise


def read_sound(node: Node, positions: Indices, request: Request = PLAIN) -> tuple[Indices, Batch]:
    """The positions of the samples that are not bad, and their batch, unless all are bad."""
    while True:
        try:
            return positions, read_at(node, positions, request)
        except SampleError as error:
            if len(positions) == 1 or error.row is None or store_error_behind(error):
                raise
            positions = np.delete(positions, error.row)
            let_go_of(error)


def read_in_chunks(
    node: Node, positions: Indices | range, *, fixed: bool = False, skips_bad: bool = False
) -> Iterator[Batch]:
    """Some positions in order, a few megabytes at a time, on threads where that is safe.

    With ``fixed`` the chunks follow from the data alone, and otherwise slow reads get short ones.
    ``skips_bad`` leaves bad samples for the loader to report or skip.
    """

    def read_some(some: Indices) -> Batch:
        return read_sound(node, some)[1] if skips_bad else read_at(node, some)

    longest = _LONGEST_FIXED_CHUNK if fixed else _LONGEST_CHUNK
    sizer = ChunkSizer(_FIRST_CHUNK, longest, _CHUNK_BYTES, _CHUNK_SECONDS)
    first = read_some(np.asarray(positions[:_FIRST_CHUNK]))
    sizer.learn(_FIRST_CHUNK, byte_count(first))
    yield first

    def read(span: slice) -> Batch:
        part, began = positions[span], time.perf_counter()
        batch = read_some(np.arange(part.start, part.stop) if isinstance(part, range) else part)
        if not fixed:
            sizer.learn(len(part), byte_count(batch), time.perf_counter() - began)
        return batch

    spans = sizer.spans(_FIRST_CHUNK, len(positions))
    with closing(in_order(read, spans, thread_count(code_of(node), None))) as batches:
        yield from batches


def read_in_slices(
    sizer: ChunkSizer | None,
    read: Callable[[Indices, Request], Batch],
    positions: Indices,
    request: Request,
) -> Batch:
    """For a node whose input is much larger than its output."""
    if sizer is None:
        return read(positions, request)
    parts: list[Batch] = []
    for span in sizer.spans(0, len(positions)):
        with in_rows(range(span.start, span.stop)):
            parts.append(read(positions[span], request))
    return {name: join([part[name] for part in parts], name) for name in parts[0]}


def fair_sample(node: Node, most_samples: int) -> Iterator[Batch]:
    """What a stage's ``prepare`` may read."""
    positions = np.arange(min(most_samples, node.size))
    # The start of a random order is a fair sample already, and keeps to its windows.
    if most_samples < node.size and node.is_fixed:
        positions = np.sort(shuffled(positions, node.size, np.uint64(0)))
    _warn_if_scattered(node, positions)
    return read_in_chunks(node, positions, fixed=True, skips_bad=True)


def _warn_if_scattered(node: Node, positions: Indices) -> None:
    """Every rank makes this read for itself."""
    sources = sources_among(running(node))
    stores = [(source, source.adapter.traits.store) for source in sources]
    remote = [(source, store) for source, store in stores if store and store.is_remote]
    if not remote or windowed_orders(node):
        return
    read = blocks_read(node, positions)
    for source, store in remote:
        blocks = set(read.get(source, ()))
        needed = len(read.get(source, ())) * len(source.blocks) / source.size
        if len(blocks) > 2 * needed + _FEW_BLOCKS and needs_whole_blocks(store):
            size = size_text(sum(store.block_bytes[block] for block in blocks))
            warn(
                f"Measuring {len(positions):,} samples downloads {len(blocks):,} files ({size}) on "
                "every rank. Put this stage after shuffle(window=...), or give it its figures, as "
                "mean= and std= are given to normalize."
            )


def differs_by_epoch(node: Node) -> bool:
    """Whether some samples of a fixed order are other ones in the next epoch."""
    if not node.varies(None):
        return False
    positions = np.arange(min(node.size, _PROBED_FOR_DRAWS))
    first, second = (read_at(node, start + positions) for start in (0, node.size))
    return not all(same_values(column, second.get(name)) for name, column in first.items())


def let_go_of(error: BaseException | None) -> None:
    """For a failure that is passed over. Its frames would keep their shards in the cache."""
    seen: list[BaseException] = []
    pending = [error]
    while pending:
        if (each := pending.pop()) and not any(each is other for other in seen):
            seen.append(each)
            traceback.clear_frames(each.__traceback__)
            pending += [each.__cause__, each.__context__]
