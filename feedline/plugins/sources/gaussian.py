"""Random samples, for testing and profiling without data."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np

from feedline.contract.argument_types import Count, Incidental, Seed, Side
from feedline.core.batch import Array, Batch, Indices
from feedline.core.checking import checked_weights
from feedline.core.digest import derive_key, dtype_text
from feedline.core.errors import UsageError
from feedline.core.runtime import buffers
from feedline.core.runtime.locks import cached_property
from feedline.plugins.sources.base import GeneratedSource

_CLASS_SPACING = 6.0
_IMAGE_MARGIN = 3.0
_REBUILT = ("_keys", "_pool", "_device_pools")


class Gaussian(GeneratedSource):
    """Normal noise with labels; with kind="separable", around a mean for each class.

    It is for tests and profiling. Samples have ``x``, with a standard deviation of 1, and an int64
    ``label``. Each is generated from the seed and its index when it is read, so any size is free to
    open.

    Args:
        size: The number of samples.
        shape: The shape of ``x``. By default 64 values, or 3×32×32 with ``as_image``.
        classes: The number of classes. By default 2, or the length of ``class_weights``.
        class_weights: How likely each class is. By default they are equally likely.
        dtype: That of ``x``: float16, float32 or float64.
        seed: Seeds the labels and the noise. With one, a smaller size is the start of a larger.
            Without, each size has other samples.
        kind: With ``"gaussian"`` every mean is 0, so labels cannot be learnt. With ``"separable"``
            two classes have the means -3 and 3, and more are at least as far apart.
        unique: Generates only this many samples, holds them in memory and cycles through them, so
            that generating takes no time in a benchmark.
        one_hot: Whether ``label`` is one-hot, as float32 with the classes on its first axis.
        label_shape: Gives each sample an array of labels, such as one for each pixel. With
            ``"separable"``, ``shape`` must end in it.
        as_image: Whether samples have a uint8 ``image`` that spans 0 to 255, in place of ``x``.
        on_device: With ``unique``: whether a loader keeps those samples on its device, so that only
            indices are sent there. This shows how fast a model trains when data costs nothing.
    """

    def __init__(
        self,
        size: Count = 10_000,
        shape: Side | tuple[Side, ...] | None = None,
        classes: Side | None = None,
        class_weights: Sequence[float] | None = None,
        dtype: Any = "float32",
        seed: Seed = None,
        kind: Literal["gaussian", "separable"] = "gaussian",
        unique: Side | None = None,
        one_hot: bool = False,
        label_shape: Side | tuple[Side, ...] = (),
        as_image: bool = False,
        on_device: Annotated[bool, Incidental] = False,
    ) -> None:
        super().__init__(size, seed)
        self._shape = _as_shape(((3, 32, 32) if as_image else 64) if shape is None else shape)
        self._label_shape = _as_shape(label_shape)
        self._classes = classes or (2 if class_weights is None else len(class_weights))
        self._dtype = _float_dtype(dtype)
        self._unique = unique if unique is not None and unique < size else None
        self._one_hot = one_hot
        self._as_image = as_image

        weights = np.ones(self._classes) if class_weights is None else class_weights
        if len(weights) != self._classes:
            raise UsageError(f"class_weights has {len(weights)} entries for {classes} classes")
        totals = np.cumsum(checked_weights(weights, "class_weights"))
        self._thresholds = totals[:-1] / totals[-1]
        self._means = self._class_means() if kind == "separable" else np.zeros((0, 1), np.float32)
        self.meta = {"classes": self._classes}
        if on_device and unique is None:
            raise UsageError("on_device=True needs unique=, the number of samples to keep there")
        self.feedline_on_device = self._read_on_device if on_device else None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _REBUILT}

    def read(self, indices: Indices) -> Batch:
        if self._unique is None:
            return self._generate(indices)
        rows = indices % self._unique
        return {name: column.take(rows, axis=0) for name, column in self._pool.items()}

    def column(self, name: str) -> Array:
        if name != "label" or self._label_shape:
            raise KeyError(name)
        indices = np.arange(self._size)
        return self._shaped(self._labels(indices % self._unique if self._unique else indices))

    @cached_property
    def _keys(self) -> list[np.uint64]:
        return [np.uint64(derive_key("gaussian", part, self._seed)) for part in ("label", "x")]

    @cached_property
    def _pool(self) -> Batch:
        return self._generate(np.arange(self._unique or self._size))

    @cached_property
    def _device_pools(self) -> dict[Any, Batch]:
        return {}

    def _read_on_device(self, indices: Any) -> Batch:
        import torch

        if (device := indices.device) not in self._device_pools:
            columns = self._pool.items()
            self._device_pools[device] = {n: torch.from_numpy(c).to(device) for n, c in columns}
        rows = indices % (self._unique or self._size)
        return {name: column[rows] for name, column in self._device_pools[device].items()}

    def _generate(self, indices: Indices) -> Batch:
        from feedline.plugins.sources import gaussian_kernels as kernels

        labels = self._labels(indices)
        x = buffers.empty((len(indices), math.prod(self._shape)), np.float32)
        kernels.draw_features(self._keys[1], indices, labels, self._means, x)
        x = x.reshape(-1, *self._shape)
        if not self._as_image:
            return {"x": x.astype(self._dtype, copy=False), "label": self._shaped(labels)}
        x *= np.float32(127.5 / (self._means.max(initial=0) + _IMAGE_MARGIN))
        x += np.float32(128)
        return {"image": x.clip(0, 255, out=x).astype(np.uint8), "label": self._shaped(labels)}

    def _labels(self, indices: Indices) -> Array:
        from feedline.plugins.sources import gaussian_kernels as kernels

        labels = np.empty((len(indices), math.prod(self._label_shape)), np.int64)
        kernels.draw_labels(self._keys[0], indices, self._thresholds, labels)
        return labels

    def _shaped(self, labels: Array) -> Array:
        if not self._one_hot:
            return labels.reshape(-1, *self._label_shape)
        hot = labels[:, None] == np.arange(self._classes)[:, None]
        return hot.astype(np.float32).reshape(-1, self._classes, *self._label_shape)

    def _class_means(self) -> Array:
        """Each class's digits in the smallest base that tells them apart, 6 to a step.

        Features take the digits in turn. With dense labels the features are the axes of
        ``shape`` before ``label_shape``, such as the channels of a pixel.
        """
        leading = len(self._shape) - len(self._label_shape)
        if leading < 0 or self._shape[leading:] != self._label_shape:
            raise UsageError(
                f"with kind='separable', shape={self._shape} must end in "
                f"label_shape={self._label_shape}, so that each label has features of its own"
            )
        features = math.prod(self._shape[:leading])
        base, digits = 2, 1
        while base**digits < self._classes:
            base, digits = (base, digits + 1) if digits < features else (base + 1, 1)
        places = np.arange(self._classes)[:, None] // base ** np.arange(digits) % base
        return np.asarray((places - (base - 1) / 2) * _CLASS_SPACING, np.float32)


def _as_shape(shape: int | Sequence[int]) -> tuple[int, ...]:
    return (shape,) if isinstance(shape, int) else tuple(shape)


def _float_dtype(dtype: Any) -> np.dtype[Any]:
    name = dtype_text(dtype)
    if name not in ("float16", "float32", "float64", "float"):
        raise UsageError(
            f"dtype must be float16, float32 or float64, not {dtype!r}. "
            "For uint8 pictures, use as_image=True."
        )
    return np.dtype(name)
