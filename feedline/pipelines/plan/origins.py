"""The origins of a pipeline's samples, and the copies among its files."""

import collections
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import BinaryIO, Self

import numpy as np
import xxhash

from feedline.core.batch import Array, Indices, Keys
from feedline.core.digest import digest
from feedline.core.relatives import is_among
from feedline.core.runtime.parallel import for_each
from feedline.kernels.crc32c import crc32c
from feedline.kernels.origins import (
    COPY,
    LOT,
    NAME,
    SCATTERED,
    Families,
    Origins,
    named,
    settled,
    with_families,
)
from feedline.pipelines.nodes.source import SourceNode
from feedline.pipelines.plan.node import Node, Order
from feedline.pipelines.plan.tree import scattered_by, sources_among
from feedline.storage.cache.disk_cache import DiskCache
from feedline.storage.paths import file_times

_PIECE_BYTES = 4096
_FILES_A_JOB = 256


def origins(node: Node, positions: Indices) -> Origins:
    """A row has those of its main sample."""
    if sources := sources_among([node]):
        return sources[0].origins(positions % node.size)
    routes = node.route(positions)
    if len(routes) == 1 or node.traits.order is Order.KEPT:
        found = origins(routes[0].parent, routes[0].positions)
    else:
        found = np.empty((len(positions), 2), np.uint64)
        for route in reversed(routes):
            found[route.rows] = origins(route.parent, route.positions)
    return node.traits.descent(found, positions) if node.traits.descent else found


@dataclass(frozen=True)
class Kinship:
    """What settles the origins of a whole pipeline."""

    families: Families
    #: The names of files that are copies, ascending, and under each that of its original.
    copies: Array
    #: Those that all its samples get.
    marks: np.uint64

    @classmethod
    def of(cls, node: Node) -> Self:
        families = with_families({}, (source.families for source in _main_sources(node)))
        return cls(
            families, _copies(_files_of(node)), SCATTERED if scattered_by(node) else np.uint64(0)
        )

    def beside(self, node: Node, members: Keys, names: Keys) -> Self:
        """Where some stored members, of those origins, are the originals of files like them."""
        if not any(source.adapter.traits.files for source in _main_sources(node)):
            return self
        sizes, pairs = set((members >> np.uint64(32)).tolist()), dict(self.copies.T.tolist())
        files = {
            p: n for p, n in _files_of(node).items() if (t := file_times(p)) and t.size in sizes
        }
        keys = np.array([*_for_each_file(_member_key, [*files]).values()], np.uint64)
        stored = dict(
            zip(
                *(each[is_among(members, keys)][::-1].tolist() for each in (members, names)),
                strict=True,
            )
        )
        for own, key in zip(files.values(), keys.tolist(), strict=True):
            if key in stored:
                pairs[own] = stored[key]
        return replace(self, copies=_as_table(pairs))

    def settled(self, origins: Origins) -> tuple[Keys, Array]:
        names, lots = origins[:, NAME], origins[:, LOT] | self.marks
        if self.copies.size:
            copies, originals = self.copies
            places = np.searchsorted(copies, names) % len(copies)
            is_copy = (copies[places] == names) & (originals[places] != names)
            names, lots = np.where(is_copy, originals[places], names), lots | is_copy * COPY
        return settled(
            named(names, lots) if self.copies.size or self.marks else origins, self.families
        )


def _main_sources(node: Node) -> list[SourceNode]:
    """Without those that only add fields to another's samples."""
    pending = [node]
    found: dict[object, SourceNode] = {}
    while pending:
        node = pending.pop()
        found |= {source.adapter: source for source in sources_among([node])}
        pending += reversed(node.parents[:1] if node.traits.order is Order.KEPT else node.parents)
    return list(found.values())


def _files_of(node: Node) -> dict[str, int]:
    """The name in the origin of each."""
    name_of: dict[str, int] = {}
    for source in _main_sources(node):
        if source.adapter.traits.files:
            names = source.origins(every := np.arange(source.size))[:, NAME].tolist()
            name_of.update(zip(source.adapter.files(every), names, strict=True))
    return name_of


def _copies(name_of: dict[str, int]) -> Array:
    """Among files of equal content, the one with the shortest name counts as the original."""
    times = {path: found for path in name_of if (found := file_times(path))}
    if not (suspects := _alike([times], lambda path: times[path].size)):
        return _as_table({})

    def find(file: BinaryIO) -> None:
        groups = suspects
        for read in (_middle, _whole):
            contents = _for_each_file(read, [path for group in groups for path in group])
            groups = _alike(groups, contents.__getitem__)
        pairs: dict[int, int] = {}
        for group in groups:
            original = min(group, key=lambda path: (len(os.path.basename(path)), name_of[path]))
            pairs |= {name_of[path]: name_of[original] for path in group}
        file.write(_as_table(pairs).tobytes())

    stamp = digest(*(f"{p} {name_of[p]} {times[p]}" for group in suspects for p in group))
    entry = DiskCache("indexes").get(f"copies {stamp}", find)
    return np.frombuffer(bytes(entry), np.uint64).reshape(2, -1)


def _as_table(pairs: dict[int, int]) -> Array:
    return np.array(sorted(pairs.items()), np.uint64).reshape(-1, 2).T.copy()


def _alike(groups: Iterable[Iterable[str]], key: Callable[[str], object]) -> list[list[str]]:
    """Each group, divided by a key, without the files that are then alone."""
    divided = collections.defaultdict(list)
    for number, group in enumerate(groups):
        for path in group:
            divided[number, key(path)].append(path)
    return [paths for paths in divided.values() if len(paths) > 1]


def _for_each_file(read: Callable[[BinaryIO], int], paths: list[str]) -> dict[str, int]:
    def of_file(path: str) -> int:
        try:
            with open(path, "rb", buffering=0) as file:
                return read(file)
        except OSError:  # It is like no other, and reading its sample will say why.
            return int(digest(path), 16)

    jobs = [paths[start : start + _FILES_A_JOB] for start in range(0, len(paths), _FILES_A_JOB)]
    done = for_each("Looking for copies", lambda job: [*map(of_file, job)], jobs)
    return dict(zip(paths, (content for job in done for content in job), strict=True))


def _middle(file: BinaryIO) -> int:
    """A piece that tells most files apart."""
    file.seek(max(os.fstat(file.fileno()).st_size - _PIECE_BYTES, 0) // 2)
    return xxhash.xxh3_64_intdigest(file.read(_PIECE_BYTES))


def _whole(file: BinaryIO) -> int:
    return xxhash.xxh3_128_intdigest(file.read())


def _member_key(file: BinaryIO) -> int:
    """As a sidecar would have it."""
    return len(data := file.read()) << 32 | crc32c(data)
