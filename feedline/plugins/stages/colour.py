"""Stages that change the values of an image and leave its masks alone."""

import functools
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
from annotated_types import Ge, Le

from feedline.contract.argument_types import Amount, Share, as_range
from feedline.contract.bases import FusedPass, Upstream
from feedline.contract.fields import Field
from feedline.core.batch import Array, Batch, Keys
from feedline.core.checking import fill_value
from feedline.core.errors import UsageError
from feedline.core.runtime import buffers
from feedline.plugins.stages import no_data
from feedline.plugins.stages.base import (
    BuiltinStage,
    chances,
    highest_value,
    on_arrays,
    pixel_planes,
    random_boxes,
)
from feedline.plugins.stages.normalize import Normalize


class ColourStage(BuiltinStage):
    random = True
    feedline_augments = True

    def __init__(self, field: str) -> None:
        self._field, self.record = field, Field()
        self.feedline_reads = self.writes = (field,)

    def prepare(self, upstream: Upstream) -> None:
        self.record = upstream.records[self._field]

    def _change(self, images: Array, keys: Keys) -> Array:
        raise NotImplementedError

    def __call__(self, batch: Batch, keys: Keys) -> Batch:
        def change(arrays: Batch, rows: slice) -> Batch:
            images = arrays[self._field]
            changed = self._around_gaps if self.record.image_nodata else self._change
            return {self._field: changed(images, keys[rows]).reshape(images.shape)}

        return on_arrays(change, batch, [self._field])

    def _around_gaps(self, images: Array, keys: Keys) -> Array:
        """No data keeps its value, for ``normalize`` to find, and has no part in a band's mean."""
        bands = self._bands(images)
        gaps = no_data.missing(bands, self.record, surely=True)
        sums = bands.sum(axis=2, keepdims=True, dtype=np.float64, where=~gaps)
        means = sums / np.maximum((~gaps).sum(axis=2, keepdims=True), 1)
        filled = np.where(gaps, means.astype(bands.dtype), bands).reshape(images.shape)
        return np.where(gaps, bands, self._change(filled, keys).reshape(bands.shape))

    def _bands(self, images: Array) -> Array:
        """N×bands×pixels."""
        planes = pixel_planes(images, self._field)
        return planes.reshape(*planes.shape[:2], -1)


def _factors(draws: Array, spread: float) -> Array:
    lowest = max(0.0, 1 - spread)
    return lowest + (1 + spread - lowest) * draws


class ColorJitter(ColourStage):
    """Random brightness, contrast, saturation and hue, in that order.

    The image keeps its dtype, which is uint8, uint16 or float32. Integers are rounded and clipped,
    and floats are not. The first three bands count as RGB, and with fewer, saturation and hue do
    nothing. At least one of the four amounts must be given.

    Args:
        brightness: Values are multiplied by a factor drawn from ``max(0, 1 - brightness)`` to
            ``1 + brightness``.
        contrast: Distances from the picture's mean grey are multiplied by a factor drawn likewise.
        saturation: Distances from each pixel's grey are multiplied by a factor drawn likewise.
        hue: The most that the hue turns either way, as a share of a full turn, up to 0.5.
        field: The field that holds the image, as C×H×W or H×W.
    """

    def __init__(
        self,
        brightness: Amount = 0,
        contrast: Amount = 0,
        saturation: Amount = 0,
        hue: Annotated[float, Ge(0), Le(0.5)] = 0,
        field: str = "image",
    ) -> None:
        super().__init__(field)
        self._spreads, self._hue = (brightness, contrast, saturation), hue
        if not (any(self._spreads) or hue):
            raise UsageError(
                "color_jitter would change nothing. Give brightness=, contrast=, saturation= or "
                "hue=, as in brightness=0.4."
            )

    def _change(self, images: Array, keys: Keys) -> Array:
        from feedline.plugins.stages import colour_kernels as kernels

        draws = chances(keys, 4).T
        factors = [
            _factors(each, spread) for each, spread in zip(draws[:3], self._spreads, strict=True)
        ]
        settings = np.stack([*factors, (2 * draws[3] - 1) * self._hue], axis=1).astype(np.float32)
        bands = self._bands(images)
        # Views and frames are pictures of their own, which share their sample's draw.
        pictures = bands.reshape(-1, images.shape[-3] if images.ndim > 3 else 1, bands.shape[2])
        settings = np.repeat(settings, len(pictures) // len(bands), axis=0)
        out = np.empty_like(pictures)
        kernels.jitter(pictures, settings, highest_value(images), out)
        return out


class BandJitter(ColourStage):
    """Contrast and brightness drawn for each band, about its own mean; float32, never clipped.

    Each value x becomes ``(x - m) * c + m * b``, where m is its band's mean. It takes uint8, uint16
    or float32, with any number of bands.

    Args:
        contrast: c is drawn from ``max(0, 1 - contrast)`` to ``1 + contrast``.
        brightness: b is drawn from ``max(0, 1 - brightness)`` to ``1 + brightness``.
        field: The field that holds the image, as C×H×W or H×W.
    """

    def __init__(
        self, contrast: Amount = 0.05, brightness: Amount = 0.05, field: str = "image"
    ) -> None:
        super().__init__(field)
        self._spreads = contrast, brightness

    def _change(self, images: Array, keys: Keys) -> Array:
        from feedline.plugins.stages import colour_kernels as kernels

        bands = self._bands(images)
        draws = chances(keys, 2 * bands.shape[1])
        contrast, brightness = (_factors(draws[:, i::2], self._spreads[i]) for i in (0, 1))
        out = np.empty(bands.shape, np.float32)
        kernels.jitter_bands(bands, contrast, brightness, out)
        return out


class GaussianNoise(ColourStage):
    """Add normal noise whose std is in the field's own units; integers are rounded and clipped.

    Args:
        std: The noise's standard deviation. On integers, one between 0 and 0.25 is refused, since
            it would be rounded away.
        field: The field to change. It has any shape, and keeps its dtype, which is uint8, uint16 or
            float32.
    """

    def __init__(self, std: Amount, field: str = "image") -> None:
        super().__init__(field)
        self._std = np.float32(std)

    def _change(self, images: Array, keys: Keys) -> Array:
        from feedline.plugins.stages import colour_kernels as kernels

        values = self._bands(images.reshape(len(images), 1, -1))[:, 0]
        if images.dtype.kind == "u" and 0 < self._std < 0.25:
            raise UsageError(
                f"noise of std {self._std:g} would be rounded away in {images.dtype}. Give std in "
                "the field's own units, or normalize first."
            )
        out = np.empty_like(values)
        kernels.add_noise(values, keys, self._std, highest_value(images), out)
        return out


class Erase(ColourStage):
    """With probability p, fill a box of random area (scale) and proportions (ratio).

    Masks are left alone. So is the image, if none of ten drawn boxes fits inside it.

    Args:
        p: The chance that a sample gets a box.
        scale: The lowest and highest area of the box, as shares of the image's.
        ratio: The lowest and highest width of the box, divided by its height.
        value: What the box is filled with, in every band. The image's dtype must hold it.
            ``"random"`` gives noise: standard normal in floats, and uniform in integers.
        field: The field that holds the image, as C×H×W or H×W of uint8, uint16 or float32.
    """

    def __init__(
        self,
        p: Share = 0.5,
        scale: tuple[float, float] = (0.02, 0.33),
        ratio: tuple[float, float] = (0.3, 3.3),
        value: float | Literal["random"] = 0,
        field: str = "image",
    ) -> None:
        super().__init__(field)
        self._p, self._value = p, value
        self._scale = as_range("scale", scale)
        self._ratio = as_range("ratio", ratio)

    def _change(self, images: Array, keys: Keys) -> Array:
        planes = pixel_planes(images, self._field)
        out = buffers.empty(planes.shape, planes.dtype)
        out[:] = planes
        return self._erased(out, keys)

    def prepare(self, upstream: Upstream) -> None:
        """Its box covers no data too."""

    def _erased(self, planes: Array, keys: Keys) -> Array:
        """In place."""
        from feedline.plugins.stages import colour_kernels as kernels

        height, width = planes.shape[2:]
        boxes, found = random_boxes(keys, height, width, self._scale, self._ratio)
        # A key's own bits are independent of the draws that it gives.
        chosen = np.flatnonzero(found & (keys * 2.0**-64 < self._p))
        if isinstance(self._value, str):
            kernels.fill_with_noise(planes, chosen, boxes, keys, highest_value(planes))
            return planes
        value = fill_value(self._value, planes.dtype, self._field)
        for row, (top, left, high, wide) in zip(chosen, boxes[chosen].tolist(), strict=True):
            planes[row, :, top : top + high, left : left + wide] = value
        return planes

    def feedline_fuse(self, earlier: Sequence[Any]) -> FusedPass | None:
        """What ``normalize`` has just made need not be copied."""
        *crops, last = earlier
        if not (
            isinstance(last, Normalize) and [each.name for each in last.figures] == [self._field]
        ):
            return None
        before = last.feedline_fuse(crops) if crops else last.as_pass
        return before and functools.partial(self._after, before)

    def _after(self, before: FusedPass, batch: Batch, keys: Sequence[Keys]) -> Batch:
        def erase(arrays: Batch, rows: slice) -> Batch:
            images = arrays[self._field]
            planes = self._erased(pixel_planes(images, self._field), keys[-1][rows])
            return {self._field: planes.reshape(images.shape)}

        return on_arrays(erase, before(batch, keys[:-1]), [self._field])
