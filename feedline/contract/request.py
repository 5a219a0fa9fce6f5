"""What a read asks for: which fields, and which of them still encoded."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from feedline.contract.codec_adapter import Codecs
from feedline.contract.encoded import decoded
from feedline.core.batch import ORIGIN, Batch, byte_count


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
    #: The batch holds those of these that exist, and no others.
    fields: FieldSet = ALL_FIELDS
    #: The values of these may be left ``Encoded``.
    encoded: FieldSet = NO_FIELDS
    #: Whether to add the ORIGIN column.
    origins: bool = False
    scan: Scan | None = None
    #: Runs code that is not thread-safe; a reader with many threads sends it all to one.
    run_serial: Callable[[Callable[[], Any]], Any] = _call

    def asking(self, fields: FieldSet, encoded: FieldSet) -> "Request":
        return Request(fields, encoded, self.origins, self.scan, self.run_serial)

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
            name: column if name in self.encoded else decoded(column, codecs)
            for name, column in self.narrowed(batch).items()
        }


PLAIN = Request()
#: Files go into shards as they are, unless a stage may change them.
FOR_STORAGE = Request(encoded=ALL_FIELDS, origins=True)
