"""Settling the plan of a write with what its folder holds already."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from feedline.contract.hooks import PROJECT
from feedline.contract.registry import registry
from feedline.contract.secrets import masked
from feedline.core.errors import RefusedError, SampleError, ShardError, UnreachableError, UsageError
from feedline.core.runtime.parallel import Stopped, stoppable
from feedline.pipelines.plan.calls import Built, Lineage
from feedline.pipelines.writing.codec_choice import CodecChoice
from feedline.shards.format.index import Index
from feedline.shards.format.sidecar import Sidecar
from feedline.shards.writing.destination import BusyError, Destination, Mark, OtherSetError
from feedline.shards.writing.planning import Plan, Samples
from feedline.shards.writing.set_writer import explaining_failures
from feedline.storage import urls
from feedline.storage.folder import Folder
from feedline.storage.remote.stores import Stores

_CLEANING_SECONDS = 2
#: The folders that a pipeline reads, each with its storage options.
Inputs: TypeAlias = Mapping[str, Mapping[str, Any] | None]


def destination(
    dest: str | os.PathLike[str], storage_options: Mapping[str, Any] | None, timeout: float | None
) -> Folder:
    return Stores(storage_options, timeout).folder(urls.checked(dest))


def refuse_to_replace_input(inputs: Inputs, folder: Folder) -> None:
    def place(url: str) -> str:
        return urls.shown(url).rstrip("/") if urls.is_remote(url) else os.path.realpath(url)

    if place(folder.url) in map(place, inputs):
        raise _is_input(folder)


def _is_input(folder: Folder) -> ShardError:
    return ShardError(
        f"{folder} is the shard set that this pipeline reads. Write to another folder."
    )


def _mark_appears_in(inputs: Inputs, mark: Mark) -> bool:
    """Whether the destination is one of the inputs, however the two are spelled or mounted."""
    places = {urls.split_query(url)[0]: (url, options) for url, options in inputs.items()}
    for url, options in places.values():
        with contextlib.suppress(RefusedError, UsageError):
            if Stores(options).folder(url).exists(mark.name):
                return True
    return False


def codec_packages() -> dict[str, str]:
    return {e.name: e.package for e in registry().entries("codec") if e.package != PROJECT}


@dataclass(frozen=True)
class Settings:
    samples_per_shard: int | None
    overwrite: bool
    inputs: Inputs
    #: For an append, the set as it stood before.
    base: Index | None = None


@dataclass(frozen=True)
class Claim:
    folder: Folder
    plan: Plan
    mark: Mark
    #: Whether the folder held a part of this set already.
    continues: bool


@contextlib.contextmanager
def claimed(
    folder: Folder, lineage: Lineage, samples: Samples, choice: CodecChoice, settings: Settings
) -> Iterator[Claim]:
    """The folder and the plan. Nothing is touched until the first samples have been encoded."""
    place, overwrite = Destination(folder), settings.overwrite

    def check_contents() -> Index | Sidecar | None:
        found = place.inspect(overwrite)
        if isinstance(found, Index) and not overwrite:
            if found.earlier and not samples.count:  # A stream might run on into later shards.
                raise place.occupied("that has been appended to")
            found = (
                found.at(plan.version) if found.version >= plan.version else place.unlisted(found)
            )
        if found is not None and not overwrite and found.plan != plan.name:
            from feedline.migrations.sets import earlier_plan_names

            if found.plan not in earlier_plan_names(lineage, plan.settings, plan.base):
                raise place.occupied(_which_set(found, samples.description))
            plan.name = found.plan
        return found

    with explaining_failures(folder):
        plan = Plan(samples, choice, settings.samples_per_shard, settings.base)
        check_contents()
        mark = Mark(folder, plan.work)
        try:
            if not mark.take_folder(overwrite):
                raise place.occupied(
                    "that another process is writing, or was killed while writing", BusyError
                )
            # A rival may have come and gone meanwhile.
            found = check_contents()
            if overwrite and place.names():
                if _mark_appears_in(settings.inputs, mark):
                    raise _is_input(folder)
                place.clear()
            yield Claim(folder, plan, mark, found is not None and not overwrite)
        except BaseException as error:
            # Leaving the mark behind costs less than waiting again for a store that is down.
            if not (folder.is_remote and isinstance(error, UnreachableError)):
                _remove_briefly(mark)
            raise
        mark.remove()


def written_unless_there(
    write: Callable[[], int | None],
    built: Built[Any],
    folder: Folder,
    codecs: Mapping[str, str],
    settings: Settings,
) -> int | None:
    """The version that a set's first write gives. It may be there already, in other bytes."""
    try:
        return write()
    except (OtherSetError, SampleError):  # Its values may be ones that are refused today.
        from feedline.migrations.sets import was_written

        if settings.overwrite or not was_written(built, folder, settings.samples_per_shard, codecs):
            raise
    return 1


def _remove_briefly(mark: Mark) -> None:
    """Gives up after a short wait, so that a silent store cannot hold up Ctrl-C."""
    timer = threading.Timer(_CLEANING_SECONDS, (stopping := threading.Event()).set)
    timer.start()
    try:
        with contextlib.suppress(Stopped, Exception):
            stoppable(mark.remove, stopping)()
    finally:
        timer.cancel()


def _which_set(found: Index | Sidecar, description: str) -> str:
    if isinstance(found, Sidecar):
        return "that is unfinished"
    if masked(found.pipeline) == description:
        return "written with other data, codecs or samples_per_shard"
    return f"written by {masked(found.pipeline)}"
