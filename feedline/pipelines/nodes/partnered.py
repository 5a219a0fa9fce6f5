"""Stages that make each row from several samples."""

import functools
from dataclasses import dataclass

import numpy as np

from feedline.contract.calling import located
from feedline.contract.request import PLAIN, Request
from feedline.core.batch import ORIGIN, Batch, Column, Indices, cut, take
from feedline.core.digest import derive_key
from feedline.core.errors import in_rows
from feedline.core.runtime import buffers
from feedline.core.runtime.locks import cached_property
from feedline.kernels.random import row_keys
from feedline.pipelines.nodes.transform import Transform
from feedline.pipelines.plan.node import Node, NotFixedError, Route
from feedline.pipelines.plan.tree import name_sample, reordered_by


@dataclass(frozen=True, eq=False)
class Partnered(Transform):
    """Partners are other positions of the same epoch of its parent."""

    @cached_property
    def _is_shuffled(self) -> bool:
        return reordered_by(self.parent) is not None

    def partner_positions(self, positions: Indices) -> Indices:
        """Partners × rows."""
        count, size = self.stage.traits.partners, self.size
        indices, numbers = positions % size, np.arange(1, count + 1)[:, None]
        if not self._is_shuffled:
            # Neighbours would be alike, and the same in every epoch.
            keys = row_keys(derive_key(self.key, "partners"), positions)
            distances = (keys % np.uint64(max((size - 1) // count, 1))).astype(np.int64) + 1
            return positions - indices + (indices + numbers * distances) % size
        # A rank has every so-many-th position, so a group that far apart is in one rank's batch.
        distance = min(self.stage.traits.partner_distance, max(size // (count + 1), 1))
        group = distance * (count + 1)
        firsts = indices - indices % group
        in_group = firsts + (indices + numbers * distance) % group
        found = np.where(firsts + group <= size, in_group, (indices - numbers * distance) % size)
        return positions - indices + found

    def route(self, positions: Indices) -> list[Route]:
        rows = np.arange(len(positions))
        every = positions, *self.partner_positions(positions)
        return [Route(self.parent, rows, each) for each in every]

    def read(self, positions: Indices, request: Request = PLAIN) -> Batch:
        if request.scan and not self._affects(request):
            return self.parent.read(positions, request)
        own, partners = self._inputs(positions, request)
        try:
            return self._applied(own, partners, positions, request)
        except Exception as error:
            name = functools.partial(name_sample, self)
            failure = located(
                error, self.stage.name, positions, name, functools.partial(self._retry, request)
            )
            raise failure from failure.__cause__

    def _inputs(self, positions: Indices, request: Request) -> tuple[Batch, list[Batch]]:
        """Each sample is read once, however many rows need it."""
        count, wanted = len(positions), self.partner_positions(positions)
        every = np.append(positions, wanted)
        _, firsts, alike = np.unique(every, return_index=True, return_inverse=True)
        read = np.append(np.arange(count), np.sort(firsts[firsts >= count]))
        with in_rows(read % count):
            batch = self.parent.read(every[read], self.stage.needs(request))
        places = np.searchsorted(read, firsts[alike[count:]]).reshape(wanted.shape)
        given = [name for name in batch if name != ORIGIN and self.stage.traits.is_given(name)]
        partners = [
            {name: _take_into_buffer(batch[name], rows) for name in given} for rows in places
        ]
        return batch if len(read) == count else cut(batch, slice(count)), partners

    def _applied(
        self, own: Batch, partners: list[Batch], positions: Indices, request: Request
    ) -> Batch:
        return self.stage(own, row_keys(self.key, positions), len(positions), request, partners)

    def _retry(self, request: Request, positions: Indices) -> Batch:
        whole = Request(run_serial=request.run_serial)
        return self._applied(*self._inputs(positions, whole), positions, whole)

    def parent_stops(self, stop: int) -> list[int]:
        return Node.parent_stops(self, stop)

    def varies(self, name: str | None) -> bool:
        return self.stage.traits.may_write(name) or super().varies(name)

    def unshuffled(self) -> Node:
        raise NotFixedError(self.stage.name)


def _take_into_buffer(column: Column, rows: Indices) -> Column:
    """As ``take``, but into recycled memory: touching fresh pages costs more than the copy."""
    if not isinstance(column, np.ndarray):
        return take(column, rows)
    out = buffers.empty((len(rows), *column.shape[1:]), column.dtype)
    # With the default mode, NumPy would copy through a temporary array.
    return column.take(rows, axis=0, out=out, mode="clip")
