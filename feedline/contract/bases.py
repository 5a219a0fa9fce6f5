"""Optional bases for plugins, which spell out every member that Feedline looks for."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from feedline.contract.facts import Facts
from feedline.contract.fields import Records
from feedline.core.batch import Array, Batch, Column, Indices, Keys, Sample
from feedline.storage.blocks import BlockStore
from feedline.storage.members import Buffer, Members

#: Several stages as one function, which takes the keys of each.
FusedPass: TypeAlias = Callable[[Batch, Sequence[Keys]], Batch]
_Names: TypeAlias = str | Sequence[str]


def offered(plugin: Any, name: str) -> Any:
    """A plugin's member; None if it has none, or has left it to its base."""
    member = getattr(plugin, name, None)
    return None if getattr(member, "__module__", None) == __name__ else member


@dataclass(frozen=True)
class Upstream:
    """What comes before a stage, as its ``prepare`` sees it."""

    _facts: Facts
    _batches: Callable[[int], Iterator[Batch]]
    _training_batches: Callable[[int, Sequence[str]], Iterator[Batch]]

    @property
    def meta(self) -> dict[str, Any]:
        """The ``meta`` so far."""
        return self._facts.meta

    @property
    def records(self) -> Records:
        """The ``fl.Field`` of any name. No sample is read for it, so it has no dtype or shape."""
        return self._facts.records

    def batches(self, most_samples: int) -> Iterator[Batch]:
        """Read a fair sample of the data, the same on every rank.

        Args:
            most_samples: How many samples to read, at most.
        """
        return self._batches(most_samples)

    def training_batches(self, most_samples: int, fields: Sequence[str]) -> Iterator[Batch]:
        """As ``batches``, for statistics. After a ``split``, every part gets the same samples.

        They are those of the part that is trained on, without later orders and augmentation.

        Args:
            most_samples: How many samples to read, at most.
            fields: Those that are measured. A batch may lack the others.

        Raises:
            UsageError: If the data is held out, and its training part is not at hand.
        """
        return self._training_batches(most_samples, fields)


class Source(ABC):
    """A source needs ``__len__``, and ``__getitem__`` or ``read``. All else is optional.

    Any class with those members will do. In a subclass of this one, an editor completes them, a
    type checker follows them, and a name that narrowly misses one is an error.

    Example:
        >>> class Squares(fl.Source):
        ...     def __len__(self) -> int:
        ...         return 4
        ...     def __getitem__(self, index: int) -> fl.Sample:
        ...         return {"x": index * index}
        >>> fl.source(Squares).column("x")
        array([0, 1, 4, 9])
    """

    meta: Mapping[str, Any] | None = None
    """Facts about the data that JSON can hold, such as ``class_to_idx``."""
    fingerprint: str | None = None
    """Text that changes with any of its content, never with paths or times. It decides orders."""
    blocks: Sequence[int] | Array | None = None
    """The sizes of the runs of indices that are cheap to read together."""
    thread_safe: bool = False
    """Whether it may be called from several threads at once."""
    returns_copies: bool = False
    """Whether ``read`` makes new, contiguous arrays, with one array for rows that are alike."""
    split_group: str | None = None
    """The field whose samples overlap, which ``split`` keeps together."""
    preferred_codecs: Mapping[str, str] | None = None
    """``{field: codec}`` for writing, used for the values that it gives back exactly."""
    feedline_blocks_are_originals: bool = False
    """Whether each block is one original, so that ``split`` needs no table."""
    feedline_columns: Mapping[str, tuple[str, Callable[[Any], Any]] | None] | None = None
    """What ``column`` knows beyond the fields, each with ``(field, summarise)`` or None."""
    feedline_leaves_encoded: bool = False
    """Whether ``read`` takes ``encoded``, the fields that it should give as ``fl.Encoded``.

    If it also names ``stored``, that is told which of them go into shards, and not to a crop.
    """
    feedline_store: BlockStore | None = None
    """How large its blocks and their cache are, and how to fetch one ahead of need."""
    feedline_folders: Iterable[str] | Mapping[str, Any] | None = None
    """The folders that it reads, which no write may replace; remote ones with their options."""
    feedline_evidence: str | None = None
    """Text that follows its content or settings like ``fingerprint``, but decides no order."""
    feedline_details: str | None = None
    """Settings that are left out of its identity, to show beside the pipeline."""
    feedline_changes_unseen: bool = False
    """Whether some of its data can change without its fingerprint, evidence or inputs."""
    feedline_families: Mapping[int, int] | None = None
    """For a source that wraps a shard set: that source's own, with its ``feedline_origins``."""
    feedline_split_caveat: str | None = None
    """A warning for whoever splits it without ``key=``."""
    feedline_size_remedy: str | None = None
    """What to tell a user when it is too long for a table with an entry a sample."""
    feedline_on_device: Callable[[Any], Batch] | None = None
    """Takes a tensor of indices, and gives those samples as a batch of tensors on its device."""

    @abstractmethod
    def __len__(self) -> int:
        """The number of samples."""

    def __getitem__(self, index: int, /) -> Sample:
        """One sample, which must follow from its index alone."""
        raise NotImplementedError

    def read(self, indices: Indices, /) -> Batch:
        """Many samples at once. If it names ``fields``, it is told which ones are wanted."""
        raise NotImplementedError

    def column(self, name: str, /) -> Column:
        """A small field of all samples, without reading them. Raise ``KeyError`` for others."""
        raise KeyError(name)

    def open(self) -> None:  # noqa: B027
        """Open handles. It is run on a shallow copy, once in each thread or process that reads."""

    def name_sample(self, index: int, /) -> str:
        """How errors name a sample."""
        raise NotImplementedError

    def feedline_origins(self, indices: Indices, /) -> Array:
        """One lasting integer an index, equal for samples made from one original, in any source."""
        raise NotImplementedError

    def feedline_files(self, indices: Indices, /) -> Sequence[str | os.PathLike[str] | None]:
        """The local file of each sample, so that copies stay together and changes are seen."""
        raise NotImplementedError

    def feedline_inputs(self, portable: bool, /) -> Iterable[Any]:
        """The paths and values that its samples follow from, and that its fingerprint may miss.

        With ``portable``, only those that stay the same wherever the data is copied.
        """
        raise NotImplementedError

    def feedline_lengths(self, field: str, /) -> Array | None:
        """The length of a field's value in every sample, or None if only reading would tell."""
        return None

    @staticmethod
    def feedline_adopts(value: Any, /) -> Callable[..., Any] | None:
        """For an object given to ``fl.source``, a factory to call with ``data=value``, or None."""
        return None


class Stage(ABC):
    """A stage needs only ``__call__``. Its other members are read once, after ``prepare``.

    Any function or class with that call will do. In a subclass of this one, an editor completes
    the members, a type checker follows them, and a name that narrowly misses one is an error.

    Example:
        >>> class Negate(fl.Stage):
        ...     writes, random, feedline_row_wise = "label", False, True
        ...     def __call__(self, batch: fl.Batch, keys: np.ndarray) -> fl.Batch:
        ...         return {**batch, "label": -batch["label"]}
        >>> from feedline.testing import check_stage
        >>> check_stage(Negate)
    """

    writes: _Names | None = None
    """The only fields that it changes or adds. This is checked."""
    random: bool | None = None
    """False if it ignores its keys."""
    thread_safe: bool = False
    """Whether it may be called from several threads at once."""
    returns_copies: bool = False
    """Whether it makes new, contiguous arrays, with one array for rows that are alike."""
    feedline_reads: _Names | None = None
    """The only fields that it needs. It is given just these, and those of ``writes``."""
    feedline_pure: bool = False
    """Whether it never changes its input in place."""
    feedline_row_wise: bool = False
    """Whether each row follows from that row and its key alone, however rows are batched."""
    feedline_follows_batch: bool = False
    """Whether its result is meant to depend on the batch, as padding to the longest does."""
    feedline_shrinks: bool = False
    """Whether its result is much smaller than its input."""
    feedline_keeps_meaning: bool = False
    """Whether the fields that it writes hold what they held, only moved, cut or converted."""
    feedline_augments: bool = False
    """Whether it only moves or varies what it writes, in the same units and classes."""
    feedline_takes_encoded: _Names = ()
    """Fields whose values it also takes as ``fl.Encoded``."""
    feedline_takes_ragged: _Names = ()
    """Fields that it takes as one ``fl.Ragged``, whenever their rows allow that."""
    feedline_takes_mapped: bool = False
    """Whether a column may be a list of memory-mapped values, which ``np.asarray`` gives."""
    feedline_renames: Mapping[str, str] | None = None
    """``{old: new}``, for a stage that does nothing else."""
    feedline_keeps: _Names | None = None
    """The fields that remain, for a stage that only drops the others."""
    feedline_final: _Names = ()
    """Fields whose Pillow images the loader is to deliver as they are."""
    feedline_seeds_globals: bool = False
    """Whether it draws from the global generators, which are then seeded for each sample."""
    feedline_function: Callable[..., Any] | None = None
    """The user's function that it calls. Stages that share one take turns."""
    feedline_partners: int | None = None
    """How many further samples each row gets. Their batches are a third argument of the call."""
    feedline_partner_distance: int | None = None
    """How many positions apart partners lie after a shuffle; by default, 32."""
    feedline_on_device: Callable[[Batch], Batch] | None = None
    """The same work on a batch of tensors, which a loader may do after the transfer."""
    feedline_check_for_device: Callable[[Batch], None] | None = None
    """Raises for tensors that ``feedline_on_device`` cannot take, if possible on the host."""
    feedline_part: Any = None
    """What it offers to the ``feedline_fuse`` of a later stage."""

    @abstractmethod
    def __call__(self, batch: Batch, keys: Keys, /) -> Batch:
        """The new batch, with as many rows. Any randomness comes from ``keys``, one a row."""

    def prepare(self, upstream: Upstream, /) -> Mapping[str, Any] | None:
        """Look at what comes before, as the stage is added. A dict that it gives joins ``meta``."""
        return None

    def feedline_inspect(self, samples: list[Sample], /) -> bool | None:
        """See a few input samples, with the fields that it does not read. True asks for more."""
        return None

    def feedline_for_steps(
        self, batch: Batch, keys: Keys, step_rows: list[int], /
    ) -> list[Batch] | None:
        """What it writes in each of several steps of so many rows. None is for one at a time."""
        return None

    def feedline_fuse(self, earlier: list[Any], /) -> FusedPass | None:
        """One pass for the stages just before, given as their parts, and for itself; or None."""
        return None


class Codec(ABC):
    """A codec needs ``encode`` and ``decode``. All else is optional.

    Any class with those members will do. In a subclass of this one, an editor completes them, a
    type checker follows them, and a name that narrowly misses one is an error.

    Example:
        >>> class Utf16(fl.Codec):
        ...     def encode(self, value: str) -> bytes:
        ...         return value.encode("utf-16")
        ...     def decode(self, data: bytes) -> str:
        ...         return data.decode("utf-16")
        >>> from feedline.testing import check_codec
        >>> check_codec(Utf16, ["hello"])
    """

    thread_safe: bool = False
    """Whether it may be called from several threads at once."""
    returns_copies: bool = False
    """Whether the batch methods return no view of what they were given."""
    feedline_lossy: bool = False
    """Whether it changes values on purpose, so that only the user can choose it."""

    @abstractmethod
    def encode(self, value: Any, /) -> bytes:
        """The bytes of a value's file."""

    @abstractmethod
    def decode(self, data: bytes, /) -> Any:
        """The value in a file. It must not depend on the codec's arguments."""

    def encode_batch(self, column: Any, /) -> Sequence[Buffer]:
        """The bytes of each value of an array or a list or, after another codec, ``Members``."""
        return [self.encode(value) for value in column]

    def decode_batch(self, members: Members, /) -> Any:
        """Many values at once: an array, a list, a ``Ragged`` or ``Members``."""
        return [self.decode(bytes(member)) for member in members]

    def feedline_holds(self, value: Any, /) -> bool:
        """Whether a value will come back exactly."""
        raise NotImplementedError

    def feedline_open_picture(self, data: bytes, /) -> Any:
        """For decoding a part: None, or an object with ``shape`` and ``region``."""
        return None
