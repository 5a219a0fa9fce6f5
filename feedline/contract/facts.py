"""All that is known about some data, how that follows its fields, and how ``meta`` spells it."""

import dataclasses
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from feedline.contract.fields import (
    BINDING,
    ENTRIES,
    ROLES,
    STATED,
    Field,
    Records,
    agree,
    known_facts,
    left_behind,
    merged,
    succeeded,
)
from feedline.core.batch import Batch
from feedline.core.errors import PluginError, UsageError, unknown
from feedline.core.runtime.locks import cached_property

#: ``{field: {fact: value}}``, for what the other entries cannot say. ``meta`` does not show it.
BY_FIELD = "feedline_fields"
#: What is known of the samples as a whole. ``meta`` does not show it either.
NOTES = "feedline_notes"
_FACT_OF = {entry.name: fact for fact, entry in ENTRIES.items()}
#: The type of each fact that may stand there.
_TYPES = {fact: entry.type for fact, entry in ENTRIES.items()}
_TYPES |= {"role": str, "is_left": bool, **STATED}
#: Those that say which field the other entries are about.
_PLACING = ("role", "is_left")


_CAUSES = {
    "coding": ", as texts with other vocabularies do, or tiles with other offsets",
    "figures": ", since normalize has scaled them differently",
}


#: By their ids. A further field or another type of batch would reach users' models.
_MOVED_COLUMNS: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class _Recorded:
    """Keeps the place of an entry whose value has gone into a record."""


class _Disputed:
    """Keeps the place of an entry on which parts disagreed, so that no further one revives it."""


@dataclass(frozen=True)
class Facts:
    records: Records = dataclasses.field(default_factory=Records)
    #: The entries of ``meta`` in their order, less what the records hold.
    entries: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    #: Why a source's ``meta`` was not taken. That is an error only for those who ask for it.
    fault: str | None = None
    #: The name of their part, if all these samples are held out from training.
    held_out: str | None = None

    def given(self, meta: Mapping[str, Any]) -> "Facts":
        """With these entries, each of which replaces an earlier one of its name whole."""
        by_field = _checked(meta.get(BY_FIELD, {}))
        facts = self.stating(_placing(by_field))._with_notes(meta.get(NOTES, {}))
        for name, value in meta.items():
            facts = facts if name in (BY_FIELD, NOTES) else facts._with_entry(name, value)
        return facts.stating(by_field)

    def stating(self, by_field: Mapping[str, Mapping[str, Any]]) -> "Facts":
        changed = {name: _stated(self.records[name], facts) for name, facts in by_field.items()}
        return replace(self, records=Records(self.records | changed))

    def _with_notes(self, notes: Any) -> "Facts":
        if not isinstance(notes, dict) or notes.keys() - {"held_out", "disputed"}:
            raise UsageError(f"{NOTES} is a dict such as {{'held_out': None}}, not {notes!r}")
        entries = {**self.entries, **dict.fromkeys(notes.get("disputed", ()), _Disputed)}
        return replace(self, entries=entries, held_out=notes.get("held_out", self.held_out))

    def _with_entry(self, name: str, value: Any) -> "Facts":
        if (fact := _FACT_OF.get(name)) is None:
            return replace(self, entries={**self.entries, name: value})
        _, kind, about = ENTRIES[fact]
        stated: dict[str, Any]
        if about:
            is_fact = isinstance(value, kind) and value is not None
            stated = {self.records.holder(about): value if is_fact else None}
            value = _Recorded if is_fact else value
        else:
            stated = {field: None for field, r in self.records.items() if fact in known_facts(r)}
            if value is None:
                stated |= {f: None for f, r in self.records.items() if fact in (r.disputed or ())}
            if kind is bool and isinstance(value, list):
                stated, value = stated | dict.fromkeys(value, True), _Recorded
            elif isinstance(value, dict):
                stated |= {field: each for field, each in value.items() if isinstance(each, kind)}
                value = {field: each for field, each in value.items() if not isinstance(each, kind)}
        facts = self.stating({field: {fact: each} for field, each in stated.items()})
        facts = facts.forgetting("is_left", of=lambda field: stated.get(field) is not None)
        return replace(facts, entries={**self.entries, name: value})

    @property
    def meta(self) -> dict[str, Any]:
        """The entries as users see them."""
        if self.fault:
            raise PluginError(self.fault)
        meta, records = dict(self.entries), self.records.current
        for fact, (name, kind, about) in ENTRIES.items():
            by_field = {n: getattr(r, fact) for n, r in records.items() if fact in known_facts(r)}
            if by_field and about:
                meta[name] = self.records.main(fact)
            elif by_field:
                own = meta[name] if isinstance(meta.get(name), dict) else {}
                meta[name] = list(by_field) if kind is bool else own | by_field
            elif not meta.get(name) and any(fact in (r.disputed or ()) for r in records.values()):
                meta.pop(name, None)
        return {name: value for name, value in meta.items() if value not in (_Recorded, _Disputed)}

    def stored(self) -> dict[str, Any]:
        """The ``meta`` of a shard set, from which ``given`` makes these records again."""
        meta = self.meta
        by_field = _placing({name: known_facts(record) for name, record in self.records.items()})
        read = Facts().given(meta | {BY_FIELD: by_field}).records
        for name in self.records | read:
            for fact in (f for f in (*ENTRIES, *STATED) if self._moved_fields or f != "is_moved"):
                if not agree(
                    [value := getattr(self.records[name], fact), getattr(read[name], fact)]
                ):
                    by_field.setdefault(name, {})[fact] = value
        disputed = [name for name, value in self.entries.items() if value is _Disputed]
        notes = {"held_out": self.held_out, "disputed": disputed}
        hidden = {BY_FIELD: by_field, NOTES: {name: each for name, each in notes.items() if each}}
        return meta | {name: each for name, each in hidden.items() if each}

    def forgetting(self, *facts: str, of: Callable[[str], bool] = bool) -> "Facts":
        """Without some facts, of the fields whose names pass a test."""
        return self.stating({name: dict.fromkeys(facts) for name in filter(of, self.records)})

    def projected(self, renames: Mapping[str, str], keeps: Collection[str] | None) -> "Facts":
        """After some fields have been renamed, and all but ``keeps`` dropped."""
        records = Records({n: _pointing_to(renames, r) for n, r in self.records.items()})
        arrivals: dict[str, list[Field]] = {}
        for old, new in renames.items():
            record = records.pop(old, Field())
            role = record.role or (old if old in ROLES else None)
            arrivals.setdefault(new, []).append(replace(record, role=None if role == new else role))
        present = records.current
        records |= {name: succeeded(present[name], merged(each)) for name, each in arrivals.items()}
        vacated = renames.keys() - arrivals.keys()
        records |= {name: left_behind(r) for name, r in self.records.items() if name in vacated}
        # The order of declared kinds is that of the fields which geometric stages move.
        order = dict.fromkeys([*(renames.get(name, name) for name in self.records), *records])
        facts = replace(self, records=Records({name: records[name] for name in order}))
        # ``meta`` goes on showing what else was known of a dropped field.
        dropped = [] if keeps is None else [name for name in records if name not in keeps]
        return facts.forgetting(
            "kind", "figures", "is_measured", "disputed", of=dropped.__contains__
        )

    @classmethod
    def of_parts(cls, parts: Sequence["Facts"]) -> "Facts":
        """For samples that come from any of several pipelines."""
        names = _union(part.records for part in parts)
        records = Records({name: merged([part.records[name] for part in parts]) for name in names})
        entries = {}
        for name in _union(part.entries for part in parts):
            values = [part.entries[name] for part in parts if name in part.entries]
            entries[name] = values[0] if agree(values) else _Disputed
        fault = next((part.fault for part in parts if part.fault), None)
        held_out = parts[0].held_out if agree([part.held_out for part in parts]) else None
        return cls(records, entries, fault, held_out)

    @classmethod
    def side_by_side(cls, parts: Sequence["Facts"], fields: Sequence[Iterable[str]]) -> "Facts":
        """For samples that have ``fields[i]`` from ``parts[i]``."""
        every = cls.of_parts(parts)
        for part, own in zip(parts, fields, strict=True):
            for name in (name for name in own if name in every.records or name in ROLES):
                others = [e.records[name] for e in parts if e is not part and name in e.records]
                record = succeeded(merged(others), part.records[name])
                every.records[name] = replace(record, is_left=None)
        for name in every.records.keys() - {name for own in fields for name in own}:
            every.records[name] = replace(every.records[name], disputed=None)
        return replace(every, held_out=parts[0].held_out)

    def dispute(self, of: Callable[[str], bool] = bool, also: Sequence[str] = ()) -> str | None:
        """What the parts of these samples disagree on, although it gives a field its meaning."""
        for name, record in self.records.current.items():
            for fact in (f for f in (*BINDING, *also) if f in (record.disputed or ()) and of(name)):
                entry, said = ENTRIES.get(fact), f"{BY_FIELD}={{{name!r}: {{{fact!r}: None}}}}"
                if entry:
                    said = f"{entry.name}=..." if entry.about else f"{entry.name}={{{name!r}: ...}}"
                return (
                    f"the parts disagree on the {entry.name if entry else fact} of field {name!r}"
                    f"{_CAUSES.get(fact, '')}. Make their values agree first. If they do, or you "
                    f"have converted them, say so: with_meta({said})."
                )
        return None

    def refuse_disputes(self, of: Callable[[str], bool] = bool) -> None:
        """Not in ``concat`` itself, since a later step may drop or settle a field."""
        if self._has_disputes and (dispute := self.dispute(of)):
            raise UsageError(f"in a mix() or concat(), {dispute}")

    @cached_property
    def _has_disputes(self) -> bool:
        return any(record.disputed for record in self.records.values())

    @cached_property
    def _moved_fields(self) -> list[str]:
        """Being moved matters only to samples that say where they lie, which takes a look-up."""
        has_places = any(record.lookup for record in self.records.values())
        return [name for name, record in self.records.items() if has_places and record.is_moved]

    def marked(self, batch: Batch) -> Batch:
        """The same batch, for a user. Whoever gets it from them can ask ``is_marked_as_moved``."""
        for name in self._moved_fields:
            if hasattr(column := batch.get(name), "shape"):
                _MOVED_COLUMNS[id(column)] = column
        return batch

    def roles_in_doubt(self, meta: Mapping[str, Any]) -> set[str]:
        """The usual names that some entries speak of, although their fields have been renamed."""
        roles = {entry.about for entry in ENTRIES.values() if entry.name in meta}
        return {role for role in roles if role and self.records.holder(role) != role}

    def refuse_renumbering(self, later: "Facts") -> None:
        """For facts that were changed with no change to the samples."""
        for field, record in self.records.current.items():
            if record.writers:
                continue
            old = record.classes or {}
            if (new := later.records[field]).class_to_idx != record.class_to_idx:
                new = Field(class_to_idx=new.class_to_idx)
            for name, number in new.numbering.items():
                if old.get(name, number) != number:
                    raise UsageError(
                        f"with_meta() says that {name!r} is {number} in field {field!r}, but it "
                        f"changes no sample, and those still have {old[name]}. Give the source "
                        "classes=, or renumber with map() first."
                    )

    def lost_in(self, whole: "Facts") -> list[str]:
        """The entries of ``meta`` on which this part disagrees with another part of the whole."""
        lost = [name for name in self.entries if whole.entries[name] is _Disputed]
        for name, record in self.records.current.items():
            gone = known_facts(record).keys() - known_facts(whole.records[name]).keys()
            lost += [entry.name for fact, entry in ENTRIES.items() if fact in gone]
        return _union([lost])


def is_marked_as_moved(column: Any) -> bool:
    return id(column) in _MOVED_COLUMNS


def _stated(record: Field, facts: Mapping[str, Any]) -> Field:
    """Saying what holds ends a dispute, and makes it known what the values are now."""
    settled: dict[str, Any] = {"disputed": (record.disputed or frozenset()) - facts.keys() or None}
    if any(facts.get(name) for name in ("class_to_idx", "class_names", "legend")):
        settled["writers"] = None
    return replace(record, **settled | dict(facts))


def _checked(by_field: Any) -> Mapping[str, Mapping[str, Any]]:
    if not (isinstance(by_field, dict) and all(isinstance(f, dict) for f in by_field.values())):
        raise UsageError(f"{BY_FIELD} must be {{field: {{fact: value}}}}, not {by_field!r}")
    for name, facts in by_field.items():
        for fact, value in facts.items():
            if fact not in _TYPES:
                raise unknown("fact", fact, _TYPES, f"field {name!r} in {BY_FIELD}")
            if fact == "role" and value not in (None, *ROLES):
                raise unknown("role", value, ROLES, f"field {name!r} in {BY_FIELD}")
            if not (value is None or isinstance(value, _TYPES[fact])):
                raise UsageError(f"the {fact} of field {name!r} in {BY_FIELD} cannot be {value!r}")
    return by_field


def _placing(by_field: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    placing = {n: {f: each[f] for f in _PLACING if f in each} for n, each in by_field.items()}
    return {name: facts for name, facts in placing.items() if facts}


def _pointing_to(renames: Mapping[str, str], record: Field) -> Field:
    """With the new names of the other fields that it refers to."""
    if (derived := record.derivation) and derived.field in renames:
        record = replace(record, derivation=derived._replace(field=renames[derived.field]))
    if record.made_for and record.made_for in renames:
        record = replace(record, made_for=renames[record.made_for])
    if record.legend and (columns := record.legend.get("columns")):
        columns = [renames.get(name, name) for name in columns]
        record = replace(record, legend=record.legend | {"columns": columns})
    return record


def _union(lists: Iterable[Iterable[str]]) -> list[str]:
    return list(dict.fromkeys(name for names in lists for name in names))
