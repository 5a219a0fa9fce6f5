"""How the first release, ae291b4, understood the calls that are understood otherwise now."""

import copy
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from feedline.contract.secrets import as_given, as_private, is_built_in
from feedline.contract.values.pictures import PICTURE_MODES
from feedline.core.batch import Array
from feedline.core.digest import call_text
from feedline.migrations import second_release
from feedline.pipelines.nodes.combine.mix import mixed
from feedline.pipelines.nodes.draw.balance import balance
from feedline.pipelines.nodes.source import from_object, source_called
from feedline.pipelines.ordering.phases import Phase
from feedline.pipelines.ordering.schedule import Schedule, ShortRuns
from feedline.pipelines.plan.calls import Built, Lineage
from feedline.pipelines.streams.run import from_stream, stream_called
from feedline.plugins.sources.image_folder import ImageFolder, Listing, choose_split, subfolders
from feedline.plugins.sources.landcover.source import LandCover
from feedline.plugins.sources.shards import Shards
from feedline.plugins.sources.table.options import Choices, is_of
from feedline.plugins.sources.table.source import FormattedDataset, Table
from feedline.shards.foreign.headers import TarListing

_Builder = Callable[..., Built[Any]]
_PICTURE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif"),
    *(".tif", ".tiff", ".webp", ".ppm", ".pgm"),
)
_LATER_TAR_SUFFIXES = (".tar.bz2", ".tbz2", ".tar.xz", ".txz", ".tar.zst", ".tar.zstd", ".tzst")
_IDENTITY_STAMP = re.compile(r" \[identity [0-9a-f]{8}\]")
_SCHEDULE_STAMP = re.compile(r" \[schedule in tiers\]$| in (tiers|\d+ lanes)(?=\] \[seed -?\d+\]$)")


def order_as_stored(lineage: Lineage) -> tuple[str, ...]:
    """It hid no secrets, and so needed no stamp in their place."""
    return tuple(_IDENTITY_STAMP.sub("", as_given(step)) for step in lineage.order)


class FirstRules(second_release.SecondRules):
    """It knew fewer compressions, took strays in subfolders for samples, and told keys apart that
    differ only in Unicode form."""

    def tars_among(self, names: list[str]) -> list[bool]:
        known = [not name.lower().endswith(_LATER_TAR_SUFFIXES) for name in names]
        return known if any(known) else super().tars_among(names)

    def is_stray(self, member: bytes) -> bool:
        return False

    def keys_of(self, members: TarListing) -> list[bytes]:
        return members.keys


def _pictures(root: Path, split: str | None) -> Listing:
    """It knew fewer formats, and took each spelling and each folder for a class."""
    folder, splits = choose_split(root, split)
    found = Listing(folder, sorted({name for each in splits.values() for name in subfolders(each)}))
    for label, name in enumerate(found.classes):
        found.add(name, label, _PICTURE_SUFFIXES)
    return found


def _relisted(source: ImageFolder) -> ImageFolder:
    other, found = copy.copy(source), _pictures(source._root, source._split)
    if found.names and source._classes is None:
        other._take(found)
    return other


def _as_it_was(source: Any, values: dict[str, Any]) -> Any:
    if isinstance(source, Shards):
        return second_release.indexed_by(source, FirstRules(PICTURE_MODES))
    source = second_release.as_it_was(source, values)
    if isinstance(source, ImageFolder):
        return _relisted(source)
    if isinstance(source, LandCover):  # It knew only the named files, and named its sets by those.
        source = copy.copy(source)
        source.feedline_evidence = None
    is_plain_table = isinstance(source, Table) and source.choices == Choices()
    if isinstance(source, FormattedDataset) or (
        is_plain_table and is_of(source.data, "datasets", "Dataset")
    ):
        return source.data  # It took a Dataset for any other object.
    return source


def _source(
    today: _Builder,
    name: str,
    made: Any,
    arguments: dict[str, Any],
    values: dict[str, Any],
    **options: Any,
) -> Built[Any]:
    """Credentials among the arguments were part of the identity."""
    given = arguments if is_built_in(type(made)) else as_private(arguments)
    return source_called(
        call_text("source", name, **given), name, _as_it_was(made, values), **options
    )


def _stream(today: _Builder, source: Any, arguments: dict[str, Any]) -> Built[Any]:
    return stream_called(call_text("stream", source.name, **as_private(arguments)), source)


class _ShortRunsPhase(Phase):
    def schedule(self, size: int, key: int) -> Schedule:
        weights: Array = self.weights[self.weights > 0]
        return ShortRuns(weights, size, key)


def _mix(today: _Builder, *parts: Built[Any], **arguments: Any) -> Built[Any]:
    """It had neither lanes nor tiers. Nor had it later weights, so those get today's schedule."""
    built = today(*parts, **arguments)
    first, *later = built.node.phases
    return _unscheduled(built, phases=(_ShortRunsPhase(*first), *later))


def _balance(today: _Builder, base: Built[Any], **arguments: Any) -> Built[Any]:
    built = today(base, **arguments)
    return _unscheduled(built, in_tiers=False) if getattr(built.node, "in_tiers", False) else built


def _unscheduled(built: Built[Any], **changes: Any) -> Built[Any]:
    *earlier, last = built.lineage.order
    lineage = replace(built.lineage, order=(*earlier, _SCHEDULE_STAMP.sub("", last)))
    return built.then(replace(built.node, **changes), lineage)


CHANGES: dict[Callable[..., Any], Callable[..., Any]] = {
    from_object: _source,
    from_stream: _stream,
    mixed: _mix,
    balance: _balance,
}
