"""All that is known about some data, how that follows its fields, and how ``meta`` spells it."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from feedline.contract.fields import (
    ENTRIES,
    ROLES,
    Field,
    Records,
    agree,
    known_facts,
    left_behind,
    merged,
    succeeded,
)
from feedline.core.errors import PluginError, UsageError, unknown

#: ``{field: {fact: value}}``, for what the other entries cannot say. ``meta`` does not show it.
BY_FIELD = "feedline_fields"
_FACT_OF = {entry.name: fact for fact, entry in ENTRIES.items()}
#: The type of each fact that may stand there.
_TYPES = {fact: entry.type for fact, entry in ENTRIES.items()}
_TYPES |= {"role": str, "is_left": bool, "is_moved": bool}
#: Those that say which field the other entries are about.
_PLACING = ("role", "is_left")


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

    def given(self, meta: Mapping[str, Any]) -> "Facts":
        """With these entries, each of which replaces an earlier one of its name whole."""
        by_field = _checked(meta.get(BY_FIELD, {}))
        facts = self.stating(_placing(by_field))
        for name, value in meta.items():
            facts = facts if name == BY_FIELD else facts._with_entry(name, value)
        return facts.stating(by_field)

    def stating(self, by_field: Mapping[str, Mapping[str, Any]]) -> "Facts":
        changed = {name: replace(self.records[name], **facts) for name, facts in by_field.items()}
        return replace(self, records=Records(self.records | changed))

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
        return {name: value for name, value in meta.items() if value not in (_Recorded, _Disputed)}

    def stored(self) -> dict[str, Any]:
        """The ``meta`` of a shard set, from which ``given`` makes these records again."""
        meta = self.meta
        by_field = _placing({name: known_facts(record) for name, record in self.records.items()})
        read = Facts().given(meta | {BY_FIELD: by_field}).records
        # Being moved matters only to samples that say where they lie, which takes a look-up.
        has_places = any(record.lookup for record in self.records.values())
        for name in self.records | read:
            for fact in (*ENTRIES, "is_moved") if has_places else ENTRIES:
                if not agree(
                    [value := getattr(self.records[name], fact), getattr(read[name], fact)]
                ):
                    by_field.setdefault(name, {})[fact] = value
        return meta | {BY_FIELD: by_field} if by_field else meta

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
        return facts.forgetting("kind", of=lambda name: keeps is not None and name not in keeps)

    @classmethod
    def of_parts(cls, parts: Sequence["Facts"]) -> "Facts":
        """For samples that come from any of several pipelines."""
        names = _union(part.records for part in parts)
        records = Records({name: merged([part.records[name] for part in parts]) for name in names})
        entries = {}
        for name in _union(part.entries for part in parts):
            values = [part.entries[name] for part in parts if name in part.entries]
            entries[name] = values[0] if agree(values) else _Disputed
        return cls(records, entries, next((part.fault for part in parts if part.fault), None))

    @classmethod
    def side_by_side(cls, parts: Sequence["Facts"], fields: Sequence[Iterable[str]]) -> "Facts":
        """For samples that have ``fields[i]`` from ``parts[i]``."""
        every = cls.of_parts(parts)
        for part, own in zip(parts, fields, strict=True):
            for name in (name for name in own if name in every.records or name in ROLES):
                others = [e.records[name] for e in parts if e is not part and name in e.records]
                record = succeeded(merged(others), part.records[name])
                every.records[name] = replace(record, is_left=None)
        return every

    def roles_in_doubt(self, meta: Mapping[str, Any]) -> set[str]:
        """The usual names that some entries speak of, although their fields have been renamed."""
        roles = {entry.about for entry in ENTRIES.values() if entry.name in meta}
        return {role for role in roles if role and self.records.holder(role) != role}

    def renumbered_in(self, later: "Facts") -> tuple[str, int, int] | None:
        """A class that has another number later on, with its old and its new one."""
        old, new = (each.records.main("class_to_idx") or {} for each in (self, later))
        moved = (name for name, number in old.items() if new.get(name, number) != number)
        return next(((name, old[name], new[name]) for name in moved), None)

    def lost_in(self, whole: "Facts") -> list[str]:
        """The entries of ``meta`` on which this part disagrees with another part of the whole."""
        lost = [name for name in self.entries if whole.entries[name] is _Disputed]
        for name, record in self.records.items():
            gone = known_facts(record).keys() - known_facts(whole.records[name]).keys()
            lost += [entry.name for fact, entry in ENTRIES.items() if fact in gone]
        return _union([lost])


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
    if record.legend and (columns := record.legend.get("columns")):
        columns = [renames.get(name, name) for name in columns]
        record = replace(record, legend=record.legend | {"columns": columns})
    return record


def _union(lists: Iterable[Iterable[str]]) -> list[str]:
    return list(dict.fromkeys(name for names in lists for name in names))
