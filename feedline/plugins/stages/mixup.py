"""Mixing each picture and its label with a partner's."""

from collections.abc import Sequence

import numpy as np

from feedline.contract.argument_types import Amount, Share, Side
from feedline.contract.bases import Upstream
from feedline.contract.undeclared import Undeclared
from feedline.core.batch import Array, Batch, Column, Keys, Sample, column_of, promoted
from feedline.core.errors import RowError, UsageError
from feedline.core.nested import shown
from feedline.core.runtime import buffers
from feedline.plugins.stages.base import (
    BuiltinStage,
    chances,
    highest_value,
    on_arrays,
    pixel_planes,
)

_PARTNER = "__partner__"


class Mixup(BuiltinStage):
    """Blend each image with a partner's, or paste a box of it, and mix their labels to match.

    The label becomes a float32 row with a share for each class. The partner and the shares follow
    from the position, never from the batch. Images keep their dtype, and must have one size.

    Args:
        alpha: MixUp blends by a share from Beta(alpha, alpha). With 0 there is no blending.
        cutmix: The same for CutMix, whose box has that share of the area. If both are above 0, a
            fair coin chooses for each sample.
        p: The chance that a sample is mixed at all.
        classes: The number of classes. By default ``meta`` says, or labels that are rows already.
        smoothing: The share of each label that is spread evenly over all classes.
        distance: How many positions away the partner is, after a shuffle. Nothing is read twice if
            the number of ranks divides it, and twice it divides the global batch size.
        field: The field that holds the image, as C×H×W or H×W of uint8, uint16 or float32.
        label: The field that holds its class, as a whole number or a row of shares.
    """

    random = True
    feedline_partners = 1

    def __init__(
        self,
        alpha: Amount = 1,
        cutmix: Amount = 0,
        p: Share = 1,
        classes: Side | None = None,
        smoothing: Share = 0,
        distance: Side = 32,
        field: str = "image",
        label: str = "label",
    ) -> None:
        if not (alpha or cutmix):
            raise UsageError("mixup would mix nothing. Give alpha= or cutmix= above 0.")
        self._alpha, self._cutmix, self._p = float(alpha), float(cutmix), p
        self._classes, self._known_classes, self._smoothing = classes, classes, smoothing
        self._field, self._label = field, label
        self._masks: list[str] = []
        self.feedline_partner_distance = distance
        self.feedline_reads = self.writes = (field, label)

    def prepare(self, upstream: Upstream) -> None:
        records, kinds = upstream.records, upstream.records.kinds()
        for path, kind in kinds.items():
            if kind != "fixed" and path != (self._field,):
                raise _left_behind(shown(path))
        # The masks that need no kind are looked for in each batch.
        self._masks = [n for n in records.masks() if (n,) not in kinds and n not in self.writes]
        self._undeclared = Undeclared(self._field, kinds, [self._label, *self._masks])
        self.feedline_reads = (*self.writes, *self._masks)
        record = records[self._label]
        numbers, count = record.class_to_idx or record.classes, record.class_count
        if self._label == "label" and not (numbers or count):
            numbers, count = records.main("class_to_idx"), records.main("class_count")
        self._known_classes = self._classes or (max(numbers.values()) + 1 if numbers else count)

    def feedline_inspect(self, samples: list[Sample]) -> bool:
        return self._undeclared.refuse_any_in(samples)

    def __call__(self, batch: Batch, keys: Keys, partners: Sequence[Batch] = ()) -> Batch:
        for name in self._masks:
            if name in batch and np.ndim(batch[name][0]) > 1:
                raise _left_behind(name)
        (partner,) = partners
        own, other = (self._soft(column_of(each, self._label)) for each in (batch, partner))

        def mix(arrays: Batch, rows: slice) -> Batch:
            images, shares = self._mixed(arrays[self._field], arrays[_PARTNER], keys[rows])
            labels = own[rows] * shares[:, None] + other[rows] * (1 - shares[:, None])
            return {self._field: images, self._label: labels}

        both = {self._field: column_of(batch, self._field), _PARTNER: partner[self._field]}
        mixed = on_arrays(mix, both, [*both])
        return batch | {name: mixed[name] for name in self.writes}

    def _mixed(self, own: Array, other: Array, keys: Keys) -> tuple[Array, Array]:
        """The images, and the share of each that is its own."""
        from feedline.plugins.stages import mixup_kernels as kernels

        if (own.shape, own.dtype) != (other.shape, other.dtype):
            raise UsageError(
                f"this image is {own.dtype} of {own.shape[1:]}, and its partner {other.dtype} of "
                f"{other.shape[1:]}. Crop or resize them to one size first."
            )
        first, second = (pixel_planes(each, self._field) for each in (own, other))
        draws, size = chances(keys, 4), np.array(first.shape[2:])
        is_cut = draws[:, 0] < (0.5 if self._alpha and self._cutmix else bool(self._cutmix))
        shares = kernels.beta_draws(keys, np.where(is_cut, self._cutmix, self._alpha))
        shares[draws[:, 1] >= self._p] = 1
        centres = (draws[:, 2:] * size).astype(np.int64)
        halves = (np.sqrt((1 - shares) * is_cut)[:, None] * size / 2).astype(np.int64)
        lows, highs = np.maximum(centres - halves, 0), np.minimum(centres + halves, size)
        blended, out = np.where(is_cut, 1, shares), buffers.empty(first.shape, first.dtype)
        kernels.mix(first, second, blended, np.hstack([lows, highs]), highest_value(own), out)
        kept = blended * (1 - (highs - lows).prod(axis=1) / size.prod())
        return out.reshape(own.shape), kept.astype(np.float32)

    def _soft(self, column: Column) -> Array:
        labels, classes = promoted(column), self._known_classes
        is_numeric = isinstance(labels, np.ndarray) and labels.dtype.kind in "biuf"
        labels = np.asarray(labels if is_numeric else 0)
        if labels.ndim == 2 and self._classes in (None, labels.shape[1]):
            rows = labels.astype(np.float32)
        elif labels.ndim != 1 or labels.dtype.kind == "f":
            raise UsageError(
                f"field {self._label!r} must hold a whole number, or a row with a share for each "
                "class, in every sample. Name another with label=, or convert it with map()."
            )
        elif classes is None:
            raise UsageError("mixup needs classes=, since meta does not say how many there are.")
        elif (outside := (labels < 0) | (labels >= classes)).any():
            raise RowError(int(outside.argmax())) from UsageError(
                f"a label of {labels[outside][0]} is outside 0 to {classes - 1}. Raise classes=, "
                "or leave unlabelled samples out with where()."
            )
        else:
            rows = (labels[:, None] == np.arange(classes)).astype(np.float32)
        return rows * (1 - self._smoothing) + self._smoothing / rows.shape[1]


def _left_behind(name: str) -> UsageError:
    return UsageError(
        f"field {name!r} would no longer fit the mixed image. Leave it out with apply('select'), "
        "or declare it 'fixed' in meta['kinds']."
    )
