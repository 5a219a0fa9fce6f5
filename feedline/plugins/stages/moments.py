"""The mean and standard deviation of each channel, over many batches."""

import numpy as np

from feedline.core.batch import Array
from feedline.core.errors import UsageError


class Moments:
    """Chan's merging of means and squared deviations, which a large offset does not upset."""

    def __init__(self) -> None:
        self._count = self._mean = self._squares = np.zeros(0)

    def add(self, values: Array, missing: Array) -> None:
        if not len(self._count):
            self._count = self._mean = self._squares = np.zeros(values.shape[1])
        if values.shape[1] != len(self._count):
            raise UsageError(
                f"normalize finds samples with {len(self._count)} channels and with "
                f"{values.shape[1]}. Convert them to one number, or use per_channel=False."
            )
        wide = values.astype(np.float64)
        count = missing[:, 0].size - missing.sum(axis=(0, 2))
        wide[missing] = 0
        mean = wide.sum(axis=(0, 2)) / np.maximum(count, 1)
        wide -= mean[:, None]
        wide[missing] = 0
        shift = mean - self._mean
        share = count / np.maximum(self._count + count, 1)
        squares = np.square(wide, out=wide).sum(axis=(0, 2))
        self._squares = self._squares + squares + shift**2 * self._count * share
        self._mean, self._count = self._mean + shift * share, self._count + count

    def result(self) -> tuple[Array, Array]:
        if not self._count.all():
            raise UsageError(
                "normalize finds a channel with nothing but NaN and no data. Leave it out."
            )
        return self._mean, np.sqrt(self._squares / self._count)
