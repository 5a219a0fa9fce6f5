"""Stages that move pixels by any affine map."""

import functools
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np
from annotated_types import Gt, Lt

from feedline.contract.argument_types import Fields, Share, as_range
from feedline.contract.bases import FusedPass, Stage, Upstream
from feedline.core.batch import Array, Batch, Indices, Keys
from feedline.core.errors import PluginError, UsageError, unknown
from feedline.core.runtime import buffers
from feedline.plugins.stages.base import chances, highest_value, pixel_planes
from feedline.plugins.stages.geometry.declared import MAPS, SIZES
from feedline.plugins.stages.geometry.passes import Crops, CropStage, SpatialPass, unscaled
from feedline.plugins.stages.geometry.targets import (
    Scaling,
    SpatialStage,
    Step,
    by_kind,
    plan_steps,
)

Interpolation: TypeAlias = Literal["nearest", "bilinear", "bicubic"]

_TAPS = {"nearest": 1, "bilinear": 2, "bicubic": 4}
_Slant: TypeAlias = Annotated[float, Gt(-90), Lt(90)]


class Warping(SpatialStage):
    def __init__(
        self,
        interpolation: Interpolation,
        fill: float,
        mask_fill: float | None,
        field: str,
        masks: Fields | None,
    ) -> None:
        super().__init__(field, masks)
        if interpolation not in _TAPS:
            raise unknown("interpolation", interpolation, _TAPS)
        self._taps, self.fill, self.mask_fill = _TAPS[interpolation], fill, mask_fill
        self.blends = self._taps > 1

    def warp(
        self,
        name: str,
        planes: Array,
        fill: Array,
        rows: Indices,
        maps: Array,
        crops: Array,
        out: Array,
        coefficients: tuple[Array, Array] | None = None,
    ) -> None:
        """Some rows of a field. With ``coefficients``, ``out`` is float32."""
        from feedline.plugins.stages.geometry import crop_kernels, warp_kernels

        inverses = _inverted(maps)
        if name in self.images and self._taps > 1:
            scales = coefficients or unscaled(planes.shape[1])
            settings = self._taps, np.float32(fill[0]), highest_value(planes), *scales
            warp_kernels.interpolate(
                pixel_planes(planes, name), rows, inverses, crops, *settings, out
            )
            return
        bits = np.dtype(f"u{planes.itemsize}")
        moved = buffers.empty(out.shape, planes.dtype) if coefficients else out
        warp_kernels.nearest(
            planes.view(bits), rows, inverses, crops, fill.view(bits)[0], moved.view(bits)
        )
        if coefficients:
            flat = moved.reshape(*out.shape[:2], -1)
            out[:] = crop_kernels.scale(flat, *coefficients, True).reshape(out.shape)


def _inverted(maps: Array) -> Array:
    """Without LAPACK, whose last bits differ between machines."""
    (a, b, c), (d, e, f) = maps.transpose(1, 2, 0)
    rows = np.array([[e, -b, b * f - c * e], [-d, a, c * d - a * f]]) / (a * e - b * d)
    return np.ascontiguousarray(rows.transpose(2, 0, 1))


class _Geometric(Warping):
    """One step, which a function gives."""

    feedline_function: Callable[[Keys, int, int], Step]

    def __init__(self, function: Callable[[Keys, int, int], Step], *settings: Any) -> None:
        super().__init__(*settings)
        self.feedline_function, self._is_prepared = function, False

    def prepare(self, upstream: Upstream) -> dict[str, Any]:
        self._is_prepared = True
        return super().prepare(upstream)

    def steps(self, keys: Keys, height: int, width: int) -> list[Step]:
        found: Any = self.feedline_function(keys, height, width)
        try:
            maps, (new_height, new_width) = np.array(found[0], np.float64), found[1]
            is_sound = maps.shape == (len(keys), 2, 3) and min(found[1]) >= 1
            is_sound = is_sound and new_height % 1 == new_width % 1 == 0
        except (TypeError, ValueError, IndexError):
            is_sound = False
        if not is_sound:
            raise PluginError(
                "its function must return N×2×3 maps for N keys, and the result's (height, width) "
                f"in whole pixels. For {len(keys)} it gave {' '.join(repr(found).split()):.200}"
            )
        areas = maps[:, 0, 0] * maps[:, 1, 1] - maps[:, 0, 1] * maps[:, 1, 0]
        if not (np.isfinite(maps).all() and areas.all()):
            raise UsageError("one of its maps is not finite, or flattens the picture to a line")
        return [(maps, (int(new_height), int(new_width)))]

    def __call__(self, batch: Batch, keys: Keys) -> Batch:
        if not self._is_prepared:
            raise UsageError(
                "a stage from fl.geometric() has not seen meta['kinds'], and would leave boxes "
                "behind. Return it from a registered factory, and add it with apply()."
            )
        return super().__call__(batch, keys)

    def pass_with(self, later: Sequence[CropStage], scaling: Scaling | None) -> FusedPass:
        return _WarpPass([self, *later], scaling)


class _WarpPass(SpatialPass):
    _first: _Geometric
    _planned = MAPS, SIZES

    def __call__(self, batch: Batch, keys: Sequence[Keys]) -> Batch:
        plan = functools.partial(plan_steps, self._stages)
        of_decoded = by_kind(self._stages, self._of_decoded, plan)
        return self._first.files.apply(batch, keys, None, of_decoded)

    def _of_arrays(self, arrays: Batch, keys: Sequence[Keys]) -> Batch:
        maps, sizes = arrays.pop(MAPS)[:, 0], arrays.pop(SIZES)[:, 0]
        size, crops = self._with_later_crops(Crops.of(tuple(sizes[0].tolist()), len(maps)), keys)
        moved = {}
        for name, planes in self._first.planes(arrays).items():
            scales = self._coefficients(name, arrays[name])
            out = buffers.empty((*planes.shape[:2], *size), np.float32 if scales else planes.dtype)
            fill = self._first.fill_for(name, arrays[name])
            self._first.warp(name, planes, fill, np.arange(len(maps)), maps, crops, out, scales)
            moved[name] = out.reshape(*arrays[name].shape[:-2], *size)
        return moved


def geometric(
    fn: Callable[[Keys, int, int], Step],
    *,
    interpolation: Interpolation = "bilinear",
    fill: float = 0,
    mask_fill: float | None = None,
    field: str = "image",
    masks: Fields | None = None,
    random: bool = True,
    thread_safe: bool = False,
) -> Stage:
    """Make a stage that moves the image, and every other field by its kind, from affine maps.

    Return it from a stage's factory. The crops, flips and ``normalize`` that follow it run in the
    same pass. Images are not antialiased, so use ``resize`` to shrink them much.

    Args:
        fn: ``fn(keys, height, width)``, which returns N×2×3 maps for the N keys, and the result's
            (height, width). A map takes the input to the output, as (x, y) from the top left
            pixel's outer corner. Each must follow from its own key alone.
        interpolation: For images, ``"nearest"``, ``"bilinear"`` or ``"bicubic"``. Masks always go
            by nearest neighbour.
        fill: What images hold where the input does not reach.
        mask_fill: The same for masks. By default an integer mask's value in ``meta["nodata"]``,
            else 0.
        field: The field that holds the image.
        masks: The masks that move with it, as for ``flip``.
        random: False if ``fn`` does not use the keys.
        thread_safe: Whether ``fn`` may be called from several threads at once.

    Returns:
        A stage.

    Raises:
        UsageError: If ``fn`` cannot be called, or the interpolation is unknown.

    Example:
        >>> def upside_down(keys, height, width):
        ...     return [[[1, 0, 0], [0, -1, height]]] * len(keys), (height, width)
        >>> from feedline.testing import check_stage
        >>> check_stage(lambda: fl.geometric(upside_down, random=False))
    """
    if not callable(fn):
        raise UsageError(f"geometric() takes fn(keys, height, width), not {fn!r}")
    stage = _Geometric(fn, interpolation, fill, mask_fill, field, masks)
    stage.random, stage.thread_safe = random, thread_safe
    return stage


def affine(
    degrees: float | tuple[float, float] = 0,
    translate: Share | tuple[Share, Share] = 0,
    scale: tuple[float, float] = (1, 1),
    shear: _Slant | tuple[_Slant, _Slant] = 0,
    shear_y: _Slant | tuple[_Slant, _Slant] = 0,
    interpolation: Interpolation = "bilinear",
    fill: float = 0,
    mask_fill: float | None = None,
    field: str = "image",
    masks: Fields | None = None,
) -> Stage:
    """A random shear, turn and scaling about the centre, and then a shift, on the same canvas.

    Args:
        degrees: The clockwise turn, as (lowest, highest), or as one number for either way.
        translate: The longest shift either way, as a share of the width and of the height, or one
            share for both. It is rounded to whole pixels.
        scale: The lowest and highest factor.
        shear: The shear along x in degrees, given as ``degrees`` is.
        shear_y: The shear along y.
        interpolation: For images, ``"nearest"``, ``"bilinear"`` or ``"bicubic"``.
        fill: What images hold where the input does not reach.
        mask_fill: The same for masks. By default an integer mask's value in ``meta["nodata"]``,
            else 0.
        field: The field that holds the image, as C×H×W or H×W.
        masks: Further masks that move with the image, beside ``mask``, ``coarse`` and a ``weight``
            map.
    """
    angles = {"degrees": degrees, "shear": shear, "shear_y": shear_y}
    shifts = [(-share, share) for share in np.broadcast_to(translate, 2)]
    ranges = np.array(
        [*map(_either_way, angles, angles.values()), *shifts, as_range("scale", scale)]
    )
    if not ranges[:-1].any() and tuple(scale) == (1, 1):
        raise UsageError(
            "affine would change nothing. Give degrees=, translate=, scale= or shear=, as in "
            "degrees=15."
        )

    def maps(keys: Keys, height: int, width: int) -> Step:
        lows, highs = ranges.T
        turn, slant_x, slant_y, right, down, factor = (lows + (highs - lows) * chances(keys, 6)).T
        slope_x, slope_y = np.tan(np.radians([slant_x, slant_y]))
        shift = np.rint([right * width, down * height])
        centre = width / 2, height / 2
        return affine_maps(turn, slope_x, slope_y, factor, centre, shift), (height, width)

    stage = _Geometric(maps, interpolation, fill, mask_fill, field, masks)
    stage.random = bool((ranges[:, 0] != ranges[:, 1]).any())
    return stage


def _either_way(name: str, given: float | tuple[float, float]) -> tuple[float, float]:
    low, high = given if isinstance(given, tuple) else (-given, given)
    if not low <= high:
        raise UsageError(f"{name} must be (lowest, highest), or one number of at least 0.")
    return low, high


def affine_maps(
    degrees: Array, slope_x: Array, slope_y: Array, scale: Any, pivot: Any, shift: Array
) -> Array:
    """Shear in x, shear in y, turn clockwise and scale, all about the pivot. Then shift."""
    cos, sin = np.cos(np.radians(degrees)) * scale, np.sin(np.radians(degrees)) * scale
    a, d = cos + sin * slope_y, sin - cos * slope_y
    b, e = -a * slope_x - sin, -d * slope_x + cos
    (x, y), (right, down) = pivot, shift
    rows = [a, b, x + right - a * x - b * y], [d, e, y + down - d * x - e * y]
    return np.array(rows).transpose(2, 0, 1)
