"""Crops and mirror images along other axes than a picture's two, as of sound and volumes."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from feedline.contract.argument_types import Fields
from feedline.contract.bases import Upstream
from feedline.contract.values.copies import as_array
from feedline.core.batch import Array, Batch, Keys, Sample
from feedline.core.errors import ChainError, UsageError
from feedline.core.nested import shown
from feedline.core.runtime import buffers
from feedline.plugins.stages.base import chances, on_arrays
from feedline.plugins.stages.geometry.targets import SpatialStage, by_kind

#: Shorter fields may have a series' length by chance, and fewer rows are a series' channels.
_LEAST_TELLING = 8


class AxesStage(SpatialStage):
    """Moves the last ``count`` axes of a field and of its masks. A subclass writes ``_moved``."""

    feedline_part = None

    def __init__(self, count: int, field: str, masks: Fields | None) -> None:
        self._count, self._lengths_passed = count, False
        super().__init__(field, masks)

    def prepare(self, upstream: Upstream) -> dict[str, Any]:
        meta = super().prepare(upstream)
        if self.declared.has_coordinates:
            raise UsageError(
                "along these axes it cannot move boxes or keypoints. Draw them as masks, or "
                "declare them 'fixed'."
            )
        # Being moved makes two axes count as a picture, which a series must not.
        records = upstream.records
        has_places = any(record.lookup for record in records.values())
        is_picture = has_places or self.field in records.playing("image")
        return meta if self._count > 1 or is_picture else {}

    def _moved(self, name: str, array: Array, keys: Keys) -> Array:
        raise NotImplementedError

    def __call__(self, batch: Batch, keys: Keys) -> Batch:
        def move(flat: Batch, _: Sequence[Keys]) -> Batch:
            return on_arrays(together, flat, self.moved_fields(flat))

        def together(arrays: Batch, rows: slice) -> Batch:
            self._check_sides(arrays)
            return {name: self._moved(name, array, keys[rows]) for name, array in arrays.items()}

        is_nested = any(len(path) > 1 for path in self.declared.moving)
        return (by_kind([self], move) if is_nested else move)(batch, [keys])

    def moved_fields(self, batch: Batch) -> list[str]:
        """Beside a series, a usual mask needs only one axis."""
        usual = (
            n for n in self.masks if n in batch and np.ndim(as_array(batch[n][0])) >= self._count
        )
        return list(dict.fromkeys([*super().moved_fields(batch), *usual]))

    def _check_sides(self, arrays: Batch) -> None:
        shape, count = arrays[self.field].shape[1:], self._count
        if len(shape) < count:
            raise UsageError(f"field {self.field!r} has the shape {shape}, without {count} axes")
        for name, array in arrays.items():
            if array.shape[1:][-count:] != shape[-count:]:
                raise UsageError(
                    f"field {name!r} is {array.shape[1:]} and {self.field!r} is {shape}, so they "
                    "cannot move together. Give them the same last axes, or keep it still with "
                    f"with_meta(kinds={{{name!r}: 'fixed'}})."
                )

    def feedline_inspect(self, samples: list[Sample]) -> bool:
        if self._count == 1:
            if not self._lengths_passed:  # Only once, since each look may match by chance.
                self._refuse_any_as_long(samples)
                self._lengths_passed = True
            shape = np.shape(as_array(samples[0][self.field]))
            if len(shape) < 2 or (len(shape) == 2 and shape[0] < _LEAST_TELLING):
                return False
        return super().feedline_inspect(samples)

    def _refuse_any_as_long(self, samples: list[Sample]) -> None:
        known = {*self.writes, *map(shown, self.declared.kinds)}
        for name in (name for name in samples[0] if name not in known):
            pairs = [(_length(sample[name]), _length(sample[self.field])) for sample in samples]
            if all(own == main >= _LEAST_TELLING for own, main in pairs):
                raise ChainError(
                    f"it changes {self.field!r}, and would leave {name!r} behind, which is as "
                    f"long. To move it too, give masks={name!r}. If it has nothing to do with "
                    f"that, say with_meta(kinds={{{name!r}: 'fixed'}}) first."
                )


def _length(value: Any) -> int:
    return value.shape[-1] if isinstance(value, np.ndarray) and value.ndim else 0


class AxesCrop(AxesStage):
    def __init__(
        self,
        size: Sequence[int],
        field: str,
        masks: Fields | None,
        is_random: bool = False,
        padding: int | Sequence[int] = 0,
        padding_mode: Literal["constant", "reflect"] = "constant",
        fill: float = 0,
        mask_fill: float | None = None,
    ) -> None:
        super().__init__(len(size), field, masks)
        if np.ndim(padding) and np.size(padding) != len(size):
            raise UsageError(f"padding must be one number, or one for each of {len(size)} axes")
        self._size, self._margins = np.array(size), np.broadcast_to(padding, len(size))
        self.random, self._reflects = is_random, padding_mode == "reflect"
        self.fill, self.mask_fill, self.feedline_shrinks = fill, mask_fill, True

    def _moved(self, name: str, array: Array, keys: Keys) -> Array:
        sides = array.shape[-self._count :]
        if ((slack := sides + 2 * self._margins - self._size) < 0).any():
            size, found = ("×".join(map(str, each)) for each in (self._size, sides))
            raise UsageError(
                f"a crop of {size} is larger than the last axes of {name!r}, which are {found}. "
                "Lower size, or pad first."
            )
        starts = np.tile(np.rint(slack / 2), (len(keys), 1))
        if self.random:
            starts = chances(keys, self._count) * (slack + 1)
        if self._margins.any():
            array = self._padded(name, array)
        out = buffers.empty((*array.shape[: -self._count], *self._size.tolist()), array.dtype)
        for row, own in enumerate(starts.astype(np.int64)):
            out[row] = array[row][..., *map(slice, own, own + self._size)]
        return out

    def _padded(self, name: str, array: Array) -> Array:
        widths = [(each, each) for each in (*[0] * (array.ndim - self._count), *self._margins)]
        if self._reflects:
            return np.pad(array, widths, "reflect")
        return np.pad(array, widths, constant_values=self.fill_for(name, array)[0])


class AxesFlip(AxesStage):
    def __init__(self, axes: Sequence[int], p: float, field: str, masks: Fields | None) -> None:
        if not axes or max(axes) >= 0 or len(set(axes)) < len(axes):
            raise UsageError(
                "axis counts from the end, since a mask has no axis of channels. Give -1 for a "
                "series, -2 for upside down, or (-3, -2, -1) for a volume, and each only once."
            )
        super().__init__(-min(axes), field, masks)
        self._axes, self._p, self.random = np.array(axes), p, 0 < p < 1

    def _moved(self, name: str, array: Array, keys: Keys) -> Array:
        out = buffers.empty(array.shape, array.dtype)
        for row, is_flipped in enumerate(chances(keys, len(self._axes)) < self._p):
            out[row] = np.flip(array[row], tuple(self._axes[is_flipped]))
        return out
