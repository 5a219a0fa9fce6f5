"""All that the engine knows about a source, stage or codec, for built-ins and strangers alike.

Each trait is read once, from a member that ``bases.py`` describes, and its default is the
safe one. Most members are named ``feedline_<trait>``, so that no attribute of a user's own class
is taken for one.
"""

import dataclasses
import enum
import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from feedline.contract.argument_types import as_names
from feedline.contract.bases import Codec, FusedPass, Source, Stage, offered
from feedline.contract.fields import Derivation
from feedline.contract.hooks import HOOKS
from feedline.contract.values.global_seeds import Draws
from feedline.core.batch import Batch, Indices, Keys, Sample
from feedline.core.errors import PluginError, near_miss, spelling, unknown
from feedline.storage.blocks import BlockStore

PREFIX = "feedline_"
_LONG_NAME = 8


class Form(enum.Enum):
    """A form of column, other than the ordinary ones, that a stage can take."""

    ENCODED = enum.auto()
    RAGGED = enum.auto()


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


@functools.cache
def _member_near(name: str, base: type) -> str | None:
    """The member of a base that a name narrowly misses, with or without its prefix."""
    members = {each.removeprefix(PREFIX): each for each in vars(base) if not each.startswith("_")}
    if name in vars(base) or (near := near_miss(name, members)) is None:
        return None
    # A reader is no attempt at read, nor a writer at writes.
    given, meant = spelling(name), spelling(near)
    is_slip = abs(len(given) - len(meant)) == 1 or given == meant or len(meant) >= _LONG_NAME
    return members[near] if is_slip else None


@dataclass(frozen=True)
class _Traits:
    base: ClassVar[type]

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
        if isinstance(plugin, cls.base):
            cls._refuse_near_misses(plugin, owner)
        for name, field in members.items():
            if (given := offered(plugin, name)) is None:
                continue
            try:
                values[field.name] = field.metadata["convert"](given)
            except TypeError as error:
                raise PluginError(f"the {name} of {owner} must be {error}, not {given!r}") from None
        return cls(**values)

    @classmethod
    def _refuse_near_misses(cls, plugin: Any, owner: str) -> None:
        """Only a value that would do for the member is taken for an attempt at it."""
        for name in dir(plugin):
            if name.startswith("_") or not (meant := _member_near(name, cls.base)):
                continue
            value, default = inspect.getattr_static(plugin, name, None), vars(cls.base)[meant]
            is_left_out = inspect.getattr_static(plugin, meant) is default
            if is_left_out and cls._would_do(value, meant, default):
                raise PluginError(
                    f"{owner} has {name}, which Feedline would ignore. Did you mean {meant}? If "
                    f"not, give it another name, such as _{name}."
                )

    @classmethod
    def _would_do(cls, value: Any, member: str, default: Any) -> bool:
        if isinstance(value, property):
            return not callable(default)
        if callable(default) or isinstance(default, bool) or member == "random":
            return callable(value) if callable(default) else isinstance(value, bool)
        if member not in cls.members():
            return isinstance(value, Collection)
        try:
            cls.members()[member].metadata["convert"](value)
        except (TypeError, ValueError):
            return False
        return value is not None


@dataclass(frozen=True)
class SourceTraits(_Traits):
    base = Source

    thread_safe: bool = _trait(_is_true, False, prefixed=False)
    returns_copies: bool = _trait(_is_true, False, prefixed=False)
    split_group: str | None = _trait(_as_given, prefixed=False)
    preferred_codecs: Mapping[str, str] | None = _trait(_mapping, prefixed=False)
    leaves_encoded: bool = _trait(_flag, False)
    columns: Mapping[str, Derivation | None] | None = _trait(_derivations)
    origins: Callable[[Indices], Keys] | None = _trait(_function)
    families: Mapping[int, int] | None = _trait(_mapping)
    files: Callable[[Indices], Any] | None = _trait(_function)
    inputs: Callable[[bool], Any] | None = _trait(_function)
    lengths: Callable[[str], Any] | None = _trait(_function)
    blocks_are_originals: bool = _trait(_flag, False)
    store: BlockStore | None = _trait(_of_type(BlockStore, "an fl.BlockStore"))
    folders: Mapping[str, Any] | None = _trait(_folders)
    size_remedy: str | None = _trait(_text)
    split_caveat: str | None = _trait(_text)
    evidence: str | None = _trait(_text)
    details: str | None = _trait(_text)
    changes_unseen: bool = _trait(_flag, False)
    on_device: Callable[[Any], Batch] | None = _trait(_function)
    adopts: Callable[[Any], Any] | None = _trait(_function)


@dataclass(frozen=True)
class StageTraits(_Traits):
    base = Stage

    thread_safe: bool = _trait(_is_true, False, prefixed=False)
    returns_copies: bool = _trait(_is_true, False, prefixed=False)
    random: bool | None = _trait(_as_given, prefixed=False)
    writes: tuple[str, ...] | None = _trait(_names, prefixed=False)
    reads: tuple[str, ...] | None = _trait(_names)
    takes_encoded: tuple[str, ...] = _trait(_names, ())
    takes_ragged: tuple[str, ...] = _trait(_names, ())
    takes_mapped: bool = _trait(_flag, False)
    renames: Mapping[str, str] | None = _trait(_mapping)
    keeps: tuple[str, ...] | None = _trait(_names)
    pure: bool = _trait(_flag, False)
    row_wise: bool = _trait(_flag, False)
    follows_batch: bool = _trait(_flag, False)
    shrinks: bool = _trait(_flag, False)
    keeps_meaning: bool = _trait(_flag, False)
    augments: bool = _trait(_flag, False)
    final: tuple[str, ...] = _trait(_names, ())
    seeds_globals: bool = _trait(_flag, False)
    function: Callable[..., Any] | None = _trait(_function)
    for_steps: Callable[[Batch, Keys, list[int]], list[Batch] | None] | None = _trait(_function)
    partners: int = _trait(_count, 0)
    partner_distance: int = _trait(_count, 32)
    inspect: Callable[[list[Sample]], bool | None] | None = _trait(_function)
    on_device: Callable[[Batch], Batch] | None = _trait(_function)
    check_for_device: Callable[[Batch], None] | None = _trait(_function)
    part: Any = _trait(_as_given)
    fuse: Callable[[list[Any]], FusedPass | None] | None = _trait(_function)

    @property
    def projects(self) -> bool:
        """Whether it does nothing but rename fields, or keep some."""
        return self.renames is not None or self.keeps is not None

    def may_write(self, name: str | None) -> bool:
        """Whether it may change the values of a field, or with None, of any."""
        return not self.projects and (name is None or self.writes is None or name in self.writes)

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


@dataclass(frozen=True)
class CodecTraits(_Traits):
    base = Codec

    thread_safe: bool = _trait(_is_true, False, prefixed=False)
    returns_copies: bool = _trait(_is_true, False, prefixed=False)
    encode_batch: Callable[[Any], Any] | None = _trait(_function, prefixed=False)
    decode_batch: Callable[[Any], Any] | None = _trait(_function, prefixed=False)
    holds: Callable[[Any], bool] | None = _trait(_function)
    lossy: bool = _trait(_flag, False)
    open_picture: Callable[[bytes], Any] | None = _trait(_function)


@dataclass(frozen=True)
class RunTraits:
    """How the plugin code of a node, or of a whole chain, may be run."""

    thread_safe: bool = True
    row_wise: bool = True
    follows_batch: bool = False
    #: The users' own objects and functions, and what each does with the global generators.
    objects: tuple[Any, ...] = ()
    draws: tuple[Draws, ...] = ()

    @property
    def may_draw(self) -> bool:
        """Whether it borrows the global generators, and so must not run beside the model."""
        return any(each.may_draw for each in self.draws)

    @classmethod
    def together(cls, parts: Iterable["RunTraits"]) -> "RunTraits":
        return functools.reduce(RunTraits._and, parts, NO_CODE)

    def _and(self, other: "RunTraits") -> "RunTraits":
        if self is NO_CODE or other is NO_CODE:
            return other if self is NO_CODE else self
        return RunTraits(
            thread_safe=self.thread_safe and other.thread_safe,
            row_wise=self.row_wise and other.row_wise,
            draws=self.draws + other.draws,
            follows_batch=self.follows_batch or other.follows_batch,
            objects=self.objects + other.objects,
        )


NO_CODE = RunTraits()
