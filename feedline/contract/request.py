"""What a read asks for: which fields, and which of them still encoded."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.contract.codec_adapter import Codecs
from feedline.contract.encoded import decoded, decoded_compactly, expanded
from feedline.contract.traits import Form
from feedline.core.batch import ORIGIN, Batch, Indices, byte_count
from feedline.core.compact import Ragged


@dataclass(frozen=True)
class FieldSet:
    """Some names, or all but some. A pipeline's fields are not known before it is read."""

    names: frozenset[str] = frozenset()
    is_inverted: bool = False

    @classmethod
    def of(cls, names: Iterable[str]) -> "FieldSet":
        return cls(frozenset(names))

    def __contains__(self, name: object) -> bool:
        return (name in self.names) != self.is_inverted

    def plus(self, names: Iterable[str]) -> "FieldSet":
        changed = self.names.difference(names) if self.is_inverted else self.names.union(names)
        return FieldSet(changed, self.is_inverted)

    def minus(self, names: Iterable[str]) -> "FieldSet":
        changed = self.names.union(names) if self.is_inverted else self.names.difference(names)
        return FieldSet(changed, self.is_inverted)

    def __and__(self, other: "FieldSet") -> "FieldSet":
        if other.is_inverted:
            return self.minus(other.names)
        return FieldSet.of(filter(self.__contains__, other.names))

    def before(self, renames: Mapping[str, str]) -> "FieldSet":
        """The same fields, as they were named before a renaming."""
        untouched = self.names - renames.keys() - set(renames.values())
        earlier = {old for old, new in renames.items() if new in self.names}
        return FieldSet(untouched | earlier, self.is_inverted)


NO_FIELDS = FieldSet()
ALL_FIELDS = FieldSet(is_inverted=True)


@dataclass
class Scan:
    """Marks the reads of a column scan, which leave out stages that cannot change its field."""

    #: What was read in vain. The scan counts it, to keep its chunks within memory.
    dropped_bytes: int = 0


def _call(function: Callable[[], Any]) -> Any:
    return function()


@dataclass(frozen=True)
class Request:
    #: The batch holds those of these that exist, and no others. Either ALL_FIELDS or some names.
    fields: FieldSet = ALL_FIELDS
    #: The values of these may be left ``Encoded``.
    encoded: FieldSet = NO_FIELDS
    #: Whether to add the ORIGIN column.
    origins: bool = False
    scan: Scan | None = None
    #: Runs code that is not thread-safe; a reader with many threads sends it all to one.
    run_serial: Callable[[Callable[[], Any]], Any] = _call
    #: Forms that a later stage takes. Unlike ``encoded``, they are not kept up for a field that
    #: something on the way looks at, which would decode it twice.
    forms: Mapping[str, Form] = dataclasses.field(default_factory=dict)
    #: The values of these may be left ``Mapped``. Only the stage that asks gets them so.
    mapped: FieldSet = NO_FIELDS
    #: Within a branch of ``views``, the positions that were read for all branches, and their batch.
    shared: tuple[Indices, Batch] | None = None

    def asking(
        self, fields: FieldSet, encoded: FieldSet, forms: Mapping[str, Form] | None = None
    ) -> "Request":
        kept = self.origins, self.scan, self.run_serial
        return Request(fields, encoded, *kept, forms or {}, NO_FIELDS, self.shared)

    @property
    def left_encoded(self) -> FieldSet:
        """The fields that a source need not decode."""
        taken = [name for name, form in self.forms.items() if form is Form.ENCODED]
        return self.encoded.plus(taken) if taken else self.encoded

    def narrowed(self, batch: Batch) -> Batch:
        """Without the fields that were not asked for."""
        if self.fields is ALL_FIELDS:
            return batch
        kept = {n: column for n, column in batch.items() if n in self.fields or n == ORIGIN}
        if self.scan and len(kept) < len(batch):
            self.scan.dropped_bytes += byte_count({n: batch[n] for n in batch if n not in kept})
        return kept

    def fitted(self, batch: Batch, codecs: Codecs) -> Batch:
        """Just what was asked for, decoded unless it may stay encoded."""
        return {
            name: column if type(column) is np.ndarray else self._in_form(name, column, codecs)
            for name, column in self.narrowed(batch).items()
        }

    def _in_form(self, name: str, column: Any, codecs: Codecs) -> Any:
        if name in self.encoded:
            return expanded(column)
        return in_form(column, self.forms.get(name), codecs)


def in_form(column: Any, form: Form | None, codecs: Codecs) -> Any:
    """In that form if it is already, and otherwise as an ordinary, decoded column."""
    if form is Form.ENCODED:
        return column.expanded() if isinstance(column, Ragged) else column
    return (decoded_compactly if form is Form.RAGGED else decoded)(column, codecs)


PLAIN = Request()
#: Files go into shards as they are, unless a stage may change them.
FOR_STORAGE = Request(encoded=ALL_FIELDS, origins=True)
