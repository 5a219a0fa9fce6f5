"""The files of a set as a reader needs them, and those of a set that Feedline wrote."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from feedline.core.batch import ORIGIN, Array
from feedline.core.errors import ShardError, StoreError, UnreachableError, replaced, warn
from feedline.core.runtime.locks import cached_property
from feedline.core.runtime.parallel import for_each
from feedline.kernels.crc32c import crc32c
from feedline.kernels.origins import LOST, LOT_COLUMN
from feedline.kernels.random import row_keys
from feedline.shards.format.index import Index, ShardEntry, key_width, sidecar_name
from feedline.shards.format.schema import StoredField
from feedline.shards.format.sidecar import PREAMBLE_BYTES, Sidecar, parse_sidecar, stated_checksum
from feedline.shards.reading.rebuilding import can_rebuild, rebuilt
from feedline.storage.cache.disk_cache import DiskCache
from feedline.storage.cache.page_cache import map_file
from feedline.storage.folder import Folder, LocalFolder, content_fault
from feedline.storage.remote.in_flight import MOST_IN_FLIGHT
from feedline.storage.remote.stores import RemoteFolder

_ORIGINS = {ORIGIN: StoredField((), "uint64", ()), LOT_COLUMN: StoredField((), "uint32", ())}
_WATCHED_AT_ONCE = 64


def overwritten(shown: str) -> StoreError:
    return StoreError(
        f"{shown} has been overwritten or cut short since it was opened. Open the set again, and "
        "replace files only by renaming them."
    )


class IgnoringDamage:
    """Suppresses a fault of a file, but no outage, which would make ranks disagree."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        return isinstance(error, ShardError) and not isinstance(error, StoreError)


def bad_tars(
    title: str, check: Callable[[int], object], count: int, threads: int
) -> dict[int, str]:
    """The fault of each tar to leave out. All ranks must agree, so an outage is raised."""

    def attempt(number: int) -> str:
        try:
            check(number)
        except StoreError:
            raise
        except ShardError as error:
            return str(error)
        return ""

    faults = {
        n: each for n, each in enumerate(for_each(title, attempt, range(count), threads)) if each
    }
    if len(faults) == count:
        raise ShardError(f"every tar is bad. The first: {faults[0]}")
    return faults


def fault_of(check: Callable[[], object]) -> str:
    """Empty if there is none. An outage is raised, since it says nothing about a file."""
    try:
        check()
    except UnreachableError:
        raise
    except (ShardError, OSError) as error:
        return str(error)
    return ""


class Opening(NamedTuple):
    cache: DiskCache
    skips_bad_tars: bool = False
    #: Whether the user has named the fields to read.
    takes_some_fields: bool = False


class ShardFiles:
    """What a reader needs of a set, whoever wrote it and wherever it lies."""

    index: Index
    cache: DiskCache
    #: Whether its tars are entries of the cache, which must be free to evict them.
    are_cached: bool
    is_remote: bool
    is_foreign = False
    #: Why its fields may not be what was meant.
    doubt: str | None = None
    #: The remedy for a damaged file.
    repair: str
    #: Decides the set's orders.
    fingerprint: str
    #: False if tars are indexed only as they arrive. Their sizes in ``index`` are then estimates.
    is_wholly_indexed = True
    #: The faults of the tars that were skipped.
    left_out: Mapping[int, str] = {}

    def show(self, number: int) -> str:
        raise NotImplementedError

    def key(self, number: int, row: int) -> str:
        """A sample's WebDataset key."""
        raise NotImplementedError

    def name_sample(self, number: int, row: int) -> str:
        return f"{self.key(number, row)} in {self.show(number)}"

    def sidecar(self, number: int) -> Sidecar:
        raise NotImplementedError

    def column(self, number: int, name: str) -> Array | None:
        """A small field of one shard, if it can be had without the tar."""
        raise NotImplementedError

    def origins(self, number: int) -> tuple[Array, Array | None]:
        """One shard's settled names, and their lots if it has any."""
        raise NotImplementedError

    def tar(self, number: int) -> Array:
        raise NotImplementedError

    def cache_key(self, number: int) -> str | None:
        """None for a tar that is mapped where it lies."""
        raise NotImplementedError

    def cache_key_if_known(self, number: int) -> str | None:
        """Empty where that would take a request."""
        return self.cache_key(number)

    def is_at_hand(self, number: int) -> bool:
        """Whether its tar can be read without a download."""
        if not (key := self.cache_key_if_known(number)):
            return key is None
        return self.cache.held(key) is not None or self.cache.touch(key)

    def has_column(self, name: str) -> bool:
        raise NotImplementedError

    def evidence(self) -> Any:
        """Changes when the content of a tar does."""
        return self.index.checksum

    def remote_file(self, number: int) -> tuple[RemoteFolder, str]:
        raise NotImplementedError

    def is_indexed(self, number: int) -> bool:
        """Whether its sidecar can be had without its tar."""
        return True

    def index_all(self) -> None:
        """Make sure of that for all."""

    def takes_ranges(self, number: int) -> bool:
        folder, name = self.remote_file(number)
        try:
            return folder.serves_ranges(name)
        except FileNotFoundError:
            return True  # Fetching the range will say so.

    def check_not_replaced(self, number: int) -> None:
        """For a remote tar that has given wrong bytes."""
        raise NotImplementedError

    @cached_property
    def request_weight(self) -> int:
        """Some stores need a connection of their own for each request, and bear only a few."""
        return 1 if all(each.is_concurrent for each in self.folders()) else MOST_IN_FLIGHT // 8

    def discard_copies(self, number: int) -> None:
        """Forget what the cache holds of a shard that has a ``cache_key``."""
        raise NotImplementedError

    def check_unchanged(self) -> None:
        """Raise if a file that is mapped has been written to."""

    def folders(self) -> list[Folder]:
        raise NotImplementedError

    def for_each_shard(
        self, title: str, work: Callable[[int], Any], numbers: Sequence[int] = ()
    ) -> list[Any]:
        """Or for just some."""
        threads = self.folders()[0].waiting_threads if self.is_remote else 1
        return for_each(title, work, numbers or range(len(self.index.shards)), threads)

    @contextlib.contextmanager
    def reading(self, shown: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise ShardError(f"{shown} is missing. {self.repair}") from None
        except OSError as error:  # Such as a denial, or a file server that has gone away.
            raise StoreError(f"{shown} cannot be read: {error.strerror}.") from error


class OwnFiles(ShardFiles):
    """Its tars and sidecars are checked as they open."""

    repair = "Restore it from a copy, or run the same write again, which repairs it."

    def __init__(
        self, folder: Folder, index: Index, chosen: list[int] | None, cache: DiskCache
    ) -> None:
        self._folder, self.cache = folder, cache
        places = list(range(len(index.shards))) if chosen is None else chosen
        self.index = dataclasses.replace(index, shards=[index.shards[place] for place in places])
        self._whole, self._places, self._first_keys = index, places, index.starts[places]
        self._key_digits = key_width(int(index.starts[-1]))
        self._sidecar_cache = cache.sibling("indexes")
        self.are_cached = self.is_remote = folder.is_remote
        self.fingerprint = self.index.fingerprint
        #: The inode and time of each local sidecar as it was checked, and whose turn is next.
        self._mapped: dict[int, tuple[int, int]] = {}
        self._next_watched = 0

    def without_bad_tars(self) -> "OwnFiles":
        """Those that are missing or of another size. Other damage shows only as they are read."""

        def check(number: int) -> None:
            entry = self.index.shards[number]
            with self.reading(self.show(number)):
                size = self._folder.size(entry.url)
            if fault := size is not None and content_fault((size, 0), entry.filesize, None):
                raise ShardError(f"{self.show(number)} is damaged: {fault}. {self.repair}")

        count, threads = len(self._places), self._folder.waiting_threads
        faults = bad_tars("Looking at tars", check, count, threads)
        kept = [place for number, place in enumerate(self._places) if number not in faults]
        files = OwnFiles(self._folder, self._whole, kept, self.cache)
        files.left_out = faults
        return files

    def folders(self) -> list[Folder]:
        return [self._folder]

    def remote_file(self, number: int) -> tuple[RemoteFolder, str]:
        assert isinstance(self._folder, RemoteFolder)
        return self._folder, self.index.shards[number].url

    def check_not_replaced(self, number: int) -> None:
        """A write replaces a tar and its sidecar together."""
        entry = self.index.shards[number]
        with contextlib.suppress(FileNotFoundError):
            start = self._folder.read(sidecar_name(entry.url), 0, PREAMBLE_BYTES)
            if len(start) == PREAMBLE_BYTES and stated_checksum(start) != entry.sidecar_crc32c:
                raise replaced(self.show(number))

    def has_column(self, name: str) -> bool:
        return name in self.index.shards[0].columns

    def show(self, number: int) -> str:
        return self._folder.show(self.index.shards[number].url)

    def key(self, number: int, row: int) -> str:
        return f"{self._first_keys[number] + row:0{self._key_digits}d}"

    def cache_key(self, number: int) -> str | None:
        if not self.is_remote:
            return None
        entry = self.index.shards[number]
        content = f"{entry.filesize} {entry.crc32c} {entry.sidecar_crc32c}"
        return f"{self._folder.url} {entry.url} {content}"

    def discard_copies(self, number: int) -> None:
        self.cache.discard(self.cache_key(number) or "")
        self._sidecar_cache.discard(self._sidecar_key(number))

    def _sidecar_key(self, number: int) -> str:
        return f"sidecar {self.cache_key(number)}"

    def sidecar(self, number: int) -> Sidecar:
        try:
            return self._stored_sidecar(number)
        except StoreError:
            raise
        except ShardError as fault:
            if not can_rebuild(self._whole):
                raise
            key = f"rebuilt {self._whole.checksum} {self._places[number]}"
            make = functools.partial(self._rebuild, number, fault)
            return parse_sidecar(self._sidecar_cache.get(key, make))

    def _rebuild(self, number: int, fault: ShardError, file: BinaryIO) -> None:
        if (sidecar := rebuilt(self._whole, self._places[number], self.tar(number))) is None:
            raise fault
        file.write(sidecar.to_bytes())
        warn(
            f"Some .idx file of {self._folder} is missing, or is not the set's own, so its tar is "
            f"indexed anew on each machine. {self.repair}"
        )

    def origins(self, number: int) -> tuple[Array, Array | None]:
        if (names := self.column(number, ORIGIN)) is not None:
            return names, self.column(number, LOT_COLUMN)
        rows = self._first_keys[number] + np.arange(self.index.shards[number].nsamples)
        return row_keys(0, rows), np.full(len(rows), LOST, np.uint32)

    def _stored_sidecar(self, number: int) -> Sidecar:
        entry, folder = self.index.shards[number], self._folder
        name = sidecar_name(entry.url)
        key = self._sidecar_key(number)
        with self.reading(folder.show(name)):
            if isinstance(folder, LocalFolder):
                status = os.stat(folder.path / name)
                sidecar = self._parse(map_file(folder.path / name), entry)
                self._mapped[number] = status.st_ino, status.st_mtime_ns
                return sidecar
            try:
                data = self._sidecar_cache.get(key, lambda file: file.write(folder.read(name)))
                return self._parse(data, entry)
            except ShardError:
                self._sidecar_cache.discard(key)
                raise

    def check_unchanged(self) -> None:
        """Look for sidecars that were overwritten in place, a few shards on each call.

        The members' checksums would not show it, since a moved record still matches its member.
        """
        first, shards = self._next_watched, self.index.shards
        numbers = range(first, min(first + _WATCHED_AT_ONCE, len(shards)))
        for number in filter(self._mapped.__contains__, numbers):
            path = f"{self._folder.url}/{sidecar_name(shards[number].url)}"
            try:
                status, (inode, written) = os.stat(path), self._mapped[number]
                # Another inode is a replacement, which leaves our map as it was.
                if status.st_ino == inode and status.st_mtime_ns != written:
                    self._parse(np.fromfile(path, np.uint8), shards[number])
                    self._mapped[number] = inode, status.st_mtime_ns  # It was only touched.
            except OSError:
                continue
            except ShardError:
                raise overwritten(path) from None
        self._next_watched = numbers.stop % len(shards)

    def _parse(self, data: Array, entry: ShardEntry) -> Sidecar:
        shown = self._folder.show(sidecar_name(entry.url))
        schema = self.index.schema
        try:
            sidecar = parse_sidecar(data)
        except ValueError as error:
            raise ShardError(f"{shown} is damaged: {error}. {self.repair}") from error
        if not (
            stated_checksum(data) == entry.sidecar_crc32c
            and len(sidecar.members) == entry.nsamples
            and (sidecar.tar_size, sidecar.tar_crc32c) == (entry.filesize, entry.crc32c)
            and list(sidecar.schema) == list(schema)
            and all(field.covers(sidecar.schema[name]) for name, field in schema.items())
        ):
            raise ShardError(
                f"{shown} is not the sidecar that index.json lists for {entry.url}. If the set "
                f"was replaced, open it again. Otherwise: {self.repair}"
            )
        return sidecar

    def column(self, number: int, name: str) -> Array | None:
        """Just its bytes are fetched, since every rank needs the labels of every shard."""
        entry = self.index.shards[number]
        field = self.index.schema.get(name) or _ORIGINS[name]
        dtype, shape = np.dtype(field.dtype), field.fixed_shape
        if name not in entry.columns or shape is None:
            return None
        start, checksum = entry.columns[name]
        stop = start + entry.nsamples * dtype.itemsize * int(np.prod(shape))
        sidecar = sidecar_name(entry.url)
        read = functools.partial(self._folder.read, sidecar, start, stop)
        data = b""
        with self.reading(self._folder.show(sidecar)), contextlib.suppress(FileNotFoundError):
            if self.is_remote and stop > start:
                key = f"column {name} {self.cache_key(number)}"
                data = self._sidecar_cache.get(key, lambda file: file.write(read())).tobytes()
                if crc32c(data) != checksum:
                    self._sidecar_cache.discard(key)
            elif stop > start:
                data = read()
        if len(data) == stop - start and crc32c(data) == checksum:
            return np.frombuffer(data, dtype).reshape(entry.nsamples, *shape)
        return self.sidecar(number).columns.get(name)  # Which says what is wrong.

    def tar(self, number: int) -> Array:
        entry, folder = self.index.shards[number], self._folder
        with self.reading(self.show(number)):
            if isinstance(folder, LocalFolder):
                return map_file(folder.path / entry.url)
            assert isinstance(folder, RemoteFolder)
            size, checksum = entry.filesize, entry.crc32c
            download = functools.partial(folder.download, entry.url, size=size, checksum=checksum)
            return self.cache.get(self.cache_key(number) or "", download, size)

    def faults(self, number: int) -> list[str]:
        """What is wrong with a shard, after reading all of it where it is stored."""
        checks = self._check_sidecar, self._check_tar
        faults = [fault_of(functools.partial(check, number)) for check in checks]
        return [fault for fault in faults if fault]

    def _check_sidecar(self, number: int) -> None:
        entry = self.index.shards[number]
        name = sidecar_name(entry.url)
        with self.reading(self._folder.show(name)):
            self._parse(np.frombuffer(self._folder.read(name), np.uint8), entry)

    def _check_tar(self, number: int) -> None:
        entry = self.index.shards[number]
        with self.reading(self.show(number)):
            fault = self._folder.fault_in(entry.url, entry.filesize, entry.crc32c)
        if fault:
            raise ShardError(f"{self.show(number)} is damaged: {fault}. {self.repair}")
