"""All that the engine knows about a source, stage or codec, for built-ins and strangers alike.

Each trait is read once, from a member that ``docs/plugins.md`` describes, and its default is the
safe one. Most members are named ``feedline_<trait>``, so that no attribute of a user's own class
is taken for one.
"""

import dataclasses
import enum
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeAlias

from feedline.contract.argument_types import as_names
from feedline.contract.hooks import HOOKS
from feedline.core.batch import Batch, Indices, Keys, Sample
from feedline.core.errors import PluginError, unknown
from feedline.storage.blocks import BlockStore

PREFIX = "feedline_"

#: Several stages as one function, which takes the keys of each.
FusedPass: TypeAlias = Callable[[Batch, Sequence[Keys]], Batch]


class Form(enum.Enum):
    """A form of column, other than the ordinary ones, that a stage can take."""

    ENCODED = enum.auto()
    RAGGED = enum.auto()


class Derivation(NamedTuple):
    """A column follows from ``summarise(value)`` of each sample's ``field``."""

    field: str
    summarise: Callable[[Any], Any]


def _trait(convert: Callable[[Any], Any], default: Any = None, prefixed: bool = True) -> Any:
    """``convert`` raises TypeError, with what it expected, for a member that it cannot take."""
    metadata = {"convert": convert, "prefixed": prefixed}
    return dataclasses.field(default=default, metadata=metadata)


def _of_type(kind: Any, expected: str) -> Callable[[Any], Any]:
    def convert(given: Any) -> Any:
        if not isinstance(given, kind):
            raise TypeError(expected)
        return given

    return convert


_flag = _of_type(bool, "True or False")
_text = _of_type(str, "text")
_function = _of_type(Callable, "a function")
_mapping = _of_type(Mapping, "a dict")


def _count(given: Any) -> int:
    if type(given) is not int or given < 1:
        raise TypeError("a whole number of at least 1")
    return given


def _is_true(given: Any) -> bool:
    return given is True


def _as_given(given: Any) -> Any:
    return given


def _names(given: Any) -> tuple[str, ...]:
    return as_names(_of_type(Iterable, "a name, or a list of names")(given))


def _folders(given: Any) -> Mapping[str, Any]:
    return given if isinstance(given, Mapping) else dict.fromkeys(_names(given))


def _derivations(given: Any) -> dict[str, Derivation | None]:
    pairs = _mapping(given).values()
    if not all(pair is None or (isinstance(pair, tuple) and len(pair) == 2) for pair in pairs):
        raise TypeError("{column: (field, function) or None}")
    return {name: pair and Derivation(*pair) for name, pair in given.items()}


@dataclass(frozen=True)
class _Traits:
    @classmethod
    def members(cls) -> dict[str, dataclasses.Field[Any]]:
        """The traits, by the names of the members that they are read from."""
        return {
            PREFIX + field.name if field.metadata["prefixed"] else field.name: field
            for field in dataclasses.fields(cls)
        }

    @classmethod
    def of(cls, plugin: Any, owner: str) -> Self:
        members, values = cls.members(), {}
        for name in dir(plugin):
            if name.startswith(PREFIX) and name not in members and name not in HOOKS.values():
                raise PluginError(str(unknown("trait", name, members, owner)))
        for name, field in members.items():
            if (given := getattr(plugin, name, None)) is None:
                continue
            try:
                values[field.name] = field.metadata["convert"](given)
            except TypeError as error:
                raise PluginError(f"the {name} of {owner} must be {error}, not {given!r}") from None
        return cls(**values)


@dataclass(frozen=True)
class SourceTraits(_Traits):
    thread_safe: bool = _trait(_is_true, False, prefixed=False)
    returns_copies: bool = _trait(_is_true, False, prefixed=False)
    split_group: str | None = _trait(_as_given, prefixed=False)
    preferred_codecs: Mapping[str, str] | None = _trait(dict, prefixed=False)
    #: Whether ``read`` takes ``encoded``, the fields that may stay ``Encoded``.
    leaves_encoded: bool = _trait(_flag, False)
    #: Columns that ``column`` knows beyond the fields, and what each follows from.
    columns: Mapping[str, Derivation | None] | None = _trait(_derivations)
    #: Gives a number that is equal for samples made from one original.
    origins: Callable[[Indices], Keys] | None = _trait(_function)
    #: Gives the length of a field's value in every sample without reading them, or None.
    lengths: Callable[[str], Any] | None = _trait(_function)
    #: Whether each block is one original, so that ``split`` needs no table.
    blocks_are_originals: bool = _trait(_flag, False)
    store: BlockStore | None = _trait(_of_type(BlockStore, "an fl.BlockStore"))
    #: The folders that it reads, which no write may replace, each with its storage options.
    folders: Mapping[str, Any] | None = _trait(_folders)
    #: What to say when the source is too long for a table with an entry a sample.
    size_remedy: str | None = _trait(_text)
    #: A warning for whoever splits it without a key.
    split_caveat: str | None = _trait(_text)
    #: Follows its content like ``fingerprint``, but decides no order.
    evidence: str | None = _trait(_text)
    #: Settings to show beside the pipeline, which its identifying arguments leave out.
    details: str | None = _trait(_text)
    #: Whether some of its data may change and leave both of those as they are.
    changes_unseen: bool = _trait(_flag, False)
    #: Takes a tensor of indices, and gives those samples as a batch of tensors on its device.
    on_device: Callable[[Any], Batch] | None = _trait(_function)
    #: Gives the source as an earlier version made it, for the states and sets of that one.
    as_released: Callable[[], Any] | None = _trait(_function)
    #: Of a factory: takes an object that is given to ``fl.source``, and may give a factory for it.
    adopts: Callable[[Any], Any] | None = _trait(_function)


@dataclass(frozen=True)
class StageTraits(_Traits):
    thread_safe: bool = _trait(_is_true, False, prefixed=False)
    returns_copies: bool = _trait(_is_true, False, prefixed=False)
    #: None if the stage does not say.
    random: bool | None = _trait(_as_given, prefixed=False)
    #: None for any field, as in ``reads``.
    writes: tuple[str, ...] | None = _trait(_names, prefixed=False)
    reads: tuple[str, ...] | None = _trait(_names)
    takes_encoded: tuple[str, ...] = _trait(_names, ())
    takes_ragged: tuple[str, ...] = _trait(_names, ())
    #: For a stage that does nothing but rename fields, or keep some.
    renames: Mapping[str, str] | None = _trait(_mapping)
    keeps: tuple[str, ...] | None = _trait(_names)
    #: Whether it leaves the batch that it is given as it was.
    pure: bool = _trait(_flag, False)
    #: Whether it cannot tell how rows were divided into batches.
    row_wise: bool = _trait(_flag, False)
    #: Whether its output is meant to depend on the batch, as padding to the longest does.
    follows_batch: bool = _trait(_flag, False)
    #: Whether its output is usually much smaller than its input.
    shrinks: bool = _trait(_flag, False)
    #: Whether the fields that it writes hold what they held, only moved, cut or converted.
    keeps_meaning: bool = _trait(_flag, False)
    #: Fields that it puts into the form in which the loader is to deliver them.
    final: tuple[str, ...] = _trait(_names, ())
    seeds_globals: bool = _trait(_flag, False)
    #: The user's function that it calls.
    function: Callable[..., Any] | None = _trait(_function)
    #: Takes several steps' rows and the rows of one; gives what it writes in each step, or None.
    for_steps: Callable[[Batch, Keys, int], list[Batch] | None] | None = _trait(_function)
    #: How many further samples each row gets, as a third argument, and how far away they lie.
    partners: int = _trait(_count, 0)
    partner_distance: int = _trait(_count, 32)
    #: Is shown a few samples once, with the fields that it is not given, so that it may warn.
    inspect: Callable[[list[Sample]], None] | None = _trait(_function)
    #: Does its work on a batch of tensors, so that a loader may leave that until the transfer.
    on_device: Callable[[Batch], Batch] | None = _trait(_function)
    #: What it offers to the ``fuse`` of a later stage.
    part: Any = _trait(_as_given)
    #: Takes the parts of the stages just before, and gives one pass for them and this, or None.
    fuse: Callable[[list[Any]], FusedPass | None] | None = _trait(_function)

    @property
    def only_names_fields(self) -> bool:
        return self.renames is not None or self.keeps is not None

    def may_write(self, name: str | None) -> bool:
        """Whether it may change the values of a field, or with None, of any."""
        if self.only_names_fields:
            return False
        return name is None or self.writes is None or name in self.writes

    @property
    def forms(self) -> dict[str, Form]:
        return dict.fromkeys(self.takes_ragged, Form.RAGGED) | dict.fromkeys(
            self.takes_encoded, Form.ENCODED
        )

    def is_given(self, name: str) -> bool:
        return self.reads is None or name in self.reads or name in (self.writes or ())

    def may_replace(self, name: str) -> bool:
        """Also by giving its name to another field, while it does not move on itself."""
        renames = self.renames or {}
        return self.may_write(name) or (name in renames.values() and name not in renames)

    def earlier_names(self, name: str) -> list[str]:
        return [old for old, new in (self.renames or {}).items() if new == name] or [name]

    def later_name(self, name: str) -> str:
        return (self.renames or {}).get(name, name)


@dataclass(frozen=True)
class CodecTraits(_Traits):
    thread_safe: bool = _trait(_is_true, False, prefixed=False)
    returns_copies: bool = _trait(_is_true, False, prefixed=False)
    encode_batch: Callable[[Any], Any] | None = _trait(_function, prefixed=False)
    decode_batch: Callable[[Any], Any] | None = _trait(_function, prefixed=False)
    #: Says whether a value will come back exactly.
    holds: Callable[[Any], bool] | None = _trait(_function)
    lossy: bool = _trait(_flag, False)
    #: Gives a picture whose parts can be decoded by themselves, or None.
    open_picture: Callable[[bytes], Any] | None = _trait(_function)
    #: What ``encode`` was in an earlier version, whose sets must be finished in the same bytes.
    earlier_encode: Callable[[Any], bytes] | None = _trait(_function)


@dataclass(frozen=True)
class RunTraits:
    """How the plugin code of a node, or of a whole chain, may be run."""

    thread_safe: bool = True
    row_wise: bool = True
    #: Whether it borrows the global generators, and so must not run beside the model.
    seeds_globals: bool = False
    follows_batch: bool = False
    #: The users' own objects and functions.
    objects: tuple[Any, ...] = ()

    @classmethod
    def together(cls, parts: Iterable["RunTraits"]) -> "RunTraits":
        return functools.reduce(RunTraits._and, parts, NO_CODE)

    def _and(self, other: "RunTraits") -> "RunTraits":
        if self is NO_CODE or other is NO_CODE:
            return other if self is NO_CODE else self
        return RunTraits(
            thread_safe=self.thread_safe and other.thread_safe,
            row_wise=self.row_wise and other.row_wise,
            seeds_globals=self.seeds_globals or other.seeds_globals,
            follows_batch=self.follows_batch or other.follows_batch,
            objects=self.objects + other.objects,
        )


NO_CODE = RunTraits()
