"""Which fields a geometric stage moves, and what it pads them with."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from feedline.contract.argument_types import Fields, as_optional_names
from feedline.contract.bases import FusedPass, Upstream
from feedline.contract.facts import BY_FIELD
from feedline.contract.fields import Records
from feedline.contract.undeclared import Undeclared
from feedline.contract.values.copies import as_array
from feedline.core.batch import Array, Batch, Column, Keys, Sample, column_of, row_by_row
from feedline.core.checking import fill_value
from feedline.core.errors import ChainError, UsageError, in_rows
from feedline.core.nested import shown
from feedline.plugins.stages.base import BuiltinStage, one_row, planes_of
from feedline.plugins.stages.geometry.declared import MAPS, SIZES, Declared
from feedline.plugins.stages.geometry.files import PictureFiles
from feedline.plugins.stages.geometry.pictures import Pictures

#: N×2×3 maps from input to output, as (x, y) from the top left pixel's outer corner, and the
#: output's height and width.
Step: TypeAlias = tuple[Array, tuple[int, int]]

#: Gives the float32 factor and offset of each plane of some images.
Scaling: TypeAlias = Callable[[Array], tuple[Array, Array]]

#: From each stage's keys and the N×2 sizes of the images, the columns ``MAPS`` and ``SIZES``, and
#: any others that a pass needs.
_Planner: TypeAlias = Callable[[Sequence[Keys], Array], Batch]

#: Classes lie far below the value that marks pixels to ignore, and the greys of a soft mask do not.
_IGNORED, _HIGHEST_CLASS = 255, 200


class SpatialStage(BuiltinStage):
    """Moves an image, and every other field by its kind."""

    feedline_keeps_meaning = True
    feedline_augments = True
    #: What images and masks hold where the input does not reach. None is a mask's no-data value.
    fill: float = 0
    mask_fill: float | None = 0
    #: Whether a pixel of its result may be a blend of several.
    blends = False

    def __init__(self, field: str = "image", masks: Fields | None = None) -> None:
        self.field, self._named_masks = field, as_optional_names(masks)
        self.declare(Records())

    def prepare(self, upstream: Upstream) -> dict[str, Any]:
        self.declare(upstream.records)
        facts = {"is_moved": True}
        if self.blends and upstream.records[self.field].image_nodata:
            facts["is_blended"] = True
        return {BY_FIELD: {self.field: facts}}

    def declare(self, records: Records) -> None:
        self._records, declared = records, Declared.of(records)
        named = tuple(name for name in self._named_masks or () if name != self.field)
        for name in (self.field, *named):
            # A picture that is fixed beside another may still be moved by itself.
            allowed = ("image", "mask", "fixed") if name == self.field else ("image", "mask")
            if declared.kinds.get((name,), "image") not in allowed:
                raise UsageError(
                    f"it is to move the pixels of {name!r}, which meta['kinds'] declares as "
                    f"{declared.kinds[name,]}."
                )
        others = {path: kind for path, kind in declared.kinds.items() if path != (self.field,)}
        if declared.boxes_beside((self.field,)):  # A stack that masks= names goes with its boxes.
            others = {(name,): "mask" for name in named} | others
        self.declared = declared = replace(declared, kinds=others)
        # Another picture that names its own masks has no claim to the usual ones.
        has_usual = self._named_masks is None or (named and self.field in records.playing("image"))
        usual = [name for name in records.masks() if has_usual and name != self.field]
        self._required = tuple(name for name in named if (name,) not in others)
        #: The masks that need no kind. All but those that ``masks=`` names may be absent.
        self.masks = tuple(
            name for name in dict.fromkeys([*named, *usual]) if (name,) not in others
        )
        #: The fields that are resampled and padded as pictures, not as classes.
        self.images = (self.field, *map(shown, declared.paths("image")))
        roots = tuple(dict.fromkeys(path[0] for path in declared.moving))
        self.writes = (self.field, *self.masks, *roots)
        self.feedline_reads = (self.field, *self._required, *roots)
        self._undeclared = Undeclared(self.field, declared.kinds, self.masks)
        self.files = PictureFiles(self.field, self.writes, declared)
        if declared.has_coordinates:  # Only a file shows that EXIF has turned it.
            self.feedline_takes_encoded = (self.field,)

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

    def feedline_inspect(self, samples: list[Sample]) -> bool:
        return self._undeclared.refuse_any_in(samples)

    def moves_as(self, other: "SpatialStage") -> bool:
        """Whether both move the same fields, and so can share a pass."""
        own, theirs = ((s.writes, s._required, s.declared) for s in (self, other))
        return own == theirs

    def moved_fields(self, batch: Batch) -> list[str]:
        """The names of the images and masks that move in this batch, the main image first."""
        declared = [*self.images, *map(shown, self.declared.paths("mask")), *self._required]
        # A weight may be one number, a coarse label one class, and a mask one for tokens.
        present = (name for name in self.masks if name in batch and name not in self._required)
        return [*declared, *(name for name in present if _has_maps(batch[name]))]

    def fill_for(self, name: str, array: Array) -> Array:
        """For the column of a field, in its own shape."""
        fill, dtype = self.fill if name in self.images else self.mask_fill, array.dtype
        is_stack = array.ndim == 4 and self.declared.holds_objects(name)
        if name not in self.images and (is_stack or name in self._records.playing("weight")):
            fill = 0
        if fill is None:
            fill = self._records[name].label_nodata if dtype.kind in "iu" else 0
            # A mask whose dtype cannot hold the source's value has been recoded since.
            if fill is None or not (
                fill == 0 or np.iinfo(dtype).min <= fill <= np.iinfo(dtype).max
            ):
                _refuse_unknown_ignored(name, array)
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
                "cannot move together. Give them one size, or "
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
        flat, maps_of_one_plane = declared.lifted(batch, sizes)
        planned = plan(keys, sizes) if plan else {}
        flat = on_pixels(flat | planned, keys)
        columns: dict[str, Any] = {name: flat.pop(name) for name in planned}
        if declared.has_coordinates:
            flat = declared.with_moved_coordinates(flat, columns[MAPS], columns[SIZES])
        return declared.put_back(flat, maps_of_one_plane)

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
    if isinstance(images, Pictures):
        return images.shapes[:, 1:]
    return np.array(row_by_row(lambda each: planes_of(one_row(name, each), name).shape[2:], images))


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
    return any(isinstance(value, dict) or np.ndim(as_array(value)) > 1 for value in values)


def _refuse_unknown_ignored(name: str, masks: Array) -> None:
    """In a mask of only 0 and 255, that is the object."""
    if not masks.size:
        return
    ignored = int(masks.min()) if masks.dtype.kind == "i" else 0
    if ignored >= 0 and masks.max() == _IGNORED:
        # Adding 1 turns 255 into 0.
        highest_other = int((masks.astype(np.uint8, copy=False) + np.uint8(1)).max()) - 1
        ignored = _IGNORED if 0 < highest_other <= _HIGHEST_CLASS else 0
    if ignored in (_IGNORED, -1, -100):
        raise ChainError(
            f"field {name!r} holds {ignored} beside its classes, and its padding would be class 0. "
            f"If {ignored} marks pixels to ignore, say with_meta(nodata={{{name!r}: {ignored}}}) "
            f"first, or give mask_fill={ignored}. If not, give mask_fill=0."
        )
