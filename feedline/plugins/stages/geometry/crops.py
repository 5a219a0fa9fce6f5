"""The stages that crop, flip, turn and resize. ``passes`` carries them out."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from feedline.contract.argument_types import Count, Fields, Share, Side, Size, as_pair, as_range
from feedline.contract.bases import Stage, Upstream
from feedline.contract.facts import BY_FIELD
from feedline.core.batch import Array, Batch, Keys
from feedline.core.errors import UsageError
from feedline.plugins.stages.base import chances, on_arrays, random_boxes
from feedline.plugins.stages.geometry.axes import AxesCrop, AxesFlip
from feedline.plugins.stages.geometry.passes import Crops, CropStage, Filter, Resampler
from feedline.plugins.stages.geometry.sized import SizedByField
from feedline.plugins.stages.geometry.targets import SpatialStage, by_kind

_CropSize: TypeAlias = Size | tuple[Side] | tuple[Side, Side, Side] | str


def _sized(size: Any, of_size: Callable[[tuple[int, int]], SpatialStage]) -> Stage:
    return SizedByField(size, of_size) if isinstance(size, str) else of_size(as_pair(size))


def _slack(size: tuple[int, int], height: int, width: int, remedy: str) -> tuple[int, int]:
    if size[0] > height or size[1] > width:
        raise UsageError(
            f"a crop of {size[0]}×{size[1]} is larger than its image of {height}×{width}. "
            f"Lower size, {remedy}or resize first."
        )
    return height - size[0], width - size[1]


def random_crop(
    size: _CropSize,
    padding: Count | tuple[Count, ...] = 0,
    padding_mode: Literal["constant", "reflect"] = "constant",
    fill: float = 0,
    mask_fill: float | None = None,
    field: str = "image",
    masks: Fields | None = None,
) -> Stage:
    """A crop at a uniformly drawn offset, after padding each edge if asked.

    Args:
        size: The size of the crop, as one number, (height, width), or the field that holds those.
            (length,) crops the last axis, and (depth, height, width) the last three. It must fit
            the padded image.
        padding: The pixels added to each edge, as one number or one for each axis.
        padding_mode: ``"constant"`` pads with the fill values, and ``"reflect"`` with a mirror
            image.
        fill: What the image is padded with.
        mask_fill: What masks are padded with. By default an integer mask's value in
            ``meta["nodata"]``, else 0.
        field: The field that holds the image, as C×H×W or H×W.
        masks: Further masks that move with the image, beside ``mask``, ``coarse`` and a ``weight``
            map.
    """
    if isinstance(size, tuple) and len(size) != 2:
        return AxesCrop(size, field, masks, True, padding, padding_mode, fill, mask_fill)
    if isinstance(padding, tuple) and len(padding) != 2:
        raise UsageError("padding must be one number, or (above and below, left and right)")
    settings = as_pair(padding), padding_mode, fill, mask_fill, field, masks
    return _sized(size, lambda pair: RandomCrop(pair, *settings))


class RandomCrop(CropStage):
    random = True

    def __init__(
        self,
        size: tuple[int, int],
        padding: tuple[int, int],
        padding_mode: str,
        fill: float,
        mask_fill: float | None,
        field: str,
        masks: Fields | None,
    ) -> None:
        super().__init__(field, masks)
        self._size, self._margins = size, padding
        if any(self._margins):
            self.is_padded, self.reflects = True, padding_mode == "reflect"
            self.fill, self.mask_fill = fill, 0 if self.reflects else mask_fill
        else:
            self.feedline_takes_encoded = (field,)

    def prepare(self, upstream: Upstream) -> dict[str, Any]:
        meta = super().prepare(upstream)
        if self.reflects and self.declared.has_coordinates:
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


def center_crop(
    size: _CropSize, field: str = "image", masks: Fields | None = None, draft: bool = False
) -> Stage:
    """The middle of each image.

    Args:
        size: The size of the crop, as for ``random_crop``. It must fit the image.
        field: The field that holds the image, as C×H×W or H×W.
        masks: Further masks that move with the image, beside ``mask``, ``coarse`` and a ``weight``
            map.
        draft: As for ``resize``. This crop keeps the image's scale, so it is exact either way.
    """
    if isinstance(size, tuple) and len(size) != 2:
        return AxesCrop(size, field, masks)
    return _sized(size, lambda pair: CenterCrop(pair, field, masks))


class CenterCrop(CropStage):
    def __init__(self, size: tuple[int, int], field: str, masks: Fields | None) -> None:
        super().__init__(field, masks)
        self.feedline_takes_encoded = (field,)
        self._size = size

    def crops(self, keys: Keys, height: int, width: int) -> Crops:
        down, across = _slack(self._size, height, width, "")
        return Crops.of(self._size, len(keys), round(down / 2), round(across / 2))


def flip(
    p: Share = 0.5,
    field: str = "image",
    masks: Fields | None = None,
    axis: int | Sequence[int] | None = None,
) -> Stage:
    """Mirror left to right with probability p.

    Args:
        p: The chance that a sample is mirrored.
        field: The field that holds the image, as C×H×W or H×W.
        masks: Further masks that move with the image, beside ``mask``, ``coarse`` and a ``weight``
            map.
        axis: Another axis to mirror, counted from the end, or several that are each mirrored with
            probability p: -1 for a series of C×T, or (-3, -2, -1) for a volume.
    """
    axes = [axis] if isinstance(axis, int) else axis
    if axes is None or sorted(axes) in ([-2], [-2, -1]):
        return Flip(p, field, masks, axes or [-1])
    return AxesFlip(axes, p, field, masks)


class Flip(CropStage):
    def __init__(self, p: float, field: str, masks: Fields | None, axes: Sequence[int]) -> None:
        super().__init__(field, masks)
        self._p, self._axes = p, list(axes)
        self.random = 0 < p < 1

    def crops(self, keys: Keys, height: int, width: int) -> Crops:
        drawn = dict(zip(self._axes, (chances(keys, len(self._axes)) < self._p).T, strict=True))
        up, back = drawn.get(-2, 0), drawn.get(-1, 0)
        corner = up * (height - 1), back * (width - 1)
        return Crops.of((height, width), len(keys), *corner, 1 - 2 * up, 1 - 2 * back)


class Dihedral(CropStage):
    """One of the eight turns and mirror images of a square, each equally likely.

    Args:
        field: The field that holds the image, as C×H×W or H×W, with H equal to W.
        masks: Further masks that move with the image, beside ``mask``, ``coarse`` and a ``weight``
            map.
    """

    random = True
    may_turn = True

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
        masks: Further masks that move with the image, beside ``mask``, ``coarse`` and a ``weight``
            map.
    """

    feedline_part = None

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
        for name in self.images:
            meta[BY_FIELD].setdefault(name, {})["has_views"] = True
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


def resize(
    size: Size | str,
    field: str = "image",
    masks: Fields | None = None,
    draft: bool = False,
    interpolation: Filter = "bilinear",
) -> Stage:
    """To size=(height, width); one number sets the shorter side and keeps the proportions.

    Images are resampled with an antialiased filter, and masks by nearest neighbour. Both
    keep their dtype.

    Args:
        size: The new (height, width), the field that holds those, or the new length of the shorter
            side.
        field: The field that holds the image, as C×H×W or H×W of uint8, uint16 or float32.
        masks: Further masks that move with the image, beside ``mask``, ``coarse`` and a ``weight``
            map.
        draft: Whether a JPEG file may be decoded at a half, a quarter or an eighth of its size, as
            long as that stays above the result's. This is quicker, and changes pixels a little.
        interpolation: The filter for images, ``"bilinear"`` or ``"bicubic"``.
    """
    settings = field, masks, draft, interpolation
    if isinstance(size, str):
        return SizedByField(size, lambda pair: Resize(pair, *settings))
    return Resize(size, *settings)


class Resize(Resampler):
    def __init__(
        self,
        size: int | tuple[int, int],
        field: str,
        masks: Fields | None,
        draft: bool,
        interpolation: Filter,
    ) -> None:
        super().__init__(field, masks, draft, interpolation)
        self._size = size

    def boxes(self, keys: Keys, sizes: Array) -> tuple[Array, Array]:
        whole = np.hstack([np.zeros_like(sizes), sizes])
        if isinstance(self._size, int):
            return whole, self._size * sizes // sizes.min(axis=1, keepdims=True)
        return whole, np.tile(self._size, (len(keys), 1))


def random_resized_crop(
    size: Size | str,
    scale: tuple[float, float] = (0.08, 1.0),
    ratio: tuple[float, float] = (3 / 4, 4 / 3),
    field: str = "image",
    masks: Fields | None = None,
    draft: bool = False,
    interpolation: Filter = "bilinear",
) -> Stage:
    """A box of random area (scale) and proportions (ratio), resized to size.

    If none of ten drawn boxes fits, the largest centred box of an allowed ratio is used. Images are
    resampled with an antialiased filter, and masks by nearest neighbour.

    Args:
        size: The size of the result, as one number, (height, width), or the field that holds
            those.
        scale: The lowest and highest area of the box, as shares of the image's.
        ratio: The lowest and highest width of the box, divided by its height. With a field for
            ``size`` it is relative to the result's, so that (1, 1) distorts nothing.
        field: The field that holds the image, as C×H×W or H×W of uint8, uint16 or float32.
        masks: Further masks that move with the image, beside ``mask``, ``coarse`` and a ``weight``
            map.
        draft: Whether a JPEG file may be decoded at a half, a quarter or an eighth of its size, as
            long as that stays above the result's. This is quicker, and changes pixels a little.
        interpolation: The filter for images, ``"bilinear"`` or ``"bicubic"``.
    """

    def of_size(pair: tuple[int, int]) -> SpatialStage:
        own = pair[1] / pair[0] if isinstance(size, str) else 1
        ratios = ratio[0] * own, ratio[1] * own
        return RandomResizedCrop(pair, scale, ratios, field, masks, draft, interpolation)

    return _sized(size, of_size)


class RandomResizedCrop(Resampler):
    random = True

    def __init__(
        self,
        size: tuple[int, int],
        scale: tuple[float, float],
        ratio: tuple[float, float],
        field: str,
        masks: Fields | None,
        draft: bool,
        interpolation: Filter,
    ) -> None:
        super().__init__(field, masks, draft, interpolation)
        self._size = size
        self._scale = as_range("scale", scale)
        self._ratio = as_range("ratio", ratio)

    def boxes(self, keys: Keys, sizes: Array) -> tuple[Array, Array]:
        heights, widths = sizes.T
        boxes, found = random_boxes(keys, heights, widths, self._scale, self._ratio)
        if not found.all():
            # Where no try fits, the largest centred box of an allowed ratio stands in.
            fitting = np.rint(np.stack([widths / self._ratio[0], heights * self._ratio[1]], axis=1))
            sides = fitting.clip(1, sizes).astype(np.int64)
            boxes[~found] = np.hstack([(sizes - sides) // 2, sides])[~found]
        return boxes, np.tile(self._size, (len(keys), 1))
