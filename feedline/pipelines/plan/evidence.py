"""Whether a pipeline's data or code has changed: as a write asks that, and as a state does."""

import collections
import hashlib
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

import xxhash

from feedline.contract.secrets import is_built_in
from feedline.contract.values.digests import MOST_BYTES, Digests
from feedline.contract.values.evidence import Evidence
from feedline.core.batch import Batch
from feedline.core.digest import digest
from feedline.core.runtime.parallel import for_each
from feedline.pipelines.nodes.source import SourceNode
from feedline.pipelines.plan.node import Node, Order, walk
from feedline.pipelines.plan.reading import read_in_chunks
from feedline.pipelines.plan.tree import running, sources_among
from feedline.shards.writing.notes import Grounds
from feedline.storage.cache.disk_cache import DiskCache
from feedline.storage.paths import file_times

# Opening a file costs about as much as reading this many bytes.
_LEAST_FILE_BYTES = 2**16


def grounds_of(node: Node, name: Iterable[str]) -> Grounds:
    """Taken before any sample is read, since code may keep count as it runs."""
    evidence, parts = Evidence(), [*name]
    for each in dict.fromkeys(running(node)):
        if sources := sources_among([each]):
            parts += _of_source(sources[0], evidence)
        elif each.traits.holds:
            parts += (
                digest(*_of_batch(batch))
                for batch in read_in_chunks(each, range(each.size), fixed=True, skips_bad=True)
            )
        else:
            parts += map(evidence.of_plugin, each.traits.code.objects)
    code = digest(*sorted(evidence.code))
    return Grounds(code, digest(*parts) if evidence.is_complete else None)


def _of_batch(batch: Batch) -> list[str]:
    return [*batch, *map(Evidence().of, batch.values())]


def _of_source(source: SourceNode, evidence: Evidence) -> Iterator[str]:
    adapter, traits = source.adapter, source.adapter.traits
    evidence.is_complete &= not traits.changes_unseen
    for each in adapter.inputs(portable=False):
        yield evidence.of_file(each) if isinstance(each, os.PathLike) else evidence.of(each)
    if not (traits.inputs or adapter.stated("fingerprint") is not None):
        yield evidence.of_plugin(adapter.source)
        return
    # It vouches for its data, however it gets at that, but not for its code.
    own = Evidence(constants_only=True)
    yield own.of_plugin(type(adapter.source))
    evidence.code |= own.code
    given = {} if is_built_in(type(adapter.source)) else getattr(adapter.source, "__dict__", {})
    for each in filter(callable, given.values()):
        if getattr(each, "__self__", None) is not adapter.source:
            yield evidence.of(each)


def contents_of(node: Node) -> dict[str, str]:
    """Digests of what decides which sample stands where, each under a name for what it covers.

    A state is held to those that it has too. None follows the machine, or holds any text.
    """
    found: dict[str, str] = {}
    counts: collections.Counter[str] = collections.Counter()
    for each in walk(node):
        name, parts = type(each).__name__, {}
        if sources := sources_among([each]):
            name = sources[0].identity
            parts = {**sources[0].tables, "inputs": _of_inputs(sources[0])}
        elif each.traits.order is Order.DRAWN and not each.traits.stage:
            evidence = Evidence(constants_only=True)
            for function in each.traits.code.objects:
                evidence.of_plugin(function)
            if evidence.code:  # Each version of Python has its own bytecode.
                parts = {str(sys.version_info[:2]): digest(*sorted(evidence.code))}
        counts[name] += 1
        found |= {digest(name, str(counts[name]), p)[:8]: d for p, d in parts.items() if d}
    return found


def _of_inputs(source: SourceNode) -> str:
    inputs = list(source.adapter.inputs(portable=True))
    files = [each for each in inputs if isinstance(each, os.PathLike)]
    values = [each for each in inputs if not isinstance(each, os.PathLike)]
    return digest(*map(Digests().of, values), _of_files(files)) if inputs else ""


def _of_files(files: list[Any]) -> str:
    """By content, since a copy has other times. Beyond a limit, by all sizes and some contents."""
    if not files:
        return ""
    times = list(map(file_times, files))
    sizes = [each.size if each else -1 for each in times]
    step = 1 + sum(max(size, _LEAST_FILE_BYTES) for size in sizes) // MOST_BYTES
    read = [
        f for f, size in zip(files[::step], sizes[::step], strict=True) if 0 < size < MOST_BYTES
    ]

    def make(entry: BinaryIO) -> None:
        entry.write(digest(str(sizes), *for_each("Hashing files", _content, read)).encode())

    stamp = digest(*(f"{file} {each}" for file, each in zip(files, times, strict=True)))
    return bytes(DiskCache("indexes").get(f"contents {stamp}", make)).decode()


def _content(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return str(hashlib.file_digest(file, xxhash.xxh3_64).hexdigest())
    except OSError:  # Reading its sample will say why.
        return ""
