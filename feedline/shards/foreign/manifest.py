"""What a set needs to know of each foreign tar, and the file that lists that for a folder."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.core.digest import digest
from feedline.core.errors import ShardError
from feedline.shards.foreign.suffixes import stem_of
from feedline.shards.format.schema import Schema, schema_from_json, schema_to_json
from feedline.shards.format.sidecar import Sidecar
from feedline.storage.folder import Folder

MANIFEST = "feedline-index.json"
_VERSION = 1


@dataclass(frozen=True)
class Summary:
    #: As it is stored, which may be zipped. None if its server does not tell.
    size: int | None
    nsamples: int
    tar_size: int
    tar_crc32c: int
    schema: Schema
    #: The stems that some sample has twice, and how many samples have each suffix.
    shared: list[str]
    counts: dict[str, int]

    @classmethod
    def of(cls, sidecar: Sidecar, size: int | None) -> "Summary":
        present = sidecar.members["block"] > 0
        stems = np.array([stem_of(suffix) for suffix in sidecar.schema])
        shared = [s for s in {*stems.tolist()} if (present[:, stems == s].sum(axis=1) > 1).any()]
        counts = dict(zip(sidecar.schema, present.sum(axis=0).tolist(), strict=True))
        content = len(present), sidecar.tar_size, sidecar.tar_crc32c
        return cls(size, *content, sidecar.schema, sorted(shared), counts)


@dataclass(frozen=True)
class Manifest:
    #: The folder of the tars, if that is not the manifest's own.
    of: str | None
    #: None for a tar that could not be indexed, which must not drop out of its set unseen.
    tars: dict[str, Summary | None]

    @classmethod
    def read(cls, folder: Folder, name: str = MANIFEST) -> "Manifest":
        shown, data = folder.show(name), folder.read(name)
        try:
            document = json.loads(data)
            if document["format_version"] > _VERSION:
                raise ShardError(f"{shown} is of a newer format. Upgrade Feedline.")
            if document["checksum"] != _checksum(document["tars"]):
                raise ValueError("its checksum does not match")
            tars = {
                tar: each and Summary(**each | {"schema": schema_from_json(each["schema"])})
                for tar, each in document["tars"].items()
            }
            return cls(document["of"], tars)
        except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
            raise ShardError(
                f"{shown} is damaged ({error}). Delete it, and run `feedline index` again."
            ) from None

    def publish(self, folder: Folder, name: str = MANIFEST) -> None:
        tars = {
            tar: each and vars(each) | {"schema": schema_to_json(each.schema)}
            for tar, each in sorted(self.tars.items())
        }
        document = {"format_version": _VERSION, "of": self.of, "checksum": _checksum(tars)}
        with folder.publishing(name) as file:
            file.write(json.dumps(document | {"tars": tars}, separators=(",", ":")).encode())


def _checksum(tars: Any) -> str:
    return digest(json.dumps(tars, separators=(",", ":")))
