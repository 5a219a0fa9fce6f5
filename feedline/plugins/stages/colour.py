"""Stages that change the values of an image and leave its masks alone."""

import functools
import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
from annotated_types import Ge, Le

from feedline.contract.argument_types import Amount, Share, Side, as_range
from feedline.contract.bases import FusedPass, Upstream
from feedline.contract.fields import Field
from feedline.core.batch import Array, Batch, Indices, Keys
from feedline.core.checking import fill_value
from feedline.core.errors import ChainError, UsageError
from feedline.core.runtime import buffers
from feedline.plugins.stages import no_data, ranges
from feedline.plugins.stages.base import (
    BuiltinStage,
    chances,
    highest_value,
    on_arrays,
    pixel_planes,
    random_boxes,
)
from feedline.plugins.stages.normalize import Normalize

_WIDEST_BLUR = 1024


class ColourStage(BuiltinStage):
    random = True
    feedline_augments = True

    def __init__(self, field: str, p: float = 1) -> None:
        self._field, self._p, self.record = field, p, Field()
        self.feedline_reads = self.writes = (field,)

    def prepare(self, upstream: Upstream) -> None:
        self.record = upstream.records[self._field]

    def _change(self, images: Array, keys: Keys) -> Array:
        raise NotImplementedError

    def __call__(self, batch: Batch, keys: Keys) -> Batch:
        def change(arrays: Batch, rows: slice) -> Batch:
            return {self._field: self._by_chance(arrays[self._field], keys[rows])}

        return on_arrays(change, batch, [self._field])

    def _by_chance(self, images: Array, keys: Keys) -> Array:
        changed = self._around_gaps if self.record.image_nodata else self._change
        if self._p == 1 or len(chosen := _chosen(keys, self._p)) == len(keys):
            return changed(images, keys).reshape(images.shape)
        pixel_planes(images, self._field)  # So that no refusal is left to chance.
        out = buffers.empty(images.shape, images.dtype)
        out[:] = images
        if len(chosen):
            out[chosen] = changed(images[chosen], keys[chosen]).reshape(-1, *images.shape[1:])
        return out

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

    def _pictures(self, images: Array) -> Array:
        """Pictures×bands×pixels. Views and frames are pictures of their own."""
        bands = self._bands(images)
        return bands.reshape(-1, images.shape[-3] if images.ndim > 3 else 1, bands.shape[2])


def _chosen(keys: Keys, p: float) -> Indices:
    """A key's own bits are independent of the draws that it gives."""
    return np.flatnonzero(keys * 2.0**-64 < p)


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
        p: The chance that a sample is changed.
    """

    def __init__(
        self,
        brightness: Amount = 0,
        contrast: Amount = 0,
        saturation: Amount = 0,
        hue: Annotated[float, Ge(0), Le(0.5)] = 0,
        field: str = "image",
        p: Share = 1,
    ) -> None:
        super().__init__(field, p)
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
        pictures = self._pictures(images)
        settings = np.repeat(settings, len(pictures) // len(images), axis=0)
        out = np.empty_like(pictures)
        kernels.jitter(pictures, settings, highest_value(images), out)
        return out


class Blur(ColourStage):
    """A Gaussian blur of random width, as torchvision's ``GaussianBlur``. Edges are reflected.

    The image keeps its dtype, which is uint8, uint16 or float32.

    Args:
        sigma: The standard deviation in pixels, as one number or (lowest, highest) to draw from.
        kernel_size: The odd number of pixels that it spans. By default it reaches three times the
            highest sigma either way.
        p: The chance that a sample is blurred.
        field: The field that holds the image, as C×H×W or H×W.
    """

    def __init__(
        self,
        sigma: float | tuple[float, float] = (0.1, 2.0),
        kernel_size: Side | None = None,
        p: Share = 1,
        field: str = "image",
    ) -> None:
        super().__init__(field, p)
        self._sigma = as_range("sigma", sigma if isinstance(sigma, tuple) else (sigma, sigma))
        if kernel_size is not None and kernel_size % 2 == 0:
            raise UsageError(f"kernel_size must be odd, not {kernel_size}. Give {kernel_size + 1}.")
        reach = 3 * self._sigma[1] if kernel_size is None else kernel_size // 2
        if reach > _WIDEST_BLUR:
            raise UsageError(f"a blur reaches at most {_WIDEST_BLUR:,} pixels. Resize first.")
        self._reach = math.ceil(reach)
        self.random = 0 < p < 1 or self._sigma[0] < self._sigma[1]

    def _change(self, images: Array, keys: Keys) -> Array:
        from feedline.plugins.stages import colour_kernels as kernels

        (lowest, highest), planes = self._sigma, pixel_planes(images, self._field)
        sigmas = lowest + (highest - lowest) * chances(keys, 1)
        weights = np.exp(-0.5 * (np.arange(self._reach + 1) / sigmas) ** 2)
        weights /= 2 * weights.sum(axis=1, keepdims=True) - weights[:, :1]
        out = buffers.empty(planes.shape, planes.dtype)
        kernels.blur(planes, weights.astype(np.float32), highest_value(images), out)
        return out


class Grayscale(ColourStage):
    """Put each pixel's grey into its three channels, as torchvision's ``RandomGrayscale``.

    The image keeps its shape and its dtype, which is uint8, uint16 or float32. The first three
    bands count as RGB, and with fewer it stays as it is.

    Args:
        p: The chance that a sample is made grey.
        field: The field that holds the image, as C×H×W or H×W.
    """

    def __init__(self, p: Share = 1, field: str = "image") -> None:
        super().__init__(field, p)
        self.random = 0 < p < 1

    def _change(self, images: Array, keys: Keys) -> Array:
        from feedline.plugins.stages import colour_kernels as kernels

        out = self._pictures(images).copy()
        if out.shape[1] >= 3:
            kernels.make_grey(out)
        return out


class Solarize(ColourStage):
    """Invert the values at or above a threshold, as torchvision's ``RandomSolarize``.

    The image keeps its dtype, which is uint8, uint16, or float32 from 0 to 1.

    Args:
        threshold: In the field's own units. By default the middle of its range: 128 for uint8.
        p: The chance that a sample is changed.
        field: The field that holds the image, as C×H×W or H×W.
    """

    def __init__(self, threshold: Amount | None = None, p: Share = 1, field: str = "image") -> None:
        super().__init__(field, p)
        self._threshold, self.random = threshold, 0 < p < 1

    def prepare(self, upstream: Upstream) -> None:
        super().prepare(upstream)
        if ranges.is_normalised(self.record):
            raise UsageError("it takes values from 0 to their highest. Put it before normalize.")

    def _change(self, images: Array, keys: Keys) -> Array:
        from feedline.plugins.stages import colour_kernels as kernels

        values = self._bands(images).reshape(-1)
        top = highest_value(images) or np.float32(1)
        threshold = top / 2 if self._threshold is None else self._threshold
        if threshold > top or (top > 1 and 0 < threshold < 1):
            raise ChainError(
                f"threshold={threshold:g} does not suit {images.dtype}, whose values go from 0 to "
                f"{top:g}. Give it in those units."
            )
        if top == 1 and values.max() > ranges.HIGHEST_FRACTION:
            raise ChainError(
                f"it takes floats from 0 to 1, and field {self._field!r} reaches {values.max():g}. "
                "Put it before the stage that makes floats, or give cast scale=1/255."
            )
        out = np.empty_like(values)
        kernels.solarize(values, np.float32(threshold), top, out)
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
        self._chance, self._value = p, value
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
        chosen = _chosen(keys, self._chance)
        chosen = chosen[found[chosen]]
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
