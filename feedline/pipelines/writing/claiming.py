"""Settling the plan of a write with what its folder holds already."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from feedline.contract.hooks import PROJECT
from feedline.contract.registry import registry
from feedline.contract.secrets import masked
from feedline.core.errors import ShardError
from feedline.pipelines.writing.codec_choice import CodecChoice
from feedline.shards.format.index import Index
from feedline.shards.format.sidecar import Sidecar
from feedline.shards.writing.destination import Destination
from feedline.shards.writing.planning import Plan, Samples
from feedline.storage import urls
from feedline.storage.folder import Folder
from feedline.storage.stores import Stores


def destination(dest: str | os.PathLike[str], storage_options: Mapping[str, Any] | None) -> Folder:
    return Stores(storage_options).folder(urls.checked(dest))


def refuse_to_replace_input(read_from: Iterable[str], folder: Folder) -> None:
    def place(url: str) -> str:
        return urls.redacted(url).rstrip("/") if urls.is_remote(url) else os.path.realpath(url)

    if place(folder.url) in map(place, read_from):
        raise ShardError(
            f"{folder} is the shard set that this pipeline reads. Write to another folder."
        )


def codec_packages() -> dict[str, str]:
    return {e.name: e.package for e in registry().entries("codec") if e.package != PROJECT}


def claim(
    folder: Folder,
    samples: Samples,
    choice: CodecChoice,
    samples_per_shard: int | None,
    overwrite: bool,
) -> Plan:
    """The plan to write by. Nothing is touched until the first samples have been encoded."""
    place = Destination(folder)
    with place.refusals_as_differences(lambda: not overwrite and place.begun() is not None):
        plan = Plan(samples, choice, samples_per_shard)
    found = place.claim(overwrite)
    if found is not None and not plan.continues(found.plan):
        raise place.occupied(_which_set(found, samples.description))
    return plan


def _which_set(found: Index | Sidecar, description: str) -> str:
    if isinstance(found, Sidecar):
        return "that is unfinished"
    if masked(found.pipeline) == description:
        return "written with other data, codecs or samples_per_shard"
    return f"written by {masked(found.pipeline)}"
