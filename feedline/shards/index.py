"""``index.json``: the list of a set's shards, in a form that wids accepts too."""

import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from feedline.core.digest import digest
from feedline.core.errors import ShardError
from feedline.shards.schema import Schema, schema_from_json, schema_to_json

INDEX_NAME = "index.json"
FORMAT_VERSION = 1
SHARD_FILE = re.compile(r"shard-(\d{6,})\.(tar|idx)")


def tar_name(number: int) -> str:
    return f"shard-{number:06d}.tar"


def sidecar_name(tar: str) -> str:
    return tar.removesuffix(".tar") + ".idx"


@dataclass(frozen=True, slots=True)
class ShardEntry:
    url: str
    nsamples: int
    filesize: int
    crc32c: int
    sidecar_crc32c: int


@dataclass(frozen=True)
class Index:
    shards: list[ShardEntry]
    schema: Schema
    meta: dict[str, Any]
    plan: str
    pipeline: str
    written_by: str

    @property
    def fingerprint(self) -> str:
        """Follows the content of the tars, and nothing else."""
        return digest(*(f"{s.nsamples} {s.filesize} {s.crc32c}" for s in self.shards))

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
            },
            "shardlist": [asdict(entry) for entry in self.shards],
        }
        return json.dumps(document, indent=1).encode() + b"\n"


def read_index(folder: Path) -> Index:
    path = folder / INDEX_NAME
    try:
        document = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        raise ShardError(_why_no_index(folder)) from None
    except (OSError, ValueError) as error:
        raise ShardError(f"{path} cannot be read ({error}). Restore it from a copy.") from error
    if not isinstance(document, dict) or "feedline" not in document:
        raise ShardError(f"{path} was not written by Feedline, so {folder} is not a shard set.")
    try:
        own = document["feedline"]
        if own["format_version"] > FORMAT_VERSION:
            raise ShardError(
                f"{folder} has shard format {own['format_version']}, and this Feedline reads up "
                f"to {FORMAT_VERSION}. Upgrade Feedline."
            )
        shards = [_entry(entry) for entry in document["shardlist"]]
        schema = schema_from_json(own["fields"])
        return Index(shards, schema, own["meta"], own["plan"], own["pipeline"], own["written_by"])
    except (KeyError, TypeError, ValueError) as error:
        raise ShardError(f"{path} is damaged ({error!r}). Restore it from a copy.") from error


def _entry(entry: dict[str, Any]) -> ShardEntry:
    numbers = [entry[key] for key in ("nsamples", "filesize", "crc32c", "sidecar_crc32c")]
    if not SHARD_FILE.fullmatch(entry["url"]) or any(type(n) is not int or n < 0 for n in numbers):
        raise ValueError(f"bad entry for {entry['url']}")
    return ShardEntry(entry["url"], *numbers)


def _why_no_index(folder: Path) -> str:
    if not folder.exists():
        return f"there is no shard set at {folder}: it does not exist."
    if not folder.is_dir():
        return f"{folder} is a file. Give the folder that holds {INDEX_NAME}."
    if any(folder.glob("shard-*.idx")):
        return f"the shard set at {folder} is unfinished. Run the same write again to finish it."
    inside = sorted(path.parent.name for path in folder.glob(f"*/{INDEX_NAME}"))
    hint = f" There are sets inside it: {', '.join(inside)}." if inside else ""
    return f"there is no shard set at {folder}: it has no {INDEX_NAME}.{hint}"
