"""One numbering for the classes and look-ups of several parts, by their names.

The first part keeps its numbers, so a set can be appended to any number of times.
"""

import itertools
import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias
from unicodedata import normalize

from feedline.contract.facts import Facts
from feedline.contract.fields import Field, agree
from feedline.core.errors import UsageError

#: The new number for each old one that changes.
Moves: TypeAlias = dict[int, int]


class Aligned(NamedTuple):
    """What holds for a part once the fields in ``moves`` have their new numbers."""

    facts: Facts
    moves: dict[str, Moves]


def lookalikes(names: Iterable[str], among: Iterable[str] | None = None) -> tuple[str, str] | None:
    """Two names that differ only in case or spaces: of one list, or one of each."""
    firsts = {_plain(name): name for name in among or ()}
    for name in names:
        other = firsts.setdefault(_plain(name), name) if among is None else firsts.get(_plain(name))
        if other not in (None, name):
            return str(other), name
    return None


def _plain(name: str) -> str:
    return "".join(normalize("NFKC", name).casefold().split()).rstrip(".")


def extended(
    known: Mapping[str, int], own: Mapping[str, int], reserved: Collection[Any] = ()
) -> dict[str, int]:
    """With a part's further classes. They get the next numbers, but codes are kept if free."""
    new = [name for name in own if name not in known]
    if pair := lookalikes(new, among=known.keys() - own.keys()):
        raise UsageError(
            f"one part has the class {pair[0]!r} and another {pair[1]!r}. Spell them alike. If "
            "they are two classes, list both in each source's classes=."
        )
    numbers, taken = dict(known), {*known.values(), *reserved}
    # Several names for one number stay one class.
    placed = {own[name]: known[name] for name in own if name in known}
    has_codes = any(max(each.values(), default=0) > len(each) for each in (known, own))
    codes = (own[name] for name in new if has_codes or name == str(own[name]))
    placed |= {code: code for code in codes if code not in taken and code not in placed}
    taken |= set(placed.values())
    highest = max({*known.values(), *placed.values()} - {*reserved}, default=-1)
    free = (number for number in itertools.count(highest + 1) if number not in taken)
    for name in new:
        if own[name] not in placed:
            placed[own[name]] = next(free)
        numbers[name] = placed[own[name]]
    for name, number in own.items():
        if placed[number] != numbers[name]:
            raise UsageError(
                f"the class {name!r} shares its number with another in only some of the parts. "
                "Give their sources the same class_names=."
            )
    return numbers


def following(trained: Mapping[str, int], own: dict[str, int]) -> dict[str, int]:
    """A held-out split's numbers. The classes of a few-shot one are none of training's."""
    is_related = own.keys() & trained.keys() or lookalikes(own, among=trained)
    return extended(trained, own) if is_related else own


def aligned(parts: Sequence[Facts], only: Collection[str] | None = None) -> list[Aligned]:
    """``only`` limits the fields whose classes are merged. Look-ups always are."""
    found = [Aligned(part, {}) for part in parts]
    for name in dict.fromkeys(name for part in parts for name in part.records.current):
        if only is None or name in only:
            found = _with_one_set_of_classes(found, name)
    for entry in dict.fromkeys(r.lookup for part in parts for r in part.records.values()):
        found = _with_one_list(found, entry) if entry else found
    return found


def _names_of(facts: Facts, field: str) -> dict[str, int]:
    """A legend shows merged classes as one name, and ``class_to_idx`` then has each."""
    record, apart = facts.records.current[field], facts.records.main("class_to_idx") or {}
    names = record.numbering
    parted = {each: number for name, number in names.items() for each in name.split(" or ")}
    return apart if record.legend and parted == apart else names


def _with_one_set_of_classes(parts: list[Aligned], field: str) -> list[Aligned]:
    records = [part.facts.records.current[field] for part in parts]
    names = [_names_of(part.facts, field) for part in parts]
    legends = [record.legend for record in records if record.legend]
    if not any(names) or (agree([*filter(None, names)]) and agree(legends or [{}])):
        return parts
    if len({all(map(str.isdecimal, each)) for each in names if each}) > 1:
        raise UsageError(
            f"the classes of field {field!r} have names in one part, and only numbers in another. "
            "Name those too, as in with_meta(class_to_idx={'cat': 0, 'dog': 1})."
        )
    # A record that only speaks for a mask has no value for no data of its own.
    alike = (r for p, own in zip(parts, names, strict=True) for r in _named_so(p.facts, own))
    reserved = {record.label_nodata for record in (*records, *alike)} - {None}
    numbers: dict[str, int] = {}
    for own in names:
        numbers = extended(numbers, own, reserved) if numbers else own
    moves = [{n: numbers[name] for name, n in own.items() if n != numbers[name]} for own in names]
    legend = _one_legend(records, moves, numbers)
    return [
        Aligned(
            part.facts.stating({field: _restated(record, numbers, legend)}),
            part.moves | ({field: moved} if moved else {}),
        )
        if own
        else part
        for part, record, own, moved in zip(parts, records, names, moves, strict=True)
    ]


def _named_so(facts: Facts, names: dict[str, int]) -> list[Field]:
    fields = facts.records.current
    return [fields[each] for each in fields if names and _names_of(facts, each) == names]


def _by_number(numbers: Mapping[str, int]) -> dict[int, str]:
    names: dict[int, list[str]] = {}
    for name, number in numbers.items():
        names.setdefault(number, []).append(name)
    return {number: " or ".join(each) for number, each in names.items()}


def _one_legend(
    records: list[Field], moves: list[Moves], numbers: dict[str, int]
) -> dict[str, Any]:
    colours: dict[str, str] = {}
    for record, moved in zip(records, moves, strict=True):
        for value, colour in record.colours.items():
            colours.setdefault(str(moved.get(value, value)), colour)
    legend = {k: v for record in reversed(records) for k, v in (record.legend or {}).items()}
    names = {str(number): name for number, name in _by_number(numbers).items()}
    return legend | {"names": names} | ({"colours": colours} if colours else {})


def _restated(record: Field, numbers: dict[str, int], legend: dict[str, Any]) -> dict[str, Any]:
    names = _by_number(numbers)
    facts: dict[str, Any] = {"class_to_idx": numbers, "legend": legend}
    if record.class_names:
        facts["class_names"] = [names.get(number, str(number)) for number in range(max(names) + 1)]
    if record.class_count:
        facts["class_count"] = max(max(names) + 1, record.class_count)
    kept = {fact: value for fact, value in facts.items() if getattr(record, fact)}
    return kept | {"writers": record.writers}


def _with_one_list(parts: list[Aligned], entry: str) -> list[Aligned]:
    """An entry that several lists share stands once."""
    lists = {n: part.facts.entries.get(entry) for n, part in enumerate(parts)}
    lists = {number: each for number, each in lists.items() if isinstance(each, list)}
    if not lists or agree([*lists.values()]):
        return parts
    whole: list[Any] = []
    places: dict[str, int] = {}
    moves = {}
    for number, own in lists.items():
        is_first, found = not whole, []
        for each in own or ():
            text = json.dumps(each, sort_keys=True)
            if is_first or text not in places:
                places.setdefault(text, len(whole))
                whole.append(each)
            found.append(places[text])
        moves[number] = {} if is_first else {o: n for o, n in enumerate(found) if o != n}
    result = list(parts)
    for number, moved in moves.items():
        facts, own_moves = parts[number]
        fields = (name for name, r in facts.records.current.items() if moved and r.lookup == entry)
        facts = replace(facts, entries={**facts.entries, entry: whole})
        result[number] = Aligned(facts, own_moves | dict.fromkeys(fields, moved))
    return result
