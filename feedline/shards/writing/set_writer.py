"""Writing a set, or a part of one: its shards, continuing a broken run, publishing the index."""

import contextlib
import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait

import numpy as np

from feedline.core.batch import Batch, Indices
from feedline.core.errors import ShardError
from feedline.core.runtime.parallel import Stopped, stoppable
from feedline.core.terminal import progress
from feedline.core.version import __version__
from feedline.kernels.origins import LOT_COLUMN
from feedline.shards.format.index import (
    INDEX_NAME,
    OTHER_TOOL,
    Index,
    ShardEntry,
    sidecar_name,
    tar_name,
)
from feedline.shards.format.schema import Schema, merge_schemas
from feedline.shards.format.sidecar import (
    PREAMBLE_BYTES,
    Sidecar,
    column_places,
    member_keys,
    stated_checksum,
)
from feedline.shards.writing.comparing import OTHER_MACHINE, are_close
from feedline.shards.writing.destination import Destination, Mark
from feedline.shards.writing.growing import grown
from feedline.shards.writing.notes import Notes, unless_done
from feedline.shards.writing.planning import Chunk, Plan
from feedline.shards.writing.shard_writer import ShardWriter, pack
from feedline.storage.folder import Folder

_Written = tuple[ShardEntry, Schema]

_RECHECKED_SHARDS = 64
_RECHECKED_ROWS = 16


@contextlib.contextmanager
def explaining_failures(folder: Folder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ShardError(
            f"writing to {folder} failed ({error}). Finished shards are kept: once the cause is "
            "fixed, the same write continues from them."
        ) from error


class SetWriter:
    """All that a machine needs to write any part of a set, so it can be pickled."""

    def __init__(self, plan: Plan, folder: Folder, mark: Mark) -> None:
        self.plan, self._samples, self._mark = plan, plan.samples, mark
        self._destination, self.folder = Destination(folder), folder
        #: The shards that this writer has written, or has found finished.
        self._known: dict[int, _Written] = {}

    def write_part(self, part: int, parts: int, workers: int) -> None:
        numbers = range(part, self.plan.shard_count, parts)
        names, notes = set(self._destination.names()), self._notes()
        index = self._destination.index() if INDEX_NAME in names else None
        is_listed = index is not None and index.version >= self.plan.version
        there = [number for number in numbers if self._tar(number) in names]
        # All finished shards are checked first, so that a refusal leaves the folder as it was.
        self._compare_all([n for n in there if not notes.vouch_for(n)], workers)
        for number in there:
            if shard := self._finished(number, is_listed, notes.vouch_for(number)):
                self._known[number] = shard
        missing = [number for number in numbers if number not in self._known]
        if missing or (numbers and not is_listed):
            notes.claim(part, parts)
        self._go_through("Writing shards", missing, workers, self._write_encoded)

    def write_stream(self, shards: Iterable[Iterable[tuple[Indices, Batch]]]) -> None:
        """Write and publish the chunks of each shard. One that is there must come out the same."""
        for number, chunks in enumerate(shards):
            self._write_encoded(number, itertools.starmap(self.plan.chunk_of, chunks), compare=True)
        # A stream's length only shows at its end.
        if tar_name(len(self._known)) in self._destination.names():
            raise self._destination.occupied("that is longer than what this gives now")
        self._publish_known()

    def publish(self, parts: int) -> bool:
        """Publish the index if every shard is there, whoever wrote it.

        ``parts`` is the number of writers that may have run other code, each of which is checked.
        """
        numbers = range(self.plan.shard_count)
        names, notes = set(self._destination.names()), self._notes()
        if not names.issuperset(map(self._tar, numbers)):
            return False
        if parts and notes.show_other_code():
            others = [n for n in numbers if n not in self._known]
            self._go_through(
                "Comparing shards", others, 0, functools.partial(self._compare, is_exact=False)
            )
        for number in numbers:
            if number not in self._known:
                if (sidecar := self._stored(number)) is None:
                    return False
                if parts and number < max(parts, _RECHECKED_SHARDS):
                    self._recheck(number, sidecar)
                self._known[number] = _written(self._tar(number), sidecar)
        self._publish_known()
        notes.join(len(numbers))
        return True

    def _notes(self) -> Notes:
        return Notes(self.folder, self.plan.first_shard, self._samples.grounds)

    def _publish_known(self) -> None:
        """Publish the index of the known shards, unless another write has changed the folder."""
        index = self._index_of([self._known[number] for number in sorted(self._known)])
        for entry in index.shards:
            start = self.folder.read(sidecar_name(entry.url), 0, PREAMBLE_BYTES)
            if len(start) < PREAMBLE_BYTES or stated_checksum(start) != entry.sidecar_crc32c:
                raise self._destination.taken_over()
        self._check_folder_is_ours(index.shards[0])
        base, version, found = self.plan.base, self.plan.version, self._destination.index()
        if found and found.earlier and found.version >= version:
            # The index lists this write already. Publishing again would drop any later appends.
            if found.at(version).shards[self.plan.first_shard :] != index.shards:
                raise self._destination.taken_over()
            self._destination.tidy()
        elif base and (found is None or found.shards != base.shards):
            raise self._destination.taken_over()
        elif base:
            meta, modes = self._samples.meta(base.meta), self._samples.modes
            self._destination.publish_index(grown(base, index, meta, modes))
        elif found and _is_by_another_version(found, index):
            self._destination.tidy()
        else:
            self._destination.publish_index(index)

    def _index_of(self, shards: list[_Written]) -> Index:
        """The index of this write alone, without any set that it is appended to."""
        samples = self._samples
        entries, schemas = zip(*shards, strict=True)
        schema = functools.reduce(functools.partial(merge_schemas, modes=samples.modes), schemas)
        used = {
            part for each in schema.values() for codec in each.codecs for part in codec.split(".")
        }
        packages = {
            **samples.plugins,
            **dict.fromkeys(sorted(used - {*samples.plugins}), OTHER_TOOL),
        }
        return Index(
            shards=list(entries),
            schema=schema,
            meta=samples.meta(None),
            plan=self.plan.name,
            pipeline=samples.description,
            written_by=f"feedline {__version__}",
            families=dict(samples.families),
            source=samples.source,
            plugins={name: each for name, each in packages.items() if each and name in used},
            derived={
                name: field
                for name, field in samples.derived.items()
                if name in schema and field in schema
            },
        )

    def _check_folder_is_ours(self, entry: ShardEntry) -> None:
        """Our mark is also gone once another writer of the same set has finished it."""
        if not (self._mark.is_there() or self._destination.lists(entry)):
            raise self._destination.taken_over()

    def _write_encoded(self, number: int, chunks: Iterable[Chunk], compare: bool = False) -> None:
        name = self._tar(number)
        with self.folder.publishing(name) as tar:
            writer = ShardWriter(tar, self.plan.key_digits, self._samples.modes)
            for chunk in chunks:
                writer.add(*chunk)
            sidecar = writer.finish(self.plan.name)
            data = sidecar.to_bytes()
            if (
                compare
                and (found := self._stored(number))
                and found.tar_crc32c != sidecar.tar_crc32c
            ):
                raise self._destination.occupied(f"whose {name} differs from what this gives now")
            written = _written(
                name, dataclasses.replace(sidecar, file_bytes=np.frombuffer(data, np.uint8))
            )
            self._check_folder_is_ours(written[0])
            # The sidecar appears first: it is what marks the tar as ours.
            with self.folder.publishing(sidecar_name(name)) as file:
                file.write(data)
        self._known[number] = written

    def _tar(self, number: int) -> str:
        """The name of this write's shard ``number``. An append's names go on from its set's."""
        return tar_name(self.plan.first_shard + number)

    def _go_through(
        self,
        what: str,
        numbers: list[int],
        workers: int,
        work: Callable[[int, Iterable[Chunk]], None],
    ) -> None:
        """Make the samples of some shards, and hand each shard's chunks to ``work``."""
        # With fewer shards than workers, the workers share the encoding of each.
        share, cancelled = workers // max(len(numbers), 1), threading.Event()

        def counted(chunks: Iterable[Chunk]) -> Iterator[Chunk]:
            for chunk in chunks:
                if cancelled.is_set():
                    raise Stopped
                advance(len(chunk.keys))
                yield chunk

        def do(number: int) -> None:
            with contextlib.closing(self.plan.chunks(number, share if share > 1 else 0)) as chunks:
                work(number, counted(chunks))

        with progress(what, sum(len(self.plan.span(n)) for n in numbers)) as advance:
            _run(do, numbers, workers, cancelled)

    def _stored(self, number: int) -> Sidecar | None:
        """A shard's sidecar, if the folder has a sound one that was written under our plan."""
        sidecar = self._destination.sidecar(sidecar_name(self._tar(number)))
        return sidecar if sidecar and sidecar.plan == self.plan.name else None

    def _stored_in_full(self, number: int) -> Sidecar | None:
        sidecar = self._stored(number)
        return sidecar if sidecar and len(sidecar.members) == len(self.plan.span(number)) else None

    def _finished(self, number: int, is_listed: bool, is_unchecked: bool) -> _Written | None:
        """A sound shard from an earlier run."""
        name = self._tar(number)
        if (sidecar := self._stored_in_full(number)) is None:
            return None
        if is_unchecked:
            self._recheck(number, sidecar)
        if not (is_listed or LOT_COLUMN in sidecar.columns):
            return None  # Its origins would not go with those of the shards that are still to come.
        # Fetching every shard again is worth it to repair a remote set, but not to continue one.
        if is_listed or not self.folder.is_remote:
            sound = not self.folder.fault_in(name, sidecar.tar_size, sidecar.tar_crc32c)
        else:
            sound = self.folder.stat(name)[0] == sidecar.tar_size
        return _written(name, sidecar) if sound else None

    def _compare_all(self, numbers: list[int], workers: int) -> None:
        """For shards that nothing vouches for. The disk cache remembers, as the set must not."""
        stamps = {n: each.tar_crc32c for n in numbers if (each := self._stored(n))}
        compare = functools.partial(self._go_through, "Comparing shards", [*stamps], workers)
        if stamps:
            unless_done(
                self._samples.grounds, f"{self.plan.name} {stamps}", lambda: compare(self._compare)
            )

    def _recheck(self, number: int, sidecar: Sidecar) -> None:
        """Compare rows from all over a shard or, if bytes follow the chunks, its first chunk."""
        span = self.plan.span(number)
        rows = np.unique(np.linspace(0, len(span) - 1, _RECHECKED_ROWS).astype(np.int64))
        if self.plan.needs_fixed_chunks:
            rows = np.arange(min(self.plan.first_chunk, len(span)))
        self._compare(number, self.plan.chunks_at(rows + span.start), False, sidecar)

    def _compare(
        self,
        number: int,
        chunks: Iterable[Chunk],
        is_exact: bool = True,
        sidecar: Sidecar | None = None,
    ) -> None:
        """Raise if samples differ from those stored. Inexactly, a model's last bits may."""
        plan, span = self.plan, self.plan.span(number)
        if (sidecar := sidecar or self._stored_in_full(number)) is None:
            return
        may_differ = not (is_exact or self._samples.row_wise)
        read = functools.partial(self.folder.read, self._tar(number))
        for _, fields, keys in chunks:
            records = (packed := pack(fields, keys, plan.key_digits)).records
            stored = sidecar.members[(positions := keys - plan.first_key) - span.start]
            for row, column in np.argwhere(member_keys(records) != member_keys(stored)):
                name, pair = list(fields)[column], (records[row, column], stored[row, column])
                if may_differ and are_close(packed.data, pair[0], read, pair[1], OTHER_MACHINE):
                    continue
                raise self._destination.occupied(
                    f"in which field {name!r} of sample {positions[row]} differs from what this "
                    "pipeline gives now (has a function or the data changed?)"
                )


def _run(
    write: Callable[[int], None], numbers: list[int], workers: int, cancelled: threading.Event
) -> None:
    if workers == 0:
        for number in numbers:
            write(number)
        return
    pool = ThreadPoolExecutor(workers, thread_name_prefix="feedline-write")
    try:
        futures = [pool.submit(stoppable(write, cancelled), number) for number in numbers]
        done, _ = wait(futures, return_when=FIRST_EXCEPTION)
        for future in filter(done.__contains__, futures):
            future.result()
    finally:
        cancelled.set()
        pool.shutdown(cancel_futures=True)


def _is_by_another_version(found: Index, ours: Index) -> bool:
    """Such an index of this very set stays, so that the set goes on reading as it did."""
    is_same = (found.shards, found.plan, found.pipeline) == (ours.shards, ours.plan, ours.pipeline)
    return is_same and found.written_by != ours.written_by


def _written(name: str, sidecar: Sidecar) -> _Written:
    """A shard's entry for the index, and its schema."""
    data = sidecar.file_bytes
    facts = len(sidecar.members), sidecar.tar_size, sidecar.tar_crc32c, stated_checksum(data)
    return ShardEntry(name, *facts, column_places(sidecar, len(data))), sidecar.schema
