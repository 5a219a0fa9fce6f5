"""One batch interface over the many forms that a source may take."""

import copy
import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from feedline.contract.bases import offered
from feedline.contract.codec_adapter import Codecs
from feedline.contract.encoded import decoded
from feedline.contract.facts import Facts
from feedline.contract.request import ALL_FIELDS, PLAIN, Request
from feedline.contract.signatures import needs_arguments, parameters_of, takes
from feedline.contract.traits import SourceTraits
from feedline.contract.values.copies import own_column
from feedline.contract.values.global_seeds import GlobalSeeds
from feedline.contract.values.returned import as_sample, checked_batch
from feedline.core.batch import Array, Batch, Column, Indices, Keys, collate, row_by_row
from feedline.core.errors import FeedlineError, PluginError, RowError, UsageError
from feedline.core.serialising import as_plain_json

_METHODS = ("__len__", "__getitem__", "__iter__", "read", "column", "open", "name_sample")


def is_torch_dataset(source: Any) -> bool:
    return isinstance(source, getattr(sys.modules.get("torch.utils.data"), "Dataset", ()))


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
        self._local = threading.local()
        self._seeds = GlobalSeeds(source)

    def __reduce__(self) -> tuple[Any, ...]:
        return SourceAdapter, (self.source, self.name, self._parts), {"codecs": self.codecs}

    def read(self, indices: Indices, request: Request = PLAIN) -> Batch:
        """At least the fields that were asked for. Any of them may be encoded."""
        if "read" not in self.methods:
            return self.read_one_by_one(indices)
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

    def read_seeded(self, indices: Indices, keys: Keys) -> Batch:
        """Each sample alone, with the global generators seeded by its key."""
        source = self._opened()
        with self._seeds.borrowed() as seed:

            def sample_at(row: int) -> Any:
                seed(int(keys[row]))
                return source[int(indices[row])]

            return self._collect(sample_at, range(len(indices)))

    def read_one_by_one(self, indices: Indices) -> Batch:
        return self._collect(self._opened().__getitem__, indices.tolist())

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
        """Each thread opens a shallow copy, so handles are never shared, forked or pickled."""
        if "open" not in self.methods:
            return self.source
        if getattr(self._local, "process", None) != os.getpid():
            source = copy.copy(self.source)
            source.open()
            self._local.source, self._local.process = source, os.getpid()
        return self._local.source

    def _collect(self, get: Callable[[int], Any], numbers: Iterable[int]) -> Batch:
        return collate(row_by_row(lambda number: as_sample(get(number), self._parts), numbers))
