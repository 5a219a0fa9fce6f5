"""Rejection sampling."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.contract.calling import located, run_user_code
from feedline.contract.codec_adapter import Codecs
from feedline.contract.encoded import decoded
from feedline.contract.request import ALL_FIELDS, PLAIN, Request
from feedline.contract.signatures import takes
from feedline.contract.traits import RunTraits
from feedline.contract.values.functions import verdicts
from feedline.contract.values.global_seeds import Draws
from feedline.core.batch import (
    ORIGIN,
    Array,
    Batch,
    Column,
    Indices,
    Keys,
    interleave,
    take_rows,
)
from feedline.core.checking import whole_number
from feedline.core.digest import Private, call_text, derive_key
from feedline.core.errors import SampleError, in_rows
from feedline.core.runtime.locks import cached_property
from feedline.kernels.random import row_keys
from feedline.pipelines.ordering.permutation import shuffled
from feedline.pipelines.plan.calls import Built
from feedline.pipelines.plan.node import Node, NodeTraits, Order, Route, Wrapper
from feedline.pipelines.plan.scanning import scanned, scanned_lengths
from feedline.pipelines.plan.tree import name_sample, rekeyed


@dataclass(frozen=True, eq=False)
class Redraw(Wrapper):
    predicate: Callable[..., Any]
    max_tries: int
    is_thread_safe: bool
    key: int

    @cached_property
    def traits(self) -> NodeTraits:
        code = RunTraits(
            self.is_thread_safe, objects=(self.predicate,), draws=(Draws(self.predicate),)
        )
        return NodeTraits(
            Order.DRAWN, "redraw()", code=code, augments=True, judges=True, substitutes=True
        )

    @cached_property
    def _codecs(self) -> Codecs:
        return Codecs()

    @cached_property
    def _pools(self) -> dict[int, Node]:
        return {}

    def _substitutes(self, attempt: int, positions: Indices) -> tuple[Node, Indices]:
        """Each attempt permutes the epoch and augments it afresh, so no two draws are alike."""
        if attempt not in self._pools:
            self._pools[attempt] = rekeyed(
                self.parent, f"redraw {self.key} {attempt}", lambda node: node.traits.augments
            )
        key = np.uint64(derive_key(self.key, "pick", attempt))
        return self._pools[attempt], shuffled(positions, self.size, key)

    def read(self, positions: Indices, request: Request = PLAIN) -> Batch:
        routes, batches = zip(*self._accepted(positions, request), strict=True)
        places = [route.rows for route in routes]
        return {n: interleave([b[n] for b in batches], places, n) for n in batches[0]}

    def true_route(self, positions: Indices) -> list[Route]:
        return [route for route, _ in self._accepted(positions, PLAIN)]

    def _accepted(self, positions: Indices, request: Request) -> Iterator[tuple[Route, Batch]]:
        """The rows that each attempt settles."""
        pending = np.arange(len(positions))
        for attempt in range(self.max_tries):
            node, drawn = self.parent, positions[pending]
            if attempt:
                node, drawn = self._substitutes(attempt, drawn)
            keys = row_keys(derive_key(self.key, "judge", attempt), positions[pending])
            with in_rows(pending):
                batch, accepted = self._try(node, drawn, keys, request)
            if accepted.any():
                rows = np.flatnonzero(accepted)
                yield Route(node, pending[rows], drawn[rows]), take_rows(batch, rows)
            pending = pending[~accepted]
            if not len(pending):
                return
        reason = (
            f"the predicate rejected {self.max_tries:,} samples in a row. Loosen it, raise "
            "max_tries, or choose the samples with where()."
        )
        raise SampleError("redraw()", reason, int(pending[0]))

    def _try(self, node: Node, drawn: Indices, keys: Keys, request: Request) -> tuple[Batch, Array]:
        batch = node.read(drawn, request.asking(ALL_FIELDS, request.encoded))
        try:
            samples = {n: decoded(c, self._codecs) for n, c in batch.items() if n != ORIGIN}
            judge = functools.partial(
                verdicts, self.predicate, samples, keys, *self.traits.code.draws
            )
            accepted = run_user_code(self.predicate, self.is_thread_safe, request, judge)
            return request.narrowed(batch), np.array(accepted)
        except Exception as error:
            failure = located(
                error, "redraw()", drawn, functools.partial(name_sample, node), node.read
            )
            raise failure from failure.__cause__

    def column(self, name: str, positions: Indices | None = None) -> Column:
        return scanned(self, name, positions)

    def lengths(self, name: str, positions: Indices | None = None) -> Indices:
        return scanned_lengths(self, name, positions)


def redraw(
    base: Built[Node],
    predicate: Callable[..., Any],
    seed: int | None,
    max_tries: int,
    thread_safe: bool,
) -> Built[Node]:
    takes(predicate, "rng")
    lineage, key = base.lineage.keyed("redraw", seed)
    node = Redraw(base.node, predicate, whole_number("max_tries", max_tries), thread_safe, key)
    return base.then(
        node, lineage.then_ordering(call_text("redraw", Private(predicate), seed=lineage.seed))
    )
