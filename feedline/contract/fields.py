"""The one record of what is known about a field, and the one way to merge several."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from feedline.core.batch import Sample
from feedline.core.errors import unknown
from feedline.core.nested import Path, entries, shown

BOXES = ("boxes", "boxes_xywh")
KINDS = ("image", "mask", *BOXES, "keypoints", "per_box", "fixed")
USUAL_MASKS = ("mask", "coarse", "weight")
#: The names that mean something without being declared. A field keeps that meaning when renamed.
ROLES = ("image", "label", "labels", "keypoints", *USUAL_MASKS)


class Derivation(NamedTuple):
    """A column follows from ``summarise(value)`` of each sample's ``field``."""

    field: str
    summarise: Callable[[Any], Any]


class Writer(NamedTuple):
    """A stage that may have changed a field, and the field's name there."""

    stage: Any
    field: str


class Entry(NamedTuple):
    """The entry of ``meta`` that gives and shows a fact."""

    name: str
    #: A value of another type is the user's own, and no fact.
    type: Any
    #: The role of the one field that it describes. None if it is a dict by field.
    about: str | None = None


def _in_meta(name: str, type: Any, about: str | None = None) -> Any:
    return dataclasses.field(default=None, metadata={"entry": Entry(name, type, about)})


@dataclass(frozen=True, repr=False)
class Field:
    """What is known about one field. ``Pipeline.fields`` has one for each.

    It follows its field through stages, ``rename``, ``join``, ``mix``, ``concat``, shards and
    appends. Sources and ``with_meta`` give these facts as entries of ``meta``.

    Attributes:
        dtype: NumPy's for arrays and numbers, the type for other values, None if samples differ.
        shape: None for what is no array, or differs in its axes. A side that differs is None.
        kind: What geometric stages take it for, from ``meta["kinds"]``. A dict for a dict.
        nodata: The value that stands for no data. For imagery, a tuple of them.
        classes: ``{name: number}``, if its classes have names.
        figures: The arguments that ``normalize`` has scaled it by.

    Example:
        >>> fl.source([{"label": 1}]).with_meta(class_to_idx={"cat": 0, "dog": 1}).fields
        {'label': Field(dtype=dtype('int64'), shape=(), classes={'cat': 0, 'dog': 1})}
    """

    dtype: np.dtype[Any] | type | None = None
    shape: tuple[int | None, ...] | None = None
    kind: Any = _in_meta("kinds", object)
    label_nodata: float | None = _in_meta("nodata", int | float)
    image_nodata: list[float] | None = _in_meta("image_nodata", list, "image")
    image_nodata_by_file: list[Any] | None = _in_meta("image_nodata_by_file", list, "image")
    class_to_idx: dict[str, int] | None = _in_meta("class_to_idx", dict, "label")
    class_count: int | None = _in_meta("classes", int, "label")
    class_names: list[str] | None = _in_meta("class_names", list)
    #: Its values' ``names`` and ``colours``, the one that is ``unlabelled``, and their ``columns``.
    legend: dict[str, Any] | None = _in_meta("legends", dict)
    #: The entry of ``meta`` with the list that its numbers point into.
    lookup: str | None = _in_meta("lookups", str)
    keypoint_pairs: Any = _in_meta("keypoint_pairs", object, "keypoints")
    #: Whether it is padded on the left, with no attention mask to say so.
    hides_padding: bool | None = _in_meta("padded_left_without_mask", bool)
    #: Which of the ``ROLES`` it was named for, before it was renamed.
    role: str | None = None
    #: Whether a geometric stage has moved its pixels from where its source had them.
    is_moved: bool | None = None
    #: Whether a stage has resampled or varied its values, so that some no longer equal ``nodata``.
    is_blended: bool | None = None
    #: Whether it is one picture of class numbers, and so no stack of masks for objects.
    is_class_map: bool | None = None
    #: Whether its first axis counts views of one picture.
    has_views: bool | None = None
    #: Whether ``pack`` has cut, unasked, a document at whose start these flags are off.
    hides_cut_prompts: bool | None = None
    figures: dict[str, Any] | None = None
    #: Whether those figures were measured on these very samples.
    is_measured: bool | None = None
    #: What its numbers stand for, in words. Parts that differ in this cannot be combined.
    coding: str | None = None
    #: For an attention mask or labels that a stage has made, their field of tokens.
    made_for: str | None = None
    #: The stages that may have changed its values since its classes were named.
    writers: tuple[Writer, ...] | None = None
    #: Whether its field has been renamed, and left this behind for any that is made in its place.
    is_left: bool | None = None
    #: The facts on which its parts disagreed. A further part does not bring them back.
    disputed: frozenset[str] | None = None
    #: Whether its Pillow images were asked for, so that the loader delivers them as they are.
    is_final: bool | None = None
    #: The codec that its source prefers.
    codec: str | None = None
    derivation: Derivation | None = None

    def __hash__(self) -> int:
        return hash((self.dtype, self.shape))

    def __repr__(self) -> str:
        known = (name for name in ("kind", "nodata", "classes") if getattr(self, name) is not None)
        facts = (f"{name}={getattr(self, name)!r}" for name in ("dtype", "shape", *known))
        return f"Field({', '.join(facts)})"

    @property
    def nodata(self) -> float | tuple[float, ...] | None:
        """The value that stands for no data; for imagery, all such values. None if unknown."""
        return tuple(self.image_nodata) if self.image_nodata else self.label_nodata

    @property
    def classes(self) -> dict[str, int] | None:
        """``{name: number}``. None if its classes have no names, or only their own numbers."""
        by_legend = {name: value for value, name in self._by_value("names").items()}
        by_list = {name: number for number, name in enumerate(self.class_names or ())}
        for names in (by_legend, self.class_to_idx or {}, by_list):
            if any(name != str(number) for name, number in names.items()):
                return dict(names)
        return None

    @property
    def numbering(self) -> dict[str, int]:
        """As ``classes``, but also with those that are named by their own numbers."""
        return self.classes or dict(self.class_to_idx or {})

    @property
    def value_names(self) -> dict[Any, str]:
        """The name of each value that has one."""
        return self._by_value("names") or {n: name for name, n in (self.classes or {}).items()}

    @property
    def colours(self) -> dict[int, str]:
        """The colour of each value that has one, as in ``"#2b6cc4"``."""
        return self._by_value("colours")

    @property
    def unlabelled(self) -> int | None:
        """The value that its legend gives to no class at all."""
        return (self.legend or {}).get("unlabelled")

    def _by_value(self, part: str) -> dict[int, str]:
        return {int(value): each for value, each in (self.legend or {}).get(part, {}).items()}


_ATTRIBUTES = dataclasses.fields(Field)
#: For each fact that ``meta`` shows, its entry.
ENTRIES: dict[str, Entry] = {f.name: f.metadata["entry"] for f in _ATTRIBUTES if f.metadata}
#: The facts that say what a field's values mean.
_MEANINGS = (
    *("label_nodata", "image_nodata", "image_nodata_by_file"),
    *("legend", "class_to_idx", "class_count", "class_names"),
)
#: Samples that differ in one of these cannot be told apart by whoever gets them in one batch.
BINDING = ("kind", "label_nodata", "image_nodata", "keypoint_pairs", "coding")
#: The further facts that a stage or source may state, and shards keep, with their types.
STATED: dict[str, type] = {
    **dict.fromkeys(("is_moved", "is_blended", "is_class_map", "has_views", "is_measured"), bool),
    **{"figures": dict, "coding": str, "made_for": str, "hides_cut_prompts": bool},
}
_UNKNOWN = Field()


def boxes_beside(kinds: Mapping[Path, str], path: Path) -> Path | None:
    """The field of boxes in the same dict, which decides which objects stay."""
    beside = (each for each, kind in kinds.items() if kind in BOXES and each[:-1] == path[:-1])
    return min(beside, key=lambda each: (each[-1] != "boxes", each), default=None)


def known_facts(record: Field) -> dict[str, Any]:
    return {name: value for name, value in vars(record).items() if value is not None}


def agree(values: list[Any]) -> bool:
    """Unlike ``==``, counting takes the NaN that JSON gives for equal to itself."""
    return values.count(values[0]) == len(values)


def merged(records: Sequence[Field]) -> Field:
    """For a field whose values come from any of several. What they dispute is no longer known."""
    facts: dict[str, Any] = {}
    disputed = {name for r in records for name in r.disputed or () if getattr(r, name) is None}
    for name in {name for r in records for name in known_facts(r)} - {"disputed", *disputed}:
        values = [getattr(record, name) for record in records]
        if name not in ("codec", "is_final"):  # Those must hold for every part.
            values = [value for value in values if value is not None]
        if name == "writers":
            facts[name] = tuple(dict.fromkeys(each for own in values for each in own))
        elif name == "class_count":
            facts[name] = max(values)
        # Functions cannot be compared, and any of them shows whether a column has gone stale.
        elif name == "derivation" or agree(values):
            facts[name] = values[-1]
        else:
            disputed.add(name)
    return Field(**facts, disputed=frozenset(disputed) or None)


def left_behind(record: Field) -> Field:
    """What stays under a field's old name, since a new field of that name is usually its like."""
    return Field(**{name: getattr(record, name) for name in _MEANINGS}, is_left=True)


def succeeded(old: Field, new: Field) -> Field:
    """For a field that takes a name under which something is known already.

    That was declared ahead of it, or was known of a field that it replaces, as corrected labels do.
    """
    if new.nodata is not None or new.classes:  # Its values have a meaning of their own.
        old = replace(old, legend=None, class_names=None)
    facts = {name: getattr(old, name) for name in ENTRIES} | known_facts(new)
    if old.class_to_idx and (new.classes or old.classes):
        facts["class_to_idx"] = new.classes or old.class_to_idx
    return Field(**facts)


class Records(dict[str, Field]):
    """By the name of a field or column. One of which nothing is known has an empty record."""

    def __missing__(self, name: str) -> Field:
        return _UNKNOWN

    @property
    def current(self) -> "Records":
        """Without those that renamed fields have left behind."""
        return Records({name: record for name, record in self.items() if not record.is_left})

    def playing(self, *roles: str) -> list[str]:
        """Those names, and then the fields that had them before they were renamed."""
        renamed = (name for name, record in self.items() if record.role in roles)
        return list(dict.fromkeys([*roles, *renamed]))

    def masks(self) -> list[str]:
        """The fields that move with the image though they have no kind, where they exist."""
        class_maps = (name for name, record in self.items() if record.is_class_map)
        return list(dict.fromkeys([*self.playing(*USUAL_MASKS), *class_maps]))

    def holder(self, role: str) -> str:
        """The field that an entry about the ``label`` or the ``image`` speaks of."""
        return next((name for name in self.playing(role) if name in self.current), role)

    def main(self, fact: str) -> Any:
        """A fact as its entry of ``meta`` shows it: its holder's, or else any other field's."""
        records = self[self.holder(ENTRIES[fact].about or "")], *self.current.values()
        return next((getattr(each, fact) for each in records if fact in known_facts(each)), None)

    def describing(self, name: str) -> Field:
        """The record of a field or, for a column that counts a field's values, of that field."""
        counted = (r for r in self.current.values() if name in (r.legend or {}).get("columns", ()))
        return next(counted, self[name])

    def kinds(self) -> dict[Path, str]:
        """Those that are declared, at any depth."""
        kinds = dict(entries({name: r.kind for name, r in self.items() if r.kind is not None}))
        for path, kind in kinds.items():
            if kind not in KINDS:
                raise unknown("kind", kind, KINDS, f"field {shown(path)!r} in meta['kinds']")
        return kinds

    def derivations(self) -> dict[str, Derivation]:
        return {name: record.derivation for name, record in self.items() if record.derivation}

    def seen_in(self, samples: Sequence[Sample]) -> dict[str, Field]:
        """The records of these samples' fields, with the dtypes and shapes that they show."""
        found = {}
        for name in dict.fromkeys(name for sample in samples for name in sample):
            dtype, shape = _layout([sample.get(name) for sample in samples])
            kind = copy.deepcopy(self[name].kind)
            found[name] = replace(self[name], dtype=dtype, shape=shape, kind=kind)
        return found


def _layout(values: list[Any]) -> tuple[Any, tuple[int | None, ...] | None]:
    """An optional field is None in some samples, and a list of numbers may be empty."""
    values = [value for value in values if value is not None] or values
    arrays = [value for value in values if isinstance(value, np.ndarray | np.generic)]
    empty_lists = [value for value in values if isinstance(value, list) and not value]
    if not arrays or len(arrays) + len(empty_lists) < len(values):
        types = {type(value) for value in values}
        return types.pop() if len(types) == 1 else None, None
    dtypes, shapes = {array.dtype for array in arrays}, [array.shape for array in arrays]
    if empty_lists:
        shapes.append((0, *shapes[0][1:]))
    dtype = dtypes.pop() if len(dtypes) == 1 else None
    if len(set(map(len, shapes))) > 1:
        return dtype, None
    return dtype, tuple(s[0] if len(set(s)) == 1 else None for s in zip(*shapes, strict=True))
