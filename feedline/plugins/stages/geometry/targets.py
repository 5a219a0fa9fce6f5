"""Which fields a geometric stage moves."""

import numpy as np

from feedline.contract.argument_types import Fields, as_names
from feedline.contract.values import as_array
from feedline.core.batch import Array, Batch, Column
from feedline.core.errors import UsageError
from feedline.plugins.stages.base import BuiltinStage, planes_of
from feedline.plugins.stages.geometry.files import PictureFiles


class SpatialStage(BuiltinStage):
    """Moves an image and its masks together."""

    feedline_keeps_meaning = True

    def __init__(self, field: str, masks: Fields | None) -> None:
        self.field = field
        self._masks_are_named = masks is not None
        names = ("mask", "coarse", "weight") if masks is None else as_names(masks)
        self.masks = tuple(name for name in names if name != field)
        self.writes = (field, *self.masks)
        self.files = PictureFiles(field, self.writes)
        # Masks that are not named move if they are there. The label is only checked.
        self.feedline_reads = self.writes if self._masks_are_named else (field, "label")

    def moves_as(self, other: "SpatialStage") -> bool:
        return (self.writes, self._masks_are_named) == (other.writes, other._masks_are_named)

    def moved_fields(self, batch: Batch) -> list[str]:
        if self._masks_are_named:
            return [self.field, *self.masks]
        if _is_map_of(batch.get("label"), batch.get(self.field)) and self.field != "label":
            raise UsageError(
                f"field 'label' has a value a pixel, and would not move with {self.field!r}. "
                "List the fields to move, as in masks=['label']."
            )
        # A weight may be a map, as weight_map makes, or one number for the whole sample.
        present = (name for name in self.masks if name in batch)
        return [self.field, *(n for n in present if n != "weight" or np.ndim(batch[n][0]) > 1)]

    def planes(self, arrays: Batch) -> dict[str, Array]:
        images = planes_of(arrays[self.field], self.field)
        return {
            name: images if name == self.field else self.planes_beside(name, each, images.shape[2:])
            for name, each in arrays.items()
        }

    def planes_beside(self, name: str, array: Array, size: tuple[int, ...]) -> Array:
        """Those of a field that moves with images of this size."""
        planes = planes_of(array, name)
        if planes.shape[2:] != size:
            raise UsageError(
                f"field {name!r} is {planes.shape[2:]} and {self.field!r} is {size}, so they "
                "cannot move together. Give them one size, or list the fields to move in masks=."
            )
        return planes


def _is_map_of(labels: Column | None, images: Column | None) -> bool:
    if labels is None or images is None:
        return False
    sides = getattr(labels[0], "shape", ())[-2:]
    return len(sides) == 2 and sides == getattr(as_array(images[0]), "shape", ())[-2:]
