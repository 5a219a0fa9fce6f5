"""One batch interface over the many forms that a source may take."""

import functools
import inspect
import itertools
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from feedline.contract import datasets
from feedline.contract.bases import offered
from feedline.contract.codec_adapter import Codecs
from feedline.contract.datasets import is_torch_dataset
from feedline.contract.encoded import decoded
from feedline.contract.facts import Facts
from feedline.contract.handles import Handles
from feedline.contract.request import ALL_FIELDS, NO_FIELDS, PLAIN, Request
from feedline.contract.signatures import needs_arguments, parameters_of, takes
from feedline.contract.traits import SourceTraits
from feedline.contract.values.collecting import collected
from feedline.contract.values.copies import own_column
from feedline.contract.values.global_seeds import Seed
from feedline.contract.values.mapped import may_be_mapped, with_mapped
from feedline.contract.values.returned import as_sample, checked_batch, named
from feedline.core.batch import Array, Batch, Column, Indices, Keys, Sample, collate, samples_of
from feedline.core.errors import FeedlineError, PluginError, RowError, UsageError, in_rows
from feedline.core.serialising import as_plain_json

_METHODS = ("__len__", "__getitem__", "__iter__", "read", "column", "open", "name_sample")


def _offers(source: Any, method: str) -> bool:
    """Whether a source has this method, in the sense that Feedline gives it.

    A class that was not written for Feedline may have an ``open`` or a ``read`` of its own.
    """
    function = offered(source, method)
    if not callable(function):
        return False
    if method == "open":
        return not needs_arguments(function)
    if method == "read" and is_torch_dataset(source):
        items = offered(source, "__getitem__")
        has_items = items and items.__qualname__ != "Dataset.__getitem__"
        return takes(function, "indices") or not has_items
    return True


class SourceAdapter:
    def __init__(self, source: Any, name: str, parts: tuple[str, ...] | None) -> None:
        """``parts`` names the parts of samples that are tuples."""
        self.source, self.name = source, name
        self.traits = SourceTraits.of(source, f"source {name!r}")
        self.methods = frozenset(method for method in _METHODS if _offers(source, method))
        self.codecs = Codecs()
        #: Whole columns, once something has paid for them.
        self.columns: dict[str, Column] = {}
        #: The lengths of a field's values likewise, or None if the source cannot give them.
        self.lengths: dict[str, Indices | None] = {}
        self._parts = parts
        fields = parameters_of(source.read).get("fields") if "read" in self.methods else None
        self.takes_fields = fields is not None
        self._takes_stored = self.traits.leaves_encoded and takes(source.read, "stored")
        needs_fields = fields is not None and fields.default is inspect.Parameter.empty
        self._for_all_fields: dict[str, Any] = {"fields": None} if needs_fields else {}
        # Learnt only if the source fails when it is asked for a field that it lacks.
        self._field_names: frozenset[str] | None = None
        self._handles = Handles(source) if "open" in self.methods else None
        #: What its own samples hold in each field, as far as they have been read one by one.
        self.types: dict[str, type] = {}
        self._has_getitems, self._made_at = datasets.has_getitems(source), time.time_ns()

    def __reduce__(self) -> tuple[Any, ...]:
        return (
            SourceAdapter,
            (self.source, self.name, self._parts),
            {"codecs": self.codecs, "types": self.types},
        )

    def read(self, indices: Indices, request: Request = PLAIN) -> Batch:
        """At least the fields that were asked for. Any of them may be encoded."""
        if "read" not in self.methods:
            return self._read_items(indices, request)
        if not self.takes_fields or request.fields is ALL_FIELDS:
            return self._read(indices, request, self._for_all_fields)
        if self._field_names is not None:
            wanted = sorted(request.fields.names & self._field_names)
            return self._read(indices, request, {"fields": tuple(wanted)}) if wanted else {}
        try:
            return self._read(indices, request, {"fields": tuple(sorted(request.fields.names))})
        except (FeedlineError, RowError):
            raise
        except Exception:
            batch = self._read(indices, request, self._for_all_fields)
        self._field_names = frozenset(batch)
        return batch

    def _read(self, indices: Indices, request: Request, options: dict[str, Any]) -> Batch:
        traits, is_narrowed = self.traits, options.get("fields") is not None
        if traits.leaves_encoded:
            options = options | {"encoded": request.left_encoded}
        if self._takes_stored:
            options = options | {"stored": request.encoded}
        batch = self._opened().read(indices if traits.returns_copies else indices.copy(), **options)
        return checked_batch(batch, len(indices), {}, traits.returns_copies, is_narrowed)

    def read_seeded(self, indices: Indices, request: Request, keys: Keys, seed: Seed) -> Batch:
        """Each sample alone, after ``seed`` has been given its key."""
        if "read" in self.methods:
            samples: list[Sample] = []
            for row, key in enumerate(keys.tolist()):
                seed(key)
                with in_rows([row]):
                    batch = self.read(indices[row : row + 1], request)
                batch = request.fitted(batch, self.codecs)
                samples += samples_of(batch) if batch else [{}]
            return collate(samples)
        source, own = datasets.beneath_subsets(self._opened(), indices.tolist())

        def item_at(index: Any, key: int) -> Any:
            seed(key)
            return source[index]

        return self._collect(map(item_at, own, keys.tolist()), len(indices), request)

    def _read_items(self, indices: Indices, request: Request) -> Batch:
        source, own = datasets.beneath_subsets(opened := self._opened(), indices.tolist())
        if tensors := datasets.tensors_of(source):
            rows = indices if source is opened else np.array([*map(int, own)])
            columns = named(tuple(tensors), self._parts)
            self.types.update(dict.fromkeys(columns, type(source.tensors[0])))
            return {
                n: each.take(rows, axis=0) for n, each in columns.items() if n in request.fields
            }
        items: Iterable[Any] = map(source.__getitem__, own)
        if self._has_getitems and datasets.has_getitems(source):
            found = source.__getitems__(own)
            # Some give a whole batch, for a collate_fn that does nothing.
            if self._are_samples(found, len(own)):
                items = found
            else:
                self._has_getitems = False
        return self._collect(items, len(indices), request)

    def _are_samples(self, found: Any, count: int) -> bool:
        if type(found) is not list or len(found) != count:
            return False
        return isinstance(found[0], Mapping | tuple | list) or len(self._parts or ()) == 1

    def read_one_by_one(self, indices: Indices) -> Batch:
        return self._collect(map(self._opened().__getitem__, indices.tolist()), len(indices), PLAIN)

    def column(self, name: str) -> Column | None:
        """What the source's own ``column`` gives, if it has one for this field."""
        try:
            column = self._opened().column(name) if "column" in self.methods else None
        except (KeyError, NotImplementedError):
            return None
        if column is None:
            return None
        return decoded(column if self.traits.returns_copies else own_column(column), self.codecs)

    def stated(self, name: str) -> Any:
        """Its ``meta``, ``blocks`` or ``fingerprint``, each of which may also be a method."""
        given = getattr(self.source, name, None)
        return given() if callable(given) else given

    def facts(self) -> Facts:
        traits, facts = self.traits, Facts()
        try:
            if isinstance(meta := self.stated("meta"), Mapping):
                facts = facts.given(as_plain_json(dict(meta)))
        except UsageError:
            raise
        except (TypeError, ValueError) as error:
            facts = Facts(fault=f"the meta of source {self.name!r} must be JSON: {error}")
        facts = facts.stating({n: {"codec": c} for n, c in (traits.preferred_codecs or {}).items()})
        return facts.stating({n: {"derivation": d} for n, d in (traits.columns or {}).items()})

    def field_lengths(self, name: str) -> Any:
        return self._opened().feedline_lengths(name) if self.traits.lengths else None

    def origins(self, indices: Indices) -> Array:
        """What ``feedline_origins`` gives, checked. Only for a source that has it."""
        from feedline.kernels.origins import named

        found = np.asarray(self._opened().feedline_origins(indices.copy()))
        if self.traits.families is not None and found.shape == (len(indices), 2):
            return found
        if found.dtype.kind not in "iu" or found.shape != indices.shape:
            raise PluginError(
                f"the feedline_origins of source {self.name!r} must give one integer an index"
            )
        return named(found.astype(np.uint64))

    def files(self, indices: Indices) -> list[str]:
        """What ``feedline_files`` gives, with "" for a sample that has none."""
        found = [os.fsdecode(each or "") for each in self._opened().feedline_files(indices.copy())]
        if len(found) != len(indices):
            raise PluginError(
                f"the feedline_files of source {self.name!r} must give one path, or None, an index"
            )
        return found

    def inputs(self, portable: bool) -> Iterable[Any]:
        """What ``feedline_inputs`` gives, or else the files of all its samples."""
        if self.traits.inputs:
            return self._opened().feedline_inputs(portable)
        files = self.files(np.arange(len(self.source))) if self.traits.files else []
        return map(Path, filter(None, files))

    def _opened(self) -> Any:
        return self._handles.opened() if self._handles else self.source

    def _collect(self, items: Iterable[Any], count: int, request: Request) -> Batch:
        if request.mapped is not NO_FIELDS:
            items = itertools.chain.from_iterable(self._left_mapped(iter(items), request))
        return collected(items, count, functools.partial(as_sample, fields=self._parts), self.types)

    def _left_mapped(self, items: Iterator[Any], request: Request) -> Iterator[Iterable[Any]]:
        """If the first has no mapped array, the others are spared a look."""
        sample = named(first := next(items), self._parts)
        if not (isinstance(sample, Mapping) and any(map(may_be_mapped, sample.values()))):
            yield from ([first], items)
            return
        samples = (named(each, self._parts) for each in itertools.chain([first], items))
        yield (with_mapped(each, request.mapped, self._made_at) for each in samples)
