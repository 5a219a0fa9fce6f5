"""Subtracting a mean and dividing by a standard deviation, given or computed."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from feedline.contract.argument_types import Side
from feedline.contract.bases import FusedPass, Upstream
from feedline.contract.facts import BY_FIELD
from feedline.core.batch import Batch, Keys
from feedline.core.errors import PluginError, UsageError
from feedline.plugins.stages.base import BuiltinStage, OnDevice
from feedline.plugins.stages.figures import Figures
from feedline.plugins.stages.geometry.passes import CropStage, fused

_Numbers = float | Sequence[float] | np.ndarray
_NOTED = {"mean", "std", "scale", "field", "axis"}


class Normalize(BuiltinStage):
    """(value·scale − mean) / std as float32; mean and std are computed unless given.

    They are computed when the stage is added, from the samples that can be read, and come out the
    same on every rank. After a
    ``split``, every part gets those of the part that is trained on. Pixels that are NaN, or hold a
    value in ``meta["image_nodata"]``, are left out of them and come out as 0.
    ``meta["normalize"]`` then holds the arguments that repeat it on other data, as in
    ``valid.apply("normalize", **train.meta["normalize"])``.

    Args:
        mean: One number, or one for each channel, in the units after ``scale``. Give both ``mean``
            and ``std``, or neither.
        std: The standard deviation, given as ``mean`` is, and above 0.
        scale: What values are multiplied by first; by default, 1. ImageNet's figures on values from
            0 to 255 need ``1 / 255``.
        per_channel: Whether computed statistics are for each channel, or for all values together.
        max_samples: The most samples to compute the statistics from.
        field: The field to normalize. By default ``image``, or ``x`` if there is no ``image``.
        axis: The axis of a sample that holds its channels. By default the C of C×H×W, or the
            entries of a vector; H×W counts as one channel. Four axes may need it.
        on_device: Whether a loader does this on its device, after the transfer. For that it must
            come last, or only before other such stages.
        each: In place of the figures of one field, a dict of them for each of several, as
            ``meta["normalize"]`` has after several fields were normalised.
    """

    figures_type = Figures

    def __init__(
        self,
        mean: _Numbers | None = None,
        std: _Numbers | None = None,
        scale: float | None = None,
        per_channel: bool = True,
        max_samples: Side = 10_000,
        field: str | None = None,
        axis: int | None = None,
        on_device: OnDevice = False,
        each: Sequence[Mapping[str, Any]] = (),
    ) -> None:
        is_alone = all(given is None for given in (mean, std, scale, field, axis))
        if each and not (is_alone and all({"mean", "std"} <= a.keys() <= _NOTED for a in each)):
            raise UsageError(
                "each= takes a dict for each field, with its mean and std, and perhaps its scale, "
                "field and axis. Give those only there."
            )
        one = functools.partial(self.figures_type, mean, std, scale, field, axis, per_channel)
        self.figures = [self.figures_type(**arguments) for arguments in each] or [one()]
        self._max_samples, self._is_on_device = max_samples, on_device
        self.feedline_reads = self.writes = tuple({n: 0 for f in self.figures for n in f.names})

    def prepare(self, upstream: Upstream) -> dict[str, Any]:
        noted, by_field = _noted(upstream), {}
        for figures in self.figures:
            figures.records, figures.were_noted = upstream.records, figures.field in noted
            figures.refuse_twice(figures.name)
            if not figures.are_given:
                figures.measure(self._measured(upstream, figures))
                figures.refuse_twice(figures.name)
            noted[figures.field] = figures.arguments
            by_field[figures.name] = {
                "figures": figures.arguments,
                "is_measured": not figures.are_given or None,
            }
        # No-data values are told by rules that only the host has.
        if self._is_on_device and not any(each.has_no_data for each in self.figures):
            self.feedline_on_device = self._on_device
        first, *more = noted.values()
        return {"normalize": {"each": [first, *more]} if more else first, BY_FIELD: by_field}

    def _measured(self, upstream: Upstream, figures: Figures) -> Iterator[Batch]:
        return upstream.training_batches(self._max_samples, figures.names)

    def __call__(self, batch: Batch, keys: Keys) -> Batch:
        return functools.reduce(lambda done, each: each.applied(done), self.figures, batch)

    def _on_device(self, batch: Batch) -> Batch:
        return functools.reduce(lambda done, each: each.on_device(done), self.figures, batch)

    @property
    def feedline_part(self) -> "Normalize":
        return self

    def as_pass(self, batch: Batch, keys: Sequence[Keys]) -> Batch:
        return self(batch, keys[0])

    def feedline_fuse(self, earlier: Sequence[Any]) -> FusedPass | None:
        figures, *others = self.figures
        is_plain = not others and figures.axis is None and not figures.has_no_data
        if not is_plain or getattr(earlier[0], "field", None) != figures.name:
            return None
        one_pass = fused(earlier, figures.of_planes)
        if one_pass is None or isinstance(earlier[0], CropStage):
            return one_pass
        return functools.partial(_finished, one_pass, figures)


def _finished(one_pass: FusedPass, figures: Figures, batch: Batch, keys: Sequence[Keys]) -> Batch:
    return figures.after_resampling(one_pass(batch, keys))


def _noted(upstream: Upstream) -> dict[str | None, dict[str, Any]]:
    """The figures in ``meta`` so far, by the ``field`` that was given with them."""
    entry = None
    with contextlib.suppress(PluginError):
        entry = upstream.meta.get("normalize")
    entries = entry.get("each", [entry]) if isinstance(entry, dict) else []
    return {each.get("field"): each for each in entries if {"mean", "std"} <= each.keys() <= _NOTED}
