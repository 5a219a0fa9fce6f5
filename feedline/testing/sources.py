"""The checks of a source, or of a whole pipeline."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from feedline.contract.codec_adapter import Codecs
from feedline.contract.request import ALL_FIELDS, NO_FIELDS, PLAIN, FieldSet, Request
from feedline.contract.values.copies import own_sample
from feedline.core.batch import Sample, same_values, samples_of, take
from feedline.pipelines import entry
from feedline.pipelines.nodes.transform import unfused
from feedline.pipelines.pipeline import Pipeline
from feedline.pipelines.plan.reading import read_at
from feedline.pipelines.plan.tree import code_of, running, sources_among
from feedline.testing import findings
from feedline.testing.findings import Findings, Outcome, Skipped, difference

_CHECKED = 32
_LARGEST_COLUMN = 2**24
_BY_INDEX = "make each sample from its index alone, as with np.random.default_rng([seed, index])"


def check_source(source: Any, /, **arguments: Any) -> None:
    """Check that a source, or a whole pipeline, gives the same samples however it is read.

    It looks for draws from the global generators, dependence on read order or batch size, fields or
    dtypes that change, batches that share memory with the source, and failure on threads or after
    pickling. It also compares ``column``, reads of single fields, and stages that run as one pass
    with plain reads. It reads about 32 samples, so it can miss a rare fault.

    Args:
        source: A name, class or object, as for ``fl.source``, or a pipeline. With a name or a
            class, a second instance is also compared with the first.
        **arguments: The source's arguments, as for ``fl.source``.

    Raises:
        AssertionError: If any check fails. It lists each fault and how to fix it.
        UsageError: If no source can be made from the arguments.

    Example:
        >>> from feedline.testing import check_source
        >>> check_source("gaussian", size=50)
    """
    findings.conclude(f"Source {findings.name_of(source)}", source_findings(source, arguments))


def source_findings(source: Any, arguments: dict[str, Any]) -> Findings:
    trial = _Trial(lambda: entry.source(source, **arguments))
    checks: dict[str, Any] = {
        "reading": (trial.reading, "return a dict of fields for every index below len()"),
        "schema": (
            lambda: findings.schema_change(trial.samples),
            "give every sample the same fields and dtypes",
        ),
        "global randomness": (lambda: findings.uses_globals(trial.each_alone), _BY_INDEX),
        "read order": (trial.read_order, f"keep no state between reads; {_BY_INDEX}"),
        "new instance": (
            trial.new_instance,
            "seed the constructor by an argument, and sort any listing",
        ),
        "batch size": (
            trial.batch_size,
            "make each row of read() from its own index, as __getitem__ does",
        ),
        "mutation": (trial.mutation, "return new arrays, or do not set returns_copies"),
        "threads": (trial.threads, "open handles in open(), or do not set thread_safe"),
        "pickling": (trial.pickling, "open files and connections in open(), not in __init__"),
        "columns": (trial.columns, "return from column() just what the samples hold, in order"),
    }
    if trial.reads_fields_apart:
        checks["fields"] = trial.fields, "give each field alike, whichever others are asked for"
    if trial.has_fused_stages:
        checks["fusion"] = trial.fusion, "make the pass give just what the separate stages give"
    return findings.run(checks)


class _Trial:
    def __init__(self, make: Callable[[], Pipeline]) -> None:
        self._make, self._data = make, make()
        size, half = len(self._data), _CHECKED // 2
        spread = [step * (size - 1) // half for step in range(half + 1)]
        self._indices = np.unique([*range(min(size, half)), *spread])
        self._node = self._data._node
        self.samples: list[Sample] = []
        nodes = list(running(self._node))
        self.has_fused_stages = any(node.traits.fused > 1 for node in nodes)
        #: The source's adapter, if no stage follows it.
        self._adapter = next((each.adapter for each in sources_among([self._node])), None)
        self.reads_fields_apart = any(
            source.adapter.takes_fields or source.adapter.traits.leaves_encoded
            for source in sources_among(nodes)
        )

    def each_alone(self, data: Pipeline | None = None) -> list[Sample]:
        return [(data or self._data)[index] for index in self._indices.tolist()]

    def reading(self) -> None:
        self.samples = [own_sample(sample) for sample in self.each_alone()]
        _ = self._data.meta, self._data.blocks

    def read_order(self) -> str | None:
        backwards = [self._data[index] for index in self._indices[::-1].tolist()]
        return difference(self.samples, backwards[::-1], "when samples are read again, in reverse")

    def new_instance(self) -> str | None:
        return difference(self.samples, self.each_alone(self._make()), "in a second instance")

    def batch_size(self) -> Outcome:
        if code_of(self._node).follows_batch:
            return Skipped("A stage is meant to follow the batch.")
        together = list(samples_of(read_at(self._node, self._indices)))
        if fault := difference(self.samples, together, "when samples are read together"):
            return fault
        if (adapter := self._adapter) and {"read", "__getitem__"} <= adapter.methods:
            items = samples_of(PLAIN.fitted(adapter.read_one_by_one(self._indices), adapter.codecs))
            return difference(self.samples, list(items), "between read() and __getitem__")
        return None

    def mutation(self) -> str | None:
        for _ in range(2):
            kept = list(samples_of(findings.scribbled(self._data.read(self._indices))))
            again = list(samples_of(self._data.read(self._indices)))
            if fault := difference(kept, again, "after a batch was written to"):
                return fault
        return None

    def threads(self) -> Outcome:
        if not code_of(self._node).thread_safe:
            return findings.NOT_THREAD_SAFE
        indices = self._indices.tolist()
        found = findings.on_threads(lambda row: self._data[indices[row]], len(indices))
        return difference(self.samples * 2, found, "when it is read on several threads")

    def pickling(self) -> str | None:
        copy = findings.pickled(self._data)
        return difference(self.samples, self.each_alone(copy), "after pickling")

    def columns(self) -> Outcome:
        adapter, size = self._adapter, len(self._data)
        if adapter is None:
            return Skipped("Only a source by itself has its column() checked.")
        if size > _LARGEST_COLUMN:
            return Skipped(f"It has more than {_LARGEST_COLUMN:,} samples.")
        outcome: Outcome = Skipped("It gives no column() for any small field.")
        for name, value in self.samples[0].items():
            column = adapter.column(name) if getattr(value, "size", 1) <= 64 else None
            if column is None:
                continue
            if len(column) != size:
                return f"column({name!r}) has {len(column):,} rows for {size:,} samples"
            if not same_values(list(take(column, self._indices)), [s[name] for s in self.samples]):
                return f"column({name!r}) disagrees with the samples"
            outcome = None
        return outcome

    def fields(self) -> str | None:
        codecs, everything = Codecs(), read_at(self._node, self._indices)
        for name in everything:
            expected = list(samples_of({name: everything[name]}))
            for encoded, how in ((NO_FIELDS, "alone"), (ALL_FIELDS, "encoded")):
                batch = read_at(self._node, self._indices, Request(FieldSet.of([name]), encoded))
                found = list(samples_of(PLAIN.fitted(batch, codecs)))
                if fault := difference(expected, found, f"when {name!r} is read {how}"):
                    return fault
        return None

    def fusion(self) -> str | None:
        apart = Pipeline(replace(self._data._built, node=unfused(self._node)))
        return difference(self.samples, self.each_alone(apart), "when its stages run one by one")
