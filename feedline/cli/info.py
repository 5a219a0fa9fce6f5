"""``feedline info`` and ``feedline preview``."""

import collections
import math
import re
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import feedline as fl
from feedline.cli.data import (
    Arguments,
    AsJson,
    Source,
    build,
    opened_shards,
    shard_index,
)
from feedline.cli.output import bar, complain, console, counted, print_json, print_table, say
from feedline.contract.fields import Field
from feedline.contract.secrets import masked
from feedline.core.digest import dtype_text
from feedline.core.errors import UsageError, size_text
from feedline.core.serialising import to_json
from feedline.storage.blocks import SampleStore, needs_whole_blocks

_LONGEST_META = 70
_LARGEST_CHEAP_COLUMN, _LARGEST_SCAN = 2**24, 1000
_MOST_MASKS, _MOST_PIXELS, _USUAL_SIDE = 5000, 2**26, 512
_MOST_CLASSES_SHOWN = 30
_CLASS_FIELDS = ("label", "cls")
_SHEET = Path("sheet.png")


def info(source: Source, arguments: Arguments = None, as_json: AsJson = False) -> None:
    """Show the size, fields, classes and origin of some data."""
    data = build(source, arguments)
    report = _report(data)
    if as_json:
        return print_json(report | {"meta": data.meta})
    _show(report, data.meta)


def _report(data: Any) -> dict[str, Any]:
    is_pipeline, index = isinstance(data, fl.Pipeline), shard_index(data)
    report = {
        "samples": len(data) if is_pipeline else None,
        "pipeline": data._built.lineage.shown_text,
    }
    source = opened_shards(data)
    unreadable = source.unreadable_fields() if source else {}
    for reason in unreadable.values():
        complain(f"Warning: {reason}")
    readable = [name for name in (source.fields if source else ()) if name not in unreadable]
    layouts = {}
    if readable or not unreadable:
        layouts = (data.apply("select", fields=readable) if unreadable else data).fields
    report["fields"] = {
        name: _layout_report(each.dtype, each.shape) for name, each in layouts.items()
    }
    if index:
        report |= {"shards": len(index.shards), "bytes": index.tar_bytes}
        report |= {} if source and source.is_size_known else {"is_size_estimated": True}
        report |= {"pipeline": masked(index.pipeline), "written_by": index.written_by}
        report |= {"version": index.version} if index.earlier else {}
        for name in unreadable:  # The index still describes them.
            stated = index.schema[name]
            report["fields"][name] = _layout_report(stated.dtype or "unknown", stated.shape)
        for name in report["fields"].keys() & index.schema.keys():
            report["fields"][name]["codec"] = ", ".join(index.schema[name].codecs)
    return report | (
        _histogram(data, layouts) | _pixel_shares(data, layouts) if is_pipeline else {}
    )


def _layout_report(dtype: Any, shape: tuple[int | None, ...] | None) -> dict[str, Any]:
    name = "mixed" if dtype is None else dtype_text(dtype)
    return {"dtype": name, "shape": None if shape is None else list(shape)}


def _histogram(data: "fl.Pipeline", layouts: dict[str, Field]) -> dict[str, Any]:
    from feedline.pipelines.plan.node import walk
    from feedline.pipelines.plan.tree import sources_among

    records = data._built.facts.records
    field = next((name for name in records.playing(*_CLASS_FIELDS) if name in layouts), "")
    record = layouts.get(field, Field())
    dtype, shape = record.dtype, record.shape
    is_integer = isinstance(dtype, np.dtype) and dtype.kind in "biu" and shape == ()
    if not (is_integer or dtype is str):
        return {}
    cheap = all("column" in source.adapter.methods for source in sources_among(walk(data._node)))
    remote = [each for each in data._stores() if each.is_remote and isinstance(each, SampleStore)]
    cheap &= all(store.has_column(field) for store in remote)
    whole = len(data) <= (_LARGEST_CHEAP_COLUMN if cheap else 0 if remote else _LARGEST_SCAN)
    count = min(len(data), _LARGEST_SCAN)
    if any(map(needs_whole_blocks, remote)):
        count = min(count, int(data.blocks[0]))
    column = (data if whole else data._spread_over(count)).column(field)
    if isinstance(column, list):
        counts = dict(sorted(collections.Counter(map(str, column)).items()))
    else:
        values, totals = np.unique(column, return_counts=True)
        counts = dict(zip(values.tolist(), totals.tolist(), strict=True))
    names = record.value_names or records[records.holder("label")].value_names
    classes = [{"value": v, "name": names.get(v), "count": count} for v, count in counts.items()]
    return {"classes": classes, "classes_counted_over": len(column)}


def _pixel_shares(data: "fl.Pipeline", layouts: dict[str, Field]) -> dict[str, Any]:
    """Counted in the masks as they are delivered, after any balancing and cropping."""
    field = data._built.facts.records.holder("mask")
    record = layouts.get(field, Field())
    dtype, shape = record.dtype, record.shape
    if not (isinstance(dtype, np.dtype) and dtype.kind in "biu" and len(shape or ()) == 2):
        return {}
    pixels = math.prod(side or _USUAL_SIDE for side in shape or ())
    count = min(len(data), _MOST_MASKS, max(_MOST_PIXELS // pixels, 1))
    counts: collections.Counter[int] = collections.Counter()
    for mask in data._spread_over(count).column(field):
        values, totals = np.unique(mask, return_counts=True)
        counts.update(dict(zip(values.tolist(), totals.tolist(), strict=True)))
    names = record.value_names | {record.unlabelled: "no label"}
    classes = [{"value": v, "name": names.get(v), "count": counts[v]} for v in sorted(counts)]
    return {"pixels": classes, "pixels_counted_over": count}


def _show(report: dict[str, Any], meta: dict[str, Any]) -> None:
    facts = [["Samples", "a stream" if report["samples"] is None else f"{report['samples']:,}"]]
    if "shards" in report:
        size = "about " * ("is_size_estimated" in report) + size_text(report["bytes"])
        facts += [["Shards", f"{report['shards']:,}"], ["Size", size]]
        facts += [["Written by", report["written_by"]]]
    if "version" in report:
        facts.append(["Version", str(report["version"])])
    facts.append(["Pipeline", report["pipeline"]])
    for name, text in ((name, to_json(value)) for name, value in meta.items()):
        shown = text if len(text) <= _LONGEST_META else f"{text[:_LONGEST_META]}..."
        facts.append([f"meta.{name}", shown])
    print_table(facts)
    console.print()
    rows = [
        [name, each["dtype"], _shape_text(each["shape"]), each.get("codec", "")]
        for name, each in report["fields"].items()
    ]
    print_table(rows, "Field", "Dtype", "Shape", "Codec" if "shards" in report else "")
    if classes := report.get("classes"):
        total = report["classes_counted_over"]
        _show_counts(classes, "Samples" if total == report["samples"] else f"Of {total:,} drawn")
    if classes := report.get("pixels"):
        total = report["pixels_counted_over"]
        heading = "Pixels" if total == report["samples"] else f"Pixels of {total:,} drawn"
        _show_counts(classes, heading)


def _show_counts(classes: list[dict[str, Any]], heading: str) -> None:
    counts = [each["count"] for each in classes]
    total, most = sum(counts), max(counts)
    shown = [
        (f"{each['value']} {each['name'] or ''}".strip(), each["count"])
        for each in classes[:_MOST_CLASSES_SHOWN]
    ]
    rows = [
        [name, f"{count:,}", f"{count / total:.1%}", bar(count / most)] for name, count in shown
    ]
    if len(classes) > len(shown):
        rows.append([f"{len(classes) - len(shown):,} more", "", "", ""])
    console.print()
    print_table(rows, "Class", f">{heading}", ">Share", "")


def _shape_text(shape: list[int | None] | None) -> str:
    if shape is None:
        return ""
    return "×".join("?" if side is None else str(side) for side in shape) or "scalar"


def preview(
    source: Source,
    arguments: Arguments = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="A .png or .jpg.")] = _SHEET,
    count: Annotated[
        int, typer.Option("--count", "-n", min=1, max=1024, help="Samples to show.")
    ] = 24,
    bands: Annotated[
        str | None,
        typer.Option(help="The bands to show as red, green and blue, as in 3,2,1, or one as grey."),
    ] = None,
) -> None:
    """Draw some samples, after augmentation, on one sheet."""
    if output.suffix.lower() not in (".png", ".jpg", ".jpeg"):
        raise UsageError(f"{output} must end in .png or .jpg")
    if bands is not None and not re.fullmatch(r"\d+(,\d+,\d+)?", bands := bands.replace(" ", "")):
        raise UsageError(f"--bands takes one number or three, as in 3,2,1, not {bands!r}.")
    chosen = [*map(int, bands.split(","))] if bands else None
    sheet = fl.preview(build(source, arguments), count, bands=chosen)
    output.expanduser().parent.mkdir(parents=True, exist_ok=True)
    sheet.save(output.expanduser())
    say(f"Drew {counted(sheet.info['samples'], 'sample')} to {output}.")
