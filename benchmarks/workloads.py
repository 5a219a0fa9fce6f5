"""The data that every contender reads and writes, and the check on each epoch."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.sizes import sized

SHARDS = 8
_PAGE = 4096


@dataclass(frozen=True)
class Workload:
    name: str
    size: int
    #: The dtype and shape of each field besides ``label``.
    layout: dict[str, tuple[str, tuple[int, ...]]]
    batch_size: int
    labelled: bool = True

    @property
    def per_shard(self) -> int:
        return self.size // SHARDS

    @functools.cached_property
    def data(self) -> dict[str, np.ndarray]:
        rng = np.random.default_rng(0)
        data = {
            name: rng.integers(0, 256, (self.size, *shape), np.uint8).astype(dtype, copy=False)
            for name, (dtype, shape) in self.layout.items()
        }
        return data | {"label": rng.integers(0, 10, self.size)} if self.labelled else data

    @functools.cached_property
    def _expected_sum(self) -> int:
        return _check_value(self.data)

    def consume(self, batches: Iterable[Mapping[str, Any]]) -> int:
        """Touch every page of an epoch of tensors, and check its count and label sum."""
        count = total = 0
        for batch in batches:
            arrays = {name: batch[name].numpy() for name in self.data}
            for name in self.layout:
                arrays[name].reshape(-1).view(np.uint8)[::_PAGE].tobytes()
            count += len(arrays[name])
            total += _check_value(arrays)
        if (count, total) != (self.size, self._expected_sum):
            raise RuntimeError(f"an epoch of {self.name} has {count} samples that sum to {total}")
        return count


def _check_value(arrays: Mapping[str, np.ndarray]) -> int:
    return int((arrays["label"] if "label" in arrays else arrays["mask"][:, 0, 0]).sum())


def workloads() -> Iterator[Workload]:
    yield Workload("small", sized(200_000, 10_000), {"x": ("float32", (64,))}, 256)
    yield Workload("image", sized(50_000, 4_000), {"image": ("uint8", (3, 32, 32))}, 256)
    yield Workload("vignette", sized(30_000, 2_000), {"image": ("uint8", (1, 128, 128))}, 256)
    patch = {"image": ("uint8", (4, 256, 256)), "mask": ("uint8", (256, 256))}
    yield Workload("patch", sized(2_000, 256), patch, 32, labelled=False)


def workload(name: str) -> Workload:
    return next(each for each in workloads() if each.name == name)
