"""The functions that start a pipeline."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

from feedline.contract.arguments import bind
from feedline.contract.values.pictures import PICTURE_MODES
from feedline.core.errors import UsageError, listing
from feedline.pipelines.nodes.combine.concat import concatenated
from feedline.pipelines.nodes.combine.join import joined
from feedline.pipelines.nodes.combine.mix import mixed
from feedline.pipelines.nodes.source import from_factory, from_given, from_name, object_arguments
from feedline.pipelines.pipeline import Pipeline
from feedline.pipelines.plan.calls import Built, called
from feedline.pipelines.plan.node import Node


def source(what: Any, /, **arguments: Any) -> Pipeline:
    """Start a pipeline from a registered source, or from any object with a length and items.

    The command ``feedline plugins`` lists the registered sources, and ``feedline plugins NAME``
    shows the arguments of one. A sample must follow from its index alone. For what can only be
    iterated, use ``fl.stream``.

    Args:
        what: A source's name, such as ``"image_folder"``; a source's class; or an object with
            ``__len__`` and either ``__getitem__`` or ``read``, such as a list of dicts or a torch
            Dataset. A Hugging Face Dataset or a pandas DataFrame is read as a ``"table"``, and
            takes its arguments. A pipeline is returned as it is.
        **arguments: For a name or a class, the source's own arguments. Two more are taken for any
            source that has none of those names. ``fields`` names the parts of samples that are
            tuples. If it draws from the global generators, those are seeded for each position and
            then restored. ``seed_globals`` is as for ``map``, and False turns that off. For an
            object, ``seed`` seeds those draws.

    Returns:
        A pipeline of the source's samples, in the source's order.

    Raises:
        UsageError: If the name is unknown, an argument is invalid, or the source is empty or has no
            length or items.

    Example:
        >>> fl.source("gaussian", size=100, shape=8)[0]["x"].shape
        (8,)
        >>> fl.source([("yes", "oui"), ("no", "non")], fields=["english", "french"])[1]
        {'english': 'no', 'french': 'non'}
    """
    if isinstance(what, str):
        return Pipeline(from_name(what, arguments))
    if isinstance(what, type):
        return Pipeline(from_factory(what.__name__, what, arguments))
    if isinstance(what, os.PathLike):
        raise UsageError("source() takes a name or an object. For a shard set, use fl.open(path).")
    if isinstance(what, Pipeline):
        bind("a source object", object_arguments, arguments)
        if any(value is not None for value in arguments.values()):
            raise UsageError(
                f"this is a pipeline already, and has no use for {listing(arguments)}. To keep "
                "only some fields, use apply('select'); for other draws, give its stages a seed."
            )
        return what
    return Pipeline(from_given(what, arguments))


def open(
    url: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    *,
    fields: str | Sequence[str] | None = None,
    verify: bool = True,
    decode: Mapping[str, Callable[[bytes], Any]] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int | str | None = None,
    timeout: float | None = None,
    masks: str | Sequence[str] | None = None,
    exif: bool | None = None,
    unclosed: bool = False,
    version: int | None = None,
    fetch: Literal["auto", "shards", "ranges"] = "auto",
    index: str | os.PathLike[str] | None = None,
    on_error: Literal["raise", "skip"] = "raise",
) -> Pipeline:
    """Start a pipeline from WebDataset shards, written by Feedline or by another tool.

    Opening a Feedline set reads only its index. Other tools' tars are indexed once into the disk
    cache, and are never changed. Of a remote set, whole shards or single samples are fetched as
    they are needed, so that any order works on a set of any size.

    Args:
        url: A folder, a tar, a list of tars, a glob, a brace pattern or a wids index, as a local
            path or a URL.
        fields: The only fields to read; by default, all. ``"__key__"`` adds each sample's key.
        verify: Whether to check each tar member's checksum as it is read.
        decode: ``{extension: function of bytes}``, used in place of the codec for those extensions,
            as in ``{"pkl": pickle.loads}``. It works on any set. Without it, pickles and unknown
            types in other tools' tars stay bytes. It is an error if no key matches an extension in
            the set, and a warning if only some do.
        storage_options: Passed to fsspec for a remote store, such as credentials or an endpoint.
        cache_dir: The disk cache's folder. By default ``FEEDLINE_CACHE_DIR``, else the user's cache
            folder.
        cache_size: How much the disk cache keeps of these files, in bytes or as in ``"20GB"``. By
            default ``FEEDLINE_CACHE_SIZE``, else 50 GB.
        timeout: How many seconds a remote store may fail or stay silent, retries included. By
            default ``FEEDLINE_TIMEOUT``, else 60.
        masks: The fields whose palette pictures hold class numbers. By default, those with a name
            such as ``mask``, ``seg`` or ``label``.
        exif: Whether to turn pictures upright by their EXIF tag. By default they are, but one that
            this may part from its mask is refused.
        unclosed: Whether to read other tools' tars that lack their end marker. Such a tar may also
            have been cut short.
        version: For a set that has been appended to, the write after which to open it, from 1. It
            then has the samples, splits and orders that it had then. By default, the latest.
        fetch: How a remote set is read: ``"shards"`` downloads whole tars into the disk cache, and
            ``"ranges"`` only the samples. ``"auto"`` takes whole tars if they fit the cache for
            training, or if most of each will be used.
        index: The folder or URL that ``feedline index --to`` has put these tars' indexes in.
        on_error: ``"skip"`` leaves out tars that are missing or damaged. It warns, and lists their
            faults in ``meta["left_out"]``.

    Returns:
        A pipeline of the stored samples, in order, with one block for each shard.

    Raises:
        ShardError: If there is no set there, or it is half-written or its index is damaged. Damage
            inside a shard raises when that shard is read.
        UsageError: If ``fields`` names an unknown field, or no key of ``decode`` matches.

    Example:
        >>> _ = fl.source("arrays", data={"x": [1, 2], "word": ["a", "b"]}).write("shards")
        >>> fl.open("shards", fields="word")[1]
        {'word': 'b'}
        >>> fl.open("shards", fields="word", decode={"txt": bytes.upper})[1]
        {'word': b'B'}
    """
    storage = {"storage_options": storage_options, "cache_dir": cache_dir, "cache_size": cache_size}
    reading: dict[str, Any] = {
        "fields": fields,
        "verify": verify,
        "decode": decode,
        "timeout": timeout,
    }
    reading |= {"masks": masks, "exif": exif, "unclosed": unclosed, "version": version}
    reading |= {"fetch": fetch, "index": index, "on_error": on_error}
    return source("shards", path=url, **reading, **storage)


def verify(
    url: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    *,
    storage_options: Mapping[str, Any] | None = None,
    timeout: float | None = None,
) -> list[str]:
    """Read every byte of a shard set where it is stored, and list what is wrong with it.

    To repair a set that Feedline wrote, run the same ``write`` again.

    Args:
        url: The set, as for ``fl.open``.
        storage_options: Passed to fsspec for a remote store, such as credentials or an endpoint.
        timeout: How many seconds a remote store may fail or stay silent, retries included. By
            default ``FEEDLINE_TIMEOUT``, else 60.

    Returns:
        A line of text for each fault, so an empty list if the set is sound.

    Raises:
        ShardError: If there is no set there, or it is half-written or its index is damaged.

    Example:
        >>> _ = fl.source("gaussian", size=10).write("shards")
        >>> fl.verify("shards")
        []
    """
    from feedline.migrations.sets import EARLIER_RULES
    from feedline.shards.finding import faults_of
    from feedline.shards.foreign.indexing import Rules
    from feedline.storage.cache.disk_cache import DiskCache
    from feedline.storage.remote.stores import Stores

    rules = [Rules(PICTURE_MODES), *EARLIER_RULES]
    return faults_of(url, Stores(storage_options, timeout), DiskCache("shards"), rules)


def mix(
    pipelines: Iterable[Pipeline],
    weights: Sequence[float] | Mapping[int, Sequence[float]] | None = None,
    size: int | None = None,
) -> Pipeline:
    """Interleave pipelines at random, in exact proportions.

    Each pipeline keeps its own order, so shuffle them first, and runs on through its own epochs, so
    a short one cycles. They must have the same fields, which is checked only when their samples
    meet in a batch. Classes and look-ups are merged by name, and the first pipeline keeps its
    numbers. The result has the other entries of ``meta`` on which they do not disagree. If they
    disagree on what a field's values mean, as on its no-data value, reading it is refused.

    Args:
        pipelines: One or more pipelines.
        weights: A weight for each pipeline, in order; 0 leaves one out. By default they are equal,
            whatever the lengths. ``{0: [9, 1], 50_000: [1, 9]}`` changes them at position 50,000,
            and each pipeline goes on where it was. A loader's state loads into any mix that has
            the same weights up to the state's position.
        size: The number of samples in an epoch. By default, the sum of the lengths.

    Returns:
        A pipeline of ``size`` samples.

    Raises:
        UsageError: If there are no pipelines, or the weights are negative, all zero, or not one for
            each pipeline.

    Example:
        >>> zeros, ones = (fl.source("arrays", data={"x": [x] * 10}) for x in (0, 1))
        >>> np.bincount(fl.mix([zeros, ones], weights=[3, 1], size=40).column("x"))
        array([30, 10])
    """
    return Pipeline(called(mixed, *_parts("mix", pipelines), weights=weights, size=size))


def concat(pipelines: Iterable[Pipeline]) -> Pipeline:
    """Join pipelines one after another, so that each sample comes once in an epoch.

    They must have the same fields, and their ``meta`` is merged, both as for ``fl.mix``.

    Args:
        pipelines: One or more pipelines.

    Returns:
        A pipeline whose length is the sum of theirs.

    Raises:
        UsageError: If there are no pipelines, or one of them is something else.

    Example:
        >>> first = fl.source("arrays", data={"x": [1, 2]})
        >>> fl.concat([first, fl.source("arrays", data={"x": [3]})]).column("x")
        array([1, 2, 3])
    """
    return Pipeline(called(concatenated, *_parts("concat", pipelines)))


def join(pipelines: Iterable[Pipeline], on: str | None = None) -> Pipeline:
    """Put the fields of several pipelines side by side, as to add embeddings or new labels.

    The result has the first pipeline's order, blocks and identity, so it is split and shuffled just
    as that one is. A part is read only if one of its fields is needed. Labels that replace the
    first part's get the numbers that their classes had there.

    Args:
        pipelines: One or more pipelines, none of them shuffled or in another random order.
        on: A field of ids that all of them have. Each id of the first must be in exactly one row of
            each other, and those have no further ids. By default they are joined row by row.

    Returns:
        A pipeline with the samples of the first, and the fields of all.

    Raises:
        UsageError: If the parts do not line up, or a field other than ``on`` is in two of them.

    Example:
        >>> words = fl.source("arrays", data={"id": [1, 2], "word": ["one", "two"]})
        >>> labels = fl.source("arrays", data={"id": [2, 1], "label": [0, 1]})
        >>> fl.join([words, labels], on="id").read([0, 1])
        {'id': array([1, 2]), 'word': ['one', 'two'], 'label': array([1, 0])}
    """
    return Pipeline(called(joined, *_parts("join", pipelines), on=on))


def _parts(name: str, pipelines: Iterable[Pipeline]) -> list[Built[Node]]:
    parts = [] if isinstance(pipelines, Pipeline) else list(pipelines)
    if not parts or not all(isinstance(part, Pipeline) for part in parts):
        raise UsageError(f"{name}() takes a list of one or more pipelines, as in {name}([a, b])")
    return [part._built for part in parts]
