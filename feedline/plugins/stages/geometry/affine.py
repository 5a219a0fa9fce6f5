"""Turning, shearing, shifting and scaling."""

from typing import Annotated, Any, TypeAlias

import numpy as np
from annotated_types import Gt, Lt

from feedline.contract.argument_types import Fields, Share, as_range
from feedline.contract.protocols import Stage
from feedline.core.batch import Array, Keys
from feedline.core.errors import UsageError
from feedline.plugins.stages.base import chances
from feedline.plugins.stages.geometry.targets import Step
from feedline.plugins.stages.geometry.warping import Interpolation, geometric

_Slant: TypeAlias = Annotated[float, Gt(-90), Lt(90)]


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
        masks: The fields that move with the image. By default ``mask``, ``coarse`` and a ``weight``
            map, where they exist. A ``label`` with a value for each pixel must be listed.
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

    return geometric(
        maps,
        interpolation=interpolation,
        fill=fill,
        mask_fill=mask_fill,
        field=field,
        masks=masks,
        random=bool((ranges[:, 0] != ranges[:, 1]).any()),
        thread_safe=True,
    )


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
