"""``index.json``: the list of a set's shards, in a form that wids accepts too."""

import dataclasses
import json
import re
from dataclasses import dataclass
from typing import Any

import xxhash

from feedline.core import limits
from feedline.core.batch import Indices
from feedline.core.digest import digest
from feedline.core.errors import ShardError
from feedline.core.runs import run_starts
from feedline.core.runtime.locks import cached_property
from feedline.shards.format.schema import Schema, schema_from_json, schema_to_json
from feedline.storage.folder import Folder

INDEX_NAME = "index.json"
FORMAT_VERSION = 1
#: The entry of ``meta`` that lists what ``on_error="skip"`` has left out.
LEFT_OUT = "left_out"
#: In place of a plugin's name, for members that came from other tools' tars as they were.
OTHER_TOOL = "another tool"
SHARD_FILE = re.compile(r"shard-(\d{6,})\.(tar|idx)")
_OWN_HEADER = re.compile(rb"(?=\d{9,}\.[^\0]+\.\w).{136}0{11}", re.DOTALL)


def tar_name(number: int) -> str:
    return f"shard-{number:06d}.tar"


def sidecar_name(tar: str) -> str:
    return tar.removesuffix(".tar") + ".idx"


def is_own_tar(folder: Folder, name: str) -> bool:
    """By its name, and that of a first member with no time and no owner."""
    header = folder.read(name, 0, 512) if SHARD_FILE.fullmatch(name) else b""
    return bool(_OWN_HEADER.match(header)) and not any(header[265:329])


def key_width(sample_count: int) -> int:
    """How many digits the keys have in a set of this many samples."""
    return max(9, len(str(sample_count - 1)))


@dataclass(frozen=True, slots=True)
class ShardEntry:
    url: str
    nsamples: int
    filesize: int
    crc32c: int
    sidecar_crc32c: int
    #: Where each small column starts in the sidecar, and its checksum.
    columns: dict[str, tuple[int, int]]


_ENTRY = [field.name for field in dataclasses.fields(ShardEntry)]


@dataclass(frozen=True)
class Version:
    """How a set stood before an append."""

    shard_count: int
    schema: Schema
    meta: dict[str, Any]
    plan: str
    pipeline: str


@dataclass(frozen=True)
class Index:
    shards: list[ShardEntry]
    schema: Schema
    meta: dict[str, Any]
    plan: str
    pipeline: str
    written_by: str
    #: For each codec of a plugin that the set uses, the package that it came from.
    plugins: dict[str, str] = dataclasses.field(default_factory=dict)
    #: For each field that describes another, that other.
    derived: dict[str, str] = dataclasses.field(default_factory=dict)
    #: Oldest first. ``plan`` and ``pipeline`` are those of the latest write.
    earlier: tuple[Version, ...] = ()
    #: The place of each family of rows that its origins count in, through all versions.
    families: dict[int, int] = dataclasses.field(default_factory=dict)
    #: The identity of the source of its first write, if that had just one, and no other set.
    source: str | None = None

    @property
    def version(self) -> int:
        """The number of writes that it holds."""
        return len(self.earlier) + 1

    def at(self, version: int) -> "Index":
        """The set as it stood after that write, counted from 1."""
        if version == self.version:
            return self
        then = self.earlier[version - 1]
        return dataclasses.replace(
            self,
            shards=self.shards[: then.shard_count],
            schema=then.schema,
            meta=then.meta,
            plan=then.plan,
            pipeline=then.pipeline,
            earlier=self.earlier[: version - 1],
        )

    @cached_property
    def starts(self) -> Indices:
        """The index of each shard's first sample, and then the number of samples."""
        return run_starts([entry.nsamples for entry in self.shards])

    @property
    def writes(self) -> list[range]:
        """The shards that each version has added."""
        counts = [0, *(each.shard_count for each in self.earlier), len(self.shards)]
        return list(map(range, counts, counts[1:]))

    @property
    def tar_bytes(self) -> int:
        return sum(entry.filesize for entry in self.shards)

    @property
    def fingerprint(self) -> str:
        """Follows the content of the tars, and nothing else."""
        return digest(*(f"{s.nsamples} {s.filesize} {s.crc32c}" for s in self.shards))

    @cached_property
    def checksum(self) -> str:
        """Of what decides the samples. ``meta`` is left out, so that users may edit it."""
        rows = [
            [s.url, s.nsamples, s.filesize, s.crc32c, s.sidecar_crc32c, s.columns]
            for s in self.shards
        ]
        return _checksum_of([rows, schema_to_json(self.schema)])

    def to_bytes(self) -> bytes:
        document = {
            "__kind__": "wids-shard-index-v1",
            "wids_version": 1,
            "feedline": {
                "format_version": FORMAT_VERSION,
                "written_by": self.written_by,
                "pipeline": self.pipeline,
                "plan": self.plan,
                "fields": schema_to_json(self.schema),
                "meta": self.meta,
                **({"plugins": self.plugins} if self.plugins else {}),
                **({"derived": self.derived} if self.derived else {}),
                **({"source": self.source} if self.source else {}),
                **_earlier_to_json(self),
                **_families_to_json(self.families),
                "checksum": self.checksum,
            },
            "shardlist": [{name: getattr(entry, name) for name in _ENTRY} for entry in self.shards],
        }
        return json.dumps(document, separators=(",", ":")).encode() + b"\n"


def parse_index(document: Any, shown: str) -> Index:
    try:
        own = document["feedline"]
        if own["format_version"] > FORMAT_VERSION:
            raise ShardError(
                f"{shown} has shard format {own['format_version']}, and this Feedline reads up "
                f"to {FORMAT_VERSION}. Upgrade Feedline."
            )
        shards = [_entry(entry) for entry in document["shardlist"]]
        schema = schema_from_json(own["fields"])
        facts = own["meta"], own["plan"], own["pipeline"], own["written_by"]
        index = Index(
            shards,
            schema,
            *facts,
            dict(own.get("plugins", {})),
            dict(own.get("derived", {})),
            _earlier_from_json(own, schema),
            {int(family, 16): place for family, place in own.get("families", [])},
            own.get("source"),
        )
        stated = own["checksum"], own.get("earlier_checksum"), own.get("families_checksum")
        of_families = _families_to_json(index.families).get("families_checksum")
        if stated != (index.checksum, _earlier_checksum(index), of_families):
            raise ValueError("its checksum does not match")
        return index
    except (KeyError, TypeError, ValueError, AttributeError, SyntaxError) as error:
        raise ShardError(
            f"{shown} is damaged ({error!r}). Restore it from a copy, or delete it and run the "
            "same write again."
        ) from error


def _families_to_json(families: dict[int, int]) -> dict[str, Any]:
    rows = [[f"{family:x}", place] for family, place in families.items()]
    return {"families": rows, "families_checksum": _checksum_of(rows)} if rows else {}


def _earlier_to_json(index: Index) -> dict[str, Any]:
    """A version's fields and meta may be large, so they are left out if the next has the same."""
    entries = []
    for number, then in enumerate(index.earlier, 1):
        after = index.earlier[number] if number < len(index.earlier) else index
        entry: dict[str, Any] = {
            "shards": then.shard_count,
            "plan": then.plan,
            "pipeline": then.pipeline,
        }
        if then.schema != after.schema:
            entry["fields"] = schema_to_json(then.schema)
        if then.meta != after.meta:
            entry["meta"] = then.meta
        entries.append(entry)
    return {"earlier": entries, "earlier_checksum": _earlier_checksum(index)} if entries else {}


def _earlier_from_json(own: dict[str, Any], schema: Schema) -> tuple[Version, ...]:
    versions, meta = [], own["meta"]
    for entry in reversed(own.get("earlier", [])):
        schema = schema_from_json(entry["fields"]) if "fields" in entry else schema
        meta = entry.get("meta", meta)
        versions.append(Version(entry["shards"], schema, meta, entry["plan"], entry["pipeline"]))
    return tuple(reversed(versions))


def _earlier_checksum(index: Index) -> str | None:
    """Apart from ``checksum``, so that a reader that knows no versions opens the whole set."""
    rows = [[each.shard_count, each.plan, schema_to_json(each.schema)] for each in index.earlier]
    return _checksum_of(rows) if rows else None


def _checksum_of(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value, separators=(",", ":")).encode())


def _entry(entry: dict[str, Any]) -> ShardEntry:
    numbers = [entry[key] for key in ("nsamples", "filesize", "crc32c", "sidecar_crc32c")]
    columns = {name: (start, checksum) for name, (start, checksum) in entry["columns"].items()}
    every = [*numbers, *(number for pair in columns.values() for number in pair)]
    if not SHARD_FILE.fullmatch(entry["url"]) or any(type(n) is not int or n < 0 for n in every):
        raise ValueError(f"bad entry for {entry['url']}")
    return ShardEntry(entry["url"], numbers[0], numbers[1], numbers[2], numbers[3], columns)


def read_document(folder: Folder, name: str) -> Any:
    data = folder.read(name, 0, None if folder.is_remote else limits.INDEX_BYTES + 1)
    if len(data) > limits.INDEX_BYTES:
        raise ShardError(
            f"{folder.show(name)} is larger than {limits.INDEX_BYTES:,} bytes, the limit for an "
            "index. Check the path, or split the set."
        )
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ShardError(
            f"{folder.show(name)} is damaged ({error}). Restore it from a copy."
        ) from None
