"""Which fields a geometric stage moves, and noticing those that it probably should move too."""

import functools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from feedline.contract.argument_types import Fields, as_optional_names
from feedline.contract.bases import FusedPass, Upstream
from feedline.contract.encoded import Encoded
from feedline.contract.facts import BY_FIELD
from feedline.contract.fields import USUAL_MASKS, Records
from feedline.contract.values.copies import as_array
from feedline.contract.values.pictures import is_pil
from feedline.core.batch import Array, Batch, Column, Keys, Sample, column_of, row_by_row
from feedline.core.checking import fill_value
from feedline.core.errors import UsageError, in_rows, warn
from feedline.core.nested import Path, as_nested, entries, shown
from feedline.plugins.stages.base import BuiltinStage, one_row, planes_of
from feedline.plugins.stages.geometry.declared import MAPS, SIZES, Declared
from feedline.plugins.stages.geometry.files import Picture, PictureFiles

#: N×2×3 maps from input to output, as (x, y) from the top left pixel's outer corner, and the
#: output's height and width.
Step: TypeAlias = tuple[Array, tuple[int, int]]

#: Gives the float32 factor and offset of each plane of some images.
Scaling: TypeAlias = Callable[[Array], tuple[Array, Array]]

#: From each stage's keys and the N×2 sizes of the images, the columns ``MAPS`` and ``SIZES``, and
#: any others that a pass needs.
_Planner: TypeAlias = Callable[[Sequence[Keys], Array], Batch]

_NAMES = {
    "boxes": re.compile(r"(^|[\W_]|bounding)b?box(es)?$", re.IGNORECASE),
    "keypoints": re.compile(r"(^|[\W_])(key_?points?|kpts?|landmarks?|joints)$", re.IGNORECASE),
}


class SpatialStage(BuiltinStage):
    """Moves an image, and every other field by its kind."""

    feedline_keeps_meaning = True
    #: What images and masks hold where the input does not reach. None is a mask's no-data value.
    fill: float = 0
    mask_fill: float | None = 0

    def __init__(self, field: str = "image", masks: Fields | None = None) -> None:
        self.field, self._named_masks = field, as_optional_names(masks)
        self._masks_are_named = masks is not None
        self._declare(Records())

    def prepare(self, upstream: Upstream) -> dict[str, Any]:
        self._declare(upstream.records)
        return {BY_FIELD: {self.field: {"is_moved": True}}}

    def _declare(self, records: Records) -> None:
        self._records = records
        declared, self._usual_masks = Declared.of(records), records.playing(*USUAL_MASKS)
        self._labels = [name for name in records.playing("label") if name not in self._usual_masks]
        given = self._usual_masks if self._named_masks is None else self._named_masks
        masks = [name for name in given if name != self.field]
        named = (self.field, *masks) if self._masks_are_named else (self.field,)
        for name in named:
            if declared.kinds.get((name,), "image") not in ("image", "mask"):
                raise UsageError(
                    f"it is to move the pixels of {name!r}, which meta['kinds'] declares as "
                    f"{declared.kinds[name,]}."
                )
        others = {path: kind for path, kind in declared.kinds.items() if path != (self.field,)}
        if declared.boxes_beside((self.field,)):  # A stack that masks= names goes with its boxes.
            others = {(name,): "mask" for name in named[1:]} | others
        self.declared = declared = Declared(others, declared.pairs)
        self.masks = tuple(name for name in masks if (name,) not in others)
        #: The fields that are resampled and padded as pictures, not as classes.
        self.images = (self.field, *map(shown, declared.paths("image")))
        roots = tuple(dict.fromkeys(path[0] for path in declared.moving))
        self.writes = (self.field, *self.masks, *roots)
        self.files = PictureFiles(self.field, self.writes)
        # Masks that are not named move if they are there. The label is only checked.
        self.feedline_reads = (
            self.writes if self._masks_are_named else (self.field, *self._labels, *roots)
        )

    def steps(self, keys: Keys, height: int, width: int) -> list[Step]:
        """What it does to images of this size. Most stages take one step."""
        raise NotImplementedError

    def pass_with(self, later: Sequence[Any], scaling: Scaling | None) -> FusedPass:
        """This stage, the unpadded crops in ``later`` and a scaling as one pass."""
        raise NotImplementedError

    def __call__(self, batch: Batch, keys: Keys) -> Batch:
        return self.pass_with([], None)(batch, [keys])

    @property
    def feedline_part(self) -> Any:
        """A stage without ``pass_with`` sets this to None."""
        return self

    def feedline_inspect(self, samples: list[Sample]) -> None:
        image = samples[0].get(self.field)
        size = (_shape_of(image) or _shape_of(self.files.picture(image)))[-2:]
        known = self.field, *self._labels, *self._usual_masks, *self.masks
        _warn_of_undeclared(samples, size if len(size) == 2 else (), self.declared, known)

    def moves_as(self, other: "SpatialStage") -> bool:
        """Whether both move the same fields, and so can share a pass."""
        own, theirs = ((s.writes, s._masks_are_named, s.declared) for s in (self, other))
        return own == theirs

    def moved_fields(self, batch: Batch) -> list[str]:
        """The names of the images and masks that move in this batch, the main image first."""
        declared = [*self.images, *map(shown, self.declared.paths("mask"))]
        if self._masks_are_named:
            return [*declared, *self.masks]
        for label in self._labels:
            is_settled = label == self.field or (label,) in self.declared.kinds
            if not is_settled and _is_map_of(batch.get(label), batch.get(self.field)):
                raise UsageError(
                    f"field {label!r} has a value a pixel, and would not move with {self.field!r}. "
                    f"List the fields to move, as in masks=[{label!r}]."
                )
        # A weight may be one number for the whole sample. So may what was renamed to keep it still.
        present = (name for name in self.masks if name in batch)
        return [*declared, *(n for n in present if n in ("mask", "coarse") or _has_maps(batch[n]))]

    def fill_for(self, name: str, dtype: np.dtype[Any]) -> Array:
        fill = self.fill if name in self.images else self.mask_fill
        if fill is None:
            # A mask whose dtype cannot hold the source's value has been recoded since.
            fill = self._records[name].label_nodata or 0
            if dtype.kind not in "iu" or not np.iinfo(dtype).min <= fill <= np.iinfo(dtype).max:
                fill = 0
        return fill_value(fill, dtype, name)

    def planes(self, arrays: Batch) -> dict[str, Array]:
        images = planes_of(arrays[self.field], self.field)
        return {
            name: images if name == self.field else self.planes_beside(name, each, images.shape[2:])
            for name, each in arrays.items()
        }

    def planes_beside(self, name: str, array: Array, size: tuple[int, ...]) -> Array:
        """A mask or second image as N×planes×H×W. It must have the main image's ``size``."""
        is_empty_stack = array.ndim == 4 and not array.shape[1]
        planes = np.empty(array.shape, array.dtype) if is_empty_stack else planes_of(array, name)
        if planes.shape[2:] != size:
            raise UsageError(
                f"field {name!r} is {planes.shape[2:]} and {self.field!r} is {size}, so they "
                "cannot move together. Give them one size, list the fields to move in masks=, or "
                f"keep it still with with_meta(kinds={{{name!r}: 'fixed'}})."
            )
        return planes


def by_kind(
    stages: Sequence[SpatialStage], on_pixels: FusedPass, plan: _Planner | None = None
) -> FusedPass:
    """Extend ``on_pixels``, which moves only images and masks, to nested fields and coordinates.

    The columns from ``plan`` are in the batch while ``on_pixels`` runs. Without a ``plan``, the
    stages' steps are worked out only if there are boxes or keypoints to move.
    """
    first, declared = stages[0], stages[0].declared
    if not (declared.moving or plan):
        return on_pixels
    if plan is None and declared.has_coordinates:
        plan = functools.partial(plan_steps, stages)

    def move(batch: Batch, keys: Sequence[Keys]) -> Batch:
        sizes = _sizes(column_of(batch, first.field), first.field)
        flat = declared.lifted(batch, sizes)
        planned = plan(keys, sizes) if plan else {}
        flat = on_pixels(flat | planned, keys)
        columns: dict[str, Any] = {name: flat.pop(name) for name in planned}
        if declared.has_coordinates:
            flat = declared.with_moved_coordinates(flat, columns[MAPS], columns[SIZES])
        return declared.put_back(flat)

    return move


def alike(sizes: Array) -> list[tuple[list[int], Any]]:
    """Each distinct size, and the rows that have it."""
    if (sizes == sizes[0]).all():
        return [(sizes[0].tolist(), slice(None))]
    return [
        (size, np.flatnonzero((sizes == size).all(axis=1)))
        for size in np.unique(sizes, axis=0).tolist()
    ]


def _sizes(images: Column, name: str) -> Array:
    if isinstance(images, np.ndarray):
        return np.tile(planes_of(images[:1], name).shape[2:], (len(images), 1))

    def size(image: Any) -> tuple[int, ...]:
        return (
            image if isinstance(image, Picture) else planes_of(one_row(name, image), name)
        ).shape[-2:]

    return np.array(row_by_row(size, images))


def plan_steps(stages: Sequence[SpatialStage], keys: Sequence[Keys], sizes: Array) -> Batch:
    """The usual ``_Planner``: the ``steps`` of these stages, one after the other."""
    maps = results = np.empty(0)
    for size, rows in alike(sizes):
        steps: list[Step] = []
        for stage, own_keys in zip(stages, keys, strict=False):
            with in_rows(np.arange(len(sizes))[rows]):
                steps += stage.steps(own_keys[rows], *(steps[-1][1] if steps else size))
        if not len(maps):
            maps = np.empty((len(sizes), len(steps), 2, 3))
            results = np.empty((len(sizes), len(steps), 2), np.int64)
        maps[rows], results[rows] = np.stack([m for m, _ in steps], 1), [s for _, s in steps]
    return {MAPS: maps, SIZES: results}


def _has_maps(column: Column) -> bool:
    values = column[:1] if isinstance(column, np.ndarray) else column
    return any(len(_shape_of(value)) > 1 for value in values)


def _is_map_of(labels: Column | None, images: Column | None) -> bool:
    if labels is None or images is None:
        return False
    sides = getattr(labels[0], "shape", ())[-2:]
    return len(sides) == 2 and sides == getattr(as_array(images[0]), "shape", ())[-2:]


def _warn_of_undeclared(
    samples: list[Sample], size: tuple[int, ...], declared: Declared, known: Collection[str]
) -> None:
    """``size`` is that of the first sample's image. The ``known`` fields need no kind."""
    rows = [dict(entries(sample)) for sample in samples]
    found: dict[Path, str] = {}
    undeclared = [
        path
        for path in rows[0]
        if not (shown(path) in known or any(path[: len(own)] == own for own in declared.kinds))
    ]
    if stuck := [path for path in undeclared if any(_is_stuck(path, r.get(path)) for r in rows)]:
        undeclared = [path for path in undeclared if path not in stuck]
        warn(
            f"Geometric stages change the image but cannot move {_names(stuck)}. With map(), "
            "gather boxes and keypoints into arrays and draw polygons as masks, and declare those "
            "in meta['kinds']. Or declare this as 'fixed'."
        )
    for path in undeclared:
        if kind := _likely_kind(str(path[-1]), rows[0][path], size):
            found[path] = kind
    likely = Declared({**declared.kinds, **found})
    for path in (path for path in undeclared if path not in found):
        boxes = likely.boxes_beside(path)
        if boxes and all(_count(row.get(path)) == _count(row.get(boxes)) >= 0 for row in rows):
            found[path] = "per_box"
    if found:
        warn(
            f"Geometric stages change the image but not {_names(found)}, "
            "of undeclared kind. Before those stages, say what each is, or that it is 'fixed', as "
            f"in with_meta(kinds={as_nested({**declared.kinds, **found})})."
        )


def _shape_of(value: Any) -> tuple[int, ...]:
    """As far as it is known without decoding."""
    return (
        (value.height, value.width) if is_pil(value) else tuple(getattr(value, "shape", ()) or ())
    )


def _names(paths: Collection[Path]) -> str:
    return ", ".join(repr(shown(path)) for path in paths)


def _is_stuck(path: Path, value: Any) -> bool:
    """Polygons, or a list with a dict for each object."""
    if not (isinstance(value, list | tuple) and value):
        return False
    if isinstance(value[0], Mapping):
        return any(named.search(str(key)) for key in value[0] for named in _NAMES.values())
    return bool(re.search("segmentation|polygon", str(path[-1]), re.IGNORECASE))


def _likely_kind(name: str, value: Any, size: tuple[int, ...]) -> str | None:
    shape = _shape_of(value)
    if size and shape[-2:] == size:
        is_picture = re.search("im(a?ge?)|rgb|date|frame", name) and "mask" not in name
        return "image" if is_picture else "mask"
    has_numbers = isinstance(value, list | tuple | Encoded) or shape
    return next(
        (kind for kind, named in _NAMES.items() if has_numbers and named.search(name)), None
    )


def _count(value: Any) -> int:
    has_entries = isinstance(value, list | tuple) or (hasattr(value, "ndim") and np.ndim(value))
    return len(value) if has_entries else -1
