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
    """Factories of sources, by name. A factory's signature is the source's schema."""


@_hookspec
def feedline_stages() -> Mapping[str, Callable[..., Any]] | None:
    """Factories of stages, by name. Each returns ``fn(batch, keys) -> batch``."""


@_hookspec
def feedline_codecs() -> Mapping[str, Callable[..., Any]] | None:
    """Factories of codecs, by file extension. Each codec has ``encode`` and ``decode``."""
