"""Handing a pipeline to the shard writer: here, as one part of many, or on Ray."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from feedline.contract.request import FOR_STORAGE, Request
from feedline.contract.values.pictures import PICTURE_MODES
from feedline.core.checking import whole_number
from feedline.core.errors import ShardError, UsageError, unknown, warn
from feedline.core.runtime.launchers import array_launch, number_in, task_launch, training_launch
from feedline.pipelines.plan.calls import Built
from feedline.pipelines.plan.derived import warn_of_stale_fields
from feedline.pipelines.plan.node import Node, walk
from feedline.pipelines.plan.reading import read_at, shared_request, thread_count
from feedline.pipelines.plan.tree import code_of, name_sample, sources_among
from feedline.pipelines.writing.appending import append_to, check_classes, meta_to_store
from feedline.pipelines.writing.claiming import (
    Claim,
    Inputs,
    Settings,
    claimed,
    codec_packages,
    refuse_to_replace_input,
    written_unless_there,
)
from feedline.pipelines.writing.codec_choice import CodecChoice
from feedline.pipelines.writing.on_ray import write_on_ray
from feedline.shards.format.index import Index
from feedline.shards.writing.destination import Destination
from feedline.shards.writing.planning import Samples
from feedline.shards.writing.set_writer import SetWriter, explaining_failures
from feedline.storage.folder import Folder


@dataclass(frozen=True)
class Job:
    """All that a machine needs to write any part of a set."""

    built: Built[Node]
    claim: Claim

    @contextlib.contextmanager
    def writer(self, threads: int = 0) -> Iterator[SetWriter]:
        with (
            shared_request(code_of(self.built.node), threads, FOR_STORAGE) as request,
            explaining_failures(self.claim.folder),
        ):
            samples, claim = _samples(self.built, request), self.claim
            yield SetWriter(samples, claim.plan, claim.folder, claim.mark)


@dataclass(frozen=True)
class Division:
    """The arguments of ``Pipeline.write`` that say who writes what."""

    part: Any
    executor: str | None
    workers: int | None
    ray_options: Mapping[str, Any] | None


def write_pipeline(
    built: Built[Node],
    folder: Folder,
    samples_per_shard: int | None,
    codecs: Mapping[str, str],
    overwrite: bool,
    append: bool,
    division: Division,
) -> int | None:
    """The version of the set that ends with these samples; None while other parts are missing."""
    if overwrite and append:
        raise UsageError("give append= to keep the set that is there, or overwrite= to replace it")
    part, executor, workers = division.part, division.executor, division.workers
    if executor not in (None, "ray"):
        raise unknown("executor", executor, ["ray"], "write()")
    if division.ray_options is not None and not executor:
        raise UsageError("ray_options= is used only with executor='ray'. Give both or neither.")
    number, parts = checked_part(part)
    if part is not None and (overwrite or executor):
        raise UsageError(
            "part= goes with neither overwrite= nor executor=: one part would remove what "
            "another has just written. Remove the old set before starting the parts."
        )
    if workers is not None:
        whole_number("workers", workers, least=0)
    node, records = built.node, built.facts.records
    settings = Settings(samples_per_shard, overwrite, folders_read_by(node))
    refuse_to_replace_input(settings.inputs, folder)
    built.facts.stored()  # A meta that cannot be stored should not wait for the last shard.
    warn_of_stale_fields(node, records.derivations())

    def write(choice: CodecChoice, base: Index | None) -> int | None:
        attempt = functools.partial(write_after, choice, base)
        return attempt() if base else written_unless_there(attempt, built, folder, codecs, settings)

    def write_after(choice: CodecChoice, base: Index | None) -> int | None:
        threads = 0 if executor else thread_count(code_of(node), workers)
        after_base = replace(settings, base=base)
        with (
            claimed(folder, built.lineage, _samples(built), choice, after_base) as claim,
            (job := Job(built, claim)).writer(threads) as writer,
        ):
            if base:
                check_classes(base, built.facts)
            if executor:
                write_on_ray(job, node, writer.shard_count, workers, division.ray_options or {})
            else:
                most = claim.plan.most_threads if workers is None else threads
                writer.write_part(number, parts, min(threads, most))
            is_whole = writer.publish(parts if part is not None else 0)
        if writer.kept_shards or (executor and claim.continues):
            _warn_if_code_may_have_changed(node, folder, append)
        return claim.plan.version if is_whole else None

    choice = CodecChoice(codecs, {name: r.codec for name, r in records.items() if r.codec})
    with explaining_failures(folder):
        index = Destination(folder).index() if append else None
    version = append_to(index, write, choice, node.size, folder) if index else write(choice, None)
    if version is None and part is None:
        raise ShardError(
            f"shards are missing from {folder} after writing them. Every worker must see the same "
            "folder: use a shared file system or an object store."
        )
    return version


def _warn_if_code_may_have_changed(node: Node, folder: Folder, append: bool) -> None:
    """Only a few samples of each shard that was kept have been made again."""
    objects = (each for part in walk(node) for each in part.traits.code.objects if each is not None)
    homes = (getattr(each, "__module__", None) or "" for each in objects)
    may_differ = any(each.adapter.traits.changes_unseen for each in sources_among(walk(node)))
    if may_differ or not all(home.startswith("feedline.") for home in homes):
        remedy = "give overwrite=True (--overwrite)"
        if append:
            remedy = "write a new set: these samples are not appended a second time"
        warn(
            f"The shards that were in {folder} already are kept. Feedline cannot tell whether your "
            f"own code or data has changed since they were written. If it has, {remedy}."
        )


def _samples(built: Built[Node], request: Request = FOR_STORAGE) -> Samples:
    node, derivations = built.node, built.facts.records.derivations()
    return Samples(
        count=node.size,
        read=functools.partial(read_at, node, request=request),
        name_sample=functools.partial(name_sample, node),
        description=built.lineage.shown_text,
        name=built.lineage.name,
        meta=functools.partial(meta_to_store, built.facts),
        modes=PICTURE_MODES,
        row_wise=code_of(node).row_wise,
        plugins=codec_packages(),
        derived={name: each.field for name, each in derivations.items()},
    )


def folders_read_by(node: Node) -> Inputs:
    sources = sources_among(walk(node))
    return {
        url: options for s in sources for url, options in (s.adapter.traits.folders or {}).items()
    }


def checked_part(part: Any) -> tuple[int, int]:
    if part is None:
        return 0, 1
    if part == "auto":
        part = _launched_part()
    if isinstance(part, str) or not hasattr(part, "__len__") or len(part) != 2:
        raise UsageError(f"part must be (i, n) or 'auto', not {part!r}")
    number = whole_number("the i of part", part[0], None)
    parts = whole_number("the n of part", part[1])
    if not 0 <= number < parts:
        raise UsageError(f"there is no part {number} of {parts}: they count from 0 to {parts - 1}")
    return number, parts


def _launched_part() -> tuple[int | None, int]:
    """The innermost launcher that has started several processes divides the work."""
    inner = [each for each in (training_launch(), task_launch()) if each]
    if several := [each for each in inner if each.world_size > 1]:
        if (number_in("SLURM_ARRAY_TASK_COUNT") or 0) > 1:
            warn(
                f"part='auto' divides this set between the {several[0].world_size} processes of "
                f"{several[0].launcher}, so each job of the Slurm array writes a whole set. If the "
                "jobs are to share one, give part=(job * ranks + rank, jobs * ranks)."
            )
        return several[0].rank, several[0].world_size
    if array := array_launch():
        return array.rank, array.world_size
    if not inner:
        raise UsageError(
            "part='auto' needs torchrun, srun, mpirun or a Slurm array. Give part=(i, n)."
        )
    return 0, 1
