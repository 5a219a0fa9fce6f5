"""Settling the plan of a write with what its folder holds already."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from feedline.contract.facts import Facts
from feedline.contract.hooks import PROJECT
from feedline.contract.numbering import aligned
from feedline.contract.registry import registry
from feedline.contract.secrets import masked
from feedline.contract.values.pictures import PICTURE_MODES
from feedline.core.errors import (
    RefusedError,
    SampleError,
    ShardError,
    UnreachableError,
    UsageError,
    listing,
    warn,
)
from feedline.core.runtime.parallel import Stopped, stoppable
from feedline.kernels.origins import LOT_COLUMN
from feedline.pipelines.plan.calls import Built, Lineage
from feedline.pipelines.writing.encoding import CodecChoice
from feedline.shards.format.index import LEFT_OUT, Index
from feedline.shards.format.sidecar import Sidecar
from feedline.shards.writing.destination import BusyError, Destination, Mark, OtherSetError
from feedline.shards.writing.notes import Grounds
from feedline.shards.writing.planning import Plan, Samples
from feedline.shards.writing.set_writer import SetWriter, explaining_failures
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


@dataclass(frozen=True)
class Write:
    """What a pipeline's call of ``write`` and a stream's have in common."""

    built: Built[Any]
    inputs: Inputs
    folder: Folder
    samples_per_shard: int | None
    codecs: Mapping[str, str]
    overwrite: bool
    #: A stream has none, and is always compared.
    grounds: Grounds = Grounds("", None)  # noqa: RUF009

    def refuse_to_replace_input(self) -> None:
        def place(url: str) -> str:
            return urls.shown(url).rstrip("/") if urls.is_remote(url) else os.path.realpath(url)

        if place(self.folder.url) in map(place, self.inputs):
            raise _is_input(self.folder)

    def samples(self, **reading: Any) -> Samples:
        """``reading`` has those members of ``Samples`` that differ for a stream."""
        lineage, facts = self.built.lineage, self.built.facts
        codecs = registry().entries("codec")
        return Samples(
            **reading,
            description=lineage.stored_text,
            grounds=self.grounds,
            name=lineage.name,
            meta=functools.partial(_meta_to_store, facts),
            modes=PICTURE_MODES,
            plugins={each.name: "" if each.package == PROJECT else each.package for each in codecs},
            derived={name: each.field for name, each in facts.records.derivations().items()},
        )

    def check_parts_agree(self, index: Index) -> None:
        """Before an append. The parts of two splits that differ must not go into one set."""
        if "split" in self.built.lineage.kinds and LOT_COLUMN not in index.shards[-1].columns:
            from feedline.migrations.sets import refuse_part_of_new_split

            refuse_part_of_new_split(index, self.built.lineage)

    def unless_there(self, attempt: Callable[[], int | None]) -> int | None:
        """The version that a set's first write gives. It may be there already, in other bytes."""
        try:
            return attempt()
        except (OtherSetError, SampleError) as error:
            # The set may hold values that cannot be stored today, but none that cannot be read.
            if self.overwrite or (isinstance(error, SampleError) and error.stage != "write"):
                raise
            from feedline.migrations.sets import was_written

            settings = self.samples_per_shard, self.codecs, self.grounds
            if not was_written(self.built, self.folder, *settings):
                raise
        return 1

    @contextlib.contextmanager
    def claimed(
        self, samples: Samples, choice: CodecChoice, base: Index | None = None
    ) -> Iterator[SetWriter]:
        """A writer that has the folder. Nothing is touched until the first samples are encoded.

        For an append, ``base`` is the set as it stood before.
        """
        folder, place, overwrite = self.folder, Destination(self.folder), self.overwrite
        with explaining_failures(folder):
            plan = Plan(samples, choice, self.samples_per_shard, base)
            finished = self._check_contents(place, plan)
            mark = Mark(folder, plan.name, plan.work, finished)
            try:
                if not mark.take_folder(overwrite):
                    raise place.occupied(
                        "that another process is writing, or was killed while writing with other "
                        "data or code",
                        BusyError,
                    )
                # A rival may have come and gone meanwhile.
                self._check_contents(place, plan)
                if overwrite and place.names():
                    if _mark_appears_in(self.inputs, mark):
                        raise _is_input(folder)
                    place.clear()
                yield SetWriter(plan, folder, mark)
            except BaseException as error:
                # Leaving the mark behind costs less than waiting again for a store that is down.
                if not (folder.is_remote and isinstance(error, UnreachableError)):
                    _remove_briefly(mark)
                raise
            mark.remove()

    def _check_contents(self, place: Destination, plan: Plan) -> set[str]:
        """Refuses a folder with another set. Returns the plans of the finished writes there."""
        found, finished = place.inspect(self.overwrite), set()
        if self.overwrite:
            return set()
        if isinstance(found, Index):
            finished = {found.plan, *(each.plan for each in found.earlier)}
            if found.earlier and not plan.samples.count:  # A stream might run on into later shards.
                raise place.occupied("that has been appended to")
            is_listed = found.version >= plan.version
            found = found.at(plan.version) if is_listed else place.unlisted(found)
        if found is not None and found.plan != plan.name:
            from feedline.migrations.sets import earlier_plan_names

            if found.plan not in earlier_plan_names(self.built.lineage, plan.settings, plan.base):
                raise place.occupied(
                    _which_set(found, self.built.lineage), may_append=isinstance(found, Index)
                )
            plan.name = found.plan
        if isinstance(found, Index) and LOT_COLUMN not in found.shards[-1].columns:
            from feedline.migrations.sets import earlier_origin_columns

            plan.origin_columns = earlier_origin_columns(self.built)
        return finished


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


def _remove_briefly(mark: Mark) -> None:
    """Gives up after a short wait, so that a silent store cannot hold up Ctrl-C."""
    timer = threading.Timer(_CLEANING_SECONDS, (stopping := threading.Event()).set)
    timer.start()
    try:
        with contextlib.suppress(Stopped, Exception):
            stoppable(mark.remove, stopping)()
    finally:
        timer.cancel()


def _which_set(found: Index | Sidecar, lineage: Lineage) -> str:
    if isinstance(found, Sidecar):
        return "that is unfinished, and has other data, steps, codecs or samples_per_shard"
    if masked(found.pipeline) in (lineage.stored_text, lineage.shown_text):
        return "written with other data, codecs or samples_per_shard"
    return f"written by {masked(found.pipeline)}"


def _meta_to_store(facts: Facts, before: dict[str, Any] | None) -> dict[str, Any]:
    """For a set that ends with some samples. ``before`` is its ``meta`` without them."""
    if before is None:
        return facts.stored()
    if left_out := [*before.get(LEFT_OUT, ()), *facts.meta.get(LEFT_OUT, ())]:
        before, facts = before | {LEFT_OUT: left_out}, facts.given({LEFT_OUT: left_out})
    parts = [each.facts for each in aligned([Facts().given(before), facts])]
    whole = Facts.of_parts(parts)
    if disputed := [name for name in parts[1].lost_in(whole) if name in before]:
        warn(
            f"The appended samples have other {listing(disputed)} in their meta than the set, so "
            "the grown set has none. Say what holds for all with with_meta()."
        )
    return whole.stored()
