"""Stages that only move pixels. Any run of them, and a ``normalize`` after it, is one pass."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from feedline.contract.argument_types import Count, Fields, Share, Size, as_pair
from feedline.contract.protocols import Upstream
from feedline.contract.traits import FusedPass
from feedline.core.batch import Array, Batch, Keys
from feedline.core.checking import fill_value
from feedline.core.errors import UsageError
from feedline.plugins.stages.base import chances, nodata_of, on_arrays
from feedline.plugins.stages.geometry.targets import Scaling, SpatialStage, Step, by_kind
from feedline.plugins.stages.geometry.windows import WindowPass


class Crops(NamedTuple):
    """Output (y, x) is input (top + row_step·y, left + column_step·x), or with y and x swapped."""

    size: tuple[int, int]
    #: For each sample: top, left, row_step, column_step, swapped.
    maps: Array

    @classmethod
    def of(cls, size: tuple[int, int], rows: int, *columns: Any) -> "Crops":
        maps = np.empty((rows, 5), np.int64)
        for place, column in enumerate((*columns, *(0, 0, 1, 1, 0)[len(columns) :])):
            maps[:, place] = column
        return cls(size, maps)

    def as_step(self) -> Step:
        top, left, row_step, column_step, swapped = self.maps.T
        maps = np.zeros((len(top), 2, 3))
        maps[:, 0, 0], maps[:, 0, 2] = column_step, (column_step < 0) - column_step * left
        maps[:, 1, 1], maps[:, 1, 2] = row_step, (row_step < 0) - row_step * top
        return np.where(swapped[:, None, None], maps[:, ::-1], maps), self.size


class Padding(NamedTuple):
    reflect: bool = False
    fill: float = 0
    mask_fill: float | None = None
    #: For integer masks, where there is no ``mask_fill``.
    nodata: Mapping[str, int] = {}

    def value_for(self, name: str, is_image: bool, dtype: np.dtype[Any]) -> Array:
        fill = self.fill if is_image else self.mask_fill
        if fill is None:
            # A mask whose dtype cannot hold the source's value has been recoded since.
            fill = self.nodata.get(name, 0)
            if dtype.kind not in "iu" or not np.iinfo(dtype).min <= fill <= np.iinfo(dtype).max:
                fill = 0
        return fill_value(fill, dtype, name)


class CropStage(SpatialStage):
    #: What lies beyond the edges, for a stage whose crops may reach there.
    padding: Padding | None = None
    may_turn = False

    def crops(self, keys: Keys, height: int, width: int) -> Crops:
        raise NotImplementedError

    def steps(self, keys: Keys, height: int, width: int) -> list[Step]:
        return [self.crops(keys, height, width).as_step()]

    def __call__(self, batch: Batch, keys: Keys) -> Batch:
        return OnePass([self])(batch, [keys])

    @property
    def feedline_part(self) -> "CropStage":
        return self

    def pass_with(self, later: Sequence["CropStage"], scaling: Scaling | None) -> FusedPass:
        return OnePass([self, *later], scaling)

    def feedline_fuse(self, earlier: Sequence[Any]) -> FusedPass | None:
        return fused([*earlier, self])


def fused(stages: Sequence[Any], scaling: Scaling | None = None) -> FusedPass | None:
    """One pass for these parts and a scaling, if they allow it."""
    first, *later = stages
    if not isinstance(first, SpatialStage):
        return None
    # A later stage's padding would uncover what an earlier one has cut away.
    if not all(isinstance(s, CropStage) and not s.padding and s.moves_as(first) for s in later):
        return None
    return first.pass_with(later, scaling)


class OnePass:
    def __init__(self, stages: Sequence[CropStage], scaling: Scaling | None = None) -> None:
        self._stages = stages
        self._scaling = scaling

    def __call__(self, batch: Batch, keys: Sequence[Keys]) -> Batch:
        stages, of_decoded = self._stages, by_kind(self._stages, self._of_decoded)
        if isinstance(batch.get(stages[0].field), np.ndarray):
            return of_decoded(batch, keys)
        is_window = not any(each.padding or each.may_turn for each in stages)
        of_pictures = by_kind(stages, WindowPass(stages, self._scaling).of_pictures)
        return stages[0].files.apply(batch, keys, of_pictures if is_window else None, of_decoded)

    def _of_decoded(self, batch: Batch, keys: Sequence[Keys]) -> Batch:
        def move(arrays: Batch, rows: slice) -> Batch:
            return self._move(arrays, [each[rows] for each in keys])

        return on_arrays(move, batch, self._stages[0].moved_fields(batch))

    def _move(self, arrays: Batch, keys: list[Keys]) -> Batch:
        from feedline.plugins.stages.geometry import crop_kernels as kernels

        first = self._stages[0]
        planes = first.planes(arrays)
        size, maps = first.crops(keys[0], *planes[first.field].shape[2:])
        for stage, stage_keys in zip(self._stages[1:], keys[1:], strict=False):
            size, later = stage.crops(stage_keys, *size)
            kernels.compose(maps, later)
        padding, moved = first.padding or Padding(), {}
        for name, source in planes.items():
            fill = padding.value_for(name, name in first.images, source.dtype)
            scaling = self._scaling(arrays[name]) if name == first.field and self._scaling else None
            out = kernels.move(source, maps, size, fill, padding.reflect, scaling)
            moved[name] = out.reshape(*arrays[name].shape[:-2], *size)
        return moved


def _slack(size: tuple[int, int], height: int, width: int, remedy: str) -> tuple[int, int]:
    if size[0] > height or size[1] > width:
        raise UsageError(
            f"a crop of {size[0]}×{size[1]} is larger than its image of {height}×{width}. "
            f"Lower size, {remedy}or resize first."
        )
    return height - size[0], width - size[1]


class RandomCrop(CropStage):
    """A crop at a uniformly drawn offset, after padding each edge if asked.

    Args:
        size: The size of the crop, as one number or (height, width). It must fit the padded image.
        padding: The pixels added to each edge, as one number or (above and below, left and right).
        padding_mode: ``"constant"`` pads with the fill values, and ``"reflect"`` with a mirror
            image.
        fill: What the image is padded with.
        mask_fill: What masks are padded with. By default an integer mask's value in
            ``meta["nodata"]``, else 0.
        field: The field that holds the image, as C×H×W or H×W.
        masks: The fields that move with the image. By default ``mask``, ``coarse`` and a ``weight``
            map, where they exist. A ``label`` with a value for each pixel must be listed.
    """

    random = True

    def __init__(
        self,
        size: Size,
        padding: Count | tuple[Count, Count] = 0,
        padding_mode: Literal["constant", "reflect"] = "constant",
        fill: float = 0,
        mask_fill: float | None = None,
        field: str = "image",
        masks: Fields | None = None,
    ) -> None:
        super().__init__(field, masks)
        self._size, self._margins = as_pair(size), as_pair(padding)
        if any(self._margins):
            self.padding = Padding(padding_mode == "reflect", fill, mask_fill)
        else:
            self.feedline_takes_encoded = (field,)

    def prepare(self, upstream: Upstream) -> dict[str, Any]:
        if self.padding:
            self.padding = self.padding._replace(nodata=nodata_of(upstream))
        meta = super().prepare(upstream)
        if self.padding and self.padding.reflect and self.declared.has_coordinates:
            raise UsageError(
                "reflecting would show objects again, without their boxes and keypoints. Use "
                "padding_mode='constant'."
            )
        return meta

    def crops(self, keys: Keys, height: int, width: int) -> Crops:
        above, beside = self._margins
        down, across = _slack(self._size, height + 2 * above, width + 2 * beside, "add padding=, ")
        offsets = (chances(keys, 2) * (down + 1, across + 1)).astype(np.int64)
        return Crops.of(self._size, len(keys), offsets[:, 0] - above, offsets[:, 1] - beside)


class CenterCrop(CropStage):
    """The middle of each image.

    Args:
        size: The size of the crop, as one number or (height, width). It must fit the image.
        field: The field that holds the image, as C×H×W or H×W.
        masks: The fields that move with the image. By default ``mask``, ``coarse`` and a ``weight``
            map, where they exist. A ``label`` with a value for each pixel must be listed.
        draft: As for ``resize``. This crop keeps the image's scale, so it is exact either way.
    """

    def __init__(
        self, size: Size, field: str = "image", masks: Fields | None = None, draft: bool = False
    ) -> None:
        super().__init__(field, masks)
        self.feedline_takes_encoded = (field,)
        self._size = as_pair(size)

    def crops(self, keys: Keys, height: int, width: int) -> Crops:
        down, across = _slack(self._size, height, width, "")
        return Crops.of(self._size, len(keys), round(down / 2), round(across / 2))


class Flip(CropStage):
    """Mirror left to right with probability p.

    Args:
        p: The chance that a sample is mirrored.
        field: The field that holds the image, as C×H×W or H×W.
        masks: The fields that move with the image. By default ``mask``, ``coarse`` and a ``weight``
            map, where they exist. A ``label`` with a value for each pixel must be listed.
    """

    def __init__(self, p: Share = 0.5, field: str = "image", masks: Fields | None = None) -> None:
        super().__init__(field, masks)
        self._p = p
        self.random = 0 < p < 1

    def crops(self, keys: Keys, height: int, width: int) -> Crops:
        flipped = chances(keys, 1)[:, 0] < self._p
        return Crops.of((height, width), len(keys), 0, flipped * (width - 1), 1, 1 - 2 * flipped)


class Dihedral(CropStage):
    """One of the eight turns and mirror images of a square, each equally likely.

    Args:
        field: The field that holds the image, as C×H×W or H×W, with H equal to W.
        masks: The fields that move with the image. By default ``mask``, ``coarse`` and a ``weight``
            map, where they exist. A ``label`` with a value for each pixel must be listed.
    """

    random = True
    may_turn = True

    def __init__(self, field: str = "image", masks: Fields | None = None) -> None:
        super().__init__(field, masks)

    def crops(self, keys: Keys, height: int, width: int) -> Crops:
        if height != width:
            raise UsageError(
                f"a quarter turn needs a square, not {height}×{width}. Crop first, or use flip."
            )
        up, back, swapped = (chances(keys, 3) < 0.5).T
        corner = up * (height - 1), back * (width - 1)
        return Crops.of((height, width), len(keys), *corner, 1 - 2 * up, 1 - 2 * back, swapped)


class Multiview(SpatialStage):
    """The centre and four corner crops, then their mirror images, on a new first axis.

    An image of C×H×W becomes views×C×height×width. ``fl.average_views`` averages a model's outputs
    over the views.

    Args:
        size: The size of each crop, as one number or (height, width). It must fit the image.
        mirrors: Whether to add the mirror images, which makes ten views in place of five.
        field: The field that holds the image, as C×H×W or H×W.
        masks: The fields that move with the image. By default ``mask``, ``coarse`` and a ``weight``
            map, where they exist. A ``label`` with a value for each pixel must be listed.
    """

    def __init__(
        self, size: Size, mirrors: bool = True, field: str = "image", masks: Fields | None = None
    ) -> None:
        super().__init__(field, masks)
        self._size = as_pair(size)
        self._mirrors = mirrors

    def __call__(self, batch: Batch, keys: Keys) -> Batch:
        def views(flat: Batch, keys: Sequence[Keys]) -> Batch:
            return on_arrays(self._views, flat, self.moved_fields(flat))

        return by_kind([self], views)(batch, [keys])

    def prepare(self, upstream: Upstream) -> dict[str, Any]:
        meta = super().prepare(upstream)
        if self.declared.has_coordinates:
            raise UsageError(
                "it cannot give boxes or keypoints for each view. Declare them 'fixed'."
            )
        return meta

    def _views(self, arrays: Batch, rows: slice) -> Batch:
        height, width = self._size
        *_, full_height, full_width = self.planes(arrays)[self.field].shape
        down, across = _slack(self._size, full_height, full_width, "")
        centre = round(down / 2), round(across / 2)
        corners = [centre, (0, 0), (0, across), (down, 0), (down, across)]
        result = {}
        for name, array in arrays.items():
            views = [array[..., y : y + height, x : x + width] for y, x in corners]
            result[name] = np.stack(views + [v[..., ::-1] for v in views if self._mirrors], axis=1)
        return result
