"""Handing a pipeline to the shard writer."""

import functools
import os
from collections.abc import Mapping
from pathlib import Path

from feedline.core.errors import ShardError, UsageError, whole_number
from feedline.pipelines.lineage import Lineage
from feedline.pipelines.nodes.node import Node
from feedline.pipelines.nodes.source import SourceNode
from feedline.pipelines.reading import read_at, shared_request, thread_count
from feedline.plugins.codecs.chain import Codecs
from feedline.shards.set_writer import Samples, SetWriter


def write(
    node: Node,
    lineage: Lineage,
    dest: str | os.PathLike[str],
    samples_per_shard: int | None,
    codecs: Mapping[str, str],
    workers: int | None,
    overwrite: bool,
) -> None:
    if "://" in os.fspath(dest):
        raise UsageError("shards are written to a local folder, not to a URL")
    folder = Path(dest).expanduser().absolute()
    if samples_per_shard is not None:
        samples_per_shard = whole_number("samples_per_shard", samples_per_shard)
    _refuse_to_replace_input(node, folder)
    threads = thread_count(node.running(), workers)
    with shared_request(node.running(), threads, for_storage=True) as request:
        samples = Samples(
            count=node.size,
            read=functools.partial(read_at, node, request=request),
            name_sample=node.name_sample,
            description=lineage.text,
            identity=lineage.order,
            meta=node.meta,
            suggested_codecs=node.preferred_codecs,
            row_wise=all(each.row_wise for each in node.running()),
        )
        SetWriter(samples, codecs, samples_per_shard, Codecs()).write(folder, threads, overwrite)


def _refuse_to_replace_input(node: Node, folder: Path) -> None:
    sources = [each.adapter.source for each in node.walk() if isinstance(each, SourceNode)]
    for read_from in filter(None, (getattr(source, "shard_folder", None) for source in sources)):
        if folder.exists() and read_from.exists() and folder.samefile(read_from):
            raise ShardError(
                f"{folder} is the shard set that this pipeline reads. Write to another folder."
            )
