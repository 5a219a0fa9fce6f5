"""The three hooks. They only register: each is called once and returns ``{name: callable}``."""

from collections.abc import Callable, Mapping
from typing import Any

import pluggy

PROJECT = "feedline"
KINDS = ("source", "stage", "codec")
HOOKS = {kind: f"feedline_{kind}s" for kind in KINDS}
#: The modules of the plugins that come with Feedline. The package names them as it is imported.
BUILT_IN: list[str] = []

hookimpl = pluggy.HookimplMarker(PROJECT)
_hookspec = pluggy.HookspecMarker(PROJECT)


@_hookspec
def feedline_sources() -> Mapping[str, Callable[..., Any]] | None:
    """Name the sources of a plugin, for ``fl.source``, ``fl.stream`` and recipes.

    A factory is a class or function. The user's arguments are checked and converted against its
    signature. It returns an object with ``__len__`` and either ``__getitem__(index) -> sample`` or
    ``read(indices) -> batch``, whose samples follow from their index alone. One that can only be
    iterated makes a stream. Test a source with ``feedline.testing.check_source``.

    Returns:
        ``{name: factory}``, or None to add nothing.

    Example:
        >>> class Plugin:
        ...     @fl.hookimpl
        ...     def feedline_sources(self):
        ...         return {"letters": lambda text: [{"letter": each} for each in text]}
        >>> fl.register(plugin := Plugin())
        >>> fl.source("letters", text="abc")[2]
        {'letter': 'c'}
        >>> fl.unregister(plugin)
    """


@_hookspec
def feedline_stages() -> Mapping[str, Callable[..., Any]] | None:
    """Name the stages of a plugin, for ``apply`` and recipes.

    A factory is a class or function. The user's arguments are checked and converted against its
    signature. It returns ``fn(batch, keys) -> batch``, which keeps the number of rows, and takes
    any randomness from ``keys``, one uint64 for each row. ``fl.per_sample`` makes one from a
    function of a single sample. Test a stage with ``feedline.testing.check_stage``.

    Returns:
        ``{name: factory}``, or None to add nothing.

    Example:
        >>> def shift(by: int = 1):
        ...     return lambda batch, keys: {**batch, "x": batch["x"] + by}
        >>> class Plugin:
        ...     @fl.hookimpl
        ...     def feedline_stages(self):
        ...         return {"shift": shift}
        >>> fl.register(plugin := Plugin())
        >>> fl.source("arrays", data={"x": [1, 2]}).apply("shift", by=10).column("x")
        array([11, 12])
        >>> fl.unregister(plugin)
    """


@_hookspec
def feedline_codecs() -> Mapping[str, Callable[..., Any]] | None:
    """Name the codecs of a plugin, for writing and reading shards.

    A factory returns an object with ``encode(value) -> bytes`` and ``decode(data) -> value``. Its
    arguments are given when writing, as in ``codecs={"image": "jpg(quality=90)"}``. A reader calls
    it with none, so each needs a default, and ``decode`` must not depend on them. Readers need the
    plugin too. Test a codec with ``feedline.testing.check_codec``.

    Returns:
        ``{extension: factory}``, or None to add nothing. An extension is in lower case and has no
        dots. A codec object may stand in for its factory.

    Example:
        >>> class Utf16:
        ...     def encode(self, value):
        ...         return value.encode("utf-16")
        ...     def decode(self, data):
        ...         return data.decode("utf-16")
        >>> class Plugin:
        ...     @fl.hookimpl
        ...     def feedline_codecs(self):
        ...         return {"utf16": Utf16}
        >>> fl.register(plugin := Plugin())
        >>> fl.source([{"word": "hello"}]).write("shards", codecs={"word": "utf16"})[0]
        {'word': 'hello'}
        >>> fl.unregister(plugin)
    """
