"""The origins of a pipeline's samples, and the copies among its files."""

import collections
import functools
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import BinaryIO, Self

import numpy as np
import xxhash

from feedline.core.batch import Array, Indices, Keys
from feedline.core.digest import digest
from feedline.core.runtime.parallel import for_each
from feedline.kernels.origins import LOT, NAME, Families, Origins, named, settled, with_families
from feedline.pipelines.nodes.source import SourceNode
from feedline.pipelines.plan.node import Node, Order
from feedline.pipelines.plan.tree import sources_among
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

    @classmethod
    def of(cls, node: Node) -> Self:
        sources = _main_sources(node)
        families = with_families({}, (source.families for source in sources))
        return cls(families, _copies([each for each in sources if each.adapter.traits.files]))

    def settled(self, origins: Origins) -> tuple[Keys, Array]:
        if self.copies.size:
            (copies, originals), names = self.copies, origins[:, NAME]
            places = np.searchsorted(copies, names) % len(copies)
            origins = named(
                np.where(copies[places] == names, originals[places], names), origins[:, LOT]
            )
        return settled(origins, self.families)


def _main_sources(node: Node) -> list[SourceNode]:
    """Without those that only add fields to another's samples."""
    pending = [node]
    found: dict[object, SourceNode] = {}
    while pending:
        node = pending.pop()
        found |= {source.adapter: source for source in sources_among([node])}
        pending += reversed(node.parents[:1] if node.traits.order is Order.KEPT else node.parents)
    return list(found.values())


def _copies(sources: list[SourceNode]) -> Array:
    """Among files of equal content, the one with the shortest name counts as the original."""
    name_of: dict[str, int] = {}
    for source in sources:
        every = np.arange(source.size)
        names = source.origins(every)[:, NAME].tolist()
        name_of.update(zip(source.adapter.files(every), names, strict=True))
    times = {path: found for path in name_of if path and (found := file_times(path))}
    suspects = _alike([times], lambda path: times[path].size)
    if not suspects:
        return np.empty((2, 0), np.uint64)

    def find(file: BinaryIO) -> None:
        groups = suspects
        for is_whole in (False, True):
            contents = _contents([path for group in groups for path in group], is_whole)
            groups = _alike(groups, contents.__getitem__)
        pairs: dict[int, int] = {}
        for group in groups:
            original = min(group, key=lambda path: (len(os.path.basename(path)), name_of[path]))
            pairs |= {name_of[path]: name_of[original] for path in group}
        file.write(np.array(sorted(pairs.items()), np.uint64).tobytes())

    stamp = digest(*(f"{p} {name_of[p]} {times[p]}" for group in suspects for p in group))
    return (
        np.frombuffer(bytes(DiskCache("indexes").get(f"copies {stamp}", find)), np.uint64)
        .reshape(-1, 2)
        .T.copy()
    )


def _alike(groups: Iterable[Iterable[str]], key: Callable[[str], object]) -> list[list[str]]:
    """Each group, divided by a key, without the files that are then alone."""
    divided = collections.defaultdict(list)
    for number, group in enumerate(groups):
        for path in group:
            divided[number, key(path)].append(path)
    return [paths for paths in divided.values() if len(paths) > 1]


def _contents(paths: list[str], is_whole: bool) -> dict[str, object]:
    jobs = [paths[start : start + _FILES_A_JOB] for start in range(0, len(paths), _FILES_A_JOB)]
    read = functools.partial(_content, is_whole=is_whole)
    done = for_each("Looking for copies", lambda job: [*map(read, job)], jobs)
    return dict(zip(paths, (content for job in done for content in job), strict=True))


def _content(path: str, is_whole: bool) -> object:
    """A piece from the middle tells most files apart. One that cannot be read is like no other."""
    try:
        with open(path, "rb", buffering=0) as file:
            if not is_whole:
                file.seek(max(os.fstat(file.fileno()).st_size - _PIECE_BYTES, 0) // 2)
            return xxhash.xxh3_128_intdigest(file.read(-1 if is_whole else _PIECE_BYTES))
    except OSError:
        return path
