"""Checks for plugin authors. Each raises an AssertionError that lists faults and their remedies."""

import copy
import pickle
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from feedline.contract.arguments import bind
from feedline.contract.codec_adapter import CodecAdapter, Codecs
from feedline.contract.registry import registry
from feedline.contract.request import ALL_FIELDS, NO_FIELDS, PLAIN, FieldSet, Request
from feedline.contract.stage_adapter import StageAdapter, adapted
from feedline.contract.values.copies import is_identical, own_sample
from feedline.contract.values.global_seeds import changes_generators, until_settled
from feedline.core.batch import (
    Batch,
    Indices,
    Sample,
    collate,
    promoted_batch,
    same_values,
    samples_of,
    stack,
    take,
)
from feedline.core.errors import RowError, SampleError, UsageError, explain, listing
from feedline.core.serialising import pickled_with_code
from feedline.kernels.random import row_keys
from feedline.pipelines import entry
from feedline.pipelines.nodes.transform import transformed, unfused
from feedline.pipelines.pipeline import Pipeline
from feedline.pipelines.plan.calls import Built
from feedline.pipelines.plan.node import Node
from feedline.pipelines.plan.reading import read_at
from feedline.pipelines.plan.tree import code_of, running, sources_among
from feedline.storage.members import Members, as_members

__all__ = ["check_codec", "check_source", "check_stage"]

_SOURCE_ROWS = 32
_LARGEST_COLUMN = 2**24
_BY_INDEX = "make each sample from its index alone, as with np.random.default_rng([seed, index])"
_STAGE_ROWS = 24
_BY_KEY = "draw from each row's own key alone, as fl.per_sample does with its rng"
_GLOBAL_RANDOMNESS = "it draws from, or seeds, the global generator of random, np.random or torch"


class Skipped(NamedTuple):
    """What a check returns if it has tested nothing."""

    reason: str


#: A check returns what is wrong, None if nothing is, or Skipped. Beside it stands the remedy.
_Outcome: TypeAlias = str | Skipped | None
_Checks: TypeAlias = dict[str, tuple[Callable[[], _Outcome], str]]
_Findings: TypeAlias = dict[str, _Outcome]

_NOT_THREAD_SAFE = Skipped("It does not set thread_safe, so it runs on one thread.")


def check_source(source: Any, /, **arguments: Any) -> None:
    """Check that a source, or a whole pipeline, gives the same samples however it is read.

    It looks for dependence on read order or batch size, as from a generator of its own, fields or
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
    _conclude(f"Source {_name_of(source)}", source_findings(source, arguments))


def source_findings(source: Any, arguments: dict[str, Any]) -> _Findings:
    trial = _SourceTrial(lambda: entry.source(source, **arguments))
    checks: _Checks = {
        "reading": (trial.reading, "return a dict of fields for every index below len()"),
        "schema": (
            lambda: _schema_change(trial.samples),
            "give every sample the same fields and dtypes",
        ),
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
    return _run(checks)


class _SourceTrial:
    def __init__(self, make: Callable[[], Pipeline]) -> None:
        self._make, self._data = make, make()
        size, half = len(self._data), _SOURCE_ROWS // 2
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
        return _difference(self.samples, backwards[::-1], "when samples are read again, in reverse")

    def new_instance(self) -> str | None:
        return _difference(self.samples, self.each_alone(self._make()), "in a second instance")

    def batch_size(self) -> _Outcome:
        if code_of(self._node).follows_batch:
            return Skipped("A stage is meant to follow the batch.")
        together = list(samples_of(read_at(self._node, self._indices)))
        if fault := _difference(self.samples, together, "when samples are read together"):
            return fault
        if (adapter := self._adapter) and {"read", "__getitem__"} <= adapter.methods:
            items = samples_of(PLAIN.fitted(adapter.read_one_by_one(self._indices), adapter.codecs))
            return _difference(self.samples, list(items), "between read() and __getitem__")
        return None

    def mutation(self) -> str | None:
        for _ in range(2):
            kept = list(samples_of(_scribbled(self._data.read(self._indices))))
            again = list(samples_of(self._data.read(self._indices)))
            if fault := _difference(kept, again, "after a batch was written to"):
                return fault
        return None

    def threads(self) -> _Outcome:
        if not code_of(self._node).thread_safe:
            return _NOT_THREAD_SAFE
        indices = self._indices.tolist()
        found = _on_threads(lambda row: self._data[indices[row]], len(indices))
        return _difference(self.samples * 2, found, "when it is read on several threads")

    def pickling(self) -> str | None:
        unpickled = _pickled(self._data)
        return _difference(self.samples, self.each_alone(unpickled), "after pickling")

    def columns(self) -> _Outcome:
        adapter, size = self._adapter, len(self._data)
        if adapter is None:
            return Skipped("Only a source by itself has its column() checked.")
        if size > _LARGEST_COLUMN:
            return Skipped(f"It has more than {_LARGEST_COLUMN:,} samples.")
        outcome: _Outcome = Skipped("It gives no column() for any small field.")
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
                if fault := _difference(expected, found, f"when {name!r} is read {how}"):
                    return fault
        return None

    def fusion(self) -> str | None:
        apart = Pipeline(replace(self._data._built, node=unfused(self._node)))
        return _difference(self.samples, self.each_alone(apart), "when its stages run one by one")


def check_stage(stage: Any, data: Pipeline | Batch | None = None, /, **arguments: Any) -> None:
    """Check that each row of a stage's result follows from that row and its key alone.

    It looks for draws that cannot be seeded, dependence on order or batch size, fields or
    dtypes that change, changes to its input, randomness in a stage that declares none, and failure
    on threads or after pickling. A fused pass is tried with the stages that ``data`` ends in,
    or else with the stage itself. It uses 24 samples, so it can miss a rare fault.

    Args:
        stage: A registered stage's name, or a stage's factory.
        data: A pipeline, or a dict of columns, to try it on. By default the samples have a uint8
            ``image`` of 3×32×32, a ``mask`` and a ``label``.
        **arguments: The arguments of the factory.

    Raises:
        AssertionError: If any check fails. It lists each fault and how to fix it.
        UsageError: If the name is unknown, or an argument is invalid.

    Example:
        >>> from feedline.testing import check_stage
        >>> def shift(by: int = 1):
        ...     return fl.per_sample(lambda sample: {**sample, "x": sample["x"] + by})
        >>> check_stage(shift, {"x": np.arange(4)}, by=2)
    """
    name = _name_of(stage)
    factory = registry().find("stage", stage).factory if isinstance(stage, str) else stage
    made = factory(**bind(f"stage {name!r}", factory, arguments).values)
    if not isinstance(data, Pipeline):
        data = entry.source("arrays", data=data or _default_batch())
    adapter, _ = adapted(made, f"stage {name!r}", data._upstream(data._built))
    trial = _StageTrial(adapter, data._built)
    checks: _Checks = {
        "calling": (trial.calling, "return a dict of columns with a row for each key"),
        "schema": (
            lambda: _schema_change(trial.alone),
            "return the same fields and dtypes for every row",
        ),
        "order": (trial.order, f"keep no state between calls; {_BY_KEY}"),
        "batch size": (trial.batch_size, f"use nothing of a row's neighbours; {_BY_KEY}"),
        "randomness": (trial.randomness, "set random = True"),
        "mutation": (trial.mutation, "return new arrays, and leave the given ones as they are"),
        "fusion": (trial.fusion, "make the pass give just what the separate stages give"),
        "steps": (trial.steps, "give just what the stage writes when it is called on each step"),
        "threads": (trial.threads, "share no buffers between calls, or do not set thread_safe"),
        "pickling": (trial.pickling, "hold no open files, locks or connections"),
    }
    _conclude(f"Stage {name}", _run(checks))


def _default_batch() -> Batch:
    rng = np.random.default_rng(0)
    image = rng.integers(0, 256, (_STAGE_ROWS, 3, 32, 32), np.uint8)
    mask = rng.integers(0, 5, (_STAGE_ROWS, 32, 32), np.uint8)
    return {"image": image, "mask": mask, "label": rng.integers(0, 3, _STAGE_ROWS)}


class _StageTrial:
    def __init__(self, stage: StageAdapter, data: Built[Node]) -> None:
        self._stage, self._data = stage, data
        self._rows = np.arange(_STAGE_ROWS)
        self._inputs = list(samples_of(promoted_batch(read_at(data.node, self._rows))))
        self.alone: list[Sample] = []

    def _batch(self, rows: Indices) -> Batch:
        return collate(copy.deepcopy([self._inputs[row] for row in rows]))

    def _run(
        self, rows: Indices, stage: StageAdapter | None = None, shift: int = 0
    ) -> list[Sample]:
        made = until_settled(
            lambda: self._call(stage or self._stage, self._batch(rows), rows, shift)
        )
        return list(samples_of(made))

    def _call(self, stage: StageAdapter, batch: Batch, rows: Indices, shift: int = 0) -> Batch:
        partners = [self._batch((rows + 1 + n) % _STAGE_ROWS) for n in range(stage.traits.partners)]
        return stage(batch, row_keys(1, rows + shift), len(rows), partners=partners)

    def _one(self, row: Any, stage: StageAdapter | None = None) -> Sample:
        return self._run(np.array([row]), stage)[0]

    def together(self) -> list[Sample]:
        return self._run(self._rows)

    def calling(self) -> None:
        self.alone = [self._one(row) for row in self._rows]
        self.together()

    def order(self) -> str | None:
        backwards = [self._one(row) for row in self._rows[::-1]]
        return _difference(self.alone, backwards[::-1], "when rows come again, in reverse")

    def batch_size(self) -> _Outcome:
        if self._stage.code.follows_batch:
            return Skipped("It is meant to follow the batch.")
        return _difference(self.alone, self.together(), "when rows come together")

    def randomness(self) -> _Outcome:
        if self._stage.is_random:
            return Skipped("It does not set random = False.")
        return _difference(self.together(), self._run(self._rows, shift=1000), "with other keys")

    def mutation(self) -> str | None:
        batch = self._batch(self._rows)
        self._call(self._stage, batch, self._rows)
        before = list(samples_of(self._batch(self._rows)))
        return _difference(before, list(samples_of(batch)), "in its input afterwards")

    def fusion(self) -> _Outcome:
        """With the stages that the data ends in, and with itself."""
        node = self._data.node
        for key in (1, 2):
            node = transformed(replace(self._data, node=node), self._stage, key)
            if node.traits.fused == 1:
                continue
            try:
                apart = list(samples_of(read_at(unfused(node), self._rows)))
            except SampleError:
                break  # It does not take its own output.
            together = list(samples_of(read_at(node, self._rows)))
            return _difference(apart, together, "when it runs in one pass with earlier stages")
        return Skipped("It fuses neither with the data's stages nor with itself.")

    def steps(self) -> _Outcome:
        rows = self._rows
        steps = [step for step in np.split(rows, [3, 5, 8]) if len(step)]
        written = self._stage.for_steps(self._batch(rows), row_keys(1, rows), [*map(len, steps)])
        if written is None:
            return Skipped("It does not work on several steps at once.")
        apart = [sample for step in steps for sample in self._run(step)]
        merged = (self._batch(step) | new for step, new in zip(steps, written, strict=True))
        found = [sample for batch in merged for sample in samples_of(batch)]
        return _difference(apart, found, "when it works on several steps at once")

    def threads(self) -> _Outcome:
        if not self._stage.code.thread_safe:
            return _NOT_THREAD_SAFE
        found = _on_threads(self._one, len(self._rows))
        return _difference(self.alone * 2, found, "on several threads")

    def pickling(self) -> str | None:
        unpickled = _pickled(self._stage)
        found = [self._one(row, unpickled) for row in self._rows]
        return _difference(self.alone, found, "after pickling")


def check_codec(codec: Any, values: Sequence[Any], /, *, lossy: bool = False) -> None:
    """Check that a codec gives values back unchanged, and always encodes them to the same bytes.

    It also looks for draws from the global generators, changes to the values that it is given, and
    failure on threads or after pickling. If the codec has ``encode_batch``, ``decode_batch`` or
    ``feedline_holds``, they are compared with ``encode`` and ``decode``.

    Args:
        codec: A registered extension, with any arguments as in ``"png(level=1)"``, a codec's class
            or factory, or a codec itself.
        values: One or more values that it should be able to store.
        lossy: Whether values may come back changed. Arrays must still keep their dtype and shape.
            This is implied if the codec sets ``feedline_lossy``.

    Raises:
        AssertionError: If any check fails. It lists each fault and how to fix it.
        UsageError: If there are no values, or the extension is unknown.

    Example:
        >>> from feedline.testing import check_codec
        >>> check_codec("json", [{"a": 1}, ["b"]])
    """
    name = _name_of(codec)
    if isinstance(codec, str):
        first, *wrappers = Codecs()(codec).parts
        if wrappers:
            raise UsageError(f"check_codec takes one codec at a time, not the chain {codec!r}")
        codec = first.codec
    codec = codec() if isinstance(codec, type) or not hasattr(codec, "decode") else codec
    if not len(values):
        raise UsageError("check_codec needs at least one value")
    trial = _CodecTrial(CodecAdapter(codec, name), values, lossy)
    checks: _Checks = {
        "encoding": (trial.encoding, "return bytes from encode"),
        "round trip": (
            trial.round_trip,
            "store all that decode needs, dtype and shape too, or give lossy=True",
        ),
        "repeating": (trial.repeating, "write no times or counters, and keep no state"),
        "global randomness": (lambda: _uses_globals(trial.round_trip), "use none"),
        "mutation": (trial.mutation, "work on a copy"),
        "threads": (trial.threads, "share no buffers between calls, or do not set thread_safe"),
        "batches": (trial.batches, "give just what encode and decode give, in new memory"),
        "claims": (trial.claims, "return False for values that it does not hold exactly"),
        "pickling": (trial.pickling, "hold no open files or locks"),
    }
    _conclude(f"Codec {name}", _run(checks))


class _CodecTrial:
    def __init__(self, adapter: CodecAdapter, values: Sequence[Any], lossy: bool) -> None:
        self._adapter, self._codec, self._traits = adapter, adapter.codec, adapter.traits
        self._values, self._numbers = values, range(len(values))
        self._lossy = lossy or adapter.traits.lossy
        #: What the first check got from ``encode``, for the others to compare with.
        self._encoded: list[bytes] = []

    def _encode(self, codec: Any, number: int) -> Any:
        return codec.encode(copy.deepcopy(self._values[number]))

    def _decoded_again(self, codec: Any, number: int) -> Any:
        return codec.decode(bytes(self._encode(codec, number)))

    def _comes_back(self, codec: Any, number: int) -> bool:
        value, found = self._values[number], self._decoded_again(codec, number)
        if isinstance(value, np.ndarray):
            layout = getattr(found, "dtype", 0), np.shape(found)
            if (value.dtype, value.shape) != layout:
                return False
        # A list of numbers may come back as the array that it is in any field.
        is_same = same_values if isinstance(value, list | tuple) else is_identical
        return self._lossy or is_same(value, found)

    def _first_change(self, codec: Any) -> str | None:
        changed = [number for number in self._numbers if not self._comes_back(codec, number)]
        return f"value {changed[0]} comes back changed" if changed else None

    def encoding(self) -> str | None:
        self._encoded = encoded = [self._encode(self._codec, number) for number in self._numbers]
        wrong = [each for each in encoded if not isinstance(each, bytes | bytearray | memoryview)]
        return f"encode returned a {type(wrong[0]).__name__}" if wrong else None

    def round_trip(self) -> str | None:
        return self._first_change(self._codec)

    def repeating(self) -> str | None:
        backwards = [self._encode(self._codec, number) for number in reversed(self._numbers)]
        is_same = backwards[::-1] == self._encoded
        return None if is_same else "a value is encoded to other bytes the next time"

    def mutation(self) -> str | None:
        copies = copy.deepcopy(list(self._values))
        for value in copies:
            self._codec.encode(value)
        return None if same_values(copies, list(self._values)) else "encode changes its argument"

    def threads(self) -> _Outcome:
        if not self._traits.thread_safe:
            return _NOT_THREAD_SAFE
        count = len(self._values)
        fine = all(_on_threads(lambda n: self._comes_back(self._codec, n % count), 32))
        return None if fine else "a value comes back changed on several threads"

    def batches(self) -> _Outcome:
        if not (self._traits.encode_batch or self._traits.decode_batch):
            return Skipped("It has neither encode_batch nor decode_batch.")
        at_once = self._adapter.encode(stack(copy.deepcopy(list(self._values))))
        if list(map(bytes, at_once)) != list(map(bytes, self._encoded)):
            return "encode_batch gives other bytes than encode"
        members = as_members(self._encoded)
        tar = members.joined()
        column = self._adapter.decode(Members(tar, members.sizes))
        tar[:] = 0  # As when it is closed: members are valid during the call only.
        column = map(bytes, column) if isinstance(column, Members) else column
        expected = (self._codec.decode(bytes(member)) for member in self._encoded)
        if all(map(is_identical, expected, column)):
            return None
        return "decode_batch gives other values than decode, or views of its input"

    def claims(self) -> _Outcome:
        if (holds := self._traits.holds) is None:
            return Skipped("It has no feedline_holds.")
        for number, value in enumerate(self._values):
            # The bytes of a file are held as that file, and come back decoded.
            is_file = isinstance(value, bytes) and self._encoded[number] == value
            if not holds(value) or is_file:
                continue
            if not is_identical(value, self._decoded_again(self._codec, number)):
                return f"feedline_holds is true for value {number}, which comes back changed"
        return None

    def pickling(self) -> str | None:
        return self._first_change(_pickled(self._codec))


# What the three kinds of check share.


def _name_of(plugin: Any) -> str:
    """How a report names what was checked, which may be a name, a factory or an object."""
    return plugin if isinstance(plugin, str) else getattr(plugin, "__name__", type(plugin).__name__)


def _run(checks: _Checks) -> _Findings:
    """The first check is that it works at all, without which the others would only repeat it."""
    findings: _Findings = {}
    first = next(iter(checks))
    for name, (check, remedy) in checks.items():
        if isinstance(findings.get(first), str):
            findings[name] = Skipped(f"The check of {first} has failed.")
            continue
        try:
            outcome = check()
        except Exception as error:
            outcome = explain(error.__cause__ or error if isinstance(error, RowError) else error)
        if isinstance(outcome, str):
            outcome = f"{outcome[0].upper()}{outcome[1:].rstrip('.')}. Fix: {remedy}."
        findings[name] = outcome
    return findings


def _conclude(subject: str, findings: _Findings) -> None:
    if faults := [f"- {name}: {each}" for name, each in findings.items() if isinstance(each, str)]:
        raise AssertionError("\n".join([f"{subject} fails these checks:", *faults]))


def _difference(expected: Sequence[Sample], found: Sequence[Sample], when: str) -> str | None:
    if len(expected) != len(found):
        return f"there are {len(found)} samples for {len(expected)} {when}"
    for one, other in zip(expected, found, strict=True):
        for name in one.keys() | other.keys():
            a, b = one.get(name), other.get(name)
            if not same_values(a, b) or getattr(a, "dtype", None) != getattr(b, "dtype", None):
                return f"field {name!r} differs {when}"
    return None


def _schema_change(samples: Sequence[Sample]) -> str | None:
    """Sides may differ, and an optional field may be None."""
    if odd := next((each for each in samples if each.keys() != samples[0].keys()), None):
        return f"one sample has the fields {listing(samples[0])} and another {listing(odd)}"
    for name in samples[0]:
        values = [sample[name] for sample in samples if sample[name] is not None]
        kinds = {
            f"{v.ndim}-d {v.dtype}" if hasattr(v, "dtype") else type(v).__name__ for v in values
        }
        if len(kinds) > 1:
            return f"field {name!r} is {' in one sample and '.join(sorted(kinds)[:2])} in another"
    return None


def _uses_globals(call: Callable[[], object]) -> str | None:
    call()  # It may import torch.
    return _GLOBAL_RANDOMNESS if changes_generators(call) else None


def _on_threads(work: Callable[[int], Any], count: int) -> list[Any]:
    """``work(0)`` to ``work(count - 1)``, twice, on threads that switch very often."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(work, [*range(count)] * 2))
    finally:
        sys.setswitchinterval(interval)


def _pickled(value: Any) -> Any:
    return pickle.loads(pickled_with_code(value))


def _scribbled(batch: Batch) -> Batch:
    """A copy, after which the original's arrays are overwritten."""
    kept = copy.deepcopy(batch)
    for column in batch.values():
        for array in column if isinstance(column, list) else [column]:
            if isinstance(array, np.ndarray) and array.dtype.kind in "biuf":
                array[...] = array == 0
    return kept
